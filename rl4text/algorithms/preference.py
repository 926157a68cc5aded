"""The base of algorithms that learn from P pairs, each a chosen row followed by a rejected row."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from rl4text.algorithms.base import Aggregate, Algorithm
from rl4text.data.settings import Form
from rl4text.support.settings import SettingError
from rl4text.types import Score

if TYPE_CHECKING:
    from torch import Tensor

    from rl4text.models.model import Models
    from rl4text.models.rollouts import Rollouts

_TIE = 1e-5
"""A smaller margin is only rounding error, as every margin is before DPO's first step."""


class PreferenceAlgorithm(Algorithm):
    """Batch sizes count completions, so each pair counts as two."""

    loss_aggregation: Aggregate = "sequence"

    unused_keys: ClassVar[tuple[str, ...]] = ("loss_aggregation", "loss")
    is_sampled: ClassVar[bool] = False
    learns_from: ClassVar[Form] = "pairs"
    needs_rewards: ClassVar[bool] = False
    evaluates_policy_alone: ClassVar[bool] = False

    def compare(self, rollouts: Rollouts, models: Models) -> tuple[Tensor, Tensor]:
        """Returns the model's reward for each row (B) of a micro-batch, and each pair's loss (P)."""
        raise NotImplementedError

    @property
    def rows_per_prompt(self) -> int:
        return 2

    def rows_in_minibatch(self, n_episodes: int) -> int:
        return min(self.minibatch_size or n_episodes, n_episodes)

    def check_sizes(self, n_episodes: int, max_episode_length: int) -> None:
        sizes = {("algorithm", key): getattr(self, key) for key in ("minibatch_size", "micro_batch_size")}
        for key, size in {("env", "n_envs"): n_episodes, **sizes}.items():
            if size and size % 2:
                raise SettingError(key, f"{{key}} ({size}) must be even: it counts completions, and a pair has two.")

    def total_loss(self, rollouts: Rollouts, models: Models) -> Tensor:
        rewards_B, loss_P = self.compare(rollouts, models)
        margin_P = margins(rewards_B)
        self._log("accuracy", margin_P > _TIE)
        self._log("margin", margin_P)
        self._log("chosen_reward", rewards_B[::2])
        self._log("rejected_reward", rewards_B[1::2])
        return loss_P.repeat_interleave(2)[:, None].expand_as(rollouts.trained_BT)

    def held_out_scores(self, rollouts: Rollouts, models: Models) -> list[Score]:
        rewards_B, loss_P = self.compare(rollouts, models)
        pairs = zip(rewards_B.view(-1, 2).tolist(), loss_P.tolist(), strict=True)
        return [
            Score(
                reward, extras={"side": side, "loss": loss, "accuracy": float(good - bad > _TIE), "margin": good - bad}
            )
            for (good, bad), loss in pairs
            for side, reward in (("chosen", good), ("rejected", bad))
        ]


def margins(values_B: Tensor) -> Tensor:
    """Returns each pair's chosen value minus its rejected value."""
    return values_B[::2] - values_B[1::2]


def logistic_loss(margin_P: Tensor) -> Tensor:
    """Returns -log(sigmoid(margin))."""
    return (-margin_P).logaddexp(margin_P.new_zeros(()))
