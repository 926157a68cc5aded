"""Any value of the user's as text or as JSON. Nothing here raises."""

import math
import sys
from collections.abc import Mapping
from typing import Any

DEEPEST = 64
"""Levels of nesting that are kept."""

_CUT = "..."


def as_text(value: Any) -> str:
    """`str(value)`, or the name of its type where that fails."""
    try:
        return str.__str__(str(value))  # `__str__` may return a subclass, with faults of its own.
    except Exception:
        return f"<{type(value).__name__}>"


def is_huge(number: int) -> bool:
    """Whether no float can hold it."""
    return number.bit_length() >= sys.float_info.max_exp


def as_json(value: Any) -> Any:
    """Only JSON's types: NaN is None, arrays are lists, and other objects and huge integers are their text.

    What contains itself, or is nested too deeply, ends in "...".
    """
    return _Converter().convert(value, 0)


class _Converter:
    def __init__(self) -> None:
        self._entered: dict[int, Any] = {}
        """Containers under way, and those that had to be cut: entering them again could take exponential time."""
        self._cuts = 0

    def convert(self, value: Any, depth: int) -> Any:
        if value is None or type(value) is str:
            return value
        try:
            if isinstance(value, float):
                return float(value) if math.isfinite(value) else None
            if isinstance(value, int):
                return as_text(value) if is_huge(value) else value if type(value) is bool else int.__int__(value)
            if isinstance(value, str):
                return str.__str__(value)
            if isinstance(value, Mapping | list | tuple | set | frozenset) or hasattr(value, "tolist"):
                return self._container(value, depth)
        except Exception:  # One of its own methods has raised.
            return as_text(value)
        return as_text(value)

    def _container(self, value: Any, depth: int) -> Any:
        if depth == DEEPEST or id(value) in self._entered:
            self._cuts += 1
            return _CUT
        self._entered[id(value)], cuts = value, self._cuts
        try:
            if isinstance(value, Mapping):
                return {as_text(key): self.convert(item, depth + 1) for key, item in value.items()}
            if isinstance(value, list | tuple):
                return [self.convert(item, depth + 1) for item in value]
            if isinstance(value, set | frozenset):
                return [self.convert(item, depth + 1) for item in sorted(value, key=repr)]
            return self.convert(value.tolist(), depth + 1)
        finally:
            if self._cuts == cuts:
                del self._entered[id(value)]
