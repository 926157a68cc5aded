"""What a trainer and its environments say to each other, a whole turn at a time."""

from collections.abc import Awaitable, Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

import numpy as np

from rl4text.data.encoding.images import Pictured
from rl4text.rewards.base import Progress
from rl4text.rewards.scoring import Scorer
from rl4text.types import Completion, Sample, Score
from rl4text.workers.jobs import Failure

PIXELS = "_pixels"
"""The key of `info` that holds what the processor made of the images in a prompt, or in the answer to a turn."""

ONE_TURN_ONLY = "{name} is an encoder-decoder model, which cannot have tools or replies. Use a causal model."


@dataclass(frozen=True)
class Rules:
    max_episode_length: int
    max_turn_length: int
    eos_ids: frozenset[int]
    stop: tuple[str, ...]
    converses: bool
    """Whether a turn may be followed by another."""
    can_be_copied: bool
    """Whether an episode may be played in a copy of the environment, as it has no wrapper and is of no subclass."""
    waits_to_start: bool = False
    """Whether an episode may have to wait for another to end, as on a server with few sessions."""
    prompts_may_differ: bool = False
    """Whether one seed may give different prompts, as the environment was not written to follow our seeds."""

    @classmethod
    def of_all(cls, each: Sequence[Self]) -> Self:
        return replace(
            each[0],
            converses=any(one.converses for one in each),
            can_be_copied=all(one.can_be_copied for one in each),
            waits_to_start=any(one.waits_to_start for one in each),
            prompts_may_differ=any(one.prompts_may_differ for one in each),
        )


@dataclass(frozen=True)
class Task:
    """All that decides how an episode begins. Without a sample, the environment draws its own from the seed."""

    seed: int
    sample: Sample | None = None
    prompt_ids: Sequence[int] | None = None
    origin: tuple[int, int] | None = None
    """The deck that the sample was dealt from, and its place there."""

    def reset(self, env: Any) -> list[int]:
        """Resets `env`, and returns the prompt's ids, with any images that the environment prepared."""
        options = {"sample": self.sample, "prompt_ids": self.prompt_ids} if self.sample else None
        observation, info = env.reset(seed=self.seed, options=options)
        ids = _ids_in(observation).tolist()
        return Pictured(ids, info[PIXELS]) if PIXELS in info else ids


@dataclass(frozen=True)
class TurnResult:
    rewards: np.ndarray
    """One for each token that was played: a wrapper may end the episode before the turn's last."""
    ids: np.ndarray
    """The prompt and all since."""
    info: dict[str, Any] | None
    """The last `info`, if the episode is over. It lacks `score` where scoring was left to a batch."""
    blocked_seconds: float = 0
    """How long the turn kept its worker's main thread waiting, as a `def` tool does that asks a server."""
    lingers: bool = False
    """Whether a tool that timed out may still be running, so that the worker must be replaced once it is idle."""
    arrays: Any = ()
    """What the processor made of the images in the answer to the turn. Positions count from the answer's first id."""


@dataclass(frozen=True)
class Replaced:
    """The episode was lost with its worker, and a new one of the same task has begun."""

    prompt: list[int]


class Environments(Protocol):
    """Where a trainer's episodes are played and scored. The coroutines run on the process's event loop."""

    n_envs: int
    plays_unattended: bool
    """Whether episodes may go on while the trainer, or a callback, does something else."""

    def rules(self, eos_ids: Iterable[int], stop: Iterable[str]) -> Rules:
        """Has the environments end turns on these too, and returns the rules that result."""

    async def start(self, env: int, task: Task, seed: int, now: Progress) -> list[int] | Failure:
        """Resets an environment, and returns its prompt's ids. From `n_envs` on, it is a copy of `env % n_envs`.

        `seed` is for the global random generators of users' code in this episode.
        """

    async def play(self, env: int, tokens: Sequence[int]) -> TurnResult | Replaced | Failure:
        """Plays a turn. An environment that fails has lost its episode."""

    async def score(
        self,
        envs: Sequence[int],
        completions: Sequence[Awaitable[Completion | None]],
        groups: Sequence[Hashable] | None,
        now: Progress,
    ) -> list[Score | None]:
        """Scores each completion by its environment's reward, once that reward's scope is complete."""

    def scorers(self) -> Sequence[Scorer | None]:
        """Returns each environment's scorer, or None where it scores by itself."""

    def close(self) -> None: ...


def replay(step: Callable[[int], Any], completion: Callable[[], Completion], tokens: Sequence[int]) -> TurnResult:
    """Plays a turn through the outermost `step`, so that wrappers and subclasses see each token."""
    rewards = []
    for token in tokens:
        observation, reward, terminated, truncated, info = step(token)
        rewards.append(float(reward))
        if terminated or truncated:
            if "completion" not in info:  # A wrapper ended the episode, and what it paid is all there is.
                info = {**info, "completion": completion(), "score": Score(0.0)}
            return TurnResult(np.array(rewards), _ids_in(observation), info)
    return TurnResult(np.array(rewards), _ids_in(observation), None, arrays=info.get(PIXELS, ()))


def add_score(info: dict[str, Any], score: Score) -> None:
    """Makes a last `info` what it would be if `step` had scored by itself."""
    info["score"] = score
    if "episode" in info and score.value is not None:
        info["episode"]["r"] = round(info["episode"]["r"] + score.value, 6)


def _ids_in(observation: Mapping[str, np.ndarray]) -> np.ndarray:
    return observation["input_ids"][observation["attention_mask"] == 1].astype(np.int32)
