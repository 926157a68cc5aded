"""Numbers by step."""

from array import array
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from rl4text.experiment.report.files import finite_number, read_json_lines


@dataclass
class Curve:
    """A metric at the steps at which it has a value."""

    steps: "array[float]" = field(default_factory=lambda: array("d"))
    values: "array[float]" = field(default_factory=lambda: array("d"))

    def __len__(self) -> int:
        return len(self.steps)

    def add(self, step: float, value: float) -> None:
        self.steps.append(step)
        self.values.append(value)

    def at(self, step: float) -> float | None:
        return self.values[self.steps.index(step)] if step in self.steps else None

    @property
    def window(self) -> int:
        """How many values stand for the curve's start or end: a tenth, from 3 to 10, and at most half."""
        return max(1, min(max(3, len(self) // 10), 10, len(self) // 2))

    @property
    def start(self) -> float:
        return float(np.mean(self.values[: self.window]))

    @property
    def end(self) -> float:
        return float(np.mean(self.values[-self.window :]))

    def around(self, step: float) -> float:
        """The mean of the values nearest to `step`."""
        nearest = np.argsort(np.abs(np.asarray(self.steps) - step))[: self.window]
        return float(np.asarray(self.values)[nearest].mean())

    def thinned(self, points: int) -> tuple[list[int], list[float]]:
        """At most `points` steps and values, each the mean of a stretch of the curve."""
        stretches = np.array_split(np.column_stack([self.steps, self.values]), min(points, len(self)))
        means = [stretch.mean(axis=0) for stretch in stretches]
        return [round(step) for step, _ in means], [float(f"{value:.6g}") for _, value in means]


def read_curves(path: Path) -> dict[str, Curve]:
    """A curve for each key of `metrics.jsonl` that ever has a number, `step` included."""
    curves: dict[str, Curve] = defaultdict(Curve)
    for position, row in enumerate(read_json_lines(path) if path.exists() else ()):
        for key, value in row.items():
            if (number := finite_number(value)) is not None:
                curves[key].add(row.get("step", position), number)
    return dict(curves)
