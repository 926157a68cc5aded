"""Small rules on the completion's text."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import Field

from rl4text.errors import UsageError
from rl4text.rewards.base import SingleReward
from rl4text.rewards.builtin._answers import marked_answer
from rl4text.rewards.builtin._checked import checked
from rl4text.rewards.builtin._ngrams import count_ngrams
from rl4text.rewards.builtin._numbers import undecorated
from rl4text.rewards.builtin._patterns import Pattern
from rl4text.support.settings import Count
from rl4text.types import Completion, Sample


class ExactMatch(SingleReward):
    """1 where the text, or the answer that it marks, is one of the references, however it is spaced. Otherwise 0."""

    needs_ground_truth = True

    @checked
    def __init__(
        self, *, marker: str | None = None, ignore_case: bool = False, ignore_punctuation: bool = False
    ) -> None:
        self._marker, self._ignore_case, self._ignore_punctuation = marker, ignore_case, ignore_punctuation

    def _score(self, completion: Completion) -> bool | None:
        references = completion.sample.references
        if not references:
            return None
        return self._words(completion.text) in [self._words(reference) for reference in references]

    def _words(self, text: str) -> list[str]:
        text = unicodedata.normalize("NFC", marked_answer(text, self._marker) or text)
        if self._ignore_punctuation:
            text = "".join(char for char in text if not unicodedata.category(char).startswith("P"))
        return (text.casefold() if self._ignore_case else text).split()


class MultipleChoice(SingleReward):
    """1 where the text picks the right letter of `choices`, and no other. The ground truth is a letter or an index."""

    needs_ground_truth = True

    _STATEMENT = re.compile(r"\b(?:answer|option|choice)(?: is\b:?|\**:)[\s*]*(?:option )?", re.IGNORECASE)
    _PICK = re.compile(r"\(?([A-Za-z])(?:[.):]|\s*$|(?=[,\n]|\s+(?:-|because\b|since\b|is\b)))")
    _SECOND_PICK = re.compile(r"[\s,]*(?:(?:or|and|/)\s*\(?[A-Z]\b|\(?[A-Z](?:[.),]|$))|.*\n\s*\(?[A-Z][.)]\s")

    @checked
    def __init__(
        self, *, choices: Annotated[str, Field(pattern="^[A-Z]+$")] = "ABCDEFGHIJ", marker: str | None = None
    ) -> None:
        self._choices, self._marker = choices, marker

    def prepare(self, samples: Sequence[Sample]) -> None:
        super().prepare(samples)
        for sample in samples:
            self._right_letters(sample)

    def _score(self, completion: Completion) -> bool | None:
        right = self._right_letters(completion.sample)
        return self._pick(completion.text) in right if right else None

    def _right_letters(self, sample: Sample) -> list[str]:
        by_index = {str(index): letter for index, letter in enumerate(self._choices)}
        letters = []
        for reference in sample.references:
            letter = by_index.get(reference) or self._pick(reference)
            if letter is None or letter not in self._choices:
                raise UsageError(
                    f"The reward {self.name} needs one of {', '.join(self._choices)}, or an index from 0, "
                    f"as the ground truth, not {reference[:80]!r}."
                )
            letters.append(letter)
        return letters

    def _pick(self, text: str) -> str | None:
        stated = self._STATEMENT.split(marked_answer(text, self._marker) or text)[-1]
        answer = undecorated(stated)
        pick = self._PICK.match(answer)
        return pick[1].upper() if pick and not self._SECOND_PICK.match(answer, pick.end()) else None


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
        length = len({"words": text.split(), "characters": text, "tokens": completion.token_ids}[self._unit])
        return length if self._target is None else -abs(length - self._target) / self._target


class Repetition(SingleReward):
    """Minus the share of the text's `n`-word sequences that repeat an earlier one, in any case: from 0 down to -1."""

    @checked
    def __init__(self, *, n: Count = 3) -> None:
        self._n = n

    def _score(self, completion: Completion) -> float:
        counts = count_ngrams(completion.text.casefold().split(), self._n)
        return len(counts) / counts.total() - 1 if counts else 0.0
