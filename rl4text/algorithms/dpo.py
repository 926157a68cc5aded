"""Direct preference optimisation: an answer's reward is how much likelier the policy has made it than the reference."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from rl4text.algorithms.preference import PreferenceAlgorithm, logistic_loss, margins
from rl4text.data.samples.pairs import pair_of
from rl4text.support.settings import NonNegative, Positive, SettingError

if TYPE_CHECKING:
    from torch import Tensor

    from rl4text.data.encoding.stored import StoredEncoder, StoredRow
    from rl4text.envs.turns import Task
    from rl4text.models.model import Models
    from rl4text.models.rollouts import Rollouts


class DPOAlgorithm(PreferenceAlgorithm):
    id: Any = "dpo"
    learning_rate: NonNegative = 1e-6
    beta: Positive = 0.1
    loss_type: Literal["sigmoid", "robust", "ipo"] = "sigmoid"
    label_smoothing: Annotated[NonNegative, Field(lt=0.5)] = 0.0
    sft_coef: NonNegative = 0.0

    @model_validator(mode="after")
    def _can_smooth(self) -> Self:
        if self.label_smoothing and self.loss_type == "ipo":
            raise SettingError(["label_smoothing"], "{key} does not apply to the ipo loss.")
        return self

    @property
    def frozen_copies(self) -> list[str]:
        return ["reference"]

    def stored_rows(self, task: Task, encoder: StoredEncoder) -> list[StoredRow]:
        assert task.sample is not None
        return encoder.together(task.sample, pair_of(task.sample))

    def annotate(self, rollouts: Rollouts, models: Models) -> Rollouts:
        """Stores the SFT term's weights as advantages. They make it a mean over the iteration's chosen tokens."""
        assert rollouts.chosen_B is not None
        learnt_BT = rollouts.trained_BT & rollouts.chosen_B[:, None]
        return replace(rollouts, advantages_BT=learnt_BT * (rollouts.chosen_B.sum() / learnt_BT.sum()))

    def compare(self, rollouts: Rollouts, models: Models) -> tuple[Tensor, Tensor]:
        assert rollouts.advantages_BT is not None
        # Both models get the same micro-batch, so they round alike and an untrained policy's rewards are exactly 0.
        ref_logp_BT = models.frozen["reference"](rollouts).logp_BT
        logp_BT = models.policy(rollouts).logp_BT
        log_ratio_B = (logp_BT - ref_logp_BT).sum(1)
        sft_P = -(rollouts.advantages_BT * logp_BT).sum(1)[::2]
        return self.beta * log_ratio_B, self.pair_loss(log_ratio_B, rollouts.trained_BT.sum(1)) + self.sft_coef * sft_P

    def pair_loss(self, log_ratio_B: Tensor, n_tokens_B: Tensor) -> Tensor:
        if self.loss_type == "ipo":
            return (margins(log_ratio_B / n_tokens_B) - 1 / (2 * self.beta)).square()
        margin_P, noise = self.beta * margins(log_ratio_B), self.label_smoothing
        right_P, flipped_P = (1 - noise) * logistic_loss(margin_P), noise * logistic_loss(-margin_P)
        return (right_P - flipped_P) / (1 - 2 * noise) if self.loss_type == "robust" else right_P + flipped_P
