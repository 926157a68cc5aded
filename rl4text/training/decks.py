"""The training samples, as decks to deal from: one for all, or one for each source that has a share of its own."""

import functools
import json
import numbers
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from rl4text.data.curricula import Curriculum
from rl4text.errors import UsageError
from rl4text.support.seeds import derive_seed
from rl4text.support.storage import json_line
from rl4text.types import Sample


@dataclass
class Deck:
    samples: Sequence[Sample]
    weight: float = 1.0
    shuffle: bool = True
    curriculum: Curriculum | None = None

    def place(self, count: int, seed: int) -> int:
        """Of the sample that is drawn after `count` others. Without a curriculum, each comes once an epoch."""
        if self.curriculum is None:
            epoch, place = divmod(count, len(self.samples))
            return int(_order(len(self.samples), seed, epoch)[place]) if self.shuffle else place
        place = self.curriculum.next(np.random.default_rng(derive_seed(seed, "curriculum", count)))
        if not (isinstance(place, numbers.Integral) and 0 <= place < len(self.samples)):
            name = type(self.curriculum).__name__
            raise UsageError(f"{name}.next should return a place among {len(self.samples)} samples, not {place!r}.")
        return int(place)

    def try_out(self) -> None:
        """For a dry run: raises what its curriculum would in the first iteration."""
        if self.curriculum is not None:
            self.curriculum.observe(self.place(0, 0), [0.0, 1.0])
            self.learned()

    def learned(self) -> object:
        """A copy of its curriculum's state."""
        if self.curriculum is None:
            return None
        if (saved := json.loads(json_line(self.curriculum.state))) != self.curriculum.state:
            raise UsageError(
                f"A checkpoint would change {type(self.curriculum).__name__}.state. "
                "Keep to finite numbers, texts, lists, and dicts whose keys are texts."
            )
        return saved


def decks_of(
    samples: Sequence[Sample],
    weights: Mapping[str, float],
    shuffle: bool,
    curriculum: Callable[[Sequence[Sample]], Curriculum] | None,
) -> list[Deck]:
    """`weights` are by the name of a source. Without any, all samples are one deck."""
    by_source: Mapping[str, Sequence[Sample]] = {"": samples} if samples else {}
    if weights:
        by_source = grouped = defaultdict[str, list[Sample]](list)
        for sample in samples:
            grouped[str(sample.source)].append(sample)
        for name in weights.keys() - by_source.keys():
            raise UsageError(f"The source {name} has a share of the draws, and no sample left to train on.")
    return [
        Deck(own, weights.get(name, 1.0), shuffle, curriculum and curriculum(own)) for name, own in by_source.items()
    ]


@functools.lru_cache(maxsize=64)
def _order(size: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng(derive_seed(seed, "order", epoch)).permutation(size)
