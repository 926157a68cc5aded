"""Which prompt comes next, and which groups are worth training on."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl4text.algorithms.advantages import varies
from rl4text.data.prompts import EncodedPrompt
from rl4text.data.stored import StoredEncoder
from rl4text.envs.turns import Task
from rl4text.errors import suggestion
from rl4text.models.rollouts import Rollouts
from rl4text.support.seeds import derive_seed
from rl4text.support.settings import SettingError
from rl4text.training.summary import as_number
from rl4text.types import Sample


@dataclass
class Tasks:
    """Deals samples out an epoch at a time. Without any, the environment draws each from its task's seed."""

    seed: int
    purpose: str = "train"
    samples: Sequence[Sample] = ()
    encode: Callable[[Sample], EncodedPrompt] | None = None
    shuffle: bool = True
    filter_metric: str | None = None
    drawn: int = 0
    stored: StoredEncoder | None = None
    """For an algorithm that learns from the samples' own answers."""

    def next(self) -> Task:
        count, self.drawn = self.drawn, self.drawn + 1
        seed = derive_seed(self.seed, self.purpose, count)
        if not self.samples or self.encode is None:
            return Task(seed)
        epoch, place = divmod(count, len(self.samples))
        sample = self.samples[_order(len(self.samples), self.seed, epoch)[place] if self.shuffle else place]
        return Task(seed, sample, self.encode(sample).ids)

    def observe(self, groups: Rollouts) -> Tensor:
        """Sees how tasks turned out. Returns B: whether the row's group is kept, or is to be replaced by another.

        With DAPO's filter, it is kept if the metric differs among its scored completions.
        """
        if not (metric := self.filter_metric):
            return torch.ones(len(groups), dtype=torch.bool)
        values_B = groups.rewards_BT.double().sum(1) if metric == "reward" else _extra(groups, metric)
        known_B = groups.scored_B & ~values_B.isnan()
        known_groups = groups.group_B[known_B]
        return torch.isin(groups.group_B, known_groups[varies(values_B[known_B], known_groups)])

    def state(self) -> dict[str, Any]:
        """As JSON, for a checkpoint."""
        return {"seed": self.seed, "drawn": self.drawn}

    def restore(self, state: Mapping[str, Any]) -> None:
        self.seed, self.drawn = state["seed"], state["drawn"]


@functools.lru_cache(maxsize=2)
def _order(size: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng(derive_seed(seed, "order", epoch)).permutation(size)


def _extra(rollouts: Rollouts, metric: str) -> Tensor:
    """NaN in the rows that lack it. In a mixture, `accuracy` stands for any part's, and `math/accuracy` for one."""

    def value(extras: dict[str, object]) -> float | None:
        name = metric if metric in extras else next((name for name in extras if name.endswith(f"/{metric}")), "")
        return as_number(extras.get(name))

    values = [value(dict(score.extras)) for score in rollouts.scores]
    if all(value is None for value in values) and rollouts.scored_B.any():
        names = dict.fromkeys(["reward", *(name for score in rollouts.scores for name in score.extras)])
        problem = f"{metric} is not among the numbers that the rewards give. {suggestion(metric, names)}"
        raise SettingError(["algorithm", "filter_metric"], f"{{key}} {problem}")
    return torch.tensor([torch.nan if value is None else value for value in values], dtype=torch.float64)
