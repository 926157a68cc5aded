"""Sends runs SIGKILL at random moments, resumes them, and compares each that ends with an unbroken one.

usage: kill_and_resume.py [KILLS [RUN...]]

The kills are divided among the runs. A run that reaches its end is compared, and begun again in a new folder.
"""

import collections
import contextlib
import gc
import hashlib
import importlib
import json
import multiprocessing
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from rl4text import cli
from rl4text.support.imports import keep_tensorflow_out

CALL = '<tool_call>{"name":"draw","arguments":{}}</tool_call>'
"""One word of the model's, so that it calls the tool without having learned to."""
TOOL = 'import random\n\n\ndef draw():\n    return random.choice(["good", "bad", "a", "b"])\n'

GRPO = ["algorithm.id=grpo", "algorithm.group_size=4", "algorithm.kl_coef=0.05"]
LORA = ["model.lora=true"]
TOOLS = ["env.tools={folder}/tool.py:draw", "env.max_turns=3", "env.max_prompt_length=64", "env.max_episode_length=24"]
RUNS = {
    "ppo-lora-tools": [*LORA, *TOOLS, "env.n_workers=0"],
    "grpo-lora": [*GRPO, *LORA],
    "ppo": [],
    "grpo-tools": [*GRPO, *TOOLS],
}
COMMON = ["run.iterations=12", "run.save_every=2", "run.eval_every=3", "--resume"]

MOMENTS = ("work", "save", "work", "save", "start")
LIBRARIES = ("rl4text.experiment.run.build", "transformers.models.gpt2.modeling_gpt2", "peft", "bitsandbytes")
PROCESSES = multiprocessing.get_context("fork")
"""A restart is a fork of this process, which has imported the libraries and computed nothing."""


def metrics(run: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (run / "metrics.jsonl").read_bytes().splitlines()]


def contents(run: Path) -> dict[str, object]:
    """The files in a run's subfolders, except TensorBoard's, and its metrics without the times."""
    files = [path for path in run.rglob("*") if path.is_file() and path.parent not in (run, run / "tensorboard")]
    return {
        **{str(path.relative_to(run)): hashlib.sha256(path.read_bytes()).hexdigest() for path in files},
        "metrics": [
            {key: value for key, value in line.items() if not key.startswith("time/")} for line in metrics(run)
        ],
    }


def train(arguments: list[str], log: Path) -> None:
    import numpy as np
    import torch

    np.random.seed()  # A new interpreter would not inherit these generators.
    torch.seed()
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.exit(cli.main(arguments))


class BrokenRun:
    def __init__(self, arguments: list[str], folder: Path, iteration_seconds: float) -> None:
        self.arguments, self.folder, self.log = [*arguments, f"run.output={folder}"], folder, folder.with_suffix(".log")
        self.iteration_seconds, self.start_seconds = iteration_seconds, 0.0

    def resume(self, moment: str | None) -> bool:
        """Kills it at such a moment. Returns False if it reached its end first."""
        process = PROCESSES.Process(target=train, args=(self.arguments, self.log))
        started, rollouts = time.time(), self.folder / "rollouts"

        def wait_for(condition: Callable[[], object]) -> None:
            while process.is_alive() and not condition():
                time.sleep(0.002)

        def wait_up_to(seconds: float) -> None:
            process.join(random.uniform(0, seconds))

        process.start()
        try:
            if moment is None:
                process.join()
            elif moment == "start":
                wait_up_to(self.start_seconds)
            else:
                wait_for(lambda: rollouts.exists() and rollouts.stat().st_mtime > started)
                self.start_seconds = time.time() - started
                wait_up_to(4 * self.iteration_seconds)
                if moment == "save":
                    wait_for(self.is_saving)
                    wait_up_to(0.02)
        finally:
            process.kill()
            process.join()
        if process.exitcode not in (0, -9):
            raise SystemExit(f"{self.folder} ended with status {process.exitcode}:\n{self.log.read_text()}")
        return process.exitcode != 0

    def is_saving(self) -> bool:
        """Whether a checkpoint, the model or the adapter is half written."""
        patterns = "checkpoints/.*.partial", ".model.partial", ".adapter.partial"
        return any(any(self.folder.glob(pattern)) for pattern in patterns)


def check(name: str, config: Path, kills: int) -> collections.Counter[str]:
    keys = [key.format(folder=config.parent) for key in RUNS[name]]
    arguments, whole = ["train", str(config), *keys, *COMMON], config.with_name(f"{name}-whole")
    # A new interpreter, so that a result which depends on the order of a set differs from the forks'.
    command = [sys.executable, "-m", "rl4text", *arguments, f"run.output={whole}"]
    if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
        raise SystemExit(done.stderr)
    expected, lines = contents(whole), metrics(whole)[1:]
    if "tools" in name and not all(line["tools/calls"] > line["tools/errors"] for line in lines):
        raise SystemExit(f"{name} has iterations in which no call of its tool succeeds.")

    seconds = sum(line["time/iteration"] for line in lines) / len(lines)
    run, counts = BrokenRun(arguments, config.with_name(name), seconds), collections.Counter[str]()
    while counts["kills"] < kills or run.folder.exists():
        if run.resume(MOMENTS[counts["kills"] % len(MOMENTS)] if counts["kills"] < kills else None):
            counts.update({"kills": 1, "left a save half written": int(run.is_saving())})
            continue
        found = contents(run.folder)
        if differing := [path for path in expected | found if expected.get(path) != found.get(path)]:
            raise SystemExit(f"These differ between {whole} and {run.folder}: {differing}")
        counts["runs ended with the same bytes"] += 1
        shutil.rmtree(run.folder)
    return counts


def main(kills: int, names: Sequence[str]) -> None:
    import toy

    keep_tensorflow_out()
    for module in LIBRARIES:
        with contextlib.suppress(ModuleNotFoundError):  # peft imports bitsandbytes only if it is installed.
            importlib.import_module(module)
    gc.freeze()  # Or each fork's collector would go through all their objects.
    folder, total = Path(tempfile.mkdtemp()), collections.Counter[str]()
    writer = PROCESSES.Process(target=toy.write, args=(folder, 32), kwargs={"more_words": [CALL], "positions": 96})
    writer.start()
    writer.join()
    (folder / "tool.py").write_text(TOOL)
    for index, name in enumerate(names):
        counts = check(name, folder / "toy.yaml", len(range(index, kills, len(names))))
        print(f"{name}:", ", ".join(f"{n} {what}" for what, n in counts.items()), flush=True)
        total.update(counts)
    print("In all:", ", ".join(f"{n} {what}" for what, n in total.items()))
    shutil.rmtree(folder)  # After a failure it stays, to be looked at.


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 20, sys.argv[2:] or list(RUNS))
