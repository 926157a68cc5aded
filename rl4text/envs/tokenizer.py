"""What an environment takes as its tokenizer."""

import contextlib
import functools
import os
from typing import Any

from tokenizers import Tokenizer

from rl4text.errors import UsageError
from rl4text.models.tokenizer import Vocabulary, is_processor, tokenizer_from


def is_for_encoder_decoder(tokenizer_name: str) -> bool:
    from transformers import AutoConfig

    with contextlib.suppress(OSError, ValueError):
        options = {"local_files_only": True, "trust_remote_code": False}
        return bool(tokenizer_name) and AutoConfig.from_pretrained(tokenizer_name, **options).is_encoder_decoder
    return False


def open_tokenizer(tokenizer: Any) -> tuple[Any, Vocabulary]:
    if isinstance(tokenizer, str | os.PathLike):
        return _open_named(os.fspath(tokenizer))
    if is_processor(tokenizer):
        tokenizer = tokenizer.tokenizer
    if isinstance(tokenizer, Tokenizer):
        from transformers import PreTrainedTokenizerFast

        tokenizer = PreTrainedTokenizerFast(tokenizer_object=tokenizer)
    if not hasattr(tokenizer, "eos_token_id"):
        raise UsageError(f"tokenizer should be a name, a folder or a Hugging Face tokenizer, not {type(tokenizer)}.")
    return tokenizer, Vocabulary.of(tokenizer)


@functools.lru_cache(maxsize=2)
def _open_named(name: str) -> tuple[Any, Vocabulary]:
    """A process's environments share one tokenizer."""
    return open_tokenizer(tokenizer_from(name))
