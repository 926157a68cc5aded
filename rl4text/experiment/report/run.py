"""A run's folder, reduced to what a report needs."""

import re
from pathlib import Path
from typing import Any, Literal

from rl4text.errors import UsageError
from rl4text.experiment.config.changes import sections_of_sources
from rl4text.experiment.config.paths import edit_texts
from rl4text.experiment.config.shareable import secrets_in
from rl4text.experiment.evaluation.against_start import against_start
from rl4text.experiment.evaluation.standard_error import STDERR, Figure
from rl4text.experiment.folder.run_folder import RunFolder
from rl4text.experiment.report.curves import Curve, read_curves
from rl4text.experiment.report.dumps import Dumps
from rl4text.experiment.report.excerpts import excerpt
from rl4text.experiment.report.files import read_config, read_origin, stamp
from rl4text.experiment.run.progress import RunProgress, is_running
from rl4text.models.weights.folders import BASES
from rl4text.support.settings import listed

DIVERSITY = "report/diversity"
"""The one curve that comes from the dumps and not from `metrics.jsonl`."""


def has_begun(folder: Path) -> bool:
    """Whether the folder is a run's. One that is still loading its model has only its lock."""
    return (folder / "metrics.jsonl").is_file() or is_running(folder)


class Run:
    """What the folder held at the last `refresh`. `name` is what the page calls the run."""

    def __init__(self, folder: Path, name: str) -> None:
        if not has_begun(folder):
            raise UsageError(f"{folder} is not a run's folder: it has no metrics.jsonl. Give the run's run.output.")
        self.name, self.folder = name, folder.resolve()
        self.training, self.held_out = Dumps(folder / "rollouts"), Dumps(folder / "evaluations")
        self._stamps: list[object] = []
        self.refresh()

    def refresh(self) -> bool:
        """Reads what has changed, and returns whether anything has."""
        folder = self.folder
        # This comes first: once a run has ended, the files that are read after it are complete.
        self._is_running, self._progress = is_running(folder), RunProgress.read(folder)
        names = "metrics.jsonl", "config.yaml", "rollouts", "evaluations"
        stamps: list[object] = [self._is_running, self._progress, *(stamp(folder / name) for name in names)]
        if stamps == self._stamps:
            return False
        config_text, self._config = read_config(folder / "config.yaml")
        self.config_text = excerpt(config_text, 20_000)
        self.curves = read_curves(folder / "metrics.jsonl")
        self.origin = read_origin(folder)
        secrets = sorted({text for text in secrets_in(self._config) if len(text) >= 6}, key=len, reverse=True)
        self.training, self.held_out = self.training.updated(secrets), self.held_out.updated(secrets)
        if self.dumps.diversity:
            self.curves[DIVERSITY] = self.dumps.diversity
        self._stamps = stamps
        return True

    @property
    def dumps(self) -> Dumps:
        """The source of the best, worst and failed completions."""
        return self.training if self.training.examples.count else self.held_out

    @property
    def total(self) -> int | None:
        """The run's number of iterations. Without a progress file it is `run.iterations`, which may not be set."""
        total = self._progress.total if self._progress else self.setting("run", "iterations")
        return total if isinstance(total, int) else None

    @property
    def state(self) -> Literal["running", "finished", "stopped", "ended"]:
        """The state is `ended` for an earlier release's run of unknown length, which may have finished or stopped."""
        if self._is_running:
            return "running"
        if self._progress is not None:
            return "finished" if self._progress.is_finished else "stopped"
        if self.total is None:
            return "ended" if self.iterations else "stopped"
        return "finished" if self.iterations >= self.total else "stopped"

    @property
    def seconds_left(self) -> float | None:
        return self._progress.seconds_left if self._is_running and self._progress else None

    def evaluation(self, position: int, key: str) -> Figure:
        """Returns the figure of `key` at a position of its curve, such as -1 for the last."""
        return Figure.of(self._evaluated_at(self.curves[key].steps[position]), key)

    @property
    def verdicts(self) -> dict[str, str]:
        """How the last evaluation compares with the start."""
        last = max((curve.steps[-1] for key, curve in self.curves.items() if key.startswith("eval/")), default=0)
        return against_start(RunFolder(self.folder), self._evaluated_at(0), self._evaluated_at(last))

    @property
    def held_out_error(self) -> Curve:
        """The standard error of the held-out reward. An old run did not record it, so its dumps stand in."""
        return self.curves.get(f"eval/reward{STDERR}") or self.held_out.standard_error

    def _evaluated_at(self, step: float) -> dict[str, Any]:
        figures = {key: curve.at(step) for key, curve in self.curves.items() if key.startswith("eval/")}
        return {"step": int(step), **figures}

    def setting(self, section: str, key: str) -> Any:
        """A value of the config, or None."""
        values = self._config.get(section)
        return values.get(key) if isinstance(values, dict) else None

    def differs_only_by_seed(self, other: "Run") -> bool:
        seeds = {self.setting("run", "seed"), other.setting("run", "seed")}
        return len(seeds - {None}) == 2 and self._unseeded == other._unseeded and self._has_code_of(other)

    def measures_as(self, other: "Run", metric: str) -> bool:
        """Whether the metric means the same in both runs: the same rewards or loss, code and held-out prompts."""
        questions = {run.origin.samples.get("questions") for run in (self, other)}
        if metric.startswith("eval/") and len(questions) > 1:
            return False
        if metric.endswith("loss"):
            return self.setting("algorithm", "id") == other.setting("algorithm", "id")
        return not metric.endswith(("reward", "reward/mean")) or (
            self._rewards == other._rewards and self._has_code_of(other)
        )

    def _has_code_of(self, other: "Run") -> bool:
        return all(other.origin.code.get(file, digest) == digest for file, digest in self.origin.code.items())

    @property
    def _rewards(self) -> list[Any]:
        """Without the folders of their files, as each run has its own copy of a reward model."""
        data = self._config.get("data") or {}
        own = [
            entry
            for side in ("train", "eval")
            for some in sections_of_sources(data.get(side), "rewards")
            for entry in some
        ]
        entries = edit_texts(
            [*listed(self._config.get("rewards") or []), *own], lambda _, text: re.sub("^/.*/", "", text)
        )
        keys = "id", "args", "weight", "when"
        return [[entry.get(key) for key in keys] if isinstance(entry, dict) else entry for entry in entries]

    @property
    def _unseeded(self) -> dict[str, Any]:
        config = edit_texts(self._config, lambda _, text: re.sub(f"^/.*/{BASES}/", "", text))
        return config | {"run": config["run"] | {"seed": None, "output": None}}

    @property
    def model(self) -> str:
        model = self._config.get("model")
        return model if isinstance(model, str) else self.setting("model", "name") or ""

    @property
    def iterations(self) -> int:
        return int(self.curves["step"].values[-1]) if "step" in self.curves else 0

    def seconds(self, phase: str) -> float:
        """The total of `time/<phase>`."""
        curve = self.curves.get(f"time/{phase}")
        return sum(curve.values) if curve else 0.0
