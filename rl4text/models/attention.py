"""Attention on keys and values that were gathered from the KV cache. `paged.py` explains the shapes."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention


class Options(NamedTuple):
    scale: float | None
    softcap: float | None = None
    """The scores' bound, as in Gemma 2."""
    sinks_A: Tensor | None = None
    """Each head's score for attending to nothing, as in gpt-oss."""


def attend(query_RQAD: Tensor, states_RKW: Tensor, n_heads: int, mask_R1QK: Tensor, options: Options) -> Tensor:
    """RQAD. `n_heads` are those of the keys."""
    rows, n_queries, all_heads, size = query_RQAD.shape
    key, value = _keys_and_values(states_RKW, n_heads, size)
    if options.softcap is not None or options.sinks_A is not None:
        return spelled_out(query_RQAD.transpose(1, 2), key, value, mask_R1QK, options).transpose(1, 2)
    sharing = all_heads // n_heads
    if n_queries == 1:  # Heads that share their keys become further queries.
        query = _in_fours(query_RQAD.view(rows, n_heads, sharing, size))
        output = scaled_dot_product_attention(query, key, value, mask_R1QK, scale=options.scale)
        return output[:, :, :sharing].reshape(rows, 1, all_heads, -1)
    if sharing > 1 and not key.is_cpu:  # No quick CUDA kernel takes shared keys together with a mask.
        key, value = key.repeat_interleave(sharing, 1), value.repeat_interleave(sharing, 1)
    query, shares = query_RQAD.transpose(1, 2), key.shape[1] < all_heads
    output = scaled_dot_product_attention(query, key, value, mask_R1QK, scale=options.scale, enable_gqa=shares)
    return output.transpose(1, 2)


def _keys_and_values(states_RKW: Tensor, n_heads: int, key_size: int) -> list[Tensor]:
    """RAKD each."""
    return [
        part.unflatten(2, (n_heads, -1)).transpose(1, 2) for part in states_RKW.tensor_split([n_heads * key_size], 2)
    ]


def _in_fours(query_RAQD: Tensor) -> Tensor:
    """With other counts of queries, the CPU's kernel rounds a row by its place in the batch."""
    missing = -query_RAQD.shape[2] % 4
    return pad(query_RAQD, (0, 0, 0, missing)) if missing and query_RAQD.is_cpu else query_RAQD


def spelled_out(query_RAQD: Tensor, key: Tensor, value: Tensor, mask_R1QK: Tensor, options: Options) -> Tensor:
    """RAQD, for what torch's kernels lack."""
    rows, all_heads, n_queries, size = query_RAQD.shape
    n_heads, n_keys = key.shape[1:3]
    scores = (query_RAQD.reshape(rows, n_heads, -1, size) @ key.mT).view(rows, all_heads, n_queries, n_keys).float()
    scores *= options.scale or size**-0.5
    if options.softcap is not None:
        scores = scores.div_(options.softcap).tanh_() * options.softcap
    scores += mask_R1QK
    if options.sinks_A is not None:
        scores = torch.cat([scores, options.sinks_A.view(-1, 1, 1).expand(rows, -1, n_queries, 1)], 3)
    weights = scores.softmax(3)[..., :n_keys].to(value.dtype)
    return (weights.reshape(rows, n_heads, -1, n_keys) @ value).view(rows, all_heads, n_queries, -1)
