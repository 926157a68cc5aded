"""Copies that keep an episode's sample and state apart from other episodes'."""

import contextlib
import copy
from collections.abc import Mapping
from typing import Any

from rl4text.types import Sample


def sample_copy(sample: Sample) -> Sample:
    """Returns a sample whose contents may be changed. It shares the images, which are large."""
    own = copy.copy(sample)
    own.prompt, own.ground_truth, own.meta = map(deep_copy, (sample.prompt, sample.ground_truth, sample.meta))
    return own


def deep_copy(value: Any) -> Any:
    """Returns a deep copy. What cannot be copied, such as a connection, is shared."""
    with contextlib.suppress(Exception):
        return copy.deepcopy(value)
    return {key: deep_copy(item) for key, item in value.items()} if isinstance(value, Mapping) else value
