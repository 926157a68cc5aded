"""Every random choice follows from the run's seed and a count, so a checkpoint needs no generator's state."""

import contextlib
import copy
import functools
import hashlib
import random
import sys
import types
from collections.abc import Callable, Coroutine, Generator, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")

_own: ContextVar["_Generators | None"] = ContextVar("own_generators", default=None)


def derive_seed(seed: int, purpose: str, count: int) -> int:
    return int(np.random.SeedSequence([seed, count, *purpose.encode()]).generate_state(1)[0])


def branch_seed(seed: int | None, branch: int | str) -> int | None:
    """Another seed for each `branch`. It is cheap enough for every completion, which `derive_seed` is not."""
    if seed is None:
        return None
    return int.from_bytes(hashlib.blake2s(f"{seed} {branch}".encode(), digest_size=4).digest())


def reseed(seed: int | None) -> None:
    """Starts the global generators of Python, NumPy and torch (on the CPU) from `seed`. None leaves them alone."""
    if seed is not None:
        seed = int(seed) % 2**32
        random.seed(seed)
        np.random.seed(seed)
        if (torch := _torch_generator()) is not None:
            torch.manual_seed(seed)


@contextlib.contextmanager
def seeded(seed: int | None) -> Iterator[None]:
    """`reseed` around users' code. Afterwards the generators go on where they were.

    Saving their states is most of the cost, so put many calls in one block, with a `reseed` before each.
    """
    if seed is None:
        yield
        return
    before = _States()
    reseed(seed)
    try:
        yield
    finally:
        before.restore()


@types.coroutine
def seeded_coroutine(coroutine: Coroutine[Any, Any, T], seed: int | None) -> Generator[Any, Any, T]:
    """Awaits `coroutine`, which draws as if no other ran between its steps. Tasks that it starts are not seeded."""
    if seed is None:
        return (yield from coroutine.__await__())
    resume: Any = coroutine.send
    own, answer = None, None
    while True:
        others = _States()
        own.restore() if own else reseed(seed)
        try:
            awaited = resume(answer)
            own = _States()
        except StopIteration as end:
            return end.value
        finally:
            others.restore()
        try:
            resume, answer = coroutine.send, (yield awaited)
        except BaseException as error:
            resume, answer = coroutine.throw, error


@contextlib.contextmanager
def seeded_apart(seed: int | None) -> Iterator[None]:
    """As `seeded`, for a worker's threads: the functions of `random` and `np.random` draw from the block's own
    generators, also in the tasks that it starts. torch has no such way."""
    token = _own.set(None if seed is None else _Generators(int(seed) % 2**32))
    try:
        yield
    finally:
        _own.reset(token)


@contextlib.contextmanager
def undone_by(*kinds: type[BaseException]) -> Iterator[None]:
    """Inside `seeded_apart`: if the block raises one of these, its draws are taken back, for a second try."""
    before = copy.deepcopy(_own.get())
    try:
        yield
    except kinds:
        _own.set(before)
        raise


def install() -> None:
    """Prepares a worker for `seeded_apart`. It comes before users' code, which may import functions by name."""
    for module, kind, shared in (random, "python", random._inst), (np.random, "numpy", np.random.mtrand._rand):
        for name in module.__all__:
            if getattr(function := getattr(module, name), "__self__", None) is shared or name == "seed":
                setattr(
                    module, name, functools.update_wrapper(functools.partial(_draw, function, kind, name), function)
                )


def _draw(function: Callable[..., Any], kind: str, name: str, /, *args: Any, **kwargs: Any) -> Any:
    own = _own.get()
    return (function if own is None else getattr(getattr(own, kind), name))(*args, **kwargs)


class _Generators:
    """Each is made on first use, as that costs more than most turns."""

    def __init__(self, seed: int) -> None:
        self._seed = seed

    @functools.cached_property
    def python(self) -> random.Random:
        return random.Random(self._seed)

    @functools.cached_property
    def numpy(self) -> np.random.RandomState:
        return np.random.RandomState(self._seed)


class _States:
    """The global generators' states at one moment."""

    def __init__(self) -> None:
        self._python, self._numpy = random.getstate(), np.random.get_state(legacy=False)
        self._torch = None if (torch := _torch_generator()) is None else torch.get_state()

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        if self._torch is not None:
            _torch_generator().set_state(self._torch)


def _torch_generator() -> Any:
    """Code that uses torch has imported it."""
    return getattr(sys.modules.get("torch"), "default_generator", None)
