"""A run's folder. docs/runs.md describes its files."""

import contextlib
import functools
import glob
import itertools
import json
import logging
import operator
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from filelock import FileLock, Timeout

from rl4text.data.chats.by_default import ShownAsChat
from rl4text.errors import RunError, UsageError
from rl4text.experiment.config import yaml_file
from rl4text.experiment.folder.origin import ORIGIN, TRAINED, USED_CONFIG, Origin, Stored
from rl4text.experiment.folder.ranking import Ranking
from rl4text.models.weights.folders import BASES
from rl4text.parallel import ranks
from rl4text.support import storage
from rl4text.support.settings import SettingError

if TYPE_CHECKING:
    from rl4text.models.rollouts import Rollouts

CHANGES, _METRICS, _PENDING = "changes.jsonl", "metrics.jsonl", ".pending.jsonl"
_OURS = ("config.yaml", "metrics.jsonl", "rollouts", "checkpoints", "model", "adapter")
_BY_STEP = {"rollouts": ".jsonl", "evaluations": ".jsonl", "checkpoints": ""}
_LEFTOVER = re.compile(r"\.(\d+(\.jsonl)?|model|adapter|config\.yaml|metrics\.jsonl)\.(partial|removed)")


class RunFolder:
    """Under torchrun the first rank holds the lock and writes. On the others, writing does nothing."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @classmethod
    @contextlib.contextmanager
    def claim(cls, output: str | None, name: str, *, resume: bool) -> Iterator["RunFolder"]:
        """Locks the folder. Without `output` it is the next free `runs/NAME[-N]`, or on resume the last used."""
        with contextlib.ExitStack() as held:
            yield cls(ranks.from_first(lambda: held.enter_context(cls._lock(output, name, resume))))

    @classmethod
    def to_resume(cls, output: str | None, name: str) -> "RunFolder":
        """The one that `claim` would resume, without its lock."""
        return cls(Path(output) if output else next(_default_paths(name, resume=True)))

    @classmethod
    @contextlib.contextmanager
    def _lock(cls, output: str | None, name: str, resume: bool) -> Iterator[Path]:
        for path in [Path(output)] if output else _default_paths(name, resume):
            made = [folder for folder in (path, *path.parents) if not os.path.lexists(folder)]
            try:
                path.mkdir(parents=True, exist_ok=True)
                lock = FileLock(path / ".lock").acquire(timeout=0.2)  # `is_running` holds it for a moment.
            except Timeout:
                continue
            except OSError as error:
                raise SettingError(["run", "output"], f"{{key}} {path} cannot be written: {error.strerror}.") from None
            try:
                with lock:
                    cls(path).check_free(resume=resume)
                    yield path
            finally:
                if made and not _holds_run(path):  # It was refused before it began.
                    with contextlib.suppress(OSError):
                        storage.remove(path / BASES)
                        storage.remove(path / ".lock")
                        for folder in made:
                            folder.rmdir()
            return
        raise UsageError(f"{path} is in use by a run that is still going. Choose another run.output.")

    def check_free(self, *, resume: bool) -> None:
        if _holds_run(self.path) and not (resume and (self.path / "config.yaml").exists()):
            raise UsageError(f"{self.path} holds another run. Go on with it by --resume, or choose another run.output.")
        if self.last_saved is None and (self.path / "model").exists():
            raise UsageError(f"{self.path} has a trained model, but its checkpoints are gone, so it cannot be resumed.")

    def saved_config(self) -> dict[str, Any] | None:
        return stored.config if (stored := Stored.read(self.path)) else None

    def write_origin(self, origin: Origin, trained: np.ndarray) -> None:
        self.write(TRAINED, trained.tofile)
        self._write_lines(ORIGIN, [origin.model_dump()])

    @ranks.first_only
    def write(self, name: str, fill: Callable[[Path], object], *, synced: bool = True) -> None:
        """Writes a file or a folder, whole or not at all. `fill` writes it at the path that it is given."""
        with _explaining(self.path / name), storage.replacing(self.path / name, synced=synced) as scratch:
            fill(scratch)

    def write_config(self, config: Mapping[str, Any]) -> None:
        for name in "config.yaml", USED_CONFIG:
            self.write(name, lambda file: file.write_text(yaml_file.dump(config), encoding="utf-8"))

    def dump(self, kind: str, step: int, rollouts: "Rollouts") -> None:
        """Writes a step's completions. Those of training do not wait for the disk: see `sync`."""
        self._write_lines(f"{kind}/{step}.jsonl", _rows(rollouts, step), synced=kind != "rollouts")

    def dump_apart(self, rollouts: "Rollouts", tools: Any) -> Path:
        """Writes an evaluation that is of no step of a run, under the next free number, and returns its path."""
        paths = (self.path / f"evaluations/eval-{number}.jsonl" for number in itertools.count(1))
        path = ranks.from_first(lambda: next(itertools.filterfalse(Path.exists, paths)))
        self._write_lines(
            f"evaluations/{path.name}", (row | ({"tools": tools} if tools else {}) for row in _rows(rollouts, None))
        )
        return path

    @ranks.first_only
    def append(self, name: str, line: Mapping[str, Any], *, synced: bool = True) -> None:
        with _explaining(self.path / name), (self.path / name).open("a", encoding="utf-8") as file:
            file.write(storage.json_line(line) + "\n")
        if synced:
            self._sync(name)

    @ranks.first_only
    def sync(self, steps: Iterable[int]) -> None:
        """Waits until the metrics and these steps' dumps are on the disk, as they must be before their checkpoint.

        Until then a power cut may damage them, but resume would drop them anyway.
        """
        for name in _METRICS, *(f"rollouts/{step}.jsonl" for step in steps), "rollouts", ".":
            self._sync(name)

    @ranks.first_only
    def record(self, metrics: Mapping[str, Any], *, pending: bool = False) -> None:
        """A `pending` line waits beside the others for `complete`, so that `metrics.jsonl` need only grow."""
        if pending:
            self._write_lines(_PENDING, [metrics])
        else:
            self.append(_METRICS, metrics, synced=False)
            self.ranking.note(metrics)

    @ranks.first_only
    def complete(self, figures: Mapping[str, Any]) -> None:
        """Adds to the last step's metrics."""
        if pending := self._read_lines(_PENDING):
            self.record(pending[0] | dict(figures))
            self._sync(_METRICS)
            storage.remove(self.path / _PENDING)
        elif figures:
            *earlier, last = self.history()
            self._rewrite([*earlier, last | dict(figures)])

    def history(self) -> list[dict[str, Any]]:
        """The metrics so far, with any line that is pending."""
        lines = self._read_lines(_METRICS)
        return lines + [line for line in self._read_lines(_PENDING) if not lines or line["step"] > lines[-1]["step"]]

    def metrics_by_step(self) -> dict[int, dict[str, Any]]:
        return {line["step"]: line for line in self.history()}

    def changes(self) -> list[dict[str, Any]]:
        return self._read_lines(CHANGES)

    @functools.cached_property
    def ranking(self) -> Ranking:
        return Ranking(self.path / "evaluations", self.history(), self.changes())

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / str(step)

    @property
    def saved_steps(self) -> list[int]:
        return sorted(self._steps("checkpoints"))

    @property
    def last_saved(self) -> int | None:
        return max(self.saved_steps, default=None)

    @ranks.first_only
    def prune(self, keep: int | Literal["all"], is_regular: Callable[[int], bool], best: Iterable[int]) -> None:
        """Keeps the `best` checkpoints, the last, and `keep` - 1 before it: regular ones before those of a stop."""
        earlier = self.saved_steps[:-1]
        spares = sorted(filter(None, earlier), key=lambda step: (is_regular(step), step), reverse=True)
        for step in set(earlier) - {*(spares if keep == "all" else spares[: keep - 1]), *best}:
            storage.remove(self.checkpoint(step))

    def set_aside(self, path: Path) -> Path:
        """Moves a checkpoint or a model that is of no use out of the way, and returns its new place."""
        place = self.path / "unusable" / path.name
        storage.remove(place)
        place.parent.mkdir(exist_ok=True)
        return path.rename(place)

    @ranks.first_only
    def cut_back(self, step: int | None) -> None:
        """Forgets all that was written after `step`, or all of it, and whatever a kill left half done."""
        last = -1 if step is None else step
        for kind in "rollouts", "evaluations":
            for later in [path for number, path in self._steps(kind).items() if number > last]:
                storage.remove(later)
        for leftover in [
            *self.path.glob(".*.*"),
            *(path for kind in _BY_STEP for path in self.path.glob(f"{kind}/.*")),
        ]:
            if _LEFTOVER.fullmatch(leftover.name):
                storage.remove(leftover)
        if changes := self.changes():  # They now hold from here.
            limits = {"step": step or 0, "evaluated_until": last}
            moved = (line | {key: min(line[key], limits[key]) for key in limits if key in line} for line in changes)
            self._write_lines(CHANGES, moved)
        self._rewrite([metrics for metrics in self.history() if metrics["step"] <= last])

    def _rewrite(self, history: list[dict[str, Any]]) -> None:
        self._write_lines(_METRICS, history)
        storage.remove(self.path / _PENDING)
        vars(self).pop("ranking", None)

    def _sync(self, name: str) -> None:
        with _explaining(self.path / name), contextlib.suppress(FileNotFoundError):  # Dumps are optional.
            storage.sync(self.path / name)

    def _write_lines(self, name: str, lines: Iterable[Mapping[str, Any]], *, synced: bool = True) -> None:
        def write(path: Path) -> None:
            with path.open("w", encoding="utf-8") as file:
                file.writelines(storage.json_line(line) + "\n" for line in lines)

        self.write(name, write, synced=synced)

    def _read_lines(self, name: str) -> list[dict[str, Any]]:
        """A kill may have left half a line after the last newline."""
        file = self.path / name
        lines = file.read_bytes().split(b"\n")[:-1] if file.exists() else []
        whole = []
        for line in filter(bytes.strip, lines):
            try:
                operator.index((found := json.loads(line.decode()))["step"])
                whole.append(found)
            except (ValueError, TypeError, KeyError):
                logging.getLogger("rl4text").warning("A line of %s is damaged, and is left out.", file)
        return whole

    def _steps(self, kind: str) -> dict[int, Path]:
        paths = (path for path in self.path.glob(f"{kind}/*") if path.suffix == _BY_STEP[kind])
        return {int(path.stem): path for path in paths if path.stem.isdecimal()}


def _holds_run(path: Path) -> bool:
    return any((path / name).exists() for name in _OURS) or any(path.glob("evaluations/[0-9]*"))


def _default_paths(name: str, resume: bool) -> Iterator[Path]:
    def numbered(number: int) -> Path:
        return Path("runs", name if number == 1 else f"{name}-{number}").absolute()

    endings = (path.name.removeprefix(f"{name}-") for path in Path("runs").glob(f"{glob.escape(name)}-*"))
    last = max((n for n in [1, *map(int, filter(str.isdecimal, endings))] if _holds_run(numbered(n))), default=0)
    return iter([numbered(max(last, 1))]) if resume else map(numbered, itertools.count(last + 1))


@contextlib.contextmanager
def _explaining(path: Path) -> Iterator[None]:
    """transformers, tokenizers and safetensors each have an exception of their own for a full disk."""
    try:
        yield
    except Exception as error:
        raise RunError(f"Cannot write {path}: {error}. Mend that, and go on with --resume.") from error


def _rows(rollouts: "Rollouts", step: int | None) -> Iterator[dict[str, Any]]:
    columns = rollouts.completions, rollouts.scores, rollouts.length_B.tolist(), rollouts.return_B.tolist()
    for completion, score, length, total in zip(*columns, strict=True):
        optional = {"meta": completion.sample.meta, "messages": completion.messages, "state": completion.state}
        optional["conversations"] = [conversation._asdict() for conversation in completion.conversations]
        yield {
            "input": completion.sample.prompt_text,
            "output": completion.text,
            "gts": completion.sample.ground_truth,
            "score": score.value,
            "return": None
            if score.value is None
            else float(f"{total:.7g}"),  # The environment's pay has float32's digits.
            "step": step,
            "id": completion.sample.id,
            "error": score.error,
            "extras": score.extras,
            "length": length,
            "finished": completion.finished,
            **{name: value for name, value in optional.items() if value},
            **({} if completion.plain_text in (None, completion.text) else {"plain_output": completion.plain_text}),
            **({} if completion.reasoning_starts is None else {"reasoning_starts": list(completion.reasoning_starts)}),
            **({"text_prompt": True} if isinstance(completion.sample.prompt, ShownAsChat) else {}),
            **({} if completion.episode_text is None else {"episode_text": completion.episode_text}),
            **({} if completion.result is None else {"result": completion.result}),
        }
