"""The program that trains one run of a sweep. Its argument is a `SweepRun` as JSON."""

import json
import os
import signal
import sys
import threading
from collections.abc import Iterator

from rl4text.experiment.run.runner import run
from rl4text.experiment.sweep.grid import SweepRun
from rl4text.support.command import exit_status


def _stop_with_the_sweep() -> None:
    """Stops this run when standard input closes. It is a pipe from the sweep, and closes even on a kill."""
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)


def _train(job: SweepRun) -> Iterator[str]:
    run(job.source, resume=True)
    yield from ()


if __name__ == "__main__":
    threading.Thread(target=_stop_with_the_sweep, daemon=True).start()
    sys.exit(exit_status(lambda: _train(SweepRun(*json.loads(sys.argv[1])))))
