"""Runs that differ only by seed, and what they show together."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath

from rl4text.experiment.evaluation.standard_error import STDERR
from rl4text.experiment.report.curves import Curve
from rl4text.experiment.report.noise import mean_of
from rl4text.experiment.report.run import Run


@dataclass
class SeedGroup:
    name: str
    runs: list[Run]

    def curves(self, key: str) -> tuple[Curve, Curve]:
        """The mean over the runs that have reached each step, and its margin: 0 where that is a single run.

        For a group of one run, the margin is the standard error of a held-out figure.
        """
        errors = self.runs[0].curves.get(key + STDERR, Curve()) if len(self.runs) == 1 else Curve()
        error_at = dict(zip(errors.steps, errors.values, strict=True))
        by_step, mean, margin = defaultdict(list), Curve(), Curve()
        for curve in (run.curves[key] for run in self.runs if key in run.curves):
            for step, value in zip(curve.steps, curve.values, strict=True):
                by_step[step].append(value)
        for step in sorted(by_step):
            estimate = mean_of(by_step[step])
            mean.add(step, estimate.value)
            margin.add(step, estimate.margin or error_at.get(step, 0.0))
        return mean, margin

    def finals(self, key: str) -> list[float]:
        """Each run's last evaluation, or the mean of its last iterations."""
        curves = [run.curves[key] for run in self.runs if key in run.curves]
        return [curve.values[-1] if key.startswith("eval/") else curve.end for curve in curves]

    def seconds(self, phase: str) -> float:
        """The mean over its runs."""
        return sum(run.seconds(phase) for run in self.runs) / len(self.runs)


def by_seed(runs: Sequence[Run]) -> list[SeedGroup]:
    """A run that repeats another's seed is no new evidence, and does not join it."""
    found: list[list[Run]] = []
    for run in runs:
        fitting = (members for members in found if all(run.differs_only_by_seed(other) for other in members))
        if members := next(fitting, None):
            members.append(run)
        else:
            found.append([run])
    return [SeedGroup(_name(members, runs), members) for members in found]


def _name(members: Sequence[Run], runs: Sequence[Run]) -> str:
    """That of the folder which holds these runs and no others, if there is one."""
    if len(members) == 1:
        return members[0].name
    if [run for run in runs if run.folder.parent == members[0].folder.parent] == members:
        return os.fspath(parent) if (parent := PurePath(members[0].name).parent).name else members[0].folder.parent.name
    return f"{members[0].name} and {len(members) - 1} more"
