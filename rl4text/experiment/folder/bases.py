"""Keeps a copy of each model that a run takes from another run, which may go on training, or prune its checkpoints."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from rl4text.experiment.commands.export import write_model
from rl4text.experiment.folder.run_folder import RunFolder
from rl4text.experiment.folder.saved_run import SavedRun
from rl4text.experiment.run.display import say
from rl4text.models.weights.folders import (
    BASES,
    built_on,
    is_checkpoint,
    is_run,
    newest,
    notes_of,
    run_of,
    weights_digest,
)
from rl4text.parallel import ranks
from rl4text.support.settings import Key


def keep_bases(paths: Mapping[Key, str], folder: RunFolder) -> dict[str, str]:
    """Copies models of other runs to `bases/`, and returns their names there if every rank can read them."""
    names = ranks.from_first(
        lambda: {path: name for key, path in paths.items() if (name := _keep(Path(path), key[-1], folder))}
    )
    return names if all(ranks.gather(all((folder.path / BASES / name).exists() for name in names.values()))) else {}


def base_name(path: Path, key: object) -> str | None:
    """Returns the name that a copy of `path` would get in `bases/`, or None if no copy is needed."""
    if (run := run_of(path)) is None or (source := _source(path, key)) is None:
        return None
    if source.parent.name == BASES:
        return source.name
    parts = run.name, source.name, notes_of(source).get("step"), (weights_digest(str(source)) or "")[:8]
    return "-".join(map(str, filter(None, parts))) + "-model" * _needs_model(path, key, source)


def _source(path: Path, key: object) -> Path | None:
    return newest(path.resolve(), "adapter" if key == "adapter" else "model") if is_run(path) else path.resolve()


def _needs_model(path: Path, key: object, source: Path) -> bool:
    """Whether a merged model must be built, because `path` is a run whose newest weights are a checkpoint."""
    return is_run(path) and key != "adapter" and is_checkpoint(source)


def _keep(path: Path, key: object, folder: RunFolder) -> str | None:
    if (name := base_name(path, key)) is None or (source := _source(path, key)) is None:
        return None
    if _needs_model(path, key, source):
        say(f"{path} has not written its model at step {source.name}, so the model is made from that checkpoint.")
        folder.write(f"{BASES}/{name}", lambda place: write_model(SavedRun(path), int(source.name), place))
    else:
        _link(source, name, folder)
    return name


def _link(source: Path, name: str, folder: RunFolder) -> None:
    """Hard-links `source` and its bases into `bases/`. That is safe, as a run never edits a file in place."""
    for needed in map(Path, built_on(source)):
        if needed.parent.name == BASES and needed.is_dir():
            _link(needed, needed.name, folder)
    skip = shutil.ignore_patterns("optimizer*")
    if not (folder.path / BASES / name).exists():
        folder.write(f"{BASES}/{name}", lambda place: shutil.copytree(source, place, ignore=skip, copy_function=_share))


def _share(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # They are on different file systems, or on one without links.
        shutil.copy2(source, target)
