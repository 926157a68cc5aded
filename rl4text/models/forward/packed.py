"""A batch as one row without padding, in which each prompt stands once, however many completions or calls have it.

Only attention and recurrent layers look across tokens, so they alone are replaced. Shapes: N tokens of the row,
R stretches of it, Q and K a stretch's queries and keys, A attention heads, D a head's size.
"""

import functools
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from rl4text.models.cuda.varlen import VarlenBatch
from rl4text.models.decoding.attention import AttentionOptions, spelled_out
from rl4text.models.forward.inputs import Ids, Side, common_length
from rl4text.models.forward.recurrent import EMPTY, UNUSED, RecurrentPass, Span
from rl4text.models.forward.shortcuts import other_attention

_NAME = "rl4text_packed"

_FEW_TOKENS = 16

KEYS_IN_ONE_MASK = 1024
"""Longer stretches that need a mask are computed `QUERIES_AT_ONCE` at a time, and again in the backward pass."""
QUERIES_AT_ONCE = 256


class PackedAttention(Protocol):
    """What a model is given as `packing`."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        """From NAD each, to NAD."""


class PackedRow:
    """Sequences end to end. A start that one shares with another stands once."""

    def __init__(self, prompts: Sequence[Ids], completions: Sequence[np.ndarray], width: int) -> None:
        self.stretches: list[tuple[np.ndarray, range]] = []
        """The places of the tokens that each follows, and of its own."""
        self.states_BT = np.zeros((len(prompts), width), np.int64)
        """The place of the state that predicts each completion's tokens."""
        sequences = [np.concatenate([prompt, tokens[:-1]]) for prompt, tokens in zip(prompts, completions, strict=True)]
        ids: list[np.ndarray] = []
        last = places = np.zeros(0, np.int64)
        end = 0
        for row in sorted(range(len(prompts)), key=lambda row: sequences[row].tobytes()):  # Neighbours share the most.
            sequence, n_prompt = sequences[row], len(prompts[row])
            n_shared = n_worth_sharing(sequence, n_prompt, last)
            if own := range(end, end := end + len(sequence) - n_shared):
                ids.append(sequence[n_shared:])
                self.stretches.append((places[:n_shared], own))
            last, places = sequence, np.concatenate([places[:n_shared], np.arange(own.start, own.stop)])
            self.states_BT[row, : len(sequence) - n_prompt + 1] = places[n_prompt - 1 :]
        self._recurrent: RecurrentPass | None = None
        self.ids_N = np.concatenate(ids, dtype=np.int64)
        self.positions_N = np.concatenate([len(after) + np.arange(len(own)) for after, own in self.stretches])

    def varlen(self, device: torch.device) -> VarlenBatch:
        keys = [np.concatenate([after, np.arange(own.start, own.stop)]) for after, own in self.stretches]
        return VarlenBatch.of([len(own) for _, own in self.stretches], keys, device)

    def recurrent(self, device: torch.device) -> RecurrentPass:
        self._recurrent = self._recurrent or RecurrentPass.of(self._spans(), device)
        return self._recurrent

    def _spans(self) -> list[Span]:
        """Cuts a stretch wherever another goes on from it, so that the recurrent state there is known."""
        forks = sorted({int(after[-1]) + 1 for after, _ in self.stretches if len(after)})
        states, spans = {fork: EMPTY + 1 + number for number, fork in enumerate(forks)}, []
        for after, own in self.stretches:
            start, source = own.start, states[after[-1] + 1] if len(after) else EMPTY
            for stop in [*forks[bisect_right(forks, own.start) : bisect_left(forks, own.stop)], own.stop]:
                spans.append(Span(stop - start, source, source := states.get(stop, UNUSED)))
                start = stop
        return spans


def n_worth_sharing(sequence: np.ndarray, n_prompt: int, other: np.ndarray) -> int:
    """How many of its first tokens to take from another sequence.

    A few tokens more are not worth a mask of their own: a group's rows then all follow one prompt, and a row that
    shares only a BOS keeps the quicker causal kernel.
    """
    length = common_length(sequence, other)
    if length >= n_prompt:
        return n_prompt if length < n_prompt + _FEW_TOKENS else length
    return length if length >= max(_FEW_TOKENS, len(sequence) // 8) else 0


class PaddedBlocks:
    """Attention in plain torch, for any device, cap or sinks."""

    def __init__(self, row: PackedRow, device: torch.device) -> None:
        alike = defaultdict(list)
        for after, own in row.stretches:  # A block is padded to its longest, so its lengths are within a factor of two.
            alike[len(after).bit_length(), (len(own) - 1).bit_length()].append((after, own))
        self.blocks = [_Block(stretches, device) for stretches in alike.values()]
        # Padding is -1, and so sorts first.
        self.back_N = torch.cat([block.queries_RQ.flatten() for block in self.blocks]).argsort()[-len(row.ids_N) :]
        self.asked: list[AttentionOptions] = []
        """By each layer so far."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        self.asked.append(options)
        outputs = [block.attend(query, key, value, options).flatten(0, 1) for block in self.blocks]
        return (torch.cat(outputs) if outputs[1:] else outputs[0]).index_select(0, self.back_N)


class _Block:
    """Stretches of the row as a padded batch. Each sees its own tokens, and the prompt that it comes after.

    The prompts are padded on the left, so that every stretch's own keys begin at `start`.
    """

    def __init__(self, stretches: Sequence[tuple[np.ndarray, range]], device: torch.device) -> None:
        prompts, own = zip(*stretches, strict=True)
        self.queries_RQ, prompts_RK = _padded(own, device), _padded(prompts, device, "left")
        self.keys_RK, self.start = torch.cat([prompts_RK, self.queries_RQ], 1), prompts_RK.shape[1]
        self.is_ragged = len(set(map(len, prompts))) > 1
        self.masks: dict[tuple[int, torch.dtype], Tensor] = {}
        """Made once, or the backward pass would keep one for each layer."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        """From NAD each, to RQAD."""
        query_RQAD, n_keys = _take(query, self.queries_RQ), self.keys_RK.shape[1]
        window = min(options.window or n_keys, n_keys)
        if not self.start and window == n_keys and options.suits_kernels:
            return _attend(query_RQAD, _take(key, self.keys_RK), _take(value, self.keys_RK), None, options)
        if n_keys <= KEYS_IN_ONE_MASK:
            if (window, value.dtype) not in self.masks:
                self.masks[window, value.dtype] = self._mask(range(self.start, n_keys), 0, window, value.dtype)
            mask = self.masks[window, value.dtype]
            return _attend(query_RQAD, _take(key, self.keys_RK), _take(value, self.keys_RK), mask, options)

        def tile(start: int, part_RQAD: Tensor, key: Tensor, value: Tensor) -> Tensor:
            queries, first = range(start, start + part_RQAD.shape[1]), max(0, start - window + 1)
            keys_RK, mask = self.keys_RK[:, first : queries.stop], self._mask(queries, first, window, value.dtype)
            return _attend(part_RQAD, _take(key, keys_RK), _take(value, keys_RK), mask, options)

        run = functools.partial(checkpoint, tile, use_reentrant=False, preserve_rng_state=False)
        parts = zip(range(self.start, n_keys, QUERIES_AT_ONCE), query_RQAD.split(QUERIES_AT_ONCE, 1), strict=True)
        # The largest come first, so that each fits in the memory that the last one freed.
        return torch.cat([run(start, part, key, value) for start, part in reversed(list(parts))][::-1], 1)

    def _mask(self, queries: range, first_key: int, window: int, dtype: torch.dtype) -> Tensor:
        """R1QK, or 11QK, to add to the scores. Both count columns of `keys_RK`. Padding too sees itself."""
        shape, own = (1, 1, len(queries), queries.stop - first_key), queries.start - first_key
        seen = self.keys_RK.new_ones(shape, dtype=torch.bool).tril_(own).triu_(own - window + 1)
        if self.is_ragged and first_key < self.start:
            seen = seen.repeat(len(self.keys_RK), 1, 1, 1)
            seen[..., : self.start - first_key] &= self.keys_RK[:, None, None, first_key : self.start] >= 0
        return torch.full_like(seen, -torch.inf, dtype=dtype).masked_fill_(seen, 0)


def packed_attention(config: Any) -> AbstractContextManager[None]:
    """Inside the block, the model takes a `packing` in place of an attention mask."""
    return other_attention(config, _NAME)


def _attention(
    layer: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, packing: PackedAttention, **given: Any
) -> tuple[Tensor, None]:
    """From 1AND each, to 1NAD."""
    query, key, value = (part.squeeze(0).transpose(0, 1) for part in (query, key, value))
    return packing.attend(query, key, value, AttentionOptions.of(layer, given))[None], None


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: AttentionOptions) -> Tensor:
    """RQAD, from RQAD and RKAD. Without a mask it is causal."""
    query, key, value = (part.transpose(1, 2) for part in (query, key, value))
    if mask is not None and not options.suits_kernels:
        return spelled_out(query, key, value, mask, options).transpose(1, 2)
    sharing = query.shape[1] // key.shape[1]
    if sharing > 1 and not key.is_cpu:  # CUDA would leave shared keys to the kernel that holds all the scores.
        key, value, sharing = key.repeat_interleave(sharing, 1), value.repeat_interleave(sharing, 1), 1
    return scaled_dot_product_attention(
        query, key, value, mask, is_causal=mask is None, scale=options.scale, enable_gqa=sharing > 1
    ).transpose(1, 2)


def _padded(rows: Sequence[Sequence[int] | np.ndarray], device: torch.device, side: Side = "right") -> Tensor:
    places_RK = pad_sequence([torch.tensor(row, dtype=torch.long) for row in rows], True, -1, side)
    return places_RK.to(device, non_blocking=True)


def _take(states_NAD: Tensor, places_RK: Tensor) -> Tensor:
    """RKAD."""
    return states_NAD.index_select(0, places_RK.flatten().clamp(min=0)).unflatten(0, places_RK.shape)


AttentionInterface.register(_NAME, _attention)
