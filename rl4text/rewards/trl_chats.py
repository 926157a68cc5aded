"""Prompts and completions in the shapes in which TRL gives them to a reward function."""

from collections.abc import Mapping, Sequence
from typing import Any

from rl4text.data.encoding.images import chat_with_images
from rl4text.types import Completion, Message, Prompt, RawTurn, Sample

_THINK, _THOUGHT = "<think>", "</think>"


def decoded(completion: Completion) -> str:
    """All after the prompt as TRL and verl decode it: with tools' results, and without special tokens."""
    return next(text for text in (completion.episode_text, completion.plain_text, completion.text) if text is not None)


def completion_of(completion: Completion) -> str | list[Message]:
    """Text after a text prompt, and messages after a chat."""
    prompt = completion.sample.prompt
    if isinstance(prompt, str):
        return decoded(completion)
    messages = list(completion.messages[-1 if completion.conversations else len(prompt) :])
    while messages and messages[-1]["role"] == "tool":  # They did not fit, so the model never saw them.
        messages.pop()
    if completion.raw_turns:
        turns, template = iter(completion.raw_turns), completion.response_template
        return [_parsed(each, next(turns), template) if each["role"] == "assistant" else each for each in messages]
    if messages in ([], [{"role": "assistant", "content": completion.text}]):
        return [{"role": "assistant", "content": decoded(completion)}]
    return messages


def prompt_with_images(sample: Sample, images: Sequence[Any]) -> Prompt:
    """Each message's content is a list of parts, in which the images stand."""
    if isinstance(sample.prompt, str):
        return sample.prompt
    left = iter(images)
    return [
        {**message, "content": [_filled(part, left) for part in message["content"]]}
        for message in chat_with_images(sample)
    ]


def _filled(part: dict[str, Any], images: Any) -> dict[str, Any]:
    return {**part, "image": next(images)} if part["type"] == "image" else part


def _parsed(message: Message, turn: RawTurn, template: Mapping[str, Any] | None) -> Message:
    """The turn with its reasoning apart. Its calls stay as the environment read them, typed by their tools."""
    if template is None:
        return _apart_from_thinking(message, turn)
    from transformers.utils.chat_parsing import parse_response

    try:
        parsed = parse_response(turn.text + turn.end, dict(template), prefix=turn.before)
    except (ValueError, TypeError):
        return {"role": "assistant", "content": turn.plain_text}
    content = parsed.get("content") or ""
    parsed["content"] = content.removesuffix(turn.end) if isinstance(content, str) else content
    return parsed | ({"tool_calls": message["tool_calls"]} if "tool_calls" in message else {})


def _apart_from_thinking(message: Message, turn: RawTurn) -> Message:
    text = message["content"]
    opened = text.lstrip().startswith(_THINK) or turn.before.rstrip().endswith(_THINK)
    if not opened and _THOUGHT not in text:
        return message
    reasoning, _, content = text.partition(_THOUGHT)
    before, _, reasoning = reasoning.partition(_THINK) if _THINK in reasoning else ("", "", reasoning)
    apart = {"reasoning_content": reasoning.strip()} if reasoning.strip() else {}
    return {**message, **apart, "content": (before + content.lstrip()).lstrip()}
