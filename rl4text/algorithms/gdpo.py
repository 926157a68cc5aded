"""GDPO: each reward is normalised within its group before they are added, so that none drowns another."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar

from rl4text.algorithms import advantages
from rl4text.algorithms.grpo import GRPOAlgorithm

if TYPE_CHECKING:
    from torch import Tensor

    from rl4text.models.rollouts import Rollouts


class GDPOAlgorithm(GRPOAlgorithm):
    id: Any = "gdpo"

    unused_keys: ClassVar[tuple[str, ...]] = ("scale_rewards",)

    def compute_advantages(self, rollouts: Rollouts) -> Tensor:
        total_B = rollouts.rewards_BT.new_zeros(len(rollouts))
        for weight, rewards_B in _parts(rollouts):
            known_B = ~rewards_B.isnan()
            total_B[known_B] += weight * self._normalised(rewards_B[known_B], rollouts.group_B[known_B])
        return self._normalised(total_B, 0 * rollouts.group_B)

    def _normalised(self, rewards_B: Tensor, group_B: Tensor) -> Tensor:
        centred_B = advantages.minus_group_mean(rewards_B, group_B)
        return advantages.over_std(centred_B, rewards_B, group_B, self.scale_epsilon)


def _parts(rollouts: Rollouts) -> Iterator[tuple[float, Tensor]]:
    """Yields each reward's weight and values, with NaN where it does not apply. The remainder comes last: the
    environment's reward and the penalties, or all of a reward that is not a mixture."""
    scores, returns_B = rollouts.scores, rollouts.rewards_BT.sum(1)
    for name, weight in {name: weight for score in scores for name, weight in score.weights.items()}.items():
        values = [score.extras.get(name) for score in scores]
        yield weight, returns_B.new_tensor([float("nan") if value is None else value for value in values])
    mixed_B = returns_B.new_tensor([score.value if score.weights else 0 for score in scores])
    yield 1.0, returns_B - mixed_B.float()  # The rollouts hold the score in float32 too.
