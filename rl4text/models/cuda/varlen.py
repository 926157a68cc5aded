"""Flash attention over sequences of any lengths that lie end to end, by torch's `varlen_attn`.

Shapes: N queries, M keys, A query heads, K KV heads, D the size of a key and E of a value.
"""

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import pad

from rl4text.models.decoding.attention import AttentionOptions
from rl4text.models.forward.inputs import upload

WIDEST_HEAD = 256
"""Flash attention has no kernel for wider heads."""

_GQA: dict[str, Any] = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
"""torch 2.13 wants this for shared KV heads, and 2.11 does not take it."""


class VarlenBatch(NamedTuple):
    """Sequences whose queries are the last of their keys, so that a prompt's keys can serve several of them.

    It holds only tensors, so a compiled layer takes it for any number and length of sequences.
    """

    query_starts: Tensor
    key_starts: Tensor
    keys_M: Tensor
    """For each sequence in turn, the places of its keys among all that are given."""
    longest: Tensor
    """Empty, and as long as the longest sequence. The compiler would take a number for a constant."""

    @classmethod
    def of(cls, n_queries: Sequence[int], keys: Sequence[np.ndarray], device: torch.device) -> Self:
        n_keys = [len(places) for places in keys]
        query_starts, key_starts = (upload(np.cumsum([0, *n], dtype=np.int32), device) for n in (n_queries, n_keys))
        keys_M = upload(np.concatenate(keys, dtype=np.int64), device)
        return cls(query_starts, key_starts, keys_M, torch.empty(max(n_keys), 0, device=device))

    def attend(self, query_NAD: Tensor, key_NKD: Tensor, value_NKE: Tensor, options: AttentionOptions) -> Tensor:
        """NAE, where the keys are those of the same pass."""
        dtype = value_NKE.dtype  # Under autocast, RoPE leaves the queries and keys in float32.
        # Through float32, so that a prompt's gradient is summed over its completions in float32.
        key_MKD, value_MKE = (part.float().index_select(0, self.keys_M).to(dtype) for part in (key_NKD, value_NKE))
        return self.attend_gathered(query_NAD.to(dtype), key_MKD, value_MKE, options)

    def attend_gathered(
        self, query_NAD: Tensor, key_MKD: Tensor, value_MKE: Tensor, options: AttentionOptions
    ) -> Tensor:
        """NAE. The kernel has no cap and no sinks."""
        size, value_size, longest = key_MKD.shape[2], value_MKE.shape[2], self.longest.shape[0]
        value_MKD = pad(value_MKE, (0, size - value_size)) if value_size < size else value_MKE
        # With fewer queries than keys, the causal mask is aligned at the bottom right.
        band = options.window - 1 if options.window else -1, 0
        output_NAD: Any = varlen_attn(
            query_NAD.contiguous(), key_MKD, value_MKD, self.query_starts, self.key_starts, longest, longest,
            scale=options.scale, window_size=band, **_GQA,
        )  # fmt: skip
        return output_NAD[..., :value_size]
