"""Whole conversations to learn from, as `messages` or as ShareGPT's `conversations`."""

import reprlib
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import pairwise, tee
from typing import Any

from rl4text.data.cells import from_table, plain, spelt_out
from rl4text.data.chats.calls import ToolCall
from rl4text.data.rows import Row, fold, is_chat, respell
from rl4text.data.samples import USUAL_GROUND_TRUTHS, SampleMaker, checked_prompt, missing
from rl4text.data.settings import DataSettings
from rl4text.data.template_columns import TEMPLATE_COLUMNS, template_options
from rl4text.errors import UsageError
from rl4text.types import Message, Prompt, Sample

USUAL_ROLES = {"system", "developer", "user", "assistant", "tool", "ipython"}
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool", "function_response": "tool"}


class Transcript(Sample):
    """Its prompt is all before the assistant first answers, and its ground truth is the rest."""


class TranscriptMaker(SampleMaker):
    def __init__(self, settings: DataSettings, **where: Any) -> None:
        super().__init__(settings.model_copy(update={"prompt": "prompt"}), **where)

    def __call__(self, row: Row, default_id: str | int) -> Sample:
        if (column := _column(row, self.settings)) is None:
            raise missing(row, self.settings.messages, "data.messages")
        values = with_columns(row, [column, "system"])
        cell = values.pop(column)
        chat = text_or_messages((isinstance(cell, str) and spelt_out(cell)) or cell, row, column, table=self.table)
        if isinstance(chat, str):
            raise UsageError(f"{row.where}: {column} should be a list of messages, not {reprlib.repr(cell)}.")
        if isinstance(system := values.get("system"), str) and system and chat[0]["role"] != "system":
            chat = [{"role": "system", "content": system}, *chat]
        roles = [message["role"] for message in chat]
        # A greeting with which the assistant opens answers nothing, so it belongs to the prompt.
        turns = [n for n, role in enumerate(roles) if role == "assistant" and {*roles[:n]} - {"system", "assistant"}]
        if any(later == turn + 1 for turn, later in pairwise(turns)):
            raise UsageError(f"{row.where}: two assistant messages are in a row. Join them in data.map.")
        if turns and (unknown := {*roles[turns[-1] :]} - USUAL_ROLES):
            problem = (
                f"a message with the role {min(unknown)!r} follows the last assistant message, and would be dropped"
            )
            raise UsageError(f"{row.where}: {problem}. Rename or remove it in data.map.")
        prompt, answer = (chat[: turns[0]], list(chat[turns[0] : turns[-1] + 1])) if turns else (chat, None)
        sample = super().__call__(row._replace(values=values | {"prompt": prompt}), default_id)
        return Transcript(**vars(replace(sample, ground_truth=answer)))


def find_transcripts(rows: Iterable[Any], settings: DataSettings) -> tuple[bool, Iterable[Any]]:
    """Whether a source holds transcripts, and its rows again. It does if it has their column, and no ground truth."""
    rows, ahead = tee(rows)
    first = next((row for row in ahead if row is not None), None)  # `data.map` leaves None for a row that it drops.
    if not isinstance(first, Row) or settings.ground_truth or settings.last_turn == "ground_truth":
        return False, rows
    if _column(first, settings) is None and settings.messages == "messages":
        return False, rows
    rows, truths = list(rows), {fold(column.partition(".")[0]) for column in USUAL_GROUND_TRUTHS}
    columns = {column for row in rows if isinstance(row, Row) for column in row.values}
    return truths.isdisjoint(map(fold, columns)), rows


def with_columns(row: Row, columns: Iterable[str]) -> dict[str, Any]:
    """Its values, with these columns and the template's spelt as we spell them. The template's are checked."""
    values = dict(zip(respell(list(row.values), [*columns, *TEMPLATE_COLUMNS]), row.values.values(), strict=True))
    template_options(values, row.where)
    return values


def text_or_messages(cell: Any, row: Row, column: str, *, table: bool = False) -> Prompt:
    """One message alone stands for a list of it."""
    value = plain(from_table(cell, row) if table else cell)
    if isinstance(value, Mapping | list | tuple):
        messages = [value] if isinstance(value, Mapping) else value
        value = [_from_sharegpt(message, row) if _is_sharegpt(message) else message for message in messages]
    if not (is_chat(value) or isinstance(value, str) or type(value) in (int, float)):
        raise UsageError(
            f"{row.where}: {column} should be text, or messages with role and content, not {reprlib.repr(cell)}."
        )
    prompt = checked_prompt(value, row)
    return prompt if isinstance(prompt, str) else [_with_usual_role(message) for message in prompt]


def _with_usual_role(message: Message) -> Message:
    role = message["role"].strip().lower()
    return {**message, "role": role} if role in USUAL_ROLES else message


def _column(row: Row, settings: DataSettings) -> str | None:
    wanted = ("messages", "conversations") if settings.messages == "messages" else (settings.messages,)
    return next((column for name in wanted for column in row.values if fold(column) == fold(name)), None)


def _is_sharegpt(message: Any) -> bool:
    return isinstance(message, Mapping) and "role" not in message and "from" in message and "value" in message


def _from_sharegpt(message: Mapping[str, Any], row: Row) -> Message:
    speaker, text = str(message["from"]).strip().lower(), message["value"]
    if speaker != "function_call":
        return {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": text}
    value = spelt_out(text) if isinstance(text, str) else text
    calls = [ToolCall.read(call) for call in (value if isinstance(value, list) else [value])]
    if not calls or None in calls:
        raise UsageError(f"{row.where}: a function_call should be JSON with name and arguments: {reprlib.repr(text)}.")
    return {"role": "assistant", "content": "", "tool_calls": [call.in_message() for call in calls if call]}
