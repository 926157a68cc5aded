"""Defers Ctrl-C, SIGTERM and SIGHUP while the weights are changing."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any, Self

from rl4text.experiment.run.display import say
from rl4text.parallel.ranks import STOP_SIGNALS
from rl4text.training.hooks import Hook
from rl4text.training.summary import Metrics


class Stopped(KeyboardInterrupt):
    """A signal has stopped the run. The argument is the signal's number."""


class Signals(Hook):
    """Turns a signal into `Stopped`, which is deferred until the end of any update or `held` block."""

    def __init__(self) -> None:
        self._holding = False
        self._pending: int | None = None
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
            numbers = [number for number in STOP_SIGNALS if not (under_nohup and number == signal.SIGHUP)]
            self._previous = {number: signal.signal(number, self._handle) for number in numbers}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def before_step(self) -> None:
        """Defers signals, since a run that resumed from half an update would end with different weights."""
        self._holding = True

    def after_update(self, metrics: Metrics) -> None:
        self._release()

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        self._holding = True
        yield
        self._release()

    def _release(self) -> None:
        self._holding, pending, self._pending = False, self._pending, None
        if pending is not None:
            raise Stopped(pending)

    def _handle(self, number: int, _frame: object) -> None:
        """Raises or defers a signal. Only a repeated Ctrl-C interrupts an update or the final save."""
        if not self._holding or (self._pending is not None and number == signal.SIGINT):
            self._holding = True
            raise Stopped(number)
        self._pending = number
        say("Stopping once this step is saved. Ctrl-C again stops at once, and gives up the steps since the last save.")
