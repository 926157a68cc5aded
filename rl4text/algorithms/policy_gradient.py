"""What the reinforcement-learning algorithms share: a reference model, advantages, and PPO's clipped loss."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from rl4text.algorithms import losses
from rl4text.algorithms.base import Algorithm, OwnFunction, own_function, per_token
from rl4text.errors import UsageError
from rl4text.support.settings import NonNegative, Positive, SettingError, Whole

if TYPE_CHECKING:
    from torch import Tensor

    from rl4text.models.model import Models, Outputs
    from rl4text.models.rollouts import Rollouts

CLIP_KEYS = ("clip_range", "clip_range_high", "dual_clip")
_TOP_TOKENS = 8


class PolicyGradient(Algorithm):
    clip_range: Positive | None = 0.2
    clip_range_high: Positive | None = None
    dual_clip: Annotated[Positive, Field(gt=1)] | None = None
    kl_coef: NonNegative = 0.0
    kl_target: Positive | None = None
    target_kl: Positive | None = None
    ent_coef: NonNegative = 0.0
    advantage: OwnFunction = None
    max_staleness: Annotated[Whole, Field(le=100)] = 0
    correction: Literal["cap", "mask", "center"] = "cap"
    correction_cap: Annotated[Positive, Field(ge=1)] = 2.0
    correction_range: tuple[Annotated[NonNegative, Field(lt=1)], Annotated[Positive, Field(gt=1)]] = (0.5, 5.0)

    adapter_rate_factor: ClassVar[int] = 40
    kl_in_loss: ClassVar[bool] = False
    """If false, the KL penalty is subtracted from the rewards instead."""

    @model_validator(mode="after")
    def _can_adapt(self) -> Self:
        if self.kl_target is not None and self.kl_coef == 0:
            raise SettingError(["kl_target"], "{key} scales kl_coef, which must then start above 0.")
        return self

    @model_validator(mode="after")
    def _can_center(self) -> Self:
        if self.correction == "center":
            self._refuse_own_loss()
        return self

    def _refuse_own_loss(self) -> None:
        names = "compute_loss", "ratio", "total_loss"
        has_own_loss = any(getattr(type(self), name) is not getattr(PolicyGradient, name) for name in names)
        if has_own_loss or self.loss is not None:
            owner = "this run" if self.loss is not None else self.display_name
            raise SettingError(
                ["correction"], f"{{key}} center replaces the clipped loss, and {owner} has another. Use mask."
            )

    # Subclasses override these methods.

    def compute_advantages(self, rollouts: Rollouts) -> Tensor:
        """Returns advantages (BT, or B) for the iteration's scored rows, whose `rewards_BT` has any penalties."""
        raise NotImplementedError

    def compute_loss(self, rollouts: Rollouts, logp_BT: Tensor) -> Tensor:
        """Returns a micro-batch's loss (BT) at the current `logp_BT`. KL, entropy and critic terms are added later."""
        assert rollouts.advantages_BT is not None
        low, high = self.clip_range, self.clip_range_high or self.clip_range
        ratio_BT = self.ratio(logp_BT - rollouts.logp_BT, rollouts.trained_BT)
        loss_BT, clipped_BT = losses.clipped_surrogate(ratio_BT, rollouts.advantages_BT, low, high, self.dual_clip)
        self.log("clip_fraction", clipped_BT[rollouts.trained_BT])
        return loss_BT

    def ratio(self, log_ratio_BT: Tensor, trained_BT: Tensor) -> Tensor:
        """Returns the ratio to clip (BT): by default, each token's current probability over its old one."""
        return log_ratio_BT.exp()

    # The loop reaches the methods above through these.

    @property
    def iterations_ahead(self) -> int:
        return self.max_staleness

    @property
    def n_top_tokens(self) -> int:
        return _TOP_TOKENS if self.correction == "center" else 0

    @property
    def frozen_copies(self) -> list[str]:
        return ["reference"] if self.kl_coef > 0 else []

    def annotate(self, rollouts: Rollouts, models: Models) -> Rollouts:
        rollouts = replace(rollouts, rewards_BT=rollouts.rewards_BT.clone())  # A user's advantage may modify it.
        if reference := models.frozen.get("reference"):
            rollouts = replace(rollouts, ref_logp_BT=models.logprobs(reference, rollouts))
            self._log("kl", (rollouts.logp_BT - rollouts.ref_logp_BT)[rollouts.trained_BT])  # type: ignore[operator]
            self._log("kl_coef", self.kl_coef)
        penalised = self.with_returns(replace(rollouts, rewards_BT=self.penalised_rewards(rollouts, models)), models)
        advantages_BT = per_token(self.compute_advantages(penalised), rollouts, "compute_advantages")
        rollouts = replace(penalised, rewards_BT=rollouts.rewards_BT, advantages_BT=advantages_BT.detach())
        if self.advantage is None:
            return rollouts
        own_BT = per_token(own_function(self.advantage)(rollouts), rollouts, "algorithm.advantage")
        return replace(rollouts, advantages_BT=own_BT.detach())

    def penalised_rewards(self, rollouts: Rollouts, models: Models) -> Tensor:
        if rollouts.ref_logp_BT is None or self.kl_in_loss:
            return rollouts.rewards_BT
        return rollouts.rewards_BT - self.kl_coef * (rollouts.logp_BT - rollouts.ref_logp_BT)

    def with_returns(self, rollouts: Rollouts, models: Models) -> Rollouts:
        """Adds the critic's values and returns, if the algorithm has a critic."""
        return rollouts

    def total_loss(self, rollouts: Rollouts, models: Models) -> Tensor:
        temperature = models.policy.sampling.training_temperature
        wanted = {"entropy": self.ent_coef > 0, "values": self.has_critic, "top": self.n_top_tokens > 0}
        outputs = models.policy(rollouts, temperature, **wanted)
        return self.loss_of(rollouts, outputs)

    def loss_of(self, rollouts: Rollouts, outputs: Outputs) -> Tensor:
        logp_BT = outputs.logp_BT
        if rollouts.old_logp_BT is None:  # This is the iteration's only update, so the policy has not moved.
            rollouts = rollouts.with_old_logp(logp_BT.detach())
        places = rollouts.trained_BT.nonzero(as_tuple=True)  # Each use of the mask itself would wait for the device.
        self._log("approx_kl", losses.kl_estimate(rollouts.logp_BT, logp_BT.detach())[places])
        sampler_logp_BT = rollouts.untruncated_logp_BT
        if sampler_logp_BT is None and rollouts.sampler_logp_BT is not None:
            self._log("sampler/kl", losses.kl_estimate(rollouts.sampler_logp_BT, logp_BT.detach())[places])
            sampler_logp_BT = rollouts.sampler_logp_BT if self.max_staleness or self.correction != "cap" else None
        return self._corrected_loss(rollouts, outputs, sampler_logp_BT) + self.other_terms(rollouts, outputs)

    def _corrected_loss(self, rollouts: Rollouts, outputs: Outputs, sampler_logp_BT: Tensor | None) -> Tensor:
        """Returns the policy loss (BT), corrected for the gap between the sampler and the policy."""
        logp_BT = outputs.logp_BT
        if sampler_logp_BT is None:
            return self._policy_loss(rollouts, logp_BT)
        if self.correction == "cap":
            weight_BT = losses.importance_weight(rollouts.logp_BT, sampler_logp_BT, self.correction_cap)
            return self._policy_loss(rollouts, logp_BT) * weight_BT
        ratio_BT = (logp_BT.detach() - sampler_logp_BT).exp()
        kept_BT = losses.is_within(ratio_BT, self.correction_range)
        self._log("sampler/masked", ~kept_BT[rollouts.trained_BT])
        if self.correction == "mask":
            return self._policy_loss(rollouts.with_old_logp(sampler_logp_BT), logp_BT).where(kept_BT, 0)
        self._refuse_own_loss()  # `Learner.backward` may have been given one.
        assert rollouts.advantages_BT is not None and rollouts.sampler_logp_BT is not None
        assert rollouts.top_logp_BTK is not None and outputs.top_logp_BTK is not None
        # A server's top-k and top-p rescaled its top tokens by the same factor as the sampled token.
        top_logp_BTK = rollouts.top_logp_BTK + (sampler_logp_BT - rollouts.sampler_logp_BT)[..., None]
        mean_BT = losses.expected_score(outputs.top_logp_BTK, top_logp_BTK, self.correction_range)
        return -rollouts.advantages_BT * (ratio_BT.where(kept_BT, 0) * logp_BT - mean_BT)

    def _policy_loss(self, rollouts: Rollouts, logp_BT: Tensor) -> Tensor:
        loss_BT = per_token(self.compute_loss(rollouts, logp_BT), rollouts, "compute_loss")
        if not loss_BT.requires_grad:
            raise UsageError("compute_loss has no gradient. Use its argument logp_BT: rollouts.logp_BT is the old one.")
        if self.loss is None:
            return loss_BT
        return per_token(own_function(self.loss)(rollouts, logp_BT), rollouts, "algorithm.loss")

    def other_terms(self, rollouts: Rollouts, outputs: Outputs) -> Tensor:
        terms_BT = -self.ent_coef * outputs.entropy_BT
        if self.kl_in_loss and rollouts.ref_logp_BT is not None:
            return terms_BT + self.kl_coef * losses.kl_estimate(outputs.logp_BT, rollouts.ref_logp_BT)
        return terms_BT

    def has_moved_too_far(self, statistics: Mapping[str, float]) -> bool:
        return self.target_kl is not None and statistics.get("approx_kl", 0) > 1.5 * self.target_kl

    def adapt(self, metrics: Mapping[str, Any], models: Models) -> dict[str, float]:
        if self.kl_target is None or metrics["kl"] is None:
            return {}
        return {"kl_coef": adapt_kl_coef(self.kl_coef, metrics["kl"], self.kl_target)}


def adapt_kl_coef(kl_coef: float, kl: float, target: float) -> float:
    return kl_coef * (1 + 0.1 * min(max((kl - target) / target, -0.2), 0.2))
