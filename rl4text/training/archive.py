"""A checkpoint's container: a folder or a zip, whole or absent, with a record that has each other file's checksum."""

import contextlib
import hashlib
import json
import os
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from safetensors import SafetensorError

from rl4text.errors import RunError, UsageError
from rl4text.support import storage

RECORD = "checkpoint.json"

Place = str | os.PathLike[str] | IO[bytes]
"""A path, or a binary file that is open."""


class Damaged(UsageError):
    """A checkpoint is not as it was written."""


def write(place: Place, fill: Callable[[Path], dict[str, Any]]) -> None:
    """`fill` writes files into a folder, and returns the record. An open file or a `.zip` path gets a zip."""
    if not isinstance(place, str | os.PathLike):
        _write_zip(place, fill, None)
        return
    path = Path(place)
    if path.is_dir() and any(path.iterdir()) and not (path / RECORD).exists():
        raise UsageError(f"{path} holds other files than a checkpoint, and is left as it is.")
    try:
        with storage.replacing(path) as scratch:
            if path.suffix == ".zip":
                _write_zip(scratch, fill, path.parent)
            else:
                scratch.mkdir()
                _write_folder(scratch, fill)
    except (OSError, SafetensorError) as error:
        raise RunError(f"Cannot write the checkpoint {path}: {error}. Earlier ones are intact.") from error


@contextlib.contextmanager
def opened(place: Place) -> Iterator[tuple[Path, dict[str, Any]]]:
    """A folder with its files, all as they were written, and its record."""
    source = _find(Path(place)) if isinstance(place, str | os.PathLike) else place
    try:
        with contextlib.ExitStack() as stack:
            if isinstance(source, Path) and source.is_dir():
                folder = source
            else:
                folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
                stack.enter_context(zipfile.ZipFile(source)).extractall(folder)
            yield folder, _checked_record(folder, source)
    except (zipfile.BadZipFile, SafetensorError, json.JSONDecodeError, UnicodeDecodeError, FileNotFoundError) as error:
        raise Damaged(f"The checkpoint {source} is damaged: {error}") from None


def _find(path: Path) -> Path:
    """As in SB3, a name means the same with and without `.zip`."""
    other = path.with_suffix("") if path.suffix == ".zip" else Path(f"{path}.zip")
    for candidate in map(storage.latest_whole, (path, other)):
        if candidate.exists():
            return candidate
    raise UsageError(f"There is no checkpoint at {path}, nor at {other}.")


def _checked_record(folder: Path, name: object) -> dict[str, Any]:
    if not (folder / RECORD).exists():
        if (folder / "policy.pth").exists():
            raise UsageError(f"{name} is no checkpoint of rl4text's. What stable_baselines3.PPO saved, it must load.")
        raise Damaged(f"{name} is no checkpoint, or a damaged one: it has no {RECORD}.")
    record = json.loads((folder / RECORD).read_text(encoding="utf-8"))
    if not isinstance(record, dict) or "format" not in record:
        raise Damaged(f"The checkpoint {name} is damaged: its {RECORD} has no format.")
    for file, checksum in record.get("checksums", {}).items():
        if _checksum(folder / file) != checksum:
            raise Damaged(f"The checkpoint {name} is damaged: {file} is not as it was written.")
    return record


def _write_zip(file: Path | IO[bytes], fill: Callable[[Path], dict[str, Any]], beside: Path | None) -> None:
    with tempfile.TemporaryDirectory(dir=beside, prefix=".") as folder, zipfile.ZipFile(file, "w") as archive:
        _write_folder(Path(folder), fill)
        for path in sorted(Path(folder).rglob("*")):
            archive.write(path, path.relative_to(folder))


def _write_folder(folder: Path, fill: Callable[[Path], dict[str, Any]]) -> None:
    record = json.loads(storage.json_line(fill(folder)))
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    record["checksums"] = {path.relative_to(folder).as_posix(): _checksum(path) for path in files}
    (folder / RECORD).write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
