"""Decides whether an answer is the ground truth, worked out as far as the question asks."""

import functools
from collections.abc import Iterable
from fractions import Fraction
from typing import NamedTuple

import regex

from rl4text.rewards.builtin._forms import NAME, formulas_in, split_outside_brackets, terms
from rl4text.rewards.builtin._latex import as_latex
from rl4text.rewards.builtin._numbers import MAX_LENGTH, Number, changes_a_value, numbers_in, read_number, undecorated
from rl4text.rewards.builtin._phrases import AND, OR
from rl4text.rewards.builtin._scripts import FOREIGN
from rl4text.rewards.builtin._symbolic import equivalent
from rl4text.rewards.builtin._units import units_agree, without_units
from rl4text.rewards.builtin._unmarked import stated_answer

WORDS = regex.compile(rf"(?:[\p{{L}}\p{{M}}]{{3,}}|{FOREIGN}+)(?: [\p{{L}}\p{{M}}]+)*|(?i:no)")
_SPACED_NUMBERS = regex.compile(r"-?[\d.]+(?:\s+[\d.]+)+")  # math-verify would add them up.
_TIME_OR_BASE = regex.compile(r"0?(\d\d?:\d\d)\s*(?:([AaPp])\.?[Mm])?|(\d+)_\{?(\d+)\}?")
"""math-verify would read 4:30 as a ratio, and 101_2 without its base."""
_BETWEEN_PARTS = rf";|,(?!\d)|{AND}|{OR}"
_EQUALS = r"(?<![<>!]|\\not)=|≈|\\(?:approx|sim|in)(?![a-z])"
_APPROXIMATELY = regex.compile(r"(?:≈|\\approx)[^,;]*$")
_OPTION = regex.compile(r"^\([A-E]\)\s+(?=[-\d\\])")
_DECIMAL_COMMA = regex.compile(r"(?<![\d,.])(\d{1,3}(?:\.\d{3})+|\d+),(\d{1,2}|\d{4,}|(?<=\b0,)\d{3})(?![\d,])")
_ENDS_IN_VARIABLES = regex.compile(r"(?:frac[{}\d]+ *[a-zA-Z]{1,2}|\d *[a-ln-zA-Z]\^\{?\d\}?|\dmg)\$?$")
"""In `\\frac{1}{2} m` and `6 s^2`, the letters are more likely algebra than units."""
_ATTACHED_UNIT = regex.compile(r"(?<=\d)(?=[mgshLNJWV]$)")


class Comparison(NamedTuple):
    """Compares the answers to one question. A verdict is None where math-verify ran out of time."""

    question: str
    time_limit: float

    def equal(self, truth: str, answer: str) -> bool | None:
        """Returns whether the answer is right. In `1/3 ≈ 0.33`, the exact value counts as well as its rounding."""
        exact_truth = _APPROXIMATELY.split(truth)[0]
        if exact_truth != truth and not NAME.fullmatch(undecorated(exact_truth)) and self.equal(exact_truth, answer):
            return True
        if (verdict := self._equal(truth, answer)) is not False:
            return verdict
        *exact, last = _sides(undecorated(answer))
        rounded = read_number(last) if exact else None
        if rounded is None or not rounded.places:
            return False
        return self._equal(truth, " = ".join(exact)) and self._rounds_to(exact[-1], rounded)

    def _equal(self, truth: str, answer: str) -> bool | None:
        expected = plain_number(truth)
        if expected is None:
            return self._equal_formulas(truth, answer)
        if given := _answers_number(answer, expected):
            return self._equal_numbers(expected, given)
        if len(answer) > MAX_LENGTH:
            return False
        parts = split_outside_brackets(undecorated(answer), _BETWEEN_PARTS)
        return all_true(self._ends_in(expected, _sides(undecorated(truth))[0], part) for part in parts)

    def _ends_in(self, expected: Number, name: str, working: str) -> bool | None:
        """Returns whether working such as `x = 3 + 4 = 7` ends in the expected number, whose own `name` may be `x`."""
        first, last = (sides := _sides(working))[0], sides[-1]
        if len(name) == len(first) == 1 and name.isalpha() and first.isalpha() and name != first:
            return False
        if given := _answers_number(last, expected):
            return self._equal_numbers(expected, given)
        if not expected.tolerance:
            return False
        return self._equivalent(str(expected.amount), as_latex(last), expected.tolerance)

    def _equal_numbers(self, expected: Number, given: Number) -> bool:
        if not expected.equals(given, self.question) or (expected.is_simplified and not given.is_simplified):
            return False
        if given.notation == expected.notation:
            return given.scale == expected.scale or given.value == expected.value or not self._asks_about(given)
        return not self._asks_about(given)

    def _asks_about(self, number: Number) -> bool:
        """Returns whether the question holds this number in this notation, as in "Write 3/4 as a decimal"."""
        written = (number.amount, number.scale, number.notation)
        return any((other.amount, other.scale, other.notation) == written for other in numbers_in(self.question))

    def _equal_formulas(self, truth: str, answer: str) -> bool | None:
        """Only what plain reading cannot settle goes to math-verify."""
        bare_truth, bare_answer = undecorated(truth), undecorated(answer)
        if bare_truth.replace(", ", ",").split() == bare_answer.replace(", ", ",").split():
            return True
        if (first := _TIME_OR_BASE.fullmatch(bare_truth)) and (second := _TIME_OR_BASE.fullmatch(bare_answer)):
            return first[1] == second[1] and all(
                a.lower() == b.lower() for a, b in zip(first.groups(), second.groups(), strict=True) if a and b
            )
        if WORDS.fullmatch(bare_answer) and WORDS.fullmatch(bare_truth):
            return bare_truth.casefold() == bare_answer.casefold()  # As products of letters, anagrams would be equal.
        if not bare_answer or len(answer) > MAX_LENGTH or _SPACED_NUMBERS.fullmatch(bare_answer):
            return False
        (truth, truths_unit), (answer, unit) = without_units(truth), without_units(stated_answer(answer) or answer)
        truths_unit, unit = undecorated(truths_unit), undecorated(unit)
        if unit != truths_unit and (changes_a_value(unit) or not units_agree(truths_unit, unit)):
            return False
        if len(sides := _sides(undecorated(answer))) > 1 and len(_sides(bare_truth)) == 1:
            answer = sides[-1]
        return self._equivalent(as_latex(truth), as_latex(answer))

    def _equivalent(self, truth: str, answer: str, tolerance: Fraction = Fraction(0)) -> bool | None:
        """Where the question only asks to rewrite a formula, an equal value is not enough."""
        verdict = equivalent(truth, answer, self.time_limit, tolerance=tolerance, simplified=True)
        return verdict and (terms(answer) == terms(truth) or not _is_rewriting(self, truth, tolerance))

    def _rounds_to(self, exact: str, rounded: Number) -> bool | None:
        step = rounded.scale / 10**rounded.places
        if number := read_number(exact):
            return abs(number.amount - rounded.amount) < step
        return equivalent(str(rounded.amount), as_latex(exact), self.time_limit, tolerance=step)


@functools.lru_cache(maxsize=1024)
def plain_number(truth: str) -> Number | None:
    """Returns the number that a ground truth such as `12 cm` or `x = 12` gives, or None if it is a formula."""
    if _ENDS_IN_VARIABLES.search(truth):
        return None
    bare = undecorated(truth)
    bare = _with_decimal_point(bare) if "{,}" in truth else bare
    first, last = (sides := _sides(bare))[0], sides[-1]
    is_worked_out = NAME.fullmatch(first) or not regex.search(r"(?<![\\a-z])\p{L}", first)
    return read_number(bare) or _before_unit(truth) or (read_number(last) if is_worked_out else None)


def all_true(verdicts: Iterable[bool | None]) -> bool | None:
    """Returns the first verdict that is not True, or else True."""
    return next((verdict for verdict in verdicts if not verdict), True)


def _answers_number(answer: str, expected: Number) -> Number | None:
    """Reads an answer that should be a number, so that `3,5` is no list and the m of `5m` no variable."""
    bare = _ATTACHED_UNIT.sub(" ", _with_decimal_point(_OPTION.sub("", undecorated(answer))))
    bare = regex.sub(r"^(\d+) ?: ?(\d+)$", r"\1/\2", bare) if expected.notation == "fraction" else bare
    return read_number(bare) or _before_unit(answer)


def _before_unit(latex: str) -> Number | None:
    r"""Reads a number whose unit is known to be one only by its `\text{}`."""
    value, unit = without_units(latex[:MAX_LENGTH])
    number = read_number(undecorated(value)) if unit and not changes_a_value(unit := undecorated(unit)) else None
    return number and number._replace(tail=unit)


def _with_decimal_point(answer: str) -> str:
    return _DECIMAL_COMMA.sub(lambda found: f"{found[1].replace('.', '')}.{found[2]}", answer)


def _sides(formula: str) -> list[str]:
    """Returns the sides of a chain of equations. A list of several equations has one side."""
    if len(formula) > MAX_LENGTH or len(split_outside_brackets(formula, _BETWEEN_PARTS)) > 1:
        return [formula]
    return split_outside_brackets(formula, _EQUALS)


@functools.lru_cache(maxsize=1024)
def _is_rewriting(comparison: Comparison, truth: str, tolerance: Fraction) -> bool:
    """Returns whether the question holds the ground truth in another form, as in "Expand (x + 1)^2"."""
    formulas = (formula for formula in formulas_in(comparison.question) if terms(formula) != terms(truth))
    return any(equivalent(truth, formula, comparison.time_limit, tolerance=tolerance) for formula in formulas)
