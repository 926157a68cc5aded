"""Rewards that wait rather than compute, and so overlap their calls."""

import asyncio
from collections.abc import Sequence

from rl4text.rewards.base import Reward, seed_of
from rl4text.support import event_loop, steps
from rl4text.support.surroundings import Surroundings
from rl4text.types import Completion, Score
from rl4text.workers.deadlines import Overdue, Timer


class AsyncReward(Reward):
    """A subclass defines `call`. All calls of a worker run on one event loop, so they may share a client."""

    batch_size = 1

    async def call(self, completions: Sequence[Completion]) -> list[Score]:
        """One call's scores: of one scope, or of at most `batch_size` completions."""
        raise NotImplementedError

    def __call__(self, completions: Sequence[Completion]) -> list[Score]:
        return event_loop.run(self._call_all(completions), here=True)

    async def _call_all(self, completions: Sequence[Completion]) -> list[Score]:
        async def call(own: Sequence[Completion]) -> list[Score]:
            try:
                async with slots:
                    return await Timer(self.timeout).wait(self._seeded_call(own))
            except Overdue:
                raise TimeoutError(f"timed out after {self.timeout:g} s") from None

        alone, slots = self.batch_size == 1 and self.scope == "completion", asyncio.Semaphore(self.concurrency)
        calls = [[completion] for completion in completions] if alone else [completions]
        return [score for scores in await event_loop.together(*map(call, calls)) for score in scores]

    async def _seeded_call(self, completions: Sequence[Completion]) -> list[Score]:
        with steps.wrapped_in(Surroundings(seed_of(completions)).run):
            return await steps.in_steps(self.call(completions))
