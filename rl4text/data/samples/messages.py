"""Reads a cell that holds a text or messages, in any of the forms that data sets use."""

import json
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

from rl4text.data.chats import reasoning
from rl4text.data.chats.calls import ToolCall
from rl4text.data.encoding.fields import edit_prompt
from rl4text.data.sources.cells import from_table, plain, spelt_out, without_padding
from rl4text.data.sources.lines import MAX_ROW_LENGTH, oversize
from rl4text.data.sources.rows import CONTENT_KEYS, Row, holds_messages
from rl4text.errors import UsageError
from rl4text.types import Message, Prompt, content_text

SYSTEM_ROLES = ("system", "developer")
USUAL_ROLES = {*SYSTEM_ROLES, "user", "assistant", "tool", "ipython"}
WEIGHT_KEYS = ("weight", "loss", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask", "train", "training")
"""The keys by which data sets say whether a turn is trained on."""

_IS_LEARNT = dict.fromkeys(("0", "0.0", "false"), False) | dict.fromkeys(("1", "1.0", "true", "none"), True)
_CALLING_ROLES = ("function_call", "tool_call")
"""The content of a message with such a role is a call, or a list of calls."""
_ROLES = {
    **{role: role for role in USUAL_ROLES},
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "ai", *_CALLING_ROLES), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool"),
}
_KEPT_FROM_SHAREGPT = {"tool_calls", "tool_call_id", *reasoning.KEYS}
_PARTS = {
    **dict.fromkeys(("text", "input_text", "output_text", "refusal"), "text"),
    **dict.fromkeys(("thinking", "reasoning"), "reasoning"),
    **dict.fromkeys(("tool_use", "tool_call"), "call"),
    **dict.fromkeys(("image", "image_url", "input_image"), "image"),
    "tool_result": "result",
    "redacted_thinking": "encrypted",
}
"""What each type of content part holds."""


def read_cell(cell: Any, row: Row, name: str = "the prompt") -> Prompt:
    """Returns a cell as a text, or as messages in transformers' format."""
    if type(cell) is list and cell and all(map(_is_ordinary, cell)):
        return cell
    value = from_table(cell, row) if isinstance(cell, str) else plain(cell)
    if isinstance(value, str):
        return checked_text(value, row)
    if type(value) in (int, float):
        return str(value)
    messages = [value] if isinstance(value, Mapping) else value
    if not holds_messages(messages):
        given = "null" if value is None else reprlib.repr(value)
        raise UsageError(f"{row.where}: {name} should be text, or messages with role and content, not {given}.")
    chat: list[Message] = []
    for message in without_padding(messages, row):
        _append(chat, message, row)
    return chat


def read_ground_truth(truth: Any, row: Row, *, table: bool) -> Any:
    """Reads the messages in a ground truth, and leaves any other value as the data gave it."""
    if isinstance(truth, str):
        if "]" in truth and _is_dialogue(value := from_table(truth, row)):
            # Outside a table, a conversation in a string may be the literal answer, unless the assistant opens it.
            return read_cell(value, row, "the ground truth") if table or _role_of(value[0]) == "assistant" else truth
        return truth or None if table else truth
    if _is_dialogue(truth := plain(truth)):
        return read_cell(truth, row, "the ground truth")
    if _is_dialogue([truth]):
        chat = read_cell(truth, row, "the ground truth")
        return chat[0] if len(chat) == 1 else chat
    if isinstance(truth, list) and truth and _is_dialogue(truth[0]):
        return [read_ground_truth(each, row, table=False) for each in truth]
    return truth


def is_learnt(message: Message) -> bool:
    """Whether a message is an assistant turn that is trained on, rather than only context."""
    if message["role"] != "assistant" or len(message) == 2:
        return message["role"] == "assistant"
    weights = {key: str(plain(message[key])).strip().lower() for key in WEIGHT_KEYS if key in message}
    for key, weight in weights.items():
        if weight not in _IS_LEARNT:
            raise UsageError(
                f"A turn has {key}: {reprlib.repr(message[key])}, but a turn is either trained on or only context. "
                "Make it 1 or 0 in data.map."
            )
    return all(map(_IS_LEARNT.get, weights.values()))


def is_image(part: Any) -> bool:
    return _kind_of(part) == "image"


def _is_ordinary(message: Any) -> bool:
    """Whether a message is only a usual role and a short ASCII text, and so needs no further checks."""
    if type(message) is not dict or len(message) != 2:
        return False
    role, content = message.get("role"), message.get("content")
    is_short_text = type(content) is str and content.isascii() and len(content) <= MAX_ROW_LENGTH
    return is_short_text and type(role) is str and role in USUAL_ROLES


def _is_dialogue(value: Any) -> bool:
    """Whether `value` holds messages with a known role. Keys are not enough: graph edges have ShareGPT's too."""
    return holds_messages(value) and any(map(_role_of, value))


def _role_of(message: Message) -> str | None:
    return _ROLES.get(str(message.get("role", message.get("from"))).strip().lower())


def _append(chat: list[Message], given: Message, row: Row) -> None:
    """Adds a message to the chat, after any tool results that it holds."""
    message = dict(given) if "role" in given else _from_sharegpt(given)
    role = message["role"]
    if not isinstance(role, str) or all(plain(message.get(key)) is None for key in CONTENT_KEYS):
        raise UsageError(f"{row.where}: a message needs a role and content, but this is {reprlib.repr(given)}.")
    spelling = role.strip().lower()
    message["role"] = _ROLES.get(spelling, role)
    if spelling in _CALLING_ROLES and not message.get("tool_calls"):
        message |= {"content": "", "tool_calls": message.get("content")}
    if call := message.pop("function_call", None):
        message["tool_calls"] = [*_read_calls(message.get("tool_calls"), row), *_read_calls(call, row)]
    if refusal := message.pop("refusal", None):
        message["content"] = content_text(message.get("content")) + refusal
    if message.get("tool_calls"):
        message["tool_calls"] = _read_calls(message["tool_calls"], row)
    results = [] if isinstance(message.get("content"), str | None) else _read_content(message, row)
    for result in results:
        _append(chat, _named_result(result, chat), row)
    if results and not (message["content"] or message.get("tool_calls")):
        return
    edit_prompt([message.get("content"), reasoning.reasoning_of(message)], lambda text: checked_text(text, row))
    if spelling in _CALLING_ROLES and chat and chat[-1]["role"] == "assistant":  # Joins calls stored one to a message.
        turn = chat.pop()
        message = {**message, **turn, "tool_calls": [*(turn.get("tool_calls") or ()), *message["tool_calls"]]}
    chat.append(message)


def _from_sharegpt(message: Message) -> dict[str, Any]:
    role = str(message["from"]).strip().lower()
    weights = WEIGHT_KEYS if _ROLES.get(role) == "assistant" else ()
    kept = {k: v for k, v in message.items() if k in _KEPT_FROM_SHAREGPT or (k in weights and v != 1)}
    return {"role": role, "content": message["value"], **kept}


def _read_calls(given: Any, row: Row) -> list[Any]:
    value = spelt_out(given) if isinstance(given, str) else given or []
    return [_read_call(call, given, row) for call in (value if isinstance(value, list | tuple) else [value])]


def _read_call(call: Any, given: Any, row: Row) -> Any:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if isinstance(function, Mapping):
        if function is not call and isinstance(function.get("name"), str) and "arguments" in function:
            return call
        keys = ("arguments", "parameters", "input", "args")
        arguments = next((function[key] for key in keys if function.get(key)), None)
        if read := ToolCall.read({"name": function.get("name"), "arguments": arguments, "id": call.get("id")}):
            return read.in_message()
    raise UsageError(f"{row.where}: a tool call should be JSON with name and arguments, not {reprlib.repr(given)}.")


def _read_content(message: dict[str, Any], row: Row) -> list[Message]:
    """Moves reasoning and tool calls from content parts to their own keys, and returns any tool results."""
    content = plain(message["content"])
    parts = content if isinstance(content, list | tuple) else [content]
    if _is_json_value(content, is_result=message["role"] in ("tool", "ipython")):
        message["content"] = "" if content is None else json.dumps(content, ensure_ascii=False, default=str)
        return []
    kept, results = [], []
    for part in parts:
        match _kind_of(part):
            case "image":
                kept.append(part)
            case "text":
                is_standard = isinstance(part, Mapping) and part.get("type") == "text" and "text" in part
                text = _text_in(part, row)
                kept.append(part if is_standard and part["text"] == text else {"type": "text", "text": text})
            case "reasoning":
                message["reasoning_content"] = reasoning.reasoning_of(message) + _text_in(part, row)
            case "call":
                message["tool_calls"] = [*(message.get("tool_calls") or ()), *_read_calls(part.get("value", part), row)]
            case "result":
                results.append(part)
            case None:
                raise UsageError(
                    f"{row.where}: a message has a part that is no text, reasoning, image, tool call or result: "
                    f"{reprlib.repr(part)}. Rewrite or remove it in data.map."
                )
    if kept != content:
        message["content"] = kept if any(map(is_image, kept)) else content_text(kept)
    return results


def _is_json_value(content: Any, *, is_result: bool) -> bool:
    """Whether `content` is a number, an object or a list that a tool returned, rather than content parts."""
    if not isinstance(content, list | tuple):
        return not (_kind_of(content) and "type" in content)
    return is_result and not (content and all(type(p) is dict and "type" in p and _kind_of(p) for p in content))


def _kind_of(part: Any) -> str | None:
    if not isinstance(part, Mapping):
        return "text" if isinstance(part, str) else None
    return _PARTS.get(str(part.get("type") or next((key for key in ("text", "image") if key in part), "")))


def _text_in(part: Any, row: Row) -> str:
    if isinstance(part, str):
        return part
    text = next((part[key] for key in ("text", "value", "content", part.get("type")) if key in part), None)
    if isinstance(text, list):  # Mistral's reasoning has parts of its own.
        return "".join(_text_in(each, row) for each in text)
    if not isinstance(text, str):
        raise UsageError(f"{row.where}: a message has a part without its text: {reprlib.repr(part)}.")
    return text


def _named_result(part: Message, chat: Sequence[Message]) -> Message:
    """Turns Anthropic's `tool_result` into a message, with the name of its call, which many templates show."""
    id, content = part.get("tool_use_id"), part.get("content")
    calls = next((turn["tool_calls"] for turn in reversed(chat) if turn.get("tool_calls")), ())
    name = next((call["function"]["name"] for call in calls if call.get("id") == id), None)
    is_text = isinstance(content, list) and all(_kind_of(each) == "text" and "text" in each for each in content)
    result = {"role": "tool", "name": name, "content": content_text(content) if is_text else content or ""}
    return {key: value for key, value in (result | {"tool_call_id": id}).items() if value is not None}


def checked_text(text: str, row: Row) -> str:
    if len(text) > MAX_ROW_LENGTH:
        raise oversize(row.where)
    try:
        if not text.isascii():
            text.encode()  # A Python string can hold half of an emoji, which no tokenizer takes.
    except UnicodeEncodeError as error:
        raise UsageError(f"{row.where}: a text holds {text[error.start]!a}, which is an unpaired surrogate.") from None
    return text
