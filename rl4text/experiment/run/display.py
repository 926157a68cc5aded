"""What a run shows on standard error."""

import contextlib
import datetime
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from rl4text.parallel import ranks

_SHOWN = {
    "reward": "reward/mean",
    "KL": "kl",
    "teacher KL": "teacher_kl",
    "loss": "loss",
    "accuracy": "accuracy",
    "held-out": "eval/reward",
    "held-out loss": "eval/loss",
    "held-out accuracy": "eval/accuracy",
}


@ranks.first_only
def say(message: str) -> None:
    with contextlib.suppress(OSError):  # A closed terminal must not prevent a save.
        print(message, file=sys.stderr, flush=True)


def hide_loading_bars() -> None:
    from huggingface_hub.utils import enable_progress_bars
    from transformers.utils import logging

    logging.disable_progress_bar()
    enable_progress_bars()  # Downloads and uploads keep their bars.


@contextlib.contextmanager
def progress(done: int, total: int) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """Yields a function that shows an iteration's metrics: as a bar in a terminal, and elsewhere as lines."""
    console, started = Console(stderr=True), time.monotonic()
    columns = BarColumn(20), MofNCompleteColumn(), TextColumn("{task.description}", markup=False)
    with_bar = console.is_terminal and not console.is_jupyter and ranks.is_first()
    with Progress(*columns, console=console, disable=not with_bar, redirect_stdout=False) as bar:
        task = bar.add_task("", total=total, completed=done)

        def show(metrics: Mapping[str, Any]) -> None:
            step = metrics["step"]
            names = [name for name, key in _SHOWN.items() if metrics.get(key) is not None]
            parts = [
                f"{name} {metrics[_SHOWN[name]]:z.3f}" for name in names if name != "loss" or "reward" not in names
            ]
            if done < step < total:
                seconds = (time.monotonic() - started) / (step - done) * (total - step)
                parts.append(f"{datetime.timedelta(seconds=round(seconds))} left")
            bar.update(task, completed=step, description="  ".join(parts))
            if bar.disable or any(name.startswith("held-out") for name in names):
                say(f"{step:>{len(str(total))}}/{total}  {'  '.join(parts)}")

        yield show
