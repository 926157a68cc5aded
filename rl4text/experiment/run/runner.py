"""An experiment from start to end."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from rl4text.errors import UsageError
from rl4text.experiment.checks.plan import Plan
from rl4text.experiment.config import changes
from rl4text.experiment.config.source import ConfigSource
from rl4text.experiment.folder.bases import keep_bases
from rl4text.experiment.folder.origin import Origin, Stored
from rl4text.experiment.folder.run_folder import RunFolder
from rl4text.parallel import ranks
from rl4text.support import user_files
from rl4text.support.imports import keep_tensorflow_out
from rl4text.support.settings import SettingError
from rl4text.training.archive import NOT_SHARED

if TYPE_CHECKING:
    from rl4text.experiment.run.session import Session
    from rl4text.sb3.trainer import Trainer


def train(
    config: str | os.PathLike[str] | Mapping[str, Any] | None = None, *, resume: bool = False, **sections: Any
) -> "Trainer":
    """Runs an experiment from a YAML file, a dict or keyword sections, which override the keys of the other two.

    A reward may be a function or a `Reward`, the model a loaded one, and data a `datasets.Dataset` or a list of texts,
    rows or `Sample`s. `resume` goes on from the last checkpoint in `run.output`, or starts if there is none. Under
    torchrun every rank makes this call, and they share one run.
    """
    return run(ConfigSource(config, sections=sections), resume=resume)[0].trainer


def run(source: ConfigSource, *, resume: bool) -> tuple["Session", RunFolder]:
    keep_tensorflow_out()
    user_files.forget_edited()  # In a notebook, the last run may have loaded them.
    with (
        ranks.joined(),
        source.locating_errors(),
        RunFolder.claim(source.output, source.name, resume=resume) as folder,
    ):
        stored = ranks.from_first(lambda: Stored.read(folder.path))
        past = ranks.from_first(lambda: source.past(stored if folder.saved_steps else None))
        origin = stored.origin if stored else Origin(bases=keep_bases(source.models, folder))
        source = source.continuing(stored).with_bases(origin.bases, folder.path)
        plan = Plan(source.config, past, source.kept)
        plan.check_trainable()
        defaults = source.defaults() | plan.settled | origin.defaults
        resolved = source.as_saved(plan.settled)
        _check_ranks_agree(resolved, plan)
        if source.config.model.shard and not (folder.path / ".lock").exists():
            raise UsageError(NOT_SHARED.format(folder=folder.path))
        changed = changes.allowed(stored.config, resolved, source.config, folder.path) if stored else []

        from rl4text.experiment.run.session import train_in  # This loads torch's optimisers, so it comes last.

        return train_in(folder, plan, resolved, origin.model_copy(update={"defaults": defaults}), changed), folder


def _check_ranks_agree(config: Mapping[str, Any], plan: Plan) -> None:
    """Refuses ranks whose config or samples differ, as after an unseeded shuffle in the user's script."""
    first_config, first_samples = ranks.from_first(lambda: (config, plan.digests))
    for key, _, _ in changes.differences(first_samples, plan.digests, ("data",)):
        raise SettingError(key, "{key} gives other samples than on rank 0, or in another order.")
    for change in changes.differences(first_config, config):
        key, first, here = changes.shown(change, first_config, config)
        if key[:2] not in (("model", "device"), ("run", "callbacks")):
            raise SettingError(key, f"{{key}} is {here!r}, but {first!r} on rank 0. All ranks need one config.")
