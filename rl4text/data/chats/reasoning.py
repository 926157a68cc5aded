"""An assistant's reasoning, which a message keeps under a key of its own or between tags in its content."""

import re

from rl4text.types import Message, content_text

KEYS = ("reasoning_content", "thinking", "reasoning")
THINK_TAGS = ("<think>\n", "\n</think>\n\n")
GEMMA_TAGS = ("<|channel>thought\n", "\n<channel|>")
THINK_TAG = re.compile(r"(</?think>)")

_END_OF_REASONING = re.compile(r"</think>|\[/THINK\]")


def reasoning_of(message: Message) -> str:
    """Returns the reasoning that a message keeps apart from its content."""
    return next((content_text(message[key]) for key in KEYS if message.get(key)), "")


def split_reasoning(text: str) -> tuple[str, str]:
    """Returns any reasoning with its closing tag, and the rest. The opening tag is often the prompt's."""
    end = found.end() if (found := _END_OF_REASONING.search(text)) else 0
    return text[:end], text[end:]


def without_reasoning(message: Message, tags: tuple[str, str] = THINK_TAGS) -> tuple[str, Message]:
    """Returns a message's reasoning between tags, and the message without it."""
    rest = {key: value for key, value in message.items() if key not in KEYS}
    if reasoning := reasoning_of(message).strip():
        return reasoning.join(tags), rest
    text = content_text(message.get("content"))
    reasoning, answer = split_reasoning(text)
    answer = answer.lstrip()
    return (text.removesuffix(answer), {**rest, "content": answer}) if reasoning else ("", message)


def with_reasoning_in_content(message: Message) -> Message:
    """Moves the reasoning that a message keeps apart to the start of its content, between think tags."""
    if not reasoning_of(message).strip():
        return message
    reasoning, rest = without_reasoning(message)
    return {**rest, "content": reasoning + content_text(rest.get("content"))}
