"""The spaces of a `TextGenEnv`, from its limits and back."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from rl4text.errors import UsageError


def spaces_for(n_tokens: int, max_prompt_length: int, max_episode_length: int) -> tuple[Any, Any]:
    """The observation space and the action space."""
    width = max_prompt_length + max_episode_length
    observations = spaces.Dict(
        input_ids=spaces.Box(0, n_tokens - 1, (width,), np.int64),
        attention_mask=spaces.Box(0, 1, (width,), np.int64),
        prompt_length=spaces.Box(0, max_prompt_length, (1,), np.int64),
    )
    return observations, spaces.Discrete(n_tokens)


def limits_of(observation_space: Any) -> tuple[int, int]:
    """`max_prompt_length` and `max_episode_length`."""
    if not isinstance(observation_space, spaces.Dict) or "prompt_length" not in observation_space.spaces:
        raise UsageError(f"These are not the observations of a TextGenEnv: {observation_space}")
    boxes: Mapping[str, Any] = observation_space.spaces
    max_prompt_length = int(boxes["prompt_length"].high[0])
    return max_prompt_length, boxes["input_ids"].shape[0] - max_prompt_length
