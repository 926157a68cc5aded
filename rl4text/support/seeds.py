"""Every random choice follows from the run's seed and a count, so a checkpoint needs no generator's state."""

import contextlib
import random
import sys
from collections.abc import Iterator

import numpy as np


def derive_seed(seed: int, purpose: str, count: int) -> int:
    return int(np.random.SeedSequence([seed, count, *purpose.encode()]).generate_state(1)[0])


@contextlib.contextmanager
def seeded(seed: int | None) -> Iterator[None]:
    """Around users' code: the global generators of Python, NumPy and torch (on the CPU) start from `seed`.

    Afterwards they go on where they were. With None they are left alone.
    """
    if seed is None:
        yield
        return
    torch = getattr(sys.modules.get("torch"), "default_generator", None)  # Code that uses torch has imported it.
    python_state, numpy_state = random.getstate(), np.random.get_state()
    torch_state = None if torch is None else torch.get_state()
    random.seed(seed)
    np.random.seed(seed)
    if torch is not None:
        torch.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        if torch is not None:
            torch.set_state(torch_state)
