"""Preference data, in the forms that TRL takes: text or messages, with the prompt apart or inside both answers."""

import contextlib
import logging
import math
import reprlib
from dataclasses import replace
from typing import Any

from rl4text.data.cells import plain
from rl4text.data.chats.text import shared_length
from rl4text.data.rows import Row
from rl4text.data.samples import SampleMaker, missing
from rl4text.data.transcripts import text_or_messages, with_columns
from rl4text.errors import UsageError
from rl4text.types import Message, Prompt, Sample

SIDES = ("chosen", "rejected")
"""A pair's keys in its sample's `meta`, each an answer without the prompt: a text, or messages."""


class PairMaker(SampleMaker):
    """Where a row has no ground truth, the chosen answer serves rewards and metrics as one."""

    _n_rows = _n_unrelated = 0

    def __call__(self, row: Row, default_id: str | int) -> Sample:
        columns = self.settings.chosen, self.settings.rejected
        values = with_columns(row, [*columns, self.prompt_column, "margin"])
        for side, column in zip(SIDES, columns, strict=True):
            if column not in values:
                raise missing(row, column, f"data.{side}")
        chosen, rejected = (text_or_messages(values.pop(name), row, name, table=self.table) for name in columns)
        # UltraFeedback has a prompt column, and the prompt in both answers too.
        is_inside = not isinstance(chosen, str) and chosen[0]["role"] != "assistant"
        if is_inside or (self.prompt_column == "prompt" and plain(values.get("prompt")) is None):
            values[self.prompt_column], chosen, rejected = _split(chosen, rejected, row)
            self._n_unrelated += not is_inside and len(values[self.prompt_column].split()) < 2
        elif isinstance(prompt := values.get(self.prompt_column), list):  # It may be ShareGPT's.
            values[self.prompt_column] = text_or_messages(prompt, row, self.prompt_column)
        self._n_rows += 1
        sample = super().__call__(row._replace(values=values), default_id)
        return self._paired(sample, chosen, rejected, row)

    def adopt(self, sample: Sample, default_id: str | int) -> Sample:
        row = Row(dict(sample.meta), 0, f"The meta of sample {default_id}, line ")
        if not all(side in sample.meta for side in SIDES):
            raise UsageError(
                f"Sample {default_id} is not a pair. Put its two answers in its meta, as chosen and rejected."
            )
        chosen, rejected = (text_or_messages(sample.meta[side], row, side) for side in SIDES)
        return self._paired(super().adopt(sample, default_id), chosen, rejected, row)

    def check_columns(self) -> None:
        super().check_columns()
        if self.first and self._n_unrelated > self._n_rows / 2:
            logging.getLogger(__name__).warning(
                "%s: there is no prompt column, and the answers of %d of %d pairs do not begin with a shared prompt. "
                "If another column holds it, name that in data.prompt.",
                *(self.first.where, self._n_unrelated, self._n_rows),
            )

    def _paired(self, sample: Sample, chosen: Prompt, rejected: Prompt, row: Row) -> Sample:
        prompt, chats = sample.prompt, [answer for answer in (chosen, rejected) if not isinstance(answer, str)]
        if any(chat[0]["role"] != "assistant" or chat[-1]["role"] != "assistant" for chat in chats):
            raise UsageError(f"{row.where}: after the prompt, both answers should start and end with the assistant.")
        if chats and isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        truth = chosen if sample.ground_truth is None else sample.ground_truth
        meta = {**sample.meta, "chosen": chosen, "rejected": rejected}
        if "margin" in meta:
            meta["margin"] = _margin(meta["margin"], row)
        return replace(sample, prompt=prompt, ground_truth=truth, meta=meta)


def pair_of(sample: Sample) -> list[list[Message]]:
    """The chosen answer and the rejected one, as messages."""
    answers = (sample.meta[side] for side in SIDES)
    return [[{"role": "assistant", "content": answer}] if isinstance(answer, str) else answer for answer in answers]


def _margin(cell: Any, row: Row) -> float:
    """A table holds it as text."""
    with contextlib.suppress(TypeError, ValueError):
        if math.isfinite(margin := float(plain(cell) or 0)):
            return margin
    raise UsageError(f"{row.where}: margin should be a number such as 0.5, not {reprlib.repr(cell)}.")


def _split(chosen: Any, rejected: Any, row: Row) -> tuple[Prompt, Prompt, Prompt]:
    """What both begin with, and the rest of each. A space goes with the word after it, as in a tokenizer."""
    length = shared_length(chosen, rejected)
    if isinstance(chosen, str) and isinstance(rejected, str):
        length -= chosen[:length].endswith(" ")
    else:
        starts = range(1, min(length + 1, len(chosen), len(rejected)))
        length = max((n for n in starts if chosen[n]["role"] == rejected[n]["role"] == "assistant"), default=0)
        if not length:
            raise UsageError(
                f"{row.where}: the two answers should begin with the same prompt, or data.prompt should name it. "
                f"They begin with {reprlib.repr(chosen[:1])} and {reprlib.repr(rejected[:1])}."
            )
    return chosen[:length], chosen[length:], rejected[length:]
