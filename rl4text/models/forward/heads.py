"""The output layer: its precision, and what some models do to their logits after it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from rl4text.support.settings import SettingError


class Float32Linear(nn.Linear):
    """In bfloat16, a logit of 20 is rounded to a multiple of 1/8, which moves its probability by up to 6%."""

    def forward(self, input: Tensor) -> Tensor:
        with torch.autocast(input.device.type, enabled=False):
            bias = None if self.bias is None else self.bias.float()
            return nn.functional.linear(input.float(), self.weight.float(), bias)


def use_float32_head(net: Any) -> None:
    """Makes the output layer hold and compute in float32, with any adapter on it."""
    base, head = net.get_base_model() if hasattr(net, "get_base_model") else net, net.get_output_embeddings()
    layers = [layer for layer in (head.modules() if head else ()) if type(layer) in (nn.Linear, Float32Linear)]
    if not layers:
        raise SettingError(["model", "float32_head"], "{key} needs an output layer that is a plain linear one.")
    for layer in layers:
        layer.__class__ = Float32Linear
        # Frozen embeddings that share the weight keep their type, in which the model's layers expect their input.
        for weight in set(layer.parameters()) - set(net.get_input_embeddings().parameters()):
            weight.data = weight.data.float()
    # The copy that samples on a GPU leaves the modules of this list as they are.
    name = next(name for name, module in base.named_modules() if module is head)
    base._keep_in_fp32_modules_strict = {name, *(getattr(base, "_keep_in_fp32_modules_strict", None) or ())}


def _capped(logits: Tensor, cap: float) -> Tensor:
    return (logits / cap).tanh() * cap


_STEPS: dict[str, Callable[[Tensor, float], Tensor]] = {
    "logit_scale": Tensor.mul,
    "lm_head_multiplier": Tensor.mul,
    "output_multiplier": Tensor.mul,
    "logits_scaling": Tensor.div,
    "final_logit_softcapping": _capped,
    "logits_soft_cap": _capped,
    "output_logit_soft_cap": _capped,
}


def scaling_of(config: Any) -> dict[str, float]:
    """Returns a guess by the config's keys, which the model's own forward pass must confirm."""
    found = {key: getattr(config.get_text_config(), key, None) for key in _STEPS}
    return {key: number for key, number in found.items() if isinstance(number, int | float)}


def scaled(logits: Tensor, scaling: dict[str, float]) -> Tensor:
    for key, number in scaling.items():
        logits = _STEPS[key](logits, number)
    return logits
