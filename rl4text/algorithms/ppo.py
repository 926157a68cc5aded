"""Proximal policy optimisation, with a critic, and a KL penalty in the rewards."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

from rl4text.algorithms import advantages, losses
from rl4text.algorithms.policy_gradient import PolicyGradient
from rl4text.support.settings import NonNegative, Positive, Share

if TYPE_CHECKING:
    from torch import Tensor

    from rl4text.models.model import Models, Outputs
    from rl4text.models.rollouts import Rollouts


class PPOAlgorithm(PolicyGradient):
    """Subclass it for an algorithm with a critic."""

    id: Any = "ppo"
    kl_coef: NonNegative = 0.05
    max_grad_norm: Positive | None = 0.5
    gamma: Share = 1.0
    gae_lambda: Share = 0.95
    vf_coef: NonNegative = 0.5
    clip_range_vf: Positive | None = None
    normalize_advantage: bool = True

    default_minibatches: ClassVar[int] = 4
    has_critic: ClassVar[bool] = True

    def with_returns(self, rollouts: Rollouts, models: Models) -> Rollouts:
        values_BT = models.values(rollouts) if rollouts.values_BT is None else rollouts.values_BT
        advantages_BT = advantages.gae(rollouts.rewards_BT, values_BT, rollouts.trained_BT, self.gamma, self.gae_lambda)
        return replace(rollouts, values_BT=values_BT, returns_BT=values_BT + advantages_BT)

    def compute_advantages(self, rollouts: Rollouts) -> Tensor:
        assert rollouts.returns_BT is not None and rollouts.values_BT is not None
        advantages_BT = rollouts.returns_BT - rollouts.values_BT
        return advantages.whiten(advantages_BT, rollouts.trained_BT) if self.normalize_advantage else advantages_BT

    def other_terms(self, rollouts: Rollouts, outputs: Outputs) -> Tensor:
        assert rollouts.returns_BT is not None and rollouts.values_BT is not None
        error_BT = losses.value_error(outputs.values_BT, rollouts.values_BT, rollouts.returns_BT, self.clip_range_vf)
        self._log("value_loss", error_BT[rollouts.trained_BT])
        return super().other_terms(rollouts, outputs) + self.vf_coef * error_BT
