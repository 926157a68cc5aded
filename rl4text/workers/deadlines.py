"""Stopping users' code when its time is up. What cannot be stopped from inside, the pool ends with its worker."""

import asyncio
import contextlib
import contextvars
import ctypes
import inspect
import math
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future, wait
from contextvars import ContextVar
from typing import Any, TypeVar

from rl4text.support import event_loop

T = TypeVar("T")

GRACE = 0.5
"""Seconds that a worker gets to report a time-out itself, before it counts as hung."""
_CROWDED_GRACE = 4.0
"""The same for a call on a thread, whose report may have to wait for the GIL behind dozens of others."""
_TICK = 0.1

_renewals: ContextVar[list[float]] = ContextVar("renewals")
_under_alarm: ContextVar[object] = ContextVar("under_alarm")
_waiting_on_loop: set["Deadline"] = set()


class Overdue(BaseException):
    """Not an Exception, which the code that is being stopped might catch."""


class Starved(Overdue):
    """It might have been in time, had it not taken turns at the GIL with other threads."""


class Deadline:
    """The pool's deadline for one call, which the worker may move."""

    def __init__(self, tell: Callable[[float, bool], None], seconds: float, *, is_final: bool) -> None:
        """`is_final` says that the call would fare no better if it were tried again, alone in its worker."""
        self._tell, self._is_final = tell, is_final
        self.allow(seconds)

    def allow(self, seconds: float) -> None:
        self._due = time.monotonic() + seconds
        self._tell(seconds, self._is_final)

    @contextlib.contextmanager
    def replaced(self, seconds: float) -> Iterator[None]:
        """For a block that has a timeout of its own, or with `inf` for one that queues and so counts for nothing."""
        start, due, is_final = time.monotonic(), self._due, self._is_final
        self._is_final = False
        self.allow(seconds + GRACE)
        try:
            yield
        finally:
            self._is_final = is_final
            self.allow(due - start - (0 if seconds == math.inf else min(seconds, time.monotonic() - start)))


@contextlib.contextmanager
def loop_stands_still() -> Iterator[None]:
    """The calls that wait on the event loop are not to blame for this block's time."""
    with contextlib.ExitStack() as stack:
        for deadline in list(_waiting_on_loop):
            stack.enter_context(deadline.replaced(math.inf))
        yield


async def await_within(seconds: float | None, awaitable: Awaitable[T], deadline: Deadline | None = None) -> T:
    """Cancels it and raises `Overdue` after `seconds`.

    Time in which something blocks the loop does not count, as that may be another call. It runs down `deadline`.
    """

    async def outcome() -> T:
        _renewals.set(renewals)
        try:
            return await awaitable
        except SystemExit as error:  # It would stop the loop.
            raise RuntimeError(repr(error)) from error

    renewals: list[float] = []
    task, allowed = asyncio.create_task(outcome()), seconds or math.inf
    left = allowed
    try:
        _waiting_on_loop.update([deadline] if deadline else [])
        while left > 0:
            start = time.monotonic()
            await asyncio.wait([task], timeout=min(left, _TICK))
            if task.cancelled():
                raise RuntimeError("It was cancelled.")
            if task.done():
                return task.result()
            left -= min(time.monotonic() - start, 2 * _TICK)
            while renewals:
                left = max(left, renewals.pop() + allowed)
            if deadline:
                deadline.allow(left + GRACE)
        raise Overdue
    finally:
        _waiting_on_loop.difference_update([deadline])
        task.cancel()


async def pause(seconds: float) -> None:
    """Waits before a retry. The call's timeout starts anew when the wait is over."""
    _renewals.get([]).append(seconds)
    await asyncio.sleep(seconds)


def call_within(
    seconds: float, function: Callable[[], Any], deadline: Deadline | None = None, stays: bool = False
) -> Any:
    """Its result, awaited if need be. Raises `Overdue` after `seconds`.

    Off the main thread it gets a thread of its own, unless it `stays` on this one, where only the pool can stop it.
    """

    async def attended(awaitable: Awaitable[Any]) -> Any:
        async with event_loop.attended():
            return await await_within(None, awaitable)

    if threading.current_thread() is threading.main_thread():
        with _alarm(seconds):
            result = function()
            return event_loop.run(attended(result)) if inspect.isawaitable(result) else result
    result = function() if stays else _on_new_thread(seconds, function, deadline)
    return event_loop.run(await_within(seconds, result, deadline)) if inspect.isawaitable(result) else result


@contextlib.contextmanager
def _alarm(seconds: float) -> Iterator[None]:
    """A signal also stops what holds the GIL, such as 9**9**9 or a regular expression, which no thread could."""

    def ring(*_: Any) -> None:
        if _under_alarm.get(None) is ring:  # While this thread runs the loop, it may be in another's task.
            raise Overdue

    handler, start = signal.signal(signal.SIGALRM, ring), time.monotonic()
    delay, interval = signal.setitimer(signal.ITIMER_REAL, 0)
    token = _under_alarm.set(ring)
    try:
        signal.setitimer(signal.ITIMER_REAL, seconds, _TICK)  # It rings again for code that swallows everything.
        yield
    finally:
        _under_alarm.reset(token)
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler or signal.SIG_DFL)
        if delay:
            signal.setitimer(signal.ITIMER_REAL, max(delay - (time.monotonic() - start), 1e-3), interval)


def _on_new_thread(seconds: float, function: Callable[[], Any], deadline: Deadline | None) -> Any:
    """Only a worker's call, which has a `deadline`, is told that it `Starved`."""
    future, own_cpu = Future[Any](), list[float]()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)
        own_cpu.append(time.thread_time())

    thread = threading.Thread(target=contextvars.copy_context().run, args=[run], name="rl4text-tool", daemon=True)
    start = time.process_time()
    if deadline:
        deadline.allow(seconds + _CROWDED_GRACE)
    thread.start()
    if wait([future], seconds).done:
        return future.result()
    _stop(thread.ident or 0)
    all_cpu, n_threads = time.process_time() - start, threading.active_count()
    if deadline and all_cpu > seconds / 10:
        thread.join(_CROWDED_GRACE / 4)
        # It was computing, as it had a thread's share of the process's time, and so were others. The GIL goes round
        # by chance, so a share of only a few turns may be missed altogether.
        least = all_cpu / n_threads / 2 - 2 * sys.getswitchinterval()
        if own_cpu and least < own_cpu[0] < all_cpu * 0.8:
            raise Starved
    raise Overdue


def _stop(thread: int) -> None:
    """Ends an endless loop, and a process that the thread waits for. One that is otherwise blocked is left behind."""
    frame = sys._current_frames().get(thread)
    stack = traceback.walk_stack(frame) if frame else ()
    owners = [one.f_locals.get("self") for one, _ in stack if one.f_globals is vars(subprocess)]
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(Overdue))
    for owner in owners:
        if isinstance(owner, subprocess.Popen):
            with contextlib.suppress(AttributeError):  # It has yet to start.
                owner.kill()
