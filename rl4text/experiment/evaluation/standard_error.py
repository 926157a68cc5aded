"""The standard error of a held-out mean."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple, Self

import numpy as np

STDERR = "/stderr"


class Figure(NamedTuple):
    """A held-out figure with its standard error. A corpus metric, a single prompt and an old run have no error."""

    value: float
    error: float | None = None

    @classmethod
    def of(cls, metrics: Mapping[str, Any], name: str) -> Self:
        return cls(metrics[name], metrics.get(name + STDERR))

    def __str__(self) -> str:
        """Rounds the error to two digits, and the value to the same place."""
        if self.error is None or not math.isfinite(self.value + self.error):
            return f"{self.value:z.4g}"
        if self.error <= 1e-6 * abs(self.value):  # The rows differ only by rounding.
            return f"{self.value:z.4g} ± 0"
        places = max(0, 1 - math.floor(math.log10(self.error)))
        return f"{self.value:z.{places}f} ± {self.error:.{places}f}"


def held_out_figures(metrics: Mapping[str, Any]) -> dict[str, Figure]:
    """Returns each held-out figure that has a value, by its name without `eval/`."""
    names = (name for name in metrics if name.startswith("eval/") and not name.endswith(STDERR))
    return {name.removeprefix("eval/"): Figure.of(metrics, name) for name in names if metrics[name] is not None}


def mean_and_error(
    name: str, values: Sequence[float | None], prompts: Sequence[int], weights: Sequence[float] | None = None
) -> dict[str, float | None]:
    """Returns the mean of the values that are not None as `name`, and its standard error as `name/stderr`.

    A prompt's completions are alike, so the error is clustered by prompt. With one prompt it is None.
    """
    rows = [row for row, value in enumerate(values) if value is not None]
    if not rows:
        return {name: None, name + STDERR: None}
    values_N, weights_N = np.array(values)[rows].astype(float), np.array(weights or [1] * len(values), float)[rows]
    mean, prompts_N = fmean(values_N, weights_N), np.unique(np.array(prompts)[rows], return_inverse=True)[1]
    residuals_P = np.bincount(prompts_N, weights_N * (values_N - mean)) / weights_N.sum()
    n_prompts = len(residuals_P)
    error = float(np.sqrt(n_prompts / (n_prompts - 1) * (residuals_P**2).sum())) if n_prompts > 1 else None
    return {name: mean, name + STDERR: error}
