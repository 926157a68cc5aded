"""Stored answers as the token ids to train on, within the length limits."""

import copy
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from rl4text.data.chats.calls import plain_text
from rl4text.data.chats.encoder import Demonstration
from rl4text.data.chats.template import text_of
from rl4text.data.chats.text import shared_length
from rl4text.data.encoding.classifier_input import RewardModelInput
from rl4text.data.encoding.images import with_new_end
from rl4text.data.encoding.prompts import EncodedPrompt, PromptEncoder
from rl4text.data.samples.references import Answer
from rl4text.errors import UsageError
from rl4text.types import Sample


class StoredRow(NamedTuple):
    text: str
    """The answer's text, before truncation."""
    prompt_ids: list[int]
    ids: list[int]
    trained: list[bool]
    """For each of `ids`, whether it is in the loss."""
    finished: bool
    """False if the answer was truncated."""
    is_prompt_cut: bool = False

    @classmethod
    def of(cls, answer: Answer, shown: Demonstration, limit: int | None, *, is_prompt_cut: bool = False) -> "StoredRow":
        text = "\n".join(text_of(message) for message in answer if message["role"] == "assistant")
        ids = shown.ids[:limit]
        return cls(text, shown.prompt_ids, ids, shown.trained[:limit], len(ids) == len(shown.ids), is_prompt_cut)


class StoredEncoder:
    """The limit of `prompts` is `max_prompt_length`. `apart` is true for an encoder-decoder model."""

    def __init__(
        self, prompts: PromptEncoder, max_episode_length: int, *, apart: bool, cuts_answers: bool = True
    ) -> None:
        self.prompts, self.apart = prompts, apart
        self.answer_limit = max_episode_length if cuts_answers else None
        self.shares_limits = cuts_answers and prompts.side is not None and not apart
        """Whether the prompt and the answer of a transcript or pair may each use the other's spare length."""
        self.max_prompt_length = prompts.max_length or 0
        self.max_length = self.max_prompt_length + max_episode_length

    @cached_property
    def for_reward_model(self) -> RewardModelInput:
        return RewardModelInput(self.prompts.tokenizer, self.max_length)

    def reference(self, sample: Sample, prompt_ids: Sequence[int], answer: Answer) -> StoredRow:
        """Encodes a reference answer. The prompt and the answer each keep their own length limit."""
        shown = self.prompts.demonstration(sample, prompt_ids, answer, apart=self.apart)
        return StoredRow.of(answer, shown, self.answer_limit)

    def together(self, sample: Sample, answers: Sequence[Answer]) -> list[StoredRow]:
        """Encodes answers to one prompt. If the limits are shared, each row fits within their sum."""
        encoder = copy.copy(self.prompts.for_row(sample, is_stored=True))
        encoder.max_length = self.max_length - 1 if self.shares_limits else self.max_prompt_length
        prompt = encoder(sample)
        shown = self._encode_answers(encoder, sample, prompt.ids, answers)
        excess = len(shown[0].prompt_ids) + max(len(each.ids) for each in shown) - self.max_length
        if excess > 0 and len(prompt.ids) > self.max_prompt_length:
            prompt = self._truncated(encoder, sample, max(self.max_prompt_length, len(prompt.ids) - excess)) or prompt
            shown = self._encode_answers(encoder, sample, prompt.ids, answers)
        room = max(1, self.max_length - len(shown[0].prompt_ids)) if self.shares_limits else self.answer_limit
        return [StoredRow.of(*both, room, is_prompt_cut=prompt.cut) for both in zip(answers, shown, strict=True)]

    def _truncated(self, encoder: PromptEncoder, sample: Sample, limit: int) -> EncodedPrompt | None:
        """Truncates the prompt to `limit`, or returns None if its fixed parts, such as tools, exceed that."""
        encoder.max_length = limit
        try:
            return encoder(sample)
        except UsageError:
            return None

    def _encode_answers(
        self, encoder: PromptEncoder, sample: Sample, prompt_ids: list[int], answers: Sequence[Answer]
    ) -> list[Demonstration]:
        """Encodes each answer after the prompt. If a token spans the join in one row, all prompts end before it."""
        shown = [self._demonstration(encoder, sample, prompt_ids, answer) for answer in answers]
        first = shown[0].prompt_ids
        length = min(shared_length(first, each.prompt_ids) for each in shown)
        shared, ends = with_new_end(first, length, ()), [each.prompt_ids[length:] for each in shown]
        return [
            Demonstration(shared, [*end, *each.ids], [True] * len(end) + each.trained)
            for end, each in zip(ends, shown, strict=True)
        ]

    def _demonstration(
        self, encoder: PromptEncoder, sample: Sample, prompt_ids: list[int], answer: Answer
    ) -> Demonstration:
        """Encodes an answer. A text prompt is tokenised with it, since the two may meet in the middle of a word."""
        shown = encoder.demonstration(sample, prompt_ids, answer, apart=self.apart)
        is_text = isinstance(sample.prompt, str) and len(answer) == 1 and not answer[0].get("tool_calls")
        if self.apart or sample.images or not is_text:
            return shown
        alone, whole = encoder.encode_whole([sample.prompt, f"{sample.prompt}{plain_text(answer[0])}"])
        n_same, eos = shared_length(alone, whole), encoder.tokenizer.eos_token_id
        start = len(prompt_ids) - len(alone[n_same:])
        ids = whole[n_same:] + [eos] * (eos is not None and whole[n_same:][-1:] != [eos])
        if start < 1 or not ids or prompt_ids[start:] != alone[n_same:]:
            return shown
        return Demonstration(prompt_ids[:start], ids, [True] * len(ids))
