"""Quicker layers for training on a packed row.

Models that are built like Llama get norms, rotations and gates whose derivatives are written out, as autograd's make
several times the passes over memory. The matrix products stay the modules' own, so adapters and hooks count.
Shapes: N tokens, H hidden, A attention heads, D a head's size.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu
from transformers.modeling_layers import GradientCheckpointingLayer

from rl4text.models.attention import AttentionOptions
from rl4text.models.cpu.prepacked import is_intercepted
from rl4text.models.packed import PackedAttention

_FAMILY = ("Llama", "Mistral", "Qwen2", "Qwen3")


def forwards(net: nn.Module, states: Tensor) -> dict[nn.Module, Callable[..., Any]]:
    """A quicker `forward` for each module that has one. `states` are the places of the outputs that will be read."""
    if not all(weight.is_cpu and weight.dtype == torch.float32 for weight in net.parameters()):
        return {}
    found: dict[nn.Module, Callable[..., Any]] = {}
    for module in net.modules():
        forward = _BY_CLASS.get(type(module).__name__)
        is_stock = type(module).__module__.startswith("transformers.") and "forward" not in vars(module)
        if forward and is_stock and (forward is not _feed_forward or _is_silu(module.act_fn)):
            found[module] = functools.partial(forward, module)
    last: Any = next((m for m in reversed(list(net.modules())) if isinstance(m, GradientCheckpointingLayer)), None)
    if type(getattr(last, "mlp", None)).__name__.endswith("MLP"):  # Not experts, whose router counts every token.
        found[last.mlp] = functools.partial(_only_at, states.unique(), found.get(last.mlp, last.mlp.forward))
    return found


def _only_at(places: Tensor, forward: Callable[[Tensor], Tensor], x_1NH: Tensor) -> Tensor:
    """After the last attention, nothing reads a prompt's states but its last."""
    output = forward(x_1NH.index_select(1, places))
    return output.new_zeros(x_1NH.shape).index_copy_(1, places, output)


def _norm(norm: Any, x: Tensor) -> Tensor:
    return _RMSNorm.apply(x.float(), norm.weight, norm.variance_epsilon)


def _feed_forward(mlp: Any, x: Tensor) -> Tensor:
    return mlp.down_proj(_SwiGLU.apply(mlp.gate_proj(x), mlp.up_proj(x)))


def _attention(
    own: Any, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], *, packing: PackedAttention, **_: Any
) -> tuple[Tensor, None]:
    shape = hidden_states.shape[1], -1, own.head_dim
    query, key, value = (layer(hidden_states).view(shape) for layer in (own.q_proj, own.k_proj, own.v_proj))
    if hasattr(own, "q_norm"):
        query, key = own.q_norm(query), own.k_norm(key)
    cos_N1D, sin_N1D = (part.transpose(0, 1) for part in position_embeddings)
    query, key = _Rotary.apply(query, cos_N1D, sin_N1D), _Rotary.apply(key, cos_N1D, sin_N1D)
    window = getattr(own, "sliding_window", getattr(own.config, "sliding_window", None))
    return own.o_proj(packing.attend(query, key, value, AttentionOptions(own.scaling, window)).flatten(1)[None]), None


_BY_PART: dict[str, Callable[..., Any]] = {"RMSNorm": _norm, "MLP": _feed_forward, "Attention": _attention}
_BY_CLASS = {name + part: forward for name in _FAMILY for part, forward in _BY_PART.items()}


def _is_silu(activation: Any) -> bool:
    return type(activation).__name__ in ("SiLU", "SiLUActivation") and not is_intercepted(activation)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain_H: Tensor, epsilon: float) -> Tensor:
        scale = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(len(gain_H)).add_(epsilon).rsqrt_()
        ctx.save_for_backward(x, gain_H, scale)
        return (x * scale).mul_(gain_H)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor | None, None]:
        (x, gain_H, scale), by_output = ctx.saved_tensors, gradients[0].contiguous()
        # LayerNorm has a fused kernel. With a mean of 0, it differs only in taking the mean off the gradient too.
        by_x, by_gain, _ = torch.ops.aten.native_layer_norm_backward(
            by_output, x, gain_H.shape, torch.zeros_like(scale), scale, gain_H, None, [True, True, False]
        )
        return by_x.add_((by_output @ gain_H)[..., None] * scale, alpha=1 / len(gain_H)), by_gain, None


class _Rotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x_NAD: Tensor, cos_N1D: Tensor, sin_N1D: Tensor) -> Tensor:
        ctx.save_for_backward(cos_N1D, sin_N1D)
        return _turned(x_NAD, cos_N1D, sin_N1D, 1)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        cos_N1D, sin_N1D = ctx.saved_tensors
        return _turned(gradients[0], cos_N1D, sin_N1D, -1), None, None


def _turned(x_NAD: Tensor, cos_N1D: Tensor, sin_N1D: Tensor, direction: int) -> Tensor:
    turned_NAD, half = x_NAD * cos_N1D, x_NAD.shape[2] // 2
    turned_NAD[..., :half].addcmul_(x_NAD[..., half:], sin_N1D[..., :half], value=-direction)
    turned_NAD[..., half:].addcmul_(x_NAD[..., :half], sin_N1D[..., half:], value=direction)
    return turned_NAD


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        by_gate = gradients[0] * up
        torch.ops.aten.silu_backward(by_gate, gate, grad_input=by_gate)
        return by_gate, silu(gate).mul_(gradients[0])
