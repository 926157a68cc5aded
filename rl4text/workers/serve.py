"""A worker process's loop.

Its arguments are the descriptors of the socket to its parent and of its `Watch`, and the user's PYTHONPATH.
"""

import contextlib
import faulthandler
import functools
import os
import pickle
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from rl4text.support import steps
from rl4text.support.event_loop import Caller
from rl4text.support.imports import keep_tensorflow_out
from rl4text.support.sources import inherit
from rl4text.workers import frames
from rl4text.workers.jobs import BUILD, Failure, Order, attempt, attempt_within
from rl4text.workers.watch import Watch

_TIME_SLICE = 0.01
"""Seconds for which a job keeps the main thread when others want it."""

_Calls = Iterator[tuple[int, Callable[[], Any]]]
"""Each item's position, and the call of the service for it."""


class JobServer:
    """Does jobs until the parent hangs up. Each result leaves at once, so that a crash loses none that is finished."""

    def __init__(self, parent: socket.socket, watch: Watch) -> None:
        self._parent, self._watch, self._sending = parent, watch, threading.Lock()
        self._main, self._side = Caller(is_worker=True), ThreadPoolExecutor(1, "rl4text-side")
        self._services: dict[tuple[int, int], Future[Any]] = {}

    def serve(self) -> None:
        reading = ThreadPoolExecutor(1, "rl4text-orders").submit(self._take_orders)
        reading.add_done_callback(lambda _: self._main.wake())
        while not reading.done():
            with contextlib.suppress(SystemExit, KeyboardInterrupt):  # The task that raised it keeps it.
                self._main.wait(reading)
        reading.result()

    def _take_orders(self) -> None:
        with contextlib.suppress(ConnectionError):
            for order, sources in frames.read_orders(self._parent.makefile("rb")):
                if sources:
                    inherit(sources)
                if order.builder:  # Any that is here is out of date, as another worker has had the slot since.
                    self._services[order.key, order.slot] = self._main.submit(functools.partial(self._build, order))
                self._services[order.key, order.slot].add_done_callback(functools.partial(self._queue, order))

    def _build(self, order: Order) -> Any:
        service = self._watch.during(order.id, BUILD, lambda: _caught(lambda: pickle.loads(order.builder)(order.slot)))
        self._send(frames.pack_result(order.id, BUILD, service if isinstance(service, Failure) else None))
        return service

    def _queue(self, order: Order, built: Future[Any]) -> None:
        if isinstance(service := built.result(), Failure):
            self._send(frames.pack_result(order.id, BUILD, service))
        else:
            (self._side if order.on == "side" else self._main).submit(functools.partial(self._start, order, service))

    def _start(self, order: Order, service: Any) -> None:
        if isinstance(job := _caught(pickle.loads, order.body), Failure):
            self._send(b"".join(frames.pack_result(order.id, position, job) for position in range(order.size)))
            return
        call, items = job
        calls = enumerate(functools.partial(getattr(service, call.method), item, *call.args) for item in items)
        if order.on == "main":
            self._in_turn(order, calls)
            return
        for position, function in calls:
            if order.on == "loop":
                self._main.spawn(self._on_loop(order, position, function), here=True)
            else:
                self._send(_answer(order, position, function))

    def _in_turn(self, order: Order, calls: _Calls) -> None:
        end = time.monotonic() + _TIME_SLICE
        for position, function in calls:
            self._send(self._watch.during(order.id, position, functools.partial(_answer, order, position, function)))
            if time.monotonic() > end and self._main.is_wanted:
                self._main.submit(functools.partial(self._in_turn, order, calls))
                return

    async def _on_loop(self, order: Order, position: int, function: Callable[[], Any]) -> None:
        self._send(frames.pack_start(order.id, position))
        with steps.wrapped_in(functools.partial(self._watch.during, order.id, position)):
            try:
                result = await attempt_within(order.timeout, function)
            except BaseException as error:
                result = Failure.of(error)
            answer = steps.step(functools.partial(frames.pack_result, order.id, position, result))
        self._send(answer)

    def _send(self, data: bytes) -> None:
        with self._sending:
            self._parent.sendall(data)


def _answer(order: Order, position: int, function: Callable[[], Any]) -> bytes:
    return frames.pack_result(order.id, position, _caught(function))


def _caught(function: Callable[..., Any], *args: Any) -> Any:
    """Ctrl-C never reaches a worker, so here it is a failure like any other."""
    try:
        return attempt(function, *args)
    except KeyboardInterrupt as error:
        return Failure.of(error)


def _let_go(connection: socket.socket, watch: Watch) -> None:
    watch.detach()
    if connection.fileno() >= 0:
        os.close(connection.detach())


if __name__ == "__main__":
    faulthandler.enable()
    keep_tensorflow_out()
    os.environ["PYTHONPATH"] = sys.argv.pop()  # The one that started this process is not for a reward's own.
    with os.fdopen(int(sys.argv.pop()), "r+b") as file:
        watch = Watch(file)
    connection = socket.socket(fileno=int(sys.argv.pop()))
    # A reward's own children must not hold the socket open, or the parent would miss this process's death.
    connection.set_inheritable(False)
    os.register_at_fork(after_in_child=functools.partial(_let_go, connection, watch))
    JobServer(connection, watch).serve()
