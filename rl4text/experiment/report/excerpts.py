"""Dumped texts and conversations, shortened for showing."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rl4text.data.chats.calls import parse_tags
from rl4text.experiment.report.files import Row
from rl4text.training.diagnosis import TOOL_ERROR
from rl4text.types import Message, content_text

MOST_MESSAGES = 20
MOST_CONVERSATIONS = 6
MOST_CALLS = 4
"""Of one message."""

# A browser draws nothing for control characters, and they are just what a degenerate policy may be writing.
_VISIBLE = {code: 0x2400 + code for code in range(32) if chr(code) not in "\t\n\r"}


def excerpt(value: Any, limit: int) -> str:
    """Text of about `limit` characters at most. The middle goes, since answers and errors' causes come last."""
    if value is None:
        return ""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    if len(text) > limit:
        half = limit // 2
        text = f"{text[:half]} […{len(text) - 2 * half:,} characters left out…] {text[-half:]}"
    return text.translate(_VISIBLE)


@dataclass
class ShownMessage:
    role: str
    tool: str
    """The tool whose result it is."""
    reasoning: str
    text: str
    calls: list[str]
    left_out_before: int
    """How many messages were dropped just before this one."""

    @property
    def is_tool_error(self) -> bool:
        return self.role == "tool" and self.text.startswith(TOOL_ERROR)


def conversation(row: Row) -> tuple[list[ShownMessage], list[ShownMessage]]:
    """The prompt's messages and the episode's. Either is empty where `input` or `output` already says it all."""
    messages = row.get("messages")
    if not (isinstance(messages, list) and all(isinstance(message, dict) for message in messages)):
        return [], []
    if (start := _prompt_length(messages, str(row.get("input")))) is None:
        return [], []
    prompt, episode = messages[:start], messages[start:]
    is_multi_turn = len(episode) > 1 or any(message.get("tool_calls") for message in episode)
    return _shown(prompt, 1200) if len(prompt) > 1 else [], _shown(episode, 4000) if is_multi_turn else []


def agents_conversations(row: Row) -> tuple[list[list[ShownMessage]], int]:
    """Returns the first and last conversations of an episode of `env.agent`, and how many were left out between."""
    found = row.get("conversations") or []
    half, left_out = MOST_CONVERSATIONS // 2, max(0, len(found) - MOST_CONVERSATIONS)
    kept = [*found[:half], *found[half + left_out :]]
    return [_shown([*one["prompt"], *one["turns"]], 8000 // len(kept)) for one in kept], left_out


def _prompt_length(messages: Sequence[Message], prompt_text: str) -> int | None:
    """In messages. Roles cannot tell, as a prompt may hold the assistant's turns, but `input` is its joined text."""
    length = -1
    for count, message in enumerate(messages, 1):
        length += 1 + len(content_text(message.get("content")))
        if length == len(prompt_text):
            return count
    return None


def _shown(messages: Sequence[Message], characters: int) -> list[ShownMessage]:
    """The first and last messages, which share `characters` equally."""
    half, left_out = MOST_MESSAGES // 2, max(0, len(messages) - MOST_MESSAGES)
    kept = [*messages[:half], *messages[half + left_out :]]
    limit = characters // len(kept)
    return [
        ShownMessage(
            role=excerpt(message.get("role"), 40),
            tool=excerpt(message.get("name"), 80) if message.get("role") == "tool" else "",
            reasoning=excerpt(message.get("reasoning_content"), limit),
            text=excerpt(_text(message), limit),
            calls=_calls(message.get("tool_calls"), limit),
            left_out_before=left_out if position == half else 0,
        )
        for position, message in enumerate(kept)
    ]


def _text(message: Message) -> str:
    text = content_text(message.get("content"))
    # Where the chat template writes no calls, they are in the content too, and would be shown twice.
    return (parse_tags(text).content if message.get("tool_calls") else text).strip()


def _calls(calls: Any, limit: int) -> list[str]:
    calls = calls if isinstance(calls, list) else [calls] if calls else []
    shown = [excerpt(_as_python(call), limit) for call in calls[:MOST_CALLS]]
    return [*shown, f"[…{len(calls) - MOST_CALLS:,} more…]"] if len(calls) > MOST_CALLS else shown


def _as_python(call: Any) -> Any:
    """A prompt's calls come from the user's data, so any other shape is left as it is."""
    match call:
        case {"function": {"name": name, "arguments": dict(arguments)}}:
            listed = (f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in arguments.items())
            return f"{name}({', '.join(listed)})"
    return call
