"""Stopping users' code when its time is up. What cannot be stopped from inside, the pool ends with its worker."""

import asyncio
import contextlib
import math
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextvars import ContextVar
from types import FrameType
from typing import TypeVar

from rl4text.support import steps

T = TypeVar("T")

GRACE = 0.5
"""Seconds that a cancelled coroutine gets to clean up."""
_RING_AGAIN = 0.1
"""Seconds between alarms, for code that swallows every exception."""
A_YEAR = 365 * 24 * 3600

_timer: ContextVar["Timer | None"] = ContextVar("timer", default=None)
_under_alarm: ContextVar[object] = ContextVar("under_alarm", default=None)


class Overdue(BaseException):
    """A call's time is up. It is not an Exception, which the code that is being stopped might catch."""


class Timer:
    """One call's timeout. The time in which other calls hold the thread does not count."""

    def __init__(self, seconds: float | None, *, alarm: bool = False) -> None:
        """With `alarm`, a signal also interrupts a call that blocks the main thread, even one that holds the GIL."""
        self.seconds = self._left = seconds or math.inf
        self._has_alarm = alarm
        self._waiting_since: float | None = None

    @property
    def left(self) -> float:
        return self._left - (0 if self._waiting_since is None else steps.idle_time() - self._waiting_since)

    @left.setter
    def left(self, seconds: float) -> None:
        self._left += seconds - self.left

    def call(self, function: Callable[[], T]) -> T:
        """Returns the result of a `def` call. Raises `Overdue` if it is late, even if it could not be interrupted."""
        result = self._timed(function)
        if self.left <= 0:
            raise Overdue
        return result

    async def wait(self, awaitable: Awaitable[T]) -> T:
        """Returns its result, or cancels it and raises `Overdue`.

        `asyncio.timeout` would count other calls' time, and would wait for ever for code that swallows cancellation.
        """
        token, self._waiting_since = _timer.set(self), steps.idle_time()
        with steps.wrapped_in(self._timed):
            task = asyncio.Task(steps.in_steps(awaitable))
            try:
                while not task.done() and self.left > 0:
                    # Waking early lets the wrappers show that the loop is alive, and notices a change of `left`.
                    seconds = min(self.left, self.seconds / 2)
                    await asyncio.wait([task], timeout=None if seconds == math.inf else seconds)
                    if not task.done():
                        steps.step(lambda: None)
            finally:
                _timer.reset(token)
                self._left, self._waiting_since = self.left, None
                if is_late := task.cancel():
                    await asyncio.wait([task], timeout=GRACE)
        if is_late or (self._has_alarm and self.left <= 0):
            task.add_done_callback(lambda _: task.cancelled() or task.exception())  # Or asyncio would log it.
            raise Overdue
        if task.cancelled():
            raise RuntimeError("It was cancelled.")
        return task.result()

    async def call_on_thread(self, function: Callable[[], T]) -> T:
        """A late call cannot be stopped and is left behind, but a subprocess that it waits for is killed."""
        future = Future[T]()
        future.set_running_or_notify_cancel()
        thread = threading.Thread(target=lambda: future.set_result(function()), name="rl4text-tool", daemon=True)
        thread.start()
        try:
            return await self.wait(asyncio.wrap_future(future))
        except Overdue:
            _kill_awaited_process(sys._current_frames().get(thread.ident or 0))
            raise

    def _timed(self, function: Callable[[], T]) -> T:
        start = time.monotonic()
        try:
            if self._has_alarm and threading.current_thread() is threading.main_thread():
                # Nothing can restart a stopped timer while this step blocks the loop, so the step has its own limit.
                return _with_alarm(min(left, self.seconds) if (left := self.left) > 0 else GRACE, function)
            return function()
        finally:
            self._left -= time.monotonic() - start


async def pause(seconds: float) -> None:
    """Waits before a retry. The call's timeout starts anew when the wait is over."""
    if (timer := _timer.get()) is not None and timer.left < seconds + timer.seconds:
        timer.left = seconds + timer.seconds
    await asyncio.sleep(seconds)


@contextlib.contextmanager
def queueing() -> Iterator[None]:
    """The block's time does not count against the call's timeout."""
    if (timer := _timer.get()) is None or (left := timer.left) == math.inf:
        yield
        return
    timer.left = A_YEAR
    try:
        yield
    finally:
        timer.left = left


def _with_alarm(seconds: float, function: Callable[[], T]) -> T:
    """The program's own handler and timer are put back afterwards."""

    def ring(_: int, frame: FrameType | None) -> None:
        # The signal may find this thread in another call's task, or already tidying up below.
        if _under_alarm.get() is ring and frame is not None and frame.f_code is not _with_alarm.__code__:
            _kill_awaited_process(frame)
            raise Overdue

    handler, start = signal.signal(signal.SIGALRM, ring), time.monotonic()
    token = _under_alarm.set(ring)
    delay, interval = signal.setitimer(signal.ITIMER_REAL, min(seconds, A_YEAR), _RING_AGAIN)
    try:
        return function()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        _under_alarm.reset(token)
        signal.signal(signal.SIGALRM, handler or signal.SIG_DFL)
        if delay:
            signal.setitimer(signal.ITIMER_REAL, max(delay - (time.monotonic() - start), 1e-3), interval)


def _kill_awaited_process(frame: FrameType | None) -> None:
    for caller, _ in traceback.walk_stack(frame) if frame else ():
        if caller.f_globals is vars(subprocess) and isinstance(owner := caller.f_locals.get("self"), subprocess.Popen):
            with contextlib.suppress(AttributeError):  # It has yet to start.
                owner.kill()
