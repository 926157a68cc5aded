"""A sample's ground truth as answers to learn from."""

import heapq
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rl4text.data.images import named
from rl4text.data.overlong import MAX_CHECKED
from rl4text.data.prompts import PromptEncoder, most_tokens
from rl4text.data.rows import is_chat
from rl4text.errors import UsageError
from rl4text.support.settings import SettingError
from rl4text.types import Message, Sample

Answer = Sequence[Message]

_TEMPLATE_TOKENS = 32
"""An allowance for what a chat template adds to a message."""


def answers_of(sample: Sample) -> list[Answer]:
    """A text stands for a message of the assistant's. A list of messages is one answer, and any other list several."""
    truth = sample.ground_truth
    several = isinstance(truth, list | tuple) and not is_chat(truth)
    return [_as_answer(reference, sample) for reference in (truth if several else [truth]) if reference is not None]


def _as_answer(reference: Any, sample: Sample) -> Answer:
    if isinstance(reference, Mapping) and not is_chat(reference := [reference]):
        key = next(iter(reference[0]), "KEY")
        problem = f"The ground truth of {named(sample)} is neither text nor messages: {reprlib.repr(reference[0])}."
        raise SettingError(["data", "ground_truth"], f"{problem} Name a key of it in {{key}}, as in COLUMN.{key}.")
    if not is_chat(reference):
        return [{"role": "assistant", "content": str(reference)}]
    if reference[0]["role"] != "assistant":
        problem = f"The ground truth of {named(sample)} starts with the role {reference[0]['role']}."
        raise UsageError(f"{problem} It should start with the assistant. Put earlier messages in the prompt.")
    return reference


class Cuts(NamedTuple):
    n_cut: int
    total: int
    is_exact: bool
    """Otherwise there may be more, among those that were not checked."""


def count_cuts(samples: Sequence[Sample], encoder: PromptEncoder, limit: int, *, apart: bool) -> Cuts:
    """Of the answers that are over `limit` tokens. Only the longest are encoded, and the first, to try the template."""
    counts, sizes = zip(*map(_measure, samples), strict=True) if samples else ((), ())
    doubtful = [index for index, size in enumerate(sizes) if size > limit or index == 0]
    longest = [samples[index] for index in heapq.nlargest(MAX_CHECKED, doubtful, key=sizes.__getitem__)]
    shown = (encoder.demonstration(s, [], answer, apart=apart) for s in longest for answer in answers_of(s))
    return Cuts(sum(len(each.ids) > limit for each in shown), sum(counts), len(longest) == len(doubtful))


def _measure(sample: Sample) -> tuple[int, int]:
    """How many answers it has, and more than the tokens of any."""
    if isinstance(sample.ground_truth, str):  # The usual case, and there may be millions.
        return 1, most_tokens(sample.ground_truth) + _TEMPLATE_TOKENS
    answers = answers_of(sample)
    return len(answers), max((2 * most_tokens(repr(answer)) + _TEMPLATE_TOKENS for answer in answers), default=0)
