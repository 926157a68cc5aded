"""Reads a plain number exactly, through the money signs, bold type, units and prose around it."""

import math
from fractions import Fraction
from typing import Literal, NamedTuple

import regex

from rl4text.rewards.builtin._latex import rewriter, with_standard_numbers
from rl4text.rewards.builtin._number_words import NUMBER_IN_WORDS, PART, value_in_words
from rl4text.rewards.builtin._phrases import INEXACT, OR, SCALES, UNITS
from rl4text.rewards.builtin._scripts import FOREIGN, normalized
from rl4text.rewards.builtin._units import UNIT, units_agree

MAX_LENGTH = 1000
"""Characters of an answer that are read."""

_GROUPED = r"(?:\d{1,3}(?:,\d{3})+|\d{1,2}(?:,\d\d)+,\d{3}|[1-9]\d{0,2}(?:\ \d{3})+)(?!\d)"  # 1,000 1,00,000 1 000
DECIMAL = rf"(?:(?:{_GROUPED}|\d+)(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d{{1,3}}(?!\d))?"
SCALE = rf"(?:\s*\\?(?P<scale>{'|'.join(UNITS)})(?![a-z])|(?:\s+(?P<scale>{'|'.join(SCALES)})s?\b){{1,2}})"
_LETTER = r"[\p{L}\p{M}]"

_TEXT = regex.compile(r"\\(?:text(?:bf|rm|it|normal)?|math(?:rm|bf)|mbox|boldsymbol)\s*\{([^{}]*)\}")
_DECORATION = regex.compile(
    r"""
      \\?\p{Sc} | \\[()\[\]!,] | \\(?:left|right|displaystyle)\b | ` | (?<!\d)\*\* | \*\*(?![\d(-])
    | [\p{Emoji_Presentation}\N{HEAVY CHECK MARK}\N{CHECK MARK}\ufe0f]
    """,
    regex.VERBOSE,
)
_SPACE = regex.compile(r"\\[ ;:]|\\q?quad\b|~(?<=\S~)|°|\^\s*\{?\\circ\}?")
_NUMBER = rf"""
    (?P<sign>[-+\N{{EN DASH}}]?|negative\ |(?<![\d)]\s*)minus\ )\s{{0,3}}
    (?:(?P<whole>\d+)(?:\ ?(?=\\frac)|\ (?=\d\d?/\d)))?
    (?: \\frac\{{(?P<top>-?{DECIMAL})\}}\{{(?P<bottom>-?{DECIMAL})\}}
      | (?P<top>(?>{DECIMAL}))(?:\s*/\s*(?P<bottom>(?>{DECIMAL})))? )
    (?P<half>\s+and\ a\ half\b)?+ {SCALE}?+
"""
_ANYWHERE = regex.compile(_NUMBER, regex.VERBOSE | regex.IGNORECASE)
_STATED = regex.compile(
    rf"""
    (?P<lead>
        {_LETTER}++(?:[ ,']+{_LETTER}++)+?:?\s+ | {_LETTER}{{3,}}:\s*
      | (?:about|approximately|exactly|USD?|EUR|Rs\.?)\s*
      | (?={_LETTER}*?{FOREIGN}){_LETTER}[\p{{L}}\p{{M}}\s,:\N{{EM DASH}}]*+ )?
    {_NUMBER} (?P<tail>.*)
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
    | (?:\s+|/|(?=\p{{L}}{{2}})){UNIT}$                                 # 2m may be algebra.
    | \s+\([^()]*(?:\ \p{{L}}{{2}}|=)[^()]*\)(?:$|\.)                  # A remark in brackets.
    | \s*(?:<[|/]|\[[A-Z]{{3}})                                       # A special token.
    """,
    regex.VERBOSE,
)
_MORE_THAN_A_NUMBER = regex.compile(
    rf"""
      [\s(]*(?:sqrt|sin|cos|tan|log|exp|pi|squared|cubed|factorial)\b | \s*(?:的[平立]方|の\d乗|в\ квадрате)
    | \s+{_LETTER}+,?\s+(?:and\s+)?-?\d    # 3 hours 20, 3 to 4, 3 apples and 4
    | (?:\s+{_LETTER}+)?[\s(]+(?:
          (?:or|plus|minus|point|to|times)\ {NUMBER_IN_WORDS} | and\ (?:a|{NUMBER_IN_WORDS})[-\ ]{PART}
        | or\ (?:more|less|fewer|greater|higher|lower|so|not)\b | at\ (?:least|most)\b )
    | \s+(?!quarter){PART}s$
    | \s*{FOREIGN}{_LETTER}{{0,2}}\s*-?\d
    | [^.:]{{0,20}}(?:{OR}|\b(?:maybe|perhaps))\s*-?\d
    """,
    regex.VERBOSE | regex.IGNORECASE,
)
_QUALIFIER = regex.compile(rf"{INEXACT}\s*$", regex.VERBOSE | regex.IGNORECASE)
_ANOTHER_NUMBER = regex.compile(r"[^.(]*\d")


_SIMPLER = rewriter(
    {
        r"\\(?:boxed|underline)(?=\{)|(?<=\d)\^?\{? ?(?:st|nd|rd|th)\b\}?": "",
        r"^\\?[({\[]\s*(.*?)\s*\\?[)}\]]$": r"\1",
        r"\\frac\{(\p{L}+)\}\{(\p{L}+(?:\^\d)?)\}$": r" \1/\2",
        r"(?<![\d.^])10\^(?|\{ ?\+?(-?\d+) ?\}|\((-?\d+)\)|(-?\d+))": r"1e\1",
        r"(?<=\d) ?(?:[x*·\N{MULTIPLICATION SIGN}]|\\times|\\cdot) ?1(?=e)": "",
        r"\bper cent\b": "percent",
    }
)
_IN_WORDS = regex.compile(NUMBER_IN_WORDS, regex.IGNORECASE)
_ONLY_WORDS = regex.compile(
    rf"((?:\D*\b(?:is|are|equals) )?(?:negative |minus )?)({NUMBER_IN_WORDS})"
    rf"((?: and a half)?(?: (?!{NUMBER_IN_WORDS})\w+|\W*))",
    regex.IGNORECASE,
)


class Number(NamedTuple):
    value: Fraction
    scale: Fraction = Fraction(1)
    """The factor of a sign or word after the value, such as % or "million"."""
    scale_name: str = ""
    notation: Literal["decimal", "scientific", "fraction", "mixed", "words"] = "decimal"
    places: int = 0
    """The digits after the decimal point."""
    is_simplified: bool = True
    """False for a division that is left undone, such as 84/2 or 6/8."""
    tail: str = ""
    """The text after the number, which may open with a unit."""

    @property
    def amount(self) -> Fraction:
        return self.value * self.scale

    @property
    def tolerance(self) -> Fraction:
        """How far the exact value may be from a long decimal, such as 0.333333. It is 0 for any other number."""
        if self.places < 5 or abs(self.value) * 10**self.places < 10**5:
            return Fraction(0)
        return max(self.scale / 10**self.places / 2, abs(self.amount) / 10**14)  # A float has rounding errors too.

    def equals(self, answer: "Number", question: str = "") -> bool:
        """50% equals both 50 and 0.5, as data sets write either. So does 5 million equal 5, if asked in millions."""
        if not units_agree(self.tail, answer.tail):
            return False
        if self.value == answer.value and 1 in (self.scale, answer.scale):
            name = self.scale_name or answer.scale_name
            return not name or name in UNITS or bool(regex.search(rf"(?i)\b(?:in|many) {name}", question))
        return abs(self.amount - answer.amount) <= self.tolerance


def undecorated(answer: str) -> str:
    """Returns the answer without what changes only its look."""
    answer = _SPACE.sub(" ", _TEXT.sub(r" \1", normalized(answer)).replace("{,}", ","))
    return _DECORATION.sub("", answer).strip(" \t\r\n*_").rstrip(". ")


def read_number(answer: str) -> Number | None:
    """Returns the one number that an undecorated answer states. A sum, or a choice of numbers, gives None."""
    if len(answer) < MAX_LENGTH and answer.isdecimal():
        return Number(Fraction(answer))
    if words := _ONLY_WORDS.fullmatch(answer[:MAX_LENGTH]):
        number = read_number(f"{words[1]}{value_in_words(words[2])}{words[3]}")
        return number and number._replace(notation="words")
    match = _STATED.fullmatch(_SIMPLER(with_standard_numbers(answer[:MAX_LENGTH])))
    if match is None:
        return None
    lead, tail, end = match["lead"], match["tail"], match.start("tail")
    if not _PROSE.match(match[0], end) or _MORE_THAN_A_NUMBER.match(tail) or (len(answer) > MAX_LENGTH and not tail):
        return None
    if lead and (_QUALIFIER.search(lead) or _ANOTHER_NUMBER.match(tail)):
        return None
    return _as_number(match, tail)


def numbers_in(text: str) -> list[Number]:
    """Returns every number in a text, in digits or in words."""
    text = _SIMPLER(with_standard_numbers(undecorated(text)))
    in_words = [Number(value_in_words(words), notation="words") for words in _IN_WORDS.findall(text)]
    return [*filter(None, map(_as_number, _ANYWHERE.finditer(text))), *in_words]


def changes_a_value(tail: str) -> bool:
    """Returns whether the text after a value is more than its unit, as "or more" and "million" are."""
    return bool(_MORE_THAN_A_NUMBER.match(f" {tail}") or regex.match(SCALE, f" {tail}"))


def _as_number(match: regex.Match[str], tail: str = "") -> Number | None:
    top, bottom, whole = match["top"], match["bottom"], match["whole"]
    numerator, denominator = (Fraction(regex.sub("[, ]", "", part)) for part in (top, bottom or "1"))
    if denominator == 0:
        return None
    part = numerator / denominator
    value = int(whole or 0) + part + Fraction(bool(match["half"]), 2)
    names = [name.lower() for name in match.captures("scale")]
    is_scientific = "e" in top.lower()
    return Number(
        value if match["sign"] in ("", "+") else -value,
        math.prod((Fraction(UNITS.get(name) or SCALES[name]) for name in names), start=Fraction(1)),
        " ".join(names),
        "mixed" if whole or match["half"] else "fraction" if bottom else "scientific" if is_scientific else "decimal",
        0 if bottom or is_scientific else len(top.partition(".")[2]),
        not bottom or (part.denominator == abs(denominator) and not (whole and part >= 1)),
        tail,
    )
