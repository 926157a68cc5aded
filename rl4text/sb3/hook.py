"""SB3's timesteps, schedules, callbacks and logger, as a hook on the loop."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import CallbackList
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.type_aliases import MaybeCallback

from rl4text.envs.turns import add_score
from rl4text.models.rollouts import Rollouts
from rl4text.training.batches import Batch
from rl4text.training.collect import Collector
from rl4text.training.hooks import Hook
from rl4text.training.schedule import Position
from rl4text.training.summary import Metrics

Step = tuple[int, float, bool, dict[str, Any]]
"""One token as an SB3 step: the action, the reward, `done` and `info`."""


class TrainerHook(Hook):
    """Takes the arguments of `learn`. With `ends_on_error`, `on_training_end` is called after an error too."""

    def __init__(
        self,
        trainer: Any,
        total_timesteps: int,
        callback: MaybeCallback,
        log_interval: int = 1,
        tb_log_name: str = "",
        reset_num_timesteps: bool = False,
        progress_bar: bool = False,
        *,
        ends_on_error: bool = False,
    ) -> None:
        self.trainer, self.log_interval, self.ends_on_error = trainer, log_interval, ends_on_error
        self._unlogged: Metrics | None = None
        self._has_callback = bool(callback or progress_bar)
        if trainer.env is None:  # The trainer wraps a run, and has no environments for SB3 to reset.
            trainer._last_obs, trainer.num_timesteps = {}, 0 if reset_num_timesteps else trainer.num_timesteps
        _, self.callback = trainer._setup_learn(
            total_timesteps, callback, reset_num_timesteps and trainer.env is not None, tb_log_name, progress_bar
        )
        if reset_num_timesteps:
            trainer._first_iteration = trainer.learner.state.iterations
        self._locals = {
            "self": trainer,
            "total_timesteps": trainer._total_timesteps,
            "callback": self.callback,
            "log_interval": log_interval,
            "tb_log_name": tb_log_name,
            "reset_num_timesteps": reset_num_timesteps,
            "progress_bar": progress_bar,
        }

    def on_start(self, collector: Collector) -> None:
        self.callback.on_training_start(self._locals, globals())

    def before_sampling(self, position: Position) -> None:
        self.trainer._current_progress_remaining = position.remaining
        self.callback.on_rollout_start()

    def before_update(self, batch: Batch) -> bool:
        trainer, rollouts = self.trainer, batch.sampled
        infos = list(_infos(batch))
        trainer._update_info_buffer([info for info in infos if info["score"].value is not None])
        if not self._has_callback:
            count = len(trainer._unreported) + int(rollouts.trained_BT.count_nonzero())
            trainer._unreported = blank_steps(count % trainer.n_envs)
            trainer.num_timesteps += count - len(trainer._unreported)
        elif not self._report_steps(rollouts, infos):
            return False
        self.callback.on_rollout_end()
        now = {key: schedule(trainer._current_progress_remaining) for key, schedule in trainer._schedules.items()}
        trainer.learner.algorithm = trainer.algorithm.model_copy(update=now)
        return True

    def after_update(self, metrics: Metrics) -> None:
        trainer = self.trainer
        if self.log_interval and (trainer.learner.state.iterations - trainer._first_iteration) % self.log_interval == 0:
            self._unlogged = metrics

    def after_iteration(self, metrics: Metrics) -> None:
        self._log()

    def on_end(self, error: BaseException | None) -> None:
        self._log()
        if error is None or self.ends_on_error:
            self.callback.on_training_end()

    def _report_steps(self, rollouts: Rollouts, last_infos: list[dict[str, Any]]) -> bool:
        """Calls `on_step` once for every `n_envs` tokens, as SB3 would have, until it returns False."""
        trainer, n_envs = self.trainer, self.trainer.n_envs
        steps = itertools.chain(trainer._unreported, _steps(rollouts, last_infos))
        while len(row := list(itertools.islice(steps, n_envs))) == n_envs:
            actions, rewards, dones, infos = zip(*row, strict=True)
            trainer.num_timesteps, trainer._unreported = trainer.num_timesteps + n_envs, []
            arrays = {"actions": np.array(actions), "rewards": np.array(rewards), "dones": np.array(dones)}
            self.callback.update_locals({**arrays, "infos": list(infos), "rollouts": rollouts})
            if not self.callback.on_step():
                return False
        trainer._unreported = row
        return True

    def _log(self) -> None:
        """Logs any pending metrics. It is called only after the run has saved, as a logger may fail."""
        metrics, self._unlogged = self._unlogged, None
        if metrics is not None:
            _record(self.trainer.logger, metrics)
            self.trainer.dump_logs()

    def report_evaluation(self, step: int, figures: Metrics) -> bool:
        """Logs the figures, and calls each callback's `on_evaluation`. Returns False if any of those does."""
        _record(self.trainer.logger, figures)
        self.trainer.logger.dump(self.trainer.num_timesteps)
        listeners = [callback for callback in _flattened(self.callback) if hasattr(callback, "on_evaluation")]
        answers = [callback.on_evaluation({"step": step, **figures}) for callback in listeners]
        return all(answer is None or answer for answer in answers)


def _record(logger: Logger, metrics: Mapping[str, Any]) -> None:
    for key, value in metrics.items():
        if value is not None:
            logger.record(key if "/" in key else f"train/{key}", value)


def blank_steps(count: int) -> list[Step]:
    """Returns placeholder steps for tokens of which only the count is known."""
    return [(0, 0.0, False, {}) for _ in range(count)]


def _flattened(callback: Any) -> Iterator[Any]:
    yield callback
    for inner in callback.callbacks if isinstance(callback, CallbackList) else ():
        yield from _flattened(inner)


def _infos(batch: Batch) -> Iterator[dict[str, Any]]:
    """Yields each episode's last `info`, as if `step` had scored the episode inside a `Monitor`."""
    rollouts = batch.sampled
    totals = zip(rollouts.return_B.tolist(), rollouts.trained_BT.sum(1).tolist(), strict=True)
    for given, completion, score, (total, length) in zip(
        batch.infos, rollouts.completions, rollouts.scores, totals, strict=True
    ):
        info = {"prompt": completion.sample.prompt_text, "output": completion.text, "completion": completion, **given}
        if "score" not in info:
            add_score(info, score)
        yield {"episode": {"r": total, "l": length}, **info, "score": score}


def _steps(rollouts: Rollouts, infos: list[dict[str, Any]]) -> Iterator[Step]:
    for row, info in enumerate(infos):
        mask = rollouts.trained_BT[row]
        tokens, rewards = rollouts.token_ids_BT[row, mask].tolist(), rollouts.rewards_BT[row, mask].tolist()
        for count, (token, reward) in enumerate(zip(tokens, rewards, strict=True), 1):
            yield token, reward, count == len(tokens), info if count == len(tokens) else {}
