"""Small rules on the completion's text."""

import re
from typing import Literal

import regex

from rl4text.rewards.base import SingleReward
from rl4text.rewards.builtin._answers import find_marked
from rl4text.rewards.builtin._checked import checked
from rl4text.rewards.builtin._ngrams import count_ngrams
from rl4text.rewards.builtin._patterns import Pattern
from rl4text.rewards.builtin._references import ReferenceReward, nonblank_references
from rl4text.rewards.builtin._scripts import normalized, spaced
from rl4text.rewards.builtin._thinking import reply
from rl4text.support.settings import Count
from rl4text.types import Completion

# A mark may open inside the bold type, so that only its end is left.
_STYLED = re.compile(r"(?:\*\*)?(.+)\*\*|\*(.+)\*|`(.+)`|\$(.+)\$|\\(?:text(?:bf|rm)?|math(?:rm|bf))\{(.+)\}")
_PUNCTUATION = regex.compile(r"(?!(?<!\w)[-.]\d|(?<=\d)[-./:]\d)\p{P}")  # -5 is not 5, nor 3.5 35.


class ExactMatch(ReferenceReward, SingleReward):
    """1 where the reply, or the answer that it marks, is one of the references, however it is spaced. Otherwise 0."""

    @checked
    def __init__(
        self, *, marker: str | None = None, ignore_case: bool = False, ignore_punctuation: bool = False
    ) -> None:
        self._marker, self._ignore_case, self._ignore_punctuation = marker, ignore_case, ignore_punctuation

    def _score(self, completion: Completion) -> bool | None:
        truths, truth = nonblank_references(completion.sample), completion.sample.ground_truth
        if not truths:
            return None
        if isinstance(truth, bool | float):  # As the data's file may have spelled it.
            truths.append(str(truth).lower().removesuffix(".0"))
        right = [self._words(self._answers(reference)[0]) for reference in truths]
        return all(
            self._words(answer) in right or self._words(_unstyled(answer)) in right
            for answer in self._answers(reply(completion))
        )

    def _answers(self, text: str) -> list[str]:
        marked = find_marked(text, self._marker)
        return marked.alternatives if marked else [normalized(text).strip()]

    def _words(self, text: str) -> list[str]:
        if self._ignore_punctuation:
            text = _PUNCTUATION.sub("", text).strip() or text
        return spaced(text.casefold() if self._ignore_case else text).split()


def _unstyled(answer: str) -> str:
    """Without the Markdown or LaTeX that wraps all of it."""
    styled = _STYLED.fullmatch(answer)
    return "".join(styled.groups("")) if styled else answer


class Regex(SingleReward):
    """1 where `pattern` is found in the text or, with `full`, matches all of it. Otherwise 0."""

    @checked
    def __init__(self, pattern: Pattern, *, full: bool = False) -> None:
        self._pattern, self._full = pattern, full

    def _score(self, completion: Completion) -> bool:
        return (re.fullmatch if self._full else re.search)(self._pattern, completion.text) is not None


class Length(SingleReward):
    """The length in `unit`s or, given a `target`, minus the distance from it as a share of it."""

    @checked
    def __init__(
        self, *, target: Count | None = None, unit: Literal["words", "characters", "tokens"] = "words"
    ) -> None:
        self._target, self._unit = target, unit

    def _score(self, completion: Completion) -> float:
        text = completion.text
        if self._unit == "tokens" and text and not len(completion.token_ids):
            raise ValueError(f"{self.name} cannot count tokens in a completion that has only text. Set unit to words.")
        length = len({"words": spaced(text).split(), "characters": text, "tokens": completion.token_ids}[self._unit])
        return length if self._target is None else -abs(length - self._target) / self._target


class Repetition(SingleReward):
    """Minus the share of the text's `n`-word sequences that repeat an earlier one, in any case: from 0 down to -1."""

    @checked
    def __init__(self, *, n: Count = 3) -> None:
        self._n = n

    def _score(self, completion: Completion) -> float:
        counts = count_ngrams(spaced(completion.text).casefold().split(), self._n)
        return len(counts) / counts.total() - 1 if counts else 0.0
