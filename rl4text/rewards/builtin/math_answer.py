"""Checks the final answer to a maths problem."""

import re
from collections.abc import Iterable, Iterator, Sequence

import regex

from rl4text.rewards.base import Reward, SingleReward
from rl4text.rewards.builtin._answers import Answer, find_marked
from rl4text.rewards.builtin._checked import checked
from rl4text.rewards.builtin._latex import as_latex
from rl4text.rewards.builtin._numbers import MAX_LENGTH, read_number, undecorated, with_decimal_point
from rl4text.rewards.builtin._patterns import Pattern
from rl4text.rewards.builtin._phrases import AND, OR
from rl4text.rewards.builtin._references import ReferenceReward, nonblank_references, refuse_if_most, some_references
from rl4text.rewards.builtin._scripts import FOREIGN, normalized
from rl4text.rewards.builtin._symbolic import equivalent, warm_up
from rl4text.rewards.builtin._thinking import reply, with_opening_tags
from rl4text.rewards.builtin._unmarked import find_unmarked, stated_answer
from rl4text.support.imports import require as require_module
from rl4text.support.settings import NonNegative, Number, Positive
from rl4text.types import Completion, Sample, Score

_WORDS = regex.compile(rf"(?:[\p{{L}}\p{{M}}]{{3,}}|{FOREIGN}+)(?: [\p{{L}}\p{{M}}]+)*")
_SENTENCE = regex.compile(r"(?:(?<![\\\w])\p{L}{2,}+[,.]? +){8}")
_SPACED_NUMBERS = regex.compile(r"-?[\d.]+(?:\s+[\d.]+)+")  # math-verify would add them up.
_TIME_OR_BASE = regex.compile(r"0?(\d\d?:\d\d)\s*(?:([AaPp])\.?[Mm])?|(\d+)_\{?(\d+)\}?")
"""math-verify would read 4:30 as a ratio, and 101_2 without its base."""
_SEVERAL_PARTS = regex.compile(rf"[,;±]|\\pm|{AND}|{OR}")
_BEFORE_THE_VALUE = regex.compile(
    rf"""
      \([A-E]\)\s+(?=[-\d\\])                                   # (C) 12
    | (?:(?![;<>!≠≤≥]|,(?!\d{{3}})|\\(?:[lgn]eq?|not)\b|{AND}|{OR}).)*(?:=|≈|\\approx)   # Total = 3 * 4 = 12
    """,
    regex.VERBOSE | regex.DOTALL,
)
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
            lambda truth: _SENTENCE.search(truth) and not read_number(undecorated(truth)),
            f"The reward {self.name} needs a number or formula in the ground truth, but found only prose.",
            "Name the column of final answers in data.ground_truth, or use judge.",
        )
        bare_truths = map(undecorated, truths)
        self._expects_formulas = not all(read_number(truth) or _WORDS.fullmatch(truth) for truth in bare_truths)
        if self._expects_formulas:
            require_module("math_verify", "math")

    def _load(self) -> Reward:
        if self._expects_formulas:
            warm_up()
        return self

    def _score(self, completion: Completion) -> Score | None:
        truths = [self._truth(reference) for reference in nonblank_references(completion.sample)]
        if not truths:
            return None
        answer = self._answer(completion)
        verdicts = [] if answer is None else [verdict for truth in truths for verdict in self._verdicts(truth, answer)]
        value = self._correct if any(verdicts) else self._wrong if verdicts else self._missing
        if value < 0:
            value = min(0.0, value + self._tool_bonus * completion.tool_calls)
        extras = {"accuracy": float(any(verdicts))}
        return Score(value, extras={**extras, "timed_out": 1.0} if None in verdicts else extras)

    def _answer(self, completion: Completion) -> Answer | None:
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
        answer = None if self._strict else find_unmarked(text)
        # Prose lists its numbers for many reasons, so there "6 or 7" is not taken for a hedge.
        return answer and answer._replace(alternatives=answer.parts[-1:])

    def _truth(self, reference: str) -> Answer:
        if marked := find_marked(reference, self._marker):
            return marked
        return (None if read_number(undecorated(reference)) else find_unmarked(reference)) or _whole(reference)

    def _verdicts(self, truth: Answer, answer: Answer) -> Iterator[bool | None]:
        """One for each way to read the answer. None where time ran out."""
        expected = ", ".join(dict.fromkeys(reversed(truth.alternatives)))
        alternatives = list(dict.fromkeys(answer.alternatives))
        yield len(alternatives) <= _LONGEST_RUN and _all(self._equal(expected, one) for one in alternatives)
        if len(answer.parts) > 1 and _has_several_parts(expected):
            yield self._equal(expected, ", ".join(answer.parts))

    def _equal(self, truth: str, answer: str) -> bool | None:
        """Only what plain reading cannot settle goes to math-verify."""
        bare_truth, bare_answer = undecorated(truth), undecorated(answer)
        if expected := read_number(with_decimal_point(bare_truth) if "{,}" in truth else bare_truth):
            given = read_number(with_decimal_point(bare_answer))
            if given is None and (working := _BEFORE_THE_VALUE.match(bare_answer[:MAX_LENGTH])):
                given = read_number(with_decimal_point(bare_answer[working.end() :].strip()))
                given = (
                    given if given and expected.equals(given) else None
                )  # In 1/3 ≈ 0.33, the exact side may be right.
            if given:
                return expected.equals(given)
        if bare_truth.replace(", ", ",").split() == bare_answer.replace(", ", ",").split() and not expected:
            return True
        if (first := _TIME_OR_BASE.fullmatch(bare_truth)) and (second := _TIME_OR_BASE.fullmatch(bare_answer)):
            return first[1] == second[1] and all(
                a.lower() == b.lower() for a, b in zip(first.groups(), second.groups(), strict=True) if a and b
            )
        if _WORDS.fullmatch(bare_answer) and (expected or _WORDS.fullmatch(bare_truth)):
            return bare_truth.casefold() == bare_answer.casefold()  # As products of letters, anagrams would be equal.
        if not bare_answer or len(answer) > MAX_LENGTH or _SPACED_NUMBERS.fullmatch(bare_answer):
            return False
        return equivalent(as_latex(truth), as_latex(stated_answer(answer) or answer), self._time_limit)


def _whole(text: str) -> Answer:
    text = normalized(text)
    return Answer([text], [text])


def _has_several_parts(truth: str) -> bool:
    bare = undecorated(truth)
    return read_number(bare) is None and _SEVERAL_PARTS.search(bare) is not None


def _all(verdicts: Iterable[bool | None]) -> bool | None:
    """The first verdict that is not True, or else True."""
    return next((verdict for verdict in verdicts if not verdict), True)
