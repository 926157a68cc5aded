"""A mixture of 128 experts, with random weights.

usage: experts.py [--device DEVICE] moe-lora | replay

moe-lora  A step of decoding under `lora: true` against one with no adapter, and the bytes that a pass keeps for its
          backward pass. It fails above 1.3 times the step, or if four times the experts keep a tenth more for a token.
replay    `sampler/kl` in bfloat16, with and without `model.replay_experts` and `model.float32_head`.
"""

import argparse
import functools
import sys
from typing import Any

import torch
from measure import machine, rates
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

from rl4text.agents.trace import Call, Trace, to_rollouts
from rl4text.algorithms.losses import kl_estimate
from rl4text.models.model import Policy
from rl4text.models.rollouts import Rollouts
from rl4text.models.settings import ModelSettings, Sampling
from rl4text.sampling.builtin import BuiltinSampler
from rl4text.sampling.sampler import Request, SamplingParams
from rl4text.types import Completion, Sample

N_WORDS, N_ROWS, PROMPT, COMPLETION = 1024, 16, 8, 32
MOST_SLOWER, MOST_MORE_KEPT = 1.3, 1.1


def policy_of(device: str, *, width: int, n_layers: int, n_experts: int = 128, seed: int = 0, **keys: Any) -> Policy:
    """Returns a model with the proportions of Qwen3-30B-A3B, whose layers and logits have a spread of about 1."""
    experts = {"num_experts": n_experts, "num_experts_per_tok": 8, "moe_intermediate_size": width * 3 // 8}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 1, "head_dim": width // 4}
    sizes = {"vocab_size": N_WORDS, "hidden_size": width, "num_hidden_layers": n_layers, "norm_topk_prob": True}
    torch.manual_seed(seed)
    net = AutoModelForCausalLM.from_config(Qwen3MoeConfig(**sizes, **heads, **experts, initializer_range=width**-0.5))
    if keys["precision"] == "bfloat16":  # As a base is loaded.
        net.bfloat16()
    settings = ModelSettings(name=net, device=device, compile=False, **keys)
    return Policy(settings, Sampling(), N_WORDS, (PROMPT, 4 * COMPLETION), with_critic=False)


def sample(policy: Policy, sampler: BuiltinSampler, n_tokens: int = COMPLETION) -> Rollouts:
    params = SamplingParams(Sampling(min_new_tokens=n_tokens), policy.vocabulary)
    prompts = torch.randint(N_WORDS, (N_ROWS, PROMPT), generator=torch.Generator().manual_seed(0)).tolist()
    turns = sampler.sample([Request(prompt, n_tokens, seed, params) for seed, prompt in enumerate(prompts)])
    calls = (Call(None, prompt, turn) for prompt, turn in zip(prompts, turns, strict=True))
    return to_rollouts([[Trace([call], Completion(Sample(""), ""))] for call in calls]).to(policy.lm.device)


def kept_bytes(policy: Policy, rollouts: Rollouts) -> int:
    """Returns what a pass keeps for its backward pass, beside the weights."""
    kept = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        outputs = policy(rollouts)  # noqa: F841  Its graph keeps the addresses distinct.
    weights = {weight.untyped_storage().data_ptr() for weight in policy.parameters()}
    return sum(size for address, size in kept.items() if address not in weights)


def moe_lora(device: str) -> bool:
    sizes = {"width": 512, "precision": "float32"} if device == "cpu" else {"width": 2048, "precision": "bfloat16"}
    plain, adapted, fewer = (
        policy_of(device, n_layers=2, **sizes, **keys)  # type: ignore[arg-type]
        for keys in ({}, {"lora": True}, {"lora": True, "n_experts": 32})
    )

    def steps(policy: Policy, sampler: BuiltinSampler) -> int:
        return sample(policy, sampler).trained_BT.shape[1]

    without, with_lora = rates([functools.partial(steps, one, BuiltinSampler(one)) for one in (plain, adapted)], 5)
    print(f"A step of {N_ROWS} rows: {1000 / without:.1f} ms, and {1000 / with_lora:.1f} ms under LoRA.")
    print(f"That is {without / with_lora:.2f} times as long, on {machine() if device == 'cpu' else device}.")
    rollouts, by_token = sample(adapted, BuiltinSampler(adapted), 4), []
    for policy, n_experts in (fewer, 32), (adapted, 128):
        one, all_rows = kept_bytes(policy, rollouts.select([0])), kept_bytes(policy, rollouts)
        by_token.append((all_rows - one) / (N_ROWS - 1) / (PROMPT + 3))
        fixed, weights = one - by_token[-1] * (PROMPT + 3), sum(weight.nbytes for weight in policy.parameters())
        print(f"{n_experts} experts keep {by_token[-1] / 2**10:.0f} KiB a token, and {fixed / weights:.1%} of weights.")
    return without / with_lora <= MOST_SLOWER and by_token[1] / by_token[0] <= MOST_MORE_KEPT


@torch.no_grad()
def replay(device: str) -> bool:
    print(f"sampler/kl in millionths of a nat, over {N_ROWS * COMPLETION} tokens, for each of three models:")
    for replays, float32_head in (False, False), (True, False), (True, True):
        keys, found = {"precision": "bfloat16", "replay_experts": replays, "float32_head": float32_head}, []
        for seed in range(3):
            policy = policy_of(device, width=64, n_layers=6, seed=seed, **keys)  # type: ignore[arg-type]
            rollouts = sample(policy, BuiltinSampler(policy))
            found.append(kl_estimate(rollouts.logp_BT, policy(rollouts).logp_BT).mean())
        print(f"  replay_experts={replays!s:5} float32_head={float32_head!s:5}", *(f"{1e6 * kl:7.1f}" for kl in found))
    return True


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--device", default="cpu")
    parser.add_argument("workload", choices=["moe-lora", "replay"])
    arguments = parser.parse_args()
    sys.exit(not (moe_lora if arguments.workload == "moe-lora" else replay)(arguments.device))
