"""Supervised fine-tuning: cross-entropy on the samples' references."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from rl4text.algorithms.base import Algorithm, own_function, per_token
from rl4text.support.settings import SettingError
from rl4text.types import Sample

if TYPE_CHECKING:
    from torch import Tensor

    from rl4text.envs.turns import Task
    from rl4text.models.model import Models, Policy
    from rl4text.models.rollouts import Rollouts


class SFTAlgorithm(Algorithm):
    id: Any = "sft"

    is_sampled: ClassVar[bool] = False

    def usable_samples(self, samples: list[Sample]) -> list[Sample]:
        kept = [sample for sample in samples if sample.references]
        if samples and not kept:
            raise SettingError(["data", "ground_truth"], "sft needs references, and no sample has one. Set {key}.")
        if n_left_out := len(samples) - len(kept):
            logging.getLogger("rl4text").warning("sft leaves out the %d samples that have no reference.", n_left_out)
        return kept

    def stored_rollouts(self, tasks: Sequence[Task], policy: Policy) -> Rollouts:
        from rl4text.algorithms.references import reference_rollouts  # It loads torch.

        return reference_rollouts(tasks, policy, policy.max_episode_length)

    def total_loss(self, rollouts: Rollouts, models: Models) -> Tensor:
        logp_BT = models.policy(rollouts).logp_BT
        if self.loss is None:
            return -logp_BT
        if rollouts.old_logp_BT is None:
            rollouts = rollouts.with_old_logp(logp_BT.detach())
        return per_token(own_function(self.loss)(rollouts, logp_BT), rollouts, "algorithm.loss")
