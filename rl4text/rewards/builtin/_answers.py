"""Finds the answer that a text marks as final."""

import functools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import regex

from rl4text.rewards.builtin._numbers import undecorated
from rl4text.rewards.builtin._phrases import AND, ANSWER, CORRECTION, OR
from rl4text.rewards.builtin._scripts import FOREIGN, normalized

_FLAGS = regex.VERBOSE | regex.IGNORECASE
_BRACES = re.compile(r"\\\\?(?:boxed|fbox)\s*\{|\\.|[{}]", re.DOTALL)
_BARE_BOX = re.compile(r"\\boxed +([^\s{$][^\s$]*)")
_HASHES = re.compile(r"####+")
_ANSWER_HEADING = regex.compile(
    rf"[\ *]*+(?:\p{{L}}{{1,12}}\ ){{0,2}}?\p{{Han}}{{0,2}}{ANSWER}[\ *]*+(?::|(?=\r?\n))", _FLAGS
)
_HEADING = regex.compile(  # Words after the hashes, with more lines below them.
    rf"""
    [\ *\p{{So}}\ufe0f]*+ (?:(?:\d+[.)]|\(\w\))[\ *]*+)? (?!(?:the\ |final\ )*{ANSWER}.{{0,80}}\d)
    (?:\p{{L}}{{3}}|{FOREIGN}).{{0,200}}+\n
    """,
    _FLAGS,
)
_LINE = re.compile(r"[\s*:]*(\$\$.{1,1000}?\$\$|\\\[.{1,1000}?\\\]|[^\n]*)", re.DOTALL)

_BULLET = regex.compile(r"\.?\s*\n\s*(?:[-*•]|\d+[.)]|\(?[a-z]\))\ ")
_NEW_THOUGHT = regex.compile(rf"[.!?](?:\s|$)|\b(?:not|but|rather|instead)\b|{CORRECTION}", _FLAGS)
_ALTERNATIVE = regex.compile(rf"(?:,|,?\s*{AND}|/)$|.*{OR}", _FLAGS | regex.DOTALL)
_LONGEST_GAP = 60


class Span(NamedTuple):
    """A part of a text that holds an answer."""

    start: int
    end: int
    content: str


class Answer(NamedTuple):
    parts: list[str]
    """The last run of boxes, in order. For any other mark, the one answer."""
    alternatives: list[str]
    """The last part, and those that a space, a comma, "and" or "or" puts on a level with it."""


def find_marked(text: str, marker: str | None = None) -> Answer | None:
    """Returns a reply's last mark: a box, `<answer>` tags, or the rest of the line after `####` or `marker`."""
    text = normalized(text).rstrip()
    boxed = sorted(boxes(text))
    boxed = [box for box in boxed if box.content.strip()] or boxed  # An empty one only repeats the instructions.
    last = max([*_tags(text), *_after_hashes(text), *_after_marker(text, marker)], default=None)
    if last is None or (boxed and boxed[-1].end > last.start):
        return last_run(text, boxed)
    return last_run(text, [last])


def last_run(text: str, spans: list[Span]) -> Answer | None:
    """The last span, with those that lead up to it in the same sentence or list."""
    if not spans or not spans[-1].content.strip():
        return None
    parts, alternatives, later = [spans[-1].content.strip()], 1, spans[-1]
    for span in reversed(spans[:-1]):
        if span.end > later.start:  # A box around a box.
            continue
        if later.start - span.end > _LONGEST_GAP:
            break
        gap = undecorated(f"|{_BULLET.sub(' ', text[span.end : later.start])}|")[1:-1].strip()
        if _NEW_THOUGHT.search(gap):
            break
        is_alternative = _ALTERNATIVE.match(gap) or not text[span.end : later.start].strip(" ")
        alternatives += alternatives == len(parts) and bool(is_alternative)
        parts.append(span.content.strip())
        later = span
    return Answer(parts[::-1], parts[:alternatives])


def boxes(text: str) -> Iterator[Span]:
    r"""Each `\boxed{…}` that is closed."""
    if "\\boxed" not in text and "\\fbox" not in text:
        return
    opened: list[re.Match[str]] = []
    for token in _BRACES.finditer(text):
        if token[0] == "}" and opened:
            opening = opened.pop()
            if opening[0] != "{":
                yield Span(opening.start(), token.end(), text[opening.end() : token.start()])
        elif token[0].endswith("{") and token[0] != r"\{":
            opened.append(token)
    yield from (Span(*box.span(), box[1]) for box in _BARE_BOX.finditer(text))


def _tags(text: str) -> Iterable[Span]:
    before, opened, inside = text.rpartition("</answer>")[0].rpartition("<answer>")
    start, content = len(before + opened), inside.partition("</answer>")[0]
    return [Span(start, start + len(content), content)] if opened else []


def _after_hashes(text: str) -> Iterable[Span]:
    for hashes in reversed(list(_HASHES.finditer(text))):
        if heading := _ANSWER_HEADING.match(text, hashes.end()):
            return [_line(text, heading.end())]
        if not _HEADING.match(text, hashes.end()):
            return [_line(text, hashes.end())]
    return []


def _after_marker(text: str, marker: str | None) -> Iterable[Span]:
    found = marker and _marker_pattern(marker).search(text)
    return [_line(text, found.end())] if found else []


@functools.cache
def _marker_pattern(marker: str) -> regex.Pattern[str]:
    """It finds the last one, also where bold type ends before the colon."""
    return regex.compile(regex.escape(normalized(marker)).replace(":", r"\*{0,2}:"), regex.REVERSE)


def _line(text: str, start: int) -> Span:
    """The rest of the line or, if that is empty, the next one. A displayed formula is one line."""
    line = _LINE.match(text, start)
    assert line is not None
    return Span(start, line.end(), line[1].partition("</answer>")[0])
