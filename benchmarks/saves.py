"""How long the loop waits for a save, against how long the write takes, for a whole model and for LoRA.

usage: saves.py [MODEL]
The runs are written to the temporary folder, so set TMPDIR to the disk that you want to measure.
"""

import contextlib
import itertools
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

from measure import machine

import rl4text
from rl4text.experiment.run.recorder import Recorder
from rl4text.support import main_memory
from rl4text.training import archive
from rl4text.training.batches import Batches

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
N_SAVES, SAVE_EVERY = 3, 4


def timed(function: Callable[..., Any], seconds: list[float]) -> Callable[..., Any]:
    def call(*arguments: Any, **keys: Any) -> Any:
        start = time.perf_counter()
        result = function(*arguments, **keys)
        seconds.append(time.perf_counter() - start)
        return result

    return call


def measure(model: str, *, lora: bool, in_background: bool) -> str:
    """Returns a short run's medians. The time from one save to the next shows what a write costs the iterations."""
    waits, writes, starts = list[float](), list[float](), list[float]()

    def begin(*arguments: Any, begin: Callable[..., Any] = archive.begin) -> Callable[[], None]:
        return timed(begin(*arguments), writes)

    def next_batch(*arguments: Any, next_batch: Callable[..., Any] = Batches.next) -> Any:
        starts.append(time.perf_counter())
        return next_batch(*arguments)

    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(Recorder, "_save", timed(Recorder._save, waits)),
        mock.patch.object(archive, "begin", begin),
        mock.patch.object(Batches, "next", next_batch),
        contextlib.nullcontext() if in_background else mock.patch.object(main_memory, "available_bytes", lambda: 0),
    ):
        rl4text.train(
            model={"name": model, "lora": lora},
            data={"train": [f"Write a sentence with the number {number}." for number in range(64)]},
            rewards=["length"],
            env={"n_envs": 8, "n_workers": 0, "max_episode_length": 16},
            algorithm={"id": "grpo", "group_size": 4},
            run={"iterations": (N_SAVES + 1) * SAVE_EVERY + 1, "save_every": SAVE_EVERY, "output": folder},
        )
        size = sum(file.stat().st_size for file in Path(folder).glob(f"checkpoints/{len(starts)}/*"))
    period = statistics.median(end - start for start, end in itertools.pairwise(starts[SAVE_EVERY::SAVE_EVERY]))
    write = f" for a write of {statistics.median(writes[:N_SAVES]):.3f} s" if writes else ""
    wait = f"the loop waits {statistics.median(waits[:N_SAVES]):.3f} s{write}"
    return f"{size / 1e6:.0f} MB, {wait}, and {SAVE_EVERY} iterations with a save take {period:.2f} s"


if __name__ == "__main__":
    name = sys.argv[1] if sys.argv[1:] else MODEL
    print(f"saves of {name} on {machine()}")
    for lora, in_background in itertools.product([False, True], [True, False]):
        row = f"{'LoRA' if lora else 'whole'}, in the {'background' if in_background else 'foreground'}"
        print(f"{row}: {measure(name, lora=lora, in_background=in_background)}", flush=True)
