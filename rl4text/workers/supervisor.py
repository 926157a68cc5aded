"""Hands out jobs, hears their results, and replaces workers that die, hang or are lost. It runs on the event loop."""

import asyncio
import functools
import itertools
import pickle
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from contextvars import Context
from dataclasses import dataclass, field
from typing import Protocol

from rl4text.workers import pickling
from rl4text.workers.jobs import BUILD, Died, Lost, Order, RawResult, attempt, unbuilt
from rl4text.workers.work import Job, Work, after_death, after_loss

CLOSED = "The workers have been closed."


class Worker(Protocol):
    def send(self, order: Order) -> None: ...

    async def receive(self) -> list[RawResult]:
        """The next results. Raises `Died` or `Lost`."""

    def stop(self, grace: float = 0) -> None:
        """Ends the worker and all that it started, after up to `grace` seconds in which it may exit by itself."""


class Launcher(Protocol):
    """Where a pool's workers run."""

    def worker(self, number: int) -> Worker:
        """A new one, for a number that is present."""

    def present(self) -> Sequence[int]:
        """The numbers of the workers for which there is room now. Raises if there has long been none."""

    def close(self) -> None: ...


@dataclass
class _Load:
    """What one worker has in flight."""

    jobs: dict[int, Job] = field(default_factory=dict)
    """By the id of their order."""
    listener: asyncio.Task[None] | None = None
    main_is_taken: bool = False
    takes_no_more: bool = False
    needs_restart: bool = False
    """Whether work that was given up may linger in the worker, which is then replaced once it is idle."""


class Supervisor:
    def __init__(self, backend: Launcher, n_workers: int) -> None:
        self.workers: dict[int, Worker] = {}
        self.holders: defaultdict[int, dict[int, int]] = defaultdict(dict)
        """By a service's key and a slot, the worker that holds it. That is the slot's own, unless it was lost."""
        self.pins = defaultdict[int, set[int]](set)
        """By slot, whatever would be lost with its worker. While there is any, the slot is not moved or restarted."""
        self._backend, self._n_workers = backend, n_workers
        self._loads = defaultdict[int, _Load](_Load)
        self._queues = defaultdict[tuple[int | None, bool], deque[Job]](deque)
        """By slot, and by whether the jobs take turns, so that only a queue's first has to be looked at."""
        self._works: set[Work] = set()
        self._ids = itertools.count()
        self._is_stopped = False

    @property
    def is_busy(self) -> bool:
        return bool(self._works)

    def worker(self, number: int) -> Worker:
        if number not in self.workers:
            self.workers[number] = self._backend.worker(number)
        return self.workers[number]

    async def finish(self, work: Work, jobs: Iterable[Job]) -> None:
        work.ended = asyncio.get_running_loop().create_future()
        self._works.add(work)
        for job in jobs:
            self._queues[job.slot, job.takes_turns].append(job)
        self._hand_out()
        try:
            await work.ended
        except BaseException:
            await self._interrupt(load for load in self._loads.values() if work in (j.work for j in load.jobs.values()))
            raise
        finally:
            self._works.discard(work)

    async def give_up(self, error: Exception) -> None:
        for work in self._works:
            work.fail(error)
        await self._interrupt(self._loads.values())

    def stop(self) -> None:
        """From any thread."""
        self._is_stopped, deadline = True, time.monotonic() + 2
        try:
            while self.workers:
                self.workers.popitem()[1].stop(grace=max(0, deadline - time.monotonic()))
        finally:
            self._backend.close()

    def _hand_out(self) -> None:
        queues = [queue for queue in self._queues.values() if queue]
        if not queues or self._is_stopped:
            return
        try:
            present = list(self._backend.present())
        except Exception as error:
            for queue in queues:
                while queue:
                    queue.pop().work.fail(error)
            return
        if not present:
            asyncio.get_running_loop().call_later(0.2, self._hand_out)
            return
        draining: set[int] = set()
        for queue in sorted(queues, key=lambda queue: not queue[0].is_alone):
            while queue:
                if queue[0].work.is_over:
                    queue.popleft()
                elif (number := self._choose(queue[0], present, draining)) is not None:
                    self._send(number, queue.popleft())
                else:
                    break

    def _choose(self, job: Job, present: Sequence[int], draining: set[int]) -> int | None:
        """The worker that can take it now. A job that must be alone adds the one that it waits for to `draining`."""
        numbers = present if job.slot is None else [self._home(job, job.slot, present)]
        loads = {n: self._loads[n] for n in numbers if n not in draining and not self._loads[n].takes_no_more}
        free = [n for n, load in loads.items() if job.is_alone or not (job.takes_turns and load.main_is_taken)]
        number = min(free, key=lambda n: len(loads[n].jobs), default=None)
        if number is not None and job.is_alone and loads[number].jobs:
            draining.add(number)
            return None
        return number

    def _home(self, job: Job, slot: int, present: Sequence[int]) -> int:
        """Returns the slot's own worker, or a stand-in until there is room for that one and the slot is idle."""
        holder = self.holders[job.work.service.key].get(slot)
        if holder not in (None, slot) and (
            self.pins[slot] or any(j.slot == slot for j in self._loads[holder].jobs.values())
        ):
            return holder
        return slot if slot in present else present[slot % len(present)] if holder is None else holder

    def _send(self, number: int, job: Job) -> None:
        work, load, slot = job.work, self._loads[number], number if job.slot is None else job.slot
        holders, id = self.holders[work.service.key], next(self._ids)
        try:
            builder = b"" if holders.get(slot) == number else work.service.builder()
            body = pickling.dumps((work.call, [work.items[index] for index in job.indices]), "A worker's input")
            order = Order(id, work.service.key, slot, len(job.indices), work.timeout, work.call.on, builder, body)
            self.worker(number).send(order)
        except Exception as error:
            work.fail(error)
            return
        holders[slot], load.jobs[id] = number, job
        load.main_is_taken |= job.takes_turns
        load.takes_no_more |= job.is_alone
        self._keep_listening(number)

    def _keep_listening(self, number: int) -> None:
        load = self._loads[number]
        if load.jobs and load.listener is None:
            load.listener = asyncio.create_task(self._listen(number), context=Context())
            load.listener.add_done_callback(functools.partial(self._after_listening, number))

    async def _listen(self, number: int) -> None:
        load, worker = self._loads[number], self.workers[number]
        while load.jobs:
            n_jobs = len(load.jobs)
            for result in await worker.receive():
                self._hear(number, load, *result)
            if len(load.jobs) < n_jobs:
                load.takes_no_more = self._is_due_for_restart(number)
                self._hand_out()

    def _hear(self, number: int, load: _Load, order: int, position: int, pickled: bytes) -> None:
        job, result = load.jobs.get(order), attempt(pickle.loads, pickled)
        if job is None or (position == BUILD and result is None):
            return
        if position == BUILD:
            self.holders[job.work.service.key].pop(number if job.slot is None else job.slot, None)
            job.work.fail(unbuilt(job.work.service, result))
        else:
            job.finished.add(position)
            job.work.settle(job.indices[position], result)
            load.needs_restart |= getattr(result, "lingers", False)
        if position == BUILD or len(job.finished) == len(job.indices):
            del load.jobs[order]
            load.main_is_taken &= not job.takes_turns

    def _after_listening(self, number: int, listener: asyncio.Task[None]) -> None:
        load = self._loads[number]
        end = asyncio.CancelledError() if listener.cancelled() else listener.exception()
        load.listener = None
        if self._is_stopped:
            return
        is_unwanted = any(job.work.is_over for job in load.jobs.values())
        if end is None and not is_unwanted and not self._is_due_for_restart(number):
            self._keep_listening(number)
            return
        self._discard(number)
        for job in reversed(self._to_do_again(load, end)):
            self._queues[job.slot, job.takes_turns].appendleft(job)
        self._hand_out()

    def _is_due_for_restart(self, number: int) -> bool:
        load = self._loads[number]
        slots = (slot for holders in self.holders.values() for slot, holder in holders.items() if holder == number)
        return load.needs_restart and not load.jobs and not any(self.pins[slot] for slot in slots)

    def _to_do_again(self, load: _Load, end: BaseException | None) -> list[Job]:
        if isinstance(end, Died):
            return list(after_death(load.jobs, end))
        if isinstance(end, Lost):
            return list(after_loss(load.jobs, str(end), self._n_workers))
        if isinstance(end, Exception):
            for job in load.jobs.values():
                job.work.fail(end)
        return [again for job in load.jobs.values() for again in job.again(job.left, "its worker was replaced")]

    async def _interrupt(self, loads: Iterable[_Load]) -> None:
        """Replaces their workers, as nothing else stops a call, and queues again what is still wanted."""
        if listeners := [load.listener for load in loads if load.listener and load.listener.cancel()]:
            await asyncio.wait(listeners)

    def _discard(self, number: int) -> None:
        for holders in self.holders.values():
            for slot in [slot for slot, holder in holders.items() if holder == number]:
                del holders[slot]
        del self._loads[number]
        self.workers.pop(number).stop()
