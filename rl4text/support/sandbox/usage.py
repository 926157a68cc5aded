"""What a tree of processes has used. Time spent waiting for a core does not count, so load changes no result."""

import contextlib
from collections.abc import Iterator

import psutil

TICK = 0.2
"""Seconds between two looks."""

_BUSY = (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)
_SLEEP_WEIGHT = 1 / 2
"""Sleep is only sampled, so it gets the benefit of the doubt."""
_BUSY_GRACE, _BUSY_WEIGHT = 300, 1 / 50
"""After this many seconds, being ready to run counts a little. That ends code which hides its CPU time in orphans."""


class Usage:
    def __init__(self, pid: int) -> None:
        self._pid = pid
        self.memory = self.threads = 0
        self.restart()

    def restart(self) -> None:
        """Sets the clock to 0. CPU time counts from the next look, which saves a look for each quick test."""
        self._cpu_before: float | None = None
        self.seconds = self._asleep = self._busy = 0.0

    def look(self) -> None:
        """To be called once a tick. Ticks are counted and not timed, as this process may be held up too."""
        cpu, busy, self.memory, self.threads = 0.0, False, 0, 0
        for process in self.processes():
            with contextlib.suppress(psutil.Error), process.oneshot():
                cpu += sum(process.cpu_times()[:4])  # Its own, and its finished children's.
                self.memory += process.memory_info().rss
                self.threads += process.num_threads()
                busy = busy or any(status in _BUSY for status in _statuses(process))
        if self._cpu_before is None:
            self._cpu_before = cpu
        self._busy += TICK * busy
        self._asleep += TICK * (not busy)
        waited = max(self._asleep * _SLEEP_WEIGHT, (self._busy - _BUSY_GRACE) * _BUSY_WEIGHT)
        self.seconds = max(cpu - self._cpu_before, waited)

    def processes(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.Error):
            root = psutil.Process(self._pid)
            return [root, *root.children(recursive=True)]
        return []


def _statuses(process: psutil.Process) -> Iterator[str]:
    yield process.status()
    if psutil.LINUX and process.num_threads() > 1:  # There a process's status is only its first thread's.
        yield from (psutil.Process(thread.id).status() for thread in process.threads())
