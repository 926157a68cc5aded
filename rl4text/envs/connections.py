"""Connections to servers. They live on the background loop, where they stay alive while the main thread is busy."""

import asyncio
import concurrent.futures
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from contextvars import Context
from typing import Generic, TypeVar

from rl4text.errors import RunError
from rl4text.support.event_loop import Caller

C = TypeVar("C")
T = TypeVar("T")

LONG_WAIT = 10.0
"""Seconds after which the user is told why an episode has not begun."""


class ConnectionLost(RunError):
    """A server has lost the episode's state, so a trainer begins a new episode in its place."""


class NotReady(Exception):
    """A server has not begun the episode yet. The trainer asks again later, and its worker is free meanwhile.

    Its message, if it has one, is for a user whose episodes have waited for long.
    """


class Connection(Generic[C]):
    """Enters an async context manager in a task of its own, as anyio requires, and stays inside it until `close`."""

    def __init__(self, connect: Callable[[], AbstractAsyncContextManager[C]]) -> None:
        self.client = concurrent.futures.Future[C]()
        """The value of the context manager, or the error with which it failed to open."""
        self.client.set_running_or_notify_cancel()
        self._loop, self._closing = Caller().loop, asyncio.Event()
        self._held = Context().run(asyncio.run_coroutine_threadsafe, self._hold(connect), self._loop)

    def submit(self, request: Callable[[C], Awaitable[T]]) -> concurrent.futures.Future[T]:
        """Starts `request(client)` on the connection's loop, once the client is there."""

        async def run() -> T:
            return await request(await asyncio.wrap_future(self.client))

        return Context().run(asyncio.run_coroutine_threadsafe, run(), self._loop)

    def close(self, wait: float = 0) -> None:
        """Closes the connection in the background, and waits up to `wait` seconds for that."""
        self._loop.call_soon_threadsafe(self._closing.set if self.client.done() else self._held.cancel)
        concurrent.futures.wait([self._held], wait)

    async def _hold(self, connect: Callable[[], AbstractAsyncContextManager[C]]) -> None:
        try:
            async with connect() as client:
                self.client.set_result(client)
                await self._closing.wait()
        except Exception as error:
            cause: BaseException = error
            while isinstance(cause, BaseExceptionGroup):
                cause = cause.exceptions[0]
            if not self.client.done():  # Otherwise the next request finds out by itself.
                self.client.set_exception(cause)
        finally:
            if not self.client.done():
                self.client.set_exception(ConnectionLost("The connection was closed before it had opened."))
