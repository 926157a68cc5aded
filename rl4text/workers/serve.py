"""A worker process's loop. Its arguments are the descriptor of the socket to its parent, and the user's PYTHONPATH."""

import faulthandler
import functools
import os
import pickle
import socket
import sys
from collections.abc import Iterator
from typing import Any

from rl4text.support.imports import keep_tensorflow_out
from rl4text.support.sources import inherit
from rl4text.workers import frames, jobs


def serve(parent: socket.socket) -> None:
    """Does jobs until the parent hangs up. Each result leaves at once, so that a crash loses none that is finished."""
    services: dict[tuple[int, int], Any] = {}
    for order in frames.read_orders(parent.makefile("rb")):
        for position, result in _results(services, *order):
            try:
                frame = frames.pack(position, result, "The result")
            except Exception as error:
                frame = frames.pack(position, jobs.Failure.of(error), "The failure")
            parent.sendall(frame)


def _results(
    services: dict[tuple[int, int], Any], key: int, slot: int, sources: bytes, builder: bytes, body: bytes
) -> Iterator[jobs.Result]:
    if sources:
        inherit(pickle.loads(sources))
    job = jobs.attempt(pickle.loads, body)
    if isinstance(job, jobs.Failure):
        return iter([(jobs.READY, job)])
    if builder:  # Any that is here is out of date, as another worker has had the slot since.
        services.pop((key, slot), None)
    return jobs.run(services, (key, slot), functools.partial(_build, builder, slot), *job)


def _build(builder: bytes, slot: int) -> Any:
    return pickle.loads(builder)(slot)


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
    serve(connection)
