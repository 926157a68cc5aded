"""Whether a reward's model can read the script that the data is in."""

import contextlib
import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

from rl4text.rewards.builtin._hub import model_file
from rl4text.rewards.builtin._references import spread
from rl4text.rewards.builtin._scripts import is_mostly
from rl4text.types import Sample

logger = logging.getLogger(__name__)

ENGLISH_ONLY = {"distilgpt2", "distilroberta-base", "gpt2", "roberta-base", "roberta-large"}
"""Common models that spell any script in bytes, so that no unknown token gives them away."""
MOST_UNKNOWN = 0.3
"""The share of a text's characters that may become unknown tokens."""


def unreadable_to(model: str) -> Callable[[str], bool]:
    """A test for a text that the model cannot read. It fetches the tokenizer only for one that is not ASCII."""
    if model.rpartition("/")[2] in ENGLISH_ONLY:
        return functools.partial(is_mostly, r"\P{Latin}")
    tokenizer = functools.cache(lambda: _read_tokenizer(model))

    def is_unreadable(text: str) -> bool:
        if text.isascii() or tokenizer() is None:
            return False
        text = text[:1000]
        encoding = tokenizer().encode(text, add_special_tokens=False)
        unknown = {tokenizer().token_to_id(token) for token in ("[UNK]", "<unk>")}
        lost = sum(
            end - start for id, (start, end) in zip(encoding.ids, encoding.offsets, strict=True) if id in unknown
        )
        return lost > MOST_UNKNOWN * len(text)

    return is_unreadable


def warn_of_unreadable_prompts(reward: str, model: str, samples: Sequence[Sample]) -> None:
    """Only a warning, as the completions may be in another language than the prompts."""
    prompts = [sample.prompt_text[-1000:] for sample in spread(samples, 100)]
    unreadable = list(filter(unreadable_to(model), prompts))
    if 2 * len(unreadable) > len(prompts):
        message = "The model %s of the reward %s cannot read the script of prompts such as %r. Choose one that can."
        logger.warning(message, model, reward, unreadable[0][:60])


def _read_tokenizer(model: str) -> Any:
    """None for a model whose tokenizer only transformers can build."""
    from tokenizers import BertWordPieceTokenizer, Tokenizer

    for name, read in (("tokenizer.json", Tokenizer.from_file), ("vocab.txt", BertWordPieceTokenizer)):
        with contextlib.suppress(Exception):  # The hub's client and tokenizers raise many kinds.
            return read(str(model_file(model, name)))
    return None
