"""Sets a model's reasoning apart from its reply."""

import itertools
import re
from collections.abc import Iterable, Sequence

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
_OPENS_A_TURN = re.compile(rf"(?:{_OPENING.pattern})\s*\Z|(?im:^(?:assistant: *)?){_UNCLOSED.pattern}")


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
