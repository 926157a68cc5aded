"""Which charts a report has, as traces for Plotly."""

import html
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from rl4text.experiment.evaluation.standard_error import STDERR
from rl4text.experiment.report.groups import SeedGroup
from rl4text.experiment.report.run import DIVERSITY

Trace = dict[str, Any]

_COLOURS = ("#2563eb", "#ea580c", "#059669", "#9333ea", "#db2777", "#0891b2", "#a16207", "#64748b")

_MAIN = {
    "reward/mean": ("Reward", "Mean over the training completions"),
    "eval/reward": ("Held-out reward", "Mean over prompts that are never trained on"),
    "eval/loss": ("Held-out loss", "The algorithm's loss on data that is never trained on"),
    "eval/accuracy": ("Held-out accuracy", "Share of held-out pairs whose chosen answer scores higher"),
    "kl": ("KL", "From the starting model, in nats per token"),
    "teacher_kl": ("Teacher KL", "From the teacher, in nats per token"),
    "entropy": ("Entropy", "Nats per token: low means little exploration"),
    "length/mean": ("Length", "Mean tokens in a completion"),
    "length/unfinished": ("Cut completions", "Share cut off by the length limit"),
    "reward/flat_groups": ("Flat groups", "Share of groups whose rewards are all equal"),
    DIVERSITY: ("Diversity", "Share of word pairs that are distinct"),
}
_SHARES = {"length/unfinished", "reward/flat_groups", DIVERSITY}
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
    layout: str = "curve"
    """Its name in page.js."""


def colour(position: int) -> str:
    """The colour of a group of runs, the same all over the page."""
    return _COLOURS[position % len(_COLOURS)]


def curve_charts(groups: Sequence[SeedGroup], points: int) -> dict[str, list[Chart]]:
    """A chart for every metric, with a line for each group, under the headings main, parts, held_out and other."""
    sections: dict[str, list[Chart]] = {"main": [], "parts": [], "held_out": [], "other": []}
    for key in dict.fromkeys([*_MAIN, *(key for group in groups for run in group.runs for key in run.curves)]):
        if key == "step" or key.endswith(STDERR) or not (traces := list(_lines(groups, key, points))):
            continue
        prefix, _, name = key.partition("/")
        if key in _MAIN:
            sections["main"].append(Chart(*_MAIN[key], traces, "share" if key in _SHARES else "curve"))
        elif prefix in ("rewards", "eval"):
            sections["parts" if prefix == "rewards" else "held_out"].append(Chart(name, "", traces))
        else:
            sections["other"].append(Chart(key, "", traces))
    return sections


def _lines(groups: Sequence[SeedGroup], key: str, points: int) -> Iterator[Trace]:
    """A line for each group, with a band for the interval over its seeds, or with a single run's standard errors."""
    for position, group in enumerate(groups):
        mean, margin = group.curves(key)
        if not mean:
            continue
        steps, values = mean.thinned(points)
        halves = margin.thinned(points)[1] if any(margin.values) else []
        is_single = len(group.runs) == 1
        bars = {"array": halves, "color": f"{colour(position)}88", "thickness": 1.2, "width": 3 * (len(steps) <= 20)}
        if halves and not is_single:
            spans = list(zip(values, halves, strict=True))
            edge = [value + half for value, half in spans] + [value - half for value, half in reversed(spans)]
            yield {
                "x": steps + steps[::-1],
                "y": [float(f"{value:.5g}") for value in edge],
                "mode": "none",
                "fill": "toself",
                "fillcolor": f"{colour(position)}22",
                "hoverinfo": "skip",
            }
        yield {
            "x": steps,
            "y": values,
            "name": _label(group),
            "mode": "lines+markers" if len(steps) <= 20 else "lines",
            "line": {"color": colour(position), "width": 1.8},
        } | ({"error_y": bars} if halves and is_single else {})


def time_bars(groups: Sequence[SeedGroup]) -> list[Trace]:
    """A stacked bar for each group that was timed: the seconds of each phase of its iterations."""
    timed = [group for group in groups if group.seconds("iteration")]
    if not timed:
        return []
    phases = {look: [group.seconds(phase) for group in timed] for phase, look in _PHASES.items()}
    phases["Other", "#64748b"] = [
        max(0.0, group.seconds("iteration") - sum(map(group.seconds, _PHASES))) for group in timed
    ]
    return [
        {
            "type": "bar",
            "orientation": "h",
            "name": name,
            "x": seconds,
            "y": [_label(group) for group in timed],
            "text": [f"{part / group.seconds('iteration'):.0%}" for part, group in zip(seconds, timed, strict=True)],
            "marker": {"color": fill},
        }
        for (name, fill), seconds in phases.items()
    ]


def _label(group: SeedGroup) -> str:
    # Plotly reads tags in its labels.
    return html.escape(group.name, quote=False)
