"""A plan under way: the one loop, with a run's hooks on it."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from rl4text.experiment import build, display, resume
from rl4text.experiment.changes import Change
from rl4text.experiment.evaluation import Evaluation
from rl4text.experiment.folder import RunFolder
from rl4text.experiment.plan import Plan
from rl4text.experiment.recorder import Recorder
from rl4text.experiment.shareable import without_secrets
from rl4text.experiment.signals import Signals
from rl4text.experiment.tensorboard_log import open_log
from rl4text.experiment.trackers import Trackers
from rl4text.sb3.hook import TrainerHook
from rl4text.sb3.trainer import Trainer


def train_in(folder: RunFolder, plan: Plan, config: Mapping[str, Any], changes: Sequence[Change]) -> Trainer:
    """Goes on from the folder's last checkpoint, if it has one. `config` is what its `config.yaml` is to hold."""
    with build.started_envs(plan) as env, Trackers(folder) as trackers:
        callbacks, evaluation = build.make_callbacks(plan), Evaluation(plan, env.environments)
        trainer = build.make_trainer(plan, env)
        resumed_at = resume.restore_last(folder, plan, trainer, changes)
        resume.warn_of_changed_code(folder, plan, resumed_at)
        trackers.start(plan.config.run.trackers, without_secrets(config), resumed_at)
        folder.write_config(config)
        folder.cut_back(resumed_at)

        timesteps = None if resumed_at is None else trainer.num_timesteps
        trainer.set_logger(open_log(folder.path / "tensorboard", plan.config.run.tensorboard, timesteps))
        trainer.tensorboard_log = trainer.logger.dir
        done, total, sizes = resumed_at or 0, plan.iterations, plan.config.env
        most_tokens = (total - done) * sizes.n_envs * sizes.max_episode_length
        sb3 = TrainerHook(trainer, most_tokens, callbacks, ends_on_error=True)
        with Signals() as signals, contextlib.closing(trainer.logger), display.progress(done, total) as show:
            recorder = Recorder(plan, folder, evaluation, sb3, signals, [show, trackers.log])
            trainer.loop.run(env.environments, recorder.positions(), [sb3, recorder, signals])
    return trainer
