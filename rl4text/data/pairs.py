"""Preference data, in the forms that TRL takes: text or messages, with the prompt apart or inside both answers."""

import reprlib
from dataclasses import replace
from typing import Any

from rl4text.data.cells import plain
from rl4text.data.chats.text import shared_length
from rl4text.data.rows import Row, respell
from rl4text.data.samples import SampleMaker, missing
from rl4text.data.transcripts import text_or_messages
from rl4text.errors import UsageError
from rl4text.types import Message, Prompt, Sample

SIDES = ("chosen", "rejected")
"""A pair's keys in its sample's `meta`, each an answer without the prompt: a text, or messages."""


class PairMaker(SampleMaker):
    """Where a row has no ground truth, the chosen answer serves rewards and metrics as one."""

    def __call__(self, row: Row, default_id: str | int) -> Sample:
        columns = self.settings.chosen, self.settings.rejected
        values = dict(zip(respell(list(row.values), [*columns, self.prompt_column]), row.values.values(), strict=True))
        for side, column in zip(SIDES, columns, strict=True):
            if column not in values:
                raise missing(row, column, f"data.{side}")
        chosen, rejected = (text_or_messages(values.pop(name), row, name, table=self.table) for name in columns)
        # UltraFeedback has a prompt column, and the prompt in both answers too.
        is_inside = not isinstance(chosen, str) and chosen[0]["role"] != "assistant"
        if is_inside or (self.prompt_column == "prompt" and plain(values.get("prompt")) is None):
            values[self.prompt_column], chosen, rejected = _split(chosen, rejected, row)
        sample = super().__call__(row._replace(values=values), default_id)
        return self._paired(sample, chosen, rejected, row)

    def adopt(self, sample: Sample, default_id: str | int) -> Sample:
        row = Row(dict(sample.meta), 0, f"The meta of sample {default_id}, line ")
        if not all(side in sample.meta for side in SIDES):
            raise UsageError(
                f"Sample {default_id} is no pair. Put its two answers in its meta, as chosen and rejected."
            )
        chosen, rejected = (text_or_messages(sample.meta[side], row, side) for side in SIDES)
        return self._paired(super().adopt(sample, default_id), chosen, rejected, row)

    def _paired(self, sample: Sample, chosen: Prompt, rejected: Prompt, row: Row) -> Sample:
        prompt, chats = sample.prompt, [answer for answer in (chosen, rejected) if not isinstance(answer, str)]
        if any(chat[0]["role"] != "assistant" or chat[-1]["role"] != "assistant" for chat in chats):
            raise UsageError(f"{row.where}: after the prompt, both answers should start and end with the assistant.")
        if chats and isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        truth = chosen if sample.ground_truth is None else sample.ground_truth
        meta = {**sample.meta, "chosen": chosen, "rejected": rejected}
        return replace(sample, prompt=prompt, ground_truth=truth, meta=meta)


def pair_of(sample: Sample) -> list[list[Message]]:
    """The chosen answer and the rejected one, as messages."""
    answers = (sample.meta[side] for side in SIDES)
    return [[{"role": "assistant", "content": answer}] if isinstance(answer, str) else answer for answer in answers]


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
