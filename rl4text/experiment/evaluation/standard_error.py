"""The standard error of a held-out mean."""

from collections.abc import Sequence
from statistics import fmean

import numpy as np

from rl4text.training.summary import Metrics

STDERR = "/stderr"


def mean_and_error(
    name: str, values: Sequence[float | None], prompts: Sequence[int], weights: Sequence[float] | None = None
) -> Metrics:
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
