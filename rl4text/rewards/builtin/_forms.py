"""Looks at how a formula is written, without working out its value."""

from collections import Counter

import regex

from rl4text.rewards.builtin._latex import as_latex
from rl4text.rewards.builtin._scripts import FOREIGN

NAME = regex.compile(r"(?:\\?\p{L}+ ?)+(?:_\{?\w+\}?)?(?:\(\w\))?")
"""The left side of an assignment, such as `x`, `a_n`, `f(x)` or "Total"."""
MOST_FORMULAS = 8

_RELATION = r"(?:[=<>≤≥]=?|\\(?:[lg]eq?|in)(?![a-z]))"
_BOUNDARY = r"(?:^|$|,|\bor\b|\band\b)"
_SOLVED_FOR = regex.compile(
    rf"(?<=(?:{_BOUNDARY}|{_RELATION})\s*)\p{{L}}(?:\(\w\))?(?=\s*{_RELATION})|(?<={_RELATION}\s*)\p{{L}}\s*{_BOUNDARY}"
)
_TERM = regex.compile(r"\d*\.?\d+|\\[a-zA-Z]+|\b(?:or|and)\b|\p{L}")
_LAYOUT = regex.compile(r"1|or|and|\\(?:.?frac|left|right|cdot|times|text\w*|math\w+|infty|cup|in|[lg]eq?|q?quad)")

_OPERATOR = r"[-+*/^=<>]"
_PROSE = regex.compile(
    rf"""
      \$ | \\[()\[\]] | [?:;\n] | [.,](?!\S) | {FOREIGN}
    | (?<![\\\w{{(]|{_OPERATOR}\ ?) (?!sqrt|pi\b|sin\b|cos\b|tan\b|log\b|ln\b) \p{{L}}{{2,}}+
      (?!\ ?{_OPERATOR}[\ \d]|[(^])
    """,
    regex.VERBOSE,
)
_DELIMITED = regex.compile(r"(?|\$+([^$]+)\$+|\\[(\[](.+?)\\[)\]])", regex.DOTALL)
_OPERATION = regex.compile(rf".{_OPERATOR}|\\[a-z]|\(")


def terms(latex: str) -> Counter[str]:
    r"""Counts a formula's numbers, variables and functions.

    These tell `(x+1)^2` from `x^2+2x+1`. They are the same for `\frac{x}{2}` and `\frac{1}{2}x`, and for `x>2` and
    `(2,\infty)`.
    """
    return Counter(term for term in _TERM.findall(_SOLVED_FOR.sub("", latex)) if not _LAYOUT.fullmatch(term))


def formulas_in(question: str) -> list[str]:
    """Returns the last few formulas of a question as LaTeX, whether or not they stand between dollar signs."""
    pieces = (as_latex(piece) for piece in [*_PROSE.split(question), *_DELIMITED.findall(question)])
    return list(dict.fromkeys(piece for piece in pieces if _OPERATION.search(piece)))[-MOST_FORMULAS:]


def split_outside_brackets(text: str, separator: str) -> list[str]:
    """Splits a text at each match of the pattern `separator` that no bracket encloses."""
    parts, start, depth = [], 0, 0
    for found in regex.finditer(rf"(?P<opens>[(\[{{])|(?P<closes>[)\]}}])|{separator}", text):
        depth += bool(found["opens"]) - bool(found["closes"])
        if depth <= 0 and not (found["opens"] or found["closes"]):
            parts.append(text[start : found.start()].strip())
            start = found.end()
    return [*parts, text[start:].strip()]
