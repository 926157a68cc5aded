"""An algorithm is a class in a file of its own: its settings, its advantages and its loss.

A config is checked without torch, so these files use only the methods of the tensors that they are given.
"""

from rl4text.algorithms.grpo import GRPOAlgorithm
from rl4text.algorithms.ppo import PPOAlgorithm

__all__ = ["GRPOAlgorithm", "PPOAlgorithm"]
