"""The environments that live in one worker. Each method takes an item that begins with an environment's index."""

import contextlib
import contextvars
import copy
import functools
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import gymnasium
import numpy as np

from rl4text.envs.connections import ConnectionLost, NotReady
from rl4text.envs.history import History, Reset, Started, Style
from rl4text.envs.text_gen import TextGenEnv
from rl4text.envs.turns import Rules, Task, TurnResult
from rl4text.envs.whole_turns import ignores_rewards, is_plain, play_turn, play_turn_async, wrappers_of
from rl4text.errors import UsageError
from rl4text.rewards.base import Progress
from rl4text.rewards.progress import of_this_call
from rl4text.support import steps
from rl4text.support.seeds import derive_seed
from rl4text.support.surroundings import Surroundings
from rl4text.workers import pickling
from rl4text.workers.jobs import Interrupted

T = TypeVar("T")

_LOST = Interrupted("its worker ended between two of its turns")


class Host:
    def __init__(
        self,
        env_fns: Sequence[Callable[[], gymnasium.Env]],
        histories: defaultdict[int, History],
        n_slots: int,
        slot: int,
    ) -> None:
        """Builds the slot's environments. From `len(env_fns)` on, each is the copy that its episode's `start` makes."""
        self.n_envs = len(env_fns)
        self.envs: dict[int, gymnasium.Env] = {}
        self._pickled_rewards: dict[int, bytes | None] = {}
        self._episodes: dict[int, tuple[int, Progress]] = {}
        """By environment, the seed of its next turn, and the run's progress when its episode began."""
        self._contexts = defaultdict[int, contextvars.Context](contextvars.copy_context)
        self._lost: set[int] = set()
        for index in sorted({*range(slot, self.n_envs, n_slots), *histories}):
            if index % self.n_envs % n_slots == slot:
                if index < self.n_envs:
                    self._build(index, env_fns[index])
                self._catch_up(index, histories[index])

    def pickled_reward(self, index: int) -> bytes | None:
        """Returns the environment's reward, pickled, or None where `step` must score by itself."""
        if not ignores_rewards(self.envs[index]):
            return None
        reward = self._core(index).reward_function
        if (pickled := self._pickled_rewards.get(id(reward), b"")) == b"":
            try:
                pickled = pickling.dumps(reward, reward.name)
            except pickling.PicklingError:  # It was built here, and here it stays.
                pickled = None
            self._pickled_rewards[id(reward)] = pickled
        return pickled

    def rules(self, item: tuple[int, Sequence[int], Sequence[str]]) -> Rules:
        core = self._core(item[0])
        can_be_copied = type(self.envs[item[0]]) is TextGenEnv and not core._toolbox.on_servers
        return replace(core._rules(*item[1:]), can_be_copied=can_be_copied)

    def start(self, item: tuple[int, Task, int, Progress, float]) -> Started | NotReady:
        """Begins an episode. The task's seed, which a group shares, seeds the global generators for `reset`."""
        index, task, seed, now, stalled_seconds = item
        if index >= self.n_envs:
            self.envs[index] = copy.copy(self.envs[index % self.n_envs])
        self._lost.discard(index)
        self._episodes[index] = seed, now
        style, reset = self._style(index), functools.partial(task.reset, self.envs[index])
        self._core(index)._stalled_seconds = stalled_seconds
        try:
            return Started(reset() if style.on == "side" else self._in_episode(index, reset, task.seed), style)
        except NotReady as waiting:
            self._lost.add(index)  # For a new worker that is rebuilding an episode, and so does not ask again.
            return NotReady(*waiting.args)
        finally:
            self._core(index)._stalled_seconds = None

    def play(self, item: tuple[int, Sequence[int]]) -> TurnResult | Interrupted:
        index, tokens = item
        if index in self._lost:
            return _LOST
        play = functools.partial(play_turn, self.envs[index], list(tokens))
        try:
            with self._scoring_later(index, raises_failures=False):
                return play() if self._style(index).on == "side" else self._in_episode(index, play)
        except ConnectionLost as error:
            return Interrupted(str(error))

    async def play_async(self, item: tuple[int, Sequence[int]]) -> TurnResult | Interrupted:
        """Does as `play`, but other turns go on while this one awaits a tool or a reply."""

        def noting_waits(step: Callable[[], T]) -> T:
            start = time.monotonic() - time.thread_time()
            try:
                return step()
            finally:
                waits.append(time.monotonic() - time.thread_time() - start)

        (index, tokens), waits = item, list[float]()
        if index in self._lost:
            return _LOST
        for variable, value in self._contexts[index].items():
            variable.set(value)
        with (
            self._seeded(index),
            self._scoring_later(index, raises_failures=False),
            steps.wrapped_in(self._core(index)._surroundings.run),
            steps.wrapped_in(noting_waits),
        ):
            try:
                played = await play_turn_async(self.envs[index], list(tokens))
            except ConnectionLost as error:
                return Interrupted(str(error))
        return replace(played, blocked_seconds=sum(waits), lingers=self._core(index)._toolbox.has_left_a_thread)

    def reset(self, item: tuple[int, int | None, dict[str, Any], np.random.Generator | None]) -> Reset:
        index, seed, options, rng = item
        self._lost.discard(index)
        core = self._core(index)
        core.np_random = rng or core.np_random
        again = index, seed, options, copy.deepcopy(core.np_random)
        reset = functools.partial(self.envs[index].reset, seed=seed, **({"options": options} if options else {}))
        observation, info = self._apart(index, reset)
        return Reset(observation, info, self._style(index), again)

    def step(self, item: tuple[int, int]) -> tuple[Any, float, dict[str, Any], Reset | None] | Interrupted:
        """Steps as SB3's vector environments do: an episode that ends is reset at once."""
        index, action = item
        if index in self._lost:
            return _LOST
        try:
            with self._scoring_later(index):
                step = functools.partial(self.envs[index].step, action)
                observation, reward, terminated, truncated, info = self._apart(index, step)
        except ConnectionLost as error:
            return Interrupted(str(error))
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
        self._pickled_rewards.clear()

    def call(self, item: tuple[int, str, Sequence[Any], Mapping[str, Any]]) -> Any:
        index, name, args, kwargs = item
        self._pickled_rewards.clear()  # The method may change the reward.
        return self._apart(index, lambda: self.get((index, name))(*args, **kwargs))

    def close(self, index: int) -> None:
        self._apart(index, self.envs[index].close)

    def is_wrapped(self, item: tuple[int, type]) -> bool:
        return any(isinstance(wrapper, item[1]) for wrapper in wrappers_of(self.envs[item[0]]))

    def _core(self, index: int) -> Any:
        return self.envs[index].unwrapped

    def _build(self, index: int, env_fn: Callable[[], gymnasium.Env]) -> None:
        building = Surroundings()
        env = self.envs[index] = self._contexts[index].run(building.run, env_fn)
        if not isinstance(env.unwrapped, TextGenEnv):
            raise UsageError(f"TextVecEnv holds TextGenEnv and its subclasses, not {type(env.unwrapped).__name__}.")
        env.unwrapped._surroundings.home = env.unwrapped._surroundings.folder = building.folder

    def _catch_up(self, index: int, history: History) -> None:
        for method, item in [*history.settings.values(), *(history.episode or ())]:
            getattr(self, method)(item)
        if history.episode is None:
            self._lost.add(index)
        if index < self.n_envs and self._scores_in_step(index):
            self._core(index).reward_function._load()  # Here no deadline runs.

    def _scores_in_step(self, index: int) -> bool:
        return self._core(index).reward_function._has_per_token() or self.pickled_reward(index) is None

    def _style(self, index: int) -> Style:
        core = self._core(index)
        tool_seconds = 2 * core._toolbox.timeout if core._toolbox.tools else 0
        if not is_plain(self.envs[index]):
            return Style("main", False, tool_seconds)
        if core._converses:
            return Style("loop", False, tool_seconds)
        return Style("main" if core._has_users_code or self._scores_in_step(index) else "side", True)

    def _apart(self, index: int, function: Callable[[], T]) -> T:
        """Calls `function` with the environment's own context variables, working directory and random generators."""
        return self._contexts[index].run(self._core(index)._surroundings.run, function)

    def _in_episode(self, index: int, function: Callable[[], T], seed: int | None = None) -> T:
        def seeded() -> T:
            with self._seeded(index, seed):
                return self._core(index)._surroundings.run(function)

        return self._contexts[index].run(seeded)

    @contextlib.contextmanager
    def _seeded(self, index: int, seed: int | None = None) -> Iterator[None]:
        """Tools, replies and rewards get random numbers that follow from the episode's seed, and the run's progress."""
        (own_seed, now), surroundings = self._episodes[index], self._core(index)._surroundings
        self._episodes[index] = derive_seed(own_seed, "next call", 0), now
        surroundings.seed(own_seed if seed is None else seed)
        token = of_this_call.set(now)
        try:
            yield
        finally:
            of_this_call.reset(token)
            surroundings.seed(None)

    @contextlib.contextmanager
    def _scoring_later(self, index: int, *, raises_failures: bool = True) -> Iterator[None]:
        core = self._core(index)
        core._scores_itself, core._raises_failures = self.pickled_reward(index) is None, raises_failures
        try:
            yield
        finally:
            core._scores_itself = core._raises_failures = True
