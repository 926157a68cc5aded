"""Lets the tests use the solution's functions and objects, which live in another process, and the other way round."""

from __future__ import annotations

import _operator as operator
import _thread
import marshal
import os

from rl4text.rewards.builtin.code.shared import SharingCodec
from rl4text.rewards.builtin.code.values import plain

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_FORWARDED: dict[str, Any] = {
    **{function.__name__: function for function in (bool, float, int, str, repr, hash, abs, len, iter, next, reversed)},
    **{name: getattr(operator, name) for name in ("getitem", "setitem", "delitem", "neg", "index")},
    "getattr": getattr,
    "setattr": setattr,
    "instancecheck": lambda kind, value: isinstance(value, kind),
    "enter": lambda value: value.__enter__(),
}
"""Special methods that the object's own process answers."""
_BINARY = {
    name: getattr(operator, name, None) or getattr(operator, f"{name}_")
    for name in ("eq", "ne", "lt", "le", "gt", "ge", "add", "sub", "mul", "truediv", "floordiv", "mod", "and", "or")
}
_ACTIONS = {**_FORWARDED, **_BINARY, "plain": plain, "exit": lambda value, *error: value.__exit__(*error, None)}
_INTERNALS = {"frame", "module", "code", "traceback"}


class Gone(BaseException):
    """The other process has ended, or answers nonsense. A test's `except Exception` does not catch this."""


class Link(SharingCodec):
    """One end of the pipes between the two processes. A `guarded` end lends out nothing that leads to its variables."""

    def __init__(self, reads: int, writes: int, *, guarded: bool) -> None:
        super().__init__(first_number=int(guarded))
        self._reads, self._writes, self._guarded = os.fdopen(reads, "rb"), os.fdopen(writes, "wb"), guarded
        self._lent: dict[int, Any] = {}
        self._proxies: dict[int, Proxy] = {}
        self._lock = _thread.RLock()
        self.broken = False
        self.expects_stop = not guarded
        """If not, a StopIteration could only serve to end a test's `map` early, with its cases untried."""

    def send(self, message: Any) -> None:
        data = marshal.dumps(message, 2)
        try:
            self._writes.write(len(data).to_bytes(4) + data)
            self._writes.flush()
        except OSError:
            self.broken = True
            raise Gone from None

    def receive(self) -> Any:
        try:
            return marshal.loads(self._reads.read(int.from_bytes(self._reads.read(4))))
        except Exception:
            self.broken = True
            raise Gone from None

    def ask(self, action: str, proxy: Proxy, /, *args: Any, **kwargs: Any) -> Any:
        """Returns the result of `action` on the object behind `proxy`."""
        with self._lock:
            self.send(("ask", action, proxy._proxied, self.pack((args, tuple(kwargs.items())))))
            how, message = self.serve()
            result = self.unpack(message)
        if how == "raised":
            is_early_stop = isinstance(result, StopIteration) and action != "next" and not self.expects_stop
            raise result if isinstance(result, Exception) and not is_early_stop else Gone
        return result

    def serve(self) -> Any:
        """Answers the other end's requests, until it sends an answer itself."""
        while (message := self.receive())[0] == "ask":
            self.send(self._answer(*message[1:]))
        return message

    def unpack(self, message: Any) -> Any:
        try:
            return super().unpack(message)
        except Exception:  # The shared containers may now differ between the ends.
            self.broken = True
            raise Gone from None

    def _answer(self, action: str, number: int, message: Any) -> Any:
        target, (args, keywords) = self._lent[number], self.unpack(message)
        try:
            if self._guarded and action in ("getattr", "setattr") and args[0].startswith("_") and args[0] != "__name__":
                raise AttributeError(args[0])
            value = target(*args, **dict(keywords)) if action == "call" else _ACTIONS[action](target, *args)
        except Exception as error:
            return "raised", self.pack(error)
        return "returned", self.pack(value)

    def encode_reference(self, value: Any) -> Any:
        if type(value) is Proxy:
            return "yours", value._proxied
        if self._guarded and type(value).__name__ in _INTERNALS:
            raise TypeError(f"A test cannot pass a {type(value).__name__} to the solution.")
        self._lent[id(value)] = value
        return "mine", id(value)

    def decode_reference(self, tag: str, number: int) -> Any:
        return self._lent[number] if tag == "yours" else self._proxies.setdefault(number, Proxy(self, number))


class Proxy:
    """An object of the other process's. It is never shown a value that it is compared with, so it cannot just agree."""

    _link: Link
    _proxied: int

    def __init__(self, link: Link, number: int) -> None:
        vars(self).update(_link=link, _proxied=number)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._link.ask("call", self, *args, **kwargs)

    def __exit__(self, kind: Any, error: Any, _traceback: Any) -> Any:
        return self._link.ask("exit", self, kind, error) and not isinstance(error, AssertionError)


def _forwarded(name: str) -> Any:
    def method(self: Proxy, *args: Any) -> Any:
        # By such methods as __array_ufunc__, libraries would hand the object both sides of a comparison.
        if name == "getattr" and args[0].startswith("__") and args[0] not in ("__name__", "__doc__", "__dict__"):
            raise AttributeError(args[0])
        return self._link.ask(name, self, *args)

    return method


def _binary(name: str, *, reflected: bool = False) -> Any:
    def method(self: Proxy, other: Any) -> Any:
        if type(other) is Proxy:
            return self._link.ask(name, self, other)
        value = self._link.ask("plain", self)
        if value is None or type(value) is Proxy:
            return NotImplemented
        return _BINARY[name](other, value) if reflected else _BINARY[name](value, other)

    return method


for _name in _FORWARDED:
    setattr(Proxy, f"__{_name}__", _forwarded(_name))
for _name in _BINARY:
    setattr(Proxy, f"__{_name}__", _binary(_name))
    setattr(Proxy, f"__r{_name}__", _binary(_name, reflected=True))
