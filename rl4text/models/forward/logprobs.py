"""Log-probabilities of given tokens, in memory that does not depend on the vocabulary."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import nll_loss
from torch.utils.checkpoint import checkpoint

from rl4text.models.cpu.prepacked import is_plain
from rl4text.models.cuda import runtime
from rl4text.models.forward.truncation import unpack_bits
from rl4text.models.lm import LanguageModel

Observer = Callable[[Tensor, Tensor], None]

LOGITS_AT_ONCE = 2**25
"""In float32. On a CPU, this is also the most that one product makes."""

_GPU_LOGITS_AT_ONCE = 2**30
"""In one product. With 2**31 or more, the compiler would compile again, for wider indices."""


def token_logprobs(
    model: LanguageModel,
    hidden_NH: Tensor,
    tokens_N: Tensor,
    temperature: float,
    *,
    allowed_NW: Tensor | None = None,
    with_entropy: bool = False,
    observe: Observer | None = None,
) -> tuple[Tensor, Tensor]:
    """Each token's log-probability, and the entropy there (zeros unless asked for), in nats.

    `allowed_NW` is NLPO's mask as packed bits: the tokens outside it have probability 0. `observe` is shown each
    chunk's row numbers and their whole distributions. `tokens_N` may be NK, for several tokens at each position.
    """
    head = model.net.get_output_embeddings()
    is_matrix = model.bare_head and type(head) is nn.Linear and is_plain(head) and head.bias is None

    def in_one_array(hidden_NH: Tensor, tokens_N: Tensor) -> Tensor:
        factors = hidden_NH.to(model.dtype), head.weight.to(model.dtype)
        return _Chosen.apply(*factors, tokens_N, temperature, model.adds_in_place)

    if (
        is_matrix
        and allowed_NW is None
        and tokens_N.ndim == 1
        and not (with_entropy or observe or runtime.is_gpu(model.device))
    ):
        logp_N = _in_chunks(model, in_one_array, [hidden_NH, tokens_N])
        return logp_N, torch.zeros_like(logp_N)
    columns = [torch.arange(len(tokens_N), device=tokens_N.device), tokens_N]
    columns += [] if allowed_NW is None else [allowed_NW]
    constants = temperature, with_entropy, observe
    found = reduce_logits(_logp_and_entropy, [(model, hidden_NH)], columns, *constants, compiles=observe is None)
    return found[:, :-1].reshape(tokens_N.shape).clone(), found[:, -1].clone()  # FSDP2 warns of views.


def reduce_logits(
    reduce: Callable[..., Tensor],
    states: Sequence[tuple[LanguageModel, Tensor]],
    columns: Sequence[Tensor],
    *constants: Any,
    compiles: bool = True,
) -> Tensor:
    """`reduce(*constants, *logits, *columns)` for all tokens, a chunk at a time. Each model gives logits of its states.

    The logits come in the products' precision, and only they are kept for the backward pass. `reduce` may widen them.
    Only the first model gets a gradient.
    """
    models = [model for model, _ in states]
    compiler = models[0].compiler if compiles else None
    function = functools.partial(compiler.by_rows, reduce) if compiler else reduce

    def chunk(*parts: Tensor) -> Tensor:
        logits = [models[0].narrow_logits(parts[0])]
        with torch.no_grad():
            logits += [model.narrow_logits(hidden_NH) for model, hidden_NH in zip(models[1:], parts[1:], strict=False)]
        rest = parts[len(models) :]
        if not runtime.is_gpu(logits[0].device):
            return function(*constants, *logits, *rest)
        # Compiled, `reduce` never holds float32 logits. Otherwise it gets a few rows at a time.
        n_tiles = 1 if compiler and compiler.is_on else math.ceil(logits[0].numel() / LOGITS_AT_ONCE)
        with torch.autocast(logits[0].device.type, enabled=False):
            tiles = _split([*logits, *rest], n_tiles)
            return torch.cat([_recomputed(functools.partial(function, *constants), tile) for tile in tiles])

    return _in_chunks(models[0], chunk, [*(hidden_NH for _, hidden_NH in states), *columns], len(models))


def log_distribution(logits_NV: Tensor, temperature: float, allowed_NV: Tensor | None = None) -> Tensor:
    scaled = logits_NV.float() if temperature == 1 else logits_NV.float() / temperature
    # A finite floor, as 0 times minus infinity would put NaN in the entropy.
    return (scaled if allowed_NV is None else scaled.masked_fill(~allowed_NV, -1e9)).log_softmax(-1)


def entropy(logp_NV: Tensor) -> Tensor:
    return -(logp_NV.exp() * logp_NV).sum(-1)


def at_tokens(logp_NV: Tensor, tokens_N: Tensor) -> Tensor:
    """Compiled, this loss's gradient is part of the softmax's kernel, where that of `gather` is a whole array."""
    return -nll_loss(logp_NV, tokens_N, reduction="none")


def _logp_and_entropy(
    temperature: float,
    with_entropy: bool,
    observe: Observer | None,
    logits_NV: Tensor,
    rows_N: Tensor,
    tokens_N: Tensor,
    allowed_NW: Tensor | None = None,
) -> Tensor:
    allowed_NV = None if allowed_NW is None else unpack_bits(allowed_NW, logits_NV.shape[1])
    logp_NV = log_distribution(logits_NV, temperature, allowed_NV)
    if observe is not None:
        observe(rows_N, logp_NV)
    logp_NK = at_tokens(logp_NV, tokens_N)[:, None] if tokens_N.ndim == 1 else logp_NV.gather(1, tokens_N)
    return torch.cat([logp_NK, entropy(logp_NV)[:, None] if with_entropy else torch.zeros_like(logp_NK[:, :1])], 1)


def _in_chunks(
    model: LanguageModel, compute: Callable[..., Tensor], columns: Sequence[Tensor], n_arrays: int = 1
) -> Tensor:
    """The backward pass begins with the last chunks, so their logits are kept, and the others' are made again.

    `compute` makes `n_arrays` of logits.
    """
    size, n_kept = max(1, LOGITS_AT_ONCE // model.vocabulary_size // n_arrays), 1
    if runtime.is_gpu(model.device):
        size = max(1, min(_GPU_LOGITS_AT_ONCE // model.vocabulary_size, model.tokens_at_once // 2 // n_arrays))
        n_kept = math.ceil(model.tokens_at_once / n_arrays / size)
    chunks = _split(columns, math.ceil(len(columns[0]) / size))
    with model.autocast():  # The chunks then share one bfloat16 copy of the output matrix.
        early = [_recomputed(compute, chunk) for chunk in chunks[:-n_kept]]
        return torch.cat([*early, *(compute(*chunk) for chunk in chunks[-n_kept:])])


def _split(columns: Sequence[Tensor], n_parts: int) -> list[tuple[Tensor, ...]]:
    """Unlike that of slices, the gradient of `chunk` is made in one pass."""
    if n_parts <= 1:
        return [tuple(columns)]
    return list(zip(*(column.chunk(n_parts) for column in columns), strict=True))


def _recomputed(compute: Callable[..., Tensor], inputs: Sequence[Tensor]) -> Tensor:
    if not torch.is_grad_enabled():
        return compute(*inputs)
    return checkpoint(compute, *inputs, use_reentrant=False, preserve_rng_state=False)


class _Chosen(torch.autograd.Function):
    """`log_softmax(hidden @ weight.T / temperature)` at some tokens, in one array where autograd makes four."""

    @staticmethod
    def forward(
        ctx: Any, hidden_NH: Tensor, weight_VH: Tensor, tokens_N: Tensor, temperature: float, in_place: bool
    ) -> Tensor:
        # This way round, a CPU's product does not rearrange the large matrix.
        logits_VN, tokens_1N = (weight_VH @ hidden_NH.T).float(), tokens_N[None]
        if temperature != 1:
            logits_VN /= temperature
        chosen_N = logits_VN.sub_(logits_VN.amax(0)).gather(0, tokens_1N)[0]
        total_N = logits_VN.exp_().sum(0)
        # The derivative by the logits is `one_hot - softmax`, which is this over `-total`.
        slope_VN = logits_VN.scatter_add_(0, tokens_1N, -total_N[None]).to(weight_VH.dtype)
        ctx.save_for_backward(hidden_NH, weight_VH, slope_VN, total_N * temperature)
        ctx.owner = weight_VH if in_place and weight_VH.is_leaf else None
        return chosen_N - total_N.log()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor | None, None, None, None]:
        hidden_NH, weight_VH, slope_VN, divisor_N = ctx.saved_tensors
        factor_N1 = (gradients[0] / -divisor_N)[:, None]
        by_hidden, by_weight = (slope_VN.T @ weight_VH) * factor_N1, None
        if ctx.needs_input_grad[1]:
            factors = slope_VN, (hidden_NH * factor_N1).to(slope_VN.dtype)
            if ctx.owner is None:
                by_weight = torch.mm(*factors)
            elif ctx.owner.grad is None:
                ctx.owner.grad = torch.mm(*factors)
            else:
                ctx.owner.grad.addmm_(*factors)
        return by_hidden, by_weight, None, None, None
