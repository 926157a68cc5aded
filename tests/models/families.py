"""Tiny random models of the families whose layers have a recurrent state, or share their keys."""

import torch
import transformers as hf

from tests.models.test_architectures import MAMBA, TEXT

_DELTA = {"layer_types": ["linear_attention", "full_attention", "linear_attention"], "num_hidden_layers": 3}
_DELTA |= {"linear_key_head_dim": 8, "linear_value_head_dim": 4, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}

FAMILIES = {
    "qwen3_5_text": _DELTA,
    "qwen3_next": {**_DELTA, **_EXPERTS, "num_experts": 4, "shared_expert_intermediate_size": 16},
    "lfm2": {"layer_types": ["conv", "full_attention", "conv"], "num_hidden_layers": 3},
    "nemotron_h": {"layers_block_type": ["mamba", "attention", "mlp", "mamba"], "num_hidden_layers": 4}
    | {"mamba_num_heads": 4, "mamba_head_dim": 8, "ssm_state_size": 4, "n_groups": 2, "chunk_size": 8},
    "falcon_h1": {**MAMBA, "mamba_d_ssm": 64},
    "gemma4_text": {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_hidden_layers": 4}
    | {"num_kv_shared_layers": 2, "sliding_window": 5, "head_dim": 8, "global_head_dim": 16}
    | {"vocab_size_per_layer_input": TEXT["vocab_size"], "hidden_size_per_layer_input": 8},
}


def family(model_type, **keys):
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(model_type, **TEXT | FAMILIES.get(model_type, {}) | keys)
    return with_lasting_states(hf.AutoModelForCausalLM.from_config(config).eval())


@torch.no_grad()
def with_lasting_states(net):
    """Its states fade slowly and its convolutions weigh much, so that a wrong state shows."""
    for name, weight in net.named_parameters():
        if name.endswith("A_log"):
            weight.uniform_(-4, -2)
        elif name.endswith("dt_bias") or weight.shape[1:2] == (1,):
            weight.normal_(0, 0.5)
    return net
