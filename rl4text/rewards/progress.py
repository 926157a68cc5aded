"""Telling rewards how far the run has come."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

from rl4text.rewards.base import Progress, progress

of_this_call: ContextVar[Progress] = ContextVar("progress", default=progress)
"""Calls of two iterations may be in flight at once."""


@contextlib.contextmanager
def at_step(step: int, max_steps: int, steps_per_epoch: float = 0) -> Iterator[None]:
    """Inside the block, rewards see these figures. No later run in this process inherits them."""
    before = vars(progress).copy()
    progress.step, progress.max_steps, progress.steps_per_epoch = step, max_steps, steps_per_epoch
    try:
        yield
    finally:
        vars(progress).update(before)
