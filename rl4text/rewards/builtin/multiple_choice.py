"""Checks which option a text picks."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from rl4text.errors import UsageError
from rl4text.rewards.base import SingleReward
from rl4text.rewards.builtin._answers import find_marked
from rl4text.rewards.builtin._checked import checked
from rl4text.rewards.builtin._choices import reader
from rl4text.rewards.builtin._references import ReferenceReward, nonblank_references, question
from rl4text.rewards.builtin._thinking import reply
from rl4text.types import Completion, Sample

Choices = Annotated[
    str,
    Field(pattern=r"^[\p{Lu}\p{Lo}0-9]+$"),
    BeforeValidator(lambda value: str(value) if type(value) is int else value),  # YAML reads 1234 as a number.
]


class MultipleChoice(ReferenceReward, SingleReward):
    """1 where the text picks the right one of `choices`, and no other.

    The ground truth is one of `choices`, or an index that counts from `first_index`. By default that is 0, and data
    that does not show it is refused.
    """

    @checked
    def __init__(
        self, *, choices: Choices = "ABCDEFGHIJ", marker: str | None = None, first_index: Literal[0, 1] | None = None
    ) -> None:
        self._choices, self._marker, self._first_index = choices, marker, first_index

    def prepare(self, samples: Sequence[Sample]) -> None:
        super().prepare(samples)
        distinct = {str(sample.ground_truth): sample for sample in samples}.values()
        truths = {reference for sample in distinct for reference in nonblank_references(sample)}
        for truth in sorted(truths):
            self._right_choice(truth)
        indices = {self._index(truth) for truth in truths} - {None}
        if indices and 0 not in indices and self._first_index is None:
            raise UsageError(
                f"The reward {self.name} cannot tell whether the ground truth 1 means {self._choices[0]} or the option "
                "after it, as no sample has 0. Set its first_index to 0 or 1. If the prompts label options with "
                "digits, add those to its choices instead, as in ABCDE12345."
            )

    def _score(self, completion: Completion) -> bool | None:
        right = [self._right_choice(reference) for reference in nonblank_references(completion.sample)]
        if not right:
            return None
        return self._pick(reply(completion), reader(self._choices).options(question(completion.sample))) in right

    def _index(self, reference: str) -> int | None:
        """Returns None for a ground truth that is not an index, such as a digit that is one of the choices."""
        digits = reference.strip().removesuffix(".0")
        is_index = digits.isdecimal() and len(digits) < 4 and not any(map(str.isdigit, self._choices))
        return int(digits) if is_index else None

    def _right_choice(self, reference: str) -> str:
        first, index = self._first_index or 0, self._index(reference)
        if index is None:
            choice = self._pick(reference.strip().removesuffix(".0"), {})
        else:
            choice = dict(enumerate(self._choices, first)).get(index)
        if choice is None or choice not in self._choices:
            or_index = "" if any(map(str.isdigit, self._choices)) else f", or an index from {first} (its first_index),"
            raise UsageError(
                f"The reward {self.name} needs one of {', '.join(self._choices)}{or_index} "
                f"as the ground truth, not {reference[:80]!r}."
            )
        return choice

    def _pick(self, text: str, options: Mapping[str, str]) -> str | None:
        marked, pick = find_marked(text, self._marker), reader(self._choices).pick
        picks = {pick(answer, options) for answer in (marked.alternatives if marked else ())} - {None}
        if not picks:  # A box may hold a value that no option spells, with the letter outside.
            return pick(text, options)
        return picks.pop() if len(picks) == 1 else None
