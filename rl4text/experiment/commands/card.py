"""An exported model's card, and the config that repeats its training."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData

from rl4text.data.settings import HUB, lists_sources
from rl4text.experiment.config import yaml_file
from rl4text.experiment.config.shareable import shareable
from rl4text.experiment.evaluation.against_start import against_start
from rl4text.experiment.evaluation.standard_error import held_out_figures
from rl4text.experiment.folder.saved_run import SavedRun
from rl4text.support.settings import listed

CONFIG = "rl4text.yaml"


def write_card(run: SavedRun, step: int, name: str, folder: Path) -> None:
    config = shareable(run.config)
    text = yaml_file.dump(config)
    (folder / CONFIG).write_text(text, encoding="utf-8")
    base, sources = config["model"]["name"], _sources(config["data"].get("train"))
    header = ModelCardData(
        library_name="transformers",
        base_model=base if re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", base) else None,
        datasets=[source.removeprefix(HUB) for source in sources if re.match(rf"{HUB}\w", source)] or None,
        pipeline_tag="text-generation" if run.writes_text else "text-classification",
        tags=["rl4text", _algorithm(config).rpartition(":")[2]],
    )
    parts = [
        f"---\n{header.to_yaml()}\n---",
        f"# {_code(name)}",
        f"{_code(base)}, trained with rl4text by {_code(_algorithm(config))}, as it was after iteration {step}.",
        _table(["Training", ""], _facts(config)),
        "## Results",
        *_results(run, step),
        "## To repeat it",
        f"`rl4text train {CONFIG}` runs this config. Put the files that it names with `./` beside it.",
        *_changes(run),
        _fenced(text),
    ]
    (folder / "README.md").write_text("\n\n".join(parts) + "\n", encoding="utf-8", errors="replace")


def _algorithm(config: Mapping[str, Any]) -> str:
    return str(config["algorithm"]["id"])


def _facts(config: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    model, data = config["model"], config["data"]
    yield "Base model", _code(model["name"]) + (f", with {_code(model['adapter'])}" if model.get("adapter") else "")
    yield "Algorithm", _code(_algorithm(config)) + (", on a LoRA adapter that is merged in" if "lora" in model else "")
    if teacher := config["algorithm"].get("teacher"):
        yield "Teacher", _code(teacher["name"])
    for title, key in ("Training data", "train"), ("Held-out data", "eval"):
        if data.get(key):
            yield title, ", ".join(map(_code, _sources(data[key]))) or f"{len(data[key])} rows in the config"
    if data.get("eval_size"):
        yield "Held-out data", f"{data['eval_size']} of the training samples"
    if config["env"].get("id"):
        yield "Environment", _code(config["env"]["id"])
    if rewards := config.get("rewards"):
        yield "Rewards", ", ".join(f"{_code(reward['id'])} with weight {reward['weight']:g}" for reward in rewards)
    if data.get("system"):
        yield "System message", _code(data["system"])


def _sources(given: Any) -> list[str]:
    """Lists the names of the data sources. The list is empty if the config holds the rows themselves."""
    if given is None or (isinstance(given, list) and not lists_sources(given)):
        return []
    return [each["source"] if isinstance(each, Mapping) else each for each in listed(given)]


def _results(run: SavedRun, step: int) -> Iterator[str]:
    lines = run.folder.metrics_by_step()
    before, now = lines.get(0, {}), lines.get(step, {})
    if figures := held_out_figures(now):
        errors = " ± is the standard error over prompts." * any(each.error is not None for each in figures.values())
        yield f"On held-out data, from one seed.{errors} If this step was chosen by these figures, they flatter it."
        start = held_out_figures(before)
        rows = [(_code(name), str(start.get(name, "")), str(figure)) for name, figure in figures.items()]
        yield _table(["Metric", "Before training", "This model"], rows)
        for name, verdict in against_start(run.folder, before, now).items():
            yield f"By {_code(name)} and the standard error of the difference, this model is {verdict}."
    else:
        yield "This step was not evaluated on held-out data. These figures are of single training iterations."
        names = [name for name in ("reward/mean", "loss") if now.get(name) is not None]
        rows = [(_code(name), _number(lines.get(1, {}).get(name)), _number(now[name])) for name in names]
        yield _table(["Metric", "Iteration 1", f"Iteration {step}"], rows)


def _changes(run: SavedRun) -> Iterator[str]:
    changes = [(line.get("key") or Path(line["file"]).name, line["step"]) for line in run.folder.changes()]
    if changes:
        listing = ", ".join(f"{_code(what)} after iteration {when}" for what, when in changes)
        yield f"The config is the run's last. These changed when it was resumed: {listing}."


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.4g}"


def _table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [titles, ["---"] * len(titles), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


def _ticks(text: str, least: int) -> str:
    """Returns more backticks than `text` has in a row, so that it cannot close its code span or fence."""
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _code(value: object) -> str:
    text = " ".join(str(value).split())
    padded = f" {text} " if "`" in text else text
    return f"{_ticks(text, 1)}{padded}{_ticks(text, 1)}"


def _fenced(text: str) -> str:
    return f"{_ticks(text, 3)}yaml\n{text}{_ticks(text, 3)}"
