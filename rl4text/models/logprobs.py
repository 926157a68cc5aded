"""Log-probabilities of given tokens, in memory that does not depend on the vocabulary."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from rl4text.models.cpu.prepacked import is_plain
from rl4text.models.lm import LanguageModel
from rl4text.models.truncation import unpack_bits

LOGITS_AT_ONCE = 2**25


def token_logprobs(
    model: LanguageModel,
    hidden_NH: Tensor,
    tokens_N: Tensor,
    temperature: float,
    *,
    allowed_NW: Tensor | None = None,
    with_entropy: bool = False,
    observe: Callable[[slice, Tensor], None] | None = None,
) -> tuple[Tensor, Tensor]:
    """Each token's log-probability, and the entropy there (zeros unless asked for), in nats.

    `allowed_NW` is NLPO's mask as packed bits: the tokens outside it have probability 0. `observe` is shown each
    chunk's rows and their whole distributions.
    """
    head = model.net.get_output_embeddings()
    only_chosen = allowed_NW is None and not with_entropy and observe is None
    is_matrix = model.bare_head and type(head) is nn.Linear and is_plain(head) and head.bias is None

    def chunk(rows: slice, hidden: Tensor) -> tuple[Tensor, Tensor]:
        if only_chosen and is_matrix:
            factors = hidden.to(model.dtype), head.weight.to(model.dtype)
            chosen = _Chosen.apply(*factors, tokens_N[rows], temperature, model.adds_in_place)
            return chosen, torch.zeros_like(chosen)
        logits = model.logits(hidden)
        allowed = None if allowed_NW is None else unpack_bits(allowed_NW[rows], logits.shape[1])
        logp = log_distribution(logits, temperature, allowed)
        if observe is not None:
            observe(rows, logp)
        chosen = logp.gather(1, tokens_N[rows, None])[:, 0]
        return chosen, entropy(logp) if with_entropy else torch.zeros_like(chosen)

    size = max(1, LOGITS_AT_ONCE // model.vocabulary_size)
    chunks = []
    for start in range(0, len(tokens_N), size):
        rows = slice(start, start + size)
        compute = functools.partial(chunk, rows)
        # The backward pass begins with the last chunk, so that one's logits are kept and the others' made again.
        again = torch.is_grad_enabled() and rows.stop < len(tokens_N)
        chunks.append(checkpoint(compute, hidden_NH[rows], use_reentrant=False) if again else compute(hidden_NH[rows]))
    logps, entropies = zip(*chunks, strict=True)
    return torch.cat(logps), torch.cat(entropies)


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


def log_distribution(logits_NV: Tensor, temperature: float, allowed_NV: Tensor | None = None) -> Tensor:
    scaled = logits_NV.float() if temperature == 1 else logits_NV.float() / temperature
    # A finite floor, as 0 times minus infinity would put NaN in the entropy.
    return (scaled if allowed_NV is None else scaled.masked_fill(~allowed_NV, -1e9)).log_softmax(-1)


def entropy(logp_NV: Tensor) -> Tensor:
    return -(logp_NV.exp() * logp_NV).sum(-1)
