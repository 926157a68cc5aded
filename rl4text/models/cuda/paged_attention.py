"""Attention of one new token a row, read in place from a KV cache in which each token has a slot of its own.

Lengths are tensors, so one CUDA graph serves rows of any length. Shapes: B rows, A query heads, K KV heads, D the size
of a key and E of a value, S slots, L a row's tokens, W all K keys of a token and then its K values.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs
# Triton reads a parameter's annotation as a constraint, so the kernels annotate only their constants.

import torch
import triton
import triton.language as tl
from torch import Tensor

from rl4text.models.decoding.attention import AttentionOptions

PROGRAMS = 512
"""A row's keys are split among several programs until there are about so many, to keep the whole GPU reading."""
_KEYS, _WARPS, _STAGES = 64, 2, 3
_NUMBERS = 8192
"""A block of keys has at most so many numbers, so that it fits in a small card's shared memory."""


@triton.jit
def _capped(scores, SOFTCAP: tl.constexpr):
    if SOFTCAP is not None:
        scores = SOFTCAP * (2 * tl.sigmoid(2 * scores / SOFTCAP) - 1)
    return scores


@triton.jit
def attend_kernel(
    Query, New, Cache, Slots, Positions, Sinks, Out, Lse, scale, table_width,
    K: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, E: tl.constexpr, SPLITS: tl.constexpr,
    WINDOW: tl.constexpr, SOFTCAP: tl.constexpr, GROUP_PAD: tl.constexpr, D_PAD: tl.constexpr, E_PAD: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """One program for each row, KV head and split of the keys. Query heads that share their keys are one product."""
    row, head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    position = tl.load(Positions + row).to(tl.int32)
    slots = Slots + row * table_width
    g, d, e = tl.arange(0, GROUP_PAD), tl.arange(0, D_PAD), tl.arange(0, E_PAD)
    heads = (row * K + head) * GROUP + g
    q = tl.load(Query + heads[:, None] * D + d[None, :], mask=(g[:, None] < GROUP) & (d[None, :] < D), other=0.0)
    key_at, value_at = head * D + d, K * D + head * E + e

    # The first split stores the new token, and starts from it, so no program reads what another writes.
    new = New + row * (K * (D + E))
    new_k, new_v = tl.load(new + key_at, d < D, 0.0), tl.load(new + value_at, e < E, 0.0)
    if split == 0:
        home = Cache + tl.load(slots + position).to(tl.int64) * (K * (D + E))
        tl.store(home + key_at, new_k, d < D)
        tl.store(home + value_at, new_v, e < E)
    score = _capped(tl.sum(q.to(tl.float32) * new_k.to(tl.float32)[None, :], 1) * scale, SOFTCAP)
    sink = tl.full([GROUP_PAD], -1e30, tl.float32)
    if Sinks is not None:
        sink = tl.load(Sinks + head * GROUP + g, g < GROUP, 0.0).to(tl.float32)
    top = tl.maximum(score, sink)
    weight = tl.where(split == 0, tl.exp(score - top), 0.0)
    total = weight + tl.where(split == 0, tl.exp(sink - top), 0.0)
    mixed = weight[:, None] * new_v.to(tl.float32)[None, :]
    top = tl.where(split == 0, top, -1e30)

    first = tl.maximum(0, position + 1 - WINDOW)
    share = tl.cdiv(tl.cdiv(position - first, SPLITS), BLOCK) * BLOCK
    begin = first + split * share
    end = tl.minimum(begin + share, position)
    for start in range(begin, end, BLOCK):
        keys = start + tl.arange(0, BLOCK)
        seen = keys < end
        homes = Cache + tl.load(slots + keys, mask=seen, other=0).to(tl.int64)[:, None] * (K * (D + E))
        k = tl.load(homes + key_at[None, :], mask=seen[:, None] & (d[None, :] < D), other=0.0)
        v = tl.load(homes + value_at[None, :], mask=seen[:, None] & (e[None, :] < E), other=0.0)
        scores = _capped(tl.dot(q, tl.trans(k), input_precision="ieee") * scale, SOFTCAP)
        scores = tl.where(seen[None, :], scores, -1e30)
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, fade = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        total = total * fade + tl.sum(weights, 1)
        mixed = mixed * fade[:, None] + tl.dot(weights.to(v.dtype), v, input_precision="ieee")
        top = new_top

    total = tl.maximum(total, 1e-30)
    outs = heads * SPLITS + split
    tl.store(Out + outs[:, None] * E + e[None, :], mixed / total[:, None], mask=(g[:, None] < GROUP) & (e[None, :] < E))
    if SPLITS > 1:
        tl.store(Lse + outs, top + tl.log(total), mask=g < GROUP)


@triton.jit
def merge_kernel(Parts, Lse, Out, E: tl.constexpr, SPLITS: tl.constexpr, E_PAD: tl.constexpr):
    """One program for each row and query head. It weighs the splits' results by their logsumexp."""
    head, e = tl.program_id(0), tl.arange(0, E_PAD)
    splits = head * SPLITS + tl.arange(0, SPLITS)
    lse = tl.load(Lse + splits)
    weights = tl.exp(lse - tl.max(lse, 0))
    parts = tl.load(Parts + splits[:, None] * E + e[None, :], e[None, :] < E, 0.0)
    tl.store(Out + head * E + e, tl.sum(parts * weights[:, None], 0) / tl.sum(weights, 0), e < E)


def attend(
    query_BAD: Tensor,
    new_BW: Tensor,
    cache_SW: Tensor,
    slots_BL: Tensor,
    positions_B: Tensor,
    n_kv_heads: int,
    options: AttentionOptions,
) -> Tensor:
    """BAE. It also writes each row's new keys and values to the slot of its position."""
    batch, n_heads, key_size = query_BAD.shape
    value_size, group = new_BW.shape[1] // n_kv_heads - key_size, n_heads // n_kv_heads
    splits = min(32, triton.next_power_of_2(max(1, PROGRAMS // (batch * n_kv_heads))))
    width = _padded(max(key_size, value_size))
    block = max(16, min(_KEYS, _NUMBERS // width))
    out = query_BAD.new_empty(batch, n_heads, value_size)
    parts = out.new_empty(batch, n_heads, splits, value_size, dtype=torch.float32) if splits > 1 else out
    lse = out.new_empty(batch, n_heads, splits, dtype=torch.float32)
    attend_kernel[batch, n_kv_heads, splits](
        query_BAD.contiguous(), new_BW.contiguous(), cache_SW, slots_BL, positions_B, options.sinks_A, parts, lse,
        options.scale or key_size**-0.5, slots_BL.shape[1], n_kv_heads, group, key_size, value_size, splits,
        options.window or 2**30, options.softcap, _padded(group), _padded(key_size), _padded(value_size),
        block, num_warps=_WARPS if width <= 128 else 4, num_stages=_STAGES,
    )  # fmt: skip
    if splits > 1:
        merge_kernel[(batch * n_heads,)](parts, lse, out, value_size, splits, _padded(value_size))
    return out


def _padded(size: int) -> int:
    """`tl.dot` takes powers of two from 16 up."""
    return max(16, triton.next_power_of_2(size))
