"""A run's folder, read by commands that use its model. None of the user's code is loaded."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rl4text.algorithms.registry import BUILT_IN, DEFAULT_ID
from rl4text.errors import UsageError
from rl4text.experiment.folder import RunFolder
from rl4text.types import Sample, content_text


class SavedRun:
    def __init__(self, path: Path) -> None:
        self.folder = RunFolder(path)
        if not (is_run(path) and (config := self.folder.saved_config())):
            raise UsageError(f"{path} is not a run's folder, with config.yaml and metrics.jsonl. Give its run.output.")
        self.config = config
        self.folder.read_evaluations()

    def keys(self, section: str, *names: str) -> dict[str, Any]:
        """Those of a section's keys that the config has."""
        given = self.config.get(section)
        return {name: given[name] for name in names if name in given} if isinstance(given, Mapping) else {}

    @property
    def algorithm_id(self) -> str:
        return self.keys("algorithm", "id").get("id", DEFAULT_ID)

    @property
    def writes_text(self) -> bool:
        return self.algorithm_id not in BUILT_IN or BUILT_IN[self.algorithm_id].writes_text

    @property
    def has_current_model(self) -> bool:
        """`model/` is written when a run stops, so it is absent or behind in one that is still going or was killed."""
        model, last = self.folder.path / "model", self.folder.last_saved
        return model.exists() and (not last or model.stat().st_mtime >= self.folder.checkpoint(last).stat().st_mtime)

    def step(self, which: str) -> int:
        """A saved one: `best`, `last` or a number. Without evaluations, the last is taken for the best."""
        saved = [step for step in self.folder.saved_steps if step]
        if not saved:
            raise UsageError(f"The run in {self.folder.path} has no checkpoint of a trained model.")
        if which == "last":
            return saved[-1]
        if which == "best":
            evaluated = [step for step in saved if step in self.folder.evaluated]
            return max(evaluated, key=self.folder.merit, default=saved[-1])
        if not which.isdecimal() or int(which) not in saved:
            kept = ", ".join(map(str, saved))
            raise UsageError(f"--step should be best, last, or a step whose checkpoint is kept ({kept}), not {which}.")
        return int(which)


def is_run(path: Path) -> bool:
    return (path / "config.yaml").is_file() and (path / "metrics.jsonl").is_file()


def prompt_form(samples: Sequence[Sample]) -> dict[str, Any]:
    """The keys of `data` that make a typed text look like these prompts, where the rows and not the config say how."""
    if not samples:
        return {}
    if any(isinstance(sample.prompt, str) and not sample.images for sample in samples):
        return {"chat": False}
    systems = {_system_of(sample) for sample in samples}
    return {"chat": True} | ({"system": systems.pop()} if len(systems) == 1 and None not in systems else {})


def _system_of(sample: Sample) -> str | None:
    first = sample.prompt[0] if sample.prompt else None
    return content_text(first.get("content")) if isinstance(first, Mapping) and first.get("role") == "system" else None
