"""A rendered chat as token ids, in which only the chat template can write a special token."""

import re
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

from rl4text.types import Message

PROBE = "rl4textProbe"
"""A word to look for in what a template writes."""

_BREAK = "\ufdd0"
"""One of Unicode's noncharacters, which marks the text of a special token as coming from a message."""
_TAG = re.compile(r"<.+>|\[.+\]")
_ASSISTANTS_TAGS = {"<think>", "</think>", "<tool_call>", "</tool_call>", "<|tool_call_start|>", "<|tool_call_end|>"}
"""These are the model's to write, even where its tokenizer calls them special."""
_tokenizing = threading.Lock()
"""transformers sets a call's options on the tokenizer itself, which a worker's environments share."""


def tokenize(tokenizer: Any, texts: list[str], **options: bool) -> list[list[int]]:
    with _tokenizing:
        return tokenizer(texts, return_attention_mask=False, verbose=False, **options)["input_ids"] if texts else []


def shared_length(one: Sequence[Any], other: Sequence[Any]) -> int:
    """Of what two sequences begin with."""
    differences = (index for index, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))


class TextEncoder:
    """Escapes the special tokens that messages spell, and encodes those as the text that they are.

    Control tokens are the special ones, and the tags that `template` writes, such as Qwen's `</tool_response>`.
    """

    def __init__(self, tokenizer: Any, template: str) -> None:
        self.tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder
        self.added_ids: dict[str, int] = {token.content: id for id, token in added.items()}
        special = {token.content for token in added.values() if token.special}
        self._control = {
            token.content: token
            for token in added.values()
            if token.special or (_TAG.fullmatch(token.content) and token.content in template)
        }
        self._control_ids = {self.added_ids[token] for token in self._control}
        self.control_tokens = _any_of(self._control)
        self._escaped = _any_of({*special, PROBE})
        self._escaped_by_role = {
            "tool": _any_of({*self._control, PROBE}),
            "assistant": _any_of({*special, PROBE} - _ASSISTANTS_TAGS),
        }

    def escape(self, message: Message) -> Message:
        tokens = self._escaped_by_role.get(message.get("role", ""), self._escaped)
        return {key: value if key == "role" else _escaped(value, tokens) for key, value in message.items()}

    def escape_texts(self, value: Any) -> Any:
        return _escaped(value, self._escaped)

    def __call__(self, texts: list[str]) -> list[list[int]]:
        """The ids of whole chats."""
        plain = iter(tokenize(self.tokenizer, [text for text in texts if _BREAK not in text], add_special_tokens=False))
        return [self._with_escapes(text) if _BREAK in text else next(plain) for text in texts]

    def following(self, text: str) -> list[int]:
        """The ids of a text that others precede."""
        return _following(self, text)

    def as_text(self, text: str) -> list[int]:
        """As `following`, with no control token, whatever the text spells."""
        return self.following(_escaped(text, self._escaped_by_role["tool"]))

    def shared_start(self, one: str, other: str) -> str:
        """What two texts begin with, without the first part of a control token."""
        length = shared_length(one, other)
        spans = (token.span() for text in (one, other) for token in self.control_tokens.finditer(text))
        return one[: min((start for start, end in spans if start < length < end), default=length)]

    def as_written(self, decoded: str) -> str:
        """Without the spaces that the tokenizer itself puts after added tokens."""
        return re.sub(f"{_any_of(self.added_ids).pattern} ", r"\1", decoded) if self._restarts_after_tokens else decoded

    @cached_property
    def _restarts_after_tokens(self) -> bool:
        """Whether it opens with a space whatever follows an added token, as legacy SentencePiece tokenizers do."""
        alone, after_token = self(["x", next(iter(self._control), "") + "x"])
        return after_token[1:] == alone != self.following("x")

    def _with_escapes(self, text: str) -> list[int]:
        """Encodes the control tokens that are still whole as such, and all between them as text."""
        ids: list[int] = []
        pieces = self.control_tokens.split(text)
        tokens = [None, *(self._control[piece] for piece in pieces[1::2]), None]
        for before, piece, after in zip(tokens, pieces[::2], tokens[1:], strict=False):
            piece = piece.lstrip() if before and before.rstrip else piece
            piece = piece.rstrip() if after and after.lstrip else piece
            ids += self._unescaped(piece, starts=before is None or self._restarts_after_tokens)
            ids += [self.added_ids[after.content]] if after else []
        return ids

    def _unescaped(self, piece: str, *, starts: bool) -> list[int]:
        encode = partial(tokenize, self.tokenizer, add_special_tokens=False, split_special_tokens=True)

        def in_parts(first: str, *rest: str) -> list[int]:
            later = {part: _following(encode, part) for part in set(rest)}
            opening = encode([first])[0] if starts else _following(encode, first)
            return [*opening, *(id for part in rest for id in later[part])]

        ids = in_parts(piece.replace(_BREAK, ""))
        # Tags that are not called special are matched in plain text too, and a Unigram vocabulary reaches any token.
        return ids if self._control_ids.isdisjoint(ids) else in_parts(*piece.split(_BREAK))


def _following(encode: Callable[[list[str]], list[list[int]]], text: str) -> list[int]:
    """SentencePiece opens a text with a space. So the text is encoded after a newline, unless the two merge."""
    newline, joint = encode(["\n", f"\n{text}"])
    return joint[len(newline) :] if joint[: len(newline)] == newline else encode([text])[0]


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(texts, key=lambda text: (-len(text), text))
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


def _escaped(value: Any, tokens: re.Pattern[str]) -> Any:
    if isinstance(value, str):
        return tokens.sub(lambda match: _BREAK.join(match[0]), value)
    if isinstance(value, Mapping):
        return {_escaped(key, tokens): _escaped(item, tokens) for key, item in value.items()}
    return [_escaped(item, tokens) for item in value] if isinstance(value, list | tuple) else value
