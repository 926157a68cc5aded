"""How far a run has got, which it notes in its folder for the report."""

import contextlib
import fcntl
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from rl4text.support import storage

_FILE = ".progress.json"


@dataclass
class RunProgress:
    total: int | None = None
    """The number of iterations that the run is to make."""
    seconds_left: float | None = None
    is_finished: bool = False
    """Whether training has ended without an error or a signal. `run.patience` or a callback may end it early."""

    def write(self, folder: Path) -> None:
        """Replaces the progress file. The write is not synced and may fail, as it must not slow or end a run."""
        with contextlib.suppress(OSError), storage.replacing(folder / _FILE, synced=False) as scratch:
            scratch.write_text(json.dumps(asdict(self)))

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """Returns None for a run that has not begun to train, or that an earlier release made."""
        try:
            return cls(**json.loads((folder / _FILE).read_bytes()))
        except (OSError, ValueError, TypeError):
            return None


def is_running(folder: Path) -> bool:
    """Whether a process holds the run's lock, which even a kill releases. This writes nothing to the folder."""
    try:
        with (folder / ".lock").open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
