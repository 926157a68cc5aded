"""What the benchmarks share. A result is a ratio from one run, as machines differ and are noisy."""

import contextlib
import platform
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil


def use_test_helpers() -> None:
    """Lets a script import the stand-ins for a GPU, which are in `tests`."""
    sys.path.append(str(Path(__file__).parents[1]))


def machine() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.split(":")[1].strip() for line in lines if "model name" in line]
    return f"{names[0] if names else platform.processor()}, {psutil.cpu_count()} cores"


def run(*arguments: object) -> tuple[str, float]:
    """A Python command's output, and the peak GiB that it and its workers held together."""
    with subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.PIPE, text=True) as process:
        peak, root = 0, psutil.Process(process.pid)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, sum(member.memory_info().rss for member in [root, *root.children(recursive=True)]))
            time.sleep(0.05)
        output, _ = process.communicate()
    if process.returncode:
        raise SystemExit(f"{arguments} exited with status {process.returncode}")
    return output, peak / 2**30


def rates(sides: Sequence[Callable[[], int]], rounds: int = 7) -> list[float]:
    """Each side's median count a second. They take turns, and the first round is dropped."""
    found: list[list[float]] = [[] for _ in sides]
    for _ in range(rounds + 1):
        for side, own in zip(sides, found, strict=True):
            start = time.perf_counter()
            own.append(side() / (time.perf_counter() - start))
    return [statistics.median(own[1:]) for own in found]
