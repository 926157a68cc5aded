"""Group relative policy optimisation: a completion is compared with the others of its prompt, and needs no critic."""

from __future__ import annotations

import functools
import logging
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, field_validator

from rl4text.algorithms import advantages
from rl4text.algorithms.base import Aggregate
from rl4text.algorithms.policy_gradient import PolicyGradient
from rl4text.support.settings import Count, NonNegative, SettingError, Whole

if TYPE_CHECKING:
    from torch import Tensor

    from rl4text.models.model import Models
    from rl4text.models.rollouts import Rollouts


def _scale(value: Any) -> Any:
    return {True: "group", False: "none", None: "none"}[value] if value is None or isinstance(value, bool) else value


Scale = Annotated[Literal["group", "batch", "none"], BeforeValidator(_scale)]
Buffer = Whole | Literal["auto"] | None
"""A number of tokens. `auto` is a fifth of the episode's limit."""


@functools.cache  # The cache makes it warn once, not in every iteration.
def _warn_of_overlong_penalty(limit: int) -> None:
    logging.getLogger("rl4text").warning(
        "Over three quarters of the completions reach env.max_episode_length (%d), so the overlong penalty mostly "
        "teaches the model to stop early, which can ruin its text. If they are meant to run to the limit, set "
        "algorithm.overlong_buffer to 0. Otherwise raise the limit.",
        limit,
    )


class GRPOAlgorithm(PolicyGradient):
    """Subclass it for an algorithm that compares a group's completions."""

    id: Any = "grpo"
    learning_rate: NonNegative = 1e-6
    loss_aggregation: Aggregate = "sequence"
    group_size: Count = 8
    scale_rewards: Scale = "group"
    scale_epsilon: NonNegative = 1e-4
    mask_unfinished: bool = False
    filter_metric: str | None = None
    filter_rounds: Count = 10
    overlong_buffer: Buffer = 0

    rate_follows_width: ClassVar[bool] = True
    kl_in_loss: ClassVar[bool] = True

    @field_validator("group_size")
    @classmethod
    def _has_rivals(cls, size: int) -> int:
        if size < 2:
            raise ValueError("must be at least 2: a completion is compared with its group")
        return size

    def compute_advantages(self, rollouts: Rollouts) -> Tensor:
        rewards_B = rollouts.rewards_BT.sum(1)
        return self.scaled(advantages.minus_group_mean(rewards_B, rollouts.group_B), rollouts)

    def scaled(self, advantages_B: Tensor, rollouts: Rollouts) -> Tensor:
        if self.scale_rewards == "none":
            return advantages_B
        among_B = rollouts.group_B if self.scale_rewards == "group" else 0 * rollouts.group_B
        return advantages.over_std(advantages_B, rollouts.rewards_BT.sum(1), among_B, self.scale_epsilon)

    def penalised_rewards(self, rollouts: Rollouts, models: Models) -> Tensor:
        """Adds the overlong penalty, in float64 so that rounding cannot make equal returns differ."""
        rewards_BT, limit = super().penalised_rewards(rollouts, models).double(), models.policy.max_episode_length
        if buffer := self._overlong_tokens(limit):
            penalty_B = advantages.overlong_penalty(rollouts.length_B, limit, buffer).double()
            if (penalty_B == -1).double().mean() > 0.75:
                _warn_of_overlong_penalty(limit)
            return rewards_BT.scatter_add(1, rollouts.length_B[:, None] - 1, penalty_B[:, None])
        return rewards_BT

    def rows_to_train(self, rollouts: Rollouts) -> Rollouts:
        return rollouts.select(rollouts.finished_B) if self.mask_unfinished else rollouts

    def rows_with_gradient(self, minibatch: Rollouts) -> Tensor:
        """Skips rows with zero advantage, where a built-in loss is 0. A user's loss may not be, so it gets all."""
        parts = type(self).compute_loss, type(self).other_terms, type(self).total_loss
        built_in = self.loss is None and all(part.__module__.startswith("rl4text.algorithms.") for part in parts)
        if built_in and not (self.kl_coef or self.ent_coef) and minibatch.advantages_BT is not None:
            return minibatch.advantages_BT.ne(0).any(1)
        return super().rows_with_gradient(minibatch)

    @property
    def rows_per_prompt(self) -> int:
        return self.group_size

    @property
    def group_filter(self) -> tuple[str | None, int]:
        return (self.filter_metric, self.filter_rounds) if self.filter_metric else super().group_filter

    def check_sizes(self, n_episodes: int, max_episode_length: int) -> None:
        if n_episodes % self.group_size:
            problem = f"({self.group_size}) must divide n_envs, the {n_episodes} episodes of an iteration."
            raise SettingError(["algorithm", "group_size"], f"{{key}} {problem}")
        if self._overlong_tokens(max_episode_length) > max_episode_length:
            problem = f"({self.overlong_buffer}) is longer than max_episode_length ({max_episode_length})."
            raise SettingError(["algorithm", "overlong_buffer"], f"{{key}} {problem}")

    def _overlong_tokens(self, max_episode_length: int) -> int:
        return max_episode_length // 5 if self.overlong_buffer == "auto" else self.overlong_buffer or 0
