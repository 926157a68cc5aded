"""What a CPU cannot show: the fast paths' results on a GPU, the estimate of memory there, and the speed.

usage: gpu_check.py [DEVICE] [paths | algorithms | memory | speed] ...

On `cpu` the same checks run at a tiny size, with the tests' stand-ins for graphs and kernels. Each part runs even if
one before it fails. A fast path that is lost is a failure.
"""

import contextlib
import importlib.util
import os
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gpu_paths
import gpu_workloads
import peak_memory
import torch
from measure import use_test_helpers
from random_models import POSITION, config_for, started, write_model
from torch import Tensor

from rl4text.algorithms.registry import BUILT_IN
from rl4text.errors import UsageError
from rl4text.experiment.checks.peak_memory import capacity_of
from rl4text.models.forward import fallbacks
from rl4text.models.weights.devices import choose_device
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
        found.extend(
            w.grad.flatten().to("cpu", copy=True) for w in loop.learner.policy.parameters() if w.grad is not None
        )

    with loop.learner.policy.optimizer.register_step_pre_hook(keep):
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
            logp_error = (sampled_BT - on_cpu.learner.logprobs(batch.kept)).abs().max().item()
        found, expected = gradient(loop, batch), gradient(on_cpu, batch)
    error = ((found - expected).norm() / expected.norm()).item()
    sampler = "" if sampled_BT is None else f", the sampler's log-probabilities by {logp_error:.3f}"
    print(f"  {name:21} the gradient differs by {error:.1%}{sampler}", flush=True)
    return error <= GRADIENT_TOLERANCE and logp_error <= LOGP_TOLERANCE


def check_algorithms(folder: Path, device: str) -> bool:
    print(f"An iteration in bfloat16 on {device}, against float32 on the CPU:", flush=True)
    cases = {id: (id, {}) for id in BUILT_IN} | VARIANTS
    fallbacks.reported.clear()
    results = [passes(check_algorithm, folder, device, name, *case) for name, case in cases.items()]
    return all(results) and not fallbacks.reported


def check_paths(folder: Path, device: str) -> bool:
    print("Mean errors against float32, with those of transformers' own bfloat16 in brackets:", flush=True)
    with stand_ins() if device == "cpu" else contextlib.nullcontext():
        results = [passes(gpu_paths.check_family, folder, device, name) for name in gpu_paths.FAMILIES]
    return all(results)


def stand_ins() -> contextlib.AbstractContextManager[object]:
    use_test_helpers()
    from tests import fake_cuda

    return fake_cuda.gpu(recorded=False)


def check_speed(folder: Path, device: str) -> bool:
    """Each side of each workload runs in a process of its own."""
    print("Seconds an iteration:", flush=True)
    torch.cuda.empty_cache()
    variables, statuses = os.environ | {"RL4TEXT_MODELS": str(folder)}, []
    if device.startswith("cuda:"):
        variables["CUDA_VISIBLE_DEVICES"] = device.removeprefix("cuda:")
    elif device == "cpu":
        variables["CUDA_VISIBLE_DEVICES"] = ""
    workloads = {n: w for n, w in gpu_workloads.WORKLOADS.items() if n.startswith("tiny" if device == "cpu" else "gpu")}
    for name, work in workloads.items():
        if capacity_of(torch.device(device)) < work.least_gib * 2**30:
            print(f"  {name}: left out, as it needs {work.least_gib} GiB", flush=True)
            continue
        with_trl = work.algorithm == "grpo" and importlib.util.find_spec("trl") is not None
        for side in ["rl4text", "trl"] if with_trl else ["rl4text"]:
            status = subprocess.call([sys.executable, gpu_workloads.__file__, name, side], env=variables)
            statuses += [status] if side == "rl4text" else []
    return not any(statuses)


def passes(check: Callable[..., bool], *arguments: object) -> bool:
    try:
        return check(*arguments)
    except Exception:
        traceback.print_exc()
        return False


def main(device: str = "cuda", *parts: str) -> str | None:
    """What failed, if anything."""
    checks = {"paths": check_paths, "algorithms": check_algorithms, "memory": peak_memory.check, "speed": check_speed}
    if not set(parts) <= set(checks):
        return __doc__
    try:
        choose_device(device)
    except UsageError as error:
        return f"{error}\nTo try these checks without a GPU: make gpu-check DEVICE=cpu"
    print(f"torch {torch.__version__} on", "a CPU" if device == "cpu" else torch.cuda.get_device_name(device))
    with tempfile.TemporaryDirectory() as folder:
        failed = [name for name in parts or checks if not passes(checks[name], Path(folder), device)]
    return f"Failed: {', '.join(failed)}" if failed else None


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
