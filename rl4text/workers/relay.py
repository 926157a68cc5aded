"""What a Ray actor does: it runs an ordinary worker process on its node, and passes on orders and results.

No code of the user's runs in the actor itself. So a crash or a hang is seen and timed on the node, as a local worker's
is, and an actor that stops answering says nothing against the work that it held.
"""

import os
import shutil
import sys
import tempfile
import time
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from rl4text.support.copies import COPIES, copy_of
from rl4text.workers import side_files
from rl4text.workers.jobs import Order, RawResult
from rl4text.workers.process import ProcessWorker
from rl4text.workers.snapshot import Sources

_LONGEST_CALL = 0.25
"""Seconds. An actor takes one call at a time, so this is also how long `stop` may have to queue."""


class Shipment(NamedTuple):
    sources: Sources
    """The code that the worker is to run, whatever the node's files hold."""
    files: side_files.Files
    """What to copy if the node lacks it."""


class Relay:
    def __init__(self, python_path: Sequence[str], folder: Path | None) -> None:
        """The arguments are the parent's `sys.path` and working directory, which this node may or may not have."""
        self._python_path, self._folder = python_path, folder
        self._worker: ProcessWorker | None = None
        self._sources: Sources = {}
        self._copies = Path(tempfile.gettempdir(), f"rl4text-{uuid.uuid4().hex}").resolve()
        os.environ[COPIES] = str(self._copies)

    def ping(self) -> None:
        """Its answer shows that the actor has started."""

    def begin(self, order: Order, shipment: Shipment | None) -> list[RawResult] | str:
        """Starts on a job, and listens."""
        if shipment is not None:
            self._sources, files = shipment
            if self._copies.exists() or not files.are_here():
                self._copies.mkdir(0o700, exist_ok=True)
                files.write_copies()
        self._worker = self._worker or self._start()
        self._worker.send(order)
        return self.listen()

    def listen(self) -> list[RawResult] | str:
        """The results of the next moment, or else why there will be no more."""
        assert self._worker is not None
        results: list[RawResult] = []
        end = time.monotonic() + _LONGEST_CALL
        try:
            while self._worker.owed and time.monotonic() < end:
                ProcessWorker.wait([self._worker], end)
                results += self._worker.receive()
        except EOFError as death:
            return results or str(death)  # The next call finds the death again.
        return results

    def stop(self, grace: float) -> None:
        if self._worker is not None:
            self._worker.stop(grace)
            self._worker = None

    def close(self) -> None:
        shutil.rmtree(self._copies, ignore_errors=True)

    def _start(self) -> ProcessWorker:
        folder = self._folder
        if folder is not None and not os.access(folder, os.X_OK):
            self._copies.mkdir(0o700, exist_ok=True)
            folder = copy_of(folder)
            folder.mkdir(parents=True, exist_ok=True)
        copies = [str(copy_of(Path(entry))) for entry in self._python_path]
        # Ray has set OMP_NUM_THREADS to this actor's CPUs, and they are all for the one worker.
        python_path = list(dict.fromkeys([*sys.path, *copies, *self._python_path]))
        return ProcessWorker(1, python_path, lambda _: self._sources, folder)
