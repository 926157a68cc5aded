"""`curriculum`: how many completions GRPO spends on groups that do not vary, with and without `difficulty`.

A tiny model answers three kinds of prompt, mixed in one source with no labels. A warm start has taught it the easy
kind, and only the form of the others. The learnable kind wants one letter of eight, and each hard prompt its own five.
"""

import itertools
import json
import logging
import random
import statistics
import tempfile
from pathlib import Path
from typing import Any

import torch
import toy

import rl4text

LETTERS = toy.WORDS[4:]
SEEDS = 0, 1, 2
ORDERS = {"Shuffled": None, "`difficulty`": "difficulty"}


def rows(kind: str, rng: random.Random, *, guess: bool = False) -> list[dict[str, str]]:
    """16 of them. With `guess`, the answers that RL is to learn are random."""

    def row(first: str, second: str) -> dict[str, str]:
        prompt, answer = {
            "easy": (f"{first} {second} good", "good"),
            "learnable": (f"{first} good {second}", rng.choice(LETTERS) if guess else "c"),
            "hard": (f"{first} {second} bad", " ".join(rng.choices(LETTERS, k=5))),
        }[kind]
        return {"prompt": prompt, "ground_truth": f" {answer}"}

    return [row(*letters) for letters in itertools.product(LETTERS[:2], LETTERS)]


def mix(rng: random.Random, *, guess: bool = False) -> list[dict[str, str]]:
    return [row for kind in ("easy", "learnable", "hard") for row in rows(kind, rng, guess=guess)]


def is_right(completion: str, ground_truth: str) -> float:
    return float(completion.split() == ground_truth.split())


def train(model: Path, output: Path, iterations: int, seed: int = 0, **sections: Any) -> list[dict[str, Any]]:
    """Returns the run's metrics."""
    run = {"iterations": iterations, "seed": seed, "output": output, "eval_every": 0, "save_every": 0}
    rl4text.train(
        model={"name": str(model), "precision": "float32", "device": "cpu"},
        env={"n_envs": 64, "n_workers": 0, "max_prompt_length": 4, "max_episode_length": 6},
        run=run | {"tensorboard": False},
        **sections,
    )
    return [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]


def compare(folder: Path) -> None:
    torch.manual_seed(0)
    toy.write(folder, width=64)
    rng, warm = random.Random(0), folder / "warm"
    guesses = [row for _ in range(80) for row in mix(rng, guess=True)]
    train(folder / "toy", warm, 60, data={"train": guesses}, algorithm={"id": "sft", "learning_rate": 5e-3})
    data = {"train": mix(rng), "eval": rows("learnable", rng)}
    grpo = {"rewards": is_right, "algorithm": {"id": "grpo", "group_size": 8, "learning_rate": 2e-4}}
    grpo["eval"] = {"n": 8, "allow_trained": True}

    print("| Order | Seed | Completions in groups that do not vary | Learnable prompts right, before | After |")
    print("| --- | --- | --- | --- | --- |")
    for seed, (name, curriculum) in itertools.product(SEEDS, ORDERS.items()):
        output = folder / f"{curriculum}-{seed}"
        first, *steps = train(warm / "model", output, 30, seed, data=data | {"curriculum": curriculum}, **grpo)
        flat = statistics.fmean(step["reward/flat_groups"] for step in steps)
        print(f"| {name} | {seed} | {flat:.0%} | {first['eval/reward']:.0%} | {steps[-1]['eval/reward']:.0%} |")


if __name__ == "__main__":
    logging.disable(logging.WARNING)  # Many groups here are meant not to vary.
    with tempfile.TemporaryDirectory() as scratch:
        compare(Path(scratch))
