"""Rewards: the base classes, the loader, the pool and the built-ins."""

from typing import TYPE_CHECKING

from rl4text.errors import RewardError
from rl4text.rewards.base import Reward
from rl4text.rewards.lazy import LazyReward
from rl4text.rewards.load import load_reward
from rl4text.support.imports import lazy_exports

if TYPE_CHECKING:
    from rl4text.rewards.builtin.bleurt import Bleurt
    from rl4text.rewards.mixture import Mixture
    from rl4text.rewards.pool import RewardPool

__all__ = ["Bleurt", "LazyReward", "Mixture", "Reward", "RewardError", "RewardPool", "load_reward"]

__getattr__ = lazy_exports(
    __name__,
    {
        "builtin.bleurt": ["Bleurt"],
        "mixture": ["Mixture"],
        "pool": ["RewardPool"],
    },
)
