"""Where an iteration stands in its run, and the learning rate there."""

import math
from dataclasses import dataclass

from rl4text.algorithms.base import Algorithm


@dataclass(frozen=True)
class Position:
    done: int
    """The number of iterations before this one."""
    total: int
    """The run's number of iterations, which is an estimate if its length is given in tokens."""
    remaining: float
    """The share of the run that is left, as SB3's schedules take it."""


def learning_rate_factor(algorithm: Algorithm, done: int, total: float) -> float:
    """Returns the schedule's factor for the iteration that follows `done` of `total`."""
    warmup = algorithm.warmup if algorithm.warmup >= 1 else algorithm.warmup * total
    if done < warmup:
        return min(1.0, (done + 1) / warmup)
    progress = min(1.0, (done - warmup) / max(total - warmup, 1))
    shapes = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return algorithm.min_lr_ratio + (1 - algorithm.min_lr_ratio) * shapes[algorithm.lr_schedule]
