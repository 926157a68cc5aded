"""Telling rewards how far the run has come."""

import contextlib
from collections.abc import Iterator

from rl4text.rewards.base import progress


@contextlib.contextmanager
def at_step(step: int, max_steps: int) -> Iterator[None]:
    """Inside the block, rewards see these figures. No later run in this process inherits them."""
    before = progress.step, progress.max_steps
    progress.step, progress.max_steps = step, max_steps
    try:
        yield
    finally:
        progress.step, progress.max_steps = before
