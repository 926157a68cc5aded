"""A process's one event loop, which runs on a thread of its own, and the way back from it to the thread that waits."""

import asyncio
import contextlib
import functools
import os
import queue
import threading
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextvars import ContextVar
from typing import Any, TypeVar, cast

T = TypeVar("T")

_Job = tuple[Future[Any], Callable[[], Any]]

_caller: ContextVar["Caller"] = ContextVar("caller")
_is_inline = ContextVar("is_inline", default=False)


class Caller:
    """A thread that starts coroutines, and does for them whatever must stay on it: users' code, and the model."""

    def __init__(self) -> None:
        running = asyncio._get_running_loop()
        self.loop = _loop(os.getpid(), running if isinstance(running, _Loop) else None)
        self._jobs: queue.SimpleQueue[list[_Job]] = queue.SimpleQueue()
        self._gathering: list[_Job] = []
        self._tasks: set[asyncio.Task[Any]] = set()
        self._attending = 0

    @property
    def is_wanted(self) -> bool:
        return bool(self._attending) or not self._jobs.empty()

    def spawn(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        async def as_ours() -> T:
            _caller.set(self)
            _is_inline.set(False)
            self._tasks.add(task := cast(asyncio.Task[T], asyncio.current_task()))
            task.add_done_callback(self._tasks.discard)
            return await coroutine

        future = asyncio.run_coroutine_threadsafe(as_ours(), self.loop)
        future.add_done_callback(lambda _: self.wake())
        return future

    def submit(self, function: Callable[[], T]) -> Future[T]:
        """Gives it a job, from any thread."""
        self._put([(future := Future[T](), function)])
        return future

    def wake(self) -> None:
        """Makes `serve` return, from any thread."""
        self._put([])

    def cancel(self) -> None:
        """Cancels its coroutines, and waits until they have ended."""

        async def cancel() -> None:
            if tasks := [task for task in self._tasks if task.cancel()]:
                await asyncio.wait(tasks)

        other = Caller()
        other.wait(other.spawn(cancel()))

    def wait(self, future: Future[T]) -> T:
        """Does jobs until there is a result. Whatever ends `future` must `wake` it, as `spawn` arranges."""
        while not future.done():
            self.serve(wait=True)
        return future.result()

    def serve(self, *, wait: bool) -> None:
        """Does the jobs that have come. With `wait`, it first waits for one, or for a coroutine to end."""
        while wait or not self._jobs.empty():
            wait, jobs = False, self._next_jobs()
            with self.loop.borrowed() if self._attending else contextlib.nullcontext():
                _do(jobs)
                while self._attending:
                    _do(self._next_jobs())

    def _next_jobs(self) -> list[_Job]:
        if self.loop.is_borrowed and threading.current_thread() is threading.main_thread():
            self.loop.run_while(self._jobs.empty)
        return self._jobs.get()

    def _put(self, jobs: list[_Job]) -> None:
        self._jobs.put(jobs)
        if self.loop.is_borrowed:
            self.loop.interrupt()

    def _ask(self, function: Callable[[], T]) -> Future[T]:
        """Jobs from one pass of the loop arrive together, so that what the caller finds does not depend on timing."""
        if not self._gathering:
            self.loop.call_soon(self._hand_over)
        self._gathering.append((future := Future[T](), function))
        return future

    def _hand_over(self) -> None:
        jobs, self._gathering = self._gathering, []
        self._put(jobs)


def _do(jobs: list[_Job]) -> None:
    for future, function in jobs:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function())
            except Exception as error:
                future.set_exception(error)


def run(coroutine: Coroutine[Any, Any, T]) -> T:
    """Blocks for its result. Ctrl-C cancels it."""
    caller = Caller()
    future = caller.spawn(coroutine)
    try:
        return caller.wait(future)
    finally:
        if not future.done():
            caller.cancel()


def run_inline(coroutine: Coroutine[Any, Any, T]) -> T:
    """Saves the trips between threads, for a coroutine that awaits nothing but `on_caller` and `together`."""
    token = _is_inline.set(True)
    try:
        coroutine.send(None)
    except StopIteration as end:
        return end.value
    finally:
        _is_inline.reset(token)
    raise RuntimeError("The coroutine needs the event loop.")


async def on_caller(function: Callable[..., T], *args: Any) -> T:
    """Calls it on the thread that started this coroutine."""
    if _is_inline.get():
        return function(*args)
    return await asyncio.wrap_future(_caller.get()._ask(functools.partial(function, *args)))


def tell_caller(function: Callable[..., object], *args: Any) -> None:
    """As `on_caller`, without waiting for it."""
    _caller.get()._ask(functools.partial(function, *args))


@contextlib.asynccontextmanager
async def attended() -> AsyncIterator[None]:
    """For users' coroutines: the caller stays in `serve` until the block ends.

    If it is the main thread, it also runs the loop, because only there can code use signals, as math-verify does.
    """
    caller = _caller.get()
    caller._attending += 1
    try:
        await on_caller(lambda: None)
        yield
    finally:
        caller._attending -= 1
        if not caller._attending:
            caller.wake()


def ready(value: T) -> asyncio.Future[T]:
    """For what takes futures, where the value is already known."""
    future = asyncio.get_running_loop().create_future()
    future.set_result(value)
    return future


async def together(*coroutines: Coroutine[Any, Any, T]) -> list[T]:
    """Their results. The first to raise cancels the rest."""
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


class _Loop(asyncio.SelectorEventLoop):
    """A thread of its own runs it, except while the main thread has borrowed it."""

    def __init__(self) -> None:
        super().__init__()
        self._turn, self._returned = threading.Lock(), threading.Event()
        self._returned.set()
        self._stood_since = 0.0
        threading.Thread(target=self._run, name="rl4text-loop", daemon=True).start()

    @property
    def is_borrowed(self) -> bool:
        return not self._returned.is_set()

    def interrupt(self) -> None:
        """Makes `run_forever` return, in whichever thread."""
        self.call_soon_threadsafe(self.stop)

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        """Inside the block it runs only in `run_while`. Other threads, and a notebook's cells, cannot borrow it."""
        if self.is_borrowed or threading.current_thread() is not threading.main_thread() or asyncio._get_running_loop():
            yield
            return
        try:
            self._returned.clear()
            self.interrupt()
            with self._turn:
                self._stood_since = time.monotonic()
                yield
        finally:
            self._returned.set()

    def run_while(self, is_idle: Callable[[], bool]) -> None:
        """And for a moment in any case, so that a stream of jobs cannot starve it."""
        moment = self.call_later(min(time.monotonic() - self._stood_since, 1) / 20, self.stop)
        self.run_forever()
        moment.cancel()
        while is_idle():
            self.run_forever()
        self._stood_since = time.monotonic()

    def _run(self) -> None:
        while self._returned.wait():
            with self._turn, contextlib.suppress(SystemExit, KeyboardInterrupt):  # The task that raised it keeps it.
                if not self.is_borrowed:
                    self.run_forever()


@functools.cache
def _loop(pid: int, blocked: _Loop | None) -> _Loop:
    """A forked child, by its `pid`, gets another. So does a user's coroutine that blocks ours to call a reward."""
    return _Loop()
