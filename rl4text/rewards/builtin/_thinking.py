"""Sets a model's reasoning apart from its reply."""

import itertools
import re
from collections.abc import Iterable, Sequence

from rl4text.types import Completion, Prompt, content_text

_TAGS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "[THINK]": "[/THINK]",  # Mistral
    "<|channel>thought": "<channel|>",  # Gemma 4
    "<|channel|>analysis": "<|channel|>final<|message|>",  # GPT-OSS
    "to=self<|message|>": "to=user<|message|>",  # Muse
    "<|content_thinking|>": "<|content_text|>",  # Inkling
}
_OPENING = re.compile("|".join(map(re.escape, _TAGS)))
_UNCLOSED = re.compile(rf"(?:{_OPENING.pattern})(?!`(?!`)| tags?\b| and <)")
"""This skips a tag that the text only speaks of."""
_CLOSING = re.compile("|".join(map(re.escape, _TAGS.values())))
_OPENS_A_TURN = re.compile(rf"(?:{_OPENING.pattern})\s*\Z|(?im:^|assistant:? *){_UNCLOSED.pattern}")


def reply(completion: Completion) -> str:
    """Returns what a completion says outside its reasoning. Every built-in that reads an answer reads this."""
    return without_reasoning(with_opening_tags(completion), finished=completion.finished)


def with_opening_tags(completion: Completion) -> str:
    """Returns the completion's text, with a `<think>` before each turn for which the prompt opened one."""
    text = completion.text
    starts = {*(completion.reasoning_starts or ()), *([0] if _leaves_reasoning_open(completion.sample.prompt) else [])}
    for start in sorted(starts, reverse=True):
        if not _OPENING.match(text[start:].lstrip()):
            text = f"{text[:start]}<think>\n{text[start:]}"
    return text


def is_cut_in_reasoning(completion: Completion) -> bool:
    """Returns whether the length limit ended the completion before it had replied."""
    return not completion.finished and bool(completion.text.strip()) and not reply(completion)


def without_reasoning(text: str, *, finished: bool = True) -> str:
    """Returns the text outside reasoning blocks.

    A block with no opening tag was opened by the prompt. One with no closing tag runs to the end or, in a finished
    text, up to `<answer>`.
    """
    *closed, last = _CLOSING.split(text)
    kept = [piece[: opening.start()] for piece in closed if (opening := _OPENING.search(piece))]
    if opening := _UNCLOSED.search(last):
        answer = "".join(last[opening.end() :].partition("<answer>")[1:])
        last = last[: opening.start()] + (answer if finished else "")
    elif not closed:
        return text
    return "".join([*kept, last]).strip()


def reasoning_starts(prompt_ends: Iterable[str], turns: Sequence[str]) -> tuple[int, ...]:
    """Returns `Completion.reasoning_starts`, given each turn's text and the last few tokens before it."""
    starts = itertools.accumulate((len(turn) + 1 for turn in turns[:-1]), initial=0)
    return tuple(start for start, end in zip(starts, prompt_ends, strict=False) if end.rstrip().endswith((*_TAGS,)))


def _leaves_reasoning_open(prompt: Prompt) -> bool:
    """Returns whether a text prompt, or the start of the assistant's turn that ends a chat, stops inside a block."""
    if not isinstance(prompt, str):
        prompt = content_text(prompt[-1].get("content")) if prompt and prompt[-1].get("role") == "assistant" else ""
    return bool(_OPENING.search(prompt) and _OPENS_A_TURN.search(_CLOSING.split(prompt)[-1]))
