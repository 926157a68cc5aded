"""What `data.overlong` does with a data set's long prompts."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from rl4text.errors import UsageError, suggestion
from rl4text.types import Sample

if TYPE_CHECKING:
    from rl4text.data.encoding.prompts import PromptEncoder

T = TypeVar("T")

MAX_CHECKED = 1000
MAX_CHECKED_CHARACTERS = 2_000_000
MAX_CHECKED_WITH_IMAGES = 8
BATCH_SIZE = 256


class Fitted(NamedTuple):
    samples: list[Sample]
    n_cut: int
    """The number of checked prompts that are too long, and so will be truncated or were dropped."""
    n_checked: int


def fit(samples: list[Sample], encoder: "PromptEncoder", overlong: str) -> Fitted:
    """Applies `data.overlong`. `truncate` changes nothing here, and counts only in an evenly spaced subset."""
    match overlong:
        case "truncate":
            pictured = any(sample.images for sample in samples)
            checked = even_sample(spread(samples, MAX_CHECKED_WITH_IMAGES) if pictured else samples)
            long = list(_too_long(checked, encoder))
            for index in long if pictured else long[:1]:
                encoder(checked[index])  # A prompt that cannot fit fails now, not in the middle of a run.
            return Fitted(samples, len(long), len(checked))
        case "drop":
            dropped = set(_too_long(samples, encoder))
            if samples and len(dropped) == len(samples):
                raise UsageError(
                    f"data.overlong drops every prompt: all are over max_prompt_length ({encoder.max_length})."
                )
            return Fitted([s for index, s in enumerate(samples) if index not in dropped], len(dropped), len(samples))
        case "error":
            for index in _too_long(samples, encoder):
                sample = samples[index]
                length = encoder.length(sample, exact=True)
                raise UsageError(
                    f"The prompt of sample {index + 1 if sample.id is None else sample.id} "
                    f"({sample.prompt_text[:40]!r}...) has {length} tokens, but max_prompt_length is "
                    f"{encoder.max_length}. Raise it, or set data.overlong to truncate or drop."
                )
            return Fitted(samples, 0, len(samples))
    raise UsageError(f"data.overlong cannot be {overlong!r}. {suggestion(overlong, ['truncate', 'drop', 'error'])}")


def even_sample(samples: list[Sample]) -> list[Sample]:
    chosen = spread(samples, MAX_CHECKED)
    excess = sum(len(sample.prompt_text) for sample in chosen) / MAX_CHECKED_CHARACTERS
    return spread(chosen, math.ceil(len(chosen) / excess)) if excess > 1 else chosen


def spread(items: list[T], count: int) -> list[T]:
    return items if len(items) <= count else [items[index * len(items) // count] for index in range(count)]


def _too_long(samples: Sequence[Sample], encoder: "PromptEncoder") -> Iterator[int]:
    """Yields the index of each prompt that is over the limit."""
    limit = encoder.max_length or math.inf
    doubtful = []
    for index, sample in enumerate(samples):
        if sample.images or any(column in sample.meta for column in encoder.row_columns):  # These cannot be batched.
            yield from [index] * (encoder.length(sample) > limit)
        elif not encoder.surely_fits(sample):
            doubtful.append(index)
    for start in range(0, len(doubtful), BATCH_SIZE):
        batch = doubtful[start : start + BATCH_SIZE]
        yield from itertools.compress(batch, encoder.are_over([samples[index].prompt for index in batch]))
