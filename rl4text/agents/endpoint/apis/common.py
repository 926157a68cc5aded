"""A request, an answer and a refusal, in the one form to which every API is translated."""

import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rl4text.data.chats.calls import Parsed, ToolCall
from rl4text.support.settings import listed
from rl4text.types import Message

Json = dict[str, Any]

MODEL = "policy"
"""The name that agents are given. The policy answers to any other too."""
CONTEXT_TOO_LONG = "context_length_exceeded"

_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text")


class Refusal(Exception):
    """A request gets an error in place of an answer. `code` is as in OpenAI's errors."""

    def __init__(self, message: str, code: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.message, self.code, self.status = message, code, status


@dataclass
class ChatRequest:
    messages: list[Message]
    """In the form that transformers' chat templates take."""
    tools: list[Json]
    max_tokens: int | None
    stop: tuple[str, ...] = ()
    max_calls: int | None = None
    """The most tool calls that the answer may have."""
    template_options: Json = field(default_factory=dict)
    instructions: str = ""
    """A system message that stands before all else, and that a request which names this one does not inherit."""
    previous_id: str | None = None
    """The id of an earlier answer, whose conversation `messages` go on with."""
    continues: bool = False
    """Whether a last message of the assistant's is the start of the answer. Otherwise a new turn follows it."""


@dataclass
class ChatAnswer:
    content: str
    calls: list[ToolCall]
    reasoning: str
    is_cut: bool
    """Whether a length limit ended it."""
    stop: str | None
    """The request's stop text that ended it, which `content` leaves out."""
    n_prompt_tokens: int
    n_cached_tokens: int
    """Those of the prompt that an earlier call had, or wrote."""
    n_tokens: int
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    created: int = field(default_factory=lambda: int(time.time()))


def unsupported(what: str) -> Refusal:
    return Refusal(f"rl4text's endpoint does not support {what}.", "unsupported_parameter")


def refuse_unless_neutral(body: Json, neutral: Mapping[str, Any]) -> None:
    """Refuses each of these keys, unless it is empty or has the value at which it does nothing."""
    for key, value in neutral.items():
        if body.get(key) and body[key] != value:
            raise unsupported(f"{key}={body[key]!r:.80}")


def text_of(content: Any) -> str:
    """Returns a message's content as one text, with a line for each part."""
    if content is None or isinstance(content, str):
        return content or ""
    for part in content:
        if part["type"] not in _TEXT_PARTS:
            raise unsupported(f"content of the type {part['type']!r:.80}")
    return "\n".join(part["text"] for part in content)


def message(role: str, content: Any) -> Message:
    if role not in ("system", "developer", "user"):
        raise unsupported(f"the role {role!r:.80}")
    return {"role": role, "content": text_of(content)}


def assistant_message(content: Any, calls: Sequence[ToolCall], reasoning: Any) -> Message:
    return Parsed(text_of(content), list(calls), text_of(reasoning)).message()


def tool_message(call_id: str, content: Any) -> Message:
    return {"role": "tool", "content": text_of(content), "tool_call_id": str(call_id)}


def tool_call(name: str, arguments: Any, id: str) -> ToolCall:
    if (call := ToolCall.read({"name": name, "arguments": arguments or None, "id": id})) is None:
        raise Refusal(f"The arguments of the tool call {name!r:.80} are not a JSON object.")
    return call


def tool_schema(kind: str | None, function: Json, parameters: str = "parameters") -> Json:
    """Returns a tool as chat templates expect it. `strict` is left out, as sampling is never constrained."""
    if kind not in (None, "function"):
        raise unsupported(f"tools of the type {kind!r:.80}")
    described = {"name": function["name"], "description": function.get("description") or ""}
    schema = function.get(parameters) or {"type": "object", "properties": {}}
    return {"type": "function", "function": described | {"parameters": schema}}


def max_calls(choice: Any, *, are_parallel: bool | None) -> int | None:
    if choice not in (None, "auto", "none"):
        raise unsupported(f"tool_choice={choice!r:.80}, as a forced call would not be the policy's own")
    return 0 if choice == "none" else 1 if are_parallel is False else None


def max_tokens(body: Json, key: str) -> int | None:
    if (value := body.get(key)) is not None and (type(value) is not int or value < 1):
        raise Refusal(f"{key} should be a whole number of at least 1, not {value!r:.80}.")
    return value


def stop_texts(body: Json, key: str) -> tuple[str, ...]:
    texts = listed(body.get(key) or [])
    if not all(isinstance(text, str) for text in texts):
        raise Refusal(f"{key} should be a list of texts.")
    return tuple(filter(None, texts))


def openai_error(refusal: Refusal) -> Json:
    return {"error": {"message": refusal.message, "type": "invalid_request_error", "param": None, "code": refusal.code}}
