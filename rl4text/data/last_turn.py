"""What `data.last_turn` does with a prompt that ends with a message of the assistant's."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from rl4text.data.settings import DataSettings
from rl4text.errors import UsageError
from rl4text.types import Message, Sample

logger = logging.getLogger(__name__)


def settle_last_turns(samples: list[Sample], settings: DataSettings, label: str) -> list[Sample]:
    """Such a message may be the opening of the answer, or all of it. Only the user can say which."""
    if settings.last_turn in ("drop", "ground_truth"):
        as_truth = settings.last_turn == "ground_truth"
        return [_without_last_turn(s, label, as_truth=as_truth) if _ends_with_assistant(s) else s for s in samples]
    chosen = settings.last_turn == "continue" or settings.chat_template_kwargs.get("continue_final_message")
    if not chosen and (count := sum(map(_ends_with_assistant, samples))):
        logger.warning(
            "%s: %d of %d prompts end with an assistant message, which the model sees and continues. If that "
            "is the answer, set data.last_turn to drop or ground_truth. If not, set it to continue.",
            *(label, count, len(samples)),
        )
    return samples


def _ends_with_assistant(sample: Sample) -> bool:
    prompt = sample.prompt
    return not isinstance(prompt, str) and len(prompt) > 0 and prompt[-1]["role"] == "assistant"


def _without_last_turn(sample: Sample, label: str, *, as_truth: bool) -> Sample:
    chat: Sequence[Any] = sample.prompt
    *prompt, last = chat
    if all(message["role"] == "system" for message in prompt):
        raise UsageError(
            f"{label}: sample {sample.id} has no prompt left once data.last_turn removes its last message."
        )
    return replace(sample, prompt=prompt, ground_truth=_as_truth(last) if as_truth else sample.ground_truth)


def _as_truth(message: Message) -> str | list[Message]:
    """Rewards compare text, but a message with tool calls or parts is more than its text."""
    content = message.get("content")
    return content if isinstance(content, str) and not message.get("tool_calls") else [message]
