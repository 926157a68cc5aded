"""Attention over a KV cache in which each token has a slot of its own, so that rows come, go and share without a copy.

A pass takes pieces of any rows as one row without padding. Shapes: N tokens of the pass, S slots, R stretches, Q and K
a stretch's queries and keys, A attention heads, D a head's size, W a token's keys and values side by side.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

from rl4text.models.decoding.attention import AttentionOptions, attend
from rl4text.models.decoding.layout import BlockLayout, Piece
from rl4text.models.forward.inputs import upload
from rl4text.models.forward.recurrent import RecurrentPass, Span, StateCache

NAME, WITH_MASK = "rl4text_paged", "rl4text_paged_with_mask"


class KVCache:
    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.size = 1
        """In slots. A layer grows to it when it is next used, so only one is ever held twice."""
        self.layers: list[Tensor] = []
        self.states = StateCache()

    def layer(self, windows: list[int | None], like_NW: Tensor, options: AttentionOptions) -> Tensor:
        """Returns SW for a pass's next layer. `windows` are those of its layers so far that have keys of their own."""
        if options.shares_keys:
            return self.layers[max(number for number, window in enumerate(windows) if window == options.window)]
        number = len(windows)
        windows.append(options.window)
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
        positions = [np.arange(len(one.slots) - one.length, len(one.slots)) + one.offset for one in pieces]
        self.positions_N = upload(np.concatenate(positions), device)
        self.slots_N = upload(np.concatenate([one.slots[-one.length :] for one in pieces], dtype=np.int64), device)
        self.windows: list[int | None] = []
        """The sliding window that each layer with keys of its own has asked for."""
        self._layouts: dict[int | None, BlockLayout] = {}

    def attend(self, query_NAD: Tensor, states_NW: Tensor, n_heads: int, options: AttentionOptions) -> Tensor:
        cache_SW = self.cache.layer(self.windows, states_NW, options)
        cache_SW.index_copy_(0, self.slots_N, states_NW.to(cache_SW.dtype))
        return self._attend(query_NAD.to(cache_SW.dtype), cache_SW, n_heads, options)

    def recurrent(self) -> RecurrentPass:
        """Returns the same pass for the recurrent layers."""
        spans = [Span(one.length, one.source, one.target) for one in self.pieces]
        return RecurrentPass.of(spans, self.device, self.cache.states)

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


class ImagePass(CachePass):
    """One piece, whose tokens see each other as the model's own mask says. In Gemma, an image sees all of itself."""

    seen_11NN: Tensor | None = None
    """The mask of the layer in progress, unless that is causal."""

    def _attend(self, query_NAD: Tensor, cache_SW: Tensor, n_heads: int, options: AttentionOptions) -> Tensor:
        slots_K, count = upload(self.pieces[0].slots, self.device), len(query_NAD)
        n_before = len(slots_K) - count
        seen_QK = slots_K.new_ones(count, len(slots_K), dtype=torch.bool).tril_(n_before)
        if options.window:
            seen_QK.triu_(n_before - options.window + 1)
        if self.seen_11NN is not None:
            seen_QK[:, n_before:] = self.seen_11NN[0, 0]
        mask_QK = torch.zeros_like(seen_QK, dtype=cache_SW.dtype).masked_fill_(~seen_QK, -torch.inf)
        return attend(query_NAD, cache_SW.index_select(0, slots_K), n_heads, mask_QK[None, None], options)


def model_inputs(ids_N: Tensor, positions_N: Tensor, attention: CachedAttention) -> dict[str, Any]:
    return {"input_ids": ids_N[None], "position_ids": positions_N[None], "paged": attention, "use_cache": False}


def _attention(
    layer: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, paged: CachedAttention, **given: Any
) -> tuple[Tensor, None]:
    """From 1AND each, to 1NAD."""
    states_NW = torch.cat([part[0].transpose(0, 1).flatten(1) for part in (key, value)], 1)
    output = paged.attend(query[0].transpose(0, 1), states_NW, key.shape[1], AttentionOptions.of(layer, given))
    return output[None].to(value.dtype).contiguous(), None


def _attention_with_mask(layer: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, **given: Any) -> tuple[Tensor, None]:
    given["paged"].seen_11NN = mask
    return _attention(layer, q, k, v, **given)


AttentionInterface.register(NAME, _attention)
AttentionInterface.register(WITH_MASK, _attention_with_mask)
AttentionMaskInterface.register(WITH_MASK, sdpa_mask)
