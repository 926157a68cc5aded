"""`rl4text eval`: the figures of a config's model, or of the model that a run trained."""

import logging
from collections.abc import Sequence
from pathlib import Path

from rl4text import migrations
from rl4text.errors import UsageError, printable
from rl4text.experiment.display import say
from rl4text.experiment.folder import RunFolder
from rl4text.experiment.origin import Past, Stored
from rl4text.experiment.plan import Plan
from rl4text.experiment.source import ConfigSource
from rl4text.models.folders import adapter_keys, is_checkpoint, is_run, record_of
from rl4text.parallel import ranks

_NO_SERVER = [f"{section}.engine=builtin" for section in ("sampling", "eval.sampling")]


def evaluate(path: Path, overrides: Sequence[str]) -> dict[str, float | None]:
    folder = RunFolder(path if path.is_dir() else path.parent)
    is_stored = path.is_dir() or (path.name == "config.yaml" and is_run(folder.path))
    if (stored := Stored.read(folder.path) if is_stored else None) is None:
        if path.is_dir():
            raise UsageError(f"{path} is no run's folder, as it has no config.yaml. Give one that is, or a config.")
        source, checkpoint = ConfigSource(path, overrides), None
    else:
        source, checkpoint = _of_run(folder, stored, overrides, trained=path.is_dir())
    with ranks.joined(), source.locating_errors():
        plan = Plan(source.config, Past.of_run(stored) if stored else None)
        if stored is not None:
            _check_record(folder, stored, plan, checkpoint)
        say(printable(f"Evaluating {checkpoint or _described(plan)}."))
        if not path.is_dir() and folder.saved_steps and not any(key.startswith("model") for key in overrides):
            say(f"That is the model before training. For the trained one: rl4text eval {folder.path}")

        from rl4text.experiment.evaluation import evaluate_model

        return evaluate_model(plan, checkpoint)


def _of_run(
    folder: RunFolder, stored: Stored, overrides: Sequence[str], *, trained: bool
) -> tuple[ConfigSource, Path | None]:
    """Returns the run's config, and any checkpoint that has to be loaded on top of that config's model."""
    # Sampling on the run's server would replace the weights there, which may be in use.
    asks_for_server = any(key.startswith(("sampling.engine=", "sampling.url=")) for key in overrides)
    own = ["run.callbacks=[]", *([] if asks_for_server else _NO_SERVER)]

    def source_with(*keys: str) -> ConfigSource:
        return ConfigSource(folder.path / "config.yaml", [*own, *keys, *overrides]).continuing(stored)

    if not trained:
        return source_with(), None
    last = folder.path / "model" if folder.last_saved is None else folder.checkpoint(folder.last_saved)
    if not last.exists():
        raise UsageError(f"The run in {folder.path} has saved no model yet.")
    objects = ["model.tokenizer=null"] * (last / "tokenizer").exists()
    source = source_with(f"model.name={last.absolute()}", "model.lora=null", "model.adapter=null", *objects)
    return (source, None) if source.config.algorithm.evaluates_policy_alone else (source_with(), last)


def _check_record(folder: RunFolder, stored: Stored, plan: Plan, checkpoint: Path | None) -> None:
    """Other rewards or samples may well be what the user wants to try. Other weights never are."""
    for file in stored.origin.changed_files():
        logging.getLogger("rl4text").warning("%s has changed since the run, so its figures may differ.", file)
    if checkpoint is not None:
        stored.origin.check_weights(plan.config.resolved())
    if stored.origin.old_split and plan.config.data.eval_size and folder.last_saved:
        then = stored.origin.samples.get("train") or record_of(folder.checkpoint(folder.last_saved))["notes"]["samples"]
        migrations.check_split_holds(then, plan.digests["train"])


def _described(plan: Plan) -> str:
    model = plan.config.model
    if is_checkpoint(model.adapter) and adapter_keys(model) is None:
        return str(model.adapter)
    return f"{model.name}{f' with the adapter {model.adapter}' if model.adapter else ''}"
