"""A sample's ground truth as answers to learn from."""

import heapq
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rl4text.data.encoding.images import named
from rl4text.data.encoding.overlong import MAX_CHECKED
from rl4text.data.encoding.prompts import MESSAGE_TOKENS, PromptEncoder, most_tokens
from rl4text.data.samples.pairs import pair_of
from rl4text.data.sources.rows import is_chat
from rl4text.errors import UsageError
from rl4text.support.settings import SettingError
from rl4text.types import Message, Sample

Answer = Sequence[Message]


def answers_of(sample: Sample) -> list[Answer]:
    """Lists a sample's answers. A text or a list of messages is one answer, and any other list is several."""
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
    """False if some long answers were not checked, so that `n_cut` is a lower bound."""


def count_cuts(samples: Sequence[Sample], encoder: PromptEncoder, limit: int, *, apart: bool) -> Cuts:
    """Counts answers over `limit` tokens. Only the longest are encoded, and the first, to test the template."""
    sizes = list(map(most_answer_tokens, samples))
    total = sum(1 if isinstance(sample.ground_truth, str) else len(answers_of(sample)) for sample in samples)
    doubtful = [index for index, size in enumerate(sizes) if size > limit or index == 0]
    longest = [samples[index] for index in heapq.nlargest(MAX_CHECKED, doubtful, key=sizes.__getitem__)]
    shown = (encoder.demonstration(s, [], answer, apart=apart) for s in longest for answer in answers_of(s))
    return Cuts(sum(len(each.ids) > limit for each in shown), total, len(longest) == len(doubtful))


def most_answer_tokens(sample: Sample, *, pairs: bool = False) -> int:
    """Returns a bound on the tokens of any answer of the sample, without tokenising one."""
    if isinstance(sample.ground_truth, str) and not pairs:  # A fast path, as there may be millions.
        return most_tokens(sample.ground_truth) + MESSAGE_TOKENS
    answers = pair_of(sample) if pairs else answers_of(sample)
    return max((sum(map(_most_message_tokens, answer)) for answer in answers), default=0)


def _most_message_tokens(message: Message) -> int:
    is_plain = len(message) == 2 and isinstance(message.get("content"), str)
    return MESSAGE_TOKENS + (most_tokens(message["content"]) if is_plain else 2 * most_tokens(repr(message)))
