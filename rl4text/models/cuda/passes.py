"""A decoding copy's attention over the KV cache. `paged.py` explains the shapes."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from rl4text.models.cuda.varlen import WIDEST_HEAD, VarlenBatch
from rl4text.models.decoding.attention import AttentionOptions
from rl4text.models.decoding.layout import Piece
from rl4text.models.decoding.paged import CachedAttention, CachePass, KVCache


class KernelPass:
    """One token a row, by the Triton kernel."""

    def __init__(self, cache: KVCache, slots_BL: Tensor, positions_B: Tensor) -> None:
        self.cache, self.slots_BL, self.positions_B = cache, slots_BL, positions_B
        self._windows: list[int | None] = []

    def attend(self, query_NAD: Tensor, states_NW: Tensor, n_heads: int, options: AttentionOptions) -> Tensor:
        from rl4text.models.cuda import paged_attention  # Only torch's CUDA builds bring Triton.

        cache_SW = self.cache.layer(self._windows, states_NW, options)
        query_NAD, states_NW = query_NAD.to(cache_SW.dtype), states_NW.to(cache_SW.dtype)
        return paged_attention.attend(query_NAD, states_NW, cache_SW, self.slots_BL, self.positions_B, n_heads, options)


class VarlenPass(CachePass):
    """Any number of tokens a row, by flash attention on a copy of the rows' keys, or else in plain torch."""

    def __init__(self, pieces: Sequence[Piece], cache: KVCache, device: torch.device) -> None:
        super().__init__(pieces, cache, device)
        self._batch = VarlenBatch.of([piece.length for piece in pieces], [piece.slots for piece in pieces], device)

    def _attend(self, query_NAD: Tensor, cache_SW: Tensor, n_heads: int, options: AttentionOptions) -> Tensor:
        if not options.suits_kernels or query_NAD.shape[2] > WIDEST_HEAD:
            return super()._attend(query_NAD, cache_SW, n_heads, options)
        states_MW, n_key_numbers = cache_SW.index_select(0, self._batch.keys_M), n_heads * query_NAD.shape[2]
        key_MKD, value_MKE = (part.unflatten(1, (n_heads, -1)) for part in states_MW.tensor_split([n_key_numbers], 1))
        return self._batch.attend_gathered(query_NAD, key_MKD, value_MKE, options)


class OpaqueAttention:
    """It hands each layer's call to the pass in progress, through an operator that the compiler does not look into.

    So one compiled layer serves all layers' caches, in prefill and in decoding.
    """

    @contextlib.contextmanager
    def by(self, attention: CachedAttention) -> Iterator["OpaqueAttention"]:
        _in_progress.append(attention)
        try:
            yield self
        finally:
            _in_progress.pop()

    def attend(self, query_NAD: Tensor, states_NW: Tensor, n_heads: int, options: AttentionOptions) -> Tensor:
        return _attend(query_NAD, states_NW, n_heads, *options)


_in_progress: list[CachedAttention] = []


def attend_in_progress(
    query: Tensor,
    states: Tensor,
    n_heads: int,
    scale: float | None,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None,
    shares_keys: bool,
) -> Tensor:
    options = AttentionOptions(scale, window, softcap, sinks, shares_keys)
    output = _in_progress[-1].attend(query, states, n_heads, options)
    return output.to(query.dtype).contiguous()


_attend = torch.library.custom_op("rl4text::attend_in_progress", attend_in_progress, mutates_args=())


@_attend.register_fake
def _(query: Tensor, states: Tensor, n_heads: int, *_: object) -> Tensor:
    return query.new_empty(*query.shape[:2], states.shape[1] // n_heads - query.shape[2])
