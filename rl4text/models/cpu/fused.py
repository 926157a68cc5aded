"""A step of decoding for models that are built like Llama, in fewer operations than transformers takes.

With a few rows on a CPU, starting an operation costs more than most of them do. Shapes: B rows, H hidden, A attention
heads, D a head's size, K tokens so far.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, scaled_dot_product_attention

from rl4text.models.cpu import prepacked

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

    def __call__(self, tokens_B: Tensor, cache: Any, attention_mask: Tensor, position_ids: Tensor) -> Tensor:
        """BH: the state after each token, which joins the cache."""
        x_BH = self.body.embed_tokens(tokens_B)
        cos_B1D, sin_B1D = self.body.rotary_emb(x_BH, position_ids)
        sin_B1D[..., : sin_B1D.shape[-1] // 2] *= -1
        mask_B11K = torch.where(attention_mask.bool(), 0, -torch.inf).to(x_BH.dtype)[:, None, None]
        for layer, cached in zip(self.layers, cache.layers, strict=True):
            x_BH += layer.attend(x_BH, cos_B1D, sin_B1D, mask_B11K, cached)
            x_BH += layer.feed_forward(x_BH)
        return self.body.norm(x_BH)


class _Layer:
    def __init__(self, layer: Any, dtype: torch.dtype) -> None:
        attention, mlp, config = layer.self_attn, layer.mlp, layer.self_attn.config
        self.qkv = prepacked.product(attention.q_proj, attention.k_proj, attention.v_proj, dtype=dtype)
        self.out = prepacked.product(attention.o_proj, dtype=dtype)
        self.gate_and_up = prepacked.product(mlp.gate_proj, mlp.up_proj, dtype=dtype)
        self.down, self.activation = prepacked.product(mlp.down_proj, dtype=dtype), mlp.act_fn.forward
        self.gains = layer.input_layernorm.weight, layer.post_attention_layernorm.weight
        self.n_queries, self.n_keys = config.num_attention_heads, config.num_key_value_heads
        self.head_size, self.scale, self.eps = attention.head_dim, attention.scaling, config.rms_norm_eps
        self.head_gains_AD = None
        if hasattr(attention, "q_norm"):
            gains = [attention.q_norm.weight] * self.n_queries + [attention.k_norm.weight] * self.n_keys
            self.head_gains_AD = torch.stack(gains)

    def attend(self, x_BH: Tensor, cos_B1D: Tensor, sin_B1D: Tensor, mask_B11K: Tensor, cached: Any) -> Tensor:
        rows, size = len(x_BH), self.head_size
        heads_BAD = self.qkv(self._norm(x_BH, self.gains[0])).view(rows, -1, size).to(x_BH.dtype)
        turned_BAD, value_BAD = heads_BAD.tensor_split([-self.n_keys], 1)
        if self.head_gains_AD is not None:
            turned_BAD = self._norm(turned_BAD, None) * self.head_gains_AD
        turned_BAD = torch.addcmul(turned_BAD * cos_B1D, turned_BAD.roll(size // 2, -1), sin_B1D)
        query_BAD, key_BAD = turned_BAD.tensor_split([self.n_queries], 1)
        keys, values = cached.update(key_BAD.unsqueeze(2), value_BAD.unsqueeze(2))
        # Heads that share their keys become further queries. A cache with a sliding window has only the last keys.
        queries, mask = query_BAD.view(rows, self.n_keys, -1, size), mask_B11K[..., -keys.shape[2] :]
        return self.out(scaled_dot_product_attention(queries, keys, values, mask, scale=self.scale).reshape(rows, -1))

    def feed_forward(self, x_BH: Tensor) -> Tensor:
        gate, up = self.gate_and_up(self._norm(x_BH, self.gains[1])).chunk(2, 1)
        return self.down(self.activation(gate).mul_(up))

    def _norm(self, x: Tensor, gain: Tensor | None) -> Tensor:
        return rms_norm(x, [x.shape[-1]], gain, self.eps)
