"""Prompts as token ids, within a limit."""

import bisect
import copy
import math
import unicodedata
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from rl4text.data.chats.encoder import ChatEncoder, Demonstration
from rl4text.data.chats.text import shared_length, tokenize
from rl4text.data.encoding.fields import Filled, fields_of, with_fields
from rl4text.data.encoding.images import Prepared, chat_with_images, followed_by, named, with_new_end
from rl4text.data.samples.maker import StoredSample
from rl4text.data.samples.template_columns import TEMPLATE_COLUMNS, template_options, tool_names
from rl4text.errors import UsageError, suggestion
from rl4text.types import Message, Prompt, Sample

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_SEAM_TOKENS = 4
"""An allowance for the tokens that split differently where a message meets the chat template."""
MESSAGE_TOKENS = 32
"""An allowance for what a chat template adds to a message."""
_TOOL_TOKENS = 512
"""An allowance for the words with which a chat template introduces tools."""
_WINDOW = 4096
"""A field of up to this many characters is tokenised whole, however little of it fits."""


class EncodedPrompt(NamedTuple):
    ids: list[int]
    cut: bool


class PromptEncoder:
    """Encodes a sample's prompt in at most `max_length` tokens, by truncating its longest fields on `side`.

    With no `side`, a longer prompt is refused. Any `tools` in `chat_template_kwargs` are described in every prompt,
    even plain text. Tools and images are never truncated. `load_processor` is called at the first image. The
    `row_columns` of a sample's `meta` are added to `chat_template_kwargs`.
    """

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        max_length: int | None,
        *,
        side: str | None = "left",
        chat_template_kwargs: Mapping[str, Any] | None = None,
        load_processor: Callable[[], Any] | None = None,
        row_columns: Collection[str] = (),
    ) -> None:
        if side not in ("left", "right", None):
            raise UsageError(f"The truncation side should be left or right, not {side!r}.")
        if max_length is not None and max_length < 1:
            raise UsageError(f"max_prompt_length should be at least 1, not {max_length}.")
        self.tokenizer: Any = tokenizer
        self.max_length = max_length
        self.side = side
        self.chats = ChatEncoder(tokenizer, chat_template_kwargs or {})
        self.row_columns = [column for column in TEMPLATE_COLUMNS if column in row_columns]
        self._load_processor = load_processor
        self._overheads: dict[tuple[str, ...] | None, int] = {}

    def __call__(self, sample: Sample) -> EncodedPrompt:
        images = Prepared.of(sample, self._processor) if sample.images else None
        encoder, limit = self.for_row(sample), self.max_length or math.inf
        if isinstance(sample, StoredSample) and encoder is not self and encoder._bare_length(sample.prompt) > limit:
            encoder = self  # Drop the row's tools: only training can take room from the answer for them.
        ids, cut = encoder._fitted(sample, images)
        return EncodedPrompt(images.into(ids) if images else ids, cut)

    def with_limit(self, max_length: int, side: str | None) -> "PromptEncoder":
        encoder = copy.copy(self)
        encoder.max_length, encoder.side = max_length, side
        return encoder

    def with_options(self, options: Mapping[str, Any]) -> "PromptEncoder":
        """Returns an encoder that gives the chat template these options too."""
        encoder = copy.copy(self)
        encoder.chats, encoder._overheads = self.chats.with_options(options), {}
        return encoder

    def row_options(self, sample: Sample, *, is_stored: bool = False) -> dict[str, Any]:
        """Returns the template options in a sample's row. A transcript or pair (`is_stored`) always uses them."""
        columns = TEMPLATE_COLUMNS if is_stored else self.row_columns
        values = {column: sample.meta[column] for column in columns if column in sample.meta}
        options = template_options(values, named(sample)) if values else {}
        if "tools" in options:
            options["tools"] = [self._schema_of(tool, sample) for tool in options["tools"]]
        return options

    def _schema_of(self, tool: Any, sample: Sample) -> Any:
        """Returns the schema of one of a row's tools, which may be the bare name of one of the environment's."""
        if not isinstance(tool, str):
            return tool
        if tool not in (own := self._own_tools):
            advice = suggestion(tool, own) if own else "Give its JSON schema, or set data.chat_columns to false."
            raise UsageError(f"The column tools of {named(sample)} has {tool}, which is not among env.tools. {advice}")
        return own[tool]

    @property
    def _own_tools(self) -> dict[str, Any]:
        return dict(zip(tool_names(self.chats.template.schemas), self.chats.template.schemas, strict=True))

    def for_row(self, sample: Sample, *, is_stored: bool = False) -> "PromptEncoder":
        """Returns an encoder with the row's options. Where there are `env.tools`, a prompt's row chooses among them."""
        self.find_template(sample)
        options = self.row_options(sample, is_stored=is_stored)
        if "tools" in options and not is_stored:
            text, names, own = sample.prompt_text, tool_names(options["tools"]), self._own_tools
            if own:
                options["tools"] = [schema for name, schema in own.items() if name in names] or None
            elif all(f'"{name}"' in text or f"'{name}'" in text for name in names):
                del options["tools"]
        elif options.get("tools") == []:
            del options["tools"]
        if not options:
            return self
        encoder = self.with_options(options)
        encoder.row_columns = []
        return encoder

    def demonstration(
        self, sample: Sample, prompt_ids: Sequence[int], answer: Sequence[Message], *, apart: bool = False
    ) -> Demonstration:
        """Encodes an answer after `prompt_ids`, which may be truncated. `apart` is for encoder-decoder models."""
        prompt = chat_with_images(sample) if sample.images else sample.prompt
        if isinstance(prompt, str) or not prompt or apart:
            return self.chats.text_demonstration(followed_by(prompt_ids, ()), answer, apart=apart)
        chats = self.for_row(sample).chats
        [alone], shown = chats([prompt]), chats.demonstration(prompt, answer)
        # The prompt's last tokens may differ once the answer follows them.
        n_same = shared_length(alone, shown.prompt_ids)
        start = len(prompt_ids) - len(alone[n_same:])
        if list(prompt_ids[start:]) != alone[n_same:]:
            return shown._replace(prompt_ids=followed_by(prompt_ids, ()))
        return shown._replace(prompt_ids=with_new_end(prompt_ids, start, shown.prompt_ids[n_same:]))

    def prepare_images(self, images: Sequence[Any]) -> tuple[Prepared, str]:
        """Returns the images of a tool's result as the model takes them, and the text that stands for each."""
        prepared = Prepared.of(Sample("a tool's result", images=images), self._processor)
        return prepared, self.chats.template.image_text(self._processor.image_token)

    def find_template(self, sample: Sample) -> None:
        """Adopts the image processor's chat template, if the sample has images and the tokenizer has none."""
        if sample.images and not self.chats.template.source:
            _ = self._processor

    def encode_whole(self, prompts: Sequence[Prompt]) -> list[list[int]]:
        """Returns each prompt's ids, without truncation. A batch is faster than single prompts."""
        texts = [self._described(prompt) for prompt in prompts if isinstance(prompt, str)]
        plain = map(self._without_doubles, tokenize(self.tokenizer, texts))
        chats = iter(self.chats([prompt for prompt in prompts if not isinstance(prompt, str)]))
        return [next(plain if isinstance(prompt, str) else chats) or [self._start_id()] for prompt in prompts]

    def length(self, sample: Sample, *, exact: bool = False) -> int:
        """Counts the uncut prompt's tokens. Unless `exact`, it may stop counting once it is well over the limit."""
        added = Prepared.of(sample, self._processor).added_length if sample.images else 0
        prompt = chat_with_images(sample) if sample.images else sample.prompt
        return added + len(self.for_row(sample).encode_whole([prompt if exact else self._clipped(prompt)])[0])

    def are_over(self, prompts: Sequence[Prompt]) -> list[bool]:
        """Whether each prompt is over the limit. A very long one is tokenised only far enough to tell."""
        limit = self.max_length or math.inf
        return [len(ids) > limit for ids in self.encode_whole([self._clipped(prompt) for prompt in prompts])]

    def surely_fits(self, sample: Sample) -> bool:
        """Whether the prompt is so short that it need not be tokenised to tell."""
        return self.max_length is None or self.most_tokens(sample) <= self.max_length

    def most_tokens(self, sample: Sample) -> int:
        """Returns a bound on the tokens of a prompt's text, without tokenising it."""
        prompt, meta = sample.prompt, sample.meta
        options = [meta[column] for column in TEMPLATE_COLUMNS if column in meta]
        bound = _TOOL_TOKENS + 2 * most_tokens(repr(options)) if options else 0
        if isinstance(prompt, str):
            return bound + self._overhead(None) + most_tokens(prompt)
        roles: tuple[str, ...] = ()
        for message in prompt:
            if len(message) != 2 or not isinstance(content := message.get("content"), str):
                return bound + self._overhead(("user",)) + 2 * most_tokens(repr(prompt)) + MESSAGE_TOKENS * len(prompt)
            roles, bound = (*roles, message["role"]), bound + most_tokens(content)
        return bound + self._overhead(roles)

    @cached_property
    def _processor(self) -> Any:
        if self._load_processor is None:
            raise UsageError("A sample has images, but the model has no image processor.")
        processor = self._load_processor()
        if not self.chats.template.source:
            options = self.chats.template.options | {"chat_template": processor.chat_template}
            self.chats = ChatEncoder(self.tokenizer, options)
        return processor

    def _fitted(self, sample: Sample, images: Prepared | None) -> EncodedPrompt:
        """Encodes and truncates the prompt, with one placeholder for each image."""
        prompt = self._clipped(chat_with_images(sample) if images else sample.prompt)
        [ids], added = self.encode_whole([prompt]), images.added_length if images else 0
        if self.max_length is None or len(ids) + added <= self.max_length:
            return EncodedPrompt(ids, cut=False)
        if self.side is None:
            raise UsageError(
                f"The prompt of {named(sample)} is over the {self.max_length} tokens that the run keeps for a prompt. "
                "Set env.max_prompt_length, which cuts what is longer still."
            )
        if isinstance(prompt, str) and not isinstance(prompt, Filled) and not self.chats.template.tools:
            return EncodedPrompt(self._cut_tokens(ids, self.max_length), cut=True)
        bare = self._bare_length(prompt) + added
        if bare > self.max_length and images:
            error = _no_room(f"The images of {named(sample)}, with the template, take", bare, self.max_length)
            raise UsageError(f"{error} Or make images smaller with model.processor_args.")
        if bare > self.max_length:
            fixed = "template and the tools' description take" if self.chats.template.tools else "template takes"
            raise _no_room(f"With its fields and messages empty, the prompt's {fixed}", bare, self.max_length)
        prompt = self._cut_fields(prompt, self.max_length - added)
        return EncodedPrompt(self.encode_whole([prompt])[0], cut=True)

    def _bare_length(self, prompt: Prompt) -> int:
        """Counts the tokens that truncation cannot remove."""
        return len(self.encode_whole([with_fields(prompt, [""] * len(fields_of(prompt)))])[0])

    def _clipped(self, prompt: Prompt) -> Prompt:
        if self.max_length is None or all(len(field) <= _WINDOW for field in fields_of(prompt)):
            return prompt
        return self._kept_ends(prompt, self.max_length)

    def _kept_ends(self, prompt: Any, limit: int) -> Any:
        """Clips long fields, but not the assistant's messages, which may fit if the template drops reasoning."""
        if isinstance(prompt, list | tuple):
            return [
                message if message["role"] == "assistant" else self._kept_ends(message, limit) for message in prompt
            ]
        return with_fields(prompt, [self._kept_end(field, limit) for field in fields_of(prompt)])

    def _kept_end(self, text: str, limit: int) -> str:
        """Returns well over `limit` tokens from the end that truncation keeps, so the rest is never tokenised."""
        size = max(_WINDOW, 16 * limit)
        while 4 * size < len(text):  # Clipping a shorter text would save nothing.
            end = self._bos_of(text) + text[-size:] if self.side == "left" else text[:size]
            if len(tokenize(self.tokenizer, [end])[0]) > 2 * limit + _SEAM_TOKENS:
                return end
            size *= 2
        return text

    def _described(self, text: str) -> str:
        if not self.chats.template.tools:
            return text
        bos = self._bos_of(text)
        return f"{bos}{self.chats.template.tool_description}\n\n{text[len(bos) :]}"

    def _bos_of(self, text: str) -> str:
        bos = self.tokenizer.bos_token or ""
        return bos if text.startswith(bos) else ""

    @cached_property
    def _added(self) -> tuple[list[int], list[int]]:
        """The ids that the tokenizer puts before a text, and after it."""
        [ids], [own] = tokenize(self.tokenizer, ["x"]), tokenize(self.tokenizer, ["x"], add_special_tokens=False)
        start = ids.index(own[0]) if own else len(ids)
        return ids[:start], ids[start + len(own) :]

    def _without_doubles(self, ids: list[int]) -> list[int]:
        """Removes a doubled BOS or EOS, where the text spells one that the tokenizer also adds."""
        before, after = self._added
        ids = ids[len(before) :] if before and ids[: 2 * len(before)] == 2 * before else ids
        return ids[: -len(after)] if after and ids[-2 * len(after) :] == 2 * after else ids

    def _overhead(self, roles: tuple[str, ...] | None) -> int:
        """Returns the most tokens that encoding adds to a plain prompt, or to a chat between `roles`."""
        if roles not in self._overheads:
            [ids] = self.encode_whole(["x" if roles is None else [{"role": role, "content": "x"} for role in roles]])
            self._overheads[roles] = len(ids) + _SEAM_TOKENS * len(roles or ())
        return self._overheads[roles]

    def _start_id(self) -> int:
        for token_id in (self.tokenizer.bos_token_id, self.tokenizer.eos_token_id):
            if token_id is not None:
                return token_id
        raise UsageError("A prompt is empty, and the tokenizer has no BOS or EOS token to start from.")

    def _cut_tokens(self, ids: list[int], limit: int) -> list[int]:
        """Truncates the text's tokens, keeping those that the tokenizer adds and any opening BOS."""
        before, after = self._added
        start, stop = len(before) or int(limit > 1 and ids[0] == self.tokenizer.bos_token_id), len(ids) - len(after)
        excess = len(ids) - limit
        if excess > stop - start:
            raise _no_room("The tokenizer's special tokens take", start + len(after), limit)
        return ids[:start] + ids[start + excess :] if self.side == "left" else ids[: stop - excess] + ids[stop:]

    def _cut_fields(self, prompt: Prompt, limit: int) -> Prompt:
        """Truncates the longest fields most, by giving tokens to each field in turn while the whole prompt fits."""
        fields = fields_of(prompt)
        starts = [self._token_starts(field) for field in fields]

        def cut(dealt: int) -> Prompt:
            shares = ((dealt + index) // len(fields) for index in range(len(fields)))
            return with_fields(prompt, list(map(self._shorten, fields, starts, shares)))

        longest = max(map(len, starts), default=0)
        deals = range(len(fields) * (min(longest, 2 * limit) if self.tokenizer.is_fast else longest) + 1)
        # Tokens merge across the edges of a field, so only encoding the whole tells its length.
        return cut(bisect.bisect_right(deals, limit, key=lambda dealt: len(self.encode_whole([cut(dealt)])[0])) - 1)

    def _token_starts(self, text: str) -> Sequence[int]:
        """Returns each token's offset in `text`. A slow tokenizer has none, so each character counts as one."""
        if not self.tokenizer.is_fast:
            return range(len(text))
        encoded = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        return [start for start, _ in encoded["offset_mapping"]]

    def _shorten(self, text: str, starts: Sequence[int], n_tokens: int) -> str:
        if n_tokens >= len(starts):
            return text
        if n_tokens == 0:
            return ""
        return text[starts[-n_tokens] :].lstrip() if self.side == "left" else text[: starts[n_tokens]].rstrip()


def _no_room(subject: str, length: int, limit: int) -> UsageError:
    return UsageError(f"{subject} {length} tokens, but max_prompt_length is {limit}. Raise it.")


def most_tokens(text: str) -> int:
    """Bounds a text's tokens by its bytes, allowing for a tokenizer that first expands characters like "㎞"."""
    return len(text) if text.isascii() else max(len(text.encode()), len(unicodedata.normalize("NFKD", text).encode()))
