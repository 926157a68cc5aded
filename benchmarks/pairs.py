"""A step of `dpo` and of `reward_model` beside TRL's, in float32, with prompts as long as the answers.

    python benchmarks/pairs.py [--model NAME] [--pairs 4] [--words 128] [--steps 6]

Each side has a process of its own. Ours tokenises during its steps, and TRL before them.
"""

import argparse
import random
import statistics
import sys
import tempfile
import time
from itertools import pairwise
from typing import Any

import measure

WORDS = "the of and to in is it that was for on are with as at be this have from or one had by but not".split()  # noqa: SIM905


def rows(options: argparse.Namespace) -> list[dict[str, str]]:
    """Each of these words is one token."""
    rng = random.Random(0)
    return [
        {key: " ".join(["", *rng.choices(WORDS, k=options.words)]) for key in ("prompt", "chosen", "rejected")}
        for _ in range(options.pairs * (options.steps + 2))
    ]


def ours(id: str, options: argparse.Namespace, folder: str, times: list[float]) -> None:
    from stable_baselines3.common.callbacks import BaseCallback

    import rl4text

    class Clock(BaseCallback):
        def _on_rollout_start(self) -> None:
            times.append(time.perf_counter())

        def _on_step(self) -> bool:
            return True

    limits = dict.fromkeys(["max_prompt_length", "max_episode_length"], options.words + 2)
    quiet = {"save_every": 0, "tensorboard": False}
    rl4text.train(
        model={"name": options.model, "precision": "float32", "device": "cpu"},
        data={"train": rows(options), "chat": False, "shuffle": False},
        env={"n_envs": 2 * options.pairs, "n_workers": 0, **limits},
        algorithm=id,
        run={"iterations": options.steps + 2, "output": folder, "callbacks": [Clock()], **quiet},
    )
    del times[0]  # So that the first step is left out, as it is of TRL's.


def theirs(id: str, options: argparse.Namespace, folder: str, times: list[float]) -> None:
    import datasets
    import transformers
    import trl

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            times.append(time.perf_counter())

    kind, config = (trl.DPOTrainer, trl.DPOConfig) if id == "dpo" else (trl.RewardTrainer, trl.RewardConfig)
    sizes = {"per_device_train_batch_size": options.pairs, "max_steps": options.steps + 1, "max_length": None}
    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "model_init_kwargs": {"dtype": "float32"}}
    settings = config(folder, report_to=[], save_strategy="no", disable_tqdm=True, **sizes, **plain)
    data = datasets.Dataset.from_list(rows(options))
    kind(options.model, args=settings, train_dataset=data, callbacks=[Clock()]).train()


def one_side(options: argparse.Namespace) -> None:
    (side, id), times = options.only, list[float]()
    with tempfile.TemporaryDirectory() as folder:
        (ours if side == "rl4text" else theirs)(id, options, folder, times)
    print(statistics.median(end - start for start, end in pairwise(times)))


def both_sides() -> None:
    print(f"{measure.machine()}\n\n| Median step | rl4text | TRL | Ratio |\n| --- | --- | --- | --- |")
    for id in "dpo", "reward_model":
        runs = [measure.run(*sys.argv, "--only", side, id) for side in ("rl4text", "trl")]
        seconds = [float(output.split()[-1]) for output, _ in runs]
        cells = " | ".join(f"{step:.3g} s, {peak:.1f} GiB" for step, (_, peak) in zip(seconds, runs, strict=True))
        print(f"| `{id}` | {cells} | {seconds[1] / seconds[0]:.2f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--pairs", type=int, default=4, help="in a step")
    parser.add_argument("--words", type=int, default=128, help="in the prompt, and in each answer")
    parser.add_argument("--steps", type=int, default=6, help="that are timed")
    parser.add_argument("--only", nargs=2, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.only:
        one_side(given)
    else:
        both_sides()
