"""Every random choice follows from the run's seed and a count, so a checkpoint needs no generator's state."""

import contextlib
import hashlib
import random
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np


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
    before = GeneratorStates()
    reseed(seed)
    try:
        yield
    finally:
        before.restore()


class GeneratorStates:
    """The global generators' states at one moment."""

    def __init__(self) -> None:
        self._python = random.getstate()
        self._numpy: Any = np.random.get_state(legacy=False)
        if isinstance(key := self._numpy["state"].get("key"), np.ndarray):
            self._numpy["state"]["key"] = key.tolist()  # NumPy restores a list twenty times as fast.
        self._torch = None if (torch := _torch_generator()) is None else torch.get_state()

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        if self._torch is not None:
            _torch_generator().set_state(self._torch)


def _torch_generator() -> Any:
    """Code that uses torch has imported it."""
    return getattr(sys.modules.get("torch"), "default_generator", None)
