"""Tool calls, and rl4text's own form for them, which serves every model that has none."""

import contextlib
import itertools
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from rl4text.data.chats import reasoning
from rl4text.types import Message, content_text

OPEN = "<tool_call>"
CALL_FORM = '<tool_call>{"name": ..., "arguments": {...}}</tool_call>'

_CLOSE = re.compile(r"\s*(</tool_call>|\Z)")


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]
    id: str | None = None
    """The call's id, if the model wrote one."""

    @classmethod
    def read(cls, value: Any) -> "ToolCall | None":
        """Returns the call in what a parser made of the model's text, or None if that is no call."""
        if not isinstance(value, Mapping) or not isinstance(value.get("name"), str):
            return None
        arguments, id = value.get("arguments", value.get("parameters")), value.get("id")
        try:
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments  # As OpenAI's API has them.
            json.dumps([value["name"], arguments, id], ensure_ascii=False).encode()  # JSON can spell a lone surrogate.
        except (ValueError, TypeError, RecursionError):
            return None
        if not isinstance(arguments, dict | None):
            return None
        return cls(value["name"], arguments or {}, id if isinstance(id, str) else None)

    def in_message(self) -> dict[str, Any]:
        function = {"name": self.name, "arguments": self.arguments}
        return {"type": "function", "function": function} | ({"id": self.id} if self.id else {})

    def result(self, content: Any) -> Message:
        return {"role": "tool", "name": self.name, "content": content} | ({"tool_call_id": self.id} if self.id else {})


class Parsed(NamedTuple):
    content: str
    """The turn's text without its calls."""
    calls: list[ToolCall | None]
    """A call that is malformed is None."""
    reasoning: str = ""
    """The turn's reasoning, if it is kept apart from the content."""

    def message(self) -> Message:
        optional = {
            "reasoning_content": self.reasoning,
            "tool_calls": [call.in_message() for call in self.calls if call],
        }
        return {"role": "assistant", "content": self.content} | {key: value for key, value in optional.items() if value}


def parse_tags(text: str) -> Parsed:
    """Reads the calls in `CALL_FORM`, after any reasoning. The turn's end may stand for the last closing tag."""
    content, calls = reasoning.split_reasoning(text)[0], []
    position = len(content)
    while (start := text.find(OPEN, position)) >= 0:
        call, end = _call_at(text, start + len(OPEN))
        content += text[position : start if call else end]
        calls.append(call)
        position = end
    return Parsed(content + text[position:], calls)


def _call_at(text: str, start: int) -> tuple[ToolCall | None, int]:
    """Returns the call after an opening tag, and its end. The JSON is read first, as its strings may hold tags."""
    with contextlib.suppress(ValueError, RecursionError):
        value, end = json.JSONDecoder(strict=False).raw_decode(text, len(text) - len(text[start:].lstrip()))
        if closed := _CLOSE.match(text, end):
            return ToolCall.read(value), closed.end()
    return None, start


def description(schemas: Iterable[Mapping[str, Any]]) -> str:
    lines = [json.dumps(schema.get("function", schema), ensure_ascii=False) for schema in schemas]
    return "\n".join(["Tools:", *lines, f"To call one, write {CALL_FORM}"])


def in_standard_form(message: Message) -> Message:
    """Returns a message in transformers' form, without OpenAI's nulls and with its JSON arguments parsed."""
    standard = {key: value for key, value in message.items() if value is not None}
    if len(standard) > 2 and (thought := reasoning.reasoning_of(standard)):  # Each template reads one of these keys.
        standard |= dict.fromkeys(reasoning.KEYS, thought)
    if calls := standard.pop("tool_calls", None):
        return with_arguments({**standard, "tool_calls": calls}, _parsed)
    return standard


def with_arguments(message: Message, edit: Callable[[Any], Any]) -> Message:
    """Returns the message with `edit` applied to each call's arguments."""

    def edited(call: Any) -> Any:
        if not isinstance(call, Mapping):
            return call
        edits = {"function": edited, "arguments": edit}
        return {key: edits[key](value) if key in edits else value for key, value in call.items()}

    return {**message, "tool_calls": [edited(call) for call in message["tool_calls"]]}


def _parsed(arguments: Any) -> Any:
    call = ToolCall.read({"name": "", "arguments": arguments or None}) if isinstance(arguments, str) else None
    return call.arguments if call else arguments


def with_calls_in_content(message: Message) -> Message:
    if not message.get("tool_calls"):
        return message
    content = content_text(message.get("content"))
    if OPEN not in reasoning.split_reasoning(content)[1]:
        calls = [json.dumps(call.get("function", call), ensure_ascii=False) for call in message["tool_calls"]]
        content += "".join(f"<tool_call>{call}</tool_call>" for call in calls)
    return {key: value for key, value in message.items() if key != "tool_calls"} | {"content": content}


def plain_text(message: Message) -> str:
    """Writes a message's reasoning, content and calls as one text, for where there is no chat template."""
    whole = reasoning.with_reasoning_in_content(with_calls_in_content(in_standard_form(message)))
    return content_text(whole.get("content"))


def with_results_from_user(chat: Sequence[Message]) -> list[Message]:
    plain: list[Message] = []
    for by_tools, messages in itertools.groupby(chat, lambda message: message.get("role") == "tool"):
        run = list(messages)
        plain += [{"role": "user", "content": as_tool_responses(run)}] if by_tools else run
    return plain


def as_tool_responses(messages: Iterable[Message]) -> str:
    return "\n".join(f"<tool_response>{plain_text(message)}</tool_response>" for message in messages)
