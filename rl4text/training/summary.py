"""An iteration's metrics. Every algorithm has all of the core ones, with None for what does not apply."""

import contextlib
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean, stdev
from typing import Any

from torch import Tensor

from rl4text.algorithms import advantages
from rl4text.models.rollouts import Rollouts
from rl4text.rewards.base import fits_float32
from rl4text.training.diagnosis import TOOL_ERROR, said_by
from rl4text.types import Score

CORE = (
    *("step", "reward/mean", "reward/std", "reward/group_std", "reward/flat_groups", "reward/failed"),
    *("kl", "entropy", "loss", "value_loss", "clip_fraction", "grad_norm", "learning_rate"),
    *("length/mean", "length/unfinished", "time/iteration", "time/sample", "time/env", "time/reward", "time/update"),
    *(
        "time/tokens_per_second",
        "turns/mean",
        "segments/mean",
        "tools/calls",
        "tools/errors",
        "sampler/staleness",
        "sampler/kl",
    ),
)

Metrics = dict[str, float | None]


class Clock(dict[str, float]):
    """Seconds spent, by what on."""

    @contextlib.contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.add(**{name: time.perf_counter() - start})

    def add(self, **seconds: float) -> None:
        self.update({name: self.get(name, 0.0) + more for name, more in seconds.items()})

    def metrics(self, n_tokens: int) -> Metrics:
        """Of an iteration whose completions have so many tokens."""
        total, parts = sum(self.values()), {f"time/{name}": seconds for name, seconds in self.items()}
        return {"time/iteration": total, **parts, "time/tokens_per_second": n_tokens / total}


def describe(rollouts: Rollouts, *, grouped: bool) -> Metrics:
    """Of all that was sampled, before any filter."""
    scored_B = rollouts.scored_B
    rewards_B, group_B = rollouts.return_B[scored_B], rollouts.group_B[scored_B]
    rewards = rewards_B.tolist()
    metrics: Metrics = {
        "reward/mean": mean(rewards),
        "reward/std": stdev(rewards) if len(rewards) > 1 else 0.0 if rewards else None,
        "reward/failed": sum(score.error is not None for score in rollouts.scores),
        **describe_extras(rollouts.scores),
        "entropy": token_mean(rollouts.entropy_BT, rollouts),
        "length/mean": mean(rollouts.length_B.tolist()),
        "length/unfinished": mean(not completion.finished for completion in rollouts.completions),
    }
    if grouped:
        stds = dict(zip(group_B.tolist(), advantages.group_std(rewards_B, group_B).tolist(), strict=True))
        metrics |= {"reward/group_std": mean(stds.values()), "reward/flat_groups": mean(s == 0 for s in stds.values())}
    return metrics


def describe_episodes(rollouts: Rollouts, step: int) -> Metrics:
    """Means over the episodes, which are trained on after `step` iterations."""
    turns = [max(1, len(said_by("assistant", completion))) for completion in rollouts.completions]
    results = [said_by("tool", completion) for completion in rollouts.completions]
    versions = [] if rollouts.version_B is None else rollouts.version_B[rollouts.trained_BT.any(1)].tolist()
    return {
        "turns/mean": mean(turns),
        "segments/mean": mean(len(rollouts.segments(row)) for row in range(len(rollouts))),
        "tools/calls": mean(map(len, results)),
        "tools/errors": mean(sum(result.startswith(TOOL_ERROR) for result in each) for each in results),
        "sampler/staleness": mean(step - version for version in versions),
    }


def describe_sources(rollouts: Rollouts, step: int, *, grouped: bool) -> Metrics:
    """Returns the figures of the rewards and the episodes again for each source, as `sources/NAME/...`."""
    rows, metrics = defaultdict[str | None, list[int]](list), Metrics()
    for row, completion in enumerate(rollouts.completions):
        rows[completion.sample.source].append(row)
    for name in filter(None, rows):
        own = rollouts.select(rows[name])
        found = {"episodes": len(own), **describe(own, grouped=grouped), **describe_episodes(own, step)}
        metrics |= {f"sources/{name}/{key}": value for key, value in found.items() if not key.startswith("sampler/")}
    return metrics


def mean(values: Iterable[float]) -> float | None:
    values = list(values)
    return fmean(values) if values else None


def pooled_means(sums: Iterable[tuple[str, float, int]]) -> dict[str, float]:
    """Each name's mean, from sums and their counts."""
    totals, counts = defaultdict[str, float](float), Counter[str]()
    for name, total, count in sums:
        totals[name] += total
        counts[name] += count
    return {name: totals[name] / count for name, count in counts.items() if count}


def token_mean(values_BT: Tensor | None, rollouts: Rollouts) -> float | None:
    if values_BT is None or not len(rollouts):
        return None
    return (values_BT.where(rollouts.trained_BT, 0).sum() / rollouts.trained_BT.count_nonzero()).item()


def describe_extras(scores: Sequence[Score]) -> Metrics:
    """Each numeric extra's mean over the rows that have it, and how many those are if some lack it."""
    columns = numeric_extras(scores)
    counts = {f"counts/{name}": len(values) for name, values in columns.items() if len(values) < len(scores)}
    return {**{f"rewards/{name}": fmean(values) for name, values in columns.items()}, **counts}


def numeric_extras(scores: Sequence[Score]) -> dict[str, list[float]]:
    columns = defaultdict(list)
    for score in scores:
        for name, extra in score.extras.items():
            if (value := as_number(extra)) is not None:
                columns[name].append(value)
    return columns


def as_number(extra: Any) -> float | None:
    """None for text, arrays, NaN and all else that cannot be averaged."""
    with contextlib.suppress(Exception):  # An extra may be any object, and `float` runs its code.
        if not isinstance(extra, str | bytes) and getattr(extra, "ndim", 0) == 0 and fits_float32(float(extra)):
            return float(extra)
    return None
