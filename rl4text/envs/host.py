"""The environments that live in one worker. Each method takes an item that begins with an environment's index."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from rl4text.envs.text_gen import TextGenEnv
from rl4text.envs.turns import Rules, Task, TurnResult
from rl4text.envs.whole_turns import ignores_rewards, play_turn, wrappers_of
from rl4text.errors import UsageError
from rl4text.rewards.base import Progress
from rl4text.rewards.progress import at_step
from rl4text.support.seeds import derive_seed, seeded
from rl4text.workers import pickling


class Reset(NamedTuple):
    observation: Any
    info: dict[str, Any]
    again: Any
    """The item that makes `Host.reset` do the same once more."""


@dataclass
class History:
    """The calls that bring an environment in a new worker to where it was in the old one. Each is a method and item."""

    settings: dict[str, tuple[str, Any]] = field(default_factory=dict)
    episode: list[tuple[str, Any]] = field(default_factory=list)


class Host:
    def __init__(
        self,
        env_fns: Sequence[Callable[[], gymnasium.Env]],
        histories: Mapping[int, History],
        n_workers: int,
        slot: int,
    ) -> None:
        self.n_envs = len(env_fns)
        self.envs = {index: env_fns[index]() for index in range(slot, len(env_fns), n_workers)}
        self.pickled_rewards: dict[int, bytes | None] = {}
        self._context: dict[int, tuple[int | None, Progress]] = {}
        for index, env in list(self.envs.items()):
            if not isinstance(env.unwrapped, TextGenEnv):
                raise UsageError(f"TextVecEnv holds TextGenEnv and its subclasses, not {type(env.unwrapped).__name__}.")
            for method, item in [*histories[index].settings.values(), *histories[index].episode]:
                getattr(self, method)(item)
            reward = self._core(index).reward_function
            if reward._has_per_token() or self.pickled_reward(index) is None:
                reward._load()  # Here no deadline runs.
        for index, history in histories.items():
            if index >= self.n_envs and index % self.n_envs in self.envs:
                for method, item in history.episode:
                    getattr(self, method)(item)

    def pickled_reward(self, index: int) -> bytes | None:
        """The environment's reward, pickled. None where `step` must score by itself."""
        if not ignores_rewards(self.envs[index]):
            return None
        reward = self._core(index).reward_function
        if id(reward) not in self.pickled_rewards:
            self.pickled_rewards[id(reward)] = None
            with contextlib.suppress(pickling.PicklingError):  # It was built here, and here it stays.
                self.pickled_rewards[id(reward)] = pickling.dumps(reward, reward.name)
        return self.pickled_rewards[id(reward)]

    def rules(self, item: tuple[int, Sequence[int], Sequence[str]]) -> Rules:
        return replace(self._core(item[0])._rules(*item[1:]), can_be_copied=type(self.envs[item[0]]) is TextGenEnv)

    def start(self, item: tuple[int, Task, int | None, Progress]) -> list[int]:
        index, task, seed, now = item
        if index >= self.n_envs:
            self.envs[index] = copy.copy(self.envs[index % self.n_envs])
        self._context[index] = seed, now
        with self._in_episode(index):
            return task.reset(self.envs[index])

    def play(self, item: tuple[int, Sequence[int]]) -> TurnResult:
        index, tokens = item
        with self._in_episode(index), self._scoring_later(index, raises_failures=False):
            played = play_turn(self.envs[index], tokens)
        return played if played.info else replace(played, answers=dict(self._core(index)._answers))

    def recall(self, item: tuple[int, Mapping[int, Any]]) -> None:
        self._core(item[0])._answers.update(item[1])

    def reset(self, item: tuple[int, int | None, dict[str, Any], np.random.Generator | None]) -> Reset:
        index, seed, options, rng = item
        core = self._core(index)
        core.np_random = rng or core.np_random
        again = index, seed, options, copy.deepcopy(core.np_random)
        return Reset(*self.envs[index].reset(seed=seed, **({"options": options} if options else {})), again)

    def step(self, item: tuple[int, int]) -> tuple[Any, float, dict[str, Any], Reset | None]:
        """As SB3's vector environments step: an episode that ends is reset at once."""
        index, action = item
        with self._scoring_later(index):
            observation, reward, terminated, truncated, info = self.envs[index].step(action)
        info["TimeLimit.truncated"] = truncated and not terminated
        if not (terminated or truncated):
            return observation, float(reward), info, None
        info["terminal_observation"] = observation
        reset = self.reset((index, None, {}, None))
        return reset.observation, float(reward), info, reset

    def has(self, item: tuple[int, str]) -> bool:
        return self.envs[item[0]].has_wrapper_attr(item[1])

    def get(self, item: tuple[int, str]) -> Any:
        return self.envs[item[0]].get_wrapper_attr(item[1])

    def assign(self, item: tuple[int, str, Any]) -> None:
        index, name, value = item
        self.envs[index].set_wrapper_attr(name, value)
        self.pickled_rewards.clear()

    def call(self, item: tuple[int, str, Sequence[Any], Mapping[str, Any]]) -> Any:
        index, name, args, kwargs = item
        self.pickled_rewards.clear()  # The method may change the reward.
        return self.get((index, name))(*args, **kwargs)

    def close(self, index: int) -> None:
        self.envs[index].close()

    def is_wrapped(self, item: tuple[int, type]) -> bool:
        return any(isinstance(wrapper, item[1]) for wrapper in wrappers_of(self.envs[item[0]]))

    def _core(self, index: int) -> Any:
        return self.envs[index].unwrapped

    @contextlib.contextmanager
    def _in_episode(self, index: int) -> Iterator[None]:
        """Tools, replies and rewards get random numbers that follow from the episode's seed, and the run's progress."""
        seed, now = self._context[index]
        self._context[index] = None if seed is None else derive_seed(seed, "next call", 0), now
        with seeded(seed), at_step(now.step, now.max_steps, now.steps_per_epoch):
            yield

    @contextlib.contextmanager
    def _scoring_later(self, index: int, *, raises_failures: bool = True) -> Iterator[None]:
        core = self._core(index)
        core._scores_itself, core._raises_failures = self.pickled_reward(index) is None, raises_failures
        try:
            yield
        finally:
            core._scores_itself = core._raises_failures = True
