"""Shows a run as it trains: a table of its iterations, its held-out figures, and now and then a completion."""

import math
import time
from collections.abc import Iterator, Mapping
from typing import Any

from rich.console import Console
from rich.text import Text

from rl4text.experiment.evaluation.against_start import against_start
from rl4text.experiment.evaluation.standard_error import held_out_figures
from rl4text.experiment.folder.run_folder import RunFolder
from rl4text.experiment.run.display import say
from rl4text.experiment.run.progress import RunProgress
from rl4text.models.rollouts import Rollouts
from rl4text.parallel import ranks
from rl4text.training.batches import Batch
from rl4text.training.hooks import Hook

WIDTH = 80
ITERATIONS_BETWEEN_COMPLETIONS, SECONDS_BETWEEN_COMPLETIONS = 10, 30
"""Both must have passed before another completion is shown."""
_ROWS_BETWEEN_HEADINGS = 20

_COLUMNS = {
    "reward/mean": ("reward", "z.3f"),
    "loss": ("loss", "z.4f"),
    "accuracy": ("accuracy", ".3f"),
    "kl": ("KL", "z.4f"),
    "teacher_kl": ("teacher KL", "z.4f"),
    "entropy": ("entropy", ".3f"),
    "length/mean": ("length", ".1f"),
    "length/unfinished": ("cut off", ".0%"),
    "time/tokens_per_second": ("tokens/s", ",.0f"),
}
_CELL = 7


class Monitor(Hook):
    """Writes plain lines to standard error, which read the same in a terminal and in a log file.

    `show` takes each step's metrics once its evaluation is among them.
    """

    def __init__(self, folder: RunFolder, done: int, total: int) -> None:
        self.folder, self.done, self.total = folder, done, total
        self._started = time.monotonic()
        self._first = next(iter(folder.history()), None) if ranks.is_first() else None
        """The metrics from before training."""
        self._keys: set[str] = set()
        """The columns that have had a value. One stays in the table when an iteration lacks it."""
        self._heading, self._rows = "", 0
        self._completion: list[str] = []
        self._completion_step, self._completion_time = -math.inf, -math.inf
        self._note(RunProgress(total))

    @ranks.first_only
    def after_sampling(self, batch: Batch) -> None:
        is_due = time.monotonic() - self._completion_time >= SECONDS_BETWEEN_COMPLETIONS
        was_sampled = "sample" in batch.clock and len(batch.sampled)
        self._completion = list(_completion_lines(batch.sampled)) if is_due and was_sampled else []

    @ranks.first_only
    def show(self, metrics: Mapping[str, Any]) -> None:
        step, lines = metrics["step"], list[str]()
        label = f"{step:>{len(str(self.total))}}/{self.total}".rjust(len("step"))
        if step == 0:
            self._first = dict(metrics)
        if step == self.done:  # The evaluation before the first iteration says nothing of the pace.
            self._started = time.monotonic()
        if "time/iteration" in metrics:
            seconds_left = (time.monotonic() - self._started) / (step - self.done) * (self.total - step)
            self._note(RunProgress(self.total, seconds_left))
            lines += self._table_lines(label, metrics, seconds_left)
        lines += (f"{label}  {line}" for line in self._held_out_lines(metrics))
        if self._completion and step - self._completion_step >= ITERATIONS_BETWEEN_COMPLETIONS:
            lines += ["", *self._completion, ""]
            self._completion_step, self._completion_time, self._heading = step, time.monotonic(), ""
        self._completion = []
        if lines:
            say("\n".join(lines))

    def on_end(self, error: BaseException | None) -> None:
        self._note(RunProgress(self.total, is_finished=error is None))

    @ranks.first_only
    def _note(self, progress: RunProgress) -> None:
        progress.write(self.folder.path)

    def _table_lines(self, label: str, metrics: Mapping[str, Any], seconds_left: float) -> Iterator[str]:
        self._keys |= {key for key in _COLUMNS if metrics.get(key) is not None}
        if self._keys & {"reward/mean", "teacher_kl"}:  # A policy gradient's loss says nothing of its progress.
            self._keys -= {"loss", "accuracy"}
        cells = {"step": label}
        for key, (title, style) in _COLUMNS.items():
            if key in self._keys:
                cells[title] = _cell(metrics.get(key), style).rjust(max(_CELL, len(title)))
        minutes, seconds = divmod(round(seconds_left), 60)
        cells["left"] = f"{minutes // 60:2}:{minutes % 60:02}:{seconds:02}"
        gap = "  " if len("  ".join(cells.values())) <= WIDTH else " "
        heading = gap.join(title.rjust(len(cell)) for title, cell in cells.items())
        if heading != self._heading or self._rows == _ROWS_BETWEEN_HEADINGS:
            self._heading, self._rows = heading, 0
            yield heading
        self._rows += 1
        yield gap.join(cells.values())

    def _held_out_lines(self, metrics: Mapping[str, Any]) -> Iterator[str]:
        figures = held_out_figures(metrics)
        verdicts = against_start(self.folder, self._first, metrics) if figures and self._first else {}
        for name, figure in figures.items():
            if name in ("reward", "loss", "accuracy") or name.startswith("pass@"):
                yield f"held-out {name} {figure}" + (f", {verdicts[name]}" if name in verdicts else "")


def _cell(value: float | None, style: str) -> str:
    """Formats a number in the first way that fits its column."""
    if value is None:
        return "-"
    return next(text for each in (style, ".1f", ".0f", ".0e") if len(text := format(value, each)) <= _CELL)


def _completion_lines(sampled: Rollouts) -> Iterator[str]:
    """Shows the first row, which is as good as a random one, with its prompt."""
    completion, score = sampled.completions[0], sampled.scores[0]
    reward = "no reward" if score.value is None else f"reward {float(sampled.return_B[0]):z.4g}"
    yield "  Prompt:"
    yield from _quoted(completion.sample.prompt_text, 130)
    yield f"  Completion ({reward}{'' if completion.finished else ', cut off'}):"
    yield from _quoted(completion.text, 280)


def _quoted(text: str, limit: int) -> Iterator[str]:
    """Wraps the start and end of `text` behind a margin, with all that a terminal would obey written as an escape."""
    if len(text) > limit:
        text = f"{text[: limit // 2]} [...] {text[-(limit // 2) :]}"
    escaped = "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
    for line in Text(escaped).wrap(Console(), WIDTH - len("  | ")):
        yield f"  | {line.plain}".rstrip()
