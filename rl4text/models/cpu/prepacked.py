"""The matrix products of decoding on a CPU, where a few rows meet each large matrix.

A plain product rearranges the matrix for every token, which takes longer than to multiply. Here that is done once.
Unlike a plain product, these also round a row the same way whatever rows are beside it.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

Product = Callable[[Tensor], Tensor]

_MOST_PARAMETERS = 2 * 10**9
"""The rearranged matrices are copies, for which a larger model may leave no room."""


def suits(net: nn.Module, dtype: torch.dtype) -> bool:
    weights = list(net.parameters())
    small = sum(weight.numel() for weight in weights) <= _MOST_PARAMETERS
    return small and all(weight.is_cpu for weight in weights) and _works(dtype)


def is_plain(module: nn.Module) -> bool:
    """Whether it is a matrix product and nothing more."""
    return type(module) in (nn.Linear, Conv1D) and not is_intercepted(module)


def is_intercepted(module: nn.Module) -> bool:
    return bool("forward" in vars(module) or module._forward_hooks or module._forward_pre_hooks)


def product(*layers: Any, dtype: torch.dtype) -> Product:
    """The outputs of plain layers side by side, by the weights that they have now."""
    weights = [layer.weight.T if type(layer) is Conv1D else layer.weight for layer in layers]
    bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers]).to(dtype)
    joined = torch.cat(weights) if len(weights) > 1 else weights[0]
    matrix = torch.ops.mkldnn._reorder_linear_weight(joined.detach().to(dtype), 16)
    return lambda x: torch.ops.mkldnn._linear_pointwise.default(x.to(dtype), matrix, bias, "none", [], "")


class Matrix:
    """A float32 or bfloat16 weight for `FusedStep`, whose products may come out transposed in memory.

    With AVX2, a few rows are multiplied sooner the other way round, and that needs no rearranged copy.
    """

    def __init__(self, weight: Tensor, dtype: torch.dtype) -> None:
        self.dtype, self.swaps = dtype, dtype == torch.float32 and torch.backends.cpu.get_cpu_capability() == "AVX2"
        weight = weight.detach().to(dtype)
        self.weight = weight if self.swaps else torch.ops.mkldnn._reorder_linear_weight(weight, 16)

    def __call__(self, x_NH: Tensor, activation: str = "none") -> Tensor:
        if x_NH.dtype != self.dtype:
            x_NH = x_NH.to(self.dtype)
        linear = torch.ops.mkldnn._linear_pointwise.default
        if not self.swaps:
            return linear(x_NH, self.weight, None, activation, [], "")
        if x_NH.shape[0] == 1:  # One row takes another kernel, which rounds otherwise.
            return self(x_NH.repeat(2, 1), activation)[:1]
        return linear(self.weight, x_NH, None, activation, [], "").T


def products(net: nn.Module, dtype: torch.dtype) -> dict[nn.Module, Product]:
    """Each plain layer's forward. While they are in use, the weights must not change."""

    def forward_of(layer: nn.Module) -> Product:
        plain, prepacked = layer.forward, functools.cache(lambda: product(layer, dtype=dtype))
        return lambda x: prepacked()(x) if x.numel() else plain(x)

    return {layer: forward_of(layer) for layer in net.modules() if is_plain(layer)}


@functools.cache
def _works(dtype: torch.dtype) -> bool:
    """The operators are oneDNN's, which torch keeps private, and which not every build or CPU has."""
    with torch.random.fork_rng([]), torch.no_grad(), torch.autocast("cpu", enabled=False):
        layer, x = nn.Linear(8, 24), torch.rand(3, 8)
        try:
            return torch.allclose(product(layer, dtype=dtype)(x).float(), layer(x), atol=0.05)
        except (AttributeError, RuntimeError):
            return False
