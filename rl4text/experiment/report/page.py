"""Puts the page together."""

import os
import time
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
from rl4text.experiment.report.run import Run, has_begun
from rl4text.experiment.report.stuck import sign_of_no_learning
from rl4text.support import storage

MAX_BYTES = 9_500_000
_RELOADING = b'<html lang="en" data-reloads>'


def write_report(runs: Sequence[Path], into: Path | None = None) -> Path:
    """Writes `report.html` on these folders of runs or of sweeps, by default into the first. Returns its path."""
    report = Report(runs, into)
    report.read()
    report.write(report.render())
    return report.path


class Report:
    """The runs in some folders, and their page. Each `read` takes in only the dumps that are new."""

    def __init__(self, folders: Sequence[Path], into: Path | None = None) -> None:
        if not folders:
            raise UsageError("A report needs at least one run's folder.")
        self._folders = [Path(folder) for folder in folders]
        self.path = Path(into or folders[0]) / "report.html"
        self.runs: list[Run] = []

    def read(self) -> bool:
        """Brings `runs` up to date, and returns whether anything has changed."""
        folders = {folder.resolve(): folder for given in self._folders for folder in runs_in(given)}
        parent = os.path.commonpath([folder.parent for folder in folders])
        known = {(run.folder, run.name): run for run in self.runs}
        changes = [run.refresh() for run in self.runs]
        names = {folder: str(folder.relative_to(parent)) for folder in folders}
        self.runs = [known.get((folder, name)) or Run(folders[folder], name) for folder, name in names.items()]
        return any(changes) or self.runs != list(known.values())

    def render(self, *, reloads: bool = False) -> bytes:
        groups, rows = by_seed(self.runs), KEPT
        while len(page := _render(groups, rows)) > MAX_BYTES and rows > 1:
            rows = rows * 2 // 3
        return page if reloads else without_reloading(page)

    def write(self, page: bytes) -> None:
        own = self.path.with_name(f".report-{os.getpid()}.html")  # A sweep and its watcher may write at once.
        try:
            with storage.replacing(own) as scratch:
                scratch.write_bytes(page)
            own.replace(self.path)
        except OSError as error:
            raise UsageError(f"Cannot write {self.path}: {error.strerror}.") from None


def without_reloading(page: bytes) -> bytes:
    return page.replace(_RELOADING, b'<html lang="en">', 1)


def runs_in(folder: Path) -> list[Path]:
    """Returns the runs of a sweep that have begun, or else the folder itself."""
    seeds = (path for pattern in ("seed-*", "*/seed-*") for path in folder.glob(pattern))
    found = sorted(filter(has_begun, seeds))
    return found if found and not (folder / "metrics.jsonl").exists() else [folder]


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
        now=time.strftime("%d %b %H:%M:%S %Z"),
        losses=[name for name in ("loss", "accuracy") if any(f"eval/{name}" in run.curves for run in runs)],
        charts=charts.curve_charts(groups, points=max(50, 3 * rows)),
        time_bars=charts.time_bars(groups),
        style=(assets / "page.css").read_text(encoding="utf-8"),
        scripts=[get_plotlyjs(), (assets / "page.js").read_text(encoding="utf-8")],
    )
    # A completion that was cut inside a character can hold half a surrogate pair.
    return page.encode(errors="replace")


def _number(value: float) -> str:
    """Rounds to three digits. Anything smaller than float32's rounding, such as the first step's KL, is 0."""
    return f"{value:,.0f}" if abs(value) >= 999.5 else f"{value if abs(value) > 1e-7 else 0:.3g}"


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.2g} s" if seconds < 10 else f"{seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{seconds / 60:.1f} min"
