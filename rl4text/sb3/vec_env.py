"""`TextVecEnv`, and the adapter with which a trainer plays turns on SB3's own vector environments."""

import asyncio
import functools
from collections.abc import Awaitable, Callable, Hashable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any, Self, TypeVar

import gymnasium
import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs, VecEnvStepReturn

from rl4text.envs.pooled import PooledEnvironments
from rl4text.envs.turns import Environments, Rules, Task, TurnResult, add_score, replay
from rl4text.envs.whole_turns import play_turn
from rl4text.errors import UsageError
from rl4text.rewards.base import Progress
from rl4text.rewards.scoring import number
from rl4text.support.event_loop import on_caller
from rl4text.types import Completion, Score
from rl4text.workers.jobs import Failure
from rl4text.workers.settings import WorkerSettings

T = TypeVar("T")


class TextVecEnv(SubprocVecEnv):
    """`TextGenEnv`s that share `n_workers` supervised processes, and so as many copies of the reward's model.

    Finished completions are scored in batches. `timeout` is seconds for one call of the reward, or one turn of an
    environment. `n_workers=0` stays in this process, and has no deadlines. A worker is always a fresh interpreter,
    whatever `start_method` says, as a fork is unsafe once torch or TensorFlow has threads.

    `backend` and the arguments after it are as in `RewardPool`.
    """

    def __init__(
        self,
        env_fns: Sequence[Callable[[], gymnasium.Env]],
        start_method: str | None = None,
        *,
        n_workers: int | None = None,
        timeout: float | None = 60,
        backend: str = "process",
        address: str | None = None,
        cpus_per_worker: float | None = None,
        gpus_per_worker: float | None = None,
        runtime_env: dict[str, Any] | None = None,
        dispatch_size: int | None = None,
    ) -> None:
        settings = WorkerSettings.parse(
            {
                "backend": backend,
                "address": address,
                "cpus_per_worker": cpus_per_worker,
                "gpus_per_worker": gpus_per_worker,
                "runtime_env": runtime_env,
                "dispatch_size": dispatch_size,
            }
        )
        environments = PooledEnvironments(env_fns, n_workers, timeout, settings)
        try:
            self._adopt(environments)
        except BaseException:
            environments.close()
            raise

    @classmethod
    def around(cls, environments: PooledEnvironments) -> Self:
        (env := cls.__new__(cls))._adopt(environments)
        return env

    def _adopt(self, environments: PooledEnvironments) -> None:
        self.environments, self.waiting, self.closed = environments, False, False
        spaces = environments.ask("get", [(0, "observation_space"), (0, "action_space")])
        VecEnv.__init__(self, environments.n_envs, *spaces)

    def reset(self) -> VecEnvObs:
        items = [(env, self._seeds[env], self._options[env], None) for env in range(self.num_envs)]
        resets = self.environments.ask("reset", items)
        self.reset_infos = [reset.info for reset in resets]
        self._reset_seeds()
        self._reset_options()
        self._observations = [reset.observation for reset in resets]
        return _stack(self._observations)

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = np.asarray(actions).reshape(self.num_envs).tolist()

    def step_wait(self) -> VecEnvStepReturn:
        results = [
            result or self._replace_episode(env) for env, result in enumerate(self.environments.step(self._actions))
        ]
        self._observations, rewards, infos, resets = map(list, zip(*results, strict=True))
        self.reset_infos = [reset.info if reset else old for old, reset in zip(self.reset_infos, resets, strict=True)]
        envs = [env for env, info in enumerate(infos) if "completion" in info and "score" not in info]
        completions = [infos[env]["completion"] for env in envs]
        for env, completion, score in zip(
            envs, completions, self.environments.score_now(envs, completions, None), strict=True
        ):
            rewards[env] += number(completion, score)
            add_score(infos[env], score)
        return (
            _stack(self._observations),
            np.array(rewards, np.float32),
            np.array([reset is not None for reset in resets]),
            infos,
        )

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self.environments.close()

    def get_images(self) -> Sequence[np.ndarray | None]:
        return self.env_method("render")

    def has_attr(self, attr_name: str) -> bool:
        return all(self._ask("has", None, attr_name))

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        if not all(self._ask("has", indices, attr_name)):
            raise AttributeError(f"The environment has no attribute {attr_name!r}.")
        return self._ask("get", indices, attr_name)

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self._ask("assign", indices, attr_name, value)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        return self._ask("call", indices, method_name, args, kwargs)

    def env_is_wrapped(self, wrapper_class: type[gymnasium.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        return self._ask("is_wrapped", indices, wrapper_class)

    def _replace_episode(self, env: int) -> tuple[Any, float, dict[str, Any], Any]:
        """Resets an episode that was lost with its worker, and reports it as truncated."""
        [reset] = self.environments.ask("reset", [(env, None, {}, None)])
        info = {"TimeLimit.truncated": True, "terminal_observation": self._observations[env]}
        return reset.observation, 0.0, info, reset

    def _ask(self, method: str, indices: VecEnvIndices, *args: Any) -> list[Any]:
        return self.environments.ask(
            method, [(int(index) % self.num_envs, *args) for index in self._get_indices(indices)]
        )


class StockEnvironments:
    """Plays turns on one of SB3's own vector environments, where `step` itself scores the episode."""

    plays_unattended = False

    def __init__(self, env: VecEnv) -> None:
        self.env, self.n_envs = env, env.num_envs
        self._threads = ThreadPoolExecutor(self.n_envs)  # Each thread waits on one worker's pipe.

    def rules(self, eos_ids: Iterable[int], stop: Iterable[str]) -> Rules:
        return Rules.of_all(self.env.env_method("_rules", tuple(eos_ids), tuple(stop)))

    async def start(self, env: int, task: Task, seed: int, now: Progress) -> list[int] | Failure:
        return await self._call(task.reset, SimpleNamespace(reset=self._method(env, "reset")))

    async def play(self, env: int, tokens: Sequence[int]) -> TurnResult | Failure:
        return await self._call(self._play, env, tokens)

    async def score(
        self,
        envs: Sequence[int],
        completions: Sequence[Awaitable[Completion | None]],
        groups: Sequence[Hashable] | None,
        now: Progress,
    ) -> list[Score | None]:
        for completion in completions:
            if await completion is not None:
                raise UsageError("A wrapper took `score` out of the last info, where the trainer needs it.")
        return [None] * len(completions)

    def scorers(self) -> list[None]:
        return [None] * self.n_envs

    def close(self) -> None:
        self.env.close()

    def _play(self, env: int, tokens: Sequence[int]) -> TurnResult:
        self._method(env, "set_wrapper_attr")("_raises_failures", False)
        if isinstance(self.env, DummyVecEnv):
            try:
                return play_turn(self.env.envs[env], tokens)
            finally:
                self._method(env, "set_wrapper_attr")("_raises_failures", True)
        # No `finally` is needed here, as an error ends the subprocess.
        played = replay(self._method(env, "step"), self._method(env, "_ended_early"), tokens)
        self._method(env, "set_wrapper_attr")("_raises_failures", True)
        return played

    async def _call(self, function: Callable[..., T], *args: Any) -> T:
        if not isinstance(self.env, SubprocVecEnv):
            return await on_caller(function, *args)
        call = asyncio.wrap_future(self._threads.submit(function, *args))
        try:
            return await asyncio.shield(call)
        finally:  # Wait even if cancelled: a reply left in the pipe would be read as the next call's.
            await asyncio.gather(call, return_exceptions=True)

    def _method(self, env: int, name: str) -> Callable[..., Any]:
        """Binds one environment's method. The vector's `step` would move them all, and reset those that end."""
        call = functools.partial(self.env.env_method, name, indices=env)
        return lambda *args, **kwargs: call(*args, **kwargs)[0]


def environments_of(env: VecEnv) -> Environments:
    bypassed = "rl4text's trainers play whole turns, which bypass {}. Remove it, or train with stable_baselines3.PPO."
    if isinstance(env, VecEnvWrapper):
        raise UsageError(bypassed.format(f"a VecEnvWrapper such as {type(env).__name__}"))
    for wrapper in gymnasium.ObservationWrapper, gymnasium.ActionWrapper:
        if any(env.env_is_wrapped(wrapper)):
            raise UsageError(bypassed.format(f"an {wrapper.__name__}"))
    if not env.has_attr("_rules"):
        raise UsageError("rl4text's trainers need a TextGenEnv, or a subclass of it.")
    return env.environments if isinstance(env, TextVecEnv) else StockEnvironments(env)


def _stack(observations: Sequence[Any]) -> Any:
    if isinstance(observations[0], dict):
        return {key: np.stack([observation[key] for observation in observations]) for key in observations[0]}
    return np.stack(observations)
