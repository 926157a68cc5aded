"""Compares expressions in a helper process.

math-verify can spend for ever inside one C call, and its own time limit works only on the main thread. A process can
be ended from anywhere, and `subprocess`, unlike `multiprocessing`, may start one from a daemon.
"""

import atexit
import contextlib
import functools
import importlib.util
import json
import os
import subprocess
import sys
import threading
from fractions import Fraction
from pathlib import Path

from rl4text.errors import RewardError
from rl4text.support.imports import require


def equivalent(
    truth: str, answer: str, seconds: float, *, tolerance: Fraction | int = 0, simplified: bool = False
) -> bool | None:
    """Returns whether two LaTeX expressions are equal, or None if that was not settled in `seconds` of CPU time.

    With a `tolerance`, both must be numbers that are no further apart. With `simplified`, the answer must not leave
    undone a kind of step that the truth has done.
    """
    return _helper(os.getpid()).ask(seconds, truth, answer, str(tolerance), simplified)


def warm_up() -> None:
    """Starts the helper now, if math-verify is installed, rather than at the first question."""
    if importlib.util.find_spec("math_verify"):
        equivalent("1", "1", 60)


class _Helper:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[str] | None = None
        atexit.register(self._stop)

    def ask(self, *question: str | float) -> bool | None:
        with self._lock:
            reply = ""
            try:
                process = self._running()
                assert process.stdin and process.stdout
                print(json.dumps(question), file=process.stdin, flush=True)
                reply = process.stdout.readline()
            finally:
                if not reply:  # After an interrupt too, or the next question would get this one's reply.
                    self._stop()
            if not reply:
                raise RewardError("The process that runs math-verify was killed, perhaps for lack of memory.")
            return json.loads(reply)

    def _running(self) -> subprocess.Popen[str]:
        if self._process is None or self._process.poll() is not None:
            self._stop()
            require("math_verify", "math")
            command = [sys.executable, "-P", str(Path(__file__).with_name("_symbolic_helper.py"))]
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            if not (self._process.stdout and self._process.stdout.readline()):
                raise RewardError("math-verify could not be imported: its error is on standard error.")
        return self._process

    def _stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with contextlib.suppress(BrokenPipeError), process:
                process.kill()


@functools.cache
def _helper(pid: int) -> _Helper:
    """A forked child, by its `pid`, gets a helper of its own."""
    return _Helper()
