"""The ground truth as the built-ins read it, and the checks that they make of it before training."""

import itertools
import logging
import re
import reprlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rl4text.errors import UsageError
from rl4text.rewards.base import Reward, SingleReward
from rl4text.rewards.builtin._thinking import reply, without_reasoning
from rl4text.types import Completion, Sample, content_text

logger = logging.getLogger(__name__)

_SEVERAL = list | tuple | set | frozenset | np.ndarray
_UNUSABLE = Mapping | bytes | _SEVERAL
_QUOTED = r"""(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")"""
_SPELT_OUT = re.compile(
    rf"""
    \s*(?: \[\s*(?:{_QUOTED}[\s,]*+)+\]             # A list, or a NumPy array, of texts
         | [({{]{_QUOTED},(?:[\s,]*+{_QUOTED})*[)}}]  # A tuple or a set
         | \[?\{{'\w+':\ .*\}}\]? )\s*              # A dict or messages, as Python prints them
    """,
    re.VERBOSE | re.DOTALL,
)
"""What a table's cell holds after a list or a dict was saved in it."""


class ReferenceReward(Reward):
    """A reward that reads the ground truth as text. It does not apply to a sample with none."""

    needs_ground_truth = True

    def prepare(self, samples: Sequence[Sample]) -> None:
        super().prepare(samples)
        for sample in samples:
            if not _is_plain(sample.ground_truth):
                references(sample)
        if samples and not any(map(nonblank_references, samples)):
            raise UsageError(
                f"The reward {self.name} needs a ground truth, and every sample's is empty. "
                "Name its column with data.ground_truth."
            )


class ReferenceMetric(ReferenceReward, SingleReward):
    """Compares a completion's reply with its sample's references."""

    def _compare(self, text: str, truths: list[str]) -> Any:
        """Anything that `as_score` takes."""
        raise NotImplementedError

    def _score(self, completion: Completion) -> Any:
        truths = references(completion.sample)
        return self._compare(reply(completion), truths) if truths else None


def references(sample: Sample) -> list[str]:
    """Returns the right answers, without any reasoning block.

    It raises `UsageError` for a ground truth that is not text, or is a list that was saved as text.
    """
    if isinstance(sample.ground_truth, str) and _SPELT_OUT.fullmatch(sample.ground_truth):
        raise UsageError(
            f"{_whose(sample)} has the ground truth {reprlib.repr(sample.ground_truth)}, which is a list or dict that "
            "was saved as text, as in a CSV file. Save the rows as JSON Lines or Parquet, or parse the cell with "
            "data.map. If the model should write exactly this text, put it in a list of one."
        )
    answers = _answers(sample.ground_truth)
    if any(isinstance(answer, _UNUSABLE) for answer in answers):
        raise UsageError(_refusal(sample))
    return [without_reasoning(str(answer)) for answer in answers]


def nonblank_references(sample: Sample) -> list[str]:
    """Returns the references that say something. An empty cell must not pay for an empty reply."""
    return [text for text in references(sample) if text.strip()]


def question(sample: Sample) -> str:
    """Returns a text prompt, or a chat's last user message: the earlier ones may be worked examples."""
    if isinstance(sample.prompt, str):
        return sample.prompt
    asked = [message.get("content") for message in sample.prompt if message.get("role") == "user"]
    return content_text(asked[-1]) if asked else ""


def spread(samples: Sequence[Sample], count: int = 500) -> Iterator[Sample]:
    """About `count` samples from all over the data, for a check that is too slow for a million."""
    return itertools.islice(samples, 0, None, max(1, len(samples) // count))


def some_references(samples: Sequence[Sample]) -> list[str]:
    return [text for sample in spread(samples) for text in nonblank_references(sample)[:2]]


def refuse_if_most(texts: Sequence[str], is_unfit: Callable[[str], object], problem: str, remedy: str) -> None:
    """Refuses data in which most of the references `texts` are unfit, and warns where only some are."""
    if unfit := list(filter(is_unfit, texts)):
        found = f"This affects {len(unfit)} of the {len(texts)} references checked, such as {unfit[0][:60]!r}"
        if 2 * len(unfit) > len(texts):
            raise UsageError(f"{problem} {found}. {remedy}")
        logger.warning("%s %s. %s", problem, found, remedy)


def _is_plain(truth: Any) -> bool:
    kind = type(truth)
    if kind is str:
        return not _SPELT_OUT.fullmatch(truth)
    return kind is int or (kind is list and all(type(item) is str for item in truth))


def _answers(truth: Any) -> list[Any]:
    items = list(truth) if isinstance(truth, _SEVERAL) else [truth]
    if items and all(isinstance(item, Mapping) and "role" in item for item in items):  # TRL's chat completions.
        items = items[-1:] if items[-1]["role"] != "assistant" else [content_text(items[-1].get("content"))]
    return [item for item in items if item is not None and not (isinstance(item, float) and np.isnan(item))]


def _refusal(sample: Sample) -> str:
    truth = sample.ground_truth
    column = next((key for key, value in _dotted(sample.meta) if value is truth), "ground_truth")
    keys = [
        f"{column}.{key}"
        for key, value in (_dotted(truth) if isinstance(truth, Mapping) else ())
        if (answers := _answers(value)) and not any(isinstance(answer, _UNUSABLE) for answer in answers)
    ]
    remedy = f"Set data.ground_truth to {' or '.join(keys[:5])}" if keys else "Name another column in data.ground_truth"
    return (
        f"{_whose(sample)} has the ground truth {reprlib.repr(truth)}, and a built-in reward needs text, a number or "
        f"a list of those. {remedy}, or write a reward of your own."
    )


def _whose(sample: Sample) -> str:
    return "A sample" if sample.id is None else f"The sample {sample.id!r}"


def _dotted(values: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Each value at any depth, with its dotted key."""
    for key, value in values.items():
        yield key, value
        if isinstance(value, Mapping):
            yield from ((f"{key}.{inner}", leaf) for inner, leaf in _dotted(value))
