"""The environments that live in one worker. Each method takes an item that begins with an environment's index."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import gymnasium
import numpy as np

from rl4text.envs.history import History, Reset
from rl4text.envs.text_gen import TextGenEnv
from rl4text.envs.turns import Rules, Task, TurnResult
from rl4text.envs.whole_turns import ignores_rewards, play_turn, wrappers_of
from rl4text.errors import UsageError
from rl4text.rewards.base import Progress
from rl4text.rewards.progress import of_this_call
from rl4text.support.seeds import derive_seed
from rl4text.workers import pickling
from rl4text.workers.main_thread import on_main, seeded_here


class Host:
    def __init__(self, env_fns: Sequence[Callable[[], gymnasium.Env]]) -> None:
        self.n_envs, self._env_fns = len(env_fns), env_fns
        self.envs: dict[int, gymnasium.Env] = {}
        self.pickled_rewards: dict[int, bytes | None] = {}
        self._context: dict[int, tuple[int | None, Progress]] = {}

    def build(self, index: int, history: History) -> None:
        """From `n_envs` on, an environment is the copy that its episode's `start` makes."""
        if index < self.n_envs:
            if index in self.envs:  # Its reward's id may be used again.
                self.pickled_rewards.clear()
            env = self.envs[index] = self._env_fns[index]()
            if not isinstance(env.unwrapped, TextGenEnv):
                raise UsageError(f"TextVecEnv holds TextGenEnv and its subclasses, not {type(env.unwrapped).__name__}.")
        for method, item in [*history.settings.values(), *history.episode]:
            getattr(self, method)(item)
        if index < self.n_envs and on_main(self.scores_in_step, index):
            on_main(self._core(index).reward_function._load)  # Here no deadline runs.

    def scores_in_step(self, index: int) -> bool:
        index %= self.n_envs
        return self._core(index).reward_function._has_per_token() or self.pickled_reward(index) is None

    def pickled_reward(self, index: int) -> bytes | None:
        """The environment's reward, pickled. None where `step` must score by itself."""
        if not ignores_rewards(self.envs[index]):
            return None
        reward = self._core(index).reward_function
        if (pickled := self.pickled_rewards.get(id(reward), b"")) == b"":
            try:
                pickled = pickling.dumps(reward, reward.name)
            except pickling.PicklingError:  # It was built here, and here it stays.
                pickled = None
            self.pickled_rewards[id(reward)] = pickled
        return pickled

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
            played = play_turn(self.envs[index], list(tokens))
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
        token = of_this_call.set(now)
        try:
            with seeded_here(seed):
                yield
        finally:
            of_this_call.reset(token)

    @contextlib.contextmanager
    def _scoring_later(self, index: int, *, raises_failures: bool = True) -> Iterator[None]:
        core = self._core(index)
        core._scores_itself, core._raises_failures = self.pickled_reward(index) is None, raises_failures
        try:
            yield
        finally:
            core._scores_itself = core._raises_failures = True
