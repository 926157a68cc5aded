"""How much better than expected each token turned out. B rows, T tokens."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


def gae(rewards_BT: Tensor, values_BT: Tensor, mask_BT: Tensor, gamma: float, lam: float) -> Tensor:
    """Generalised advantage estimation. Places outside the mask are not steps, and are passed over."""
    advantages_BT = rewards_BT.new_zeros(rewards_BT.shape)
    advantage_B = value_B = rewards_BT.new_zeros(len(rewards_BT))
    for t in reversed(range(rewards_BT.shape[1])):
        surprise_B = rewards_BT[:, t] + gamma * value_B - values_BT[:, t]
        advantage_B = (surprise_B + gamma * lam * advantage_B).where(mask_BT[:, t], advantage_B)
        value_B = values_BT[:, t].where(mask_BT[:, t], value_B)
        advantages_BT[:, t] = advantage_B
    return advantages_BT * mask_BT


def whiten(values_BT: Tensor, mask_BT: Tensor) -> Tensor:
    values_N = values_BT[mask_BT]
    return values_BT if len(values_N) < 2 else (values_BT - values_N.mean()) / (values_N.std() + 1e-8) * mask_BT


def minus_group_mean(rewards_B: Tensor, group_B: Tensor) -> Tensor:
    """Exactly 0 in a group that does not vary, since Adam would make a full step of a rounding error."""
    return (rewards_B - _in_group(rewards_B, group_B, "mean")) * varies(rewards_B, group_B)


def leave_one_out(rewards_B: Tensor, group_B: Tensor) -> Tensor:
    """Each reward minus the mean of the rest of its group."""
    size_B = _group_size(group_B)
    return minus_group_mean(rewards_B, group_B) * size_B / (size_B - 1).clamp(min=1)


def group_std(rewards_B: Tensor, group_B: Tensor) -> Tensor:
    """With Bessel's correction, and 0 for a group of one."""
    squares_B = _in_group(minus_group_mean(rewards_B, group_B).square(), group_B, "sum")
    return (squares_B / (_group_size(group_B) - 1).clamp(min=1)).sqrt()


def over_std(values_B: Tensor, rewards_B: Tensor, group_B: Tensor, epsilon: float) -> Tensor:
    """The values over the spread of their group's rewards, and 0 where there is none."""
    std_B = group_std(rewards_B, group_B)
    return (values_B / (std_B + epsilon)).where(std_B > 0, 0)


def varies(values_B: Tensor, group_B: Tensor) -> Tensor:
    """Whether each row's group holds two different values."""
    return _in_group(values_B, group_B, "amax") > _in_group(values_B, group_B, "amin")


def overlong_penalty(length_B: Tensor, limit: int, buffer: int) -> Tensor:
    """DAPO's: 0 up to `buffer` tokens before the limit, and from there falling evenly to -1."""
    return ((limit - buffer - length_B) / buffer).clamp(-1, 0)


def _in_group(values_B: Tensor, group_B: Tensor, reduce: str) -> Tensor:
    """For each row, the reduction over its group."""
    groups, index_B = group_B.unique(return_inverse=True)
    return values_B.new_zeros(len(groups)).scatter_reduce(0, index_B, values_B, reduce, include_self=False)[index_B]


def _group_size(group_B: Tensor) -> Tensor:
    return _in_group(group_B.new_ones(len(group_B)), group_B, "sum")
