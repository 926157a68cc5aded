"""Advantage estimators, on tensors of B rows and T tokens."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


def gae(rewards_BT: Tensor, values_BT: Tensor, mask_BT: Tensor, gamma: float, lam: float) -> Tensor:
    """Computes generalised advantage estimates. Positions outside the mask are not steps, and are skipped."""
    advantages_BT = rewards_BT.new_zeros(rewards_BT.shape)
    advantage_B = value_B = rewards_BT.new_zeros(len(rewards_BT))
    for t in reversed(range(rewards_BT.shape[1])):
        td_error_B = rewards_BT[:, t] + gamma * value_B - values_BT[:, t]
        advantage_B = (td_error_B + gamma * lam * advantage_B).where(mask_BT[:, t], advantage_B)
        value_B = values_BT[:, t].where(mask_BT[:, t], value_B)
        advantages_BT[:, t] = advantage_B
    return advantages_BT * mask_BT


def whiten(values_BT: Tensor, mask_BT: Tensor) -> Tensor:
    values_N = values_BT[mask_BT]
    return values_BT if len(values_N) < 2 else (values_BT - values_N.mean()) / (values_N.std() + 1e-8) * mask_BT


def minus_group_mean(rewards_B: Tensor, group_B: Tensor) -> Tensor:
    """Centres rewards. A constant group gets exactly 0, as Adam would turn a rounding error into a full step."""
    return (rewards_B - _in_group(rewards_B, group_B, "mean")) * varies(rewards_B, group_B)


def leave_one_out(rewards_B: Tensor, group_B: Tensor) -> Tensor:
    """Returns each reward minus the mean of the rest of its group."""
    size_B = _group_size(group_B)
    return minus_group_mean(rewards_B, group_B) * size_B / (size_B - 1).clamp(min=1)


def group_std(rewards_B: Tensor, group_B: Tensor) -> Tensor:
    """Returns each row's group standard deviation, with Bessel's correction. A group of one has 0."""
    squares_B = _in_group(minus_group_mean(rewards_B, group_B).square(), group_B, "sum")
    return (squares_B / (_group_size(group_B) - 1).clamp(min=1)).sqrt()


def over_std(values_B: Tensor, rewards_B: Tensor, group_B: Tensor, epsilon: float) -> Tensor:
    """Divides values by the standard deviation of their group's rewards, and gives 0 where that is 0."""
    std_B = group_std(rewards_B, group_B)
    return (values_B / (std_B + epsilon)).where(std_B > 0, 0)


def varies(values_B: Tensor, group_B: Tensor) -> Tensor:
    """Whether each row's group holds two different values."""
    return _in_group(values_B, group_B, "amax") > _in_group(values_B, group_B, "amin")


def overlong_penalty(length_B: Tensor, limit: int, buffer: int) -> Tensor:
    """Returns DAPO's penalty: 0 until `buffer` tokens before the limit, then falling linearly to -1."""
    return ((limit - buffer - length_B) / buffer).clamp(-1, 0)


def _in_group(values_B: Tensor, group_B: Tensor, reduce: str) -> Tensor:
    """Reduces the values of each group, and gives each row its group's result."""
    groups, index_B = group_B.unique(return_inverse=True)
    return values_B.new_zeros(len(groups)).scatter_reduce(0, index_B, values_B, reduce, include_self=False)[index_B]


def _group_size(group_B: Tensor) -> Tensor:
    return _in_group(group_B.new_ones(len(group_B)), group_B, "sum")
