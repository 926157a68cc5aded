"""A prompt and its completion as the tokens that a classifier reads."""

import bisect
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

from rl4text.data.images import named
from rl4text.data.template_columns import template_options
from rl4text.types import Message, Prompt, Sample, content_text

Inputs = dict[str, list[int]]
"""One row, as a tokenizer gives it."""

PIECE = re.compile(r"\s*\S{1,16}|\s+")
"""Where a text may be cut: between words, or inside a long run, as some scripts have no spaces."""


class ClassifierInput:
    """It edits text and never ids, so chat templates and every kind of tokenizer do as they did in training."""

    def __init__(self, tokenizer: Any, max_length: int, *, is_ours: bool = False) -> None:
        """One that `reward_model` trains also sees a row's tools, and an EOS where no chat template ends the text."""
        self.tokenizer, self.max_length, self.is_ours = tokenizer, max_length, is_ours
        self.eos = tokenizer.eos_token if is_ours and tokenizer.eos_token else ""
        added = (token.content for token in tokenizer.added_tokens_decoder.values() if token.special)
        controls = "|".join(map(re.escape, {*tokenizer.all_special_tokens, *added})) or "(?!)"
        self.control_start = re.compile(f"(?={controls}).", re.IGNORECASE)

    def encode(self, sample: Sample, completion: str) -> Inputs:
        """If it is too long the prompt loses its start, and only then the completion its end."""
        return self.fitted(sample, completion, {"role": "assistant"})[0]

    def fitted(self, sample: Sample, completion: str, turn: Message) -> tuple[Inputs, bool]:
        """As `encode`, and whether it is cut. The completion becomes the content of `turn`."""
        options = template_options(sample.meta, named(sample)) if self.is_ours else {}
        tokenize = functools.partial(self._tokenize, turn=turn, options=options)
        completion = self.control_start.sub(r"\g<0> ", completion)  # "[ SEP]" is text to any tokenizer.
        row = tokenize(sample.prompt, completion)
        if is_cut := len(row["input_ids"]) > self.max_length:
            row = self._shorten(sample.prompt, completion, tokenize)
        if not row["input_ids"]:  # No model runs on nothing.
            row = {"input_ids": [self.tokenizer.eos_token_id or 0], "attention_mask": [1]}
        return row, is_cut

    def _tokenize(self, prompt: Prompt, completion: str, turn: Message, options: dict[str, Any]) -> Inputs:
        templated = not isinstance(prompt, str) and bool(self.tokenizer.chat_template)
        if isinstance(prompt, str):
            text = prompt + completion + self.eos
        elif templated:
            chat = [*prompt, {**turn, "content": completion}]
            text = self.tokenizer.apply_chat_template(chat, tokenize=False, **options)
        else:
            text = "\n".join([*_contents(prompt), completion]) + self.eos
        return dict(self.tokenizer(text, add_special_tokens=not templated, return_attention_mask=True, verbose=False))

    def _shorten(self, prompt: Prompt, completion: str, tokenize: Callable[[Prompt, str], Inputs]) -> Inputs:
        parts = [PIECE.findall(text) for text in ([prompt] if isinstance(prompt, str) else _contents(prompt))]
        answer = PIECE.findall(completion)

        def without(count: int) -> Inputs:
            texts = []
            for pieces in parts:
                texts.append("".join(pieces[count:]))
                count = max(0, count - len(pieces))
            rest = "".join(answer[: len(answer) - count])
            if isinstance(prompt, str):
                return tokenize(texts[0], rest)
            chat = [{**message, "content": text} for message, text in zip(prompt, texts, strict=True)]
            return tokenize(chat, rest)

        counts = range(sum(map(len, parts)) + len(answer))
        row = without(bisect.bisect(counts, False, key=lambda n: len(without(n)["input_ids"]) <= self.max_length))
        return {key: ids[-self.max_length :] for key, ids in row.items()}  # The template alone may be too long.


def _contents(messages: Sequence[Message]) -> list[str]:
    return [content_text(message.get("content")) for message in messages]
