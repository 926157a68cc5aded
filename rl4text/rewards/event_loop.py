"""The one event loop on which a process runs its async rewards."""

import asyncio
import contextlib
import functools
import os
import queue
import threading
from collections.abc import Coroutine, Generator, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


def as_completed(coroutines: Iterable[Coroutine[Any, Any, T]]) -> Generator[tuple[int, Future[T]], None, None]:
    """Runs them together, and yields each one's position and future as it ends. Closing this cancels the rest.

    They run on the main thread if that is the caller and has no running loop, because only there can they use signals,
    as math-verify does.
    """
    shared = _shared_loop(os.getpid())
    here = threading.current_thread() is threading.main_thread() and not _in_a_loop()
    ended: queue.SimpleQueue[Future[T]] = queue.SimpleQueue()

    def report(future: Future[T]) -> None:
        ended.put(future)
        if here:
            shared.interrupt()

    with shared.borrowed() if here else contextlib.nullcontext():
        positions = {asyncio.run_coroutine_threadsafe(each, shared.loop): i for i, each in enumerate(coroutines)}
        try:
            for future in positions:
                future.add_done_callback(report)
            for _ in positions:
                while here and ended.empty():
                    shared.loop.run_forever()
                future = ended.get()
                yield positions[future], future
        finally:
            for future in positions:
                future.cancel()


class _SharedLoop:
    """A thread of its own runs the loop, except while the main thread has borrowed it."""

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self._running, self._unclaimed = threading.RLock(), threading.Event()
        self._unclaimed.set()
        threading.Thread(target=self._run, name="rl4text-rewards", daemon=True).start()

    def interrupt(self) -> None:
        """Makes `run_forever` return, in whichever thread."""
        self.loop.call_soon_threadsafe(self.loop.stop)

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        try:
            self._unclaimed.clear()
            self.interrupt()
            with self._running:
                yield
        finally:
            self._unclaimed.set()

    def _run(self) -> None:
        while self._unclaimed.wait():
            with self._running, contextlib.suppress(SystemExit):  # The task that raised it keeps it as its result.
                if self._unclaimed.is_set():
                    self.loop.run_forever()


@functools.cache
def _shared_loop(pid: int) -> _SharedLoop:
    """A forked child, by its `pid`, gets another."""
    return _SharedLoop()


def _in_a_loop() -> bool:
    """As a notebook's cells are."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
