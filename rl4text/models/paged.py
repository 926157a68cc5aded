"""Attention over a KV cache in which each token has a slot of its own, so that rows come, go and share without a copy.

A pass takes pieces of any rows as one row without padding. Shapes: N tokens of the pass, S slots, R pieces, Q and K
a piece's queries and keys, A attention heads, D a head's size, W a token's keys and values side by side.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface

from rl4text.models.attention import Options, attend
from rl4text.models.inputs import upload

NAME = "rl4text_paged"

SCRATCH = 0
"""The slot that padding writes and reads."""

_KEYS_AT_ONCE = 2048
"""On a CPU, so many are gathered at a time, which stay in the processor's own caches."""

_CPU_KEY_BLOCK = 512
"""torch's CPU kernel sums over keys in blocks of this size, so a window that began inside one would round otherwise."""


class Piece(NamedTuple):
    """A row's newest tokens."""

    slots: np.ndarray
    """Of the whole row, up to the piece's end."""
    length: int


PADDING = Piece(np.full(1, SCRATCH), 1)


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

    def __init__(self, pieces: Sequence[Piece], cache: KVCache, device: torch.device) -> None:
        self.pieces, self.cache, self.device = pieces, cache, device
        positions = [np.arange(len(slots) - length, len(slots)) for slots, length in pieces]
        self.positions_N = upload(np.concatenate(positions), device)
        self.slots_N = upload(np.concatenate([slots[-length:] for slots, length in pieces]), device)
        self.windows: list[int | None] = []
        """The sliding window that each layer has asked for."""
        self._layouts: dict[int | None, _Layout] = {}

    def attend(
        self, query_NAD: Tensor, states_NW: Tensor, n_heads: int, window: int | None, options: Options
    ) -> Tensor:
        """NAD. `n_heads` are those of the keys."""
        states_SW = self.cache.write(len(self.windows), self.slots_N, states_NW)
        self.windows.append(window)
        if window not in self._layouts:
            self._layouts[window] = _Layout(self.pieces, window, self.device, self.cache.dtype)
        layout, outputs = self._layouts[window], []
        query_NAD = query_NAD.to(states_SW.dtype)
        if layout.order is not None:
            query_NAD = query_NAD.index_select(0, layout.order)
        for block in layout.blocks:
            rows, _, n_queries, n_keys = block.mask_R1QK.shape
            states_RKW = states_SW.index_select(0, block.slots).view(rows, n_keys, -1)
            query_RQAD = query_NAD[block.queries].unflatten(0, (rows, n_queries))
            outputs.append(attend(query_RQAD, states_RKW, n_heads, block.mask_R1QK, options).flatten(0, 1))
        output_NAD = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
        return output_NAD if layout.back is None else output_NAD.index_select(0, layout.back)


class _Block(NamedTuple):
    """Pieces that are padded to one shape."""

    queries: slice
    slots: Tensor
    mask_R1QK: Tensor


class _Layout:
    """The pieces in blocks. `order` takes the pass's tokens to their places there, and `back` returns them."""

    def __init__(self, pieces: Sequence[Piece], window: int | None, device: torch.device, dtype: torch.dtype) -> None:
        on_cpu = device.type == "cpu"
        seen = [_seen_by(piece, window, _CPU_KEY_BLOCK if on_cpu else 1) for piece in pieces]
        starts = [0, *itertools.accumulate(piece.length for piece in pieces)]
        self.blocks: list[_Block] = []
        order: list[int] = []
        back = np.empty(starts[-1], np.int64)
        for (n_queries, n_keys), members in _cpu_blocks(seen) if on_cpu else _device_blocks(seen):
            slots_RK, own_RQ = np.full((len(members), n_keys), SCRATCH), np.empty((len(members), n_queries), np.int64)
            first = len(order)
            for row, member in enumerate(members):
                slots, length = seen[member]
                places = np.minimum(np.arange(n_queries), length - 1)
                slots_RK[row, : len(slots)], own_RQ[row] = slots, len(slots) - length + places
                back[starts[member] : starts[member + 1]] = len(order) + places[:length]
                order.extend((starts[member] + places).tolist())
            mask_R1QK = _mask(upload(own_RQ, device), n_keys, window, dtype)
            self.blocks.append(_Block(slice(first, len(order)), upload(slots_RK.ravel(), device), mask_R1QK))
        in_order = order == list(range(len(back)))
        self.order, self.back = (None, None) if in_order else (upload(np.array(order), device), upload(back, device))


_Blocks = list[tuple[tuple[int, int], list[int]]]
"""Each block's Q and K, and its pieces."""


def _cpu_blocks(pieces: Sequence[Piece]) -> _Blocks:
    """A piece's shape follows from that piece alone, so that its rounding does not depend on the others."""
    alike = defaultdict(list)
    for member, (slots, length) in enumerate(pieces):
        alike[1 if length == 1 else length + -length % 4, len(slots) + -len(slots) % 32].append(member)
    return [
        (shape, members[first : first + size])
        for shape, members in alike.items()
        for size in [max(1, _KEYS_AT_ONCE // shape[1])]
        for first in range(0, len(members), size)
    ]


def _device_blocks(pieces: Sequence[Piece]) -> _Blocks:
    """Few kernels, of few shapes. A step of decoding is one block."""
    alike = defaultdict(list)
    for member, piece in enumerate(pieces):
        alike[power_of_two(piece.length)].append(member)
    return [
        ((n_queries, power_of_two(max(128, *(len(pieces[member].slots) for member in members)))), members)
        for n_queries, members in alike.items()
    ]


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def _seen_by(piece: Piece, window: int | None, alignment: int) -> Piece:
    first = max(0, len(piece.slots) - piece.length + 1 - window) if window else 0
    return Piece(piece.slots[first - first % alignment :], piece.length)


def _mask(own_RQ: Tensor, n_keys: int, window: int | None, dtype: torch.dtype) -> Tensor:
    """R1QK, from the place of each query's own key."""
    own_R1Q1, keys_K = own_RQ[:, None, :, None], torch.arange(n_keys, device=own_RQ.device)
    hidden = (keys_K > own_R1Q1) | (keys_K <= own_R1Q1 - window) if window else keys_K > own_R1Q1
    return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)


def _attention(_: Any, query: Tensor, key: Tensor, value: Tensor, *__: Any, paged: Pass, **given: Any) -> Any:
    """From 1AND each, to 1NAD."""
    states_NW = torch.cat([part[0].transpose(0, 1).flatten(1) for part in (key, value)], 1)
    options = Options(given.get("scaling"), given.get("softcap"), given.get("s_aux"))
    output = paged.attend(query[0].transpose(0, 1), states_NW, key.shape[1], given.get("sliding_window"), options)
    return output[None].to(value.dtype).contiguous(), None


AttentionInterface.register(NAME, _attention)
