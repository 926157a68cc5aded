"""REINFORCE leave-one-out: a completion is one action, and its baseline is the mean of the rest of its group."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

from rl4text.algorithms import advantages
from rl4text.algorithms.grpo import GRPOAlgorithm, Scale

if TYPE_CHECKING:
    from torch import Tensor

    from rl4text.models.rollouts import Rollouts


class RLOOAlgorithm(GRPOAlgorithm):
    id: Any = "rloo"
    scale_rewards: Scale = "none"

    kl_in_loss: ClassVar[bool] = False

    def compute_advantages(self, rollouts: Rollouts) -> Tensor:
        return self.scaled(advantages.leave_one_out(rollouts.rewards_BT.sum(1), rollouts.group_B), rollouts)

    def ratio(self, log_ratio_BT: Tensor, trained_BT: Tensor) -> Tensor:
        return (log_ratio_BT * trained_BT).sum(1).exp()[:, None].expand_as(trained_BT)
