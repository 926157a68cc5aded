"""CISPO: the ratio is capped and is only a weight, so that no token loses its gradient."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

from rl4text.algorithms.base import Aggregate
from rl4text.algorithms.grpo import GRPOAlgorithm
from rl4text.algorithms.policy_gradient import CLIP_KEYS
from rl4text.support.settings import Positive

if TYPE_CHECKING:
    from torch import Tensor

    from rl4text.models.rollouts import Rollouts


class CISPOAlgorithm(GRPOAlgorithm):
    id: Any = "cispo"
    max_ratio: Positive = 5.0
    loss_aggregation: Aggregate = "token"

    unused_keys: ClassVar[tuple[str, ...]] = CLIP_KEYS

    def compute_loss(self, rollouts: Rollouts, logp_BT: Tensor) -> Tensor:
        assert rollouts.advantages_BT is not None
        ratio_BT = (logp_BT.detach() - rollouts.logp_BT).exp()
        self.log("clip_fraction", ratio_BT[rollouts.trained_BT] > self.max_ratio)
        return -ratio_BT.clamp(max=self.max_ratio) * rollouts.advantages_BT * logp_BT
