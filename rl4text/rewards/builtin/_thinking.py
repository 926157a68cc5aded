"""Sets a model's reasoning apart from its reply."""

import re

_TAGS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "[THINK]": "[/THINK]",  # Mistral
    "<|channel>thought": "<channel|>",  # Gemma 4
    "<|channel|>analysis": "<|channel|>final<|message|>",  # GPT-OSS
}
_OPENING = re.compile("|".join(map(re.escape, _TAGS)))
_UNCLOSED = re.compile(rf"(?:{_OPENING.pattern})(?!`| tags?\b| and <)")
"""Not where the text only speaks of the tag."""
_CLOSING = re.compile("|".join(map(re.escape, _TAGS.values())))


def without_reasoning(text: str) -> str:
    """The text outside reasoning blocks.

    A block with no opening tag was opened by the prompt. One with no closing tag runs up to `<answer>`, or to the end.
    """
    *closed, last = _CLOSING.split(text)
    kept = [piece[: opening.start()] for piece in closed if (opening := _OPENING.search(piece))]
    if opening := _UNCLOSED.search(last):
        last = last[: opening.start()] + "".join(last[opening.end() :].partition("<answer>")[1:])
    elif not closed:
        return text
    return "".join([*kept, last]).strip()
