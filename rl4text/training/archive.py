"""A checkpoint's container: a folder or zip that is written atomically, with a checksum for each file."""

import collections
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
from rl4text.models.weights.folders import RECORD
from rl4text.parallel import ranks
from rl4text.support import storage

NOT_SHARED = "With model.shard every rank writes to {folder}, so it must be on a file system that all machines share."

PathOrFile = str | os.PathLike[str] | IO[bytes]
Fill = Callable[[Path], dict[str, Any]]
"""Adds a checkpoint's files to a folder, and returns its record."""

_HASH_CHUNK_BYTES = 2**25
"""The chunks are large, since a background thread may wait 5 ms for the GIL after each read."""


class Damaged(UsageError):
    """A checkpoint has missing or altered files."""


def write(place: PathOrFile, fill: Fill) -> None:
    """Writes a folder, or a zip for an open file or a `.zip` path."""
    if not isinstance(place, str | os.PathLike):
        _write_zip(place, fill, None)
        return
    path = Path(place)
    with _explaining(path), _replacing(path) as scratch:
        if path.suffix == ".zip":
            _write_zip(scratch, fill, path.parent)
        else:
            scratch.mkdir()
            _write_folder(scratch, fill)


def begin(path: Path, start: Callable[[Path], Fill]) -> Callable[[], None]:
    """Calls `start` on a scratch folder, and returns a function that fills that folder and renames it to `path`."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(_explaining(path))
        (scratch := stack.enter_context(_replacing(path))).mkdir()
        fill, unfinished = start(scratch), stack.pop_all()

    def finish() -> None:
        with unfinished:
            _write_folder(scratch, fill)

    return finish


def write_together(place: PathOrFile, fill: Fill) -> None:
    """Has every rank `fill` one folder, which gets its final name only once all have finished."""
    if not isinstance(place, str | os.PathLike) or Path(place).suffix == ".zip":
        raise UsageError("With model.shard, each rank writes a file of its own. Save to a folder, and not to a zip.")
    with ranks.meeting("save a checkpoint"), _explaining(Path(place)):
        with contextlib.ExitStack() as first_rank:

            def make_scratch() -> Path:
                (scratch := first_rank.enter_context(_replacing(Path(place)))).mkdir()
                return scratch

            folder = ranks.from_first(make_scratch)
            if not folder.is_dir():
                raise UsageError(NOT_SHARED.format(folder=place))
            record = fill(folder)
            ranks.gather(None)
            checksums = _checksums(folder, ranks.from_first(lambda: _files(folder)), together=True)
            ranks.first_only(_write_record)(folder, record, checksums)
        ranks.gather(None)


@contextlib.contextmanager
def opened(place: PathOrFile, *, together: bool = False) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Yields a checkpoint's folder and record, with checksums verified. If `together`, ranks share that work."""
    source = _find(Path(place)) if isinstance(place, str | os.PathLike) else place
    try:
        with contextlib.ExitStack() as stack:
            if isinstance(source, Path) and source.is_dir():
                folder = source
            else:
                folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
                stack.enter_context(zipfile.ZipFile(source)).extractall(folder)
            yield folder, _checked_record(folder, source, together)
    except (zipfile.BadZipFile, SafetensorError, json.JSONDecodeError, UnicodeDecodeError, FileNotFoundError) as error:
        raise Damaged(f"The checkpoint {source} is damaged: {error}") from None


def _find(path: Path) -> Path:
    """Finds a checkpoint with or without `.zip`, as SB3 does."""
    other = path.with_suffix("") if path.suffix == ".zip" else Path(f"{path}.zip")
    for candidate in map(storage.latest_whole, (path, other)):
        if candidate.exists():
            return candidate
    raise UsageError(f"There is no checkpoint at {path}, nor at {other}.")


def _checked_record(folder: Path, name: object, together: bool) -> dict[str, Any]:
    if not (folder / RECORD).exists():
        if (folder / "policy.pth").exists():
            raise UsageError(f"{name} is no checkpoint of rl4text's. What stable_baselines3.PPO saved, it must load.")
        raise Damaged(f"{name} is no checkpoint, or a damaged one: it has no {RECORD}.")
    record = json.loads((folder / RECORD).read_text(encoding="utf-8"))
    if not isinstance(record, dict) or "format" not in record:
        raise Damaged(f"The checkpoint {name} is damaged: its {RECORD} has no format.")
    expected = record.get("checksums", {})
    for file, checksum in _checksums(folder, list(expected), together=together).items():
        if checksum != expected[file]:
            problem = "not as it was written" if checksum else "missing"
            raise Damaged(f"The checkpoint {name} is damaged: {file} is {problem}.")
    return record


def _replacing(path: Path) -> contextlib.AbstractContextManager[Path]:
    if path.is_dir() and not storage.is_empty(path) and not (path / RECORD).exists():
        raise UsageError(f"{path} holds other files than a checkpoint, and is left as it is.")
    return storage.replacing(path)


@contextlib.contextmanager
def _explaining(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise RunError(f"Cannot write the checkpoint {path}: {error}. Earlier ones are intact.") from error


def _write_zip(file: Path | IO[bytes], fill: Fill, beside: Path | None) -> None:
    with tempfile.TemporaryDirectory(dir=beside, prefix=".") as folder, zipfile.ZipFile(file, "w") as archive:
        _write_folder(Path(folder), fill)
        for path in sorted(Path(folder).rglob("*")):
            archive.write(path, path.relative_to(folder))


def _write_folder(folder: Path, fill: Fill) -> None:
    record = fill(folder)
    _write_record(folder, record, _checksums(folder, _files(folder), together=False))


def _write_record(folder: Path, record: dict[str, Any], checksums: dict[str, str | None]) -> None:
    record = json.loads(storage.json_line(record)) | {"checksums": checksums}
    (folder / RECORD).write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")


def _files(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in sorted(folder.rglob("*")) if path.is_file()]


def _checksums(folder: Path, files: list[str], *, together: bool) -> dict[str, str | None]:
    here = ranks.place() if together and ranks.have_joined() else ranks.Place()
    own = {file: _checksum(folder / file) for file in files[here.rank :: here.size]}
    found = collections.ChainMap(*ranks.gather(own)) if together else own
    return {file: found[file] for file in files}


def _checksum(path: Path) -> str | None:
    if not path.is_file():
        return None
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(_HASH_CHUNK_BYTES):
            digest.update(chunk)
    return digest.hexdigest()
