"""The bytes between a worker process and its parent."""

import pickle
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from rl4text.workers import pickling
from rl4text.workers.jobs import Failure, Order, RawResult

_LENGTH = struct.Struct("<Q")
_HEADER = struct.Struct("<qqQ")
"""An order's id, an item's position, and the length of its result. With no result, the item has just started."""


def pack_order(order: Order, sources: Mapping[Path, bytes] | None) -> bytes:
    """`sources` are the user's code, where the worker does not yet have it all."""
    body = pickle.dumps((tuple(order), sources), pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(body)) + body


def read_orders(file: BinaryIO) -> Iterator[tuple[Order, Mapping[Path, bytes] | None]]:
    while header := file.read(_LENGTH.size):
        fields, sources = pickle.loads(file.read(*_LENGTH.unpack(header)))
        yield Order(*fields), sources


def pack_start(order: int, position: int) -> bytes:
    return _HEADER.pack(order, position, 0)


def pack_result(order: int, position: int, result: Any) -> bytes:
    try:
        body = pickle.dumps(result, pickle.HIGHEST_PROTOCOL)  # Twice cloudpickle's speed, and enough for most results.
    except Exception:
        try:
            body = pickling.dumps(result, "The result")
        except Exception as error:
            body = pickle.dumps(Failure.of(error))
    return _HEADER.pack(order, position, len(body)) + body


def take(buffer: bytearray) -> Iterator[RawResult]:
    """Removes the whole frames from the front of `buffer`."""
    while len(buffer) >= _HEADER.size:
        order, position, length = _HEADER.unpack_from(buffer)
        end = _HEADER.size + length
        if len(buffer) < end:
            return
        body = bytes(buffer[_HEADER.size : end]) if length else b""
        del buffer[:end]
        yield order, position, body
