"""Runs a plan: the training loop, with a run's hooks."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rl4text.agents.on_demand import AgentOnDemand
from rl4text.experiment.checks.plan import Plan
from rl4text.experiment.config.changes import Change
from rl4text.experiment.config.paths import code_specs
from rl4text.experiment.config.shareable import without_secrets
from rl4text.experiment.evaluation.figures import Evaluation
from rl4text.experiment.folder.origin import FORMAT, Origin, data_files, file_digest, weights_of
from rl4text.experiment.folder.run_folder import RunFolder
from rl4text.experiment.folder.saved_run import prompt_form
from rl4text.experiment.run import build, resume
from rl4text.experiment.run.monitor import Monitor
from rl4text.experiment.run.recorder import Recorder
from rl4text.experiment.run.signals import Signals
from rl4text.experiment.run.tensorboard_log import is_logged, open_log
from rl4text.experiment.run.trackers import Trackers
from rl4text.support import user_files
from rl4text.training.loop import Loop
from rl4text.training.writer import Writer

if TYPE_CHECKING:
    from rl4text.sb3.hook import TrainerHook
    from rl4text.sb3.trainer import Trainer


class Session:
    """A plan's loop and agent. SB3 is imported only if callbacks, TensorBoard or the caller need a trainer."""

    def __init__(self, loop: Loop, agent: AgentOnDemand) -> None:
        self.loop, self.agent = loop, agent

    @functools.cached_property
    def trainer(self) -> "Trainer":
        from rl4text.sb3.named import trainer_class

        return trainer_class(self.loop.learner.algorithm).around(self.loop, self.agent)


def train_in(
    folder: RunFolder, plan: Plan, config: Mapping[str, Any], origin: Origin, changes: Sequence[Change]
) -> Session:
    """Trains in `folder`, from its last checkpoint if it has one.

    `config` is written to its `config.yaml`, and `origin` is what is known of the run so far.
    """
    with build.started_agent(plan) as agent, Trackers(folder) as trackers, contextlib.ExitStack() as stack:
        callbacks, evaluation = build.make_callbacks(plan), Evaluation(plan, agent.pool)
        session = Session(loop := build.make_loop(plan), agent)
        resumed_at = resume.restore_last(folder, plan, loop)
        trackers.start(plan.config.run.trackers, without_secrets(config), resumed_at)
        now = _present_origin(origin, plan)
        if resumed_at is not None:
            resume.announce(folder, plan, resumed_at, changes, origin, now)
        folder.write_origin(now, plan.trained)
        folder.write_config(config)
        folder.cut_back(resumed_at)

        sb3 = None
        if (has_log := is_logged(plan.config.run.tensorboard)) or callbacks:
            log = folder.path / "tensorboard" if has_log else None
            sb3 = stack.enter_context(_sb3_hook(session.trainer, plan, callbacks, log, resumed_at))
        with Writer() as writer, Signals() as signals:
            monitor = Monitor(folder, resumed_at or 0, plan.iterations)
            recorder = Recorder(plan, loop, folder, writer, evaluation, signals, [monitor.show, trackers.log], sb3)
            loop.run(agent, recorder.positions(), [monitor, *filter(None, [sb3]), recorder, signals])
    return session


@contextlib.contextmanager
def _sb3_hook(
    trainer: "Trainer", plan: Plan, callbacks: Any, log: Path | None, resumed_at: int | None
) -> Iterator["TrainerHook"]:
    from rl4text.sb3.hook import TrainerHook

    trainer.set_logger(open_log(log, None if resumed_at is None else trainer.num_timesteps))
    trainer.tensorboard_log, env = trainer.logger.dir, plan.config.env
    most_tokens = (plan.iterations - (resumed_at or 0)) * env.n_envs * env.limits[1]
    with contextlib.closing(trainer.logger):
        yield TrainerHook(trainer, most_tokens, callbacks, ends_on_error=True)


def _present_origin(origin: Origin, plan: Plan) -> Origin:
    """Updates `origin` with the current files. Call it once the models and the user's code have loaded."""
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
