"""Routing replay: the update sends a sampled token to the experts that sampling chose for it.

In half precision, rounding makes two passes choose other experts for some tokens, which moves their probabilities by
far more than the rounding itself. Shapes: N tokens, L layers with experts, K the experts that a token chooses.
A record holds each expert's number plus one, so that zeros stand for a token whose experts were not recorded.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.modeling_layers import GradientCheckpointingLayer

from rl4text.models.forward import experts
from rl4text.models.forward.inputs import upload


class RoutedLayers:
    """The decoder layers of a model that have experts."""

    def __init__(self, net: Any) -> None:
        body = net.get_decoder() if any(map(experts.are_ours, net.modules())) else nn.Module()
        layers = [layer for layer in body.modules() if isinstance(layer, GradientCheckpointingLayer)]
        self.experts: dict[nn.Module, Any] = {
            layer: module for layer in layers for module in layer.modules() if experts.are_ours(module)
        }

    def record(self) -> Tensor:
        """Returns NLK: the experts of each token of the last pass that had no gradient."""
        modules = self.experts.values()
        dtype = torch.uint8 if all(len(module.down_proj) < 256 for module in modules) else torch.int16
        return (torch.stack([module.chosen_NK for module in modules], 1) + 1).to(dtype)

    def arguments(self, n_tokens: int, places: np.ndarray, record: Tensor) -> dict[nn.Module, tuple[Tensor, int]]:
        """Returns each layer's arguments of `Replaying`, for a pass in which the recorded tokens have these places.

        A token that several rows share is replayed as the first of them recorded it.
        """
        distinct, firsts = (upload(array, record.device) for array in np.unique(places, return_index=True))
        record_NLK = record.new_zeros(n_tokens, *record.shape[1:]).index_copy_(0, distinct, record[firsts])
        layers = zip(self.experts.items(), record_NLK.unbind(1), strict=True)
        return {layer: (own_NK.contiguous(), len(module.down_proj)) for (layer, module), own_NK in layers}


class Replaying(TorchFunctionMode):
    """Inside the block, a router's top-k gives the recorded experts, with their present scores.

    Each architecture's own code makes the gates from those, so the router gets its gradient as usual.
    """

    def __init__(self, record_NK: Tensor, n_experts: int) -> None:
        super().__init__()
        self.record_NK, self.n_experts = record_NK, n_experts

    def __torch_function__(self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.unflatten:  # The compiler cannot follow that method's call of `super`.
            function = torch.unflatten
        result = function(*args, **(kwargs or {}))
        if function not in (torch.topk, Tensor.topk) or args[0].shape[-1] != self.n_experts:
            return result
        if result.indices.shape != self.record_NK.shape:  # Some routers first choose among groups of experts.
            return result
        chosen_NK = torch.where(self.record_NK > 0, self.record_NK.long() - 1, result.indices)
        return torch.return_types.topk((args[0].gather(-1, chosen_NK), chosen_NK))
