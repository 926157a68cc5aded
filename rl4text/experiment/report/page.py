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
from rl4text.experiment.report.run import Run
from rl4text.experiment.report.stuck import sign_of_no_learning

MAX_BYTES = 9_500_000


def write_report(runs: Sequence[Path]) -> Path:
    """Writes `report.html` about the runs in these folders into the first of them, and returns its path."""
    if not runs:
        raise UsageError("A report needs at least one run's folder.")
    folders = {Path(folder).resolve(): Path(folder) for folder in runs}
    parent = os.path.commonpath([folder.parent for folder in folders])
    loaded = [Run(given, name=str(folder.relative_to(parent))) for folder, given in folders.items()]

    rows = KEPT
    while len(page := _render(loaded, rows)) > MAX_BYTES and rows > 1:
        rows = rows * 2 // 3

    path = Path(runs[0]) / "report.html"
    try:
        path.write_bytes(page)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from None
    return path


def _render(runs: Sequence[Run], rows: int) -> bytes:
    """The page, with at most `rows` completions in each list."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(number=_number, duration=_duration, colour=charts.colour, signs=signs_of_gaming)
    templates.filters.update(stuck=sign_of_no_learning)
    assets = resources.files(__package__)
    page = templates.get_template("page.html").render(
        runs=runs,
        rows=rows,
        losses=[name for name in ("loss", "accuracy") if any(f"eval/{name}" in run.curves for run in runs)],
        charts=charts.curve_charts(runs, points=max(50, 3 * rows)),
        time_bars=charts.time_bars(runs),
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
