"""Train language models by reinforcement learning on any reward you can write."""

from typing import TYPE_CHECKING

import gymnasium

from rl4text.errors import RewardError, RunError, UsageError
from rl4text.support.imports import lazy_exports
from rl4text.types import Completion, Reply, Sample, Score

if TYPE_CHECKING:
    from rl4text.data.curricula import Curriculum
    from rl4text.envs.games import GameEnv
    from rl4text.envs.python import python_tool
    from rl4text.envs.text_gen import TextGenEnv
    from rl4text.experiment.commands.evaluate import evaluate
    from rl4text.experiment.run.runner import train
    from rl4text.models.rollouts import Rollouts
    from rl4text.sb3.named import A2C, GRPO, NLPO, PPO
    from rl4text.sb3.policy import TextPolicy
    from rl4text.sb3.vec_env import TextVecEnv
    from rl4text.training.learner import Learner

__all__ = [
    "A2C",
    "GRPO",
    "NLPO",
    "PPO",
    "Completion",
    "Curriculum",
    "GameEnv",
    "Learner",
    "Reply",
    "RewardError",
    "Rollouts",
    "RunError",
    "Sample",
    "Score",
    "TextGenEnv",
    "TextPolicy",
    "TextVecEnv",
    "UsageError",
    "evaluate",
    "python_tool",
    "train",
]

__getattr__ = lazy_exports(
    __name__,
    {
        "data.curricula": ["Curriculum"],
        "sb3.named": ["A2C", "GRPO", "NLPO", "PPO"],
        "sb3.policy": ["TextPolicy"],
        "models.rollouts": ["Rollouts"],
        "envs.games": ["GameEnv"],
        "envs.python": ["python_tool"],
        "envs.text_gen": ["TextGenEnv"],
        "sb3.vec_env": ["TextVecEnv"],
        "training.learner": ["Learner"],
        "experiment.commands.evaluate": ["evaluate"],
        "experiment.run.runner": ["train"],
    },
)

gymnasium.register("rl4text/TextGen-v0", entry_point="rl4text.envs.text_gen:TextGenEnv")
