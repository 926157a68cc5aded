"""Puts the page together."""

import os
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

import jinja2
from plotly.offline import get_plotlyjs

from rl4text.errors import UsageError
from rl4text.experiment.report import charts
from rl4text.experiment.report.examples import KEPT
from rl4text.experiment.report.gaming import signs_of_gaming
from rl4text.experiment.report.groups import SeedGroup, by_seed
from rl4text.experiment.report.results import final_results
from rl4text.experiment.report.run import Run
from rl4text.experiment.report.stuck import sign_of_no_learning
from rl4text.support import storage

MAX_BYTES = 9_500_000


def write_report(runs: Sequence[Path], into: Path | None = None) -> Path:
    """Writes `report.html` on these folders of runs or of sweeps, by default into the first. Returns its path."""
    if not runs:
        raise UsageError("A report needs at least one run's folder.")
    folders = {folder.resolve(): folder for given in runs for folder in _runs_in(Path(given))}
    parent = os.path.commonpath([folder.parent for folder in folders])
    loaded = [Run(given, name=str(folder.relative_to(parent))) for folder, given in folders.items()]

    groups, rows = by_seed(loaded), KEPT
    while len(page := _render(groups, rows)) > MAX_BYTES and rows > 1:
        rows = rows * 2 // 3

    path = Path(into or runs[0]) / "report.html"
    try:
        with storage.replacing(path) as scratch:
            scratch.write_bytes(page)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from None
    return path


def _runs_in(folder: Path) -> list[Path]:
    found = [file.parent for pattern in ("seed-*", "*/seed-*") for file in folder.glob(f"{pattern}/metrics.jsonl")]
    return sorted(found) if found and not (folder / "metrics.jsonl").exists() else [folder]


def _render(groups: Sequence[SeedGroup], rows: int) -> bytes:
    """The page, with at most `rows` completions in each list."""
    runs = [run for group in groups for run in group.runs]
    colours = {run.name: charts.colour(position) for position, group in enumerate(groups) for run in group.runs}
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(number=_number, duration=_duration, signs=signs_of_gaming)
    templates.filters.update(stuck=sign_of_no_learning)
    assets = resources.files(__package__)
    page = templates.get_template("page.html").render(
        runs=runs,
        groups=groups,
        colours=colours,
        results=final_results(groups),
        rows=rows,
        losses=[name for name in ("loss", "accuracy") if any(f"eval/{name}" in run.curves for run in runs)],
        charts=charts.curve_charts(groups, points=max(50, 3 * rows)),
        time_bars=charts.time_bars(groups),
        style=(assets / "page.css").read_text(encoding="utf-8"),
        scripts=[get_plotlyjs(), (assets / "page.js").read_text(encoding="utf-8")],
    )
    # A completion that was cut inside a character can hold half a surrogate pair.
    return page.encode(errors="replace")


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 999.5 else f"{value:.3g}"


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.3g} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{seconds / 60:.1f} min"
