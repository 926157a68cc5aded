"""DAPO: GRPO with a higher upper clip and a mean over tokens, which skips groups of equal rewards."""

from typing import Any, ClassVar

from rl4text.algorithms.base import Aggregate
from rl4text.algorithms.grpo import GRPOAlgorithm
from rl4text.support.settings import Positive


class DAPOAlgorithm(GRPOAlgorithm):
    id: Any = "dapo"
    clip_range_high: Positive | None = 0.28
    loss_aggregation: Aggregate = "token"
    filter_metric: str | None = "reward"

    default_minibatches: ClassVar[int] = 4
