"""LoRA on a bare weight, such as the experts' or a router's. `experts.py` explains the shapes.

peft's own wrapper builds `W + BA` for all experts in every pass, and keeps it for the backward pass. It does so by a
parametrisation, which cannot be compiled.
"""

from typing import Any, cast

import torch
from peft.tuners import lora
from torch import Tensor
from torch.func import functional_call
from torch.nn.functional import pad

from rl4text.models.forward import experts

_ALIGNMENT = 8
"""A grouped product needs rows of a multiple of 16 bytes."""


class ParamWrapper(lora.ParamWrapper):
    """It differs from peft's only in its forward pass, and has its name because peft looks for that."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not (nested := self._nested()):
            return super().forward(x, *args, **kwargs)
        base = self.get_base_layer()
        if loras := self.expert_loras(experts.product_dtype(self.get_param())):
            return base(x, *args, **kwargs, loras=loras)
        sums = {one.parameter_name: one.get_param() + one.get_delta_weight(*one.lora_A) for one in nested}
        return functional_call(base, sums, (x, *args), kwargs)

    def expert_loras(self, dtype: torch.dtype) -> experts.Loras:
        """Returns the factors of this wrapper and of those inside it, if all adapt the products of our experts."""
        base, nested = self.get_base_layer(), self._nested()
        if not experts.are_ours(base) or any(one.parameter_name not in experts.weight_names(base) for one in nested):
            return {}
        return {one.parameter_name: one._factors(dtype) for one in nested}

    def _factors(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        [name] = self.lora_A
        A, B = (cast(Tensor, factor[name].weight) for factor in (self.lora_A, self.lora_B))
        first_ERI = A.unflatten(0, (self.num_experts, -1))
        second_ERO = self.scaling[name] * B.unflatten(1, (-1, self.num_experts)).permute(2, 1, 0)
        zeros = 0, 0, 0, -first_ERI.shape[1] % _ALIGNMENT
        return pad(first_ERI.to(dtype), zeros), pad(second_ERO.to(dtype), zeros).contiguous()

    def _nested(self) -> list["ParamWrapper"]:
        """Returns the wrappers of all the module's weights, or none unless each adds one active adapter."""
        layer: Any = self
        nested = []
        while isinstance(layer, ParamWrapper):
            is_active = list(layer.lora_A) == layer.active_adapters and not (layer.merged or layer.disable_adapters)
            if not is_active or len(layer.lora_A) > 1 or layer.get_param().dtype.itemsize == 1:
                return []
            nested.append(layer)
            layer = layer.base_layer
        return nested


def use_in(net: torch.nn.Module) -> None:
    for module in net.modules():
        if type(module) is lora.ParamWrapper:
            module.__class__ = ParamWrapper
