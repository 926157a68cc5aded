"""A plan under way: the one loop, with a run's hooks on it."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from rl4text.experiment import build, display, resume
from rl4text.experiment.changes import Change
from rl4text.experiment.evaluation import Evaluation
from rl4text.experiment.folder import RunFolder
from rl4text.experiment.origin import FORMAT, Origin, data_files, file_digest, weights_of
from rl4text.experiment.paths import code_specs
from rl4text.experiment.plan import Plan
from rl4text.experiment.recorder import Recorder
from rl4text.experiment.saved_run import prompt_form
from rl4text.experiment.shareable import without_secrets
from rl4text.experiment.signals import Signals
from rl4text.experiment.tensorboard_log import open_log
from rl4text.experiment.trackers import Trackers
from rl4text.sb3.hook import TrainerHook
from rl4text.sb3.trainer import Trainer
from rl4text.support import user_files


def train_in(
    folder: RunFolder, plan: Plan, config: Mapping[str, Any], origin: Origin, changes: Sequence[Change]
) -> Trainer:
    """Goes on from the folder's last checkpoint, if it has one.

    `config` is what its `config.yaml` is to hold, and `origin` what is known of the run so far.
    """
    with build.started_envs(plan) as env, Trackers(folder) as trackers:
        callbacks, evaluation = build.make_callbacks(plan), Evaluation(plan, env.environments)
        trainer = build.make_trainer(plan, env)
        resumed_at = resume.restore_last(folder, plan, trainer)
        trackers.start(plan.config.run.trackers, without_secrets(config), resumed_at)
        now = _present_origin(origin, plan)
        if resumed_at is not None:
            resume.announce(folder, plan, resumed_at, changes, origin, now)
        folder.write_origin(now, plan.trained)
        folder.write_config(config)
        folder.cut_back(resumed_at)

        timesteps = None if resumed_at is None else trainer.num_timesteps
        trainer.set_logger(open_log(folder.path / "tensorboard", plan.config.run.tensorboard, timesteps))
        trainer.tensorboard_log = trainer.logger.dir
        done, total, sizes = resumed_at or 0, plan.iterations, plan.config.env
        most_tokens = (total - done) * sizes.n_envs * sizes.limits[1]
        sb3 = TrainerHook(trainer, most_tokens, callbacks, ends_on_error=True)
        with Signals() as signals, contextlib.closing(trainer.logger), display.progress(done, total) as show:
            recorder = Recorder(plan, folder, evaluation, sb3, signals, [show, trackers.log])
            trainer.loop.run(env.environments, recorder.positions(), [sb3, recorder, signals])
    return trainer


def _present_origin(origin: Origin, plan: Plan) -> Origin:
    """The models and the user's code have loaded by now, so their files are known."""
    config, template = plan.config.resolved(), plan.config.model.chat_template or ""
    found = {
        "format": FORMAT,
        "weights": weights_of(config),
        "code": user_files.digests(code_specs(config))
        | ({template: digest} if (digest := file_digest(template)) else {}),
        "data": data_files(plan.config.data),
        "samples": plan.digests,
        "prompts": prompt_form(plan.train),
    }
    return origin.model_copy(update=found)
