"""Whole conversations to learn from, as `messages` or as ShareGPT's `conversations`."""

import reprlib
from collections.abc import Iterable
from itertools import pairwise, tee
from typing import Any

from rl4text.data.samples.maker import USUAL_GROUND_TRUTHS, SampleMaker, StoredSample, missing
from rl4text.data.samples.messages import SYSTEM_ROLES, USUAL_ROLES, is_learnt, read_cell
from rl4text.data.settings import DataSettings
from rl4text.data.sources.cells import spelt_out
from rl4text.data.sources.rows import Row, fold
from rl4text.errors import UsageError
from rl4text.types import Sample

_USUAL_COMPLETIONS = ("completion", "response", "output", "answer", "chosen")


class Transcript(StoredSample):
    """A conversation, split into prompt and ground truth at the first turn that is trained on."""


class TranscriptMaker(SampleMaker):
    def __init__(self, settings: DataSettings, **where: Any) -> None:
        super().__init__(settings.model_copy(update={"prompt": "prompt", "chat_columns": True}), **where)

    def __call__(self, row: Row, default_id: str | int) -> Sample:
        if (column := _column(row, self.settings)) is None:
            raise missing(row, self.settings.messages, "data.messages")
        cell = row.values.pop(column)
        chat = read_cell((isinstance(cell, str) and spelt_out(cell)) or cell, row, column)
        if isinstance(chat, str):
            raise UsageError(f"{row.where}: {column} should be a list of messages, not {reprlib.repr(cell)}.")
        roles = [message["role"] for message in chat]
        # An opening greeting from the assistant answers nothing, so it belongs to the prompt.
        start = next((n for n, role in enumerate(roles) if role not in (*SYSTEM_ROLES, "assistant")), len(roles))
        turns = [n for n in range(start, len(roles)) if roles[n] == "assistant"]
        if any(later == turn + 1 for turn, later in pairwise(turns)):
            raise UsageError(f"{row.where}: two assistant messages are in a row. Join them in data.map.")
        if turns and roles[-1] != "assistant":
            self._check_ending(roles[turns[-1] :], column, row)
        try:
            turns = [n for n in turns if is_learnt(chat[n])]
        except UsageError as error:
            raise UsageError(f"{row.where}: {error}") from None
        prompt, answer = (chat[: turns[0]], list(chat[turns[0] : turns[-1] + 1])) if turns else (chat, None)
        row.values["prompt"] = prompt
        sample = super().__call__(row, default_id)
        return Transcript(sample.prompt, answer, meta=sample.meta, id=sample.id, images=sample.images)

    def _check_ending(self, roles: list[str], column: str, row: Row) -> None:
        """Checks that the messages after the assistant's last, which are not trained on, hide no answer."""
        if unknown := {*roles} - USUAL_ROLES:
            problem = f"a message with the role {min(unknown)!r} follows the last assistant message"
            raise UsageError(f"{row.where}: {problem}, and would be dropped. Rename or remove it in data.map.")
        if name := next((name for name in _USUAL_COMPLETIONS if name in row.values), None):
            advice = f"If {name} answers it, set data.prompt to {column} and data.ground_truth to {name}."
            self.doubt(row, f"the last message is not the assistant's, and would be dropped. {advice}")


def find_transcripts(rows: Iterable[Any], settings: DataSettings) -> tuple[bool, Iterable[Any]]:
    """Returns whether the rows are transcripts (a messages column and no ground truth), and the rows again."""
    rows, ahead = tee(rows)
    first = next((row for row in ahead if row is not None), None)  # `data.map` leaves None for a row that it drops.
    if not isinstance(first, Row) or settings.ground_truth or settings.last_turn == "ground_truth":
        return False, rows
    if _column(first, settings) is None and settings.messages == "messages":
        return False, rows
    rows, truths = list(rows), {fold(column.partition(".")[0]) for column in USUAL_GROUND_TRUTHS}
    columns = {column for row in rows if isinstance(row, Row) for column in row.values}
    return truths.isdisjoint(map(fold, columns)), rows


def _column(row: Row, settings: DataSettings) -> str | None:
    wanted = ("messages", "conversations") if settings.messages == "messages" else (settings.messages,)
    if wanted[0] in row.values:
        return wanted[0]
    return next((column for name in wanted for column in row.values if fold(column) == fold(name)), None)
