"""Calls of users' code take turns on one thread. A step is one such turn: all of a `def` call, or the code of a
coroutine between two `await`s that suspend it. Wrappers set each step up for its own call, and time it."""

import asyncio
import contextlib
import functools
import threading
import time
import types
from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

T = TypeVar("T")

Wrapper = Callable[[Callable[[], Any]], Any]
"""A function that is given a step, calls it, and returns its result."""


@dataclass
class _Layer:
    wrapper: Wrapper
    is_entered: bool = False
    is_over: bool = False


class _Busy(threading.local):
    seconds = 0.0


_layers: ContextVar[tuple[_Layer, ...]] = ContextVar("layers", default=())
_busy = _Busy()


@contextlib.contextmanager
def wrapped_in(wrapper: Wrapper) -> Iterator[None]:
    """Puts `wrapper` around the steps of what the block calls, and of the tasks that those start, until it ends."""
    token = _layers.set((*_layers.get(), layer := _Layer(wrapper)))
    try:
        yield
    finally:
        layer.is_over = True
        _layers.reset(token)


def step(function: Callable[[], T]) -> T:
    """Calls `function` as one step."""
    return _through(_layers.get(), function)


async def in_steps(awaitable: Awaitable[T]) -> T:
    """Awaits it, with the wrappers around each of its steps."""

    async def outcome() -> T:
        try:
            return await awaitable
        except SystemExit as error:  # It would stop the event loop.
            raise RuntimeError(repr(error)) from error

    return await _drive(outcome(), _layers.get())


def task_in_steps(loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
    """A task factory, by which a task that users' code starts is wrapped as that code is."""
    if not _layers.get():
        return asyncio.Task(coroutine, loop=loop, **options)
    task = asyncio.Task(in_steps(coroutine), loop=loop, **options)
    task.add_done_callback(lambda _: coroutine.close())  # It may have been cancelled before it began.
    return task


def idle_time() -> float:
    """A clock that stops while this thread is busy with a step or a job, so that no call is charged for another."""
    return time.monotonic() - _busy.seconds


def while_busy(function: Callable[[], T]) -> T:
    """Calls `function`, and takes its duration off `idle_time`."""
    start, before = time.monotonic(), _busy.seconds
    try:
        return function()
    finally:
        _busy.seconds = before + time.monotonic() - start


@types.coroutine
def _drive(coroutine: Coroutine[Any, Any, T], layers: Sequence[_Layer]) -> Generator[Any, Any, T]:
    resume: Callable[[], Any] = functools.partial(coroutine.send, None)
    while True:
        try:
            awaited = while_busy(functools.partial(_through, layers, resume))
        except StopIteration as end:
            return end.value
        try:
            resume = functools.partial(coroutine.send, (yield awaited))
        except BaseException as error:
            resume = functools.partial(coroutine.throw, error)


def _through(layers: Sequence[_Layer], function: Callable[[], T]) -> T:
    if not layers:
        return function()
    layer, inner = layers[0], functools.partial(_through, layers[1:], function)
    if layer.is_entered or layer.is_over:
        return inner()
    layer.is_entered = True
    try:
        return layer.wrapper(inner)
    finally:
        layer.is_entered = False
