"""NLPO: PPO that samples only from the tokens that a delayed copy of the policy finds likely."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from pydantic import field_validator

from rl4text.algorithms.ppo import PPOAlgorithm
from rl4text.sampling.sampler import TopMask
from rl4text.support.settings import Count

if TYPE_CHECKING:
    from rl4text.models.model import Models


class NLPOAlgorithm(PPOAlgorithm):
    id: Any = "nlpo"
    top_mask: int | float = 0.9
    min_tokens_to_keep: Count = 100
    target_update_iterations: Count = 5

    @field_validator("top_mask", mode="before")
    @classmethod
    def _share_or_count(cls, value: Any) -> Any:
        if (type(value) is int and value >= 1) or (type(value) is float and 0 < value <= 1):
            return value
        raise ValueError(f"should be a share of the probability (top-p) or a number of tokens (top-k), not {value!r}")

    @property
    def frozen_copies(self) -> list[str]:
        return [*super().frozen_copies, "mask"]

    def sampling_mask(self, models: Models) -> TopMask:
        return TopMask(models.frozen["mask"], self.top_mask, self.min_tokens_to_keep)

    def adapt(self, metrics: Mapping[str, Any], models: Models) -> dict[str, float]:
        if metrics["step"] % self.target_update_iterations == 0:
            models.frozen["mask"].lm.load_state_dict(models.policy.lm.state_dict())
        return super().adapt(metrics, models)
