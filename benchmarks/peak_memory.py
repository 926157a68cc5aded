"""`--dry-run`'s estimate beside the measured peak of two iterations. It fails if they differ by over `TOLERANCE`.

usage: peak_memory.py [--size SIZE] [CASE...]
"""

import argparse
import gc
import multiprocessing
import sys
import tempfile
import threading
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil
import torch
from random_models import config_for, iterate, started, write_model

from rl4text.experiment.checks.peak_memory import MemoryEstimate, capacity_of
from rl4text.experiment.config.schema import Config

GRPO, PPO = {"id": "grpo", "group_size": 4}, {"id": "ppo", "n_epochs": 1, "kl_coef": 0, "minibatch_size": 1024}
CASES = {
    "whole": ({}, GRPO),
    "float32": ({"precision": "float32"}, GRPO),
    "lora": ({"lora": True}, GRPO),
    "critic": ({"critic": "separate"}, PPO),
    "reference": ({}, GRPO | {"kl_coef": 0.1}),
    "checkpointing": ({"gradient_checkpointing": True}, GRPO),
    "offload": ({"lora": True, "gradient_checkpointing": "offload"}, GRPO),
    "lora-qv": ({"lora": {"target_modules": ["q_proj", "v_proj"]}}, GRPO),
    "lora-checkpointing": ({"lora": True, "gradient_checkpointing": True}, GRPO),
    "nf4": ({"lora": True, "quantize": "nf4"}, GRPO),
}
SHAPES = {"30M": (8, 128, 48), "20M": (16, 32, 48), "0.5B": (16, 256, 64)}
"""For each size of model: the rows, and the tokens of a prompt and of a completion."""
TOLERANCE = {"cuda": 1 / 4, "cpu": 1 / 3}
"""On a CPU, gaps in the heap move an adapter's peak by a tenth from run to run."""


def two_iterations(config: Config) -> None:
    """The second has Adam's moments."""
    with started(config) as run:
        iterate(*run)
        iterate(*run)


def peak_on_gpu(config: Config) -> int:
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    two_iterations(config)
    return torch.cuda.max_memory_allocated() - before


def peak_on_cpu(config: Config, warm_up: Config) -> int:
    """In a new process: how far its resident memory grows, without mapped files."""

    def resident() -> int:
        memory = psutil.Process().memory_info()
        return memory.rss - memory.shared

    def watch() -> None:
        while not done.wait(0.005):
            seen.append(resident())

    two_iterations(warm_up)
    seen, done = [resident()], threading.Event()
    threading.Thread(target=watch, daemon=True).start()
    two_iterations(config)
    done.set()
    return max(seen) - seen[0]


def check(folder: Path, device: str, cases: Iterable[str] = CASES, size: str | None = None) -> bool:
    size = size or ("30M" if device == "cpu" else "0.5B")
    print(f"The estimate beside the peak, with {size} parameters on {device}:")
    processes, errors = multiprocessing.get_context("forkserver"), []
    processes.set_forkserver_preload(["rl4text.experiment.checks.peak_memory", "rl4text.training.loop", "peft"])
    for name in cases:
        keys, algorithm = CASES[name]
        model = {"device": device, "precision": "auto", **keys}
        config = config_for({"name": write_model(folder, size, device), **model}, algorithm, *SHAPES[size])
        if device == "cpu":
            warm_up = config_for({"name": write_model(folder, "tiny"), **model}, algorithm, 4, 4, 4)
            with ProcessPoolExecutor(1, processes) as process:
                peak = process.submit(peak_on_cpu, config, warm_up).result()
        else:
            peak = peak_on_gpu(config)
        estimate = MemoryEstimate(config, torch.device(device), capacity_of(torch.device(device))).peak
        errors.append(estimate / peak - 1)
        print(f"  {name:18} {estimate / 2**20:6.0f} MiB for {peak / 2**20:6.0f}: {errors[-1]:+.0%}", flush=True)
    return max(map(abs, errors)) <= TOLERANCE[torch.device(device).type]


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--size", choices=SHAPES)
    parser.add_argument("cases", nargs="*", default=CASES)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(not check(Path(temporary), "cpu", arguments.cases, arguments.size))
