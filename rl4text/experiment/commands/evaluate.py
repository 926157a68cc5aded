"""`rl4text.evaluate` and `rl4text eval`: the figures of a config's model, or of the model that a run trained."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rl4text import migrations
from rl4text.errors import UsageError, printable
from rl4text.experiment.checks.plan import Plan
from rl4text.experiment.config.source import ConfigSource
from rl4text.experiment.evaluation.standard_error import held_out_figures
from rl4text.experiment.folder.origin import Past, Stored
from rl4text.experiment.folder.run_folder import RunFolder
from rl4text.experiment.run.display import say
from rl4text.models.weights.folders import adapter_keys, is_checkpoint, is_run, record_of
from rl4text.parallel import ranks
from rl4text.support import user_files
from rl4text.support.imports import keep_tensorflow_out

_NO_SERVER = [f"{section}.engine=builtin" for section in ("sampling", "eval.sampling")]


def evaluate(
    run_or_config: str | os.PathLike[str] | Mapping[str, Any] | None = None, **sections: Any
) -> dict[str, float | None]:
    """Returns the held-out figures of the model that a run trained, or of a config's. `sections` are as for `train`.

    With `run.output`, the scored completions are written to `evaluations/` there.
    """
    return evaluate_with(run_or_config, (), sections)


def evaluate_with(given: Any, overrides: Sequence[str], sections: Mapping[str, Any]) -> dict[str, float | None]:
    keep_tensorflow_out()
    user_files.forget_edited()
    path = Path(given) if isinstance(given, str | os.PathLike) else None
    is_folder = path is not None and path.is_dir()
    folder = None if path is None else RunFolder(path if is_folder else path.parent)
    is_stored = path is not None and (is_folder or (path.name == "config.yaml" and is_run(path.parent)))
    if folder is None or (stored := Stored.read(folder.path) if is_stored else None) is None:
        if is_folder:
            raise UsageError(f"{path} is no run's folder, as it has no config.yaml. Give one that is, or a config.")
        source, stored, checkpoint = ConfigSource(given, overrides, sections), None, None
    else:
        source, checkpoint = _of_run(folder, stored, overrides, sections, trained=is_folder)
    with ranks.joined(), source.locating_errors():
        plan = Plan(source.config, Past.of_run(stored) if stored else None)
        if folder is not None and stored is not None:
            _check_record(folder, stored, plan, checkpoint)
        say(printable(f"Evaluating {checkpoint or _described(plan)}."))
        if folder is not None and not is_folder and folder.saved_steps and not source.overrides("model"):
            say(f"That is the model before training. For the trained one: rl4text eval {folder.path}")

        from rl4text.experiment.evaluation.figures import evaluate_model

        figures, rollouts = evaluate_model(plan, checkpoint)
        _show(figures)
        # A stored run's config names the run's own folder, which is written to only on request.
        if rollouts and (output := plan.config.run.output) and (not stored or source.overrides("run", "output")):
            tools = plan.config.data.chat_template_kwargs.get("tools")
            say(f"The scored completions are in {RunFolder(Path(output)).dump_apart(rollouts, tools)}")
        return figures


def _show(metrics: Mapping[str, Any]) -> None:
    figures = {printable(name): figure for name, figure in held_out_figures(metrics).items()}
    width = max(map(len, figures), default=0)
    say("Held-out figures, ± their standard error:")
    for name, figure in figures.items():
        say(f"  {name:<{width}}  {figure}")


def _of_run(
    folder: RunFolder, stored: Stored, overrides: Sequence[str], sections: Mapping[str, Any], *, trained: bool
) -> tuple[ConfigSource, Path | None]:
    """Returns the run's config, and any checkpoint that has to be loaded on top of that config's model."""
    file = folder.path / "config.yaml"
    given = ConfigSource(file, overrides, sections)
    # Sampling on the run's server would replace the weights there, which may be in use.
    asks_for_server = given.overrides("sampling", "engine") or given.overrides("sampling", "url")
    own = ["run.callbacks=[]", *([] if asks_for_server else _NO_SERVER)]
    if given.overrides("data", "eval"):
        own += ["data.eval_size=null", "data.eval_seed=null"]

    def source_with(*keys: str) -> ConfigSource:
        return ConfigSource(file, overrides, sections, first=[*own, *keys]).continuing(stored)

    if not trained:
        return source_with(), None
    last = folder.path / "model" if folder.last_saved is None else folder.checkpoint(folder.last_saved)
    if not last.exists():
        raise UsageError(f"The run in {folder.path} has saved no model yet.")
    objects = ["model.tokenizer=null"] * (last / "tokenizer").exists()
    source = source_with(f"model.name={last.absolute()}", "model.lora=null", "model.adapter=null", *objects)
    return (source, None) if source.config.algorithm.evaluates_policy_alone else (source_with(), last)


def _check_record(folder: RunFolder, stored: Stored, plan: Plan, checkpoint: Path | None) -> None:
    """Warns of changed files, as a user may want to try other rewards or data, but refuses changed weights."""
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
