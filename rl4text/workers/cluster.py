"""This process's connection to Ray, which its pools share."""

import contextlib
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

import ray
from ray._private import ray_constants
from ray._private import worker as ray_worker

from rl4text.errors import UsageError

LOCAL = "local"


@dataclass
class Connection:
    address: str | None = None
    """None where the user made the connection, and so ends it."""
    runtime_env: dict[str, Any] | None = None
    """What every actor inherits."""
    users: int = 0
    ending: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)


_ours: Connection | None = None
_lock = threading.RLock()


@contextlib.contextmanager
def connected(address: str | None, runtime_env: dict[str, Any] | None) -> Iterator[Connection]:
    """A connection that is already there, or else a new one, which ends when its last user leaves."""
    global _ours
    with _lock:
        if not ray.is_initialized():
            _ours = _connect(address or os.environ.get("RAY_ADDRESS") or LOCAL, runtime_env)
        elif _ours is not None and address not in (None, _ours.address):
            raise UsageError(
                f"A process can join only one Ray cluster at a time. Close the workers on {_ours.address} first."
            )
        connection = _ours or Connection()
        connection.users += 1
    try:
        yield connection
    finally:
        with _lock:
            connection.users -= 1
            if connection is _ours and not connection.users:
                _ours = None
                connection.ending.close()


def _connect(address: str, runtime_env: dict[str, Any] | None) -> Connection:
    with contextlib.ExitStack() as ending:
        print_logs = ray_worker.print_worker_logs

        def print_to_stderr(data: Any, _file: Any, *args: Any, **kwargs: Any) -> None:
            print_logs(data, sys.stderr, *args, **kwargs)

        # Ray prints news of lost nodes and of scaling on standard output, whatever `log_to_driver` says.
        ending.enter_context(_replaced(ray_worker, "print_worker_logs", print_to_stderr))
        ending.callback(ray.shutdown)
        _init(address, runtime_env)
        return Connection(address, runtime_env, ending=ending.pop_all())


def _init(address: str, runtime_env: dict[str, Any] | None) -> None:
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        _knock(address)
        # Each try at an address that is not Ray's takes it 40 s.
        tries = ray_constants.NUM_REDIS_GET_RETRIES if address == LOCAL else 1
        with _replaced(ray_constants, "NUM_REDIS_GET_RETRIES", tries):
            ray.init(
                address,
                runtime_env=runtime_env and dict(runtime_env),
                include_dashboard=False,
                logging_level=logging.ERROR,
            )
    except Exception as error:
        if address == LOCAL:
            raise UsageError(f"Ray cannot start: {error}") from None
        raise UsageError(
            f"The Ray cluster at {address} cannot be joined: {error}\n"
            "Give the host:port that `ray start --head` printed, on a machine that is one of the cluster's nodes."
        ) from None
    finally:
        if on_sigterm is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_sigterm)  # Ray's own exits at once, where a run would save first.


def _knock(address: str) -> None:
    """Raises at once where nothing listens, which Ray is slow to believe."""
    parts = urlsplit(address if "://" in address else f"//{address}")
    if parts.hostname and parts.port:
        socket.create_connection((parts.hostname, parts.port), timeout=10).close()


@contextlib.contextmanager
def _replaced(module: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(module, name)
    setattr(module, name, value)
    try:
        yield
    finally:
        setattr(module, name, original)
