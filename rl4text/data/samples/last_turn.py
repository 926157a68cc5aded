"""What `data.last_turn` does with a prompt that ends with a message of the assistant's."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from rl4text.data.chats.reasoning import reasoning_of
from rl4text.data.samples.messages import SYSTEM_ROLES, is_learnt
from rl4text.data.samples.transcripts import Transcript
from rl4text.data.settings import DataSettings, Form
from rl4text.errors import UsageError
from rl4text.types import Message, Sample


def settle_last_turns(samples: list[Sample], settings: DataSettings, form: Form, label: str) -> list[Sample]:
    """Applies `data.last_turn`. Only the user knows if such a message opens the answer or is all of it."""
    if settings.last_turn in ("drop", "ground_truth"):
        return [_without_last_turn(s, settings, form, label) if _ends_with_assistant(s) else s for s in samples]
    chosen = settings.last_turn == "continue" or settings.chat_template_kwargs.get("continue_final_message")
    if not chosen and (found := list(filter(_ends_with_assistant, samples))):
        raise UsageError(
            f"{label}: {len(found)} of {len(samples)} prompts end with an assistant message, which the model would "
            f"see. The first is sample {found[0].id}. If that message is the answer, set data.last_turn to drop or "
            "ground_truth. If the model should go on with it, set data.last_turn to continue."
        )
    return samples


def _ends_with_assistant(sample: Sample) -> bool:
    prompt = sample.prompt
    if isinstance(prompt, str) or isinstance(sample, Transcript):
        return False
    return len(prompt) > 0 and prompt[-1]["role"] == "assistant"


def _without_last_turn(sample: Sample, settings: DataSettings, form: Form, label: str) -> Sample:
    chat: Sequence[Any] = sample.prompt
    *prompt, last = chat
    if all(message["role"] in SYSTEM_ROLES for message in prompt):
        raise UsageError(
            f"{label}: sample {sample.id} has no prompt left once data.last_turn removes its last message."
        )
    truth = _as_truth(last, form) if settings.last_turn == "ground_truth" else sample.ground_truth
    return replace(sample, prompt=prompt, ground_truth=truth)


def _as_truth(message: Message, form: Form) -> str | list[Message]:
    """Returns the message's text, or the whole message if it has calls or, for SFT, reasoning or weight 0."""
    content = message.get("content")
    is_more = message.get("tool_calls") or (form == "answers" and (reasoning_of(message) or not is_learnt(message)))
    return content if isinstance(content, str) and not is_more else [message]
