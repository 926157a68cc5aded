"""A prompt and its completion as the tokens that a classifier or a reward model reads."""

import bisect
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from rl4text.data.chats.by_default import TextAsChat, as_chat
from rl4text.data.chats.calls import plain_text
from rl4text.data.chats.encoder import ChatEncoder
from rl4text.data.chats.template import text_of
from rl4text.data.chats.text import shared_length
from rl4text.data.encoding.images import named
from rl4text.data.samples.template_columns import template_options
from rl4text.types import Message, Prompt, Sample

Inputs = dict[str, list[int]]
"""One tokenised row, as a tokenizer returns it."""

READS_CHATS = "rl4text_reads_chats"
"""The key in a reward model's `tokenizer_config.json` that says whether its prompts were chats in training."""

PIECE = re.compile(r"\s*\S{1,16}|\s+")
"""A text is truncated in these pieces: words, or parts of a long run, as some scripts have no spaces."""


class ClassifierInput:
    """Truncates text, never ids, so that chat templates and tokenizers behave as they did in training."""

    def __init__(self, tokenizer: Any, max_length: int) -> None:
        self.tokenizer, self.max_length = tokenizer, max_length
        added = (token.content for token in tokenizer.added_tokens_decoder.values() if token.special)
        controls = "|".join(map(re.escape, {*tokenizer.all_special_tokens, *added})) or "(?!)"
        self._control_start = re.compile(f"(?={controls}).", re.IGNORECASE)

    def encode(self, sample: Sample, completion: str) -> Inputs:
        """Tokenises both texts. Truncation removes the prompt's start first, and then the completion's end."""
        prompt, answer = as_chat(sample).prompt, PIECE.findall(self._as_text(completion))
        n_in_prompt = _count_pieces(prompt)

        def without(count: int) -> Inputs:
            text = "".join(answer[: len(answer) - max(0, count - n_in_prompt)])
            return self._tokenize(_without_start(prompt, count), [{"role": "assistant", "content": text}])

        count = _least(n_in_prompt + len(answer), lambda n: len(without(n)["input_ids"]) <= self.max_length)
        return self._finished(without(count))

    def _as_text(self, completion: str) -> str:
        return self._control_start.sub(r"\g<0> ", completion)  # Any tokenizer reads "[ SEP]" as plain text.

    def _tokenize(
        self, prompt: Prompt, answer: Sequence[Message], render: Callable[..., str] | None = None, end: str = ""
    ) -> Inputs:
        """`render` replaces the tokenizer's chat template. `end` is appended where no template is used."""
        templated = not isinstance(prompt, str) and bool(self.tokenizer.chat_template)
        if isinstance(prompt, str):
            text = prompt + plain_text(answer[-1]) + end
        elif templated:
            text = (render or partial(self.tokenizer.apply_chat_template, tokenize=False))([*prompt, *answer])
        else:
            text = "\n".join(map(plain_text, [*prompt, *answer])) + end
        return dict(self.tokenizer(text, add_special_tokens=not templated, return_attention_mask=True, verbose=False))

    def _finished(self, row: Inputs) -> Inputs:
        """Pads an empty row, which no model accepts, and truncates one whose template alone is too long."""
        if not row["input_ids"]:
            return {"input_ids": [self.tokenizer.eos_token_id or 0], "attention_mask": [1]}
        return {key: ids[-self.max_length :] for key, ids in row.items()}


class RewardModelInput(ClassifierInput):
    """Encodes text as `reward_model` trains on it: with the row's tools, and an EOS if no template ends it."""

    def __init__(self, tokenizer: Any, max_length: int) -> None:
        super().__init__(tokenizer, max_length)
        self._chats = ChatEncoder(tokenizer, {})

    def encode(self, sample: Sample, completion: str) -> Inputs:
        if isinstance(sample.prompt, str) and self.tokenizer.init_kwargs.get(READS_CHATS):
            sample = replace(sample, prompt=TextAsChat.of(sample.prompt))
        return self.together(sample, [[{"role": "assistant", "content": completion}]])[0][0]

    def together(self, sample: Sample, answers: Sequence[Sequence[Message]]) -> list[tuple[Inputs, bool]]:
        """Returns a row for each answer, and whether it was truncated.

        The rows share one prompt, which loses its start until the longest answer fits, but keeps half of the limit. An
        answer that is still too long loses its end, but keeps its closing tokens.
        """
        options = template_options(sample.meta, named(sample))
        template = (self._chats.with_options(options) if options else self._chats).template
        whole, eos = sample.prompt, self.tokenizer.eos_token or ""
        if template.tools and isinstance(whole, str):
            whole = f"{template.tool_description}\n\n{whole}"
        tokenize = partial(self._tokenize, render=template.whole, end=eos)
        answers = [
            [*earlier, {**last, "content": self._as_text(text_of(last).removesuffix(eos))}]
            for *earlier, last in answers
        ]
        rows = [tokenize(whole, answer) for answer in answers]
        sizes = [len(row["input_ids"]) for row in rows]
        if max(sizes) <= self.max_length:
            return [(self._finished(row), False) for row in rows]
        longest, empty = answers[sizes.index(max(sizes))], [{"role": "assistant", "content": ""}]

        def fits(count: int, answer: Sequence[Message], limit: int) -> bool:
            return len(tokenize(_without_start(whole, count), answer)["input_ids"]) <= limit

        most = _least(_count_pieces(whole), partial(fits, answer=empty, limit=self.max_length // 2))
        count = _least(most, partial(fits, answer=longest, limit=self.max_length))
        prompt = _without_start(whole, count)
        bare = tokenize(prompt, empty)["input_ids"]
        return [
            (self._without_end(tokenize(prompt, answer), bare), count > 0 or size > self.max_length)
            for answer, size in zip(answers, sizes, strict=True)
        ]

    def _without_end(self, row: Inputs, bare: list[int]) -> Inputs:
        """Truncates the answer but keeps its closing tokens, found from `bare`, the row with an empty answer."""
        length = len(row["input_ids"])
        if length <= self.max_length or len(bare) >= self.max_length:
            return self._finished(row)
        n_closing = shared_length(row["input_ids"][::-1], bare[::-1])
        return {key: ids[: self.max_length - n_closing] + ids[length - n_closing :] for key, ids in row.items()}


def _least(most: int, is_enough: Callable[[int], bool]) -> int:
    """Returns the smallest count for which `is_enough` holds, or else `most`."""
    return 0 if is_enough(0) else bisect.bisect(range(most), False, key=is_enough)


def _texts(prompt: Prompt) -> list[str]:
    return [prompt] if isinstance(prompt, str) else list(map(text_of, prompt))


def _count_pieces(prompt: Prompt) -> int:
    return sum(len(PIECE.findall(text)) for text in _texts(prompt))


def _without_start(prompt: Prompt, count: int) -> Prompt:
    """Removes the first `count` pieces of a text, or of the contents of messages."""
    if not count:
        return prompt
    texts = []
    for pieces in map(PIECE.findall, _texts(prompt)):
        texts.append("".join(pieces[count:]))
        count = max(0, count - len(pieces))
    if isinstance(prompt, str):
        return texts[0]
    return [{**message, "content": text} for message, text in zip(prompt, texts, strict=True)]
