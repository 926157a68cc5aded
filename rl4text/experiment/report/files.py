"""The files of a run, which may still be going on or may have been killed."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rl4text.errors import UsageError
from rl4text.experiment.config import yaml_file
from rl4text.experiment.config.shareable import without_secrets
from rl4text.experiment.folder.origin import ORIGIN, Origin, Stored

Row = dict[str, Any]


def read_json_lines(path: Path) -> Iterator[Row]:
    """The lines of a JSON Lines file, but for a last one that was not written to its end."""
    with path.open("rb") as lines:
        for position, line in enumerate(lines, 1):
            try:
                row = json.loads(line)
            except ValueError:
                row = None
            if isinstance(row, dict):
                yield row
            elif line.strip() and line.endswith(b"\n"):
                raise UsageError(f"{path}:{position}: this line is not a JSON object. Mend or delete it.")


def dump_files(folder: Path) -> list[Path]:
    """Lists the files in `folder` that are named for a step, in order."""
    return sorted((path for path in folder.glob("*.jsonl") if path.stem.isdecimal()), key=lambda path: int(path.stem))


def stamp(path: Path) -> tuple[int, int] | None:
    """Returns a value that changes when the file is written, or when a folder gains or loses an entry."""
    try:
        found = path.stat()
    except FileNotFoundError:
        return None
    return found.st_mtime_ns, found.st_size


def read_config(path: Path) -> tuple[str, dict[str, Any]]:
    """The config's text, without any secrets, and its tree. Both are empty where the file is missing."""
    text = path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
    tree = yaml_file.load(path, text)
    return (yaml_file.dump(without_secrets(tree)), tree) if isinstance(tree, dict) else ("", {})


def read_origin(folder: Path) -> Origin:
    stored = Stored.read(folder) if (folder / ORIGIN).exists() else None
    return stored.origin if stored else Origin()


def total_reward(row: Row) -> float | None:
    """The score plus what the environment paid, which in a game is everything. Older dumps have only the score."""
    return finite_number(row.get("return", row.get("score")))


def finite_number(value: Any) -> float | None:
    """`value` if it is a finite number, and None for anything else."""
    return float(value) if isinstance(value, int | float) and math.isfinite(value) else None
