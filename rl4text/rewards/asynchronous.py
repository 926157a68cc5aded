"""Rewards that wait rather than compute, and so overlap their calls."""

import asyncio
import contextlib
from collections.abc import Generator, Sequence
from concurrent.futures import Future
from contextvars import ContextVar

from rl4text.rewards import event_loop
from rl4text.rewards.base import Reward, seed_of
from rl4text.support.seeds import seeded_coroutine
from rl4text.types import Completion, Score

_deadline: ContextVar[tuple[asyncio.Timeout, float | None]] = ContextVar("deadline")
"""The running call's deadline, and the seconds that it allows."""


class Overdue(TimeoutError):
    """A call was cancelled at its deadline, which does not stop the threads or processes that it started."""


class AsyncReward(Reward):
    """A subclass defines `call`. All calls of a process run on one event loop, so they may share a client."""

    batch_size = 1
    _max_wait: float = 0
    """The most seconds from the start of a call's first `pause` to the end of its last."""

    async def call(self, completions: Sequence[Completion]) -> list[Score]:
        """One call's scores: of one scope, or of at most `batch_size` completions."""
        raise NotImplementedError

    def __call__(self, completions: Sequence[Completion]) -> list[Score]:
        alone = self.batch_size == 1 and self.scope == "completion"
        calls = [[completion] for completion in completions] if alone else [completions]
        with contextlib.closing(self._as_completed(calls, self.concurrency, self.timeout)) as ended:
            scores = {position: future.result() for position, future in ended}
        return [score for position in range(len(calls)) for score in scores[position]]

    def _as_completed(
        self, calls: Sequence[Sequence[Completion]], concurrency: int, timeout: float | None
    ) -> Generator[tuple[int, Future[list[Score]]], None, None]:
        slots = asyncio.Semaphore(concurrency)

        async def run(completions: Sequence[Completion]) -> list[Score]:
            try:
                async with slots, asyncio.timeout(timeout) as deadline:
                    _deadline.set((deadline, timeout))
                    return await seeded_coroutine(self.call(completions), seed_of(completions))
            except TimeoutError:
                if deadline.expired():
                    raise Overdue(f"timed out after {timeout:g} s") from None
                raise
            except SystemExit as error:  # It would end the loop, and every other call with it.
                raise RuntimeError(f"{self.name} called exit({error.code!r})") from error

        return event_loop.as_completed(map(run, calls))


async def pause(seconds: float) -> None:
    """Waits before a retry. The call's timeout starts anew when the wait is over."""
    deadline, timeout = _deadline.get((None, None))
    if deadline and timeout and not deadline.expired():
        deadline.reschedule(max(deadline.when() or 0, asyncio.get_running_loop().time() + seconds + timeout))
    await asyncio.sleep(seconds)
