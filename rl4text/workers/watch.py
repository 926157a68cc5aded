"""Which call holds a worker's main thread, in memory that its parent can read even if the worker hangs or is dead."""

import mmap
import struct
import time
from collections.abc import Callable
from typing import IO, TypeVar

T = TypeVar("T")

_RECORD = struct.Struct("<qqd")
"""An order's id, an item's position in it, and since when that item has held the thread."""
_NOBODY = -1


class Watch:
    def __init__(self, file: IO[bytes]) -> None:
        self._memory: mmap.mmap | bytearray = mmap.mmap(file.fileno(), _RECORD.size)

    @classmethod
    def create(cls, file: IO[bytes]) -> "Watch":
        """Makes an empty file into one, for a worker to open."""
        file.write(_RECORD.pack(_NOBODY, 0, time.monotonic()))
        file.flush()
        return cls(file)

    def read(self) -> tuple[tuple[int, int] | None, float]:
        """Returns the order and position of the call that holds the thread, if one does, and since when it is so."""
        while (record := self._memory[:]) != self._memory[:]:  # The worker was writing it.
            pass
        order, position, since = _RECORD.unpack(record)
        return None if order == _NOBODY else (order, position), since

    def during(self, order: int, position: int, function: Callable[[], T]) -> T:
        """Calls `function`, and shows that this item holds the thread meanwhile."""
        outer, self._memory[:] = self._memory[:], _RECORD.pack(order, position, time.monotonic())
        try:
            return function()
        finally:
            is_nested = _RECORD.unpack(outer)[0] != _NOBODY
            self._memory[:] = outer if is_nested else _RECORD.pack(_NOBODY, 0, time.monotonic())

    def detach(self) -> None:
        """Stops sharing, as a worker's forked child must."""
        self._memory = bytearray(self._memory[:])
