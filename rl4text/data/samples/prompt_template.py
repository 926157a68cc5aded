"""Prompt templates, in which only `{column}` is replaced."""

import difflib
import json
import re
from collections.abc import Collection, Mapping
from typing import Any

from rl4text.data.encoding.fields import Filled
from rl4text.data.samples.messages import checked_text
from rl4text.data.sources.cells import plain
from rl4text.data.sources.rows import Row

_PLACEHOLDER = re.compile(r"\{(\w(?:[\w .-]*\w)?)\}")
_LATEX_BEFORE = re.compile(r"(\\[a-zA-Z]{2,}(\{[^{}]*\})*|\^)\Z")
_ANSWER_NAME = re.compile(
    "answer|solution|truth|label|target|gold|reference|output|response|completion|result|letter|reward_model",
    re.IGNORECASE,
)
_NO_COLUMN = "{{{0}}} is not a column. If it is meant as text, write {{ {0} }} or <{0}>."
_LATEX_COLUMN = (
    "{{{0}}} looks like LaTeX, but is a column. To keep it as text, write {{ {0} }}. "
    "To put the column's value between the braces, write {{{{{0}}}}}."
)


def placeholders(text: str) -> list[str]:
    """Lists the names in braces that probably mean columns. The list is empty if `text` is not a template."""
    found = list(_PLACEHOLDER.finditer(text))
    return [match[1] for match in [match for match in found if not _in_latex(match)] or found]


def _in_latex(match: re.Match[str]) -> bool:
    return _LATEX_BEFORE.search(match.string, 0, match.start()) is not None


def _stands_for_answer(match: re.Match[str]) -> bool:
    return _in_latex(match) or match.string.endswith("{", 0, match.start()) or bool(_ANSWER_NAME.search(match[1]))


class Template:
    """A prompt template for rows with the given `columns`. Braces around any other name are plain text."""

    def __init__(self, text: str, columns: Collection[str]) -> None:
        fields = [match for match in _PLACEHOLDER.finditer(text) if match[1] in columns]
        edges = [0, *(edge for match in fields for edge in match.span()), len(text)]
        self.fixed = tuple(text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))
        self.columns = [match[1] for match in fields]
        strays = [name for name in placeholders(text) if name not in columns]
        typos = [name for name in strays if difflib.get_close_matches(name, list(map(str, columns)), cutoff=0.8)]
        self.missing = typos if fields else strays
        """The placeholders that must have been meant as columns, but match none."""
        self.doubts = [
            *((name, _NO_COLUMN.format(name)) for name in strays),
            *((match[1], _LATEX_COLUMN.format(match[1])) for match in fields if _in_latex(match)),
        ]
        """Names that may be meant as columns or as text, each with its problem."""
        self.answer_like = [match[1] for match in fields if _stands_for_answer(match)]
        """Columns whose placeholders look like the instruction for where to write an answer."""

    def fill(self, values: Mapping[str, Any], row: Row) -> Filled:
        filled = Filled(self.fixed, tuple([_as_text(values[column]) for column in self.columns]))
        checked_text(filled, row)
        return filled


def _as_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value := plain(value), list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else str(value)
