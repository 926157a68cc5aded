"""Hands out work, keeps its order, and replaces workers that die, hang or are lost."""

import math
import pickle
import threading
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from rl4text.errors import RunError, UsageError
from rl4text.workers import jobs, pickling
from rl4text.workers.jobs import Call, Failure, Lost, Order, Service
from rl4text.workers.process import ProcessBackend
from rl4text.workers.settings import WorkerSettings

_LARGEST_JOB = 512

OnResult = Callable[[int, Any], None]


class Worker(Protocol):
    """One job at a time, somewhere else."""

    def send(self, order: Order) -> None: ...

    def receive(self) -> list[jobs.RawResult]:
        """The results that have arrived. Raises `EOFError`, with the cause, if it died or is overdue, or `Lost`."""

    def stop(self, grace: float = 0) -> None:
        """Ends the worker and all that it started, after up to `grace` seconds in which it may exit by itself."""


class Backend(Protocol):
    """Where a pool's workers run."""

    def worker(self, number: int) -> Worker:
        """A new one, for a number that is present."""

    def present(self) -> Sequence[int]:
        """The numbers of the workers for which there is room now. Waits for at least one, or raises."""

    def wait(self, workers: Sequence[Any]) -> Sequence[Worker]:
        """Waits until one of `workers` has something to say, and returns those to `receive` from."""

    def close(self) -> None: ...


def _ray_backend(n_workers: int, settings: WorkerSettings) -> Backend:
    from rl4text.workers.ray import RayBackend

    return RayBackend(n_workers, settings)


BACKENDS: dict[str, Callable[[int, WorkerSettings], Backend]] = {"process": ProcessBackend, "ray": _ray_backend}


@dataclass
class _Job:
    indices: Sequence[int]
    slot: int | None = None
    """The worker whose state it needs, if any."""
    second_try: bool = False
    losses: int = 0
    started: bool = False
    finished: set[int] = field(default_factory=set)

    @property
    def left(self) -> list[int]:
        return [index for position, index in enumerate(self.indices) if position not in self.finished]


class Pool:
    """`n_workers` supervised workers. With none, all work is done in this process, and has no deadlines."""

    def __init__(self, n_workers: int, settings: WorkerSettings | None = None) -> None:
        self.n_workers, self.settings = n_workers, settings or WorkerSettings()
        self.settings.check_count(n_workers)
        self._backend = BACKENDS[self.settings.backend](n_workers, self.settings)
        self._local_services: dict[int, Any] = {}
        self._lock = threading.RLock()
        self._workers: dict[int, Worker] = {}
        self._built: defaultdict[int, dict[int, int]] = defaultdict(dict)
        """By a service's key and a slot, the worker that holds it. That is the slot's own, unless it was lost."""
        self._finalizer = weakref.finalize(self, _stop_all, self._workers, self._backend)
        for number in range(n_workers):
            self._worker(number)

    def map(
        self,
        service: Service,
        call: Call,
        items: Sequence[Any],
        *,
        timeout: float | None = None,
        slots: Sequence[int] | None = None,
        lanes: int | None = None,
        shares: Iterable[range] | None = None,
        on_result: OnResult = lambda index, result: None,
    ) -> list[Any]:
        """Each item's result or `Failure`, in order. Raises only if the service cannot be built.

        `timeout` is the seconds that a worker may go without a result, once its service is built.
        An item goes to the worker that `slots` names for it, or else to any free one of the first `lanes`.
        `shares` are the items that go out together, where that is not left to the pool.
        `on_result` gets each item's index and result as it comes, before any worker is replaced.
        """
        if not self._finalizer.alive:
            raise RunError("The workers have been closed.")
        if not items:
            return []
        if self.n_workers == 0:
            return self._map_here(service, call, items, on_result)
        lanes = lanes or self.n_workers
        if slots is not None:
            queue = [_Job([i for i, slot in enumerate(slots) if slot == own], own) for own in sorted(set(slots))]
        elif shares is not None:
            queue = [_Job(share) for share in shares]
        elif call.overlap:
            queue = [_Job(range(lane, len(items), lanes)) for lane in range(min(lanes, len(items)))]
        else:
            queue = [_Job(share) for share in _shrinking_shares(len(items), lanes)]
        with self._lock:
            return _Round(self, service, call, items, timeout, lanes, on_result).finish(queue)

    def holders(self, service: Service) -> set[int]:
        """The slots for which `service` is built."""
        return {0} if service.key in self._local_services else set(self._built[service.key])

    def close(self) -> None:
        self._finalizer()
        self._local_services.clear()

    def _map_here(self, service: Service, call: Call, items: Sequence[Any], on_result: OnResult) -> list[Any]:
        results: list[Any] = [None] * len(items)
        for position, result in jobs.run(self._local_services, service.key, lambda: service.build(0), call, items):
            if position != jobs.READY:
                results[position] = result
                on_result(position, result)
            elif result is not None:
                raise _unbuilt(service, result)
        return results

    def _worker(self, number: int) -> Worker:
        if number not in self._workers:
            self._workers[number] = self._backend.worker(number)
        return self._workers[number]

    def _discard(self, number: int) -> None:
        for holders in self._built.values():
            for slot in [slot for slot, holder in holders.items() if holder == number]:
                del holders[slot]
        self._workers.pop(number).stop()


class _Round:
    """One `Pool.map` under way."""

    def __init__(
        self,
        pool: Pool,
        service: Service,
        call: Call,
        items: Sequence[Any],
        timeout: float | None,
        lanes: int,
        on_result: OnResult,
    ) -> None:
        self.pool, self.service, self.call, self.items = pool, service, call, items
        self.timeout, self.lanes, self.on_result = timeout, lanes, on_result
        self.results: list[Any] = [None] * len(items)
        self.queue: deque[_Job] = deque()
        self.running: dict[int, _Job] = {}
        self.holders = pool._built[service.key]

    def finish(self, queue: Iterable[_Job]) -> list[Any]:
        self.queue.extend(queue)
        try:
            while self.queue or self.running:
                self._hand_out()
                numbers = {self.pool._worker(number): number for number in self.running}
                for worker in self.pool._backend.wait(list(numbers)):
                    self._hear(numbers[worker])
        finally:
            for number in self.running:  # Their results would be taken for the next round's.
                self.pool._discard(number)
        return self.results

    def _hand_out(self) -> None:
        present = self.pool._backend.present() if self.queue else ()
        for number in present[: self.lanes]:
            if number in self.running or len(self.running) == self.lanes:
                continue
            job = next((j for j in self.queue if j.slot is None or self._home(j.slot, present) == number), None)
            if job is not None:
                self.queue.remove(job)
                worker = self.pool._worker(number)
                self.running[number] = job
                worker.send(self._order(number, job))

    def _home(self, slot: int, present: Sequence[int]) -> int:
        """The worker for a slot's jobs: its own, or a stand-in for as long as there is no room for that."""
        return slot if slot in present else self.holders.get(slot, present[slot % len(present)])

    def _order(self, number: int, job: _Job) -> Order:
        slot = number if job.slot is None else job.slot
        builder = None if self.holders.get(slot) == number else self.service.builder()
        body = pickling.dumps((self.call, [self.items[index] for index in job.indices]), "A worker's input")
        return Order(self.service.key, slot, builder, body, len(job.indices), self.timeout)

    def _hear(self, number: int) -> None:
        job = self.running[number]
        try:
            results = self.pool._worker(number).receive()
        except (EOFError, Lost) as end:
            del self.running[number]
            self.pool._discard(number)
            (self._redo if isinstance(end, Lost) else self._recover)(job, str(end))
            return
        for position, pickled in results:
            result = jobs.attempt(pickle.loads, pickled)
            if position != jobs.READY:
                self._settle(job.indices[position], result)
                job.finished.add(position)
            elif result is None:
                job.started = True
                self.holders[number if job.slot is None else job.slot] = number
            else:
                del self.running[number]
                raise _unbuilt(self.service, result)
        if len(job.finished) == len(job.indices):
            del self.running[number]
            if any(isinstance(self.results[index], Failure) and self.results[index].lingers for index in job.indices):
                self.pool._discard(number)

    def _settle(self, index: int, result: Any) -> None:
        self.results[index] = result
        self.on_result(index, result)

    def _recover(self, job: _Job, cause: str) -> None:
        """Fails the item that was to blame for its worker's end, and queues the rest of its job again."""
        left = job.left
        if not job.started:
            if job.second_try:
                raise _unbuilt(self.service, Failure(cause))
            self.queue.appendleft(_Job(left, job.slot, second_try=True))
            return
        suspects = left[: self.call.overlap or 1]
        if rest := left[len(suspects) :]:
            self.queue.appendleft(_Job(rest, job.slot))
        if len(suspects) == 1:
            self._settle(suspects[0], Failure(cause))
        else:
            self.queue.extend(_Job([index], job.slot) for index in suspects)

    def _redo(self, job: _Job, cause: str) -> None:
        """Queues a lost worker's job again. Only one that goes on to bring down new workers too is to blame."""
        left = job.left
        if job.losses <= self.pool.n_workers:
            self.queue.appendleft(_Job(left, job.slot, losses=job.losses + 1))
        elif len(left) > 1 and job.slot is None:
            self.queue.extend(_Job([index]) for index in left)
        else:
            for index in left:
                self._settle(index, Failure(f"its worker was lost {job.losses + 1} times in a row. {cause}"))


def _shrinking_shares(count: int, lanes: int) -> Iterator[range]:
    """Large jobs first, for few messages, and small ones last, so that the workers finish together."""
    start = 0
    while start < count:
        size = min(_LARGEST_JOB, math.ceil((count - start) / (2 * lanes - 1)))
        yield range(start, start + size)
        start += size


def _unbuilt(service: Service, failure: Failure) -> Exception:
    if failure.kind is UsageError:
        return UsageError(failure.message)
    return failure.kind(f"{service.name} cannot load: {failure.message}")


def _stop_all(workers: dict[int, Worker], backend: Backend) -> None:
    deadline = time.monotonic() + 2
    try:
        while workers:
            workers.popitem()[1].stop(grace=max(0, deadline - time.monotonic()))
    finally:
        backend.close()
