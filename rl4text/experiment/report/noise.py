"""How far a mean over seeds can be trusted: 95% confidence intervals by Student's t."""

import functools
import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import mpmath
import numpy as np


class Estimate(NamedTuple):
    value: float
    margin: float | None
    """Half the interval's width. One seed gives none."""


def mean_of(values: Sequence[float]) -> Estimate:
    if len(values) < 2:
        return Estimate(values[0], None)
    return Estimate(fmean(values), _critical_t(len(values) - 1) * math.sqrt(_variance_of_mean(values)))


def difference(values: Sequence[float], others: Sequence[float]) -> Estimate:
    """Of two means, by Welch's method, which does not assume that they are equally noisy."""
    gap = fmean(values) - fmean(others)
    if min(len(values), len(others)) < 2:
        return Estimate(gap, None)
    parts = [(_variance_of_mean(each), len(each) - 1) for each in (values, others)]
    if not (variance := sum(part for part, _ in parts)):
        return Estimate(gap, 0.0)
    freedom = 1 / sum((part / variance) ** 2 / own for part, own in parts)
    return Estimate(gap, _critical_t(freedom) * math.sqrt(variance))


def _variance_of_mean(values: Sequence[float]) -> float:
    return float(np.var(values, ddof=1)) / len(values)


@functools.cache
def _critical_t(freedom: float) -> float:
    """The value that |t| exceeds with a probability of 5%."""

    def excess(t: float) -> float:
        return mpmath.betainc(freedom / 2, 0.5, 0, freedom / (freedom + t * t), regularized=True) - 0.05

    return float(mpmath.findroot(excess, (1.9, 13), solver="bisect", tol=1e-9, verify=False))
