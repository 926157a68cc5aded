"""The sizes that decide a model's memory. They follow from its shapes alone."""

import contextlib
import math
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import nn
from transformers import DynamicCache, DynamicLayer
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from rl4text.models.forward import recurrent
from rl4text.models.forward.heads import Float32Linear, use_float32_head
from rl4text.models.memory.checkpointing import feed_forwards
from rl4text.models.settings import ModelSettings
from rl4text.models.tokenizer import load_config
from rl4text.models.weights.folders import adapter_keys
from rl4text.models.weights.load import base_dtype, skeleton

_NF4_BYTES = 0.516
"""Half a byte, a byte of scale for every 64 weights, and the scales' own scales."""


@dataclass(frozen=True)
class Footprint:
    frozen_bytes: float
    parameters: int
    trained: int
    """In parameters, as are the next two."""
    float32_matrices: int
    """Those that bfloat16 products need a copy of."""
    unquantized_matrices: int
    activations: int
    """The numbers that come out of all layers' products, and that go into the trained ones, for one token."""
    feed_forward_activations: int
    """Those of them that are the MLPs' and the experts'."""
    widest: int
    """Those in the widest tensors that a forward pass makes for one token, whether it keeps them or not."""
    narrow_temporaries: int
    """Those in the narrower tensors that adapters make for one token, and free at once."""
    cached: int
    """Those that the KV cache holds for one token."""
    recurrent_bytes: int
    """Of one row's recurrent states."""
    gathered_bytes: float
    """What a sharded pass holds unsharded: two layers and all that is outside the layers, with their gradients."""
    state_bytes: int
    """Of one token's hidden state between two layers, which is in the embeddings' precision."""
    logit_bytes: int
    """Of one token's logits."""
    n_layers: int
    hidden_size: int
    vocabulary_size: int

    @classmethod
    def of(cls, settings: ModelSettings, products: torch.dtype, *, trained: bool = True) -> Self:
        settings = settings.model_copy(update={"lora": adapter_keys(settings), "adapter": None})
        net = _shapes(settings, products, trained)
        if settings.float32_head and products != torch.float32:
            use_float32_head(net)
        return cls.of_net(net, products, trained=trained, quantized=settings.quantize is not None)

    @classmethod
    def of_net(cls, net: Any, products: torch.dtype, *, trained: bool = True, quantized: bool = False) -> Self:
        """`quantized` counts a model that has only shapes as it will be in 4 bits."""
        configs = _layer_configs(net.config.get_text_config())
        head, adapter = net.get_output_embeddings(), _adapter_modules(net)
        linear = [module for module in net.modules() if isinstance(module, nn.Linear | Conv1D)]
        inner = [layer.weight for layer in linear if layer not in adapter and layer.weight is not head.weight]
        in_4_bits = set(inner if quantized else ())
        matrices = [layer.weight for layer in linear if layer.weight not in in_4_bits]
        learned = {weight for weight in net.parameters() if trained and weight.requires_grad}
        frozen = [weight for weight in net.parameters() if weight not in learned]

        def with_gradients(weights: Iterable[nn.Parameter]) -> int:
            return sum(weight.numel() * (products.itemsize + 4 * (weight in learned)) for weight in weights)

        # Of a vision-language model, only the part that reads text.
        body = net if net.config.is_encoder_decoder else net.get_decoder()
        in_body = set(body.parameters())
        experts = [weight for weight in in_body if weight.ndim == 3]
        per_expert = sum(sum(weight.shape[1:]) for weight in experts)
        n_chosen = max(getattr(config, "num_experts_per_tok", None) or 0 for config in configs)
        layers = [module for module in body.modules() if isinstance(module, GradientCheckpointingLayer)]
        outside = set(net.parameters()).difference(*(layer.parameters() for layer in layers))
        largest_layers = sorted(with_gradients(layer.parameters()) for layer in layers)[-2:]
        inner_in_body = in_body.intersection(inner)
        dense = [layer for layer in linear if layer.weight in inner_in_body]
        adapted = {layer.get_base_layer() for layer in body.modules() if hasattr(layer, "get_base_layer")}
        kept, unkept, temporary = _widths(dense, adapted, quantized=quantized)
        in_mlps = {module for layer in layers for mlp in feed_forwards(layer) for module in mlp.modules()}
        kept_in_mlps, _, _ = _widths([layer for layer in dense if layer in in_mlps], adapted, quantized=quantized)
        has_float32_head = any(isinstance(module, Float32Linear) for module in head.modules())
        greatest = max(kept + unkept, default=0)
        return cls(
            frozen_bytes=sum(w.numel() * _NF4_BYTES if w in in_4_bits else w.nbytes for w in frozen),
            parameters=sum(weight.numel() for weight in net.parameters()),
            trained=sum(weight.numel() for weight in learned),
            float32_matrices=sum(w.numel() for w in matrices + experts if w in learned or w.dtype == torch.float32),
            unquantized_matrices=sum(weight.numel() for weight in matrices),
            activations=sum(kept) + per_expert * n_chosen,
            feed_forward_activations=sum(kept_in_mlps) + per_expert * n_chosen,
            widest=sum(width for width in kept + unkept + temporary if width == greatest),
            narrow_temporaries=sum(width for width in temporary if width < greatest),
            cached=_cached_in_all_layers(net.config.get_text_config()),
            recurrent_bytes=recurrent.state_bytes(net, products),
            gathered_bytes=with_gradients(outside) + sum(largest_layers),
            state_bytes=head.weight.shape[1] * net.get_input_embeddings().weight.itemsize,
            logit_bytes=head.weight.shape[0] * (4 if has_float32_head else products.itemsize),
            n_layers=len(layers) or 1,
            hidden_size=head.weight.shape[1],
            vocabulary_size=head.weight.shape[0],
        )

    def state_cost(self, dtype: torch.dtype) -> int:
        """Returns how many tokens of the KV cache take the memory of one row's recurrent states."""
        return math.ceil(self.recurrent_bytes / max(1, self.cached * dtype.itemsize))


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


def _widths(layers: list[Any], adapted: set[nn.Module], *, quantized: bool) -> tuple[list[int], list[int], list[int]]:
    """Of the tensors around these products: those that are kept, inputs that are not, and adapters' temporaries.

    An input is kept for the gradient of a weight or of an adapter. peft makes three temporaries for an output: the
    base's, the adapter's, and that one scaled. It also clones the output of a 4-bit base.
    """
    kept: list[int] = []
    unkept: list[int] = []
    temporary: list[int] = []
    for layer in layers:
        n_out, n_in = (layer.nf, layer.nx) if isinstance(layer, Conv1D) else (layer.out_features, layer.in_features)
        kept.append(n_out)
        (kept if layer.weight.requires_grad or layer in adapted else unkept).append(n_in)
        temporary += [n_out] * (3 + quantized if layer in adapted else 0)
    return kept, unkept, temporary


def _layer_configs(config: Any) -> list[Any]:
    """Returns one for each layer where the layers differ, as in Gemma 4. The whole model's then refuses some keys."""
    return list(config.per_layer_config) if getattr(config, "is_heterogeneous", False) else [config]


def _cached_in_all_layers(config: Any) -> int:
    """transformers' own cache says which layers have keys of their own."""
    configs, n_layers = _layer_configs(config), getattr(config, "num_hidden_layers", 0)
    if not any(map(_cached, configs)):
        return 0
    has_keys = [True] * n_layers
    with contextlib.suppress(KeyError):  # A model with code of its own may have kinds of layer that the cache lacks.
        has_keys = [isinstance(layer, DynamicLayer) for layer in DynamicCache(config=config).layers] or has_keys
    return sum(_cached(configs[number % len(configs)]) for number, has in enumerate(has_keys) if has)


def _cached(config: Any) -> int:
    """Counts one token's keys and values in a layer with this config."""
    heads = getattr(config, "num_attention_heads", None)
    if not isinstance(heads, int):  # A recurrent model's state does not grow with its tokens.
        return 0
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    return 2 * (getattr(config, "num_key_value_heads", None) or heads) * size
