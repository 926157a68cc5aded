"""A worker in a process of its own."""

import contextlib
import functools
import math
import os
import selectors
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil

from rl4text.workers import frames
from rl4text.workers.jobs import Order, RawResult
from rl4text.workers.settings import WorkerSettings
from rl4text.workers.snapshot import Snapshot, Sources
from rl4text.workers.threads import thread_environment

_STANDARD_ERROR = 2
_NAP = 0.001
"""Seconds in which results may pile up while many are still to come. Waking for each costs more than a quick one."""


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
        self.owed = 0
        """The results that its job has still to give."""
        self._timeout = self._deadline = math.inf
        self._buffer = bytearray()
        self._socket, theirs = socket.socketpair()
        environment = {
            "PYTHONHASHSEED": "0",
            "TF_FORCE_GPU_ALLOW_GROWTH": "true",
            **os.environ,
            **thread_environment(n_workers),
            "PYTHONPATH": os.pathsep.join(os.fspath(entry) or os.curdir for entry in python_path),
        }
        with theirs:
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-u",
                    "-P",
                    "-m",
                    "rl4text.workers.serve",
                    str(theirs.fileno()),
                    os.environ.get("PYTHONPATH", ""),
                ],
                env=environment,
                cwd=folder,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=_STANDARD_ERROR,
                process_group=0,
            )
        # However this process ends, the guard's input closes and it kills the worker's group. A thread in the worker
        # could not do that while C code holds the GIL.
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", "trap '' HUP INT TERM; read _; kill -KILL 0"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            process_group=self._process.pid,
        )

    def send(self, order: Order) -> None:
        self.owed, self._timeout = 1 + order.count, order.timeout or math.inf
        timeout = None if order.builder else order.timeout
        sent, self._sent = self._sent, self._sources(order)
        self._socket.settimeout(timeout)
        with contextlib.suppress(OSError):  # `receive` finds that it is dead or stuck.
            self._socket.sendall(frames.pack_order(order, None if self._sent is sent else self._sent))
        self._socket.setblocking(False)
        self._deadline = time.monotonic() + (timeout or math.inf)

    @staticmethod
    def wait(workers: Sequence["ProcessWorker"], until: float = math.inf) -> None:
        """Returns when one of `workers` has results, has died or is overdue, or else at the time `until`."""
        if all(worker.owed > 64 for worker in workers):
            time.sleep(_NAP)
        seconds = min(until, *(worker._deadline for worker in workers)) - time.monotonic()
        with selectors.PollSelector() as selector:
            for worker in workers:
                selector.register(worker._socket, selectors.EVENT_READ)
            selector.select(None if seconds == math.inf else max(seconds, 0))

    def receive(self) -> list[RawResult]:
        self._buffer += self._read()
        results = list(frames.take(self._buffer))
        if results:
            self.owed -= len(results)
            self._deadline = time.monotonic() + self._timeout
        elif time.monotonic() >= self._deadline:
            raise EOFError(f"timed out after {self._timeout:.3g} s")
        return results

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

    def _read(self) -> bytes:
        try:
            data = self._socket.recv(1 << 18)
        except BlockingIOError:
            return b""
        except ConnectionError:
            data = b""
        if not data:
            raise EOFError(self._cause_of_death())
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

    def wait(self, workers: Sequence[ProcessWorker]) -> Sequence[ProcessWorker]:
        ProcessWorker.wait(workers)
        return workers

    def close(self) -> None:
        """It holds nothing but its workers."""
