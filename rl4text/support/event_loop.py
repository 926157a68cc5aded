"""A process's one event loop, which runs on a thread of its own, and the way back from it to the thread that waits."""

import asyncio
import contextlib
import functools
import os
import queue
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextvars import ContextVar
from typing import Any, TypeVar, cast

T = TypeVar("T")

_Job = tuple[Future[Any], Callable[[], Any]]

_caller: ContextVar["Caller"] = ContextVar("caller")


class Caller:
    """A thread that starts coroutines, and does for them whatever must stay on it: users' code, and the model."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[list[_Job]] = queue.SimpleQueue()
        self._gathering: list[_Job] = []
        self._tasks: set[asyncio.Task[Any]] = set()

    def spawn(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        async def as_ours() -> T:
            _caller.set(self)
            self._tasks.add(task := cast(asyncio.Task[T], asyncio.current_task()))
            task.add_done_callback(self._tasks.discard)
            return await coroutine

        future = asyncio.run_coroutine_threadsafe(as_ours(), _loop(os.getpid()))
        future.add_done_callback(lambda _: self.wake())
        return future

    def wake(self) -> None:
        """Makes `serve` return, from any thread."""
        self._jobs.put([])

    def cancel(self) -> None:
        """Cancels its coroutines, and waits until they have ended."""

        async def cancel() -> None:
            if tasks := [task for task in self._tasks if task.cancel()]:
                await asyncio.wait(tasks)

        asyncio.run_coroutine_threadsafe(cancel(), _loop(os.getpid())).result()

    def serve(self, *, wait: bool) -> None:
        """Does the jobs that have come. With `wait`, it first waits for one, or for a coroutine to end."""
        while wait or not self._jobs.empty():
            wait = False
            for future, function in self._jobs.get():
                if future.set_running_or_notify_cancel():
                    try:
                        future.set_result(function())
                    except Exception as error:
                        future.set_exception(error)

    def _ask(self, function: Callable[[], T]) -> Future[T]:
        """Jobs from one pass of the loop arrive together, so that what the caller finds does not depend on timing."""
        if not self._gathering:
            asyncio.get_running_loop().call_soon(self._hand_over)
        self._gathering.append((future := Future[T](), function))
        return future

    def _hand_over(self) -> None:
        jobs, self._gathering = self._gathering, []
        self._jobs.put(jobs)


def run(coroutine: Coroutine[Any, Any, T]) -> T:
    """Blocks for its result. Ctrl-C cancels it."""
    caller = Caller()
    with contextlib.ExitStack() as stack:
        future = caller.spawn(coroutine)
        stack.callback(future.cancel)
        while not future.done():
            caller.serve(wait=True)
        return future.result()


async def on_caller(function: Callable[..., T], *args: Any) -> T:
    """Calls it on the thread that started this coroutine."""
    return await asyncio.wrap_future(_caller.get()._ask(functools.partial(function, *args)))


def tell_caller(function: Callable[..., object], *args: Any) -> None:
    """As `on_caller`, without waiting for it."""
    _caller.get()._ask(functools.partial(function, *args))


def ready(value: T) -> asyncio.Future[T]:
    """For what takes futures, where the value is already known."""
    future = asyncio.get_running_loop().create_future()
    future.set_result(value)
    return future


async def together(*coroutines: Coroutine[Any, Any, T]) -> list[T]:
    """Their results. The first to raise cancels the rest."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in coroutines]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in tasks]


@functools.cache
def _loop(pid: int) -> asyncio.AbstractEventLoop:
    """A forked child, by its `pid`, gets another."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="rl4text-loop", daemon=True).start()
    return loop
