"""Attention over a KV cache in which each token has a slot of its own, so that rows come, go and share without a copy.

A pass takes pieces of any rows as one row without padding. Shapes: N tokens of the pass, S slots, R stretches, Q and K
a stretch's queries and keys, A attention heads, D a head's size, W a token's keys and values side by side.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface

from rl4text.models.attention import Options, attend
from rl4text.models.inputs import upload
from rl4text.models.layout import Layout, Piece

NAME = "rl4text_paged"


class KVCache:
    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.size = 1
        """In slots. A layer grows to it when it is next written, so only one is ever held twice."""
        self.layers: list[Tensor] = []

    def write(self, layer: int, slots_N: Tensor, states_NW: Tensor) -> Tensor:
        """SW: the whole layer."""
        if layer == len(self.layers):
            self.layers.append(states_NW.new_zeros(1, states_NW.shape[1], dtype=self.dtype))
        if len(old_SW := self.layers[layer]) < self.size:
            self.layers[layer] = old_SW.new_empty(self.size, old_SW.shape[1])
            self.layers[layer][: len(old_SW)] = old_SW
        return self.layers[layer].index_copy_(0, slots_N, states_NW.to(self.dtype))


class Pass:
    """Each layer in turn calls `attend`."""

    def __init__(self, pieces: Sequence[Piece], cache: KVCache, device: torch.device, *, exact: bool) -> None:
        self.pieces, self.cache, self.device, self.exact = pieces, cache, device, exact
        positions = [np.arange(len(slots) - length, len(slots)) for slots, length, _ in pieces]
        self.positions_N = upload(np.concatenate(positions), device)
        self.slots_N = upload(np.concatenate([slots[-length:] for slots, length, _ in pieces]), device)
        self.windows: list[int | None] = []
        """The sliding window that each layer has asked for."""
        self._layouts: dict[int | None, Layout] = {}

    def attend(
        self, query_NAD: Tensor, states_NW: Tensor, n_heads: int, window: int | None, options: Options
    ) -> Tensor:
        """NAD. `n_heads` are those of the keys."""
        states_SW = self.cache.write(len(self.windows), self.slots_N, states_NW)
        self.windows.append(window)
        if window not in self._layouts:
            self._layouts[window] = Layout(self.pieces, window, self.device, self.cache.dtype, exact=self.exact)
        layout, outputs = self._layouts[window], []
        query_NAD = query_NAD.to(states_SW.dtype)
        if layout.order is not None:
            query_NAD = query_NAD.index_select(0, layout.order)
        for block in layout.blocks:
            states_MW = states_SW.index_select(0, block.slots)
            outputs.append(attend(query_NAD[block.queries], states_MW, n_heads, block.mask_R1QK, options, layout.exact))
        output_NAD = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
        return output_NAD if layout.back is None else output_NAD.index_select(0, layout.back)


def _attention(_: Any, query: Tensor, key: Tensor, value: Tensor, *__: Any, paged: Pass, **given: Any) -> Any:
    """From 1AND each, to 1NAD."""
    states_NW = torch.cat([part[0].transpose(0, 1).flatten(1) for part in (key, value)], 1)
    options = Options(given.get("scaling"), given.get("softcap"), given.get("s_aux"))
    output = paged.attend(query[0].transpose(0, 1), states_NW, key.shape[1], given.get("sliding_window"), options)
    return output[None].to(value.dtype).contiguous(), None


AttentionInterface.register(NAME, _attention)
