"""A model's config and tokenizer, which are known before any weights load."""

import contextlib
import copy
import functools
import importlib.util
import json
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from tokenizers import Tokenizer

from rl4text.errors import UsageError
from rl4text.models.settings import ModelSettings
from rl4text.support.environ import expand
from rl4text.support.imports import require
from rl4text.support.settings import SettingError, listed

_HUB_ARGS = ("cache_dir", "local_files_only", "revision", "subfolder", "token", "trust_remote_code")


@dataclass(frozen=True)
class Vocabulary:
    """Turns ids into text, and knows where a turn ends. With a fast tokenizer, it needs no transformers."""

    backend: Any = field(repr=False)
    size: int
    pad_id: int
    eos_ids: frozenset[int]
    special_ids: frozenset[int] = field(repr=False)
    stop: tuple[str, ...] = ()
    """Texts that end a turn, and stay in it."""
    image_ids: tuple[int, ...] = ()
    """Tokens that stand for pixels, and so are never sampled."""
    response_template: dict[str, Any] | None = field(default=None, repr=False, compare=False)
    """The tokenizer's own, by which a TRL reward's completions are parsed."""

    @classmethod
    def of(cls, tokenizer: Any) -> Self:
        """From a Hugging Face tokenizer. Its model's generation config, where it has one, may add EOS ids."""
        eos_ids = {
            id for id in [tokenizer.eos_token_id, *_generation_eos_ids(tokenizer.name_or_path)] if id is not None
        }
        added = {id for id, token in tokenizer.added_tokens_decoder.items() if token.special}
        pad_id = min(eos_ids, default=0) if tokenizer.pad_token_id is None else tokenizer.pad_token_id
        backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
        special_ids = frozenset({*added, *tokenizer.all_special_ids})
        template = getattr(tokenizer, "response_template", None)
        return cls(backend, len(tokenizer), pad_id, frozenset(eos_ids), special_ids, response_template=template)

    def ending_on(self, eos_ids: Iterable[int] = (), stop: Iterable[str] = ()) -> Self:
        """A copy in which these end a turn too."""
        return replace(self, eos_ids=self.eos_ids.union(eos_ids), stop=tuple(dict.fromkeys([*self.stop, *stop])))

    def decode(self, ids: Sequence[int], *, skip_special: bool = False) -> str:
        return self.backend.decode(ids, skip_special_tokens=skip_special)

    def token(self, id: int) -> str:
        fast = isinstance(self.backend, Tokenizer)
        return self.backend.id_to_token(id) if fast else self.backend.convert_ids_to_tokens(id)

    def continuation(self, prompt: Sequence[int], ids: Sequence[int], *, skip_special: bool = False) -> str:
        """The text of `ids` as it follows `prompt`. Decoded alone, SentencePiece would drop its first space."""
        if not len(prompt) or prompt[-1] in self.special_ids:
            return self.decode(ids, skip_special=skip_special)
        joint = self.decode([prompt[-1], *ids], skip_special=skip_special)
        return joint.removeprefix(self.decode([prompt[-1]]))

    def stops(self, ids: Sequence[int]) -> bool:
        """Whether the newest of a turn's `ids` completes a stop text. The cost does not grow with the turn."""
        if not self.stop:
            return False
        tail = self.decode(ids[-1 - max(len(text.encode()) for text in self.stop) :])
        return any(text in tail for text in self.stop)


def load_config(settings: ModelSettings) -> Any:
    if not isinstance(settings.name, str):
        return settings.name.config
    from transformers import AutoConfig

    with explained("model", settings.name):
        return AutoConfig.from_pretrained(settings.name, **expand(settings.args))


def load_tokenizer(settings: ModelSettings) -> Any:
    """With the settings' overrides. None for a loaded model that does not say where its tokenizer is."""
    source, args = _source(settings)
    if source == "":
        return None
    if isinstance(source, str):
        tokenizer = tokenizer_from(source, **args)
    else:
        source = source.tokenizer if is_processor(source) else source
        overridden = settings.chat_template or settings.response_template or settings.eos_token
        tokenizer = copy.deepcopy(source) if overridden else source
    if settings.chat_template is not None:
        tokenizer.chat_template = _chat_template(settings.chat_template)
    if settings.response_template is not None:
        try:
            tokenizer.get_response_parser(settings.response_template, prefix="")
        except (ValueError, TypeError) as error:
            raise SettingError(["model", "response_template"], f"{{key}} is no response template: {error}") from None
        tokenizer.response_template = settings.response_template
    if settings.eos_token is not None:
        if settings.eos_token not in tokenizer.get_vocab():
            raise UsageError(f"model.eos_token {settings.eos_token!r} is not one token of this tokenizer.")
        tokenizer.eos_token = settings.eos_token
    return tokenizer


def load_processor(settings: ModelSettings) -> Any:
    """What prepares the model's images."""
    return processor_from(_source(settings)[0], **processor_args(settings))


def processor_args(settings: ModelSettings) -> dict[str, Any]:
    return _source(settings)[1] | settings.processor_args


def processor_from(source: Any, **args: Any) -> Any:
    """From a name, a folder, a processor, or a tokenizer that knows where it was loaded from."""
    if is_processor(source):
        return source
    name = os.fspath(getattr(source, "name_or_path", source))
    if not name:
        raise UsageError("A sample has images, so give the model's processor in place of its tokenizer.")
    return _named_processor(name, json.dumps(args, default=os.fspath))


@functools.lru_cache(maxsize=1)
def _named_processor(name: str, args: str) -> Any:
    """A process's environments share one."""
    require("PIL", "vision")
    from transformers import AutoProcessor

    with explained("processor", name):
        processor = AutoProcessor.from_pretrained(name, **json.loads(args))
    if not is_processor(processor):
        raise UsageError(f"A sample has images, and {name} takes none. To leave them out, set data.images to false.")
    return processor


def is_processor(value: Any) -> bool:
    return hasattr(value, "image_processor")


def sees_images(config: Any) -> bool:
    return hasattr(config, "vision_config")


def tokenizer_from(source: str | os.PathLike[str], **args: Any) -> Any:
    from transformers import AutoTokenizer

    with explained("tokenizer", source):
        tokenizer = AutoTokenizer.from_pretrained(source, **args)
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # What transformers makes of a folder with only a model.
        raise UsageError(f"{source} holds no tokenizer. Name one with model.tokenizer.")
    return tokenizer


def context_of(config: Any) -> int | None:
    """Returns the most tokens that the model reads, or None where it sets no limit."""
    context = getattr(config.get_text_config(), "max_position_embeddings", None)
    return context if context is not None and context > 0 else None


def room_after(config: Any, prompt_length: int) -> int | None:
    """How many tokens the model's context has left to write after such a prompt. None where it sets no limit."""
    if (context := context_of(config)) is None:
        return None
    if config.is_encoder_decoder:  # Each side has a context of its own.
        return context - 1 if prompt_length <= context else 0
    return max(0, context - prompt_length)


def check_context(config: Any, max_prompt_length: int, max_episode_length: int) -> None:
    room = room_after(config, max_prompt_length)
    if room is not None and room < max_episode_length:
        raise SettingError(
            ["env"],
            f"max_prompt_length ({max_prompt_length}) and max_episode_length ({max_episode_length}) do not fit "
            f"the model's context of {context_of(config)} tokens.",
        )


def warn_of_rope_switch(config: Any, length: int) -> None:
    """`longrope`, as in Phi-3, changes the positions of a whole batch once one row passes a limit."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope" and length > (limit := rope["original_max_position_embeddings"]):
        logging.getLogger("rl4text").warning(
            "Past %d tokens this model's log-probabilities depend on the rest of the batch, and so are inexact. "
            "Keep max_prompt_length and max_episode_length together within that.",
            limit,
        )


@contextlib.contextmanager
def explained(what: str, name: object) -> Iterator[None]:
    """Turns the many ways in which `from_pretrained` refuses a name, a file or an argument into one message."""
    try:
        yield
    except Exception as error:
        if "torchvision" in str(error).lower() and importlib.util.find_spec("torchvision") is None:
            raise UsageError(f"The {what} of {name} needs torchvision. Run: pip install torchvision") from None
        reason = str(error).strip().partition("\n")[0]
        raise UsageError(f"Cannot load the {what} {name}, as a folder or from the Hugging Face hub: {reason}") from None


def _source(settings: ModelSettings) -> tuple[Any, dict[str, Any]]:
    """Where the tokenizer and the processor come from, and the hub's arguments for them."""
    if settings.tokenizer:
        return settings.tokenizer, {}
    name = settings.name if isinstance(settings.name, str) else settings.name.name_or_path
    return name, {key: expand(settings.args[key]) for key in _HUB_ARGS if key in settings.args}


def _generation_eos_ids(name: str) -> list[int | None]:
    from transformers import GenerationConfig

    with contextlib.suppress(OSError):
        return listed(GenerationConfig.from_pretrained(name).eos_token_id) if name else []
    return []


def _chat_template(template: str) -> str:
    """A Jinja template as it is, or from a file."""
    if "{" in template:
        return template
    try:
        return Path(template).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UsageError(f"model.chat_template is no Jinja template, nor a file: {error}") from None
