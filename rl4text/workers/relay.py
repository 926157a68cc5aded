"""What a Ray actor does: it runs an ordinary worker process on its node, and passes on orders and results.

No code of the user's runs in the actor itself. So a crash or a hang is seen and timed on the node, as a local worker's
is, and an actor that stops answering says nothing against the work that it held.
"""

import asyncio
import contextlib
import os
import shutil
import sys
import tempfile
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rl4text.support.copies import COPIES, copy_of
from rl4text.workers import side_files
from rl4text.workers.jobs import Died, Order, RawResult
from rl4text.workers.process import ProcessWorker
from rl4text.workers.snapshot import Sources

_LONGEST_DELAY = 0.25
"""Seconds for which the results of an unfinished order may pile up, as each call through Ray is costly."""


class Shipment(NamedTuple):
    sources: Sources
    """The code that the worker is to run, whatever the node's files hold."""
    files: side_files.Files
    """What to copy if the node lacks it."""


class _Listener:
    """Hears a worker all the time, so that the network counts against no deadline."""

    def __init__(self, worker: ProcessWorker) -> None:
        self.worker = worker
        self._results: list[RawResult] = []
        self._has_news = asyncio.Event()
        self._task = asyncio.create_task(self._listen())
        self._task.add_done_callback(lambda _: self._has_news.set())

    async def news(self) -> list[RawResult] | Died:
        if not self._task.done():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._has_news.wait(), _LONGEST_DELAY)
        self._has_news.clear()
        results, self._results = self._results, []
        return self._task.result() if self._task.done() and not (results or self._task.cancelled()) else results

    async def stop(self, grace: float) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])
        self.worker.stop(grace)

    async def _listen(self) -> Died:
        try:
            while True:
                results = await self.worker.receive()
                self._results += results
                if any(self.worker.has_finished(order) for order, _, _ in results):
                    self._has_news.set()
        except Died as death:
            return death


class Relay:
    def __init__(self, python_path: Sequence[str], folder: Path | None) -> None:
        """The arguments are the parent's `sys.path` and working directory, which this node may or may not have."""
        self._python_path, self._folder = python_path, folder
        self._listener: _Listener | None = None
        self._n_told, self._told = 0, asyncio.Condition()
        self._n_stopped = 0
        """The number of the last `_stop`. Whoever began to listen before it must not take the next worker's results."""
        self._error: Exception | None = None
        self._sources: Sources = {}
        self._copies = Path(tempfile.gettempdir(), f"rl4text-{uuid.uuid4().hex}").resolve()
        os.environ[COPIES] = str(self._copies)

    async def ping(self) -> None:
        """Its answer shows that the actor has started."""

    async def tell(self, number: int, method: str, *args: Any) -> None:
        """Ray may start an async actor's calls in any order, so they are numbered."""
        async with self._told:
            await self._told.wait_for(lambda: self._n_told == number)
            try:
                await getattr(self, method)(*args)
            except Exception as error:
                self._error = error
            self._n_told += 1
            self._told.notify_all()

    async def listen(self, n_told: int) -> list[RawResult] | Died:
        """The results of the next moment, or else why there will be no more."""
        async with self._told:
            await self._told.wait_for(lambda: self._n_told >= n_told)
        if error := self._error:
            self._error = None
            raise error
        return await self._listener.news() if self._listener and self._n_stopped < n_told else []

    async def _close(self) -> None:
        shutil.rmtree(self._copies, ignore_errors=True)

    async def _send(self, order: Order, shipment: Shipment | None) -> None:
        if shipment is not None:
            self._sources, files = shipment
            if self._copies.exists() or not files.are_here():
                self._copies.mkdir(0o700, exist_ok=True)
                files.write_copies()
        self._listener = self._listener or _Listener(self._start())
        self._listener.worker.send(order)

    async def _stop(self, grace: float) -> None:
        listener, self._listener, self._n_stopped = self._listener, None, self._n_told
        if listener is not None:
            await listener.stop(grace)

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
