"""Values as they cross between the tests and the solution. Decoding builds only types that Python itself defines."""

from __future__ import annotations

import builtins
import sys

TYPE_CHECKING = False  # Importing typing would add a third to each run's time.
if TYPE_CHECKING:
    from typing import Any

_ATOMS = {type(None), bool, int, float, complex, str, bytes}
_CONTAINERS: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_ARGUMENTS: dict[str, Any] = {
    "builtins.dict": lambda value: [tuple(value.items())],
    "builtins.bytearray": lambda value: [bytes(value)],
    "builtins.range": lambda value: [value.start, value.stop, value.step],
    "builtins.slice": lambda value: [value.start, value.stop, value.step],
    "collections.OrderedDict": lambda value: [tuple(value.items())],
    "collections.defaultdict": lambda value: [value.default_factory, tuple(value.items())],
    "collections.deque": lambda value: [tuple(value), value.maxlen],
    "datetime.date": lambda value: [value.year, value.month, value.day],
    "datetime.datetime": lambda value: [*value.timetuple()[:6], value.microsecond, value.tzinfo],
    "datetime.time": lambda value: [value.hour, value.minute, value.second, value.microsecond, value.tzinfo],
    "datetime.timedelta": lambda value: [value.days, value.seconds, value.microseconds],
    "datetime.timezone": lambda value: [value.utcoffset(None)],
    "decimal.Decimal": lambda value: [str(value)],
    "fractions.Fraction": lambda value: [value.numerator, value.denominator],
}
"""The other types that are copied, and what each is built from. A list or dict here would count as shared."""


class Codec:
    """An atom is itself, and anything else a pair of a tag and its parts. A subclass takes what cannot be copied."""

    def __init__(self) -> None:
        self._errors: dict[tuple[str, str], type] = {}

    def encode_reference(self, value: Any) -> Any:
        raise NotImplementedError

    def decode_reference(self, tag: str, number: int) -> Any:
        raise NotImplementedError

    def encode(self, value: Any) -> Any:
        if type(value) in _ATOMS:
            return value
        tag, parts = _taken_apart(value)
        if tag is None:
            return self.encode_reference(value)
        if tag == "error_type":  # If it comes back, it is to be the same class.
            self._errors.setdefault((value.__module__, value.__name__), value)
        return tag, [part if type(part) in _ATOMS else self.encode(part) for part in parts]

    def decode(self, data: Any) -> Any:
        if type(data) in _ATOMS:
            return data
        tag, parts = data
        if type(parts) is int:
            return self.decode_reference(tag, parts)
        parts = [part if type(part) in _ATOMS else self.decode(part) for part in parts]
        if tag in _CONTAINERS:
            return _CONTAINERS[tag](parts)
        if tag in _ARGUMENTS:
            module, name = tag.split(".")
            return getattr(__import__(module), name)(*parts)
        return getattr(self, f"_build_{tag}")(*parts)

    def _build_counter(self, *items: Any) -> Any:
        return __import__("collections").Counter(dict(items))

    def _build_namedtuple(self, name: str, fields: tuple[str, ...], items: tuple[Any, ...]) -> Any:
        return __import__("collections").namedtuple(name, fields, rename=True)(*items)

    def _build_array(self, items: Any, dtype: str, shape: tuple[int, ...]) -> Any:
        return __import__("numpy").array(items, dtype).reshape(shape)[()]

    def _build_type(self, name: str) -> type:
        if not isinstance(kind := getattr(builtins, name), type):
            raise TypeError(name)
        return kind

    def _build_error_type(self, module: str, name: str, base: type) -> type:
        kind = getattr(sys.modules.get(module), name, None) or type(name, (base,), {"__module__": module})
        if not issubclass(kind, Exception):
            raise TypeError(name)
        return self._errors.setdefault((module, name), kind)

    def _build_error(self, kind: type, args: tuple[Any, ...], attributes: Any) -> Exception:
        if not issubclass(kind, Exception):
            raise TypeError(kind)
        error = kind(*args) if kind.__module__ == "builtins" else kind.__new__(kind, *args)
        vars(error).update(attributes)
        return error


def _taken_apart(value: Any) -> tuple[str | None, Any]:
    kind = type(value)
    if kind in _CONTAINERS.values():
        return kind.__name__, value
    if (name := f"{kind.__module__}.{kind.__name__}") in _ARGUMENTS:
        return name, _ARGUMENTS[name](value)
    if name == "collections.Counter":
        return "counter", value.items()
    if isinstance(value, tuple) and hasattr(kind, "_fields") and _has_no_methods(kind):
        return "namedtuple", [kind.__name__, tuple(kind._fields), tuple(value)]
    if (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.ndarray | numpy.generic):
        return "array", [tuple(value.ravel().tolist()), str(value.dtype), value.shape]
    if isinstance(value, Exception):
        return "error", [kind, value.args, tuple(pair for pair in vars(value).items() if type(pair[1]) in _ATOMS)]
    if isinstance(value, type) and value in vars(builtins).values():
        return "type", [value.__name__]
    if isinstance(value, type) and issubclass(value, Exception):
        base = next(base for base in value.__bases__ if issubclass(base, Exception))
        return "error_type", [value.__module__, value.__name__, base]
    return None, None


def _has_no_methods(kind: type) -> bool:
    return not any(callable(member) and name[0] != "_" for name, member in vars(kind).items())


def plain(value: Any) -> Any:
    """What an object of a class of the solution's is compared as: the built-in value that it extends, if any."""
    kinds: list[Any] = [int, float, bytes, dict, *_CONTAINERS.values()]
    for kind in kinds:
        if isinstance(value, kind):
            return kind(value)
    if isinstance(value, str):
        return "".join(value)
    return set(value) if isinstance(value, type({}.keys()) | type({}.items())) else None
