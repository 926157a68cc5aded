"""Each fast path of a GPU against transformers' own pass in float32, uncompiled and compiled, for several families.

Beside each error stands that of transformers' own pass in bfloat16. It fails where ours is much larger, or where a
fast path was lost.
"""

import copy
import random
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from rl4text.models.cuda import training
from rl4text.models.forward import fallbacks
from rl4text.models.forward.logprobs import token_logprobs
from rl4text.models.lm import LanguageModel
from rl4text.models.model import Model
from rl4text.models.rollouts import padded
from rl4text.models.settings import ModelSettings, Sampling
from rl4text.models.tokenizer import Vocabulary
from rl4text.models.weights.load import load_model
from rl4text.sampling.builtin import BuiltinSampler
from rl4text.sampling.sampler import Request, SamplingParams

SIZES = {"vocab_size": 1000, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "eos_token_id": 0}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.08, "pad_token_id": 1}
WINDOW = {"head_dim": 64, "sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 8, "moe_intermediate_size": 64}
LORA = {"lora": {"r": 16, "init_lora_weights": False}}
HYBRID = {"head_dim": 64, "num_hidden_layers": 4, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
MAMBA = {"head_dim": 64, "layers_block_type": ["mamba", "attention"], "mamba_num_heads": 8, "ssm_state_size": 16}
SHARED_KEYS = WINDOW | {"layer_types": WINDOW["layer_types"] * 2, "num_hidden_layers": 4, "num_kv_shared_layers": 2}
SHARED_KEYS |= {"global_head_dim": 128, "vocab_size_per_layer_input": 1000, "hidden_size_per_layer_input": 16}
LONG_ROWS = "long rows, LoRA"
EAGER = {"args": {"attn_implementation": "eager"}}
"""In transformers 5.17, the default attention passes over a cap."""
FAMILIES: dict[str, tuple[str, dict[str, Any], dict[str, Any]]] = {
    "qwen3": ("qwen3", {"head_dim": 128}, {}),
    "qwen2, LoRA": ("qwen2", {}, LORA | {"gradient_checkpointing": True}),
    "llama, nf4": ("llama", {"num_key_value_heads": 4, "head_dim": 96}, LORA | {"quantize": "nf4"}),
    "gemma3, window": ("gemma3_text", WINDOW, {}),
    "gemma2, caps": ("gemma2", WINDOW | {"attn_logit_softcapping": 2.0}, EAGER),
    # With every expert in use, no rounding error changes which are chosen.
    "gpt-oss, sinks": ("gpt_oss", WINDOW | {"num_local_experts": 4, "num_experts_per_tok": 4}, {}),
    "qwen3, experts": ("qwen3_moe", EXPERTS, {}),
    "experts, LoRA": ("qwen3_moe", EXPERTS, LORA),
    "qwen3.5, hybrid": ("qwen3_5_text", HYBRID, {}),
    "hybrid mixture": ("qwen3_next", HYBRID | EXPERTS, LORA | {"gradient_checkpointing": True}),
    "nemotron-h": ("nemotron_h", MAMBA, {}),
    "gemma4, shared KV": ("gemma4_text", SHARED_KEYS, {}),
    LONG_ROWS: ("qwen2", {}, LORA | {"gradient_checkpointing": "offload"}),
}
TOLERANCE = 3
"""Times the error of transformers' own pass in bfloat16."""

Row = tuple[list[int], list[int]]


def sample(lm: LanguageModel, n_prompts: int, longest: int, start: int = 0) -> tuple[list[Row], Tensor]:
    """Samples groups of 4, of which not all fit in the batch at once. Each prompt has `start` more tokens."""
    draw, endless = random.Random(0), Vocabulary(None, 990, 0, frozenset(), frozenset())
    params = SamplingParams(Sampling(max_batch=3 * n_prompts, temperature=1), endless)
    prompts = [draw.choices(range(2, 990), k=start + draw.randint(2, longest)) for _ in range(n_prompts)] * 4
    requests = [Request(prompt, draw.randint(1, longest), seed, params) for seed, prompt in enumerate(prompts)]
    turns = BuiltinSampler(Model(lm)).sample(requests)
    rows = [(prompt, list(turn.tokens)) for prompt, turn in zip(prompts, turns, strict=True)]
    return rows, torch.cat([turn.columns["logp"] for turn in turns]).to(lm.device)


def gradient(net: Any, logp_N: Tensor) -> Tensor:
    weights_N = torch.arange(len(logp_N), device=logp_N.device).sin()
    trained = [weight for weight in net.parameters() if weight.requires_grad]
    return torch.cat([part.flatten().float() for part in torch.autograd.grad(logp_N @ weights_N, trained)])


def by_our_pass(lm: LanguageModel, rows: list[Row]) -> tuple[Tensor, Tensor]:
    prompts, turns = zip(*rows, strict=True)
    tokens_BT = padded(turns, torch.long).to(lm.device)
    wanted_BT = np.arange(tokens_BT.shape[1]) < np.array([[len(turn)] for turn in turns])
    logp_N, _ = token_logprobs(lm, lm.states(prompts, tokens_BT, wanted_BT), tokens_BT[wanted_BT], 1.0)
    return logp_N.detach(), gradient(lm, logp_N)


def by_whole_rows(net: Any, rows: list[Row]) -> tuple[Tensor, Tensor]:
    logps = []
    for prompt, turn in rows:
        ids_1L = torch.tensor([prompt + turn], device=net.device)
        logp_TV = net(input_ids=ids_1L[:, :-1]).logits[0, len(prompt) - 1 :].float().log_softmax(1)
        logps.append(logp_TV.gather(1, ids_1L[0, len(prompt) :, None])[:, 0])
    return (logp_N := torch.cat(logps)).detach(), gradient(net, logp_N)


def in_precision(net: Any, dtype: torch.dtype) -> Any:
    """A copy. RoPE's frequencies stay in float32, and a 4-bit base stays in 4 bits."""
    net = copy.deepcopy(net)
    for weight in net.parameters():
        weight.data = weight.data.to(dtype) if weight.is_floating_point() else weight.data
    for module in net.modules():
        if hasattr(module, "compute_dtype"):
            module.compute_dtype = dtype
    return net


def check_family(folder: Path, device: str, name: str) -> bool:
    model_type, sizes, keys = FAMILIES[name]
    torch.manual_seed(0)
    torch.compiler.reset()
    AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **SIZES | sizes)).save_pretrained(folder / name)
    lm = load_model(ModelSettings(name=folder / name, precision="bfloat16", **keys), torch.device(device))
    exact, halved = (in_precision(lm.net, dtype) for dtype in (torch.float32, torch.bfloat16))
    fallbacks.reported.clear()
    training.use_varlen(lm)
    agrees = lm.pages and lm.packs
    for lm.compiler.is_wanted in False, True:
        if lm.compiler.is_wanted:
            training.use_compiler(lm, 512)
        n_prompts, longest, start = (2, 12, 100) if device == "cpu" else (8, 300, 16_000)
        rows, sampled_N = sample(lm, 1, longest, start) if name == LONG_ROWS else sample(lm, n_prompts, longest)
        (logp_N, slopes), ours, theirs = by_whole_rows(exact, rows), by_our_pass(lm, rows), by_whole_rows(halved, rows)
        sampler, update, own = (float((one - logp_N).abs().mean()) for one in (sampled_N, ours[0], theirs[0]))
        ours_off, theirs_off = (float((one[1] - slopes).norm() / slopes.norm()) for one in (ours, theirs))
        agrees &= max(sampler, update) <= TOLERANCE * own and ours_off <= TOLERANCE * theirs_off
        print(
            f"  {name + ', compiled' * lm.compiler.is_wanted:26} log-probabilities: sampler {sampler:.4f}, "
            f"update {update:.4f} ({own:.4f}); gradient {ours_off:.1%} ({theirs_off:.1%})",
            flush=True,
        )
    return agrees and not fallbacks.reported
