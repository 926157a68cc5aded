"""A worker's main thread, and how code on its other threads is found to need it."""

import asyncio
import contextlib
import contextvars
import functools
import math
import os
import re
import signal
import sqlite3
import sys
import threading
import traceback
import types
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

from rl4text.support.event_loop import Caller
from rl4text.support.seeds import seeded, seeded_apart
from rl4text.workers.deadlines import Deadline, loop_stands_still

T = TypeVar("T")

_WRONG_THREAD = re.compile(r"(main|same|different|event loop in) thread")


class NeedsMainThread(BaseException):
    """Not an Exception, which users' code might catch."""


class MainThread(Executor):
    """Jobs for the main thread, which does them in `caller.serve`."""

    def __init__(self) -> None:
        self.caller = Caller()

    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future, context = Future[T](), contextvars.copy_context()

        def job() -> None:
            try:
                with loop_stands_still() if self.caller.loop.is_borrowed else contextlib.nullcontext():
                    future.set_result(context.run(function, *args, **kwargs))
            except BaseException as error:
                future.set_exception(error)

        self.caller.submit(job)
        return future

    def wait(self, future: Future[T]) -> T:
        """On the main thread, for another thread that may have jobs for it."""
        future.add_done_callback(lambda _: self.caller.wake())
        return self.caller.wait(future)


class ThreadedCall(NamedTuple):
    deadline: Deadline
    is_alone: bool
    """Whether it is being tried again with the worker to itself, as it may have hung or crashed the last one."""


class _Trial(NamedTuple):
    needs: list[str]
    keeps_its_thread: bool


main: MainThread | None = None
"""None outside a worker."""
threaded_call: ContextVar[ThreadedCall | None] = ContextVar("threaded_call", default=None)
_trial: ContextVar[_Trial | None] = ContextVar("trial", default=None)


def call_aside() -> ThreadedCall | None:
    """The call that this thread is working on, if it is one of a worker's other threads, and is free to wait."""
    return None if _is_main() or asyncio._get_running_loop() else threaded_call.get()


def seeded_here(seed: int | None) -> contextlib.AbstractContextManager[None]:
    """Seeds the global generators for a block, and for no other thread of the worker."""
    return seeded_apart(seed) if call_aside() else seeded(seed)


def on_main(function: Callable[..., T], *args: Any) -> T:
    """Calls it on the worker's main thread, or outside a worker on this one. The wait counts against no deadline."""
    if main is None or (call := call_aside()) is None:
        return function(*args)
    queueing = contextlib.ExitStack()
    queueing.enter_context(call.deadline.replaced(math.inf))

    def job() -> T:
        queueing.close()
        return function(*args)

    return main.submit(job).result()


@contextlib.contextmanager
def on_trial(*, keeps_its_thread: bool) -> Iterator[None]:
    """Raises `NeedsMainThread` if the block does what only the main thread can, even where it catches the error."""
    token = _trial.set(trial := _Trial([], keeps_its_thread))
    try:
        yield
    except Exception as error:
        trial.needs.extend(_WRONG_THREAD.findall(str(error)))
        raise
    finally:
        _trial.reset(token)
        if trial.needs:
            raise NeedsMainThread(trial.needs[0])


def install() -> MainThread:
    """Makes this process a worker. It comes before users' code, which may import these functions by name."""
    global main
    for module, name in (signal, "signal"), (signal, "alarm"), (signal, "setitimer"), (os, "chdir"):
        setattr(module, name, _only_on_main(getattr(module, name)))
    sys.__class__ = _Sys
    sqlite3.connect = _connecting(sqlite3.connect)
    sqlite3.ProgrammingError.__init__ = _notice_sqlite  # type: ignore[method-assign, assignment]
    main = MainThread()
    return main


def _is_main() -> bool:
    return threading.current_thread() is threading.main_thread()


def _send_back(need: str) -> None:
    if (trial := _trial.get()) is not None:
        trial.needs.append(need)
        raise NeedsMainThread(need)


def _only_on_main(function: Callable[..., Any]) -> Any:
    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        if not _is_main():
            _send_back(function.__name__)
        return function(*args, **kwargs)

    return checked


class _Sys(types.ModuleType):
    def __setattr__(self, name: str, value: Any) -> None:
        """Calls that redirect their output at once would get each other's."""
        if name in ("stdin", "stdout", "stderr") and not _is_main():
            _send_back(name)
        super().__setattr__(name, value)


def _connecting(connect: Callable[..., Any]) -> Any:
    """A connection may be kept for later calls, and those may have to run on the main thread."""

    @functools.wraps(connect)
    def checked(*args: Any, **kwargs: Any) -> Any:
        trial = _trial.get()
        if trial and not _is_main() and len(args) < 5 and kwargs.get("check_same_thread", True):
            is_importing = any(frame.f_code.co_name == "<module>" for frame, _ in traceback.walk_stack(None))
            if is_importing or not trial.keeps_its_thread:
                _send_back("SQLite")
            kwargs["check_same_thread"] = False
        return connect(*args, **kwargs)

    return checked


def _notice_sqlite(error: Exception, *args: Any) -> None:
    if _WRONG_THREAD.search(str(args)):
        _send_back("SQLite")
