"""A Bradley-Terry reward model: a scalar head on the state after a text's last token."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from rl4text.algorithms.preference import PreferenceAlgorithm, logistic_loss, margins
from rl4text.data.chats.template import text_of
from rl4text.data.chats.text import shared_length
from rl4text.data.encoding.images import named
from rl4text.data.encoding.stored import StoredEncoder, StoredRow
from rl4text.data.samples.pairs import pair_of
from rl4text.errors import UsageError
from rl4text.support.settings import NonNegative
from rl4text.types import Sample

if TYPE_CHECKING:
    from torch import Tensor

    from rl4text.envs.turns import Task
    from rl4text.models.model import Model, Models, Policy
    from rl4text.models.rollouts import Rollouts


class RewardModelAlgorithm(PreferenceAlgorithm):
    id: Any = "reward_model"
    learning_rate: NonNegative = 1e-4
    center_coef: NonNegative = 0.0

    has_critic: ClassVar[bool] = True
    writes_text: ClassVar[bool] = False

    def check_model(self, model_config: Any, tokenizer: Any, limits: tuple[int, int]) -> None:
        from rl4text.models.weights.classifier import empty_classifier  # This import loads torch.

        empty_classifier(model_config)

    def usable_samples(self, samples: list[Sample]) -> list[Sample]:
        for sample in samples:
            if sample.images:
                raise UsageError(f"reward_model reads only text, and {named(sample)} has images.")
        return samples

    def frozen_models(self, policy: Policy) -> dict[str, Model]:
        from rl4text.models.weights.classifier import load_head

        assert policy.value_head is not None
        load_head(policy)
        policy.value_head.bias.requires_grad_(False)  # It stays 0, as a sequence classifier has no bias.
        return {}

    def stored_rows(self, task: Task, encoder: StoredEncoder) -> list[StoredRow]:
        """Encodes a pair with the `classifier` reward's code, so that it later scores the same tokens."""
        assert task.sample is not None
        answers = pair_of(task.sample)
        inputs, cuts = zip(*encoder.for_reward_model.together(task.sample, answers), strict=True)
        rows = [row["input_ids"] for row in inputs]
        n_given = max(1, shared_length(*rows))
        # A value is read from the state that predicts a token, so a filler follows the last one, and is never read.
        return [
            StoredRow(text_of(answer[-1]), ids[:n_given], [*ids[n_given:], 0], _only_last(len(ids) - n_given), not cut)
            for answer, ids, cut in zip(answers, rows, cuts, strict=True)
        ]

    def compare(self, rollouts: Rollouts, models: Models) -> tuple[Tensor, Tensor]:
        rewards_B = models.policy(rollouts, logp=False, values=True).values_BT.sum(1)
        min_margin_P = rewards_B.new_tensor([each.sample.meta.get("margin", 0) for each in rollouts.completions[::2]])
        off_center_P = rewards_B.view(-1, 2).sum(1).square()
        return rewards_B, logistic_loss(margins(rewards_B) - min_margin_P) + self.center_coef * off_center_P

    def save_model(self, policy: Policy, folder: Path) -> None:
        from rl4text.models.weights.classifier import save_classifier

        save_classifier(policy, folder)


def _only_last(n_before: int) -> list[bool]:
    return [False] * n_before + [True]
