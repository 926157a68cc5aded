"""An environment at the grain of a whole turn."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from rl4text.data.images import Pictured
from rl4text.types import Completion, Sample, Score
from rl4text.workers.jobs import Failure

PIXELS = "_pixels"
"""Where `reset`'s info has what the processor made of the prompt's images."""


@dataclass(frozen=True)
class Rules:
    max_episode_length: int
    eos_ids: frozenset[int]
    stop: tuple[str, ...]


@dataclass(frozen=True)
class Task:
    """All that decides how an episode begins. Without a sample, the environment draws its own from the seed."""

    seed: int
    sample: Sample | None = None
    prompt_ids: Sequence[int] | None = None

    def reset(self, env: Any) -> list[int]:
        """Resets `env`, and returns the prompt's ids, with any images that the environment prepared."""
        options = {"sample": self.sample, "prompt_ids": self.prompt_ids} if self.sample else None
        observation, info = env.reset(seed=self.seed, options=options)
        return Pictured(_ids_in(observation), info[PIXELS]) if PIXELS in info else _ids_in(observation)


@dataclass(frozen=True)
class TurnResult:
    rewards: list[float]
    """One for each token that was played: a wrapper may end the episode before the turn's last."""
    ids: list[int]
    """The prompt and all since."""
    info: dict[str, Any] | None
    """The last `info`, if the episode is over. It lacks `score` where scoring was left to a batch."""
    answers: Mapping[int, Any] | None = None
    """What tools and `reply` have said, by turn, for a worker that has to play the episode again."""


class Environments(Protocol):
    """Where a trainer's episodes are played and scored."""

    n_envs: int

    def rules(self, eos_ids: Iterable[int], stop: Iterable[str]) -> Rules:
        """Has the environments end turns on these too, and returns the rules that result."""

    def start(self, tasks: Sequence[Task], seeds: Sequence[int] = ()) -> list[list[int] | Failure]:
        """Resets the first so many environments, and returns their prompts' ids.

        `seeds`, one for each environment, are for the global random generators of users' code in these episodes.
        """

    def play(self, turns: Mapping[int, Sequence[int]]) -> list[TurnResult | Failure]:
        """Plays a turn in each of these environments. One that fails has lost its episode."""

    def score(
        self, envs: Sequence[int], completions: Sequence[Completion], groups: Sequence[Hashable] | None
    ) -> list[Score]:
        """Scores the completions that came without a score, each by the reward of its environment."""


def replay(step: Callable[[int], Any], completion: Callable[[], Completion], tokens: Sequence[int]) -> TurnResult:
    """A turn through the outermost `step`, so that wrappers and subclasses act as they do a token at a time."""
    rewards = []
    for token in tokens:
        observation, reward, terminated, truncated, info = step(token)
        rewards.append(float(reward))
        if terminated or truncated:
            if "completion" not in info:  # A wrapper ended the episode, and what it paid is all there is.
                info = {**info, "completion": completion(), "score": Score(0.0)}
            return TurnResult(rewards, _ids_in(observation), info)
    return TurnResult(rewards, _ids_in(observation), None)


def add_score(info: dict[str, Any], score: Score) -> None:
    """Makes a last `info` what it would be if `step` had scored by itself."""
    info["score"] = score
    if "episode" in info and score.value is not None:
        info["episode"]["r"] = round(info["episode"]["r"] + score.value, 6)


def _ids_in(observation: Mapping[str, np.ndarray]) -> list[int]:
    return observation["input_ids"][observation["attention_mask"] == 1].tolist()
