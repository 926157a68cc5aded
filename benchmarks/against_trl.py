"""Held-out accuracy against seconds of training: GRPO on SmolLM2's sums, in rl4text and in TRL.

For one seed, both get the same prompts in the same order, the same reward function and the same settings, in float32 on
the CPU. The clock runs from the first step, and stops while one evaluator, the same for both, reads the weights.

Each run has a process of its own, and is added to the results file when it ends. Runs that the file already has are
skipped. Then the summary is printed, and the picture is drawn beside the file.
"""

import argparse
import contextlib
import json
import multiprocessing
import random
import re
import statistics
import tempfile
import time
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from measure import machine

from rl4text.support.imports import keep_tensorflow_out

Row = dict[str, Any]
Run = dict[str, Any]


class Settings(NamedTuple):
    """What all the runs in a results file share. Each is an option of the command."""

    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    largest: int = 49
    completions: int = 32
    group_size: int = 8
    max_tokens: int = 16
    learning_rate: float = 4e-6
    held_out: int = 128
    eval_every: int = 3


class Point(NamedTuple):
    step: int
    seconds: float
    accuracy: float


def sums(settings: Settings, seed: int) -> tuple[list[Row], list[Row]]:
    """The rows to train on, in the seed's order, and the held-out ones, which are the same for every seed."""
    pairs = [(a, b) for a in range(1, settings.largest + 1) for b in range(a, settings.largest + 1)]
    rng = random.Random(0)
    rng.shuffle(pairs)
    pairs = [rng.sample(pair, 2) for pair in pairs]  # Only one of a + b and b + a exists, so neither gives one away.
    rows = [{"prompt": [{"role": "user", "content": f"What is {a} + {b}?"}], "ground_truth": a + b} for a, b in pairs]
    train = rows[settings.held_out :]
    random.Random(seed).shuffle(train)
    return train, rows[: settings.held_out]


def is_right(completion: str, ground_truth: int) -> float:
    """Whether the last number is the sum."""
    return float(re.findall(r"\d+", completion)[-1:] == [str(ground_truth)])


class Evaluator:
    """Samples with plain transformers, in a model of its own, and leaves the trainer's random numbers as they were.

    It samples at temperature 1, as training does. Greedy accuracy jumps in the first steps, so it times little.
    """

    def __init__(self, settings: Settings, rows: Sequence[Row], seed: int) -> None:
        import torch
        import transformers

        self.rows, self.max_tokens, self.seed = rows, settings.max_tokens, seed
        self.model = transformers.AutoModelForCausalLM.from_pretrained(settings.model, dtype=torch.float32)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(settings.model)
        chats = [row["prompt"] for row in rows]
        prompts = self.tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
        # The system message is most of a prompt. It is computed once, so the padding goes after it.
        self.n_shared = n = next(i for i, ids in enumerate(zip(*prompts, strict=False)) if len(set(ids)) > 1)
        width = max(map(len, prompts))
        self.ids_BL = torch.tensor([ids[:n] + [0] * (width - len(ids)) + ids[n:] for ids in prompts])
        self.mask_BL = torch.tensor([[1] * n + [0] * (width - len(ids)) + [1] * (len(ids) - n) for ids in prompts])

    def completions(self) -> list[str]:
        import torch
        import transformers

        with torch.inference_mode(), torch.random.fork_rng([]):
            torch.manual_seed(self.seed)
            cache = transformers.DynamicCache(config=self.model.config)
            self.model(self.ids_BL[:1, : self.n_shared], cache=cache, use_cache=True)
            cache.batch_repeat_interleave(len(self.rows))
            sampling = {"do_sample": True, "top_k": 0, "max_new_tokens": self.max_tokens}
            ids_BL = self.model.generate(self.ids_BL, attention_mask=self.mask_BL, cache=cache, **sampling)
        return self.tokenizer.batch_decode(ids_BL[:, self.ids_BL.shape[1] :], skip_special_tokens=True)

    def accuracy(self, trained: Any) -> float:
        self.model.load_state_dict(trained.state_dict())
        texts = self.completions()
        return statistics.mean(is_right(text, row["ground_truth"]) for text, row in zip(texts, self.rows, strict=True))


class Clock:
    """Counts the seconds of training, and evaluates outside them."""

    def __init__(self, evaluator: Evaluator, steps: int, eval_every: int) -> None:
        self.evaluator, self.steps, self.eval_every = evaluator, steps, eval_every
        self.points: list[Point] = []
        self.step, self.seconds, self.since = -1, 0.0, 0.0

    def tick(self, model: Any) -> None:
        """To be called before the first step, and after each."""
        self.step += 1
        if self.step:
            self.seconds += time.perf_counter() - self.since
        if self.step % self.eval_every == 0 or self.step == self.steps:
            self.points.append(Point(self.step, round(self.seconds, 2), self.evaluator.accuracy(model)))
            print("  step {}: {:.0f} s, held-out accuracy {:.2f}".format(*self.points[-1]), flush=True)
        self.since = time.perf_counter()


def rl4text_sections(settings: Settings, rows: list[Row]) -> dict[str, Any]:
    return {
        "model": {"name": settings.model, "precision": "float32", "device": "cpu"},
        "data": {"train": rows, "shuffle": False},
        "env": {"n_envs": settings.completions, "max_episode_length": settings.max_tokens},
        "algorithm": {"id": "grpo", "group_size": settings.group_size, "learning_rate": settings.learning_rate},
    }


def train_rl4text(settings: Settings, rows: list[Row], seed: int, clock: Clock, folder: str) -> None:
    from stable_baselines3.common.callbacks import BaseCallback

    import rl4text

    class Finished(BaseException):
        """Ends the run at the start of one more iteration, so that saving the last checkpoint is not timed."""

    class Tick(BaseCallback):
        def _on_rollout_start(self) -> None:
            clock.tick(self.model.policy.lm.net)
            if clock.step == clock.steps:
                raise Finished

        def _on_step(self) -> bool:
            return True

    with contextlib.suppress(Finished):
        rl4text.train(
            **rl4text_sections(settings, rows),
            rewards=[is_right],
            run={
                "iterations": clock.steps + 1,
                "seed": seed,
                "output": folder,
                "eval_every": 0,
                "save_every": 0,
                "callbacks": [{"id": Tick}],
            },
        )


def trl_trainer(settings: Settings, rows: list[Row], seed: int, steps: int, folder: str) -> Any:
    import datasets
    import torch
    import transformers
    import trl

    def reward(completions: list[list[Row]], ground_truth: list[int], **_: Any) -> list[float]:
        return [is_right(turns[0]["content"], truth) for turns, truth in zip(completions, ground_truth, strict=True)]

    config = trl.GRPOConfig(
        folder,
        seed=seed,
        max_steps=steps,
        per_device_train_batch_size=settings.completions,
        num_generations=settings.group_size,
        max_completion_length=settings.max_tokens,
        learning_rate=settings.learning_rate,
        # Where TRL's defaults are not those of rl4text's `grpo`.
        lr_scheduler_type="constant",
        loss_type="grpo",
        shuffle_dataset=False,
        # Both of these would slow it down on a CPU.
        bf16=False,
        gradient_checkpointing=False,
        use_cpu=True,
        report_to=[],
        save_strategy="no",
        disable_tqdm=True,
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(settings.model, dtype=torch.float32)
    return trl.GRPOTrainer(model, reward, config, datasets.Dataset.from_list(rows))


def train_trl(settings: Settings, rows: list[Row], seed: int, clock: Clock, folder: str) -> None:
    import transformers

    trainer = trl_trainer(settings, rows, seed, clock.steps, folder)

    class Tick(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            if clock.step < 0:
                clock.tick(trainer.model)

        def on_step_end(self, *_: Any, **__: Any) -> None:
            clock.tick(trainer.model)

    trainer.add_callback(Tick())
    trainer.train()


TRAINERS = {"rl4text": train_rl4text, "trl": train_trl}
NAMES = {"rl4text": "rl4text", "trl": "TRL"}
COLOURS = {"rl4text": "#0072b2", "trl": "#d55e00"}


def add_run(side: str, seed: int, steps: int, settings: Settings, results: Path) -> None:
    keep_tensorflow_out()
    import torch

    rows, held_out = sums(settings, seed)
    clock = Clock(Evaluator(settings, held_out, seed), steps, settings.eval_every)
    with tempfile.TemporaryDirectory() as folder:
        TRAINERS[side](settings, rows, seed, clock, folder)
    versions = {package: version(package) for package in (side, "torch", "transformers")}
    run = {"side": side, "seed": seed, "points": clock.points, "threads": torch.get_num_threads(), "versions": versions}
    with results.open("a") as file:
        print(json.dumps(run | {"machine": machine(), "settings": settings._asdict()}), file=file)


def read(results: Path) -> list[Run]:
    runs = map(json.loads, results.read_text().splitlines() if results.exists() else [])
    return [run | {"points": [Point(*point) for point in run["points"]]} for run in runs]


def mean_curves(runs: Sequence[Run]) -> dict[str, list[Point]]:
    """Each side's mean over its seeds, at the steps that all of them evaluated."""
    curves = {}
    for side in dict.fromkeys(run["side"] for run in runs):
        own = [{point.step: point for point in run["points"]} for run in runs if run["side"] == side]
        steps = sorted(set.intersection(*map(set, own)))
        curves[side] = [Point(*map(statistics.mean, zip(*(run[step] for run in own), strict=True))) for step in steps]
    return curves


def seconds_to_reach(curve: Sequence[Point], accuracy: float) -> tuple[float, float] | None:
    """Where the drawn line first reaches it, and the first evaluation that did."""
    for before, after in zip([curve[0], *curve], curve, strict=False):
        if after.accuracy >= accuracy:
            share = 0 if after is before else (accuracy - before.accuracy) / (after.accuracy - before.accuracy)
            return before.seconds + share * (after.seconds - before.seconds), after.seconds
    return None


def summarise(runs: Sequence[Run]) -> None:
    curves = mean_curves(runs)
    for side, curve in curves.items():
        first, last = curve[0], curve[-1]
        ends = ", ".join(f"{run['points'][-1].accuracy:.2f}" for run in runs if run["side"] == side)
        pace = f"{last.step} steps and {last.seconds:.0f} s, {last.seconds / last.step:.1f} s a step"
        print(f"{NAMES[side]}: {first.accuracy:.2f} to {last.accuracy:.2f} ({ends}) in {pace}")
    if len(curves) < 2:
        return
    goal = curves["trl"][-1]
    for side, curve in curves.items():  # TRL too, as on a plateau it would have got there before its end.
        if reached := seconds_to_reach(curve, goal.accuracy):
            line, evaluation = (f"{seconds:.0f} s ({seconds / goal.seconds:.0%} of TRL's time)" for seconds in reached)
            print(f"{NAMES[side]} reaches TRL's final accuracy after {line} by interpolation,", end=" ")
            print(f"and in an evaluation after {evaluation}.")
        else:
            print(f"{NAMES[side]} does not reach TRL's final accuracy.")


def draw(runs: Sequence[Run], picture: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    figure, curves = Figure(figsize=(6, 3.2), layout="constrained"), mean_curves(runs)
    axes = figure.subplots()
    for run in runs:
        _, seconds, accuracy = zip(*run["points"], strict=True)
        axes.plot(seconds, accuracy, color=COLOURS[run["side"]], alpha=0.3, linewidth=0.8)
    for side, curve in curves.items():
        _, seconds, accuracy = zip(*curve, strict=True)
        label = f"{NAMES[side]}, mean of {sum(run['side'] == side for run in runs)}"
        axes.plot(seconds, accuracy, "o-", color=COLOURS[side], linewidth=2.2, markersize=4, label=label)
    if "trl" in curves:
        axes.axhline(curves["trl"][-1].accuracy, color="grey", linestyle=":", label="TRL's final accuracy")
    model = Path(runs[0]["settings"]["model"]).name
    axes.set_title(f"GRPO on sums: {model}, {runs[0]['machine']}", fontsize=10, loc="left")
    axes.set(xlabel="Seconds of training", ylabel="Held-out accuracy", xlim=(0, None), ylim=(0, None))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(picture, dpi=160)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--results", type=Path, default=Path(__file__).parents[1] / "docs/against-trl.jsonl")
    parser.add_argument("--sides", nargs="+", choices=TRAINERS, default=list(TRAINERS))
    parser.add_argument("--seeds", nargs="*", type=int, default=[0, 1, 2], help="with none, it only draws")
    parser.add_argument("--trl-steps", type=int, default=12)
    parser.add_argument("--rl4text-steps", type=int, default=18, help="more, as chance may leave it behind at 12")
    for key, default in Settings._field_defaults.items():
        parser.add_argument(f"--{key.replace('_', '-')}", type=type(default), default=default)
    options = vars(parser.parse_args())
    settings, results = Settings(*(options[key] for key in Settings._fields)), options["results"]

    saved = read(results)
    if options["seeds"] and any((run["settings"], run["machine"]) != (settings._asdict(), machine()) for run in saved):
        raise SystemExit(f"{results} has runs with other settings, or from another machine. Give other --results.")
    results.parent.mkdir(parents=True, exist_ok=True)
    for seed in options["seeds"]:
        for side in options["sides"]:  # They take turns, so that a machine whose speed drifts slows both alike.
            if not any((run["side"], run["seed"]) == (side, seed) for run in saved):
                print(f"{NAMES[side]}, seed {seed}, on {machine()}", flush=True)
                arguments = side, seed, options[f"{side}_steps"], settings, results
                process = multiprocessing.get_context("spawn").Process(target=add_run, args=arguments)
                process.start()
                process.join()
                if process.exitcode:
                    raise SystemExit(f"That run exited with status {process.exitcode}.")
    if not (runs := read(results)):
        raise SystemExit(f"{results} has no runs yet.")
    summarise(runs)
    draw(runs, results.with_suffix(".png"))
    print(results.with_suffix(".png"))


if __name__ == "__main__":
    main()
