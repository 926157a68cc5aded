"""Which prompt to train on next, given how earlier ones turned out."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rl4text.errors import UsageError
from rl4text.types import Sample

_MAX_REJECTIONS = 1000


class Curriculum:
    """Subclass it, and name the class in `data.curriculum`. Where sources have weights, each gets one of its own."""

    def __init__(self, samples: Sequence[Sample]) -> None:
        self.samples = samples
        self.state: dict[str, Any] = {}
        """All that it learns, which checkpoints hold: numbers, texts, lists, and dicts whose keys are texts."""

    def next(self, rng: np.random.Generator) -> int:
        """The place in `samples` of the next prompt. It must draw only from `rng`."""
        raise NotImplementedError

    def observe(self, index: int, returns: Sequence[float]) -> None:
        """Gets the returns of a prompt's scored episodes, before they are trained on."""


class Difficulty(Curriculum):
    """Draws a prompt in proportion to the chance that its group will vary, and so teach something.

    That chance is a running mean, in which the latest group counts by `rate`. It starts at the mean of the prompts with
    the same source and `data_source`. `floor` is the least that counts, so that any prompt is tried again.
    """

    def __init__(self, samples: Sequence[Sample], rate: float = 0.5, floor: float = 0.05) -> None:
        super().__init__(samples)
        if not all(isinstance(share, int | float) and 0 < share <= 1 for share in (rate, floor)):
            raise UsageError(f"rate and floor should be above 0 and at most 1, not {rate!r} and {floor!r}.")
        self.rate, self.floor = rate, floor
        self.state = {"prompts": {}, "kinds": {}}

    def next(self, rng: np.random.Generator) -> int:
        """Draws by rejection, which takes the same time for any number of samples, unless all chances are tiny."""
        for _ in range(_MAX_REJECTIONS):
            index = int(rng.integers(len(self.samples)))
            if rng.random() < max(self._chance(index), self.floor):
                return index
        weights = np.maximum([self._chance(index) for index in range(len(self.samples))], self.floor)
        return int(rng.choice(len(weights), p=weights / weights.sum()))

    def observe(self, index: int, returns: Sequence[float]) -> None:
        if len(returns) < 2:
            return
        varied, chance, kind = min(returns) < max(returns), self._chance(index), self._kind(index)
        if str(index) not in self.state["prompts"]:  # Those that are drawn again are not typical of their kind.
            mean = self.state["kinds"].get(kind, 0.5)
            self.state["kinds"][kind] = mean + self.rate / 2 * (varied - mean)
        self.state["prompts"][str(index)] = chance + self.rate * (varied - chance)

    def _chance(self, index: int) -> float:
        return self.state["prompts"].get(str(index), self.state["kinds"].get(self._kind(index), 0.5))

    def _kind(self, index: int) -> str:
        sample = self.samples[index]
        return f"{sample.source} {sample.meta.get('data_source')}"
