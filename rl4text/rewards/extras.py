"""A score's extras on their way from the reward. One that could not arrive, or could not be averaged, becomes text."""

import contextlib
import math
import pickle
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import cloudpickle
import numpy as np

from rl4text.support.values import DEEPEST, as_json, as_text, is_huge

Packed = dict[str, Any] | bytes

_SCALARS = frozenset({float, str, bool, type(None), np.float64, np.float32, np.int64, np.bool_})


def pack(extras: Any) -> Packed:
    """Plain numbers and texts stay as they are. Anything else is pickled, so that `unpack` cannot fail."""
    if type(extras) is dict and (not extras or all(type(k) is str and _is_scalar(v) for k, v in extras.items())):
        return extras
    packed = {}
    for key, extra in extras.items() if isinstance(extras, Mapping) else ():
        try:
            packed[as_text(key)] = _portable(extra, 0)
        except RecursionError:
            packed[as_text(key)] = as_json(extra)
    return pickle.dumps(packed)


def unpack(packed: Packed) -> dict[str, Any]:
    return pickle.loads(packed) if isinstance(packed, bytes) else packed


def _is_scalar(value: Any) -> bool:
    return type(value) in _SCALARS or (type(value) is int and not is_huge(value))


def _portable(value: Any, depth: int) -> Any:
    if _is_scalar(value) or (type(value) is np.ndarray and value.dtype.kind in "biuf"):
        return value
    if depth == DEEPEST:
        raise RecursionError
    if type(value) in (list, tuple):
        return type(value)([item if _is_scalar(item) else _portable(item, depth + 1) for item in value])
    if type(value) is dict:
        return {key if _is_scalar(key) else as_text(key): _portable(item, depth + 1) for key, item in value.items()}
    with contextlib.suppress(Exception):
        is_number = hasattr(value, "__float__") and not isinstance(value, str) and getattr(value, "ndim", 0) == 0
        number = float(value) if is_number else math.nan
        if type(value).__module__.startswith("sympy."):  # Unpickling evaluates it, and 9**9**9**9 never ends.
            return number if math.isfinite(number) else as_text(value)
        return _Pickled(cloudpickle.dumps(value), as_text(value))
    return as_json(value)


@dataclass
class _Pickled:
    """Unpickles as the object that it holds, or as its text in a process that cannot rebuild that."""

    pickled: bytes
    text: str

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (self.pickled, self.text)


def _rebuild(pickled: bytes, text: str) -> Any:
    try:
        return pickle.loads(pickled)
    except Exception:
        return text
