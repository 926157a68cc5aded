"""Checks that a config with only a model, data and rewards learns sums: by PPO and GRPO, whole and with LoRA.

The runs are kept in the given folder, and the script goes on from there if it is started again.
"""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
from pathlib import Path

CONFIG = """\
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {train: sums.jsonl, eval_size: 128}
rewards: [{id: math, args: {strict: false}}]
"""
CASES = {
    "ppo": [],
    "ppo-lora": ["model.lora=true"],
    "grpo": ["algorithm=grpo"],
    "grpo-lora": ["algorithm=grpo", "model.lora=true"],
}


def write_task(folder: Path) -> None:
    """Writes the config, and every sum of two numbers from 1 to 49."""
    folder.mkdir(parents=True, exist_ok=True)
    pairs = itertools.product(range(1, 50), repeat=2)
    rows = (json.dumps({"prompt": f"What is {a} + {b}?", "ground_truth": a + b}) for a, b in pairs)
    (folder / "sums.jsonl").write_text("\n".join(rows) + "\n")
    (folder / "sums.yaml").write_text(CONFIG)


def held_out_rewards(folder: Path, case: str, seed: int) -> tuple[float, float]:
    """Returns the held-out reward before training and after the last step."""
    run = folder / f"{case}-{seed}"
    if not (run / "finished").exists():
        keys = *CASES[case], f"run.seed={seed}", f"run.output={run}"
        command = sys.executable, "-m", "rl4text", "train", str(folder / "sums.yaml"), *keys, "--resume"
        subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
        (run / "finished").touch()
    first, *_, last = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return first["eval/reward"], last["eval/reward"]


def cell(values: tuple[float, ...]) -> str:
    return f"{statistics.fmean(values):.2f} ({', '.join(f'{value:.2f}' for value in values)})"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--seeds", type=int, default=3)
    arguments, all_improved = parser.parse_args(), True
    write_task(arguments.folder)
    print("| Case | Before | After |\n| --- | --- | --- |")
    for case in arguments.cases:
        results = [held_out_rewards(arguments.folder, case, seed) for seed in range(arguments.seeds)]
        all_improved &= all(after > before for before, after in results)
        print(f"| {case} | {' | '.join(map(cell, zip(*results, strict=True)))} |", flush=True)
    sys.exit(0 if all_improved else "A run did not improve its held-out reward.")
