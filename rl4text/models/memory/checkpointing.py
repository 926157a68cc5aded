"""Gradient checkpointing: what a pass gives up of its speed so that a long row fits in memory."""

import contextlib
import enum
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import save_on_cpu
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from rl4text.models.forward import experts
from rl4text.models.forward.fallbacks import report
from rl4text.models.forward.shortcuts import other_forward

Context = contextlib.AbstractContextManager[Any]

TILE_TOKENS = 4096


class Checkpointing(enum.IntEnum):
    OFF = 0
    ON = 1
    """Only each layer's input is kept, and the backward pass computes the layer again."""
    OFFLOAD = 2
    """Those inputs wait in main memory, and the MLP takes `TILE_TOKENS` at a time."""

    @classmethod
    def allowed_by(cls, setting: bool | str) -> list["Checkpointing"]:
        """Returns what `model.gradient_checkpointing` allows, the fastest first."""
        return {False: [cls.OFF], "auto": list(cls), True: [cls.ON, cls.OFFLOAD], "offload": [cls.OFFLOAD]}[setting]

    @property
    def described(self) -> str:
        more = ", with the layers' inputs in main memory and the MLP in tiles," if self is self.OFFLOAD else ""
        return f"Gradient checkpointing{more} turns itself on"


@dataclass
class CheckpointingRule:
    """Chooses for each pass, by its tokens, so that only long rows are slowed."""

    allowed: list[Checkpointing]
    most_tokens: dict[Checkpointing, int] = field(default_factory=dict)
    """How many fit with each kind. A kind that is missing has no known limit."""
    _last_tokens: int = 0

    def for_pass(self, n_tokens: int) -> Checkpointing:
        self._last_tokens = n_tokens
        for kind, following in zip(self.allowed, self.allowed[1:], strict=False):
            if n_tokens <= self.most_tokens.get(kind, math.inf):
                return kind
            problem = "they would not fit in memory otherwise"
            report(f"{following.described} for passes of over {self.most_tokens[kind]:,} tokens", problem)
        return self.allowed[-1]

    def tighten(self) -> bool:
        """After the last pass ran out of memory, lets such passes save more. Returns False if they cannot."""
        if (kind := self.for_pass(self._last_tokens)) is self.allowed[-1] or not self._last_tokens:
            return False
        self.most_tokens[kind] = self._last_tokens // 2
        return True


@contextlib.contextmanager
def checkpointed(
    net: nn.Module, kind: Checkpointing, again: Callable[[], Context], *, can_tile: bool
) -> Iterator[None]:
    """Goes around a forward pass. The backward pass computes each layer again inside `again()`.

    transformers' own checkpointing works only in training mode, which turns dropout on.
    """
    layers = [module for module in net.modules() if isinstance(module, GradientCheckpointingLayer)] if kind else []
    offloads = kind is Checkpointing.OFFLOAD

    def forward_of(layer: nn.Module) -> Callable[..., Any]:
        own = layer.forward

        def compute(*args: Any, **kwargs: Any) -> Any:
            with in_tiles(layer, TILE_TOKENS) if offloads and can_tile else contextlib.nullcontext():
                return own(*args, **kwargs)

        def forward(*args: Any, **kwargs: Any) -> Any:
            # Pinned memory would be quicker, but torch rounds its blocks up to a power of two, and never frees them.
            with save_on_cpu() if offloads else contextlib.nullcontext():
                contexts = contextlib.nullcontext(), again()
                return checkpoint(compute, *args, use_reentrant=False, context_fn=lambda: contexts, **kwargs)

        return forward if torch.is_grad_enabled() else compute

    with other_forward(layers, forward_of):
        yield


def feed_forwards(module: Any) -> Iterator[nn.Module]:
    """Yields the MLPs and the experts in a module. They compute each token alone, and are most of its activations."""
    is_mlp = type(module).__name__.endswith("MLP") and all(weight.ndim <= 2 for weight in module.parameters())
    if is_mlp or experts.are_ours(module.get_base_layer() if hasattr(module, "get_base_layer") else module):
        yield module
    else:
        yield from (found for child in module.children() for found in feed_forwards(child))


def in_tiles(parent: nn.Module, size: int) -> Context:
    """Inside the block, the MLPs and experts in a module take `size` tokens at a time, and keep only their inputs."""

    def tiled(forward: Callable[..., Tensor], *args: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            forward = functools.partial(checkpoint, forward, use_reentrant=False, preserve_rng_state=False)
        tiles = zip(*(arg.flatten(0, -2).split(size) for arg in args), strict=True)
        return torch.cat([forward(*tile) for tile in tiles]).unflatten(0, args[0].shape[:-1])

    return other_forward(feed_forwards(parent), lambda module: functools.partial(tiled, module.forward))
