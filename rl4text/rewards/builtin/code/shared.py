"""Gives a list, dict, set or array one identity in both processes, so that a test sees aliasing as plain Python would.

Each process holds a copy. Every message carries the copies that have changed, and names those that its sender no longer
refers to, which both ends then forget.
"""

from __future__ import annotations

import marshal
import sys

from rl4text.rewards.builtin.code.values import Codec

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_MUTABLE = {
    *("builtins.list", "builtins.dict", "builtins.set", "builtins.bytearray", "numpy.ndarray"),
    *("collections.Counter", "collections.OrderedDict", "collections.defaultdict", "collections.deque"),
}
_MAY_HOLD_ITSELF = {"list": list, "builtins.dict": dict}


class SharingCodec(Codec):
    """The two ends number their containers from a different `first_number`, 0 or 1, in steps of 2."""

    def __init__(self, first_number: int) -> None:
        super().__init__()
        self.shares = True
        """If false, containers are only copied. Each end follows the last message that it has unpacked."""
        self._next_number = first_number
        self._containers: dict[int, Any] = {}
        self._numbers: dict[int, int] = {}
        self._last_seen: dict[int, bytes] = {}
        self._unchecked: list[int] = []
        self._arriving: dict[int, bytes] = {}

    def pack(self, value: Any) -> Any:
        """Returns a message with the value, and with what has happened to the shared containers."""
        data = self.encode(value)
        if not self.shares:
            return data, None, ()
        changed, self._unchecked = {}, list(self._containers)
        while self._unchecked:
            number = self._unchecked.pop()
            if (contents := self._contents(number)) != self._last_seen.get(number):
                changed[number] = self._last_seen[number] = contents
        dropped = []
        for number in sorted(self._containers):  # A container comes before those that it alone holds.
            if sys.getrefcount(self._containers[number]) == 2:  # The table, and this call.
                dropped.append(number)
                self._forget(number)
        return data, changed, dropped

    def unpack(self, message: Any) -> Any:
        """Applies a message's changes, and returns its value."""
        data, changed, dropped = message
        self.shares = False  # Building a set may ask the other end for a hash, while the copies are out of step.
        if changed is None:
            return self.decode(data)
        self._arriving = changed
        for number in [number for number in changed if number in self._containers]:
            _overwrite(self._containers[number], self.decode(marshal.loads(changed[number])))
        for number in changed:
            self._build_shared(number)
        value = self.decode(data)
        self.shares = True
        for number in dropped:
            self._forget(number)
        self._last_seen |= {number: self._contents(number) for number in changed if number in self._containers}
        return value

    def encode(self, value: Any) -> Any:
        if not (self.shares and f"{type(value).__module__}.{type(value).__name__}" in _MUTABLE):
            return super().encode(value)
        if id(value) not in self._numbers:
            self._remember(self._next_number, value)
            self._unchecked.append(self._next_number)
            self._next_number += 2
        return "shared", [self._numbers[id(value)]]

    def _build_shared(self, number: int) -> Any:
        if number not in self._containers:
            data = marshal.loads(self._arriving[number])
            if data[0] in _MAY_HOLD_ITSELF:
                self._remember(number, _MAY_HOLD_ITSELF[data[0]]())
                _overwrite(self._containers[number], self.decode(data))
            else:
                self._remember(number, self.decode(data))
        return self._containers[number]

    def _contents(self, number: int) -> bytes:
        return marshal.dumps(super().encode(self._containers[number]), 2)

    def _remember(self, number: int, container: Any) -> None:
        self._containers[number], self._numbers[id(container)] = container, number

    def _forget(self, number: int) -> None:
        self._numbers.pop(id(self._containers.pop(number)), None)
        self._last_seen.pop(number, None)


def _overwrite(container: Any, contents: Any) -> None:
    kind = type(container).__name__
    if kind in ("list", "bytearray", "ndarray"):
        container[:] = contents
    else:
        container.clear()
        (container.extend if kind == "deque" else container.update)(contents)
