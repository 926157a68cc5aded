"""Runs users' code in workers, many calls at a time, each under its own deadline."""

import functools
import math
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from rl4text.errors import RunError
from rl4text.support import event_loop
from rl4text.support.seeds import seeded
from rl4text.workers import jobs
from rl4text.workers.jobs import Failure, MethodCall, Service
from rl4text.workers.process import ProcessBackend
from rl4text.workers.settings import WorkerSettings
from rl4text.workers.supervisor import CLOSED, Launcher, Supervisor
from rl4text.workers.work import Job, Work

_LARGEST_JOB = 512


def _ray_backend(n_workers: int, settings: WorkerSettings) -> Launcher:
    from rl4text.workers.ray import RayBackend

    return RayBackend(n_workers, settings)


BACKENDS: dict[str, Callable[[int, WorkerSettings], Launcher]] = {"process": ProcessBackend, "ray": _ray_backend}


class Pool:
    """`n_workers` supervised workers. With none, work is done by the caller, and only coroutines have deadlines."""

    def __init__(self, n_workers: int, settings: WorkerSettings | None = None) -> None:
        self.n_workers, self.settings = n_workers, settings or WorkerSettings()
        self.settings.check_count(n_workers)
        self._supervisor = Supervisor(BACKENDS[self.settings.backend](n_workers, self.settings), n_workers)
        self.pins = self._supervisor.pins
        self._local_services: dict[int, Any] = {}
        self._lock = threading.RLock()
        self._finalizer = weakref.finalize(self, self._supervisor.stop)
        for number in range(n_workers):
            self._supervisor.worker(number)

    async def submit(
        self,
        service: Service,
        call: MethodCall,
        items: Sequence[Any],
        *,
        timeout: float | None = None,
        slots: Sequence[int] | None = None,
        shares: Iterable[range] | None = None,
        alone: bool = False,
        on_result: Callable[[int, Any], None] | None = None,
    ) -> list[Any]:
        """Each item's result or `Failure`, in order. Raises only if the service cannot be built.

        `timeout` is seconds for one item, without building or queueing.
        An item goes to the worker that `slots` names for it, or else to any free one.
        `shares` are the items that go out together, where that is not left to the pool.
        With `alone`, the items of a slot have their worker to themselves, so that a crash can only be theirs.
        `on_result` gets each item's index and result as it comes, before any worker is replaced.
        If it is cancelled, the workers that have begun on it are replaced.
        """
        if not self._finalizer.alive:
            raise RunError(CLOSED)
        if not items:
            return []
        work = Work(service, call, items, timeout or math.inf, on_result)
        if self.n_workers == 0:
            await self._do_here(work)
        elif slots is not None:
            by_slot = ([i for i, slot in enumerate(slots) if slot == own] for own in sorted(set(slots)))
            await self._supervisor.finish(work, [Job(work, own, slots[own[0]], is_alone=alone) for own in by_slot])
        else:
            shares = shares or _shrinking_shares(len(items), self.n_workers)
            await self._supervisor.finish(work, [Job(work, share) for share in shares])
        return work.results

    def map(self, service: Service, call: MethodCall, items: Sequence[Any], **how: Any) -> list[Any]:
        """`submit`, for a thread that waits."""
        run = event_loop.run if self.n_workers or call.on == "loop" else event_loop.run_inline
        return run(self.submit(service, call, items, **how))

    def holders(self, service: Service) -> set[int]:
        """The slots for which `service` is built."""
        return {0} if service.key in self._local_services else set(self._supervisor.holders[service.key])

    def close(self) -> None:
        if self._supervisor.is_busy:
            event_loop.run(self._supervisor.give_up(RunError(CLOSED)))
        self._finalizer()
        self._local_services.clear()

    async def _do_here(self, work: Work) -> None:
        async def attempt(index: int) -> None:
            arguments = work.timeout, method, work.items[index], *work.call.args
            work.settle(index, await event_loop.on_callers_loop(jobs.attempt_within, *arguments))

        if work.call.on != "loop":
            await event_loop.on_caller(self._call_here, work)
            return
        method = getattr(await event_loop.on_caller(self._local, work.service), work.call.method)
        await event_loop.together(*map(attempt, range(len(work.items))))

    def _call_here(self, work: Work) -> None:
        with self._lock:
            attempt = functools.partial(jobs.attempt, getattr(self._local(work.service), work.call.method))
            with seeded(0 if work.call.reseeds else None):
                for index, item in enumerate(work.items):
                    work.settle(index, attempt(item, *work.call.args))

    def _local(self, service: Service) -> Any:
        with self._lock:
            if service.key not in self._local_services:
                if isinstance(built := jobs.attempt(service.build, 0), Failure):
                    raise jobs.unbuilt(service, built)
                self._local_services[service.key] = built
                weakref.finalize(service, self._local_services.pop, service.key, None)
            return self._local_services[service.key]


def _shrinking_shares(count: int, n_workers: int) -> Iterator[range]:
    """Large jobs first, for few messages, and small ones last, so that the workers finish together."""
    start = 0
    while start < count:
        size = min(_LARGEST_JOB, math.ceil((count - start) / (2 * n_workers - 1)))
        yield range(start, start + size)
        start += size
