"""Passes over the KV cache for models that are built like Llama, in fewer operations than transformers takes.

With a few rows on a CPU, starting an operation costs more than most of them do. Shapes: N tokens, H hidden, A attention
heads, D a head's size, P half of that.
"""

from typing import Any

import torch
from torch import Tensor

from rl4text.models.cpu import prepacked
from rl4text.models.decoding.attention import AttentionOptions
from rl4text.models.decoding.paged import CachePass

_FAMILY = ("LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM")
_MAY_HAVE_BIAS = ("q_proj", "k_proj", "v_proj")


def suits(net: Any, dtype: torch.dtype) -> bool:
    """Adapters and hooks would be passed over, so a model that has any takes its own forward pass."""
    if type(net).__name__ not in _FAMILY or not type(net).__module__.startswith("transformers."):
        return False
    matrices = {name: module for name, module in net.named_modules() if name.endswith(("_proj", "lm_head"))}
    return (
        all(map(prepacked.is_plain, matrices.values()))
        and all(matrix.bias is None for name, matrix in matrices.items() if not name.endswith(_MAY_HAVE_BIAS))
        and net.config.hidden_act == "silu"
        and not any(map(prepacked.is_intercepted, net.modules()))
        and prepacked.suits(net, dtype)
    )


class FusedStep:
    """The model's weights must not change while it is in use."""

    def __init__(self, net: Any, dtype: torch.dtype) -> None:
        self.body, self.head = net.model, _matrix(net.lm_head.weight, dtype)
        self.layers = [_Layer(layer, dtype) for layer in self.body.layers]

    def prefill(self, ids_N: Tensor, attention: CachePass) -> None:
        self._states(ids_N, attention)

    def decode(self, ids_N: Tensor, attention: CachePass) -> tuple[Tensor, Tensor]:
        """The state after each token, and its logits."""
        hidden_NH = self.body.norm(self._states(ids_N, attention))
        return hidden_NH, self.head(hidden_NH).contiguous()

    def _states(self, ids_N: Tensor, attention: CachePass) -> Tensor:
        x_NH = self.body.embed_tokens(ids_N).float()
        cos_N1D, sin_N1D = self.body.rotary_emb(x_NH, attention.positions_N[:, None])
        turn_N1P = torch.complex(cos_N1D, sin_N1D).chunk(2, -1)[0]
        with torch.inference_mode(), torch.autocast("cpu", enabled=False):  # Each slows every operation's start.
            for layer in self.layers:
                x_NH.add_(layer.attend(x_NH, turn_N1P, attention))
                x_NH.add_(layer.feed_forward(x_NH))
        return x_NH


class _Layer:
    """A query's and a key's numbers are reordered into the pairs that RoPE turns, so that it is one complex product."""

    def __init__(self, layer: Any, dtype: torch.dtype) -> None:
        attention, mlp, config = layer.self_attn, layer.mlp, layer.self_attn.config
        self.n_queries, self.n_keys = config.num_attention_heads, config.num_key_value_heads
        window = getattr(attention, "sliding_window", getattr(config, "sliding_window", None))
        self.head_size, self.options = attention.head_dim, AttentionOptions(attention.scaling, window)
        q, k, v = attention.q_proj, attention.k_proj, attention.v_proj
        self.qkv = _matrix(torch.cat([self._paired(q.weight), self._paired(k.weight), v.weight]), dtype)
        self.bias = None if q.bias is None else torch.cat([self._paired(q.bias), self._paired(k.bias), v.bias])
        others = attention.o_proj, mlp.gate_proj, mlp.up_proj, mlp.down_proj
        self.out, self.gate, self.up, self.down = (_matrix(linear.weight, dtype) for linear in others)
        eps = config.rms_norm_eps
        self.norms = _Norm(layer.input_layernorm.weight, eps), _Norm(layer.post_attention_layernorm.weight, eps)
        self.head_norm = None
        if hasattr(attention, "q_norm"):
            gains = [attention.q_norm.weight] * self.n_queries + [attention.k_norm.weight] * self.n_keys
            self.head_norm = _Norm(torch.stack([self._paired(gain) for gain in gains]), eps)

    def attend(self, x_NH: Tensor, turn_N1P: Tensor, attention: CachePass) -> Tensor:
        heads_NAD = self.qkv(self.norms[0](x_NH)).contiguous().float()
        if self.bias is not None:
            heads_NAD += self.bias
        heads_NAD = heads_NAD.view(x_NH.shape[0], -1, self.head_size)
        turned_NAD = heads_NAD[:, : -self.n_keys]
        if self.head_norm is not None:
            turned_NAD.copy_(self.head_norm(turned_NAD))
        turned_NAD.view(torch.complex64).mul_(turn_N1P)
        query_NAD, states_NAD = heads_NAD.split_with_sizes([self.n_queries, 2 * self.n_keys], 1)
        return self.out(attention.attend(query_NAD, states_NAD.flatten(1), self.n_keys, self.options).flatten(1))

    def feed_forward(self, x_NH: Tensor) -> Tensor:
        normed_NH = self.norms[1](x_NH)
        return self.down(self.gate(normed_NH, "swish").mul_(self.up(normed_NH)))

    def _paired(self, rows: Tensor) -> Tensor:
        return rows.unflatten(0, (-1, 2, self.head_size // 2)).transpose(1, 2).flatten(0, 2)


class _Norm:
    """RMSNorm in fewer operations than torch's takes on a CPU."""

    def __init__(self, gain: Tensor, eps: float) -> None:
        size = gain.shape[-1]
        self.gain, self.floor = gain.float() * size**0.5, torch.tensor(size * eps)

    def __call__(self, x: Tensor) -> Tensor:
        length = torch.linalg.vector_norm(x, 2, -1, True)
        return x.mul(self.gain).div_(length.mul_(length).add_(self.floor).sqrt_())


def _matrix(weight: Tensor, dtype: torch.dtype) -> prepacked.Matrix:
    return prepacked.Matrix(weight, dtype, swaps=prepacked.swapping_pays(dtype))
