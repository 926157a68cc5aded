"""A worker process's loop. Its arguments are the descriptor of the socket to its parent, and the user's PYTHONPATH."""

import contextlib
import faulthandler
import functools
import math
import os
import pickle
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import Context
from typing import Any

from rl4text.support import event_loop, seeds
from rl4text.support.imports import keep_tensorflow_out
from rl4text.support.sources import inherit
from rl4text.workers import frames, main_thread
from rl4text.workers.deadlines import GRACE, Deadline
from rl4text.workers.jobs import BUILD, Failure, Order, attempt, attempt_within
from rl4text.workers.main_thread import ThreadedCall

_TIME_SLICE = 0.01
"""Seconds for which a job keeps the main thread when others want it."""


class Server:
    """Does jobs until the parent hangs up. Each result leaves at once, so that a crash loses none that is finished."""

    def __init__(self, parent: socket.socket) -> None:
        self._parent, self._sending = parent, threading.Lock()
        self._main = main_thread.install()
        self._services: dict[tuple[int, int], Future[Any]] = {}
        self._running: set[tuple[int, int]] = set()

    def serve(self) -> None:
        self._main.wait(ThreadPoolExecutor(1, "rl4text-orders").submit(self._take_orders))

    def _take_orders(self) -> None:
        with contextlib.suppress(ConnectionError):
            for order, sources in frames.read_orders(self._parent.makefile("rb")):
                if sources:
                    inherit(sources)
                if order.builder:  # Any that is here is out of date, as another worker has had the slot since.
                    self._services[order.key, order.slot] = self._main.submit(self._build, order)
                self._services[order.key, order.slot].add_done_callback(functools.partial(self._start, order))

    def _build(self, order: Order) -> Any:
        main_thread.threaded_call.set(ThreadedCall(self._deadline(order, BUILD, math.inf), is_alone=True))
        service = _caught(lambda: pickle.loads(order.builder)(order.slot))
        self._answer(order, BUILD, service if isinstance(service, Failure) else None)
        return service

    def _start(self, order: Order, built: Future[Any]) -> None:
        service = built.result()
        if isinstance(service, Failure):
            self._answer(order, BUILD, service)
            return
        if isinstance(job := _caught(pickle.loads, order.body), Failure):
            self._send(b"".join(frames.pack_result(order.id, position, job) for position in range(order.size)))
            return
        call, items = job
        method = getattr(service, call.method)
        work = enumerate(functools.partial(method, item, *call.args) for item in items)
        if call.on == "main":
            Context().run(self._main.submit, self._in_turn, order, work)
        elif call.on == "loop":
            for position, function in work:
                Context().run(self._main.caller.spawn, self._on_loop(order, position, function))
        else:
            for position, function in work:
                service.thread_for(items[position]).submit(Context().run, self._on_thread, order, position, function)

    def _in_turn(self, order: Order, work: Iterator[tuple[int, Callable[[], Any]]]) -> None:
        """An item's result and the next one's start leave together, as sending is most of the cost of a quick one."""
        end, result = time.monotonic() + _TIME_SLICE, b""
        for position, function in work:
            self._send(result + frames.pack_deadline(order.id, position, order.timeout, True))
            result = frames.pack_result(order.id, position, _caught(function))
            if time.monotonic() > end and self._main.caller.is_wanted:
                self._main.submit(self._in_turn, order, work)
                break
        self._send(result)

    async def _on_loop(self, order: Order, position: int, function: Callable[[], Any]) -> None:
        async with event_loop.attended():
            deadline = self._deadline(order, position, order.timeout + GRACE)
            self._answer(order, position, await attempt_within(order.timeout, function(), deadline))

    def _on_thread(self, order: Order, position: int, function: Callable[[], Any]) -> None:
        main_thread.threaded_call.set(ThreadedCall(self._deadline(order, position, order.timeout), order.is_alone))
        self._answer(order, position, _caught(function))

    def _deadline(self, order: Order, position: int, seconds: float) -> Deadline:
        def tell(seconds: float, is_final: bool) -> None:
            with self._sending:
                if (order.id, position) in self._running:
                    self._parent.sendall(frames.pack_deadline(order.id, position, seconds, is_final))

        self._running.add((order.id, position))
        return Deadline(tell, seconds, is_final=True)

    def _answer(self, order: Order, position: int, result: Any) -> None:
        frame = frames.pack_result(order.id, position, result)
        self._running.discard((order.id, position))
        self._send(frame)

    def _send(self, data: bytes) -> None:
        with self._sending:
            self._parent.sendall(data)


def _caught(function: Callable[..., Any], *args: Any) -> Any:
    """Ctrl-C never reaches a worker, so here it is a failure like any other."""
    try:
        return attempt(function, *args)
    except KeyboardInterrupt as error:
        return Failure.of(error)


def _let_go(connection: socket.socket) -> None:
    if connection.fileno() >= 0:
        os.close(connection.detach())


if __name__ == "__main__":
    faulthandler.enable()
    keep_tensorflow_out()
    os.environ["PYTHONPATH"] = sys.argv.pop()  # The one that started this process is not for a reward's own.
    connection = socket.socket(fileno=int(sys.argv.pop()))
    # A reward's own children must not hold the socket open, or the parent would miss this process's death.
    connection.set_inheritable(False)
    os.register_at_fork(after_in_child=functools.partial(_let_go, connection))
    seeds.install()
    Server(connection).serve()
