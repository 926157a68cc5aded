"""rl4text's side of `training.py`: trains on one workload, and prints the medians of its iterations as JSON.

usage: workloads.py WORKLOAD
"""

import asyncio
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import public_data

Config = dict[str, Any]

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DISTILGPT2 = "distilbert/distilgpt2"
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def digits(completion: str) -> float:
    return sum(character.isdigit() for character in completion) / 64


async def remote_judge(completion: str) -> float:
    await asyncio.sleep(0.2)
    return 0.0


def long_prompts() -> list[str]:
    """Four texts of 512 tokens each."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    ids = tokenizer.encode(" ".join(public_data.gsm8k_questions()[:50]))
    return [tokenizer.decode(ids[start : start + 512]) for start in range(0, 4 * 512, 512)]


def ppo_sentiment(n_envs: int = 16, more_rewards: Sequence[Any] = (), iterations: int = 4) -> Config:
    classifier = {"id": "classifier", "args": {"model": SENTIMENT, "label": "POSITIVE", "device": "cpu"}}
    # Every prompt of 16 words or more is cut to exactly 16 tokens.
    texts = public_data.sst2_sentences()
    return {
        "model": {"name": DISTILGPT2, "critic": "separate", "precision": "float32", "device": "cpu"},
        "data": {"train": [text for text in texts if len(text.split()) >= 16], "truncation_side": "right"},
        "rewards": [classifier, *more_rewards],
        "env": {"n_envs": n_envs, "max_prompt_length": 16, "max_episode_length": 32},
        "sampling": {"min_new_tokens": 32, "max_batch": 16},
        "algorithm": {"id": "ppo", "minibatch_size": 4},
        "run": {"iterations": iterations},
    }


def ppo_of_size(n_envs: int, iterations: int) -> Config:
    config = ppo_sentiment(n_envs, iterations=iterations)
    return config | {"algorithm": config["algorithm"] | {"micro_batch_size": 4}}


def grpo_gsm8k() -> Config:
    return {
        "model": {"name": SMOL, "precision": "float32", "device": "cpu"},
        "data": {"train": public_data.GSM8K, "prompt": "question", "chat": True, "shuffle": False},
        "rewards": [digits],
        "env": {"n_envs": 16, "max_prompt_length": 512, "max_episode_length": 64},
        "algorithm": {"id": "grpo", "learning_rate": 1e-6},
        "run": {"iterations": 4},
    }


def grpo_long_prompts() -> Config:
    return grpo_gsm8k() | {
        "data": {"train": long_prompts(), "chat": False, "shuffle": False},
        "env": {"n_envs": 8, "max_prompt_length": 512, "max_episode_length": 64},
        "sampling": {"min_new_tokens": 64},
    }


WORKLOADS: dict[str, Callable[[], Config]] = {
    "ppo-sentiment": ppo_sentiment,
    "ppo-judge": lambda: ppo_sentiment(more_rewards=[remote_judge]),
    "ppo-16-envs": lambda: ppo_of_size(16, iterations=4),
    "ppo-160-envs": lambda: ppo_of_size(160, iterations=2),
    "grpo-gsm8k": grpo_gsm8k,
    "grpo-long-prompts": grpo_long_prompts,
}


def matrix_rate() -> float:
    """FLOPs a second in a large product."""
    import torch

    matrix, start = torch.ones(2048, 2048), time.perf_counter()
    for _ in range(8):
        matrix @ matrix
    return 8 * 2 * 2048**3 / (time.perf_counter() - start)


def train(config: Config) -> dict[str, float]:
    """The rate of matrix products is measured between the iterations, as it drifts on a shared machine."""
    import rl4text

    rates = []

    def rate_meter() -> Any:
        from stable_baselines3.common.callbacks import BaseCallback

        class RateMeter(BaseCallback):
            def _on_rollout_start(self) -> None:
                rates.append(matrix_rate())

            def _on_step(self) -> bool:
                return True

        return RateMeter()

    with tempfile.TemporaryDirectory() as folder:
        rl4text.train(config | {"run": config["run"] | {"output": folder, "callbacks": [{"id": rate_meter}]}})
        lines = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()[1:]]
    if not all(line["grad_norm"] for line in lines):
        raise SystemExit("An iteration had no gradient, so it did less than the workload.")
    parts = ("iteration", "sample", "reward", "update")
    seconds = {part: statistics.median(line[f"time/{part}"] for line in lines) for part in parts}
    return seconds | {"flops": statistics.median(rates[1:])}


if __name__ == "__main__":
    print(json.dumps(train(WORKLOADS[sys.argv[1]]())))
