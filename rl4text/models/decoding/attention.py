"""Attention on keys and values that were gathered from the KV cache. `paged.py` explains the shapes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

_FEW_QUERIES = 8


class AttentionOptions(NamedTuple):
    scale: float | None
    window: int | None = None
    """A token attends to so many, itself included."""
    softcap: float | None = None
    """The scores' bound, as in Gemma 2."""
    sinks_A: Tensor | None = None
    """Each head's score for attending to nothing, as in gpt-oss."""
    shares_keys: bool = False
    """Whether its keys and values are those of the last layer with the same window, as in Gemma 4."""

    @classmethod
    def of(cls, layer: Any, given: Mapping[str, Any]) -> "AttentionOptions":
        """Reads what a layer hands to transformers' attention interface."""
        options = given.get("scaling"), given.get("sliding_window"), given.get("softcap"), given.get("s_aux")
        return cls(*options, getattr(layer, "is_kv_shared_layer", False))

    @property
    def suits_kernels(self) -> bool:
        """Whether torch's attention kernels can do it."""
        return self.softcap is None and self.sinks_A is None


def attend(query_NAD: Tensor, states_MW: Tensor, n_heads: int, mask_R1QK: Tensor, options: AttentionOptions) -> Tensor:
    """NAD, where N is R times Q and M is R times K. `n_heads` are those of the keys, and the mask holds the window."""
    (rows, _, n_queries, n_keys), (count, all_heads, size) = mask_R1QK.shape, query_NAD.shape
    sharing, width = all_heads // n_heads, states_MW.shape[1]

    def heads_RAKD(first: int, head_size: int) -> Tensor:
        """As a chain of views, this would cost more than the attention of a few rows."""
        return states_MW.as_strided([rows, n_heads, n_keys, head_size], [n_keys * width, head_size, width, 1], first)

    key, value = heads_RAKD(0, size), heads_RAKD(n_heads * size, width // n_heads - size)
    has_kernel = options.suits_kernels
    if has_kernel and n_queries == 1:  # Heads that share their keys become further queries.
        query = query_NAD.view(rows, n_heads, sharing, size)
        output = scaled_dot_product_attention(query, key, value, mask_R1QK, scale=options.scale)
        return output.reshape(count, all_heads, -1)
    if has_kernel and n_queries <= _FEW_QUERIES:  # The same, for which the mask has to be repeated.
        query = query_NAD.view(rows, n_queries, n_heads, sharing, size).transpose(1, 2).flatten(2, 3)
        mask = mask_R1QK.repeat_interleave(sharing, 2)
        output = scaled_dot_product_attention(query, key, value, mask, scale=options.scale)
        return output.unflatten(2, (n_queries, sharing)).transpose(1, 2).reshape(count, all_heads, -1)
    query = query_NAD.view(rows, n_queries, all_heads, size).transpose(1, 2)
    if not has_kernel:
        output = spelled_out(query, key, value, mask_R1QK, options)
    elif key.is_cpu or sharing == 1:
        output = scaled_dot_product_attention(query, key, value, mask_R1QK, scale=options.scale, enable_gqa=sharing > 1)
    else:  # No quick CUDA kernel takes shared keys together with a mask.
        key, value = key.repeat_interleave(sharing, 1), value.repeat_interleave(sharing, 1)
        output = scaled_dot_product_attention(query, key, value, mask_R1QK, scale=options.scale)
    return output.transpose(1, 2).flatten(0, 1)


def spelled_out(query_RAQD: Tensor, key: Tensor, value: Tensor, mask_R1QK: Tensor, options: AttentionOptions) -> Tensor:
    """RAQD, for what torch's kernels lack."""
    rows, all_heads, n_queries, size = query_RAQD.shape
    n_heads, n_keys = key.shape[1:3]
    scores = (query_RAQD.reshape(rows, n_heads, -1, size) @ key.mT).view(rows, all_heads, n_queries, n_keys).float()
    scores *= options.scale or size**-0.5
    if options.softcap is not None:
        scores = scores.div_(options.softcap).tanh_() * options.softcap  # The backward pass reads the tanh.
    scores += mask_R1QK
    if options.sinks_A is not None:
        scores = torch.cat([scores, options.sinks_A.view(-1, 1, 1).expand(rows, -1, n_queries, 1)], 3)
    weights = scores.softmax(3)[..., :n_keys].to(value.dtype)
    return (weights.reshape(rows, n_heads, -1, n_keys) @ value).view(rows, all_heads, n_queries, -1)
