"""A researcher's own algorithm, for `algorithm: {id: own_algorithm.py:Median, margin: 0.1}`."""

import torch

from rl4text import Rollouts
from rl4text.algorithms import GRPOAlgorithm


class Median(GRPOAlgorithm):
    """GRPO with the group's median as the baseline. A completion within `margin` of it teaches nothing."""

    margin: float = 0.0

    def compute_advantages(self, rollouts: Rollouts) -> torch.Tensor:
        rewards_B = rollouts.rewards_BT.sum(1)
        medians_B = torch.stack([rewards_B[rollouts.group_B == group].quantile(0.5) for group in rollouts.group_B])
        counts_B = (rewards_B - medians_B).abs() > self.margin
        self.log("median/counted", counts_B)
        return (rewards_B - medians_B) * counts_B
