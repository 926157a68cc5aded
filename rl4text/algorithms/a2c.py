"""Advantage actor-critic: PPO with one unclipped update an iteration."""

from typing import Any, ClassVar

from rl4text.algorithms.ppo import PPOAlgorithm
from rl4text.support.settings import Positive


class A2CAlgorithm(PPOAlgorithm):
    id: Any = "a2c"
    clip_range: Positive | None = None
    normalize_advantage: bool = False

    default_minibatches: ClassVar[int] = 1
