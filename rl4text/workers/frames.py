"""The bytes between a worker process and its parent."""

import pickle
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from rl4text.workers import pickling
from rl4text.workers.jobs import Order, RawResult

HEADER = struct.Struct("<qQ")
"""A result's position, and the length of the pickle that follows."""


_ORDER_HEADER = struct.Struct("<qqQQQ")
"""An order's key and slot, and the lengths of the sources, the builder and the body that follow."""


def pack_order(order: Order, sources: Mapping[Path, bytes] | None) -> bytes:
    """`sources` are the user's code, where the worker does not yet have it all."""
    parts = [pickle.dumps(sources) if sources else b"", order.builder or b"", order.body]
    return b"".join([_ORDER_HEADER.pack(order.key, order.slot, *map(len, parts)), *parts])


def read_orders(file: BinaryIO) -> Iterator[tuple[int, int, bytes, bytes, bytes]]:
    """Each one's key, slot, sources, builder and body, until the file ends."""
    while header := file.read(_ORDER_HEADER.size):
        key, slot, *lengths = _ORDER_HEADER.unpack(header)
        sources, builder, body = map(file.read, lengths)
        yield key, slot, sources, builder, body


def pack(position: int, value: Any, name: str) -> bytes:
    try:
        body = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)  # Twice cloudpickle's speed, and enough for most results.
    except Exception:
        body = pickling.dumps(value, name)
    return HEADER.pack(position, len(body)) + body


def take(buffer: bytearray) -> Iterator[RawResult]:
    """Removes the whole frames from the front of `buffer`, and yields each one's position and pickle."""
    while len(buffer) >= HEADER.size:
        position, length = HEADER.unpack_from(buffer)
        end = HEADER.size + length
        if len(buffer) < end:
            return
        body = bytes(buffer[HEADER.size : end])
        del buffer[:end]
        yield position, body
