"""The thread that writes a run's checkpoints while training goes on."""

import contextvars
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Self

_current = contextvars.ContextVar["Writer | None"]("writer", default=None)
os.register_at_fork(after_in_child=lambda: _current.set(None))  # A forked process does not have the thread.


class Writer:
    """Runs jobs on one thread, in order. After a job has failed, the later ones are skipped.

    So a job that deletes checkpoints never runs unless the write before it has succeeded. A job must not call
    torchrun's collectives, read what training changes, or depend on the working directory.
    """

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "rl4text-writer")
        self._unreported: BaseException | None = None
        self.has_failed = False

    def __enter__(self) -> Self:
        self._token = _current.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _current.reset(self._token)
        self._thread.shutdown(cancel_futures=True)  # Nothing may write once the run's folder is unlocked.

    def submit(self, job: Callable[[], object]) -> None:
        self._thread.submit(self._run, job)

    def check(self) -> None:
        """Raises a failed job's error, once. It does not wait."""
        if (error := self._unreported) is not None:
            self._unreported = None
            raise error

    def wait(self) -> None:
        """Waits for all jobs, and then raises as `check` does."""
        self._drain()
        self.check()

    def _drain(self) -> None:
        self._thread.submit(lambda: None).result()

    def _run(self, job: Callable[[], object]) -> None:
        try:
            if not self.has_failed:
                job()
        except BaseException as error:
            self.has_failed, self._unreported = True, error


def wait_for_writes() -> None:
    """Waits for the writer of the run that the caller is inside, if any. A failure is left for that run to raise."""
    if (writer := _current.get()) is not None:
        writer._drain()
