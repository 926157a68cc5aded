"""Resumes a run from its last intact checkpoint."""

import contextlib
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rl4text import migrations
from rl4text.errors import UsageError, printable
from rl4text.experiment.checks.plan import Plan
from rl4text.experiment.config.changes import Change, affects_evaluation
from rl4text.experiment.config.schema import plain
from rl4text.experiment.folder.origin import Origin, Stored
from rl4text.experiment.folder.run_folder import CHANGES, RunFolder
from rl4text.experiment.run.display import say
from rl4text.models.model import Policy
from rl4text.models.weights.load import stored_network
from rl4text.parallel import ranks
from rl4text.support.settings import SettingError
from rl4text.training import checkpoint
from rl4text.training.archive import Damaged
from rl4text.training.loop import Loop

logger = logging.getLogger("rl4text")


def restore_last(folder: RunFolder, plan: Plan, loop: Loop) -> int | None:
    """Restores the last intact checkpoint and returns its step, or None if there is no checkpoint."""

    def use(saved: checkpoint.Checkpoint) -> None:
        check_old_base(saved.record, loop.learner.policy)
        loop.restore(saved)

    step, damaged = open_last_whole(folder, plan, use)
    ranks.gather(None)  # Every rank must finish reading before the first moves damaged checkpoints.
    for later, error in damaged.items() if ranks.is_first() else ():
        logger.warning("%s It is moved to %s.", error, folder.set_aside(folder.checkpoint(later)))
    return step


def open_last_whole(
    folder: RunFolder, plan: Plan, use: Callable[[checkpoint.Checkpoint], object]
) -> tuple[int | None, dict[int, Damaged]]:
    """Calls `use` on the last intact checkpoint, once checked. Returns its step and the damaged later ones."""
    damaged: dict[int, Damaged] = {}
    for step in reversed(ranks.from_first(lambda: folder.saved_steps)):
        if step > plan.iterations:
            problem = f"is {plan.iterations}, and the run is already at {step}."
            raise SettingError(["run", "iterations"], f"{{key}} {problem}")
        try:
            with checkpoint.opened(folder.checkpoint(step), together=True) as saved:
                if saved.record["state"]["iterations"] != step:
                    raise Damaged(f"The checkpoint {saved.path} is damaged: its record is of another step.")
                ranks.from_first(lambda: check_inputs(folder, plan, saved.record))
                use(saved)
            return step, damaged
        except Damaged as error:
            damaged[step] = error
    if any(damaged):  # A damaged step 0 is not an error, as it can be made again.
        advice = "There is no whole one before it. To start anew, choose another run.output."
        raise UsageError(f"{damaged[max(damaged)]} {advice}")
    return None, damaged


def check_inputs(folder: RunFolder, plan: Plan, record: Mapping[str, Any]) -> None:
    """Refuses samples and weights that differ from the run's. `record` is from the checkpoint to resume."""
    stored = Stored.read(folder.path)
    assert stored is not None
    if stored.is_old:
        migrations.check_samples(record, plan.digests["train"], plan.train, stored.has_newer_data(plan.config.data))
        is_same_source = stored.config["data"].get("eval") == plain(plan.config.data.eval)
        if not is_same_source or (record["format"] == 2 and plan.config.env.id is None):
            migrations.check_held_out(folder.path / "evaluations/0.jsonl", [s for e in plan.eval.values() for s in e])
    for key in "train", "eval":
        if stored.origin.samples.get(key, plan.digests[key]) != plan.digests[key]:
            where = ["data", "train" if plan.config.data.eval_size else key]
            advice = f"For a new run from its weights, set model.name={folder.path} and another run.output."
            raise SettingError(where, f"{{key}} gives other samples than the run began with. {advice}")
    stored.origin.check_weights(plan.config.resolved())


@ranks.first_only
def announce(folder: RunFolder, plan: Plan, step: int, changes: Sequence[Change], then: Origin, now: Origin) -> None:
    """Reports and records what has changed since the run stopped."""
    say(f"Resuming from step {step}.")
    period = {"evaluated_until": max((each for each in folder.ranking.values if each <= step), default=-1)}
    for key, before, value in changes:
        name, ending = ".".join(map(str, key)), period if affects_evaluation(key, plan.config) else {}
        folder.append(CHANGES, {"step": step, "key": name, "before": before, "now": value} | ending)
        say(printable(f"From here on {name} is {value!r}. It was {before!r}."))
    for file, before in then.code.items():
        if now.code.get(file, before) != before:
            logger.warning("%s has changed since this run last used it. From here on the new version is used.", file)
            folder.append(CHANGES, {"step": step, "file": file, "before": before, "now": now.code[file]} | period)


def check_old_base(record: Mapping[str, Any], policy: Policy) -> None:
    """A checkpoint of format 1 or 2 has its own kind of digest, which needs the loaded model."""
    base = (lambda: stored_network(policy.settings)) if policy.settings.quantize else (lambda: policy.lm)
    with ranks.in_step("start") if policy.lm.is_sharded else contextlib.nullcontext():
        is_same = migrations.has_same_base(record, base, has_adapter=policy.lm.has_adapter)
    if not is_same:
        raise SettingError(["model", "name"], "{key} gives other weights than the run began with.")
