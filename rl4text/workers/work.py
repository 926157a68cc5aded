"""Work under way, and who is to blame when a worker ends."""

import asyncio
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from rl4text.workers.jobs import BUILD, Died, Failure, Interrupted, MethodCall, Service, unbuilt


class Work:
    """One `Pool.submit`."""

    def __init__(
        self,
        service: Service,
        call: MethodCall,
        items: Sequence[Any],
        timeout: float,
        on_result: Callable[[int, Any], None] | None,
    ) -> None:
        self.service, self.call, self.items, self.timeout = service, call, items, timeout
        self.results: list[Any] = [None] * len(items)
        self.ended: asyncio.Future[None] | None = None
        self._on_result, self._n_left = on_result, len(items)

    @property
    def is_over(self) -> bool:
        return self.ended is not None and self.ended.done()

    def settle(self, index: int, result: Any) -> None:
        self.results[index] = result
        if self._on_result:
            self._on_result(index, result)
        self._n_left -= 1
        if not self._n_left and self.ended and not self.is_over:
            self.ended.set_result(None)

    def fail(self, error: BaseException) -> None:
        if self.ended and not self.is_over:
            self.ended.set_exception(error)


@dataclass
class Job:
    """The items that go to a worker together."""

    work: Work
    indices: Sequence[int]
    slot: int | None = None
    """The worker whose state it needs, if any."""
    is_alone: bool = False
    """Whether it must have its worker to itself, so that a crash or a hang can only be its own."""
    false_starts: int = 0
    losses: int = 0
    finished: set[int] = field(default_factory=set)

    @property
    def takes_turns(self) -> bool:
        """Whether it waits for a worker whose main thread is free, as any worker will do."""
        return self.work.call.on == "main" and self.slot is None

    @property
    def left(self) -> list[int]:
        return [index for position, index in enumerate(self.indices) if position not in self.finished]

    def again(self, indices: Sequence[int], cause: str, **changes: Any) -> Iterator["Job"]:
        """Yields a job for these items, whose worker has ended. If they must not be repeated, it settles them."""
        if not self.work.call.is_repeatable:
            for index in indices:
                self.work.settle(index, Interrupted(cause, is_suspect=changes.get("is_alone", False)))
        elif indices:
            yield replace(self, indices=indices, finished=set(), **changes)


def after_death(jobs: Mapping[int, Job], death: Died) -> Iterator[Job]:
    """Yields what to do again. The only suspect fails, and each of several is tried with a worker to itself."""
    all_suspects = _suspects(jobs, death)
    for order, job in jobs.items():
        positions = [position for own, position in all_suspects if own == order]
        if not all_suspects or BUILD in positions:
            if job.false_starts:
                job.work.fail(unbuilt(job.work.service, Failure(death.cause)))
            yield from job.again(job.left, death.cause, false_starts=1)
            continue
        suspects = [job.indices[position] for position in positions if position not in job.finished]
        for index in suspects:
            if len(all_suspects) == 1:
                job.work.settle(index, Failure(death.cause))
            else:
                yield from job.again([index], death.cause, is_alone=True, false_starts=0)
        yield from job.again([index for index in job.left if index not in suspects], death.cause, false_starts=0)


def _suspects(jobs: Mapping[int, Job], death: Died) -> list[tuple[int, int]]:
    """Returns the items that may have crashed the worker. If one ran on a thread, all that did are suspects."""
    on_threads = {
        (order, position)
        for order, job in jobs.items()
        for position in range(len(job.indices))
        if job.work.call.uses_threads and position not in job.finished
    }
    return sorted(on_threads.union(death.suspects)) if on_threads.intersection(death.suspects) else [*death.suspects]


def after_loss(jobs: Mapping[int, Job], cause: str, n_workers: int) -> Iterator[Job]:
    """Yields what to do again. Only an item that goes on to bring down new workers by itself is to blame."""
    for job in jobs.values():
        left = job.left
        if job.losses <= n_workers:
            yield from job.again(left, cause, losses=job.losses + 1)
        elif len(left) > 1 or len(jobs) > 1:
            for index in left:
                yield from job.again([index], cause, is_alone=True, losses=0)
        else:
            job.work.settle(left[0], Failure(f"its worker was lost {job.losses + 1} times in a row. {cause}"))
