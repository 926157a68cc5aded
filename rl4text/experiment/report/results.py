"""The table of final results, which says where a difference is within the noise."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from rl4text.experiment.evaluation.standard_error import STDERR, Figure
from rl4text.experiment.report.groups import SeedGroup
from rl4text.experiment.report.noise import Estimate, difference, mean_of

_CRITERIA = {
    "eval/reward": ("Held-out reward", +1),
    "eval/accuracy": ("Held-out accuracy", +1),
    "reward/mean": ("Reward", +1),
    "eval/loss": ("Held-out loss", -1),
}
"""What groups may be ranked by, in order of preference, with the sign that makes higher better."""
_MOST_COLUMNS = 8


@dataclass
class Result:
    group: SeedGroup
    values: list[float]
    """The criterion, for each seed."""
    mean: Estimate | Figure | None
    gap: Estimate | None
    """From the best group, which itself has none."""
    others: list[Estimate | Figure | None]
    is_comparable: bool
    """False where the criterion does not mean the same in all runs."""

    @property
    def verdict(self) -> str:
        if not self.is_comparable:
            return "not comparable"
        if self.gap is None:
            return "best mean"
        if self.gap.margin is None:
            return "too few seeds to tell"
        return "within the noise" if abs(self.gap.value) <= self.gap.margin else "worse"


@dataclass
class Results:
    criterion: str
    columns: list[str]
    """The other metrics."""
    rows: list[Result]
    """The best first."""


def final_results(groups: Sequence[SeedGroup]) -> Results | None:
    """None for a single run, or where there is nothing to rank by."""
    key = max(_CRITERIA, key=lambda key: sum(bool(group.finals(key)) for group in groups))
    title, sign = _CRITERIA[key]
    ranked = sorted((group for group in groups if group.finals(key)), key=lambda each: -sign * fmean(each.finals(key)))
    runs = [run for group in ranked for run in group.runs]
    if len(runs) < 2:
        return None
    names = dict.fromkeys(name for run in runs for name in run.curves if name != key and _is_result(name))
    columns = sorted(names, key=lambda name: name.count("/"))[:_MOST_COLUMNS]
    is_comparable = all(run.measures_as(other, key) for run, other in itertools.combinations(runs, 2))
    rows = [
        Result(
            group,
            group.finals(key),
            _final(group, key),
            None if group is ranked[0] or not is_comparable else difference(group.finals(key), ranked[0].finals(key)),
            [_final(group, name) for name in columns],
            is_comparable,
        )
        for group in ranked
    ]
    return Results(title, [name.removeprefix("eval/") for name in columns], rows)


def _final(group: SeedGroup, key: str) -> Estimate | Figure | None:
    """Returns the mean over seeds or, for a single run, its last evaluation with the standard error."""
    if not (values := group.finals(key)):
        return None
    return group.runs[0].evaluation(-1, key) if len(group.runs) == 1 and key.startswith("eval/") else mean_of(values)


def _is_result(name: str) -> bool:
    return name.startswith("eval/") and not name.endswith(("/failed", STDERR)) and "/counts/" not in name
