"""Passes over the KV cache for models that are built like Llama, in fewer operations than transformers takes.

With a few rows on a CPU, starting an operation costs more than most of them do. Shapes: N tokens, H hidden, A attention
heads, D a head's size.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from rl4text.models.attention import Options
from rl4text.models.cpu import prepacked
from rl4text.models.paged import Pass

_FAMILY = ("LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM")


def suits(net: Any, dtype: torch.dtype) -> bool:
    """Adapters and hooks would be passed over, so a model that has any takes its own forward pass."""
    if type(net).__name__ not in _FAMILY or not type(net).__module__.startswith("transformers."):
        return False
    matrices = [module for name, module in net.named_modules() if name.endswith(("_proj", "lm_head"))]
    return (
        all(map(prepacked.is_plain, matrices))
        and not any(map(prepacked.is_intercepted, net.modules()))
        and prepacked.suits(net, dtype)
    )


class FusedStep:
    """It computes with the weights that the model had when it was made."""

    def __init__(self, net: Any, dtype: torch.dtype) -> None:
        self.body, self.head = net.model, prepacked.product(net.lm_head, dtype=dtype)
        self.layers = [_Layer(layer, dtype) for layer in self.body.layers]

    def prefill(self, ids_N: Tensor, one: Pass) -> None:
        self._states(ids_N, one)

    def decode(self, ids_N: Tensor, one: Pass) -> tuple[Tensor, Tensor]:
        """The state after each token, and its logits."""
        hidden_NH = self.body.norm(self._states(ids_N, one))
        return hidden_NH, self.head(hidden_NH)

    def _states(self, ids_N: Tensor, one: Pass) -> Tensor:
        x_NH = self.body.embed_tokens(ids_N)
        cos_N1D, sin_N1D = self.body.rotary_emb(x_NH, one.positions_N[:, None])
        sin_N1D[..., : sin_N1D.shape[-1] // 2] *= -1
        for layer in self.layers:
            x_NH += layer.attend(x_NH, cos_N1D, sin_N1D, one)
            x_NH += layer.feed_forward(x_NH)
        return x_NH


class _Layer:
    def __init__(self, layer: Any, dtype: torch.dtype) -> None:
        attention, mlp, config = layer.self_attn, layer.mlp, layer.self_attn.config
        self.qkv = prepacked.product(attention.q_proj, attention.k_proj, attention.v_proj, dtype=dtype)
        self.out = prepacked.product(attention.o_proj, dtype=dtype)
        self.gate_and_up = prepacked.product(mlp.gate_proj, mlp.up_proj, dtype=dtype)
        self.down, self.activation = prepacked.product(mlp.down_proj, dtype=dtype), mlp.act_fn.forward
        self.gains = layer.input_layernorm.weight, layer.post_attention_layernorm.weight
        self.n_queries, self.n_keys = config.num_attention_heads, config.num_key_value_heads
        self.head_size, self.options, self.eps = attention.head_dim, Options(attention.scaling), config.rms_norm_eps
        self.window = getattr(attention, "sliding_window", getattr(config, "sliding_window", None))
        self.head_gains_AD = None
        if hasattr(attention, "q_norm"):
            gains = [attention.q_norm.weight] * self.n_queries + [attention.k_norm.weight] * self.n_keys
            self.head_gains_AD = torch.stack(gains)

    def attend(self, x_NH: Tensor, cos_N1D: Tensor, sin_N1D: Tensor, one: Pass) -> Tensor:
        size = self.head_size
        heads_NAD = self.qkv(self._norm(x_NH, self.gains[0])).view(len(x_NH), -1, size).to(x_NH.dtype)
        turned_NAD = heads_NAD[:, : -self.n_keys]
        if self.head_gains_AD is not None:
            torch.mul(self._norm(turned_NAD, None), self.head_gains_AD, out=turned_NAD)
        torch.addcmul(turned_NAD * cos_N1D, turned_NAD.roll(size // 2, -1), sin_N1D, out=turned_NAD)
        query_NAD, states_NAD = heads_NAD.tensor_split([self.n_queries], 1)
        return self.out(one.attend(query_NAD, states_NAD.flatten(1), self.n_keys, self.window, self.options).flatten(1))

    def feed_forward(self, x_NH: Tensor) -> Tensor:
        gate, up = self.gate_and_up(self._norm(x_NH, self.gains[1])).chunk(2, 1)
        return self.down(self.activation(gate).mul_(up))

    def _norm(self, x: Tensor, gain: Tensor | None) -> Tensor:
        return rms_norm(x, [x.shape[-1]], gain, self.eps)
