"""Checks the final answer to a maths problem."""

import re
from collections.abc import Iterator, Sequence

import regex

from rl4text.rewards.base import Reward, SingleReward
from rl4text.rewards.builtin._answers import Answer, find_marked
from rl4text.rewards.builtin._checked import checked
from rl4text.rewards.builtin._equality import WORDS, Comparison, all_true, plain_number
from rl4text.rewards.builtin._numbers import MAX_LENGTH, read_number, undecorated
from rl4text.rewards.builtin._patterns import Pattern
from rl4text.rewards.builtin._phrases import AND, OR
from rl4text.rewards.builtin._references import (
    ReferenceReward,
    nonblank_references,
    question,
    refuse_if_most,
    some_references,
)
from rl4text.rewards.builtin._scripts import normalized
from rl4text.rewards.builtin._symbolic import warm_up
from rl4text.rewards.builtin._thinking import reply, with_opening_tags
from rl4text.rewards.builtin._unmarked import find_unmarked, stated_answer
from rl4text.support.imports import require as require_module
from rl4text.support.settings import NonNegative, Number, Positive
from rl4text.types import Completion, Sample, Score

_SENTENCE = regex.compile(r"(?:(?<![\\\w])\p{L}{2,}+[,.]? +){8}")
_SEVERAL_PARTS = regex.compile(rf"[,;±]|\\pm|{AND}|{OR}")
_LONGEST_RUN = 20


class Math(ReferenceReward, SingleReward):
    """`correct`, `wrong` or `missing`, by the last answer in a box, in `<answer>` tags, or after `####` or `marker`.

    Unless `strict`, a text with no mark answers with its last number or formula. A text in which the pattern `require`
    is not found has no answer. `tool_bonus` for each tool call is added to a negative score, up to 0. An expression
    that cannot be compared in `time_limit` seconds of CPU time is wrong.
    """

    _expects_formulas = True
    """False once `prepare` has seen only plain numbers, for which math-verify may never be needed."""

    @checked
    def __init__(
        self,
        *,
        marker: str | None = None,
        strict: bool = True,
        require: Pattern | None = None,
        correct: Number = 1.0,
        wrong: Number = 0.0,
        missing: Number = 0.0,
        tool_bonus: NonNegative = 0.0,
        time_limit: Positive = 3.0,
    ) -> None:
        self._marker, self._strict, self._require = marker, strict, require
        self._correct, self._wrong, self._missing = correct, wrong, missing
        self._tool_bonus, self._time_limit = tool_bonus, time_limit

    def prepare(self, samples: Sequence[Sample]) -> None:
        super().prepare(samples)
        truths = [self._truth(reference).parts[-1] for reference in some_references(samples)]
        refuse_if_most(
            truths,
            _is_prose,
            f"The reward {self.name} needs a number or formula in the ground truth, and skips a row with only prose.",
            "Name the column of final answers in data.ground_truth, or use judge.",
        )
        self._expects_formulas = not all(plain_number(truth) or WORDS.fullmatch(undecorated(truth)) for truth in truths)
        if self._expects_formulas:
            require_module("math_verify", "math")

    def _load(self) -> Reward:
        if self._expects_formulas:
            warm_up()
        return self

    def _score(self, completion: Completion) -> Score | None:
        truths = [self._truth(reference) for reference in nonblank_references(completion.sample)]
        if all(_is_prose(truth.parts[-1]) for truth in truths):
            return None
        asked = question(completion.sample)[-MAX_LENGTH:]
        answer, comparison = self._answer(completion, asked), Comparison(asked, self._time_limit)
        verdicts = [one for truth in truths for one in self._verdicts(truth, answer, comparison)] if answer else []
        value = self._correct if any(verdicts) else self._wrong if verdicts else self._missing
        if value < 0:
            value = min(0.0, value + self._tool_bonus * completion.tool_calls)
        extras = {"accuracy": float(any(verdicts))}
        return Score(value, extras={**extras, "timed_out": 1.0} if None in verdicts else extras)

    def _answer(self, completion: Completion, asked: str) -> Answer | None:
        text, captured = reply(completion), None
        if self._require is not None:
            matches = list(re.finditer(self._require, completion.text, re.DOTALL))
            matches = matches or list(re.finditer(self._require, with_opening_tags(completion), re.DOTALL))
            if not matches:
                return None
            captured = matches[-1][matches[-1].lastindex] if matches[-1].lastindex else None
            captured = captured if captured and captured.strip() in text else None  # It may lie in the reasoning.
        if answer := find_marked(text, self._marker) or (captured and _whole(captured)):
            return answer
        answer = None if self._strict else find_unmarked(_without_quotes(text, asked))
        # Prose lists its numbers for many reasons, so there "6 and 7" is not taken for a hedge.
        return answer and answer._replace(alternatives=answer.parts[-1:])

    def _truth(self, reference: str) -> Answer:
        if marked := find_marked(reference, self._marker):
            return marked
        return (None if read_number(undecorated(reference)) else find_unmarked(reference)) or _whole(reference)

    def _verdicts(self, truth: Answer, answer: Answer, comparison: Comparison) -> Iterator[bool | None]:
        """Yields a verdict for each way to read the answer, which is None where time ran out."""
        expected = ", ".join(dict.fromkeys(reversed(truth.alternatives)))
        alternatives = list(dict.fromkeys(answer.alternatives))
        yield len(alternatives) <= _LONGEST_RUN and all_true(comparison.equal(expected, one) for one in alternatives)
        if len(answer.parts) > 1 and not plain_number(expected) and _SEVERAL_PARTS.search(undecorated(expected)):
            yield comparison.equal(expected, ", ".join(answer.parts))


def _whole(text: str) -> Answer:
    text = normalized(text)
    return Answer([text], [text])


def _is_prose(truth: str) -> bool:
    return _SENTENCE.search(truth) is not None and not plain_number(truth)


def _without_quotes(text: str, asked: str) -> str:
    """Removes the question's own sentences, whose numbers are no answer."""
    for sentence in regex.split(r"(?<=[.?!])\s+|\n", asked):
        if len(sentence.split()) > 2 and not stated_answer(sentence):  # A worked example may have the same answer.
            text = text.replace(sentence.strip(), "")
    return text
