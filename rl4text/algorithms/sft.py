"""Supervised fine-tuning: cross-entropy on the samples' references, or on the assistant's turns of transcripts."""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

from rl4text.algorithms.base import Algorithm, own_function, per_token
from rl4text.data.samples.references import answers_of
from rl4text.data.samples.transcripts import Transcript
from rl4text.data.settings import Form
from rl4text.support.settings import SettingError
from rl4text.types import Sample, Score

if TYPE_CHECKING:
    from torch import Tensor

    from rl4text.data.encoding.stored import StoredEncoder, StoredRow
    from rl4text.envs.turns import Task
    from rl4text.models.model import Models
    from rl4text.models.rollouts import Rollouts


class SFTAlgorithm(Algorithm):
    id: Any = "sft"

    is_sampled: ClassVar[bool] = False
    learns_from: ClassVar[Form] = "answers"
    needs_rewards: ClassVar[bool] = False

    def has_answer(self, sample: Sample) -> bool:
        return bool(sample.references)

    def usable_samples(self, samples: list[Sample]) -> list[Sample]:
        kept = [sample for sample in samples if self.has_answer(sample)]
        if samples and not kept:
            advice = "Set {key}, or for whole transcripts data.messages."
            raise SettingError(["data", "ground_truth"], f"sft needs references, and no sample has one. {advice}")
        if n_left_out := len(samples) - len(kept):
            logging.getLogger("rl4text").warning("sft leaves out the %d samples that have no reference.", n_left_out)
        return kept

    def stored_rows(self, task: Task, encoder: StoredEncoder) -> list[StoredRow]:
        """Encodes one answer. If the sample has several references, the task's seed chooses one."""
        assert task.sample is not None
        answers = answers_of(task.sample)
        answer = answers[task.seed % len(answers)]
        if isinstance(task.sample, Transcript):
            return encoder.together(task.sample, [answer])
        return [encoder.reference(task.sample, task.prompt_ids or encoder.prompts(task.sample).ids, answer)]

    def annotate(self, rollouts: Rollouts, models: Models) -> Rollouts:
        """Computes old log-probabilities for a user's loss, unless the only update's forward pass gives them."""
        if self.loss is None or (self.n_epochs == 1 and self.rows_in_minibatch(len(rollouts)) == len(rollouts)):
            return rollouts
        return replace(rollouts, logp_BT=models.logprobs(models.policy, rollouts, 1.0))

    def total_loss(self, rollouts: Rollouts, models: Models) -> Tensor:
        logp_BT = models.policy(rollouts).logp_BT
        if self.loss is None:
            return -logp_BT
        if rollouts.old_logp_BT is None:
            rollouts = rollouts.with_old_logp(logp_BT.detach())
        return per_token(own_function(self.loss)(rollouts, logp_BT), rollouts, "algorithm.loss")

    def held_out_scores(self, rollouts: Rollouts, models: Models) -> list[Score]:
        loss_B = -models.policy(rollouts).logp_BT.sum(1) / rollouts.trained_BT.sum(1)
        return [Score(None, extras={"loss": loss}) for loss in loss_B.tolist()]
