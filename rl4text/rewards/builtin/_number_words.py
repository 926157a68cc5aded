"""Reads a number that is written in English words."""

from fractions import Fraction

import regex

from rl4text.rewards.builtin._phrases import SCALES

_ONES = "zero one two three four five six seven eight nine"
_TEENS = "ten eleven twelve thirteen fourteen fifteen sixteen seventeen eighteen nineteen"
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_PARTS = "half third fourth fifth sixth seventh eighth ninth tenth"

_VALUES = {word: value for value, word in enumerate(f"{_ONES} {_TEENS}".split())}
_VALUES |= {word: 10 * value for value, word in enumerate(_TENS.split(), 2)}
_DENOMINATORS = {"quarter": 4} | {word: value for value, word in enumerate(_PARTS.split(), 2)}

PART = rf"(?:{'|'.join(_DENOMINATORS)})"
_BELOW_100 = rf"(?:(?:{_TENS})(?:[-\x20](?:{_ONES})\b)?|{_TEENS}|{_ONES})\b".replace(" ", "|")
_BELOW_1000 = rf"{_BELOW_100}(?:\ hundred(?:\ (?:and\ )?{_BELOW_100})?)?"
NUMBER_IN_WORDS = (
    rf"\b(?>{_BELOW_1000}(?:\ (?:thousand|million|billion)(?:,?\ (?:and\ )?{_BELOW_1000})?){{0,3}}(?:[-\ ]{PART}s?\b)?)"
)


def value_in_words(text: str) -> Fraction:
    """Returns the value of a text that matches `NUMBER_IN_WORDS`."""
    total, group, denominator = 0, 0, 1
    for word in regex.findall(r"[a-z]+", text.lower()):
        if word == "hundred":
            group *= 100
        elif word in SCALES:
            total, group = total + group * SCALES[word], 0
        else:
            group += _VALUES.get(word, 0)
            denominator = _DENOMINATORS.get(word.removesuffix("s"), 1)
    return Fraction(total + group, denominator)
