"""Dr. GRPO: GRPO without its two divisions, by the group's spread and by the completion's length."""

from typing import Any

from rl4text.algorithms.base import Aggregate
from rl4text.algorithms.grpo import GRPOAlgorithm, Scale


class DrGRPOAlgorithm(GRPOAlgorithm):
    id: Any = "dr_grpo"
    scale_rewards: Scale = "none"
    loss_aggregation: Aggregate = "constant"
