"""Each feature through each interface, beside TRL or plain transformers where they do the same.

    python benchmarks/features.py [--size small|large] [FEATURE ...]

A time is that of a whole process, as a user waits for it: imports, loading and saving count. `small` has a tiny random
model, and `large` SmolLM2-135M-Instruct, both in float32 on the CPU. The scripts that users would write are in
feature_scripts.py.
"""

import argparse
import contextlib
import json
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from measure import machine
from pairs import WORDS

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Size(NamedTuple):
    model: str
    prompts: int
    """In the training file."""
    held_out: int
    scored: int
    transcript_words: int
    reported_steps: int
    images: int


SIZES = {"small": Size("./tiny", 100, 8, 100, 500, 2, 1), "large": Size(SMOL, 100_000, 96, 20_000, 2000, 300, 3)}
Sides = Iterator[tuple[str, list[str]]]
"""Python's arguments for each way to do the job. One without a name prepares for the others, and is not timed."""


def command(*arguments: str) -> list[str]:
    return ["-m", "rl4text", *arguments]


def script(name: str) -> list[str]:
    return [str(Path(__file__).resolve().with_name("feature_scripts.py")), name]


def start(size: Size) -> Sides:
    """One iteration of GRPO, of 8 completions of 16 tokens, and the model saved."""
    yield "command", command("train", "grpo.yaml", "run.output=run")
    yield "rl4text.train", script("train")
    yield "Learner", script("learner")
    yield "SB3", script("sb3")
    yield "TRL", script("trl_grpo")


def dry_run(size: Size) -> Sides:
    yield "command", command("train", "grpo.yaml", "--dry-run")


def resume(size: Size) -> Sides:
    """From a checkpoint, with the optimiser's state, through one more iteration and its checkpoint."""
    yield "", command("train", "grpo.yaml", "run.output=run")
    yield "command", command("train", "grpo.yaml", "run.output=run", "--resume", "run.iterations=2")
    yield "", script("trl_grpo")
    yield "TRL", script("trl_resume")


def evaluate(size: Size) -> Sides:
    yield "command", command("eval", "grpo.yaml", "data.eval=held_out.jsonl")
    yield "rl4text.evaluate", script("evaluate")
    yield "transformers", script("transformers_generate")


def generate(size: Size) -> Sides:
    prompts = [json.loads(line)["prompt"][0]["content"] for line in Path("held_out.jsonl").read_text().splitlines()]
    yield "command", command("generate", size.model, *prompts, "env.max_episode_length=16", "model.precision=float32")
    yield "Learner", script("learner_sample")
    yield "transformers", script("transformers_generate")


def score(size: Size) -> Sides:
    yield "command", command("score", "answers.jsonl", "--reward", "math")
    yield "RewardPool", script("reward_pool")
    yield "TRL", script("trl_score")


def export(size: Size) -> Sides:
    """An adapter merged into its base."""
    yield "", command("train", "grpo.yaml", "model.lora=true", "run.output=lora")
    yield "command", command("export", "lora", "exported", "--step", "last")
    yield "peft", script("peft_merge")


def sweep(size: Size) -> Sides:
    """Two of the runs of `start`, and their report."""
    yield "command", command("sweep", "grpo.yaml", "--seeds", "2", "run.output=sweep")


def report(size: Size) -> Sides:
    """Of a tiny model's run, with 64 completions a step."""
    keys = "model.name=./tiny", "env.n_envs=64", "env.max_episode_length=4", f"run.iterations={size.reported_steps}"
    yield "", command("train", "grpo.yaml", *keys, "run.output=long")
    yield "command", command("report", "long")


def sft(size: Size) -> Sides:
    """One step on two transcripts of unequal length, and the model saved."""
    yield "command", command("train", "sft.yaml")
    yield "TRL", script("trl_sft")


def images(size: Size) -> Sides:
    """One iteration of GRPO on SmolVLM-256M-Instruct, with 4 completions for each image."""
    yield "command", command("train", "images.yaml")
    yield "TRL", script("trl_images")


FEATURES = {
    f.__name__: f for f in (start, dry_run, resume, evaluate, generate, score, export, sweep, report, sft, images)
}


def write_tiny_model() -> None:
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 1, "num_key_value_heads": 1}
    config = AutoConfig.from_pretrained(SMOL, num_hidden_layers=2, dtype="float32", **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained("tiny")
    AutoTokenizer.from_pretrained(SMOL).save_pretrained("tiny")


def write_rows(name: str, rows: Iterable[dict[str, Any]]) -> None:
    Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_inputs(size: Size) -> None:
    from PIL import Image

    rng = random.Random(0)

    def message(role: str, n_words: int) -> dict[str, str]:
        return {"role": role, "content": " ".join(rng.choices(WORDS, k=n_words))}

    def transcript(n_words: int) -> dict[str, Any]:
        return {"messages": [message(role, n_words // 20) for role in ["user", "assistant"] * 10]}

    write_tiny_model()
    write_rows("prompts", ({"prompt": [message("user", rng.randint(10, 40))]} for _ in range(size.prompts)))
    write_rows("held_out", ({"prompt": [message("user", rng.randint(10, 40))]} for _ in range(size.held_out)))
    write_rows("transcripts", map(transcript, [size.transcript_words, size.transcript_words // 3]))
    halves = [(n, rng.choice([n, n + 1])) for n in range(size.scored)]
    write_rows(
        "answers", ({"input": "?", "output": f"So \\boxed{{\\frac{{{a}}}{{2}}}}", "gts": f"{b / 2}"} for a, b in halves)
    )
    write_rows("images", ({"prompt": [message("user", 10)], "images": [f"{n}.png"]} for n in range(size.images)))
    for n in range(size.images):
        Image.frombytes("RGB", (256, 256), rng.randbytes(3 * 256 * 256)).save(f"{n}.png")

    model = {"name": size.model, "precision": "float32", "device": "cpu"}
    vision = model | {"name": "HuggingFaceTB/SmolVLM-256M-Instruct", "processor_args": {"do_image_splitting": False}}
    grpo = {"model": model, "algorithm": "grpo", "run": {"iterations": 1}}
    grpo |= {"rewards": [f"{Path(__file__).resolve().with_name('feature_scripts.py')}:letters"]}
    configs = {
        "grpo": grpo
        | {"data": {"train": "prompts.jsonl", "eval_size": None}, "env": {"n_envs": 8, "max_episode_length": 16}},
        "sft": grpo | {"rewards": [], "algorithm": "sft", "data": {"train": "transcripts.jsonl"}, "env": {"n_envs": 2}},
        "images": grpo
        | {"model": vision, "algorithm": {"id": "grpo", "group_size": 4}, "data": {"train": "images.jsonl"}}
        | {"env": {"n_envs": 4 * size.images, "max_episode_length": 16}},
    }
    for name, config in configs.items():
        Path(f"{name}.yaml").write_text(json.dumps(config))


def seconds(arguments: list[str]) -> float:
    began = time.perf_counter()
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, stdin=subprocess.DEVNULL)
    if done.returncode:
        print(f"{arguments[:6]} failed:\n{done.stderr[-2000:]}", file=sys.stderr)
        return float("nan")
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("features", nargs="*", metavar="FEATURE", default=list(FEATURES), help=", ".join(FEATURES))
    parser.add_argument("--size", choices=SIZES, help="default: both")
    options = parser.parse_args()
    print(machine())
    for size in [options.size] if options.size else SIZES:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            write_inputs(SIZES[size])
            inputs = set(Path().iterdir())
            for feature in options.features:
                times = [(side, seconds(arguments)) for side, arguments in FEATURES[feature](SIZES[size])]
                print(f"{feature}, {size}:", ", ".join(f"{side} {t:.1f} s" for side, t in times if side), flush=True)
                for output in set(Path().iterdir()) - inputs:
                    shutil.rmtree(output)


if __name__ == "__main__":
    main()
