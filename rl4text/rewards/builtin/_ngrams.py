"""Words and runs of words."""

from collections import Counter
from collections.abc import Sequence

import regex

from rl4text.rewards.builtin._scripts import normalized, spaced

Ngram = tuple[str, ...]

_WORD = regex.compile(r"\w+(?:['-]\w+)*")  # For `re`, a vowel sign of Devanagari would end the word.


def words(text: str, word: regex.Pattern[str] = _WORD) -> list[str]:
    """The lower-cased words, without punctuation. In a script without spaces, each character is one."""
    return word.findall(spaced(normalized(text)).lower())


def count_ngrams(tokens: Sequence[str], n: int) -> Counter[Ngram]:
    return Counter(tuple(tokens[start : start + n]) for start in range(len(tokens) - n + 1))
