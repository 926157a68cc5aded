"""TRL's side of a workload of `training.py`. It prints the median seconds of a step.

usage: trl_grpo.py grpo-gsm8k | grpo-long-prompts
"""

import statistics
import sys
import tempfile
import time
from itertools import pairwise
from typing import Any

import datasets
import public_data
import torch
import transformers
import trl
import workloads


class Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.ends.append(time.perf_counter())


def digits(completions: list[Any], **_: Any) -> list[float]:
    return [workloads.digits(one if isinstance(one, str) else one[0]["content"]) for one in completions]


def median_step(prompts: list[Any], **settings: Any) -> float:
    clock = Clock()
    with tempfile.TemporaryDirectory() as folder:
        sizes = {"num_generations": 8, "max_completion_length": 64, "max_steps": 4}
        plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "shuffle_dataset": False, "beta": 0.0}
        quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True}
        trl.GRPOTrainer(
            transformers.AutoModelForCausalLM.from_pretrained(workloads.SMOL, dtype=torch.float32),
            digits,
            trl.GRPOConfig(folder, **settings, **sizes, **plain, **quiet),
            datasets.Dataset.from_dict({"prompt": prompts}),
            callbacks=[clock],
        ).train()
    return statistics.median(end - start for start, end in pairwise(clock.ends))


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["grpo-gsm8k"]:
            chats = [[{"role": "user", "content": question}] for question in public_data.gsm8k_questions()[:8]]
            print(median_step(chats, per_device_train_batch_size=16))
        case ["grpo-long-prompts"]:
            exact = {"min_new_tokens": 64}
            print(median_step(workloads.long_prompts(), per_device_train_batch_size=8, generation_kwargs=exact))
        case _:
            raise SystemExit(__doc__)
