"""A mixture's experts, computed in the run's precision and with their adapters kept in low rank.

Shapes: N tokens, E experts, K those that a token chooses, S pairs of a token and an expert, H hidden, I and O a
product's inputs and outputs, R an adapter's rank.
"""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding_bag
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, _grouped_mm

GROUPED, DENSE = "rl4text_grouped", "rl4text_dense"
"""Each expert computes the tokens that chose it, or all tokens.

Nothing in `DENSE` waits for the device, so any card can capture it. It is for a step of decoding, which reads most
experts anyway.
"""

Loras = Mapping[str, tuple[Tensor, Tensor]]
"""By the name of a weight, its adapter's two factors: ERI, and ERO with the scale in it."""

_FEW_TOKENS_AN_EXPERT = 4


def implement(modules: Iterable[Any], name: str) -> None:
    for module in modules:
        module.config._experts_implementation = name


def replaceable(net: nn.Module) -> list[nn.Module]:
    """Returns the modules of experts, unless they are quantised or the user chose another implementation."""
    found: list[Any] = [module for module in net.modules() if hasattr(module, "has_gate") and hasattr(module, "config")]
    is_default = all(module.config._experts_implementation in ("auto", "grouped_mm", GROUPED) for module in found)
    is_local = not any(getattr(module, "_is_expert_parallel", False) for module in found)
    dtypes = {weight.dtype for module in found for weight in module.parameters()}
    return found if is_default and is_local and dtypes <= {torch.float32, torch.bfloat16, torch.float16} else []


def are_ours(module: Any) -> bool:
    """Returns whether this is a module of experts that this file computes."""
    return hasattr(module, "has_gate") and module.config._experts_implementation in (GROUPED, DENSE)


def weight_names(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def product_dtype(weight: Tensor) -> torch.dtype:
    """Autocast passes over grouped products, so their operands are cast by hand."""
    device = weight.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype


@torch.no_grad()
def decoding_forwards(net: nn.Module, dtype: torch.dtype) -> dict[nn.Module, Callable[..., Tensor]]:
    """Returns forwards that cast and lay out the experts' weights once, and not for every token.

    The weights must not change while they are in use.
    """
    forwards: dict[nn.Module, Callable[..., Tensor]] = {}
    for module in net.modules():
        if are_ours(module):
            weights = {name: getattr(module, name).to(dtype) for name in weight_names(module)}
            forwards[module] = functools.partial(_forward, module, weights=weights)
        elif hasattr(module, "expert_loras") and (loras := module.expert_loras(dtype)):  # type: ignore[operator]
            forwards[module] = functools.partial(module.get_base_layer(), loras=loras)  # type: ignore[operator]
    return forwards


def _forward(
    experts: Any,
    hidden_NH: Tensor,
    chosen_NK: Tensor,
    shares_NK: Tensor,
    *,
    loras: Loras | None = None,
    weights: Mapping[str, Tensor] | None = None,
) -> Tensor:
    """Returns NH: the outputs of each token's experts, weighted by their shares."""
    dtype, n_experts = product_dtype(experts.down_proj), len(experts.down_proj)
    is_dense = experts.config._experts_implementation == DENSE
    if not torch.is_grad_enabled():
        experts.chosen_NK = chosen_NK  # `replay.py` reads it after a step of decoding.
    pairs = (_AllPairs if is_dense else _ChosenPairs)(chosen_NK, n_experts)

    def product(x_SI: Tensor, name: str) -> Tensor:
        weight = weights[name] if weights else getattr(experts, name).to(dtype)
        y_SO = pairs.multiply(x_SI := x_SI.to(dtype), weight if experts.is_transposed else weight.mT)
        if loras and name in loras:
            y_SO = y_SO + pairs.low_rank(x_SI, *loras[name])
        return y_SO + getattr(experts, f"{name}_bias")[pairs.experts_S].to(dtype) if experts.has_bias else y_SO

    (up, down), activation = weight_names(experts), experts._apply_gate if experts.has_gate else experts.act_fn
    output_SH = product(activation(product(pairs.spread(hidden_NH.to(dtype)), up)), down)
    if getattr(experts, "has_post_expert_norm", False):
        output_SH = experts._apply_post_expert_norm(output_SH, pairs.experts_S)
    return (pairs.collect(output_SH) * shares_NK[..., None]).sum(1).to(hidden_NH.dtype)


class _ChosenPairs:
    """Each token with each of its experts, sorted by expert."""

    def __init__(self, chosen_NK: Tensor, n_experts: int) -> None:
        self.shape, (self.experts_S, self.order_S) = chosen_NK.shape, chosen_NK.flatten().sort(stable=True)
        numbers_E = torch.arange(n_experts, device=chosen_NK.device)
        self.ends_E = torch.searchsorted(self.experts_S, numbers_E, right=True, out_int32=True)

    def spread(self, hidden_NH: Tensor) -> Tensor:
        return hidden_NH[self.order_S // self.shape[1]]

    def multiply(self, x_SI: Tensor, weight_EIO: Tensor) -> Tensor:
        return _grouped_mm(x_SI, weight_EIO, self.ends_E)

    def low_rank(self, x_SI: Tensor, first_ERI: Tensor, second_ERO: Tensor) -> Tensor:
        n_experts, rank, _ = first_ERI.shape
        is_eager_cpu = x_SI.is_cpu and not torch.compiler.is_compiling()
        if not is_eager_cpu or torch.is_grad_enabled() or len(x_SI) > _FEW_TOKENS_AN_EXPERT * n_experts:
            return self.multiply(self.multiply(x_SI, first_ERI.mT), second_ERO)
        # A CPU's grouped product makes a call for each expert, which takes longer than such a small product.
        low_SR = torch.bmm(x_SI[:, None], first_ERI.index_select(0, self.experts_S).mT)[:, 0]
        rows_SR = rank * self.experts_S[:, None] + torch.arange(rank)
        return embedding_bag(rows_SR, second_ERO.flatten(0, 1), mode="sum", per_sample_weights=low_SR)

    def collect(self, output_SH: Tensor) -> Tensor:
        """Returns NKH."""
        return torch.empty_like(output_SH).index_copy_(0, self.order_S, output_SH).unflatten(0, self.shape)


class _AllPairs:
    """Each token with every expert. S stands for the two dimensions EN."""

    def __init__(self, chosen_NK: Tensor, n_experts: int) -> None:
        self.chosen_NK, self.experts_S = chosen_NK, torch.arange(n_experts, device=chosen_NK.device)[:, None]

    def spread(self, hidden_NH: Tensor) -> Tensor:
        return hidden_NH.expand(len(self.experts_S), -1, -1)

    def multiply(self, x_SI: Tensor, weight_EIO: Tensor) -> Tensor:
        return torch.bmm(x_SI, weight_EIO)

    def low_rank(self, x_SI: Tensor, first_ERI: Tensor, second_ERO: Tensor) -> Tensor:
        return x_SI @ first_ERI.mT @ second_ERO

    def collect(self, output_SH: Tensor) -> Tensor:
        """Returns NKH."""
        return output_SH[self.chosen_NK, torch.arange(len(self.chosen_NK), device=output_SH.device)[:, None]]


ALL_EXPERTS_FUNCTIONS.register(GROUPED, _forward)
ALL_EXPERTS_FUNCTIONS.register(DENSE, _forward)
