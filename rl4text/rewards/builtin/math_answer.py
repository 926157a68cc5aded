"""Checks the final answer to a maths problem."""

import re

from rl4text.rewards.base import SingleReward
from rl4text.rewards.builtin._answers import marked_answer
from rl4text.rewards.builtin._checked import checked
from rl4text.rewards.builtin._numbers import DECIMAL, MAX_LENGTH, read_number, undecorated
from rl4text.rewards.builtin._patterns import Pattern
from rl4text.rewards.builtin._symbolic import equivalent
from rl4text.support.settings import NonNegative, Number, Positive
from rl4text.types import Completion, Score

_CANDIDATE = re.compile(
    rf"(?<!\\)\$(?!\s)([^$\n]+)(?<![\s\\])\$(?!\d)|\\\((.{{1,200}}?)\\\)|((?:(?<![\w)])-)?{DECIMAL}(?:/\d+|%)?)"
)
_SENTENCE = re.compile(r"(?<![\\\w])[^\W\d_]{2,} +[^\W\d_]{2,}")
_WORDS = re.compile(r"[^\W\d_]{3,}(?: [^\W\d_]+)*")
_SPACED_NUMBERS = re.compile(r"-?[\d.]+(?:\s+[\d.]+)+")  # math-verify would add them up.


class Math(SingleReward):
    """`correct`, `wrong` or `missing`, by the last answer in a box, in `<answer>` tags, or after `####` or `marker`.

    Unless `strict`, a text with no mark answers with its last number or formula. A text in which the pattern `require`
    is not found has no answer. `tool_bonus` for each tool call is added to a negative score, up to 0. An expression
    that cannot be compared in `time_limit` seconds is wrong.
    """

    needs_ground_truth = True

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

    def _score(self, completion: Completion) -> Score | None:
        truths = [self._truth(reference) for reference in completion.sample.references if reference.strip()]
        if not truths:
            return None
        answer = self._answer(completion.text)
        verdicts = [] if answer is None else [self._equal(truth, answer) for truth in truths]
        value = self._correct if any(verdicts) else self._wrong if verdicts else self._missing
        if value < 0:
            value = min(0.0, value + self._tool_bonus * completion.tool_calls)
        extras = {"accuracy": float(any(verdicts))}
        return Score(value, extras={**extras, "timed_out": 1.0} if None in verdicts else extras)

    def _answer(self, text: str) -> str | None:
        captured = None
        if self._require is not None:
            matches = list(re.finditer(self._require, text, re.DOTALL))
            if not matches:
                return None
            captured = matches[-1][matches[-1].lastindex] if matches[-1].lastindex else None
        return marked_answer(text, self._marker) or captured or (None if self._strict else _unmarked_answer(text))

    def _truth(self, reference: str) -> str:
        if marked := marked_answer(reference, self._marker):
            return marked
        return reference if read_number(undecorated(reference)) else _unmarked_answer(reference) or reference

    def _equal(self, truth: str, answer: str) -> bool | None:
        """None where time ran out. Only what plain reading cannot settle goes to math-verify."""
        bare_truth, bare_answer = undecorated(truth), undecorated(answer)
        expected, given = read_number(bare_truth), read_number(bare_answer)
        if expected and given:
            return expected.equals(given)
        if bare_truth.split() == bare_answer.split():
            return True
        if _WORDS.fullmatch(bare_answer) and (expected or _WORDS.fullmatch(bare_truth)):
            return bare_truth.casefold() == bare_answer.casefold()  # As products of letters, anagrams would be equal.
        if not bare_answer or len(answer) > MAX_LENGTH or _SPACED_NUMBERS.fullmatch(bare_answer):
            return False
        return equivalent(_as_latex(truth), _as_latex(answer), self._time_limit)


def _unmarked_answer(text: str) -> str | None:
    """All of a text that is one formula, or else its last formula or number."""
    text = text.strip()
    if ("\n" not in text or r"\begin" in text) and not _SENTENCE.search(re.sub(r"\\text\{[^{}]*\}", "", text)):
        return text or None
    candidates = _CANDIDATE.findall(text)
    return "".join(candidates[-1]) if candidates else None


def _as_latex(answer: str) -> str:
    return re.sub(r"(?<!\\)(?:\$|\\[()\[\]])", "", answer).strip(" \n*").rstrip(".").replace("**", "^")
