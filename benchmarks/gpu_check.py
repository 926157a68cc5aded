"""What a CPU cannot show: results in bfloat16 on a GPU, the estimate of memory there, and the speed.

usage: gpu_check.py [DEVICE]

On `cpu` the same checks run at a tiny size. Each part runs even if one before it fails.
"""

import functools
import gc
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import peak_memory
import torch
from random_models import POSITION, config_for, evenness, iterate, started, text, write_model
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from rl4text.algorithms.registry import BUILT_IN
from rl4text.errors import UsageError
from rl4text.experiment.peak_memory import MemoryEstimate, capacity_of
from rl4text.models.devices import choose_device
from rl4text.training.batches import Batch
from rl4text.training.loop import Loop

VARIANTS = {
    "ppo, separate critic": ("ppo", {"critic": "separate", "gradient_checkpointing": True}),
    "grpo, LoRA": ("grpo", {"lora": True}),
    "grpo, nf4": ("grpo", {"lora": True, "quantize": "nf4"}),
}
GRADIENT_TOLERANCE, LOGP_TOLERANCE = 0.1, 0.05
GROUP_SIZE = 4


def gradient(loop: Loop, batch: Batch) -> Tensor:
    """Of the iteration's one step, before clipping."""
    found: list[Tensor] = []

    def keep(*_: object) -> None:
        found.extend(w.grad.flatten().to("cpu", copy=True) for w in loop.policy.parameters() if w.grad is not None)

    with loop.policy.optimizer.register_step_pre_hook(keep):
        loop.learn(batch, POSITION)
    return torch.cat(found)


def check_algorithm(folder: Path, device: str, name: str, id: str, keys: dict[str, Any]) -> bool:
    """The device samples, and both learn from that."""
    other = write_model(folder, "tiny", seed=1)
    wanted = {"group_size": GROUP_SIZE, "kl_coef": 0.05, "teacher": {"name": other, "tokenizer": f"{other}/tokenizer"}}
    algorithm = {key: value for key, value in wanted.items() if key in BUILT_IN[id].key_names()}
    algorithm |= {"id": id, "n_epochs": 1, "minibatch_size": 16, "max_grad_norm": None}
    model = {"name": write_model(folder, "tiny"), **keys}
    there, here = (
        config_for(model | {"device": where, "precision": precision}, algorithm, 16, 8, 16)
        for where, precision in [(device, "bfloat16"), ("cpu", "float32")]
    )
    with started(there) as (loop, batches), started(here) as (on_cpu, _):
        batch, logp_error = batches.next(0, POSITION), 0.0
        if (sampled_BT := batch.kept.sampler_logp_BT) is not None:
            logp_error = (sampled_BT - on_cpu.passes.logprobs(on_cpu.policy, batch.kept)).abs().max().item()
        found, expected = gradient(loop, batch), gradient(on_cpu, batch)
    error = ((found - expected).norm() / expected.norm()).item()
    sampler = "" if sampled_BT is None else f", the sampler's log-probabilities by {logp_error:.3f}"
    print(f"  {name:21} the gradient differs by {error:.1%}{sampler}", flush=True)
    return error <= GRADIENT_TOLERANCE and logp_error <= LOGP_TOLERANCE


def check_algorithms(folder: Path, device: str) -> bool:
    print(f"An iteration in bfloat16 on {device}, against float32 on the CPU:")
    cases = {id: (id, {}) for id in BUILT_IN} | VARIANTS
    results = [passes(check_algorithm, folder, device, name, *case) for name, case in cases.items()]
    return all(results)


def plain_grpo(name: str, device: str, rows: int, prompt: int, completion: int) -> Callable[[], None]:
    """An iteration as one would write it with `generate`, in the same precision: a pass for each group."""
    net = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    tokenizer = AutoTokenizer.from_pretrained(f"{name}/tokenizer")
    optimizer = torch.optim.AdamW(net.parameters(), 1e-5, fused=True)
    prompts_BP = torch.tensor([tokenizer.encode(text(prompt, row // GROUP_SIZE)) for row in range(rows)], device=device)
    settings = {"do_sample": True, "top_k": 0, "min_new_tokens": completion, "max_new_tokens": completion}

    def iteration() -> None:
        with torch.autocast(net.device.type, torch.bfloat16):
            ids_BL = net.generate(prompts_BP, attention_mask=torch.ones_like(prompts_BP), **settings)
        for group_GL in ids_BL.split(GROUP_SIZE):
            tokens_GT = group_GL[:, prompt:]
            rewards_G = torch.tensor([evenness(each) for each in tokenizer.batch_decode(tokens_GT)], device=device)
            advantages_G = (rewards_G - rewards_G.mean()) / (rewards_G.std() + 1e-4)
            with torch.autocast(net.device.type, torch.bfloat16):
                logits_GTV = net(group_GL[:, :-1], logits_to_keep=completion, use_cache=False).logits
            logp_GT = logits_GTV.float().log_softmax(2).gather(2, tokens_GT[..., None])[..., 0]
            (-(logp_GT.mean(1) * advantages_G).sum() / rows).backward()
        torch.nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return iteration


def seconds(iteration: Callable[[], None], device: str) -> float:
    """The better of two, after one to warm up."""
    times = []
    for _ in range(3):
        start = time.perf_counter()
        iteration()
        torch.ones(1, device=device).item()  # Waits for the device.
        times.append(time.perf_counter() - start)
    return min(times[1:])


def time_grpo(folder: Path, device: str) -> bool:
    sizes, shape = (["tiny"], (8, 8, 16)) if device == "cpu" else (["0.5B", "1.5B"], (32, 128, 128))
    print("An iteration of GRPO, with {} completions, prompts of {} tokens, and {} new ones:".format(*shape))
    for size in sizes:
        model = {"name": write_model(folder, size, device), "device": device, "precision": "bfloat16"}
        config = config_for(model, {"id": "grpo", "group_size": GROUP_SIZE}, *shape)
        if 1.15 * MemoryEstimate(config, torch.device(device)).peak > capacity_of(torch.device(device)):
            print(f"  {size}: left out, as its whole weights cannot be trained in this device's memory")
            continue
        gc.collect()
        with started(config) as run:
            ours = seconds(functools.partial(iterate, *run), device)
        del run
        gc.collect()
        plain = seconds(plain_grpo(model["name"], device, *shape), device)
        print(f"  {size}: {ours:.2f} s, and {plain:.2f} s with generate: {plain / ours:.1f} times as fast", flush=True)
    return True


def passes(check: Callable[..., bool], *arguments: object) -> bool:
    try:
        return check(*arguments)
    except Exception:
        traceback.print_exc()
        return False


def main(device: str = "cuda") -> str | None:
    """What failed, if anything."""
    try:
        choose_device(device)
    except UsageError as error:
        return f"{error}\nTo try these checks without a GPU: make gpu-check DEVICE=cpu"
    print(f"torch {torch.__version__} on", "a CPU" if device == "cpu" else torch.cuda.get_device_name(device))
    checks = {"algorithms": check_algorithms, "memory": peak_memory.check, "speed": time_grpo}
    with tempfile.TemporaryDirectory() as folder:
        failed = [name for name, check in checks.items() if not passes(check, Path(folder), device)]
    return f"Failed: {', '.join(failed)}" if failed else None


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
