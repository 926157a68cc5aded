"""How many tokens and rows a GPU's memory allows at once, for runs and for the dry run's estimate alike."""

import bisect
from dataclasses import dataclass
from typing import NamedTuple

import torch

from rl4text.models.memory import checkpointing
from rl4text.models.memory.checkpointing import Checkpointing
from rl4text.models.memory.footprint import Footprint

USABLE = 0.85
"""The share of free memory to fill. The rest is for the driver, the allocator's waste and the estimate's error."""

ACTIVATION_BYTES = {torch.float32: 4.5, torch.bfloat16: 3.0}
"""What the backward pass keeps for each number that enters or leaves a product. Norms keep float32."""

_LAST_STATE_BYTES = 16
"""For each number of the last hidden states: the final norm's tensors, and the copies that go to the output layer."""

PREFILL_TOKENS = 8192
"""The most in one pass."""

DRAW_BYTES = 24
"""For each row and word of the vocabulary, while a token is drawn."""

_TOKENS, _ROWS = range(1024, 16384 + 1, 512), (16, 32, 64, 128, 256, 512)
"""A GPU is no faster for more."""

_COMPILING_SECONDS = 30


class SamplingLimits(NamedTuple):
    rows: int
    slots: int | None = None
    """Of the KV cache, where memory bounds them."""


@dataclass(frozen=True)
class PassMemory:
    """What a pass with a gradient takes on its device, beside the weights and their gradients."""

    model: Footprint
    dtype: torch.dtype
    n_trained: int
    """The models whose activations are held at once: two with a separate critic."""

    def bytes_of(self, kind: Checkpointing, n_tokens: int, n_logits: int) -> float:
        """`n_logits` of the tokens have their logits, and those logits' gradient, at once."""
        model, each = self.model, ACTIVATION_BYTES.get(self.dtype, ACTIVATION_BYTES[torch.bfloat16])
        one_layer, logits = n_tokens * model.activations * each / model.n_layers, 2 * n_logits * model.logit_bytes
        if kind is Checkpointing.OFF:
            return self.n_trained * model.n_layers * one_layer + max(one_layer, logits)
        # The logits are freed before a layer is computed again. Its backward pass adds half as much in temporaries,
        # and as much again where only attention and the norms are left. tests/models/test_checkpointing.py measures it.
        if kind is Checkpointing.ON:
            return self.n_trained * n_tokens * model.n_layers * model.state_bytes + max(1.5 * one_layer, logits)
        in_other_tiles = max(0, n_tokens - checkpointing.TILE_TOKENS) * model.feed_forward_activations
        last_states = self.n_trained * n_tokens * model.hidden_size * _LAST_STATE_BYTES
        in_tiles = 2 * (one_layer - in_other_tiles * each / model.n_layers)
        return max(min(1.5 * one_layer, in_tiles), logits + last_states)

    def gathered_key_cost(self, kind: Checkpointing) -> float:
        """Returns, in tokens, what attention's copy of one key and value of a shared prompt costs a completion."""
        model = self.model
        all_layers = model.cached * self.dtype.itemsize
        in_one_layer = (all_layers + 4 * model.cached) / model.n_layers  # They and their gradient pass through float32.
        kept = self.n_trained * all_layers if kind is Checkpointing.OFF else all_layers / model.n_layers
        return (in_one_layer + kept) / self.bytes_of(kind, 1, 1)

    def micro_batch_tokens(self, kind: Checkpointing, room: float) -> int:
        """Returns the size of a micro-batch that fits in so many bytes."""
        return max((n for n in _TOKENS if self.bytes_of(kind, n, n) <= room), default=_TOKENS[0])

    def most_tokens(self, kind: Checkpointing, room: float, n_logits: int) -> int:
        """Returns the length of the longest row that fits. Its logits are made `n_logits` tokens at a time."""
        return bisect.bisect(range(1, 2**31), room, key=lambda n: self.bytes_of(kind, n, min(n, n_logits)))


def gradient_bytes(model: Footprint, dtype: torch.dtype, n_shards: int | None) -> float:
    """Includes the copies of weights that a pass makes: gathered from the shards, or cast to bfloat16."""
    if n_shards is not None:
        return 4 * model.trained / n_shards + model.gathered_bytes
    return 4 * model.trained + (2 * model.float32_matrices if dtype == torch.bfloat16 else 0)


def compiling_pays(model: Footprint, n_iterations: int, n_rows: int, max_tokens: int, *, sampled: bool) -> bool:
    """By the times of an H100, with completions of half the limit. A slower card gains more."""
    in_update = 0.4 * 6 * model.parameters * n_rows * max_tokens / 2 / 300e12
    in_sampling = 60e-6 * model.n_layers * max_tokens if sampled else 0
    return n_iterations * (in_update + in_sampling) > _COMPILING_SECONDS


def prefill_bytes(model: Footprint, dtype: torch.dtype, n_tokens: int = PREFILL_TOKENS) -> float:
    return n_tokens * model.activations / model.n_layers * dtype.itemsize


def sampling_limits(model: Footprint, dtype: torch.dtype, free: float, n_models: int) -> SamplingLimits:
    """`free` is what is left beside all weights. Drawing tokens gets up to a fifth, and the caches the rest."""
    usable, row_bytes = USABLE * free, DRAW_BYTES * model.vocabulary_size
    states_bytes = 2 * n_models * model.recurrent_bytes  # A row's own, and one that is kept for later rows.
    rows = max((n for n in _ROWS if n * row_bytes <= usable / 5 and n * states_bytes <= usable / 3), default=_ROWS[0])
    for_caches = max(0, usable - rows * row_bytes - prefill_bytes(model, dtype))
    return SamplingLimits(rows, int(for_caches / max(1, n_models * model.cached * dtype.itemsize)))
