"""Prompts as token ids, within a limit."""

import bisect
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from rl4text.data.chats import ChatEncoder, tokenize
from rl4text.data.fields import Filled, fields_of, with_fields
from rl4text.data.images import Prepared, chat_with_images, named
from rl4text.errors import UsageError
from rl4text.types import Prompt, Sample

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_SEAM_TOKENS = 4
"""An allowance for the tokens that split differently where a message meets the chat template."""


class EncodedPrompt(NamedTuple):
    ids: list[int]
    cut: bool


class PromptEncoder:
    """Encodes a sample's prompt in at most `max_length` tokens, by cutting its longest fields on `side`.

    Any `tools` in `chat_template_kwargs` are described in every prompt, a text too, and that is never cut. Nor are
    images, whose processor is asked of `load_processor` when the first one comes.
    """

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        max_length: int | None,
        *,
        side: str = "left",
        chat_template_kwargs: Mapping[str, Any] | None = None,
        load_processor: Callable[[], Any] | None = None,
    ) -> None:
        if side not in ("left", "right"):
            raise UsageError(f"A prompt is cut on the left or the right side, not {side!r}.")
        if max_length is not None and max_length < 1:
            raise UsageError(f"max_prompt_length should be at least 1, not {max_length}.")
        self.tokenizer: Any = tokenizer
        self.max_length = max_length
        self.side = side
        self.chats = ChatEncoder(tokenizer, chat_template_kwargs or {})
        self._load_processor = load_processor
        self._overheads: dict[tuple[str, ...] | None, int] = {}

    def __call__(self, sample: Sample) -> EncodedPrompt:
        if sample.images:
            return self._with_images(sample)
        [ids] = self.encode_whole([sample.prompt])
        if self.max_length is None or len(ids) <= self.max_length:
            return EncodedPrompt(ids, cut=False)
        if isinstance(sample.prompt, str) and not isinstance(sample.prompt, Filled) and not self.chats.tools:
            return EncodedPrompt(self._cut_tokens(sample.prompt, self.max_length), cut=True)
        return EncodedPrompt(self._cut_fields(sample.prompt, self.max_length), cut=True)

    def encode_whole(self, prompts: Sequence[Prompt]) -> list[list[int]]:
        """The ids of each prompt, uncut. Many at once are faster."""
        preamble = f"{self.chats.tool_description}\n\n" if self.chats.tools else ""
        plain = iter(tokenize(self.tokenizer, [preamble + prompt for prompt in prompts if isinstance(prompt, str)]))
        chats = iter(self.chats([prompt for prompt in prompts if not isinstance(prompt, str)]))
        return [next(plain if isinstance(prompt, str) else chats) or [self._start_id()] for prompt in prompts]

    def length_with_images(self, sample: Sample) -> int:
        """Uncut."""
        return Prepared.of(sample, self._processor).added_length + len(self.chats([chat_with_images(sample)])[0])

    def surely_fits(self, prompt: Prompt) -> bool:
        """Whether the prompt is so short that it need not be tokenised to tell."""
        if self.max_length is None:
            return True
        if isinstance(prompt, str):
            return self._overhead(None) + _most_tokens(prompt) <= self.max_length
        if not all(len(message) == 2 and isinstance(message.get("content"), str) for message in prompt):
            return False
        roles = tuple(message["role"] for message in prompt)
        return self._overhead(roles) + sum(_most_tokens(message["content"]) for message in prompt) <= self.max_length

    @cached_property
    def _processor(self) -> Any:
        if self._load_processor is None:
            raise UsageError("A sample has images, and there is no processor to prepare them.")
        processor = self._load_processor()
        if not self.chats.template:
            self.chats = ChatEncoder(self.tokenizer, self.chats.options | {"chat_template": processor.chat_template})
        return processor

    def _with_images(self, sample: Sample) -> EncodedPrompt:
        images, chat = Prepared.of(sample, self._processor), chat_with_images(sample)
        [ids] = self.chats([chat])
        if self.max_length is None or len(ids) + images.added_length <= self.max_length:
            return EncodedPrompt(images.into(ids), cut=False)
        bare = len(self.encode_whole([with_fields(chat, [""] * len(fields_of(chat)))])[0]) + images.added_length
        if bare > self.max_length:
            error = _no_room(f"The images of {named(sample)}, with the template, take", bare, self.max_length)
            raise UsageError(f"{error} Or make images smaller with model.processor_args.")
        return EncodedPrompt(images.into(self._cut_fields(chat, self.max_length - images.added_length)), cut=True)

    def _overhead(self, roles: tuple[str, ...] | None) -> int:
        """The most tokens that are added to a plain prompt, or to a chat between `roles`."""
        if roles not in self._overheads:
            [ids] = self.encode_whole(["x" if roles is None else [{"role": role, "content": "x"} for role in roles]])
            self._overheads[roles] = len(ids) + _SEAM_TOKENS * len(roles or ())
        return self._overheads[roles]

    def _start_id(self) -> int:
        for token_id in (self.tokenizer.bos_token_id, self.tokenizer.eos_token_id):
            if token_id is not None:
                return token_id
        raise UsageError("A prompt is empty, and the tokenizer has no BOS or EOS token to start from.")

    def _cut_tokens(self, text: str, limit: int) -> list[int]:
        """Drops tokens of the text, and none that the tokenizer adds."""
        encoded = self.tokenizer(text, return_special_tokens_mask=True, verbose=False)
        ids = encoded["input_ids"]
        own = [index for index, added in enumerate(encoded["special_tokens_mask"]) if not added]
        excess = len(ids) - limit
        if excess > len(own):
            raise _no_room("The tokenizer's special tokens take", len(ids) - len(own), limit)
        dropped = set(own[:excess] if self.side == "left" else own[-excess:])
        return [token for index, token in enumerate(ids) if index not in dropped]

    def _cut_fields(self, prompt: Prompt, limit: int) -> list[int]:
        """Deals tokens out to the fields in turn for as long as the whole fits, so that the longest lose most."""
        fields = fields_of(prompt)
        starts = [self._token_starts(field) for field in fields]

        def encode(dealt: int) -> list[int]:
            shares = ((dealt + index) // len(fields) for index in range(len(fields)))
            return self.encode_whole([with_fields(prompt, list(map(self._shorten, fields, starts, shares)))])[0]

        longest = max(map(len, starts), default=0)
        deals = range(len(fields) * (min(longest, 2 * limit) if self.tokenizer.is_fast else longest) + 1)
        # Tokens merge across the edges of a field, so only encoding the whole tells its length.
        n_fitting = bisect.bisect_right(deals, limit, key=lambda dealt: len(encode(dealt)))
        if n_fitting == 0:
            fixed = "template and the tools' description take" if self.chats.tools else "template takes"
            raise _no_room(f"With its fields and messages empty, the prompt's {fixed}", len(encode(0)), limit)
        return encode(n_fitting - 1)

    def _token_starts(self, text: str) -> Sequence[int]:
        """Where each token starts in `text`. A tokenizer that cannot say is cut by characters."""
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


def _most_tokens(text: str) -> int:
    """A token takes at least a byte, though a tokenizer may first spell out characters such as "㎞"."""
    return len(text) if text.isascii() else max(len(text.encode()), len(unicodedata.normalize("NFKD", text).encode()))
