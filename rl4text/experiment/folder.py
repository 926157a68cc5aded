"""A run's folder. docs/runs.md describes its files."""

import contextlib
import glob
import itertools
import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock, Timeout

from rl4text.algorithms import ranks
from rl4text.errors import UsageError
from rl4text.experiment import yaml_file
from rl4text.support import storage
from rl4text.support.settings import Key, SettingError

if TYPE_CHECKING:
    from rl4text.algorithms.rollouts import Rollouts

_OURS = ("config.yaml", "metrics.jsonl", "rollouts", "evaluations", "checkpoints", "model", "adapter")
_BY_STEP = {"rollouts": ".jsonl", "evaluations": ".jsonl", "checkpoints": ""}
_LEFTOVER = re.compile(r"\.(\d+(\.jsonl)?|model|adapter|config\.yaml|metrics\.jsonl)\.(partial|removed)")

_MAY_CHANGE = {
    "run": "iterations epochs output eval_every save_every dump_rollouts max_failure_rate tensorboard callbacks",
    "env": "n_workers timeout tool_timeout backend address cpus_per_worker gpus_per_worker runtime_env dispatch_size",
    "model": "device gradient_checkpointing",
    "algorithm": "micro_batch_size",
    "sampling": "max_batch",
    "rewards": "timeout concurrency",
    "data": "train",  # The samples are compared instead, so their file may move.
}
"""On resume, by section. `metrics` may change too."""


class RunFolder:
    """Under torchrun the first rank holds the lock and writes. On the others, writing does nothing."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._metrics = path / "metrics.jsonl"
        self._best: tuple[float, int] | None = None

    @classmethod
    @contextlib.contextmanager
    def claim(cls, output: str | None, name: str, *, resume: bool) -> Iterator["RunFolder"]:
        """Locks the folder. Without `output` it is the next free `runs/NAME[-N]`, or on resume the last used."""
        with contextlib.ExitStack() as held:
            yield cls(ranks.from_first(lambda: held.enter_context(cls._lock(output, name, resume))))

    @classmethod
    @contextlib.contextmanager
    def _lock(cls, output: str | None, name: str, resume: bool) -> Iterator[Path]:
        for path in [Path(output)] if output else _default_paths(name, resume):
            try:
                path.mkdir(parents=True, exist_ok=True)
                lock = FileLock(path / ".lock").acquire(blocking=False)
            except Timeout:
                continue
            except OSError as error:
                raise SettingError(["run", "output"], f"{{key}} {path} cannot be written: {error.strerror}.") from None
            with lock:
                cls(path).check_free(resume=resume)
                yield path
            return
        raise UsageError(f"{path} is in use by a run that is still going. Choose another run.output.")

    def check_free(self, *, resume: bool) -> None:
        if _holds_run(self.path) and not (resume and (self.path / "config.yaml").exists()):
            raise UsageError(f"{self.path} holds another run. Go on with it by --resume, or choose another run.output.")
        if self.last_saved is None and (self.path / "model").exists():
            raise UsageError(f"{self.path} has a trained model, but its checkpoints are gone, so it cannot be resumed.")

    @ranks.first_only
    def check_config(self, config: Mapping[str, Any]) -> None:
        """Refuses a config that differs from the folder's in a way that would spoil the run."""
        if (self.path / "config.yaml").exists():
            saved, _ = yaml_file.read(self.path / "config.yaml")
            for key, before, now in differences(saved if isinstance(saved, dict) else {}, config):
                names = [part for part in key if isinstance(part, str)]
                if names[0] != "metrics" and (names[1:] or [""])[0] not in _MAY_CHANGE.get(names[0], "").split():
                    problem = f"was {before!r} in the run at {self.path}, and cannot become {now!r} on resume."
                    raise SettingError(key, f"{{key}} {problem} To start anew, choose another run.output.")

    @ranks.first_only
    def write_config(self, config: Mapping[str, Any]) -> None:
        with storage.replacing(self.path / "config.yaml") as scratch:
            scratch.write_text(yaml_file.dump(config), encoding="utf-8")

    @ranks.first_only
    def record(self, metrics: Mapping[str, Any]) -> None:
        with self._metrics.open("a", encoding="utf-8") as file:
            file.write(storage.json_line(metrics) + "\n")
            file.flush()
            os.fsync(file.fileno())
        self._note_best(metrics)

    def history(self) -> list[dict[str, Any]]:
        """The metrics so far. A kill may have left half a line after the last newline."""
        lines = self._metrics.read_bytes().split(b"\n")[:-1] if self._metrics.exists() else []
        try:
            return [json.loads(line) for line in lines if line.strip()]
        except ValueError as error:
            raise UsageError(f"{self._metrics} is damaged: {error}") from None

    @ranks.first_only
    def amend(self, figures: Mapping[str, Any]) -> None:
        """Adds to the last step's metrics."""
        *earlier, last = self.history()
        self._rewrite([*earlier, last | dict(figures)])

    @ranks.first_only
    def dump(self, kind: str, step: int, rollouts: "Rollouts") -> None:
        with storage.replacing(self.path / kind / f"{step}.jsonl") as scratch:
            scratch.write_text(
                "".join(storage.json_line(row) + "\n" for row in _rows(rollouts, step)), encoding="utf-8"
            )

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / str(step)

    @property
    def last_saved(self) -> int | None:
        return max(self._steps("checkpoints"), default=None)

    @property
    def best_step(self) -> int | None:
        """The first with the highest `eval/reward` since training began."""
        return None if self._best is None else self._best[1]

    @ranks.first_only
    def prune(self) -> None:
        """Keeps the last checkpoint and the best."""
        for step in self._steps("checkpoints").keys() - {self.last_saved, self.best_step}:
            storage.remove(self.checkpoint(step))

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
        self._rewrite([metrics for metrics in self.history() if metrics["step"] <= last])
        self.prune()

    def _rewrite(self, history: list[dict[str, Any]]) -> None:
        with storage.replacing(self._metrics) as scratch:
            scratch.write_text("".join(storage.json_line(metrics) + "\n" for metrics in history), encoding="utf-8")
        for metrics in history:
            self._note_best(metrics)

    def _note_best(self, metrics: Mapping[str, Any]) -> None:
        reward = metrics.get("eval/reward")
        if metrics["step"] > 0 and reward is not None and (self._best is None or reward > self._best[0]):
            self._best = reward, metrics["step"]

    def _steps(self, kind: str) -> dict[int, Path]:
        paths = (path for path in self.path.glob(f"{kind}/*") if path.suffix == _BY_STEP[kind])
        return {int(path.stem): path for path in paths if path.stem.isdecimal()}


def _holds_run(path: Path) -> bool:
    return any((path / name).exists() for name in _OURS)


def _default_paths(name: str, resume: bool) -> Iterator[Path]:
    def numbered(number: int) -> Path:
        return Path("runs", name if number == 1 else f"{name}-{number}").absolute()

    endings = (path.name.removeprefix(f"{name}-") for path in Path("runs").glob(f"{glob.escape(name)}-*"))
    last = max((n for n in [1, *map(int, filter(str.isdecimal, endings))] if _holds_run(numbered(n))), default=0)
    return iter([numbered(max(last, 1))]) if resume else map(numbered, itertools.count(last + 1))


def differences(before: Any, now: Any, key: Key = ()) -> Iterator[tuple[Key, Any, Any]]:
    """Each key at which two configs differ, with both its values."""
    if isinstance(before, Mapping) and isinstance(now, Mapping):
        for name in {**before, **now}:
            yield from differences(before.get(name), now.get(name), (*key, name))
    elif isinstance(before, list) and isinstance(now, list) and len(before) == len(now):
        for index, pair in enumerate(zip(before, now, strict=True)):
            yield from differences(*pair, (*key, index))
    elif before != now:
        yield key, before, now


def _rows(rollouts: "Rollouts", step: int) -> Iterator[dict[str, Any]]:
    for completion, score, length in zip(
        rollouts.completions, rollouts.scores, rollouts.length_B.tolist(), strict=True
    ):
        optional = {"meta": completion.sample.meta, "messages": completion.messages, "state": completion.state}
        yield {
            "input": completion.sample.prompt_text,
            "output": completion.text,
            "gts": completion.sample.ground_truth,
            "score": score.value,
            "step": step,
            "id": completion.sample.id,
            "error": score.error,
            "extras": score.extras,
            "length": length,
            "finished": completion.finished,
            **{name: value for name, value in optional.items() if value},
            **({} if completion.plain_text in (None, completion.text) else {"plain_output": completion.plain_text}),
        }
