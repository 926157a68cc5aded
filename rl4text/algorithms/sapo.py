"""SAPO: a sigmoid in place of the clip, so that a token's gradient fades as its ratio leaves 1."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

from rl4text.algorithms.grpo import GRPOAlgorithm
from rl4text.algorithms.policy_gradient import CLIP_KEYS
from rl4text.support.settings import Positive

if TYPE_CHECKING:
    from torch import Tensor

    from rl4text.models.rollouts import Rollouts


class SAPOAlgorithm(GRPOAlgorithm):
    id: Any = "sapo"
    tau_positive: Positive = 1.0
    tau_negative: Positive = 1.05

    unused_keys: ClassVar[tuple[str, ...]] = CLIP_KEYS

    def compute_loss(self, rollouts: Rollouts, logp_BT: Tensor) -> Tensor:
        advantages_BT, ratio_BT = rollouts.advantages_BT, (logp_BT - rollouts.logp_BT).exp()
        assert advantages_BT is not None
        tau_BT = (advantages_BT > 0) * self.tau_positive + (advantages_BT <= 0) * self.tau_negative
        return -advantages_BT * 4 / tau_BT * (tau_BT * (ratio_BT - 1)).sigmoid()
