"""TRL's side of `grpo-long-prompts`."""

import statistics
import tempfile
import time
from itertools import pairwise
from typing import Any

import datasets
import torch
import transformers
import trl
import workloads


class Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.ends.append(time.perf_counter())


def digits(completions: list[str], **_: Any) -> list[float]:
    return list(map(workloads.digits, completions))


if __name__ == "__main__":
    clock = Clock()
    with tempfile.TemporaryDirectory() as folder:
        sizes = {"per_device_train_batch_size": 8, "num_generations": 8, "max_completion_length": 64, "max_steps": 4}
        plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "shuffle_dataset": False, "beta": 0.0}
        quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True}
        trl.GRPOTrainer(
            transformers.AutoModelForCausalLM.from_pretrained(workloads.SMOL, dtype=torch.float32),
            digits,
            trl.GRPOConfig(folder, generation_kwargs={"min_new_tokens": 64}, **sizes, **plain, **quiet),
            datasets.Dataset.from_dict({"prompt": workloads.long_prompts()}),
            callbacks=[clock],
        ).train()
    print(f"median {statistics.median(end - start for start, end in pairwise(clock.ends)):.1f} s")
