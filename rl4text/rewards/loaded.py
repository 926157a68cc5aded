"""A reward as a pool's service: the worker's side of scoring."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rl4text.errors import UsageError
from rl4text.rewards import extras
from rl4text.rewards.asynchronous import AsyncReward
from rl4text.rewards.base import Progress, Reward, Scope, as_score, as_scores, fits_float32, out_of_range, seed_of
from rl4text.rewards.mixture import Mixture
from rl4text.rewards.progress import of_this_call
from rl4text.support.seeds import reseed, seeded
from rl4text.support.values import as_text
from rl4text.types import Completion, Score

Fields = tuple[float | None, extras.Packed, str | None]
"""A `Score` on its way back. As a tuple it pickles several times faster."""


@dataclass(frozen=True)
class Traits:
    """How a reward wants to be called. For a lazy one, only a worker that has built it can say."""

    scope: Scope
    batch_size: int
    timeout: float | None
    on_failure: float | None
    concurrency: int | None
    """None unless the reward is async."""
    pays_per_token: bool


class LoadedReward:
    def __init__(self, reward: Reward, _slot: int) -> None:
        self.reward = reward._load()
        self._recipe = reward  # While it lives, equal lazy rewards in this worker share its model.
        for part in self.reward._parts if isinstance(self.reward, Mixture) else ():
            inner = part.reward._load()
            if inner.scope in ("group", "iteration") or inner.timeout or inner.on_failure is not None:
                raise UsageError(
                    f"The scope, timeout and on_failure of {inner.name} would be ignored, because its Mixture is made "
                    "by a factory or is a subclass. Use a plain Mixture, with any factory as one of its parts."
                )

    def traits(self, _: Any) -> Traits:
        reward = self.reward
        concurrency = reward.concurrency if isinstance(reward, AsyncReward) else None
        options = reward.scope, reward.batch_size, reward.timeout, reward.on_failure
        return Traits(*options, concurrency, reward._has_per_token())

    def score(self, completions: Sequence[Completion], now: Progress) -> list[Fields]:
        token = of_this_call.set(now)
        try:
            reseed(seed_of(completions))
            return self._checked(self.reward(completions), len(completions))
        finally:
            of_this_call.reset(token)

    async def score_async(self, completions: Sequence[Completion], now: Progress) -> list[Fields]:
        assert isinstance(self.reward, AsyncReward)
        of_this_call.set(now)
        return self._checked(await self.reward._seeded_call(completions), len(completions))

    def corpus(self, completions: Sequence[Completion], now: Progress) -> Fields:
        token = of_this_call.set(now)
        try:
            with seeded(seed_of(completions)):
                score = as_score(self.reward.corpus(completions), self.reward)
        finally:
            of_this_call.reset(token)
        return score.value, extras.pack(score.extras), score.error

    def _checked(self, results: Any, count: int) -> list[Fields]:
        return [
            (score.value, extras.pack(score.extras), score.error and as_text(score.error))
            if score.value is None or fits_float32(score.value)
            else (None, extras.pack(score.extras), out_of_range(f"{self.reward.name} returned", score.value))
            for score in as_scores(results, count, self.reward)
        ]


def unpacked(fields: Fields) -> Score:
    value, packed, error = fields
    return Score(value, extras=extras.unpack(packed), error=error)
