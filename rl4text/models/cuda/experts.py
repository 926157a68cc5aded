"""A mixture's experts in forms that run in half precision, and that can be compiled and captured.

Shapes: N tokens, E experts, K those that a token chooses, H hidden, I and O a product's inputs and outputs.
"""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, grouped_mm_experts_forward

GROUPED, DENSE = "rl4text_grouped", "rl4text_dense"


def implement(modules: Iterable[Any], name: str) -> None:
    for module in modules:
        module.config._experts_implementation = name


def replaceable(net: nn.Module) -> list[nn.Module]:
    """Returns the modules of experts, unless they are quantised or the user chose another implementation."""
    found: list[Any] = [module for module in net.modules() if hasattr(module, "has_gate") and hasattr(module, "config")]
    is_default = all(module.config._experts_implementation in ("auto", "grouped_mm", GROUPED) for module in found)
    dtypes = {weight.dtype for module in found for weight in module.parameters()}
    return found if is_default and dtypes <= {torch.float32, torch.bfloat16} else []


def _grouped(experts: Any, hidden_NH: Tensor, chosen_NK: Tensor, shares_NK: Tensor) -> Tensor:
    """Autocast passes over grouped products, so trained experts would otherwise compute in float32."""
    device = hidden_NH.device.type
    wide = {name: one for name, one in experts._parameters.items() if one is not None and one.dtype == torch.float32}
    if wide and torch.is_autocast_enabled(device):
        narrow = {name: weight.to(torch.get_autocast_dtype(device)) for name, weight in wide.items()}
        return functional_call(experts, narrow, (hidden_NH, chosen_NK, shares_NK))
    return grouped_mm_experts_forward(experts, hidden_NH, chosen_NK, shares_NK)


def _dense(experts: Any, hidden_NH: Tensor, chosen_NK: Tensor, shares_NK: Tensor) -> Tensor:
    """Every expert computes every token, so nothing waits for the device. It is for a step of decoding.

    Such a step reads most experts anyway. transformers' `batched_mm` would copy one for each token that chose it.
    """

    def product(x_ENI: Tensor, name: str) -> Tensor:
        weight = getattr(experts, name)
        y_ENO = torch.bmm(x_ENI, weight if experts.is_transposed else weight.mT)
        return y_ENO + getattr(experts, f"{name}_bias")[:, None] if experts.has_bias else y_ENO

    name, activation = ("gate_up_proj", experts._apply_gate) if experts.has_gate else ("up_proj", experts.act_fn)
    up_ENO = product(hidden_NH.expand(len(experts.down_proj), -1, -1), name)
    output_ENH = product(activation(up_ENO), "down_proj")
    output_NKH = output_ENH[chosen_NK, torch.arange(len(hidden_NH), device=hidden_NH.device)[:, None]]
    return (output_NKH * shares_NK[..., None]).sum(1).to(hidden_NH.dtype)


def bare_loras(net: nn.Module) -> list[nn.Module]:
    """Returns peft's wrappers that put one LoRA on a bare weight, such as the experts' or their router's."""
    return list(filter(_is_bare_lora, net.modules()))


@contextlib.contextmanager
def compilable(loras: Sequence[nn.Module]) -> Iterator[None]:
    """Inside the block, these wrappers register no parametrisation in their forward, which cannot be compiled."""
    classes: list[Any] = [type(lora) for lora in loras]
    for lora, own in zip(loras, classes, strict=True):
        lora.__class__ = _with_our_forward(own)
    try:
        yield
    finally:
        for lora, own in zip(loras, classes, strict=True):
            lora.__class__ = own


@functools.cache
def _with_our_forward(wrapper: Any) -> Any:
    """It is a class, as a `forward` set on each module would compile each layer apart."""
    return type(wrapper.__name__, (wrapper,), {"forward": _with_lora})


def _is_bare_lora(module: Any) -> bool:
    if type(module).__name__ != "ParamWrapper":
        return False
    is_active = list(module.lora_A) == module.active_adapters and not (module.merged or module.disable_adapters)
    return is_active and len(module.lora_A) == 1 and module.get_param().dtype.itemsize > 1


def _with_lora(layer: Any, *args: Any, **kwargs: Any) -> Any:
    """peft nests one wrapper for each of a module's weights."""
    weights = {}
    while hasattr(layer, "parameter_name"):
        [adapter], weight = layer.active_adapters, layer.get_param()
        if layer.num_experts > 1:
            left, right, scale = layer.get_delta_factors(adapter)
            weights[layer.parameter_name] = torch.baddbmm(weight, left, right, alpha=scale)
        else:
            weights[layer.parameter_name] = weight + layer.get_delta_weight(adapter)
        layer = layer.base_layer
    return functional_call(layer, weights, args, kwargs)


ALL_EXPERTS_FUNCTIONS.register(GROUPED, _grouped)
ALL_EXPERTS_FUNCTIONS.register(DENSE, _dense)
