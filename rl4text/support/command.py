"""Runs a command: its results on standard output, all else on standard error, and no traceback for a mistake."""

import contextlib
import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterable
from typing import TextIO

from rl4text.errors import RunError, UsageError, printable
from rl4text.support.imports import keep_tensorflow_out


def exit_status(command: Callable[[], Iterable[str]]) -> int:
    """Prints the command's lines. Returns 2 for a mistake of the user's, and 1 for a run that failed."""
    keep_tensorflow_out()
    results = sys.stdout
    try:
        # What users' code prints must not mix with the results.
        with contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _complain("warning", message)
            return _print_all(command(), results)
    except UsageError as error:
        _complain("error", error)
        return 2
    except (RunError, OSError) as error:
        _complain("error", error)
        return 1
    except KeyboardInterrupt as stop:
        return 128 + (stop.args[0] if stop.args else signal.SIGINT)


def _print_all(lines: Iterable[str], results: TextIO) -> int:
    for line in lines:
        try:
            print(line, file=results, flush=True)
        except BrokenPipeError:  # As in `rl4text score ... | head`.
            os.dup2(os.open(os.devnull, os.O_WRONLY), results.fileno())
            return 128 + signal.SIGPIPE
    return 0


def _complain(kind: str, message: object) -> None:
    print(f"{kind}: {printable(str(message))}", file=sys.stderr)
