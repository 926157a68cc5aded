"""What a pass over a folder of dumped completions finds."""

import contextlib
import functools
import itertools
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from rl4text.experiment.report.curves import Curve
from rl4text.experiment.report.examples import Examples
from rl4text.experiment.report.files import Row, dump_files, read_json_lines, stamp, total_reward
from rl4text.training.diagnosis import TOOL_ERROR

# Any larger text repeats itself more, so diversity is always measured on the same amount.
DIVERSITY_COMPLETIONS = 64
DIVERSITY_WORDS = 32


class Dumps:
    """The summary of `rollouts/` or `evaluations/`, which is empty until it is `updated`."""

    def __init__(self, folder: Path) -> None:
        self.examples = Examples()
        self.diversity = Curve()
        self.standard_error = Curve()
        """Of each step's mean score."""
        self.last_rows: list[Row] = []
        """The first of the last step's."""
        self._folder = folder
        self._files: list[Path] = []
        self._last_stamp: object = None

    @property
    def n_steps(self) -> int:
        return len(self._files)

    def updated(self, secrets: Sequence[str]) -> "Dumps":
        """Reads the new files. If a resume has removed or rewritten any of the old, it returns a new summary of all."""
        files = dump_files(self._folder)
        # A resume rewrites the dumps from its checkpoint on, so the last one that was read stands for all.
        if self._files and (files[: len(self._files)] != self._files or stamp(self._files[-1]) != self._last_stamp):
            return Dumps(self._folder).updated(secrets)
        for file in files[len(self._files) :]:
            before = stamp(file)
            with contextlib.suppress(FileNotFoundError):  # A resume has just removed it.
                self._add(int(file.stem), read_json_lines(file), secrets)
            self._files.append(file)
            self._last_stamp = before
        return self

    def _add(self, step: int, rows: Iterable[Row], secrets: Sequence[str]) -> None:
        self.last_rows = []
        scores: list[float] = []
        for row in rows:
            self.examples.add(step, _without(row, secrets))
            if len(self.last_rows) < DIVERSITY_COMPLETIONS:
                self.last_rows.append(row)
            if (score := total_reward(row)) is not None:
                scores.append(score)
        if len(self.last_rows) > 1:
            self.diversity.add(step, diversity([str(row.get("output") or "") for row in self.last_rows]))
        if len(scores) > 1:
            self.standard_error.add(step, statistics.stdev(scores) / len(scores) ** 0.5)


def _without(row: Row, secrets: Sequence[str]) -> Row:
    """An error may quote an argument of the code that raised it, such as an address with a key in it."""

    def cleaned(text: Any) -> Any:
        return functools.reduce(lambda text, secret: text.replace(secret, "<private>"), secrets, str(text))

    if row.get("error"):
        row["error"] = cleaned(row["error"])
    chats = [one[part] for one in row.get("conversations") or () for part in ("prompt", "turns")]
    for message in itertools.chain(row.get("messages") or (), *chats):
        if str(message.get("content")).startswith(TOOL_ERROR):
            message["content"] = cleaned(message["content"])
    return row


def diversity(texts: Sequence[str]) -> float:
    """The share of word pairs that are distinct. A text's start counts as a word, so that short texts count too."""
    openings = (text.lower().split(maxsplit=DIVERSITY_WORDS)[:DIVERSITY_WORDS] or [""] for text in texts)
    pairs = [pair for words in openings for pair in itertools.pairwise(["", *words])]
    return len(set(pairs)) / len(pairs)
