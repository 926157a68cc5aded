"""Finds a text's fenced code blocks."""

import re

_OPENING = re.compile(r"(?P<before>[^`]*)(?P<fence>`{3,}+)[ \t]*+(?P<language>[\w+#-]*+)[^`]*")


def fenced_blocks(text: str) -> list[tuple[str, str]]:
    """Each block's language and code. Unlike in Markdown, a fence may share its line with prose or code."""
    blocks = []
    lines = iter(text.replace("\r\n", "\n").split("\n"))
    for line in lines:
        if opening := _OPENING.fullmatch(line):
            margin = "" if opening["before"].strip() else opening["before"]
            fence, code = opening["fence"], []
            for inner in lines:
                is_deeper = inner.startswith(f"{margin}    ") and inner.lstrip().startswith("`")  # In a docstring.
                closes = not is_deeper and (inner.lstrip().startswith(fence) or inner.rstrip().endswith(fence))
                code.append((inner.partition(fence)[0] if closes else inner).removeprefix(margin))
                if closes:
                    break
            blocks.append((opening["language"], "\n".join(code)))
    return blocks
