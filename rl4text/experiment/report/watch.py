"""Keeps a report current while its runs go on."""

import contextlib
import signal
from collections.abc import Iterator, Sequence
from pathlib import Path
from time import monotonic, sleep

from rl4text.errors import printable
from rl4text.experiment.report.page import Report, runs_in, without_reloading
from rl4text.experiment.report.run import has_begun
from rl4text.experiment.run.display import say

POLL_SECONDS = 2.0
START_SECONDS = 30
"""How long to wait for a run that may be about to start, or to resume."""
_LONGEST_PAUSE = 30
_PAUSE_FACTOR = 10
"""The pause after a refresh is this many times as long as the refresh, so that it takes little CPU from training."""


def watch_report(folders: Sequence[Path]) -> Iterator[Path]:
    """Yields the report's path once it is written, and rewrites it until no run is going on or a signal comes.

    However this ends, short of a kill, the page that is left no longer reloads.
    """
    report, deadline = Report(folders), monotonic() + START_SECONDS
    _wait_for_start(folders, deadline)
    report.read()
    page = report.render(reloads=True)
    with _interrupted_by(signal.SIGTERM, signal.SIGHUP):
        try:
            report.write(page)
            yield report.path
            if not _has(report, "running"):
                if not _has(report, "stopped"):
                    return
                say(f"No run is going on. Waiting up to {START_SECONDS} s for one to resume.")
            pause = POLL_SECONDS
            while _has(report, "running") or monotonic() < deadline:
                if _has(report, "running"):  # Once it ends, only a sweep has more runs to come.
                    deadline = monotonic() + pause + START_SECONDS if _is_sweep(folders) else 0
                sleep(pause)
                started = monotonic()
                if report.read():
                    report.write(page := report.render(reloads=True))
                pause = max(POLL_SECONDS, min(_PAUSE_FACTOR * (monotonic() - started), _LONGEST_PAUSE))
        finally:
            report.write(without_reloading(page))


def _has(report: Report, state: str) -> bool:
    return any(run.state == state for run in report.runs)


def _is_sweep(folders: Sequence[Path]) -> bool:
    return any(runs_in(folder) != [folder] for folder in folders)


def _wait_for_start(folders: Sequence[Path], deadline: float) -> None:
    """Waits for each folder to hold a run, since the two commands are often started together."""

    def is_empty(folder: Path) -> bool:
        return not any(map(has_begun, runs_in(folder)))

    for folder in filter(is_empty, folders):
        say(printable(f"{folder} holds no run yet. Waiting up to {START_SECONDS} s for one to start."))
        while is_empty(folder) and monotonic() < deadline:
            sleep(POLL_SECONDS)


@contextlib.contextmanager
def _interrupted_by(*numbers: int) -> Iterator[None]:
    """Makes these signals act as Ctrl-C does, unless they are ignored, as under nohup."""

    def interrupt(number: int, _frame: object) -> None:
        raise KeyboardInterrupt(number)

    with contextlib.ExitStack() as stack:
        for number in numbers:
            if signal.getsignal(number) != signal.SIG_IGN:
                stack.callback(signal.signal, number, signal.signal(number, interrupt))
        yield
