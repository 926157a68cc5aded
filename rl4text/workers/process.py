"""A worker in a process of its own."""

import asyncio
import contextlib
import functools
import math
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil

from rl4text.workers import frames
from rl4text.workers.jobs import BUILD, Died, Order, RawResult
from rl4text.workers.settings import WorkerSettings
from rl4text.workers.snapshot import Snapshot, Sources
from rl4text.workers.threads import thread_environment
from rl4text.workers.watch import Watch

_STANDARD_ERROR = 2
_BUILT = pickle.dumps(None, pickle.HIGHEST_PROTOCOL)
_NAP = 0.001
"""Seconds in which results may pile up while many are still to come. Waking for each costs more than a quick one."""
_LOOK_EVERY = 0.1
"""Seconds between two looks at a silent worker's `Watch`."""
_LOOPS_GRACE = 2.0
"""Seconds beyond a coroutine's timeout, after which a loop that has shown no sign of life counts as hung."""


def start_guard(group: int) -> subprocess.Popen[bytes]:
    """Starts a shell in a process group, or for 0 in a new one. It kills the group when its input closes.

    That happens however this process ends. A thread in the group could not do it while C code holds the GIL.
    """
    command = ["/bin/sh", "-c", "trap '' HUP INT TERM; read _; kill -KILL 0"]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, process_group=group)


class ProcessWorker:
    """A fresh interpreter. It is never a fork, which is unsafe once torch or TensorFlow has threads, and it does not
    import the user's script, which therefore needs no `__main__` guard and costs the worker no memory."""

    def __init__(
        self,
        n_workers: int,
        python_path: Sequence[str],
        sources: Callable[[Order], Sources],
        folder: Path | None = None,
    ) -> None:
        """It shares the cores with `n_workers` in all, and works in `folder`, or else where this process does.

        `sources` gives the user's code for an order: the same object for as long as there is no more of it.
        """
        self._sources = sources
        self._sent: Sources | None = None
        self._owed: dict[int, int] = {}
        """By order, the results that are still to come."""
        self._timeouts: dict[int, float] = {}
        self._on_loop: set[tuple[int, int]] = set()
        """By order and position, the coroutines that have started and have no result yet."""
        self._heard_at = 0.0
        self._unsent, self._received = bytearray(), bytearray()
        self._news: asyncio.Future[None] | None = None
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(False)
        environment = {
            "PYTHONHASHSEED": "0",
            "TF_FORCE_GPU_ALLOW_GROWTH": "true",
            **os.environ,
            **thread_environment(n_workers),
            "PYTHONPATH": os.pathsep.join(os.fspath(entry) or os.curdir for entry in python_path),
        }
        with theirs, tempfile.TemporaryFile() as shared:
            self._watch = Watch.create(shared)
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-u",
                    "-P",
                    "-m",
                    "rl4text.workers.serve",
                    str(theirs.fileno()),
                    str(shared.fileno()),
                    os.environ.get("PYTHONPATH", ""),
                ],
                env=environment,
                cwd=folder,
                pass_fds=[theirs.fileno(), shared.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=_STANDARD_ERROR,
                process_group=0,
            )
        self._guard = start_guard(self._process.pid)

    def send(self, order: Order) -> None:
        self._owed[order.id], self._timeouts[order.id] = order.size, order.timeout
        sent, self._sent = self._sent, self._sources(order)
        self._unsent += frames.pack_order(order, None if self._sent is sent else self._sent)
        self._write()
        if self._unsent or len(self._owed) == 1:  # A listener that was owed nothing has no deadline to look at.
            self._wake()

    async def receive(self) -> list[RawResult]:
        if self._owed and min(self._owed.values()) > 64:
            await asyncio.sleep(_NAP)
        while True:
            self._write()
            data = self._read()
            self._received += data
            self._heard_at = time.monotonic() if data else self._heard_at
            if results := self._take_results():
                return results
            if not data:
                self._check_deadlines()
            await self._wait()

    def has_finished(self, order: int) -> bool:
        return order not in self._owed

    def stop(self, grace: float = 0) -> None:
        descendants = []
        with contextlib.suppress(psutil.Error):
            if self._process.returncode is None:
                descendants = psutil.Process(self._process.pid).children(recursive=True)
        self._socket.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(grace)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        for descendant in descendants:  # Some may have left the group.
            with contextlib.suppress(psutil.Error):
                descendant.kill()
        self._process.kill()
        self._process.wait()
        self._guard.communicate()

    def _take_results(self) -> list[RawResult]:
        results = []
        for order, position, body in frames.take(self._received):
            if not body:
                self._on_loop.add((order, position))
                continue
            results.append((order, position, body))
            self._on_loop.discard((order, position))
            if position != BUILD:
                self._owed[order] -= 1
            if order in self._owed and (not self._owed[order] or (position == BUILD and body != _BUILT)):
                del self._owed[order], self._timeouts[order]
        return results

    def _check_deadlines(self) -> None:
        """Raises `Died` if one call has held the main thread for too long, or if the loop has stopped running."""
        holder, since = self._watch.read()
        if holder is not None:
            timeout = math.inf if holder[1] == BUILD else self._timeouts.get(holder[0], math.inf)
            due = since + timeout
        else:
            timeout = min((self._timeouts[order] for order, _ in self._on_loop), default=math.inf)
            due = max(since, self._heard_at) + timeout + _LOOPS_GRACE
        if time.monotonic() > due:
            raise Died(f"timed out after {timeout:.3g} s", [holder] if holder else self._on_loop)

    async def _wait(self) -> None:
        """Waits a moment for something to read, or for room to write."""
        loop, descriptor = asyncio.get_running_loop(), self._socket.fileno()
        self._news = loop.create_future()
        loop.add_reader(descriptor, self._wake)
        if self._unsent:
            loop.add_writer(descriptor, self._wake)
        try:
            await asyncio.wait([self._news], timeout=_LOOK_EVERY if self._owed else None)
        finally:
            loop.remove_reader(descriptor)
            loop.remove_writer(descriptor)

    def _wake(self) -> None:
        if self._news and not self._news.done():
            self._news.set_result(None)

    def _write(self) -> None:
        with contextlib.suppress(OSError):  # There is no room yet, or else `_read` finds that it is dead.
            while self._unsent:
                del self._unsent[: self._socket.send(self._unsent)]

    def _read(self) -> bytes:
        try:
            data = self._socket.recv(1 << 18)
        except BlockingIOError:
            return b""
        except ConnectionError:
            data = b""
        if not data:
            cause, (holder, _) = self._cause_of_death(), self._watch.read()
            raise Died(cause, [holder] if holder else self._on_loop)
        return data

    def _cause_of_death(self) -> str:
        try:
            status = self._process.wait(1)
        except subprocess.TimeoutExpired:
            return "the worker closed its connection"
        if status >= 0:
            return f"the worker exited with status {status}"
        hint = ", as happens when memory runs out" if -status == signal.SIGKILL else ""
        return f"the worker died of signal {-status} ({signal.strsignal(-status)}){hint}"


class ProcessBackend:
    """Workers on this machine, where there is always room for another."""

    def __init__(self, n_workers: int, _settings: WorkerSettings) -> None:
        self._n_workers = n_workers

    @functools.cached_property
    def _snapshot(self) -> Snapshot:
        """Taken for the first worker, as a pool with none needs none."""
        return Snapshot()

    def worker(self, number: int) -> ProcessWorker:
        return ProcessWorker(self._n_workers, sys.path, self._snapshot.for_order)

    def present(self) -> Sequence[int]:
        return range(self._n_workers)

    def close(self) -> None:
        """It holds nothing but its workers."""
