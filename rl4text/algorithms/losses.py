"""The terms of a loss, each with a value a token. B rows, T tokens."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Self

if TYPE_CHECKING:
    from torch import Tensor


def clipped_surrogate(
    ratio_BT: Tensor, advantages_BT: Tensor, low: float | None, high: float | None, dual: float | None
) -> tuple[Tensor, Tensor]:
    """PPO's loss, and where its clip took the gradient away. `dual` bounds the ratio under a negative advantage."""
    bounded_BT = ratio_BT.clamp(0 if low is None else 1 - low, math.inf if high is None else 1 + high)
    plain_BT = -ratio_BT * advantages_BT
    loss_BT = plain_BT.maximum(-bounded_BT * advantages_BT)
    if dual is not None:
        loss_BT = loss_BT.minimum(-dual * advantages_BT).where(advantages_BT < 0, loss_BT)
    return loss_BT, loss_BT != plain_BT


def kl_estimate(logp_BT: Tensor, other_logp_BT: Tensor) -> Tensor:
    """Never negative, and unbiased on tokens that were sampled from the first distribution."""
    difference_BT = other_logp_BT - logp_BT
    return difference_BT.exp() - difference_BT - 1


def importance_weight(old_logp_BT: Tensor, sampler_logp_BT: Tensor, cap: float) -> Tensor:
    """Truncated importance sampling, for tokens that other weights than the old ones have sampled."""
    return (old_logp_BT - sampler_logp_BT).exp().clamp(max=cap)


def value_error(values_BT: Tensor, old_values_BT: Tensor, returns_BT: Tensor, clip: float | None) -> Tensor:
    if clip is not None:
        values_BT = old_values_BT + (values_BT - old_values_BT).clamp(-clip, clip)
    return (values_BT - returns_BT).square()


@dataclass(frozen=True)
class Aggregation:
    """From a value a token to a minibatch's one. The shares of its parts add up to it, however it is split."""

    per_sequence: bool
    denominator: float

    @classmethod
    def of(cls, how: Literal["token", "sequence", "constant"], n_rows: int, n_tokens: int, limit: int) -> Self:
        return cls(how == "sequence", {"token": n_tokens, "sequence": n_rows, "constant": n_rows * limit}[how])

    def share(self, values_BT: Tensor, mask_BT: Tensor) -> Tensor:
        totals_B = values_BT.where(mask_BT, 0).sum(1)
        return (totals_B / mask_BT.sum(1) if self.per_sequence else totals_B).sum() / self.denominator
