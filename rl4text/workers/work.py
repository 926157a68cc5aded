"""Work under way, and who is to blame when a worker ends."""

import asyncio
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from rl4text.workers.jobs import BUILD, Call, Died, Failure, Service, unbuilt


class Work:
    """One `Pool.submit`."""

    def __init__(
        self,
        service: Service,
        call: Call,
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
    interruptions: int = 0
    false_starts: int = 0
    losses: int = 0
    finished: set[int] = field(default_factory=set)

    @property
    def takes_turns(self) -> bool:
        return self.work.call.on == "main"

    @property
    def left(self) -> list[int]:
        return [index for position, index in enumerate(self.indices) if position not in self.finished]

    def again(self, indices: Sequence[int], **changes: Any) -> "Job":
        return replace(self, indices=indices, finished=set(), **changes)


def after_death(jobs: Mapping[int, Job], death: Died) -> Iterator[Job]:
    """What to do again. An item fails only if nothing else was running, and other suspects are tried alone."""
    late = jobs.get(death.overdue) if death.overdue is not None else None
    for order, job in jobs.items():
        running = [position for own, position in death.running if own == order]
        if not death.running or BUILD in running:
            if job.false_starts and len(death.running) == len(running):
                job.work.fail(unbuilt(job.work.service, Failure(death.cause)))
            yield job.again(job.left, false_starts=1, is_alone=job.is_alone or len(death.running) > len(running))
            continue
        # Another service may have held up the late call, by holding the GIL. That shows when it happens twice.
        is_suspect = late is None or late.work.service is job.work.service or job.interruptions
        suspects = [job.indices[position] for position in running if is_suspect]
        if suspects and len(death.running) == 1 and (job.is_alone or all(death.running.values())):
            job.work.settle(suspects[0], Failure(death.cause))
        else:
            yield from (job.again([index], is_alone=True, false_starts=0) for index in suspects)
        if rest := [index for index in job.left if index not in suspects]:
            yield job.again(rest, interruptions=int(bool(running) and not suspects), false_starts=0)


def after_loss(jobs: Mapping[int, Job], cause: str, n_workers: int) -> Iterator[Job]:
    """What to do again. Only an item that goes on to bring down new workers by itself is to blame."""
    for job in jobs.values():
        left = job.left
        if job.losses <= n_workers:
            yield job.again(left, losses=job.losses + 1)
        elif len(left) > 1 or len(jobs) > 1:
            yield from (job.again([index], is_alone=True, losses=0) for index in left)
        else:
            job.work.settle(left[0], Failure(f"its worker was lost {job.losses + 1} times in a row. {cause}"))
