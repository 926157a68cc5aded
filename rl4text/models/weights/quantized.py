"""A base whose linear layers are held in 4 bits, by bitsandbytes."""

import logging
from typing import Any

import torch
from torch import Tensor, nn
from transformers import BitsAndBytesConfig

from rl4text.models.settings import ModelSettings
from rl4text.models.weights.adapters import moves_base
from rl4text.support.imports import require
from rl4text.support.settings import SettingError


def check_quantize(settings: ModelSettings, config: Any, *, trained: bool = True) -> None:
    """Before any weights load."""
    if settings.quantize is not None:
        if (problem := obstacle(settings, config, trained=trained)) is not None:
            raise SettingError(["model", "quantize"], f"{{key}} {problem}")
        require("bitsandbytes", "quantize")


def obstacle(settings: ModelSettings, config: Any, *, trained: bool = True) -> str | None:
    """Why this model cannot be quantised, if so."""
    lora = settings.lora or {}
    if not isinstance(settings.name, str):
        return "needs model.name to be a name or a folder, from which the base is read again for the merge."
    if trained and settings.lora is None and settings.adapter is None:
        return "needs model.lora, as 4-bit weights cannot be trained."
    if getattr(config, "quantization_config", None) or "quantization_config" in settings.args:
        return "needs a model that is not quantised yet. Name the original, without a quantization_config."
    if "device_map" in settings.args:
        return "loads the model on model.device. Leave device_map out of model.args."
    if moves_base(lora) or lora.get("init_lora_weights") == "loftq":
        return f"does not go with init_lora_weights: {lora['init_lora_weights']}, which rewrites the base."
    return None


def loading_args(products: torch.dtype, device: torch.device) -> dict[str, Any]:
    """For `from_pretrained`, which then quantises each layer as it arrives on the device."""
    nf4 = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=products
    )
    return {"quantization_config": nf4, "device_map": {"": device}}


def prepare(net: Any) -> None:
    """Of a model that was just loaded so."""
    from bitsandbytes.nn import Linear4bit

    layers = [layer for layer in net.modules() if isinstance(layer, Linear4bit)]
    for layer in layers:
        layer.support_avx512bf16_for_cpu = False  # Sampling would rearrange the weight for a kernel with no gradient.
        layer.quant_state = None  # The weight has it too, and copies of the model share only that.
        layer.register_load_state_dict_pre_hook(_drop_scales)
    experts = sum(weight.numel() for weight in net.parameters() if weight.ndim == 3)
    if experts > sum(layer.in_features * layer.out_features for layer in layers):
        message = "model.quantize saves little here: most weights are experts', which bitsandbytes leaves as they are."
        logging.getLogger("rl4text").warning(message)


def _drop_scales(_: nn.Module, state: dict[str, Tensor], prefix: str, *__: Any) -> None:
    """A layer puts them into its state, and refuses them there. It has the same ones already."""
    for key in [key for key in state if key.startswith(f"{prefix}weight.")]:
        del state[key]
