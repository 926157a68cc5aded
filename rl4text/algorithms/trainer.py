"""The loop as an SB3 algorithm."""

import math
import os
import time
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, Schedule
from stable_baselines3.common.utils import get_system_info, safe_mean

from rl4text.algorithms import checkpoint, ranks, schedules
from rl4text.algorithms.collect import Collector
from rl4text.algorithms.failures import FailureWatch
from rl4text.algorithms.learner import Batch, Learner
from rl4text.algorithms.policy import TextPolicy
from rl4text.algorithms.recipes import Algorithm
from rl4text.algorithms.schedules import Prompts
from rl4text.algorithms.summary import Metrics
from rl4text.envs.spaces import limits_of, spaces_for
from rl4text.envs.vec import stage_of
from rl4text.errors import UsageError
from rl4text.models.settings import ModelSettings
from rl4text.rewards.base import progress

_SCHEDULED = ("learning_rate", "clip_range", "clip_range_vf")


class Trainer(BaseAlgorithm):
    """Takes SB3's arguments with their meaning there, and the keys of a config's `algorithm` with their defaults.

    `n_steps` (for each environment) and `batch_size` count tokens, and are rounded up to whole episodes. Training
    stops with a `RewardError` when the reward fails on more than `max_failure_rate` of an iteration.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {"TextPolicy": TextPolicy}
    _default_id: ClassVar[str] = "ppo"
    policy: TextPolicy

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
        self.algorithm = Algorithm.parse(keys | {key: schedule(1.0) for key, schedule in self._schedules.items()})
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
        self._failures = FailureWatch(max_failure_rate)
        self._prompts: Prompts | None = None
        self._notes: dict[str, str] = {}
        self._first_iteration = 0  # Of those that `num_timesteps` counts.
        self._unreported: deque[tuple[int, float, bool, dict[str, Any]]] = deque()
        if _init_setup_model:
            self._setup_model()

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
        name = tb_log_name or self.algorithm.id.upper()
        total_timesteps, callback = self._begin(total_timesteps, callback, reset_num_timesteps, name, progress_bar)
        if reset_num_timesteps:
            self._first_iteration = self._learner.counters.iterations
        callback.on_training_start(locals(), globals())
        while self.num_timesteps < total_timesteps:
            done = self._learner.counters.iterations - self._first_iteration
            pace = self.num_timesteps / done if done else self._learner.n_episodes * self.policy.max_episode_length
            total = math.ceil(total_timesteps / max(pace, 1))
            self._update_current_progress_remaining(self.num_timesteps, total_timesteps)
            batch = self._gather(callback, self._first_iteration + total)
            self._failures.check(batch.sampled)
            if not self._report_steps(batch, callback):
                break
            metrics = self._improve(batch, done, total)
            if log_interval and (done + 1) % log_interval == 0:
                self._log(metrics)
        callback.on_training_end()
        return self

    @ranks.first_only
    def save(self, path: str | os.PathLike[str], exclude: Any = None, include: Any = None) -> None:  # type: ignore[override]
        """Writes a checkpoint, whole or not at all: one file at a `.zip` path, and a folder at any other.

        Under torchrun all ranks hold the same weights, and only the first writes.
        """
        settings = {
            "algorithm": self._learner.algorithm.applicable(),
            "schedules": list(self._schedules),
            "n_envs": self.n_envs,
            "n_steps": self.n_steps,
            "n_actions": int(self.action_space.n),  # type: ignore[attr-defined]
            "max_prompt_length": self.policy.max_prompt_length,
            "max_episode_length": self.policy.max_episode_length,
            "max_failure_rate": self._failures.max_rate,
        }
        timesteps = {
            "reported": self.num_timesteps,
            "unreported": len(self._unreported),
            "since": self._first_iteration,
        }
        checkpoint.write(Path(path), self._learner, {"trainer": settings, "timesteps": timesteps, "notes": self._notes})

    @classmethod
    def load(  # type: ignore[override]
        cls,
        path: str | os.PathLike[str],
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
        with checkpoint.opened(Path(path)) as saved:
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
            trainer._restore(saved)
        return trainer

    def set_parameters(self, load_path_or_dict: Any, exact_match: bool = True, device: Any = "auto") -> None:
        if isinstance(load_path_or_dict, Mapping):
            super().set_parameters(dict(load_path_or_dict), exact_match, device)
            return
        with checkpoint.opened(Path(load_path_or_dict)) as saved:
            saved.restore_tensors(self._learner)

    def _setup_model(self) -> None:
        if self.env is not None:
            stage_of(self.env)  # Refuses what cannot be played, before any weights load.
        _, limit = limits_of(self.observation_space)
        rounds = math.ceil((self.n_steps or 1) / limit)
        if self.batch_size is not None:
            self.algorithm = self.algorithm.model_copy(update={"minibatch_size": math.ceil(self.batch_size / limit)})
        algorithm, n_episodes = self.algorithm, rounds * self.n_envs
        algorithm.check_sizes(n_episodes, limit)
        self.n_steps, self.batch_size = rounds * limit, algorithm.rows_in_minibatch(n_episodes) * limit

        self._setup_lr_schedule()
        self.set_random_seed(self.seed)
        adam = {"betas": algorithm.adam_betas, "eps": algorithm.adam_eps, "weight_decay": algorithm.weight_decay}
        kwargs = {"with_critic": algorithm.has_critic, **self.policy_kwargs}
        if "optimizer_class" not in kwargs:
            kwargs["optimizer_kwargs"] = adam | kwargs.get("optimizer_kwargs", {})
        if "model" in kwargs:
            kwargs["model"] = self._model_settings(kwargs["model"])
        self.policy = self.policy_class(self.observation_space, self.action_space, self.lr_schedule, **kwargs)  # type: ignore[assignment]
        self.device = self.policy.lm.device
        seed = int(np.random.randint(2**31)) if self.seed is None else self.seed
        self._learner = Learner(self.policy, algorithm, n_episodes, seed)

    def _model_settings(self, given: Any) -> ModelSettings:
        """With the trainer's device, and for a loaded model with no tokenizer of its own, the environment's."""
        settings = ModelSettings.parse(given, "model")
        changes: dict[str, Any] = {} if self._device_name == "auto" else {"device": self._device_name}
        if self.env is not None and settings.tokenizer is None and not isinstance(settings.name, str):
            changes["tokenizer"] = self.env.get_attr("tokenizer", 0)[0]
        return settings.model_copy(update=changes)

    def _begin(
        self, total_timesteps: int, callback: MaybeCallback, from_zero: bool, name: str, progress_bar: bool = False
    ) -> tuple[int, BaseCallback]:
        if self.env is None:
            raise UsageError("The trainer has no environment. Give one to load, or to set_env.")
        if self._prompts is not None:  # SB3 would reset the environments, which then have no samples of their own.
            self._last_obs = {}
        self._collector = Collector(stage_of(self.env), self.policy)
        return self._setup_learn(total_timesteps, callback, from_zero, name, progress_bar)

    def _gather(self, callback: BaseCallback, total: int) -> Batch:
        progress.step, progress.max_steps = self._learner.counters.iterations, total
        callback.on_rollout_start()
        return self._learner.gather(self._collector, self._prompts)

    def _report_steps(self, batch: Batch, callback: BaseCallback) -> bool:
        """Calls `on_step` once for every `n_envs` tokens, as SB3 would have. False if the callback wants to stop."""
        rollouts = batch.sampled
        for row, info in enumerate(batch.infos):
            mask = rollouts.trained_BT[row]
            *steps, last = zip(
                rollouts.token_ids_BT[row, mask].tolist(), rollouts.rewards_BT[row, mask].tolist(), strict=True
            )
            self._unreported += [*((*step, False, {}) for step in steps), (*last, True, info)]
        self._update_info_buffer(
            [info for info, s in zip(batch.infos, rollouts.scores, strict=True) if s.value is not None]
        )
        while len(self._unreported) >= self.n_envs:
            actions, rewards, dones, infos = zip(*(self._unreported.popleft() for _ in range(self.n_envs)), strict=True)
            self.num_timesteps += self.n_envs
            arrays = {"actions": np.array(actions), "rewards": np.array(rewards), "dones": np.array(dones)}
            callback.update_locals({**arrays, "infos": list(infos), "rollouts": rollouts})
            if not callback.on_step():
                return False
        callback.on_rollout_end()
        return True

    def _improve(self, batch: Batch, done: int, total: int) -> Metrics:
        now = {key: schedule(self._current_progress_remaining) for key, schedule in self._schedules.items()}
        algorithm = self._learner.algorithm = self.algorithm.model_copy(update=now)
        return self._learner.improve(
            batch, algorithm.learning_rate * schedules.learning_rate_factor(algorithm, done, total)
        )

    def _log(self, metrics: Metrics) -> None:
        for key, value in metrics.items():
            if value is not None:
                self.logger.record(key if "/" in key else f"train/{key}", value)
        if self.ep_info_buffer:
            self.logger.record("rollout/ep_rew_mean", safe_mean([episode["r"] for episode in self.ep_info_buffer]))
            self.logger.record("rollout/ep_len_mean", safe_mean([episode["l"] for episode in self.ep_info_buffer]))
        seconds = max((time.time_ns() - self.start_time) / 1e9, 1e-9)
        self.logger.record("time/fps", int((self.num_timesteps - self._num_timesteps_at_start) / seconds))
        self.logger.record("time/total_timesteps", self.num_timesteps, exclude="tensorboard")
        self.logger.dump(self.num_timesteps)

    def _restore(self, saved: checkpoint.Checkpoint) -> None:
        saved.restore(self._learner)
        timesteps = saved.record["timesteps"]
        self.num_timesteps, self._first_iteration = timesteps["reported"], timesteps["since"]
        self._unreported = deque((0, 0.0, False, {}) for _ in range(timesteps["unreported"] % self.n_envs))

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "policy.optimizer"], []
