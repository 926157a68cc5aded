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

MOST_PARAMETERS = 2 * 10**9
"""The rearranged matrices are copies, for which a larger model may leave no room."""


def suits(net: nn.Module, dtype: torch.dtype) -> bool:
    weights = list(net.parameters())
    small = sum(weight.numel() for weight in weights) <= MOST_PARAMETERS
    return small and all(weight.is_cpu for weight in weights) and _works(dtype)


def is_plain(module: nn.Module) -> bool:
    """Whether it is a matrix product and nothing more."""
    return type(module) in (nn.Linear, Conv1D) and not is_intercepted(module)


def is_intercepted(module: nn.Module) -> bool:
    return bool("forward" in vars(module) or module._forward_hooks or module._forward_pre_hooks)


class Matrix:
    """A float32 or bfloat16 weight, which must not change while this is in use."""

    def __init__(self, weight: Tensor, dtype: torch.dtype, bias: Tensor | None = None, *, swaps: bool = False) -> None:
        """With `swaps` there is no bias and no rearranged copy, and the products come out transposed in memory."""
        weight, self.dtype, self.swaps = weight.detach().to(dtype), dtype, swaps
        self.weight = weight if swaps else torch.ops.mkldnn._reorder_linear_weight(weight, 16)
        self.bias = None if bias is None else bias.detach().to(dtype)

    def __call__(self, x: Tensor, activation: str = "none") -> Tensor:
        if x.numel() == x.shape[-1]:  # One row takes another kernel, which rounds otherwise.
            return self(torch.cat([x.reshape(1, -1)] * 2), activation)[0].view(*x.shape[:-1], -1)
        if x.dtype != self.dtype:
            x = x.to(self.dtype)
        linear = torch.ops.mkldnn._linear_pointwise.default
        if self.swaps:
            return linear(self.weight, x, None, activation, [], "").T
        return linear(x, self.weight, self.bias, activation, [], "")


def swapping_pays(dtype: torch.dtype) -> bool:
    """With AVX2, a few rows are multiplied as soon the other way round. With AVX-512 that is slower."""
    return dtype == torch.float32 and torch.backends.cpu.get_cpu_capability() == "AVX2"


def products(net: nn.Module, dtype: torch.dtype) -> dict[nn.Module, Product]:
    """Each plain layer's forward. While they are in use, the weights must not change."""

    def forward_of(layer: Any) -> Product:
        weight = layer.weight.T if type(layer) is Conv1D else layer.weight
        plain, prepacked = layer.forward, functools.cache(lambda: Matrix(weight, dtype, layer.bias))
        return lambda x: prepacked()(x) if x.numel() else plain(x)

    return {layer: forward_of(layer) for layer in net.modules() if is_plain(layer)}


@functools.cache
def _works(dtype: torch.dtype) -> bool:
    """The operators are oneDNN's, which torch keeps private, and which not every build or CPU has."""
    with torch.random.fork_rng([]), torch.no_grad(), torch.autocast("cpu", enabled=False):
        layer, x = nn.Linear(8, 24), torch.rand(3, 8)
        try:
            return torch.allclose(Matrix(layer.weight, dtype, layer.bias)(x).float(), layer(x), atol=0.05)
        except (AttributeError, RuntimeError):
            return False
