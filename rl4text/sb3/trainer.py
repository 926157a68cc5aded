"""The loop as an SB3 algorithm."""

import contextlib
import math
import time
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Self

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, Schedule
from stable_baselines3.common.utils import get_system_info, safe_mean
from stable_baselines3.common.vec_env import VecEnv

from rl4text.agents.base import Agent
from rl4text.agents.environment import EnvironmentAgent
from rl4text.agents.on_demand import AgentOnDemand
from rl4text.algorithms.registry import load_algorithm
from rl4text.envs.spaces import limits_of, spaces_for
from rl4text.errors import UsageError
from rl4text.models.settings import ModelSettings
from rl4text.models.weights.folders import resolve
from rl4text.parallel import ranks
from rl4text.sb3.hook import Step, TrainerHook, blank_steps
from rl4text.sb3.policy import TextPolicy
from rl4text.sb3.vec_env import TextVecEnv, environments_of
from rl4text.training import checkpoint
from rl4text.training.archive import PathOrFile
from rl4text.training.config import default_learning_rate
from rl4text.training.learner import Learner
from rl4text.training.loop import Loop
from rl4text.training.optimizer import class_and_arguments
from rl4text.training.schedule import Position

_SCHEDULED = ("learning_rate", "clip_range", "clip_range_vf")


class Trainer(BaseAlgorithm):
    """Takes SB3's arguments with their meaning there, and the keys of a config's `algorithm` with their defaults.

    `n_steps` (for each environment) and `batch_size` count tokens, and are rounded up to whole episodes. Training
    stops with a `RewardError` when the reward fails on more than `max_failure_rate` of an iteration.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {"TextPolicy": TextPolicy}
    _default_id: ClassVar[str] = "ppo"
    policy: TextPolicy
    learner: Learner
    loop: Loop
    _agent: AgentOnDemand | None = None
    """The agent of the run that this trainer wraps, used if the trainer has no `env`."""

    def __init__(
        self,
        policy: str | type[TextPolicy],
        env: GymEnv | None,
        learning_rate: float | Schedule | None = None,
        n_steps: int | None = None,
        batch_size: int | None = None,
        *,
        policy_kwargs: dict[str, Any] | None = None,
        max_failure_rate: float = 0.25,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: torch.device | str = "auto",
        _init_setup_model: bool = True,
        **keys: Any,
    ) -> None:
        keys = {"id": self._default_id, **keys, **({} if learning_rate is None else {"learning_rate": learning_rate})}
        self._schedules = {key: keys[key] for key in _SCHEDULED if callable(keys.get(key))}
        self.algorithm = load_algorithm(keys | {key: schedule(1.0) for key, schedule in self._schedules.items()})
        if batch_size is not None and self.algorithm.minibatch_size is not None:
            raise UsageError("Give batch_size, in tokens, or minibatch_size, in completions, but not both.")
        if any(size is not None and size < 1 for size in (n_steps, batch_size)):
            raise UsageError("n_steps and batch_size count tokens, and must be at least 1.")
        super().__init__(
            policy,
            env,
            self._schedules.get("learning_rate", self.algorithm.learning_rate),
            policy_kwargs=policy_kwargs,
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            verbose=verbose,
            device="cpu",
            support_multi_env=True,
            seed=seed,
            supported_action_spaces=(spaces.Discrete,),
        )
        self.n_steps, self.batch_size, self._device_name = n_steps, batch_size, str(device)
        self._max_failure_rate = max_failure_rate
        self._first_iteration = 0  # `num_timesteps` counts from this iteration.
        self._unreported: list[Step] = []  # Tokens that do not yet fill a step of `n_envs`.
        if _init_setup_model:
            self._setup_model()

    @classmethod
    def around(cls, loop: Loop, agent: AgentOnDemand) -> Self:
        """Wraps a run's loop as a trainer, for SB3's callbacks and for further training after the run."""
        core, algorithm = loop.learner.policy, loop.learner.algorithm
        trainer = cls(TextPolicy, None, seed=loop.learner.state.seed, _init_setup_model=False, id=algorithm)
        trainer.n_envs, trainer._max_failure_rate, trainer._agent = loop.n_episodes, loop.failures.max_rate, agent
        spaces = spaces_for(core.vocabulary.size, core.max_prompt_length, core.max_episode_length)
        trainer.observation_space, trainer.action_space = spaces
        trainer._set_sizes(core.max_episode_length)
        trainer._adopt(TextPolicy(*spaces, trainer.lr_schedule, model=core), loop)
        trainer._unreported = blank_steps(loop.n_tokens % trainer.n_envs)
        trainer.num_timesteps = loop.n_tokens - len(trainer._unreported)
        return trainer

    def get_env(self) -> VecEnv | None:
        if self.env is None and self._agent is not None:
            return TextVecEnv.around(self._agent.environments())
        return self.env

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 1,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """Trains until `total_timesteps` tokens have been sampled, in whole iterations."""
        if ranks.place().size > 1:
            raise UsageError(
                "Under torchrun, learn would train a separate model on each rank. Use rl4text.train, which shares one "
                "run out over the ranks."
            )
        if self.env is None and self._agent is None:
            raise UsageError("The trainer has no environment. Give one to load, or to set_env.")
        name = tb_log_name or self.algorithm.display_name.upper()
        hook = TrainerHook(self, total_timesteps, callback, log_interval, name, reset_num_timesteps, progress_bar)
        with contextlib.ExitStack() as stack:
            if self.env is None and self._agent is not None:
                agent: Agent = stack.enter_context(contextlib.closing(self._agent))
            else:
                assert self.env is not None
                agent = EnvironmentAgent(environments_of(self.env))
            self.loop.run(agent, self._positions(), [hook])
        return self

    def dump_logs(self, iteration: int = 0) -> None:
        """Writes what the logger holds, with the latest episodes' means and the speed."""
        if self.ep_info_buffer:
            self.logger.record("rollout/ep_rew_mean", safe_mean([episode["r"] for episode in self.ep_info_buffer]))
            self.logger.record("rollout/ep_len_mean", safe_mean([episode["l"] for episode in self.ep_info_buffer]))
        seconds = max((time.time_ns() - self.start_time) / 1e9, 1e-9)
        self.logger.record("time/fps", int((self.num_timesteps - self._num_timesteps_at_start) / seconds))
        self.logger.record("time/total_timesteps", self.num_timesteps, exclude="tensorboard")
        self.logger.dump(self.num_timesteps)

    def save(self, path: PathOrFile, exclude: Any = None, include: Any = None) -> None:  # type: ignore[override]
        """Writes a checkpoint, whole or not at all: a zip to an open file or a `.zip` path, else a folder.

        Under torchrun only the first rank writes. With `model.shard` all do, so all must make this call.
        """
        record = checkpoint.sizes(self.learner.policy, self.n_envs, max_failure_rate=self._max_failure_rate)
        record["trainer"] |= {"schedules": list(self._schedules), "n_steps": self.n_steps}
        timesteps = self.num_timesteps, len(self._unreported), self._first_iteration
        record["timesteps"] = dict(zip(("reported", "unreported", "since"), timesteps, strict=True))
        checkpoint.write(path, self.learner, record)

    @classmethod
    def load(  # type: ignore[override]
        cls,
        path: PathOrFile,
        env: GymEnv | None = None,
        device: torch.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **kwargs: Any,
    ) -> Self:
        """Opens a checkpoint, and runs no code that it names.

        `kwargs` and `custom_objects` override the constructor's saved arguments. Every episode begins with a reset,
        whatever `force_reset` says.
        """
        if print_system_info:
            get_system_info()
        kwargs = (custom_objects or {}) | kwargs
        with checkpoint.opened(path) as saved:
            settings = saved.record["trainer"]
            policy_kwargs = saved.policy_kwargs(kwargs.pop("policy_kwargs", {}))
            kwargs = (
                saved.algorithm_keys(kwargs) | {key: settings[key] for key in ("n_steps", "max_failure_rate")} | kwargs
            )
            policy = kwargs.pop("policy", TextPolicy)
            trainer = cls(policy, env, policy_kwargs=policy_kwargs, device=device, _init_setup_model=False, **kwargs)
            if env is None:
                trainer.n_envs = settings["n_envs"]
                limits = settings["max_prompt_length"], settings["max_episode_length"]
                trainer.observation_space, trainer.action_space = spaces_for(settings["n_actions"], *limits)
            trainer._setup_model()
            trainer.loop.restore(saved)
        timesteps = saved.record["timesteps"]
        trainer.num_timesteps, trainer._first_iteration = timesteps["reported"], timesteps["since"]
        trainer._unreported = blank_steps(timesteps["unreported"] % trainer.n_envs)
        return trainer

    def set_parameters(self, load_path_or_dict: Any, exact_match: bool = True, device: Any = "auto") -> None:
        if isinstance(load_path_or_dict, Mapping):
            super().set_parameters(dict(load_path_or_dict), exact_match, device)
            return
        with checkpoint.opened(load_path_or_dict) as saved:
            saved.restore_tensors(self.learner)

    def _setup_model(self) -> None:
        if self.env is not None:
            environments_of(self.env)  # This refuses an unsupported environment before any weights load.
        n_episodes = self._set_sizes(limits_of(self.observation_space)[1])
        self.set_random_seed(self.seed)
        kwargs = {"with_critic": self.algorithm.has_critic, **self.policy_kwargs}
        if "optimizer_class" not in kwargs:
            kwargs["optimizer_class"], arguments = class_and_arguments(self.algorithm)
            kwargs["optimizer_kwargs"] = arguments | kwargs.get("optimizer_kwargs", {})
        if "model" in kwargs:
            kwargs["model"] = self._model_settings(kwargs["model"])
            if (rate := default_learning_rate(self.algorithm, resolve(kwargs["model"], "model"))) is not None:
                self.algorithm, self.learning_rate = self.algorithm.model_copy(update={"learning_rate": rate}), rate
                self._setup_lr_schedule()
        policy: Any = self.policy_class(self.observation_space, self.action_space, self.lr_schedule, **kwargs)
        seed = int(np.random.randint(2**31)) if self.seed is None else self.seed
        self._adopt(policy, Loop(Learner.around(policy.core, self.algorithm, seed), n_episodes, self._max_failure_rate))

    def _set_sizes(self, limit: int) -> int:
        """Rounds SB3's sizes up to whole episodes of `limit` tokens, and returns the episodes per iteration."""
        rounds = math.ceil((self.n_steps or 1) / limit)
        if self.batch_size is not None:
            self.algorithm = self.algorithm.model_copy(update={"minibatch_size": math.ceil(self.batch_size / limit)})
        self.algorithm.check_sizes(n_episodes := rounds * self.n_envs, limit)
        self.n_steps, self.batch_size = rounds * limit, self.algorithm.rows_in_minibatch(n_episodes) * limit
        self._setup_lr_schedule()
        return n_episodes

    def _adopt(self, policy: TextPolicy, loop: Loop) -> None:
        self.policy, self.loop, self.learner, self.device = policy, loop, loop.learner, policy.lm.device

    def _model_settings(self, given: Any) -> ModelSettings:
        """Parses `given`, adding the trainer's device and, if a loaded model has none, the environment's tokenizer."""
        settings = ModelSettings.parse(given, "model")
        changes: dict[str, Any] = {} if self._device_name == "auto" else {"device": self._device_name}
        if self.env is not None and settings.tokenizer is None and not isinstance(settings.name, str):
            changes["tokenizer"] = self.env.get_attr("tokenizer", 0)[0]
        return settings.model_copy(update=changes)

    def _positions(self) -> Iterator[Position]:
        """Yields positions until enough tokens are sampled, estimating the total from the iterations so far."""
        while self.num_timesteps < self._total_timesteps:
            done = self.learner.state.iterations - self._first_iteration
            pace = self.num_timesteps / done if done else self.loop.n_episodes * self.policy.max_episode_length
            total = math.ceil(self._total_timesteps / max(pace, 1))
            yield Position(done, total, 1 - self.num_timesteps / self._total_timesteps)

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "policy.optimizer"], []
