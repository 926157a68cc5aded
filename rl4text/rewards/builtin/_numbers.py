"""Reads a plain number exactly, through the money signs, bold type, units and prose around it."""

from fractions import Fraction
from typing import NamedTuple

import regex

from rl4text.rewards.builtin._phrases import INEXACT, OR, SCALES, UNITS
from rl4text.rewards.builtin._scripts import FOREIGN, normalized

MAX_LENGTH = 1000
"""Characters of an answer that are read."""

_GROUPED = r"(?:\d{1,3}(?:,\d{3})+|\d{1,2}(?:,\d\d)+,\d{3}|[1-9]\d{0,2}(?:\ \d{3})+)(?!\d)"  # 1,000 1,00,000 1 000
DECIMAL = rf"(?:(?:{_GROUPED}|\d+)(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d{{1,3}}(?!\d))?"
SCALE = rf"(?:\s*\\?(?P<unit>{'|'.join(UNITS)})(?![a-z])|\s+(?P<scale>{'|'.join(SCALES)})\b)"
_LETTER = r"[\p{L}\p{M}]"

_TEXT = regex.compile(r"\\(?:text(?:bf|rm|it|normal)?|math(?:rm|bf)|mbox|boldsymbol)\s*\{([^{}]*)\}")
_DECORATION = regex.compile(
    r"""
      \\?\p{Sc} | \\[()\[\]!,] | \\(?:left|right|displaystyle)\b | \^\s*\{?\\circ\}? | ` | (?<!\d)\*\* | \*\*(?![\d(-])
    | [°\p{Emoji_Presentation}\N{HEAVY CHECK MARK}\N{CHECK MARK}\ufe0f]
    """,
    regex.VERBOSE,
)
_SPACE = regex.compile(r"\\[ ;:]|\\q?quad\b|~(?<=\S~)")
_DECIMAL_COMMA = regex.compile(r"(?<![\d,])(\d+),(\d{1,2}|\d{4,}|(?<=\b0,)\d{3})(?![\d,])")
_NUMBER = regex.compile(
    rf"""
    (?P<lead>
        {_LETTER}++(?:[ ,']+{_LETTER}++)+:?\s+ | {_LETTER}{{3,}}:\s* | (?:about|approximately|exactly|USD|EUR)\s+
      | (?={_LETTER}*?{FOREIGN}){_LETTER}[\p{{L}}\p{{M}}\s,:\N{{EM DASH}}]*+ )?
    (?P<sign>[-+\N{{EN DASH}}]?)\s*
    (?: \\[dt]?frac\{{(?P<over>-?{DECIMAL})\}}\{{(?P<under>-?{DECIMAL})\}}
      | (?:(?P<whole>\d+)\ (?=\d\d?/\d))?(?P<top>(?>{DECIMAL}))(?:\s*/\s*(?P<bottom>(?>{DECIMAL})))? )
    {SCALE}?
    (?P<tail>.*)
    """,
    regex.VERBOSE | regex.DOTALL | regex.IGNORECASE,
)
_PROSE = regex.compile(
    rf"""
      $ | \.+(?:\s|$) | (?<=\s.*)!(?:\s|$)
    | [.,;:]?\s+(?:[-\N{{EN DASH}}\N{{EM DASH}}]\ |\()?
      (?:\p{{L}}{{3}}|\p{{L}}+\ \p{{L}}{{2}}|(?:\p{{L}}+\ ){{4}})    # Fewer letters may be algebra.
    | \.?\p{{L}}{{5}}
    | [.,;:]?\s*\(?{FOREIGN}
    | \s+(?:[kcm]?m|[km]?g|m[lL]|ft|mi)(?:/(?:s|h|hr))?(?:\^?[23]|[²³])?$
    | \s+\([^()]*(?:\ \p{{L}}{{2}}|=)[^()]*\)(?:$|\.)                  # A remark in brackets.
    | \s*(?:<[|/]|\[[A-Z]{{3}})                                       # A special token.
    """,
    regex.VERBOSE,
)
_MORE_THAN_A_NUMBER = regex.compile(
    rf"""
      [\s(]*(?:sqrt|sin|cos|tan|log|exp|pi|squared|cubed|factorial)\b | \s*(?:的[平立]方|の\d乗|в\ квадрате)
    | \s+{_LETTER}+\s+(?:and\s+)?-?\d      # 3 hours 20, 3 to 4, 3 apples and 4
    | \s*{FOREIGN}{_LETTER}{{0,2}}\s*-?\d
    | [^.:]{{0,20}}(?:{OR}|\b(?:maybe|perhaps))\s*-?\d
    """,
    regex.VERBOSE | regex.IGNORECASE,
)
_QUALIFIER = regex.compile(rf"{INEXACT}\s*$", regex.VERBOSE | regex.IGNORECASE)
_ANOTHER_NUMBER = regex.compile(r"[^.(]*\d")


class Number(NamedTuple):
    value: Fraction
    unit: Fraction = Fraction(1)

    def equals(self, other: "Number") -> bool:
        """50% equals both 50 and 0.5, since data sets write percentages either way."""
        as_written = self.value == other.value and 1 in (self.unit, other.unit)
        return as_written or self.value * self.unit == other.value * other.unit


def undecorated(answer: str) -> str:
    """The answer without what changes only its look."""
    answer = _SPACE.sub(" ", _TEXT.sub(r" \1", normalized(answer)).replace("{,}", ","))
    return _DECORATION.sub("", answer).strip(" \t\r\n*_").rstrip(". ")


def with_decimal_point(answer: str) -> str:
    """3,5 as 3.5. It may also be a list of two numbers, so only the caller can say whether this is meant."""
    return _DECIMAL_COMMA.sub(r"\1.\2", answer)


def read_number(answer: str) -> Number | None:
    """The one number that an undecorated answer states, or None for anything else, a choice of numbers included."""
    if len(answer) < MAX_LENGTH and answer.isdecimal():
        return Number(Fraction(answer))
    match = _NUMBER.fullmatch(answer[:MAX_LENGTH])
    if match is None:
        return None
    lead, tail, end = match["lead"], match["tail"], match.start("tail")
    if not _PROSE.match(match[0], end) or _MORE_THAN_A_NUMBER.match(tail) or (len(answer) > MAX_LENGTH and not tail):
        return None
    if lead and (_QUALIFIER.search(lead) or _ANOTHER_NUMBER.match(tail)):
        return None
    top, bottom = (match["over"] or match["top"]), (match["under"] or match["bottom"] or "1")
    numerator, denominator = (Fraction(regex.sub("[, ]", "", part)) for part in (top, bottom))
    if denominator == 0:
        return None
    value = (int(match["whole"] or 0) + numerator / denominator) * SCALES.get((match["scale"] or "").lower(), 1)
    unit = Fraction(UNITS.get((match["unit"] or "").lower(), "1"))
    return Number(value if match["sign"] in ("", "+") else -value, unit)
