"""Preference data, in the forms that TRL takes: text or messages, with the prompt apart or inside both answers."""

import contextlib
import math
import reprlib
from typing import Any

from rl4text.data.chats.text import shared_length
from rl4text.data.samples.maker import SampleMaker, StoredSample, as_messages, missing
from rl4text.data.samples.messages import is_learnt, read_cell
from rl4text.data.samples.prompt_template import placeholders
from rl4text.data.samples.template_columns import TEMPLATE_COLUMNS
from rl4text.data.settings import DataSettings
from rl4text.data.sources.cells import plain
from rl4text.data.sources.rows import Row, respell
from rl4text.errors import UsageError
from rl4text.types import Message, Prompt, Sample, content_text

SIDES = ("chosen", "rejected")
"""A pair's two answers have these keys in `meta`. Each is a text or messages, without the prompt."""


class WholeTexts(StoredSample):
    """A pair whose prompt is only the common prefix of its two texts, and so is not a user's message."""


class PairMaker(SampleMaker):
    """Makes preference pairs. The chosen answer is the ground truth of a row that has no other."""

    def __init__(self, settings: DataSettings, **where: Any) -> None:
        super().__init__(settings, **where)
        self.chat_columns += TEMPLATE_COLUMNS
        self._has_template = bool(placeholders(settings.prompt))
        self._n_rows = self._n_unrelated = 0
        self._has_prompts = False
        self._without_prompt: Row | None = None
        """The first pair whose prompt is the common prefix of its two texts."""

    def __call__(self, row: Row, default_id: str | int) -> Sample:
        columns = self.settings.chosen, self.settings.rejected
        names = respell(list(row.values), [*columns, self.prompt_column, "margin"])
        values = dict(zip(names, row.values.values(), strict=True))
        for side, column in zip(SIDES, columns, strict=True):
            if column not in values:
                raise missing(row, column, f"data.{side}")
        chosen, rejected = (read_cell(values.pop(name), row, name) for name in columns)
        given = plain(values.get(self.prompt_column))
        is_inside = not isinstance(chosen, str) and chosen[0]["role"] != "assistant"
        kind = StoredSample
        if is_inside or (self.prompt_column == "prompt" and given is None):
            prompt, chosen, rejected = _split(chosen, rejected, row)
            values[self.prompt_column] = prompt
            if isinstance(prompt, str):
                kind, self._without_prompt = WholeTexts, self._without_prompt or row
                self._n_unrelated += len(prompt.split()) < 2
            elif len(prompt) > 1 if self._has_template else given and not _agree(read_cell(given, row), prompt):
                self.doubt(row, "data.prompt gives another prompt than both answers begin with. Keep only one.")
        else:
            self._has_prompts = True
        self._n_rows += 1
        sample = super().__call__(row._replace(values=values), default_id)
        return self._paired(sample, chosen, rejected, row, kind)

    def adopt(self, sample: Sample, default_id: str | int) -> Sample:
        row = Row(dict(sample.meta), 0, f"The meta of sample {default_id}")
        if not all(side in sample.meta for side in SIDES):
            raise UsageError(
                f"Sample {default_id} is not a pair. Put its two answers in its meta, as chosen and rejected."
            )
        chosen, rejected = (read_cell(sample.meta[side], row, side) for side in SIDES)
        return self._paired(super().adopt(sample, default_id), chosen, rejected, row, StoredSample)

    def finish(self, samples: list[Sample]) -> list[Sample]:
        """Checks the source: a common prefix counts as the prompt only if all pairs are written that way."""
        if row := self._without_prompt:
            advice = "If another column holds the prompt, name it in data.prompt."
            if self._has_prompts:
                self.first_doubt = (
                    f"{row.where}: this pair has no prompt, and others have one. Add it, or remove the row."
                )
            elif self._n_unrelated > self._n_rows / 2:
                pairs = f"{self._n_unrelated} of {self._n_rows} pairs"
                self.first_doubt = f"{row.where}: there is no prompt, and {pairs} do not begin with one. {advice}"
            elif self.chat or self.found_system:
                self.doubt(row, f"a chat needs a prompt, and this pair has only two texts that begin alike. {advice}")
        return super().finish(samples)

    def _paired(self, sample: Sample, chosen: Prompt, rejected: Prompt, row: Row, kind: type[Sample]) -> Sample:
        prompt, chats = sample.prompt, [answer for answer in (chosen, rejected) if not isinstance(answer, str)]
        if any(chat[0]["role"] != "assistant" or chat[-1]["role"] != "assistant" for chat in chats):
            raise UsageError(f"{row.where}: after the prompt, both answers should start and end with the assistant.")
        if not all(is_learnt(chat[0]) and is_learnt(chat[-1]) for chat in chats):
            raise UsageError(f"{row.where}: an answer starts or ends with a turn whose weight is 0. Remove that key.")
        prompt = as_messages(prompt) if chats else prompt
        truth = chosen if sample.ground_truth is None else sample.ground_truth
        meta = {**sample.meta, "chosen": chosen, "rejected": rejected}
        if "margin" in meta:
            meta["margin"] = _margin(meta["margin"], row)
        return kind(prompt, truth, meta=meta, id=sample.id, images=sample.images)


def pair_of(sample: Sample) -> list[list[Message]]:
    """Returns the chosen and the rejected answer as messages."""
    answers = (sample.meta[side] for side in SIDES)
    return [[{"role": "assistant", "content": answer}] if isinstance(answer, str) else answer for answer in answers]


def _agree(given: Prompt, inside: Prompt) -> bool:
    """Whether a prompt column only repeats the start of both answers, as UltraFeedback's does."""
    texts, shown = (["".join(content_text(m.get("content")).split()) for m in as_messages(p)] for p in (given, inside))
    is_rendered = len(texts) == 1 and all(text in texts[0] for text in shown)
    return is_rendered or all(any(text in other for other in shown) for text in texts)


def _margin(cell: Any, row: Row) -> float:
    """Reads a margin, which a table holds as text."""
    with contextlib.suppress(TypeError, ValueError):
        if math.isfinite(margin := float(plain(cell) or 0)):
            return margin
    raise UsageError(f"{row.where}: margin should be a number such as 0.5, not {reprlib.repr(cell)}.")


def _split(chosen: Any, rejected: Any, row: Row) -> tuple[Prompt, Prompt, Prompt]:
    """Returns the common prefix and both remainders. A space goes with the next word, as in a tokenizer."""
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
