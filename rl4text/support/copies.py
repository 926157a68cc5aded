"""Where the user's files are on a machine that lacks them, and was sent copies.

Names and paths are always the originals', so that a pickle means the same on both machines. A copy shows only where a
file is looked for or read.
"""

import os
from pathlib import Path

COPIES = "RL4TEXT_SIDE_FILES"
"""The environment variable that names the folder of copies, in which each has its original's whole path."""


def copy_of(path: Path) -> Path:
    """Where a copy of the absolute `path` would be: at `path` itself, in a process that is sent none."""
    return Path(os.environ.get(COPIES, path.anchor), *path.parts[1:])


def original(path: Path) -> Path:
    """`path` resolved, as the machine that it came from knows it."""
    path, copies = path.resolve(), os.environ.get(COPIES)
    return path.anchor / path.relative_to(copies) if copies and path.is_relative_to(copies) else path


def located(path: Path) -> Path:
    """Where an original is to be read on this machine."""
    return copy if (copy := copy_of(path)).exists() else path
