"""Expands a sweep's arguments into runs, and checks them all before any is trained."""

import functools
import hashlib
import itertools
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rl4text.errors import UsageError, printable
from rl4text.experiment.config import changes, yaml_file
from rl4text.experiment.config.source import ConfigSource, key_and_value
from rl4text.experiment.folder.bases import base_name
from rl4text.experiment.folder.origin import Stored
from rl4text.experiment.folder.run_folder import RunFolder
from rl4text.experiment.run.display import say
from rl4text.experiment.sweep.unused import unused_keys, without
from rl4text.support.settings import SettingError

MOST_RUNS = 1000
_LONGEST_NAME = 120
_START_ANEW = "Delete that folder, or choose another run.output."


@dataclass
class SweepRun:
    config: str
    overrides: list[str]
    left_out: list[str]
    """The dotted keys that this run's algorithm does not take."""
    first_seed: str | None = None
    """The folder of the same combination's first run, whose defaults the other seeds share."""

    @functools.cached_property
    def _given(self) -> ConfigSource:
        return ConfigSource(self.config, self.overrides, adapt=lambda tree: without(tree, self.left_out))

    @property
    def source(self) -> ConfigSource:
        first = Stored.read(Path(self.first_seed)) if self.first_seed and not Stored.read(self.folder) else None
        return self._given.with_defaults(first.origin.defaults) if first else self._given

    @property
    def folder(self) -> Path:
        return Path(str(self._given.output))

    @property
    def is_finished(self) -> bool:
        if not self._marker.exists() or (stored := Stored.read(self.folder)) is None:
            return False
        source = self.source.continuing(stored)
        return not any(changes.all_of(stored.config, source.as_saved(), source.config))

    @property
    def is_as_planned(self) -> bool:
        """Whether the config file is unchanged since planning. The run's process will read it again."""
        try:
            return replace(self)._given.tree == self._given.tree
        except UsageError:
            return False

    def mark(self, *, finished: bool) -> None:
        self._marker.touch() if finished else self._marker.unlink(missing_ok=True)

    def check_folder(self) -> None:
        """Refuses any change to a started run's config. Resume allows some, but they would spoil the comparison."""
        folder = RunFolder(self.folder)
        folder.check_free(resume=True)
        if (stored := Stored.read(self.folder)) is None:
            self.source.for_checks().as_saved()
            return
        source = self.source.continuing(stored)
        with source.locating_errors():
            changed = changes.allowed(stored.config, source.as_saved(), source.config, folder.path)
            for key, before, now in changed if folder.last_saved else ():
                problem = f"was {before!r} in the run at {folder.path}, and a sweep cannot make it {now!r} halfway."
                raise SettingError(key, f"{{key}} {problem} {_START_ANEW}")

    def check_inputs(self) -> None:
        """Refuses to add runs to the sweep if the files or models that this run trained on have changed."""
        if not RunFolder(self.folder).last_saved or (stored := Stored.read(self.folder)) is None:
            return
        now = {path: base_name(Path(path), key[-1]) for key, path in self.source.models.items()}
        bases = [path for path, name in stored.origin.bases.items() if now.get(path) not in (None, name)]
        for path in [*stored.origin.changed_files(), *bases]:
            problem = (
                f"has changed since the run at {self.folder} used it, so new runs could not be compared with that."
            )
            raise UsageError(f"{path} {problem} {_START_ANEW}")
        stored.origin.check_weights(stored.config)

    @property
    def _marker(self) -> Path:
        return self.folder / ".finished"


def plan_sweep(config: str, arguments: Sequence[str], n_seeds: int | None) -> tuple[Path, list[SweepRun]]:
    """Returns the sweep's folder and runs. Every combination gets its first seed before any gets its second."""
    given = [(argument.partition("=")[0], argument) for argument in arguments]
    axes = {key: values for key, argument in given if (values := _values(argument)) is not None}
    seeds = axes.pop("run.seed", None)
    _check_axes([key for key, _ in given], axes, seeds_twice=seeds is not None and n_seeds is not None)
    if (count := math.prod(map(len, axes.values())) * (len(seeds) if seeds else n_seeds or 1)) > MOST_RUNS:
        raise UsageError(f"A sweep may have at most {MOST_RUNS:,} runs, and this would have {count:,}.")
    choices = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    fixed = [(key, argument) for key, argument in given if key != "run.seed" or seeds is None]
    lines = [[f"{key}={json.dumps(each[key])}" if key in each else text for key, text in fixed] for each in choices]
    bases = [SweepRun(config, line, keys) for line, keys in zip(lines, unused_keys(config, lines), strict=True)]

    first = bases[0].source.for_checks()
    root = Path(first.config.run.output or Path("runs", f"{first.name}-sweep")).absolute()
    if (root / "metrics.jsonl").exists():
        raise UsageError(f"{root} holds a single run. Give the sweep a folder of its own, with run.output=FOLDER.")
    for note in dict.fromkeys(_notes(bases)):
        say(printable(note))
    # Combinations that differ only in a key that is left out become one run.
    by_name = {_name(choice, base.left_out): base for choice, base in zip(choices, bases, strict=True)}
    jobs = []
    for seed in seeds or range(first.config.run.seed, first.config.run.seed + (n_seeds or 1)):
        for name, base in by_name.items():
            own = [f"run.seed={json.dumps(seed)}", f"run.output={root / name / f'seed-{seed}'}"]
            first_seed = min((str(file.parent) for file in (root / name).glob("seed-*/config.yaml")), default=None)
            jobs.append(SweepRun(config, [*base.overrides, *own], base.left_out, first_seed))
            jobs[-1].check_folder()
    for job in jobs if not all(job.is_finished for job in jobs) else ():
        job.check_inputs()
    return root, jobs


def _values(argument: str) -> list[Any] | None:
    """Returns the values of `key=[a,b]`, or None for a plain override. Unlike in JSON, texts need no quotes."""
    key, value = key_and_value(argument)
    text = argument.partition("=")[2].strip()
    if not isinstance(value, list):
        if not text.startswith("[") or ("]" in text and not text.endswith("]")):
            return None
        try:
            value = yaml_file.load_within_limits(Path(key), text)
        except UsageError:
            example = f"""'{key}=["a", "b"]'"""
            raise UsageError(
                f"{argument} is no list of values. Put it in quotes, and each text too: {example}"
            ) from None
    if not value:
        raise UsageError(f"{argument} has no value to try. For an empty list, write {key}=[[]].")
    return list({json.dumps(item): item for item in value}.values())


def _check_axes(keys: Sequence[str], axes: Mapping[str, Any], *, seeds_twice: bool) -> None:
    if seeds_twice:
        raise UsageError("--seeds and run.seed=[...] both give the seeds. Keep only one.")
    for key in axes:
        if key in ("run", "run.output"):
            raise UsageError(f"{key} cannot be swept, as run.output is the one folder that holds all the runs.")
        if keys.count(key) > 1:
            raise UsageError(f"{key} is given twice. Put all its values in one list.")


def _notes(jobs: Sequence[SweepRun]) -> Iterator[str]:
    for job in jobs:
        if job.left_out:
            name = job.source.for_checks().config.algorithm.display_name
            yield f"Left out for {name}, to which it does not apply: {', '.join(job.left_out)}."


def _name(choice: Mapping[str, Any], left_out: Sequence[str]) -> str:
    """Names a combination's folder. The name is stable when values are added or keys are reordered."""
    used = sorted(key for key in choice if not any(f"{key}.".startswith(f"{gone}.") for gone in left_out))
    exact = ",".join(f"{key}={_spelt(choice[key])}" for key in used)
    safe = re.sub(r"[^\w.,=+-]+", "_", exact, flags=re.ASCII)[:_LONGEST_NAME]
    return exact if safe == exact else f"{safe.rstrip('_')}-{hashlib.sha256(exact.encode()).hexdigest()[:6]}"


def _spelt(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", "="), sort_keys=True)
