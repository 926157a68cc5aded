"""Writing files so that a crash, or a full disk, leaves the old or the new but never a part."""

import contextlib
import json
import math
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A scratch path at which to write a file or a folder. If all goes well, that then takes the place of `path`."""
    scratch, previous = _beside(path, "partial"), _beside(path, "previous")
    path.parent.mkdir(parents=True, exist_ok=True)
    remove(scratch)
    try:
        yield scratch
        for written in [*scratch.rglob("*"), scratch]:
            _sync(written)
        if path.is_dir():  # A folder cannot be renamed over another.
            remove(previous)
            path.rename(previous)
        scratch.replace(path)
        _sync(path.parent)
        remove(previous)
    finally:
        remove(scratch)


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
    """Valid JSON whatever it is given: NaN is null, arrays are lists, and other objects are their text."""
    return json.dumps(_plain(value), ensure_ascii=False, allow_nan=False).encode(errors="backslashreplace").decode()


def _plain(value: Any) -> Any:
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, set | frozenset):
        return [_plain(item) for item in sorted(value, key=repr)]
    return _plain(value.tolist()) if hasattr(value, "tolist") else str(value)


def _beside(path: Path, state: str) -> Path:
    return path.with_name(f".{path.name}.{state}")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
