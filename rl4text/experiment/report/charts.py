"""Which charts a report has, as traces for Plotly."""

import html
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from rl4text.experiment.report.run import DIVERSITY, Run

Trace = dict[str, Any]

_COLOURS = ("#2563eb", "#ea580c", "#059669", "#9333ea", "#db2777", "#0891b2", "#a16207", "#64748b")

_MAIN = {
    "reward/mean": ("Reward", "Mean over the training completions"),
    "eval/reward": ("Held-out reward", "Mean over prompts that are never trained on"),
    "eval/loss": ("Held-out loss", "The algorithm's loss on data that is never trained on"),
    "eval/accuracy": ("Held-out accuracy", "Share of held-out pairs whose chosen answer scores higher"),
    "kl": ("KL", "Nats a token away from the starting model"),
    "teacher_kl": ("Teacher KL", "Nats a token away from the teacher"),
    "entropy": ("Entropy", "Nats a token: low means little exploring"),
    "length/mean": ("Length", "Mean tokens in a completion"),
    DIVERSITY: ("Diversity", "Share of word pairs that are distinct"),
}
_PHASES = {
    "sample": ("Sampling", "#0d9488"),
    "env": ("Environment", "#db2777"),
    "reward": ("Scoring", "#d97706"),
    "update": ("Updating", "#6366f1"),
}


@dataclass
class Chart:
    title: str
    caption: str
    traces: list[Trace]


def colour(position: int) -> str:
    """The colour of a run, the same all over the page."""
    return _COLOURS[position % len(_COLOURS)]


def curve_charts(runs: Sequence[Run], points: int) -> dict[str, list[Chart]]:
    """A chart for every metric, with a line for each run, under the headings main, parts, held_out and other."""
    groups: dict[str, list[Chart]] = {"main": [], "parts": [], "held_out": [], "other": []}
    for key in dict.fromkeys([*_MAIN, *(key for run in runs for key in run.curves)]):
        traces = list(_lines(runs, key, points))
        if not traces or key == "step":
            continue
        prefix, _, name = key.partition("/")
        if key in _MAIN:
            groups["main"].append(Chart(*_MAIN[key], traces))
        elif prefix in ("rewards", "eval"):
            groups["parts" if prefix == "rewards" else "held_out"].append(Chart(name, "", traces))
        else:
            groups["other"].append(Chart(key, "", traces))
    return groups


def _lines(runs: Sequence[Run], key: str, points: int) -> Iterator[Trace]:
    for position, run in enumerate(runs):
        if key in run.curves:
            steps, values = run.curves[key].thinned(points)
            yield {
                "x": steps,
                "y": values,
                "name": _label(run),
                "mode": "lines+markers" if len(steps) <= 20 else "lines",
                "line": {"color": colour(position), "width": 1.8},
            }


def time_bars(runs: Sequence[Run]) -> list[Trace]:
    """A stacked bar for each run that was timed: the seconds of each phase of its iterations."""
    timed = [run for run in runs if run.seconds("iteration")]
    if not timed:
        return []
    phases = {look: [run.seconds(phase) for run in timed] for phase, look in _PHASES.items()}
    phases["Other", "#64748b"] = [max(0.0, run.seconds("iteration") - sum(map(run.seconds, _PHASES))) for run in timed]
    return [
        {
            "type": "bar",
            "orientation": "h",
            "name": name,
            "x": seconds,
            "y": [_label(run) for run in timed],
            "text": [f"{part / run.seconds('iteration'):.0%}" for part, run in zip(seconds, timed, strict=True)],
            "marker": {"color": fill},
        }
        for (name, fill), seconds in phases.items()
    ]


def _label(run: Run) -> str:
    # Plotly reads tags in its labels.
    return html.escape(run.name, quote=False)
