"""Per-token loss terms, on tensors of B rows, T tokens and the sampler's K likeliest tokens."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    from torch import Tensor

    from rl4text.algorithms.base import Aggregate


def clipped_surrogate(
    ratio_BT: Tensor, advantages_BT: Tensor, low: float | None, high: float | None, dual: float | None
) -> tuple[Tensor, Tensor]:
    """Returns PPO's loss, and where it was clipped. `dual` bounds the ratio under a negative advantage."""
    bounded_BT = ratio_BT.clamp(0 if low is None else 1 - low, math.inf if high is None else 1 + high)
    plain_BT = -ratio_BT * advantages_BT
    loss_BT = plain_BT.maximum(-bounded_BT * advantages_BT)
    if dual is not None:
        loss_BT = loss_BT.minimum(-dual * advantages_BT).where(advantages_BT < 0, loss_BT)
    return loss_BT, loss_BT != plain_BT


def kl_estimate(logp_BT: Tensor, other_logp_BT: Tensor) -> Tensor:
    """Returns the k3 estimate of KL: never negative, and unbiased on tokens from the first distribution."""
    difference_BT = other_logp_BT - logp_BT
    return difference_BT.exp() - difference_BT - 1


def importance_weight(old_logp_BT: Tensor, sampler_logp_BT: Tensor, cap: float) -> Tensor:
    """Returns truncated importance weights, for tokens that were not sampled by the old policy."""
    return (old_logp_BT - sampler_logp_BT).exp().clamp(max=cap)


def is_within(ratio: Tensor, bounds: tuple[float, float]) -> Tensor:
    return (ratio >= bounds[0]) & (ratio <= bounds[1])


def expected_score(logp_BTK: Tensor, sampler_logp_BTK: Tensor, bounds: tuple[float, float]) -> Tensor:
    """Returns a term whose gradient is the sampler's expectation of masked ratio times grad log-probability.

    All tokens outside the top K count as one. As probabilities sum to 1, its gradient is minus that of the K.
    """
    q_BTK = sampler_logp_BTK.exp()
    p_BTK = logp_BTK.detach().exp() * (q_BTK > 0)
    rest_ratio_BT = (1 - p_BTK.sum(2)).clamp(min=0) / (1 - q_BTK.sum(2)).clamp(min=1e-38)
    kept_BTK = is_within(p_BTK / q_BTK, bounds).float() - is_within(rest_ratio_BT, bounds).float()[..., None]
    return (kept_BTK * p_BTK * logp_BTK).sum(2)


def value_error(values_BT: Tensor, old_values_BT: Tensor, returns_BT: Tensor, clip: float | None) -> Tensor:
    if clip is not None:
        values_BT = old_values_BT + (values_BT - old_values_BT).clamp(-clip, clip)
    return (values_BT - returns_BT).square()


@dataclass(frozen=True)
class Aggregation:
    """Reduces per-token values to a minibatch's scalar. Micro-batches' shares sum to it, however it is split."""

    how: Aggregate
    denominator: float
    tokens_by_group: Mapping[int, int]

    @classmethod
    def of(cls, how: Aggregate, trained_BT: Tensor, group_B: Tensor, limit: int) -> Self:
        tokens = Counter[int]()
        for group, count in zip(group_B.tolist(), trained_BT.sum(1).tolist(), strict=True):
            tokens[group] += count
        n_rows = len(group_B)
        counts = {"token": tokens.total(), "sequence": n_rows, "prompt": len(+tokens), "constant": n_rows * limit}
        return cls(how, counts[how], tokens)

    def share(self, values_BT: Tensor, trained_BT: Tensor, group_B: Tensor) -> Tensor:
        totals_B = values_BT.where(trained_BT, 0).sum(1)
        if self.how == "sequence":
            totals_B = totals_B / trained_BT.sum(1)
        elif self.how == "prompt":
            totals_B = totals_B / totals_B.new_tensor([self.tokens_by_group[group] for group in group_B.tolist()])
        return totals_B.sum() / self.denominator
