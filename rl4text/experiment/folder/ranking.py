"""Finds a run's best step, comparing only figures that mean the same thing."""

import functools
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any


class Ranking:
    """Ranks the evaluated steps by `eval/reward` or, with no reward, by `eval/loss`.

    A change on resume, such as an edited reward, may change what those mean. Each such change begins a new period,
    and steps are compared only within one.
    """

    def __init__(self, dumps: Path, history: Iterable[Mapping[str, Any]], changes: Iterable[Mapping[str, Any]]) -> None:
        self._dumps = dumps
        self._figures: dict[str, dict[int, float]] = {"eval/reward": {}, "eval/loss": {}}
        self._ends = sorted({line["evaluated_until"] for line in changes if "evaluated_until" in line})
        self._returns = functools.cache(self._read_returns)
        for metrics in history:
            self.note(metrics)

    def note(self, metrics: Mapping[str, Any]) -> None:
        for name, by_step in self._figures.items():
            if metrics.get(name) is not None:
                by_step[metrics["step"]] = metrics[name]

    @property
    def criterion(self) -> str:
        return "eval/reward" if self._figures["eval/reward"] else "eval/loss"

    @property
    def values(self) -> dict[int, float]:
        """The criterion at each evaluated step."""
        return self._figures[self.criterion]

    @property
    def periods(self) -> list[list[int]]:
        """The evaluated steps of each period that has any."""
        periods: dict[int, list[int]] = {}
        for step in self.values:
            periods.setdefault(sum(step > end for end in self._ends), []).append(step)
        return list(periods.values())

    def best(self, among: Iterable[int] | None = None) -> int | None:
        """Returns the best trained step of the latest period that has one, by default among all steps."""
        return next(reversed(self.best_of_each_period(among)), None)

    def best_of_each_period(self, among: Iterable[int] | None = None) -> list[int]:
        wanted = set(self.values if among is None else among) - {0}
        candidates = ([step for step in period if step in wanted] for period in self.periods)
        return [self._winner(steps) for steps in candidates if steps]

    def fails_to_beat_start(self, step: int) -> bool:
        return any({0, step} <= set(period) for period in self.periods) and not self.gain(step, 0) > 0

    @property
    def evaluations_since_best(self) -> int:
        """The number of evaluations since the period's best, which may be the one before training."""
        steps = self.periods[-1] if self.periods else []
        if not steps or any(steps[-1] <= end for end in self._ends):
            return 0
        return len(steps) - 1 - steps.index(self._winner(steps))

    def _winner(self, steps: Sequence[int]) -> int:
        """Returns the last step to beat the best before it, so its checkpoint has never been pruned."""
        return functools.reduce(lambda best, step: step if self.gain(step, best) > 0 else best, steps)

    def gain(self, step: int, other: int) -> float:
        """Returns how much better `step` is, on the rows that both scored, so that failures flatter neither."""
        if self.criterion == "eval/loss":
            return self.values[other] - self.values[step]
        own, others = self._returns(step), self._returns(other)
        if len(own) == len(others) and (None in own or None in others):
            gaps = [mine - theirs for mine, theirs in zip(own, others, strict=True) if None not in (mine, theirs)]
            return fmean(gaps) if gaps else 0.0
        return self.values[step] - self.values[other]

    def _read_returns(self, step: int) -> list[Any]:
        try:
            with (self._dumps / f"{step}.jsonl").open("rb") as lines:
                return [row.get("return", row.get("score")) for row in map(json.loads, lines)]
        except (OSError, ValueError):  # The user has deleted the dump, so the means are compared.
            return []
