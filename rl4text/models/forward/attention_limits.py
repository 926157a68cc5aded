"""Lengths past which a model's attention changes, such as a sliding window. A short trial would never reach them."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import torch

from rl4text.models.forward.plain import PlainModel

_WINDOWS = ("sliding_window", "attention_chunk_size")
_LIMITS = (*_WINDOWS, "floor_scale", "index_topk", "keep_window_size")
"""By their names in transformers' configs and layers."""

_SHORT = 3


@contextlib.contextmanager
def shortened(net: Any) -> Iterator[None]:
    """Inside the block, these limits are a few tokens."""
    were = [(holder, key, holder[key]) for holder in _holders(net) for key in _LIMITS if _is_length(holder.get(key))]
    for holder, key, length in were:
        holder[key] = min(length, _SHORT)
    try:
        yield
    finally:
        for holder, key, length in were:
            holder[key] = length


def drop_stray_windows(model: PlainModel) -> None:
    """transformers cuts its KV cache to any window in the config, even where the architecture has none, as Llama."""
    config = model.net.config.get_text_config()
    if not type(config).__module__.startswith("transformers."):  # Other code need not declare the keys that it reads.
        return
    prompts, tokens_BT = [[0]], torch.arange(2 * _SHORT, device=model.device)[None] % model.vocabulary_size
    for key in _WINDOWS:
        in_layers = any(_is_length(vars(module).get(key)) for module in model.net.modules())
        if in_layers or hasattr(type(config), key) or not _is_length(vars(config).get(key)):
            continue
        length, states = vars(config)[key], []
        for window in _SHORT, 4 * _SHORT:  # Shorter than the row, and longer.
            vars(config)[key] = window
            states.append(model.hidden(prompts, tokens_BT))
        vars(config)[key] = length
        if not torch.equal(*states):
            continue
        logging.getLogger("rl4text").info("%s does not use the %s in its config, which is dropped.", model.name, key)
        del vars(config)[key]
        if not hasattr(type(config), "layer_types"):
            vars(config).pop("layer_types", None)


def _holders(net: Any) -> list[dict[str, Any]]:
    """Layers copy a limit from the config when they are built."""
    return [vars(holder) for holder in (net.config.get_text_config(), *net.modules())]


def _is_length(value: Any) -> bool:
    return type(value) is int and value > 0
