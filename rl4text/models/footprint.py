"""The sizes that decide a model's memory, from a model that has only shapes."""

import warnings
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from rl4text.models.folders import adapter_keys
from rl4text.models.load import base_dtype, skeleton
from rl4text.models.settings import ModelSettings
from rl4text.models.tokenizer import load_config

_NF4_BYTES = 0.516
"""Half a byte, a byte of scale for every 64 weights, and the scales' own scales."""


@dataclass(frozen=True)
class Footprint:
    frozen_bytes: float
    trained: int
    """In parameters, as are the next two."""
    float32_matrices: int
    """Those that bfloat16 products need a copy of."""
    unquantized_matrices: int
    activations: int
    """The numbers that go into and out of all layers' products, for one token."""
    cached: int
    """Those that the KV cache holds for one token."""
    n_layers: int
    hidden_size: int
    vocabulary_size: int

    @classmethod
    def of(cls, settings: ModelSettings, products: torch.dtype, *, trained: bool = True) -> Self:
        settings = settings.model_copy(update={"lora": adapter_keys(settings), "adapter": None})
        net, text = _shapes(settings, products, trained), load_config(settings).get_text_config()
        head, adapter = net.get_output_embeddings(), _adapter_modules(net)
        linear = [module for module in net.modules() if isinstance(module, nn.Linear | Conv1D)]
        inner = [layer.weight for layer in linear if layer not in adapter and layer.weight is not head.weight]
        in_4_bits = set(inner if settings.quantize else ())
        matrices = [layer.weight for layer in linear if layer.weight not in in_4_bits]
        learned = {weight for weight in net.parameters() if trained and weight.requires_grad}
        frozen = [weight for weight in net.parameters() if weight not in learned]

        # Of a vision-language model, only the part that reads text.
        body = net if net.config.is_encoder_decoder else net.get_decoder()
        in_body = set(body.parameters())
        experts = [weight for weight in in_body if weight.ndim == 3]
        per_expert = sum(sum(weight.shape[1:]) for weight in experts)
        layers = sum(isinstance(module, GradientCheckpointingLayer) for module in body.modules())
        return cls(
            frozen_bytes=sum(w.numel() * _NF4_BYTES if w in in_4_bits else w.nbytes for w in frozen),
            trained=sum(weight.numel() for weight in learned),
            float32_matrices=sum(w.numel() for w in matrices if w in learned or w.dtype == torch.float32),
            unquantized_matrices=sum(weight.numel() for weight in matrices),
            activations=sum(sum(weight.shape) for weight in inner if weight in in_body)
            + per_expert * (getattr(text, "num_experts_per_tok", None) or 0),
            cached=_cached(text),
            n_layers=layers or 1,
            hidden_size=head.weight.shape[1],
            vocabulary_size=head.weight.shape[0],
        )


def _shapes(settings: ModelSettings, products: torch.dtype, trained: bool) -> Any:
    if isinstance(settings.name, str):
        dtype = load_config(settings).dtype if "dtype" in settings.args else None
        dtype = dtype if isinstance(dtype, torch.dtype) else base_dtype(settings, products, trained=trained)
    elif settings.lora is None:
        return settings.name
    else:
        dtype = settings.name.dtype
    with warnings.catch_warnings(action="ignore"):  # The run gives them.
        return skeleton(settings, dtype)


def _adapter_modules(net: Any) -> set[nn.Module]:
    return {module for name, module in net.named_modules() if ".lora_" in name or ".modules_to_save" in name}


def _cached(config: Any) -> int:
    heads = getattr(config, "num_attention_heads", None)
    if not isinstance(heads, int):  # A recurrent model's state does not grow with its tokens.
        return 0
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    return 2 * config.num_hidden_layers * (getattr(config, "num_key_value_heads", None) or heads) * size
