"""GSPO: GRPO with one ratio per sequence, the geometric mean of its tokens' ratios."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

from rl4text.algorithms.grpo import GRPOAlgorithm
from rl4text.support.settings import Positive

if TYPE_CHECKING:
    from torch import Tensor


class GSPOAlgorithm(GRPOAlgorithm):
    id: Any = "gspo"
    clip_range: Positive | None = 3e-4
    clip_range_high: Positive | None = 4e-4

    default_minibatches: ClassVar[int] = 4

    def ratio(self, log_ratio_BT: Tensor, trained_BT: Tensor) -> Tensor:
        mean_B = (log_ratio_BT * trained_BT).sum(1) / trained_BT.sum(1)
        return mean_B.exp()[:, None].expand_as(trained_BT)
