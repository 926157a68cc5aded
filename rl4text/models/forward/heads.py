"""What some models do to their logits after the output layer, by the keys of their configs."""

from collections.abc import Callable
from typing import Any

from torch import Tensor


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
    """A guess, which the model's own forward pass must confirm."""
    found = {key: getattr(config.get_text_config(), key, None) for key in _STEPS}
    return {key: number for key, number in found.items() if isinstance(number, int | float)}


def scaled(logits: Tensor, scaling: dict[str, float]) -> Tensor:
    for key, number in scaling.items():
        logits = _STEPS[key](logits, number)
    return logits
