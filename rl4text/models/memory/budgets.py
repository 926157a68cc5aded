"""How many tokens and rows a GPU's memory allows at once, for runs and for the dry run's estimate alike."""

from typing import NamedTuple

import torch

from rl4text.models.memory.footprint import Footprint

USABLE = 0.85
"""Of free memory. The rest is for the driver, the allocator's waste and the estimate's error."""

ACTIVATION_BYTES = {torch.float32: 4.5, torch.bfloat16: 3.0}
"""What the backward pass keeps for each number that enters or leaves a product. Norms keep float32."""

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


def training_bytes(
    model: Footprint, dtype: torch.dtype, *, checkpointing: bool, n_trained: int, with_logits: float = 1
) -> float:
    """For one token of a micro-batch: its activations and, for the share `with_logits`, logits and their gradient."""
    all_layers = model.activations * ACTIVATION_BYTES.get(dtype, ACTIVATION_BYTES[torch.bfloat16])
    one_layer, logits = all_layers / model.n_layers, with_logits * 2 * dtype.itemsize * model.vocabulary_size
    if checkpointing:  # The logits are freed before a layer is computed again.
        return n_trained * model.n_layers * model.state_bytes + max(2 * one_layer, logits)
    return n_trained * all_layers + max(one_layer, logits)


def gathered_key_bytes(model: Footprint, dtype: torch.dtype, *, checkpointing: bool, n_trained: int) -> float:
    """For each completion, attention copies the keys and values of a shared prompt. This is for one of its tokens."""
    all_layers = model.cached * dtype.itemsize
    in_one_layer = (all_layers + 4 * model.cached) / model.n_layers  # They and their gradient pass through float32.
    return in_one_layer + (all_layers / model.n_layers if checkpointing else n_trained * all_layers)


def gradient_bytes(model: Footprint, dtype: torch.dtype, n_shards: int | None) -> float:
    """With the copies of weights that a pass makes: gathered from the shards, or cast to bfloat16."""
    if n_shards is not None:
        return 4 * model.trained / n_shards + model.gathered_bytes
    return 4 * model.trained + (2 * model.float32_matrices if dtype == torch.bfloat16 else 0)


def micro_batch_tokens(free: float, reserved: float, token_bytes: float) -> int:
    """Of the `free` bytes, so many are `reserved` for gradients and for whatever else is yet to be allocated."""
    fitting = (tokens for tokens in _TOKENS if reserved + tokens * token_bytes <= USABLE * free)
    return max(fitting, default=_TOKENS[0])


def compiling_pays(model: Footprint, n_iterations: int, n_rows: int, max_tokens: int, *, sampled: bool) -> bool:
    """By the times of an H100, with completions of half the limit. A slower card gains more."""
    in_update = 0.4 * 6 * model.parameters * n_rows * max_tokens / 2 / 300e12
    in_sampling = 60e-6 * model.n_layers * max_tokens if sampled else 0
    return n_iterations * (in_update + in_sampling) > _COMPILING_SECONDS


def prefill_bytes(model: Footprint, dtype: torch.dtype, n_tokens: int = PREFILL_TOKENS) -> float:
    return n_tokens * model.activations / model.n_layers * dtype.itemsize


def sampling_limits(model: Footprint, dtype: torch.dtype, free: float, n_models: int) -> SamplingLimits:
    """`free` is what is left beside all weights. Drawing tokens gets up to a fifth, and the KV caches the rest."""
    usable, row_bytes = USABLE * free, DRAW_BYTES * model.vocabulary_size
    rows = max((rows for rows in _ROWS if rows * row_bytes <= usable / 5), default=_ROWS[0])
    for_caches = max(0, usable - rows * row_bytes - prefill_bytes(model, dtype))
    return SamplingLimits(rows, int(for_caches / max(1, n_models * model.cached * dtype.itemsize)))
