"""Shortcuts that give the results of the plain forward pass, sooner."""

import contextlib
import ctypes
import platform
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import NewGELUActivation
from transformers.cache_utils import DynamicLayer

_SPARE_TOKENS = 32
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


class PreallocatedCacheLayer(DynamicLayer):
    """A layer of a KV cache that grows in place, where transformers' own copies itself for every token.

    It is for decoding only, as the backward pass cannot follow it.
    """

    keys: Any
    values: Any

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        dtype = value_states.dtype  # Under autocast, RoPE leaves the keys in float32.
        self.keys, self.values = self._append("keys", key_states, dtype), self._append("values", value_states, dtype)
        return self.keys, self.values

    def reorder_cache(self, beam_idx: Any) -> None:
        super().reorder_cache(beam_idx)
        for name in "keys", "values":
            vars(self).pop(f"_preallocated_{name}", None)

    def _append(self, name: str, new: Tensor, dtype: torch.dtype) -> Tensor:
        old = getattr(self, name)
        start, end = old.shape[-2], old.shape[-2] + new.shape[-2]
        view, buffer = vars(self).get(f"_preallocated_{name}", (None, None))
        if view is not old or buffer.shape[-2] < end:  # Rows were dropped, or the room is used up.
            buffer = old.new_empty(*old.shape[:-2], end + _SPARE_TOKENS, old.shape[-1], dtype=dtype)
            buffer[..., :start, :] = old
        buffer[..., start:end, :] = new
        view = buffer[..., :end, :]
        vars(self)[f"_preallocated_{name}"] = view, buffer
        return view


def preallocate(cache: Any) -> None:
    for layer in getattr(cache, "layers", ()):
        if type(layer) is DynamicLayer and layer.get_seq_length():
            layer.__class__ = PreallocatedCacheLayer


def fuse_activations(net: nn.Module) -> None:
    """GPT-2 and T5 spell GELU's tanh form out in eight operations, each kept for the backward pass."""
    for module in net.modules():
        for name, child in module.named_children():
            if type(child) is NewGELUActivation:
                setattr(module, name, nn.GELU(approximate="tanh"))


def cast_products(layers: Iterable[Any], dtype: torch.dtype) -> dict[nn.Module, Callable[[Tensor], Tensor]]:
    """Each plain layer's forward, on a copy of its weights. Autocast would make the copy again for every token."""

    def forward_of(layer: Any) -> Callable[[Tensor], Tensor]:
        weight = (layer.weight if isinstance(layer, nn.Linear) else layer.weight.T).detach().to(dtype)
        bias = None if layer.bias is None else layer.bias.detach().to(dtype)
        return lambda x: nn.functional.linear(x.to(dtype), weight, bias)

    return {layer: forward_of(layer) for layer in layers}


def keep_freed_memory() -> None:
    """glibc gives each large tensor fresh pages, and their faults are a quarter of an update. This is process-wide."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


@contextlib.contextmanager
def sparse_embedding_gradients(net: nn.Module) -> Iterator[None]:
    """Around a forward and backward pass on a CPU, so that a lookup makes no gradient the size of its table."""
    trained = (m for m in net.modules() if isinstance(m, nn.Embedding) and m.weight.requires_grad)
    tables = [table for table in trained if table.weight.is_cpu and table.weight.is_leaf]
    were = [table.sparse for table in tables]
    for table in tables:
        table.sparse = True
    try:
        yield
    finally:
        for table, sparse in zip(tables, were, strict=True):
            table.sparse = sparse
            if table.weight.grad is not None:
                table.weight.grad = table.weight.grad.to_dense()


@contextlib.contextmanager
def other_attention(config: Any, name: str) -> Iterator[None]:
    """Inside the block, the layers that read text use the attention that is registered under this name."""
    config = config.get_text_config()
    own, config._attn_implementation = config._attn_implementation, name
    try:
        yield
    finally:
        config._attn_implementation = own


@contextlib.contextmanager
def other_forward(modules: Iterable[nn.Module], make: Callable[..., Callable[..., object]]) -> Iterator[None]:
    """Inside the block, each module's `forward` is `make(module)`."""
    own = {module: vars(module).get("forward") for module in modules}
    for module in own:
        vars(module)["forward"] = make(module)
    try:
        yield
    finally:
        for module, forward in own.items():
            del vars(module)["forward"]
            if forward is not None:
                vars(module)["forward"] = forward
