"""SB3's timesteps, schedules, callbacks and logger, as a hook on the loop."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import CallbackList
from stable_baselines3.common.type_aliases import MaybeCallback

from rl4text.training.batches import Batch
from rl4text.training.collect import Collector
from rl4text.training.hooks import Hook
from rl4text.training.schedule import Position
from rl4text.training.summary import Metrics

Step = tuple[int, float, bool, dict[str, Any]]
"""A token as SB3 would have seen it: the action, its reward, whether it was the last, and the `info`."""


class TrainerHook(Hook):
    """The arguments are those of `learn`. With `ends_on_error`, `on_training_end` is called after an error too."""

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
        if trainer.loop.tasks.decks:  # SB3 would reset the environments, which then have no samples of their own.
            trainer._last_obs = {}
        _, self.callback = trainer._setup_learn(
            total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
        )
        if reset_num_timesteps:
            trainer._first_iteration = trainer.loop.state.iterations
        self._whole = trainer.num_timesteps, trainer._unreported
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
        scored = [info for info, score in zip(batch.infos, rollouts.scores, strict=True) if score.value is not None]
        trainer._update_info_buffer(scored)
        if not self._has_callback:
            count = len(trainer._unreported) + int(rollouts.trained_BT.count_nonzero())
            trainer._unreported = blank_steps(count % trainer.n_envs)
            trainer.num_timesteps += count - len(trainer._unreported)
        elif not self._report_steps(batch):
            return False
        self.callback.on_rollout_end()
        now = {key: schedule(trainer._current_progress_remaining) for key, schedule in trainer._schedules.items()}
        trainer.loop.algorithm = trainer.algorithm.model_copy(update=now)
        return True

    def after_update(self, metrics: Metrics) -> None:
        trainer = self.trainer
        self._whole = trainer.num_timesteps, trainer._unreported
        if self.log_interval and (trainer.loop.state.iterations - trainer._first_iteration) % self.log_interval == 0:
            self._unlogged = metrics

    def after_iteration(self, metrics: Metrics) -> None:
        self._log()

    def on_end(self, error: BaseException | None) -> None:
        self._log()
        if error is None or self.ends_on_error:
            self.callback.on_training_end()

    def _report_steps(self, batch: Batch) -> bool:
        """Calls `on_step` once for every `n_envs` tokens, as SB3 would have, until it returns False."""
        trainer, n_envs = self.trainer, self.trainer.n_envs
        steps = itertools.chain(trainer._unreported, _steps(batch))
        while len(row := list(itertools.islice(steps, n_envs))) == n_envs:
            actions, rewards, dones, infos = zip(*row, strict=True)
            trainer.num_timesteps, trainer._unreported = trainer.num_timesteps + n_envs, []
            arrays = {"actions": np.array(actions), "rewards": np.array(rewards), "dones": np.array(dones)}
            self.callback.update_locals({**arrays, "infos": list(infos), "rollouts": batch.sampled})
            if not self.callback.on_step():
                return False
        trainer._unreported = row
        return True

    def _log(self) -> None:
        """Not before a run has saved, as a logger may fail."""
        metrics, self._unlogged = self._unlogged, None
        if metrics is not None:
            self.record(metrics)
            self.trainer.dump_logs()

    def record(self, metrics: Metrics) -> None:
        for key, value in metrics.items():
            if value is not None:
                self.trainer.logger.record(key if "/" in key else f"train/{key}", value)

    def report_evaluation(self, figures: Metrics) -> bool:
        """Calls `on_evaluation` on each callback that has one. False where any returns False, to end the run."""
        listeners = [callback for callback in _flattened(self.callback) if hasattr(callback, "on_evaluation")]
        answers = [callback.on_evaluation(dict(figures)) for callback in listeners]
        return all(answer is None or answer for answer in answers)

    def rewind(self) -> None:
        """Takes the tokens of an iteration that was given up out of the timesteps."""
        self.trainer.num_timesteps, self.trainer._unreported = self._whole


def blank_steps(count: int) -> list[Step]:
    """For tokens of which only the number is known."""
    return [(0, 0.0, False, {}) for _ in range(count)]


def _flattened(callback: Any) -> Iterator[Any]:
    yield callback
    for inner in callback.callbacks if isinstance(callback, CallbackList) else ():
        yield from _flattened(inner)


def _steps(batch: Batch) -> Iterator[Step]:
    rollouts = batch.sampled
    for row, info in enumerate(batch.infos):
        mask = rollouts.trained_BT[row]
        tokens, rewards = rollouts.token_ids_BT[row, mask].tolist(), rollouts.rewards_BT[row, mask].tolist()
        for count, (token, reward) in enumerate(zip(tokens, rewards, strict=True), 1):
            yield token, reward, count == len(tokens), info if count == len(tokens) else {}
