"""Event loops, and the way back from a coroutine to the thread that waits for it.

The package's own coroutines run on a background thread, so that they go on during an update. Users' code runs on the
main thread, where signals work: coroutines on a loop that this thread runs, and `def` calls while that loop is stopped.
"""

import asyncio
import contextlib
import contextvars
import functools
import inspect
import os
import queue
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from contextvars import ContextVar
from typing import Any, TypeVar

from rl4text.support import steps

T = TypeVar("T")

_Job = tuple[Future[Any], Callable[[], Any]]

_LOOPS_SHARE, _LONGEST_MOMENT = 0.05, 0.01
"""Between jobs, users' coroutines get this share of the time that the jobs took, up to so many seconds."""

_caller: ContextVar["Caller"] = ContextVar("caller")
_is_inline = ContextVar("is_inline", default=False)


class Caller:
    """A thread that starts coroutines, and does for them whatever must stay on it: users' code, and the model.

    Only the main thread has a loop of its own, and not while it is inside a coroutine, as a notebook's cell is. Without
    one, users' coroutines run on the background loop.
    """

    def __init__(self, *, is_worker: bool = False) -> None:
        """A worker runs its loop whenever it is idle, and no exception of a job interrupts it."""
        running, self._is_worker = asyncio._get_running_loop(), is_worker
        has_own = running is None and threading.current_thread() is threading.main_thread()
        self._own_loop = _main_loop(os.getpid()) if has_own else None
        self._blocked_loop = running if isinstance(running, _BackgroundLoop) else None
        self._batches: queue.SimpleQueue[list[_Job]] = queue.SimpleQueue()
        self._jobs: deque[_Job] = deque()
        self._gathering: list[_Job] = []
        self._tasks: set[asyncio.Task[Any]] = set()
        self._users_work: set[Future[Any] | asyncio.Task[Any]] = set()
        """The futures of users' coroutines, and their tasks, which outlive a future that is cancelled."""
        self._loop_stopped_at: float | None = time.monotonic()
        """None while this caller runs its own loop."""

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        """The background loop."""
        return _background_loop(os.getpid(), self._blocked_loop)

    @property
    def is_wanted(self) -> bool:
        """Whether a job or a user's coroutine is waiting for this thread."""
        return bool(self._users_work or self._jobs) or not self._batches.empty()

    def spawn(self, coroutine: Coroutine[Any, Any, T], *, here: bool = False) -> Future[T]:
        """Starts it in the background. With `here` it runs on this thread's loop, and `serve` lasts until it ends."""

        async def as_ours() -> T:
            _caller.set(self)
            _is_inline.set(False)
            self._track(asyncio.current_task(), self._users_work if own_loop else self._tasks)
            return await coroutine

        own_loop = self._own_loop if here else None
        future = asyncio.run_coroutine_threadsafe(as_ours(), own_loop or self.loop)
        self._track(future, self._users_work if here else None)
        return future

    def submit(self, function: Callable[[], T]) -> Future[T]:
        """Gives this caller a job, from any thread."""
        self._put([(future := Future[T](), function)])
        return future

    def wake(self) -> None:
        """Makes `serve` return, from any thread."""
        self._put([])

    def cancel(self) -> None:
        """Cancels this caller's coroutines, and waits until they have ended."""

        async def cancel() -> None:
            if tasks := [task for task in self._tasks if task.cancel()]:
                await asyncio.wait(tasks)

        other = Caller()
        other.wait(other.spawn(cancel()))
        for work in list(self._users_work):
            work.cancel()
        self.serve(wait=False)

    def wait(self, future: Future[T]) -> T:
        """Does jobs until there is a result. Whatever ends `future` must call `wake`, as `spawn` arranges."""
        while not future.done():
            self.serve(wait=True)
        return future.result()

    def serve(self, *, wait: bool) -> None:
        """Does the jobs that have come. With `wait`, it first waits for one, or for a coroutine to end."""
        while wait or self.is_wanted:
            if not self._jobs:
                if self._own_loop is not None and (self._users_work or (self._is_worker and self._batches.empty())):
                    self._run_until_there_are_jobs(self._own_loop)
                self._take_jobs()
            wait = False
            while self._jobs:
                self._do(*self._jobs.popleft())

    def _track(self, work: Any, members: set[Any] | None) -> None:
        if members is not None:
            members.add(work)
            work.add_done_callback(members.discard)
        work.add_done_callback(lambda _: self.wake())

    def _run_until_there_are_jobs(self, loop: asyncio.AbstractEventLoop) -> None:
        """The loop runs for a moment in any case, so that a stream of jobs cannot starve it."""
        stopped_for, self._loop_stopped_at = time.monotonic() - (self._loop_stopped_at or 0), None
        moment = loop.call_later(min(stopped_for * _LOOPS_SHARE, _LONGEST_MOMENT), loop.stop)
        try:
            loop.run_forever()
            while self._batches.empty():
                loop.run_forever()
        finally:
            moment.cancel()
            self._loop_stopped_at = time.monotonic()

    def _take_jobs(self) -> None:
        """Waits for a batch of jobs, and takes any others that have come."""
        self._jobs += self._batches.get()
        while not self._batches.empty():
            self._jobs += self._batches.get()

    def _do(self, future: Future[Any], function: Callable[[], Any]) -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(steps.while_busy(function))
            except BaseException as error:
                if not (self._is_worker or isinstance(error, Exception)):
                    raise
                future.set_exception(error)

    def _put(self, jobs: list[_Job]) -> None:
        self._batches.put(jobs)
        if self._own_loop is not None and self._loop_stopped_at is None:
            self._own_loop.call_soon_threadsafe(self._own_loop.stop)

    def _ask(self, function: Callable[[], T]) -> Future[T]:
        """Jobs from one pass of the background loop arrive together, so that their batch does not depend on timing."""
        if (loop := asyncio.get_running_loop()) is self._own_loop:
            return self.submit(function)
        if not self._gathering:
            loop.call_soon(self._hand_over)
        self._gathering.append((future := Future[T](), function))
        return future

    def _hand_over(self) -> None:
        jobs, self._gathering = self._gathering, []
        self._put(jobs)


def run(coroutine: Coroutine[Any, Any, T], *, here: bool = False) -> T:
    """Blocks for its result. Ctrl-C cancels it. `here` is as for `Caller.spawn`."""
    caller = Caller()
    future = caller.spawn(coroutine, here=here)
    try:
        return caller.wait(future)
    finally:
        if not future.done():
            caller.cancel()


def run_inline(coroutine: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine with no event loop. It may await only this module's functions, each of which then blocks."""
    token = _is_inline.set(True)
    try:
        coroutine.send(None)
    except StopIteration as end:
        return end.value
    finally:
        _is_inline.reset(token)
    raise RuntimeError("The coroutine needs the event loop.")


async def on_caller(function: Callable[..., T], *args: Any) -> T:
    """Calls it on the thread that started this coroutine, while no event loop runs there."""
    if _is_inline.get():
        return function(*args)
    job = functools.partial(contextvars.copy_context().run, function, *args)
    return await asyncio.wrap_future(_caller.get()._ask(job))


def tell_caller(function: Callable[..., object], *args: Any) -> None:
    """Does as `on_caller`, without waiting for the result."""
    _caller.get()._ask(functools.partial(function, *args))


async def on_callers_loop(function: Callable[..., Coroutine[Any, Any, T]], *args: Any) -> T:
    """Awaits `function(*args)` where users' coroutines belong."""
    if _is_inline.get():
        return run(function(*args), here=True)
    caller = _caller.get()
    if asyncio.get_running_loop() is caller._own_loop:
        return await function(*args)
    return await asyncio.wrap_future(await on_caller(lambda: caller.spawn(function(*args), here=True)))


async def call_user(function: Callable[..., T | Awaitable[T]], *args: Any) -> T:
    """Calls a user's function, `def` or `async def`, as a plain script would."""

    def call() -> Any:
        try:
            return steps.step(functools.partial(function, *args))
        except StopIteration as error:  # A future cannot hold it.
            raise RuntimeError(repr(error)) from error

    result = await on_caller(call)
    return await on_callers_loop(steps.in_steps, result) if inspect.isawaitable(result) else result


def ready(value: T) -> asyncio.Future[T]:
    """Returns a future that already has its result."""
    future = asyncio.get_running_loop().create_future()
    future.set_result(value)
    return future


async def together(*coroutines: Coroutine[Any, Any, T]) -> list[T]:
    """Returns the coroutines' results. The first to raise cancels the rest."""
    if len(coroutines) == 1 or _is_inline.get():
        with contextlib.ExitStack() as stack:
            for coroutine in coroutines:
                stack.callback(coroutine.close)
            return [await coroutine for coroutine in coroutines]
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in coroutines]
    except BaseExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in tasks]


class _BackgroundLoop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        super().__init__()
        threading.Thread(target=self._run, name="rl4text-loop", daemon=True).start()

    def _run(self) -> None:
        while True:
            with contextlib.suppress(SystemExit, KeyboardInterrupt):  # The task that raised it keeps it.
                self.run_forever()


@functools.cache
def _background_loop(pid: int, blocked: _BackgroundLoop | None) -> _BackgroundLoop:
    """A forked child, by its `pid`, gets another. So does a coroutine that blocks the usual one to call a reward."""
    return _BackgroundLoop()


@functools.cache
def _main_loop(pid: int) -> asyncio.AbstractEventLoop:
    loop = asyncio.SelectorEventLoop()
    loop.set_task_factory(steps.task_in_steps)
    return loop
