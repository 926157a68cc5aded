"""An experiment from start to end."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rl4text.errors import UsageError, printable
from rl4text.experiment import changes
from rl4text.experiment.display import say
from rl4text.experiment.folder import RunFolder
from rl4text.experiment.plan import Plan
from rl4text.experiment.source import ConfigSource
from rl4text.parallel import ranks
from rl4text.support.imports import keep_tensorflow_out
from rl4text.support.settings import SettingError
from rl4text.training.archive import NOT_SHARED

if TYPE_CHECKING:
    from rl4text.sb3.trainer import Trainer


def train(
    config: str | os.PathLike[str] | Mapping[str, Any] | None = None, *, resume: bool = False, **sections: Any
) -> "Trainer":
    """Runs an experiment from a YAML file, a dict or keyword sections, which override the keys of the other two.

    A reward may be a function or a `Reward`, the model a loaded one, and data a `datasets.Dataset` or a list of texts,
    rows or `Sample`s. `resume` goes on from the last checkpoint in `run.output`, or starts if there is none. Under
    torchrun every rank makes this call, and they share one run.
    """
    return run(ConfigSource(config, sections=sections), resume=resume)[0]


def run(source: ConfigSource, *, resume: bool) -> tuple["Trainer", RunFolder]:
    keep_tensorflow_out()
    with ranks.joined(), source.locating_errors():
        plan = Plan(source.config)
        plan.check_trainable()
        with RunFolder.claim(source.config.run.output, source.name, resume=resume) as folder:
            resolved = source.as_saved()
            _check_ranks_agree(resolved, plan)
            if source.config.model.shard and not (folder.path / ".lock").exists():
                raise UsageError(NOT_SHARED.format(folder=folder.path))
            saved = ranks.from_first(folder.saved_config)
            changed = [] if saved is None else changes.allowed(saved, resolved, source.config, folder.path)
            plan = changes.with_its_split(plan, source.config, folder)

            from rl4text.experiment.session import train_in  # SB3 loads only once the checks have passed.

            return train_in(folder, plan, resolved, changed), folder


def evaluate(path: Path, overrides: Sequence[str]) -> dict[str, float | None]:
    """The figures of a config's model, or of the model that the run in a folder trained."""
    folder, checkpoint = RunFolder(path if path.is_dir() else path.parent), None
    if path.is_dir():
        if not (path / "config.yaml").exists():
            raise UsageError(f"{path} is no run's folder, as it has no config.yaml. Give one that is, or a config.")
        last = path / "model" if folder.last_saved is None else folder.checkpoint(folder.last_saved)
        if not last.exists():
            raise UsageError(f"The run in {path} has saved no model yet.")
        trained = [f"model.name={last.absolute()}", "model.lora=null", "model.adapter=null"]
        source = ConfigSource(path / "config.yaml", [*trained, *overrides])
        if not source.config.algorithm.evaluates_policy_alone:
            source, checkpoint = ConfigSource(path / "config.yaml", overrides), last
    else:
        source = ConfigSource(path, overrides)
    with ranks.joined(), source.locating_errors():
        plan = changes.with_its_split(Plan(source.config), source.config, folder)
        model = source.config.model
        say(
            printable(
                f"Evaluating {checkpoint or model.name}{f' with the adapter {model.adapter}' if model.adapter else ''}."
            )
        )
        if not path.is_dir() and folder.saved_steps and not any(key.startswith("model") for key in overrides):
            say(f"That is the model before training. For the trained one: rl4text eval {folder.path}")

        from rl4text.experiment.evaluation import evaluate_model

        return evaluate_model(plan, checkpoint)


def _check_ranks_agree(config: Mapping[str, Any], plan: Plan) -> None:
    """A script runs once for each rank, and may well give each something else, as by an unseeded shuffle."""
    samples = {"train": plan.fingerprint, "eval": [len(samples) for samples in plan.eval.values()]}
    first_config, first_samples = ranks.from_first(lambda: (config, samples))
    for key, _, _ in changes.differences(first_samples, samples, ("data",)):
        raise SettingError(key[:2], "{key} gives other samples than on rank 0, or in another order.")
    for key, first, here in changes.differences(first_config, config):
        if key[:2] not in (("model", "device"), ("run", "callbacks")):
            raise SettingError(key, f"{{key}} is {here!r}, but {first!r} on rank 0. All ranks need one config.")
