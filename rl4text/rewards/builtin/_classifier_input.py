"""A prompt and its completion as the tokens that a classifier reads."""

import bisect
import re
from collections.abc import Sequence
from typing import Any

from rl4text.types import Message, Prompt, content_text

PIECE = re.compile(r"\s*\S{1,16}|\s+")
"""Where a text may be cut: between words, or inside a long run, as some scripts have no spaces."""


class ClassifierInput:
    """It edits text and never ids, so chat templates and every kind of tokenizer do as they did in training."""

    def __init__(self, tokenizer: Any, max_length: int, *, appends_eos: bool = False) -> None:
        """`appends_eos` is for a model that was trained with one after each text that no chat template closes."""
        self.tokenizer, self.max_length = tokenizer, max_length
        self.eos = tokenizer.eos_token if appends_eos and tokenizer.eos_token else ""
        added = (token.content for token in tokenizer.added_tokens_decoder.values() if token.special)
        controls = "|".join(map(re.escape, {*tokenizer.all_special_tokens, *added})) or "(?!)"
        self.control_start = re.compile(f"(?={controls}).", re.IGNORECASE)

    def encode(self, prompt: Prompt, completion: str) -> dict[str, list[int]]:
        """One row of inputs. If it is too long the prompt loses its start, and only then the completion its end."""
        return self.fitted(prompt, completion, {"role": "assistant"})[0]

    def fitted(self, prompt: Prompt, completion: str, turn: Message) -> tuple[dict[str, list[int]], bool]:
        """As `encode`, and whether it is cut. `turn` is the completion's message without its content."""
        completion = self.control_start.sub(r"\g<0> ", completion)  # "[ SEP]" is text to any tokenizer.
        row = self._tokenize(prompt, completion, turn)
        if is_cut := len(row["input_ids"]) > self.max_length:
            row = self._shorten(prompt, completion, turn)
        if not row["input_ids"]:  # No model runs on nothing.
            row = {"input_ids": [self.tokenizer.eos_token_id or 0], "attention_mask": [1]}
        return row, is_cut

    def _tokenize(self, prompt: Prompt, completion: str, turn: Message) -> dict[str, list[int]]:
        templated = not isinstance(prompt, str) and bool(self.tokenizer.chat_template)
        if isinstance(prompt, str):
            text = prompt + completion + self.eos
        elif templated:
            text = self.tokenizer.apply_chat_template([*prompt, {**turn, "content": completion}], tokenize=False)
        else:
            text = "\n".join([*_contents(prompt), completion]) + self.eos
        return dict(self.tokenizer(text, add_special_tokens=not templated, return_attention_mask=True, verbose=False))

    def _shorten(self, prompt: Prompt, completion: str, turn: Message) -> dict[str, list[int]]:
        parts = [PIECE.findall(text) for text in ([prompt] if isinstance(prompt, str) else _contents(prompt))]
        answer = PIECE.findall(completion)

        def without(count: int) -> dict[str, list[int]]:
            texts = []
            for pieces in parts:
                texts.append("".join(pieces[count:]))
                count = max(0, count - len(pieces))
            rest = "".join(answer[: len(answer) - count])
            if isinstance(prompt, str):
                return self._tokenize(texts[0], rest, turn)
            chat = [{**message, "content": text} for message, text in zip(prompt, texts, strict=True)]
            return self._tokenize(chat, rest, turn)

        counts = range(sum(map(len, parts)) + len(answer))
        row = without(bisect.bisect(counts, False, key=lambda n: len(without(n)["input_ids"]) <= self.max_length))
        return {key: ids[-self.max_length :] for key, ids in row.items()}  # The template alone may be too long.


def _contents(messages: Sequence[Message]) -> list[str]:
    return [content_text(message.get("content")) for message in messages]
