"""On-policy distillation: on its own samples, the student moves towards a teacher's whole distribution."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, cast

from pydantic import AfterValidator, field_validator

from rl4text.algorithms.base import Aggregate
from rl4text.algorithms.grpo import GRPOAlgorithm
from rl4text.models.settings import ModelSettings
from rl4text.models.weights.folders import resolve
from rl4text.support.settings import Count
from rl4text.types import Score

if TYPE_CHECKING:
    from torch import Tensor

    from rl4text.models.model import Model, Models, Outputs, Policy
    from rl4text.models.rollouts import Rollouts
    from rl4text.models.teacher import Teacher


class DistillAlgorithm(GRPOAlgorithm):
    """Minimises the KL divergence to the teacher, plus GRPO's loss if there are rewards."""

    id: Any = "distill"
    teacher: Annotated[ModelSettings, AfterValidator(lambda model: resolve(model))]
    loss_aggregation: Aggregate = "token"
    group_size: Count = 1

    needs_rewards: ClassVar[bool] = False
    evaluates_policy_alone: ClassVar[bool] = False

    @field_validator("group_size")
    @classmethod
    def _has_rivals(cls, size: int) -> int:
        """Allows a group of one, whose completion is compared with the whole iteration."""
        return size

    def check_model(self, model_config: Any, tokenizer: Any, limits: tuple[int, int]) -> None:
        from rl4text.models.teacher import check_teacher  # This import loads torch.

        check_teacher(self.teacher, model_config, tokenizer, limits)

    def frozen_models(self, policy: Policy) -> dict[str, Model]:
        from rl4text.models.teacher import Teacher

        return super().frozen_models(policy) | {"teacher": Teacher(self.teacher, policy)}

    def compute_advantages(self, rollouts: Rollouts) -> Tensor:
        group_B = rollouts.group_B if self.group_size > 1 else 0 * rollouts.group_B
        return super().compute_advantages(replace(rollouts, group_B=group_B))

    def rows_with_gradient(self, minibatch: Rollouts) -> Tensor:
        return minibatch.trained_BT.any(1)

    def total_loss(self, rollouts: Rollouts, models: Models) -> Tensor:
        outputs, kl_BT = _compare(rollouts, models)
        self._log("teacher_kl", kl_BT[rollouts.trained_BT])
        return kl_BT + self.loss_of(rollouts, outputs)

    def held_out_scores(self, rollouts: Rollouts, models: Models) -> list[Score]:
        loss_B = _compare(rollouts, models)[1].sum(1) / rollouts.trained_BT.sum(1)
        return [Score(None, extras={"loss": loss}) for loss in loss_B.tolist()]


def _compare(rollouts: Rollouts, models: Models) -> tuple[Outputs, Tensor]:
    teacher = cast("Teacher", models.frozen["teacher"])
    return teacher.compare(models.policy, rollouts, models.policy.sampling.training_temperature)
