"""Attention over a KV cache in which each token has a slot of its own, so that rows come, go and share without a copy.

A pass takes pieces of any rows as one row without padding. Shapes: N tokens of the pass, S slots, R stretches, Q and K
a stretch's queries and keys, A attention heads, D a head's size, W a token's keys and values side by side.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface

from rl4text.models.decoding.attention import AttentionOptions, attend
from rl4text.models.decoding.layout import BlockLayout, Piece
from rl4text.models.forward.inputs import upload

NAME = "rl4text_paged"


class KVCache:
    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.size = 1
        """In slots. A layer grows to it when it is next used, so only one is ever held twice."""
        self.layers: list[Tensor] = []

    def layer(self, number: int, like_NW: Tensor) -> Tensor:
        """SW."""
        if number == len(self.layers):
            self.layers.append(like_NW.new_zeros(1, like_NW.shape[1], dtype=self.dtype))
        if len(old_SW := self.layers[number]) < self.size:
            self.layers[number] = old_SW.new_empty(self.size, old_SW.shape[1])
            self.layers[number][: len(old_SW)] = old_SW
        return self.layers[number]


class CachedAttention(Protocol):
    """What a model is given as `paged`. Each layer in turn calls it."""

    def attend(self, query_NAD: Tensor, states_NW: Tensor, n_heads: int, options: AttentionOptions) -> Tensor:
        """Writes the keys and values to the cache, and returns NAD. `n_heads` are those of the keys."""


class CachePass:
    """Attention in plain torch, on padded copies of each row's keys."""

    def __init__(self, pieces: Sequence[Piece], cache: KVCache, device: torch.device) -> None:
        self.pieces, self.cache, self.device = pieces, cache, device
        positions = [np.arange(len(slots) - length, len(slots)) for slots, length, _ in pieces]
        self.positions_N = upload(np.concatenate(positions), device)
        self.slots_N = upload(np.concatenate([slots[-length:] for slots, length, _ in pieces], dtype=np.int64), device)
        self.windows: list[int | None] = []
        """The sliding window that each layer has asked for."""
        self._layouts: dict[int | None, BlockLayout] = {}

    def attend(self, query_NAD: Tensor, states_NW: Tensor, n_heads: int, options: AttentionOptions) -> Tensor:
        cache_SW = self.cache.layer(len(self.windows), states_NW)
        cache_SW.index_copy_(0, self.slots_N, states_NW.to(cache_SW.dtype))
        self.windows.append(options.window)
        return self._attend(query_NAD.to(cache_SW.dtype), cache_SW, n_heads, options)

    def _attend(self, query_NAD: Tensor, cache_SW: Tensor, n_heads: int, options: AttentionOptions) -> Tensor:
        if options.window not in self._layouts:
            self._layouts[options.window] = BlockLayout(self.pieces, options.window, self.device, self.cache.dtype)
        layout, outputs = self._layouts[options.window], []
        if layout.order is not None:
            query_NAD = query_NAD.index_select(0, layout.order)
        for block in layout.blocks:
            states_MW = cache_SW.index_select(0, block.slots)
            outputs.append(attend(query_NAD[block.queries], states_MW, n_heads, block.mask_R1QK, options))
        output_NAD = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
        return output_NAD if layout.back is None else output_NAD.index_select(0, layout.back)


def model_inputs(ids_N: Tensor, positions_N: Tensor, attention: CachedAttention) -> dict[str, Any]:
    return {"input_ids": ids_N[None], "position_ids": positions_N[None], "paged": attention, "use_cache": False}


def _attention(
    _: Any, query: Tensor, key: Tensor, value: Tensor, *__: Any, paged: CachedAttention, **given: Any
) -> tuple[Tensor, None]:
    """From 1AND each, to 1NAD."""
    states_NW = torch.cat([part[0].transpose(0, 1).flatten(1) for part in (key, value)], 1)
    output = paged.attend(query[0].transpose(0, 1), states_NW, key.shape[1], AttentionOptions.of(given))
    return output[None].to(value.dtype).contiguous(), None


AttentionInterface.register(NAME, _attention)
