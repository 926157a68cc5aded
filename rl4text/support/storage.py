"""Writing files so that a crash, or a full disk, leaves the old or the new but never a part."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rl4text.support.values import as_json


@contextlib.contextmanager
def replacing(path: Path, *, synced: bool = True) -> Iterator[Path]:
    """Yields a scratch path at which to write a file or a folder. If all goes well, that takes the place of `path`.

    Unless `synced`, it does not wait for the disk, and a power cut may damage the result until `sync` is called on it.
    """
    flush = sync if synced else lambda _: None
    is_filled = path.is_dir() and is_empty(path)  # It may be a mount point, which cannot be renamed.
    scratch, previous = path / ".partial" if is_filled else _beside(path, "partial"), _beside(path, "previous")
    path.parent.mkdir(parents=True, exist_ok=True)
    remove(scratch)
    try:
        yield scratch
        for written in [*scratch.rglob("*"), scratch]:
            flush(written)
        if is_filled:
            for entry in list(scratch.iterdir()):  # A file cannot take its place, and raises here.
                entry.rename(path / entry.name)
            flush(path)
            return
        if path.is_dir():  # A folder cannot be renamed over another.
            remove(previous)
            path.rename(previous)
        scratch.replace(path)
        flush(path.parent)
        remove(previous)
    finally:
        remove(scratch)


def is_empty(folder: Path) -> bool:
    """A new file system has `lost+found`, and a write that was killed leaves its scratch folder."""
    return all(entry.name in ("lost+found", ".partial") for entry in folder.iterdir())


def latest_whole(path: Path) -> Path:
    """`path`, or the folder that was there if `replacing` was killed between its two renames."""
    previous = _beside(path, "previous")
    return previous if previous.exists() and not path.exists() else path


def remove(path: Path) -> None:
    if path.is_dir():
        doomed = path if path.name.startswith(".") else _beside(path, "removed")
        if doomed != path:  # Half a folder must never stand under its own name.
            remove(doomed)
            path.rename(doomed)
        shutil.rmtree(doomed)
    else:
        path.unlink(missing_ok=True)


def json_line(value: Any) -> str:
    """Valid JSON whatever it is given: see `as_json`."""
    return json.dumps(as_json(value), ensure_ascii=False, allow_nan=False).encode(errors="backslashreplace").decode()


def _beside(path: Path, state: str) -> Path:
    return path.with_name(f".{path.name}.{state}")


def sync(path: Path) -> None:
    """Waits until a file's contents, or a folder's entries, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
