"""Going on from a run's last whole checkpoint."""

import contextlib
import hashlib
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from rl4text.errors import UsageError, printable
from rl4text.experiment.changes import Change
from rl4text.experiment.display import say
from rl4text.experiment.folder import CHANGES, RunFolder
from rl4text.experiment.plan import Plan
from rl4text.experiment.saved_run import prompt_form
from rl4text.models.load import stored_network
from rl4text.models.model import Policy
from rl4text.parallel import ranks, shards
from rl4text.sb3.trainer import Trainer, restore
from rl4text.support import user_files
from rl4text.support.settings import SettingError
from rl4text.training import checkpoint
from rl4text.training.archive import Damaged
from rl4text.training.loop import Loop

logger = logging.getLogger("rl4text")


def restore_last(folder: RunFolder, plan: Plan, trainer: Trainer, changes: Sequence[Change]) -> int | None:
    """Returns the step that the trainer is then at, or None where there is no checkpoint."""
    trainer.loop.notes = _notes(plan, trainer.loop.policy)

    def use(saved: checkpoint.Checkpoint) -> None:
        _check_weights(saved.record, trainer.loop)
        restore(trainer, saved)

    step, damaged = open_last_whole(folder, plan, use)
    ranks.gather(None)  # All have read what the first is about to move.
    _announce(folder, step, damaged, changes)
    return step


def open_last_whole(
    folder: RunFolder, plan: Plan, use: Callable[[checkpoint.Checkpoint], object]
) -> tuple[int | None, dict[int, Damaged]]:
    """Checks it against the plan, and calls `use` on it. Returns its step, and the damaged ones after it."""
    damaged: dict[int, Damaged] = {}
    for step in reversed(ranks.from_first(lambda: folder.saved_steps)):
        if step > plan.iterations:
            problem = f"is {plan.iterations}, and the run is already at {step}."
            raise SettingError(["run", "iterations"], f"{{key}} {problem}")
        try:
            with checkpoint.opened(folder.checkpoint(step), together=True) as saved:
                if saved.record["state"]["iterations"] != step:
                    raise Damaged(f"The checkpoint {saved.path} is damaged: its record is of another step.")
                _check_samples(saved.record, plan)
                use(saved)
            return step, damaged
        except Damaged as error:
            damaged[step] = error
    if any(damaged):  # Step 0 can be made again.
        advice = "There is no whole one before it. To start anew, choose another run.output."
        raise UsageError(f"{damaged[max(damaged)]} {advice}")
    return None, damaged


@ranks.first_only
def _announce(folder: RunFolder, step: int | None, damaged: Mapping[int, Damaged], changes: Sequence[Change]) -> None:
    for later, error in damaged.items():
        logger.warning("%s It is moved to %s.", error, folder.set_aside(folder.checkpoint(later)))
    if step is None:
        return
    say(f"Resuming from step {step}.")
    for key, before, now in changes:
        name = ".".join(map(str, key))
        folder.append(CHANGES, {"step": step, "key": name, "before": before, "now": now})
        say(printable(f"From here on {name} is {now!r}. It was {before!r}."))


@ranks.first_only
def warn_of_changed_code(folder: RunFolder, plan: Plan, step: int | None) -> None:
    """Warns of each of the user's files that is not as it was when the run stopped, and records the origin."""
    origin, code = folder.origin(), user_files.digests()
    for file, before in origin["code"].items() if step is not None else ():
        if code.get(file, before) != before:
            message = "%s has changed since this run last used it. The new code runs, unless this process ran the old."
            logger.warning(message, file)
            folder.append(CHANGES, {"step": step, "file": file, "before": before, "now": code[file]})
    folder.write_origin(origin | {"code": code, "prompts": prompt_form(plan.train)})


def _notes(plan: Plan, policy: Policy) -> dict[str, Any]:
    """What a checkpoint does not hold, and so has to know again."""
    notes = {"samples": plan.fingerprint}
    if isinstance(plan.config.model.name, str):  # The reference and the frozen weights come from there again.
        notes["weights"] = _weights_digest(policy)
    return notes


def _check_samples(record: Mapping[str, Any], plan: Plan) -> None:
    if record["notes"].get("samples") == plan.fingerprint:
        return
    if record["format"] > 1:
        raise SettingError(["data", "train"], "{key} gives other samples than the run began with.")
    logger.warning(
        "data.train gives other samples than it did under rl4text 0.1.0, which read some rows otherwise. "
        "The run goes on with the new ones."
    )


def _check_weights(record: Mapping[str, Any], loop: Loop) -> None:
    """Version 0.1.0 held an adapter's base in float32, and took the digest of that."""
    policy, digest = loop.policy, loop.notes.get("weights")
    if record["format"] == 1 and digest is not None:
        if "dtype" not in policy.settings.args and any(w.dtype == torch.bfloat16 for w in policy.lm.parameters()):
            logger.warning(
                "This run began under rl4text 0.1.0, which held the adapter's base in float32. It goes on with the "
                "base in bfloat16, and cannot check that model.name still gives the same weights."
            )
            return
        digest = _weights_digest(policy, frozen_as=None)
    if record["notes"].get("weights") != digest:
        raise SettingError(["model", "name"], "{key} gives other weights than the run began with.")


def _weights_digest(policy: Policy, frozen_as: torch.dtype | None = torch.bfloat16) -> str:
    """Of the start of each pretrained tensor. A base is rounded, as a run may resume in another precision."""
    dtype = frozen_as if policy.lm.has_adapter else None
    net = stored_network(policy.settings) if policy.settings.quantize else policy.lm  # 4-bit ones vary by device.
    weights = (weight for name, weight in net.named_parameters() if "lora_" not in name)
    with ranks.in_step("start") if policy.lm.is_sharded else contextlib.nullcontext():
        starts = [shards.whole(weight).flatten()[:64].to(dtype=dtype).tolist() for weight in weights]
    return hashlib.sha256(repr(starts).encode()).hexdigest()
