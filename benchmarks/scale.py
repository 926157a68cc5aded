"""What a large data set and a long run cost, with a model too small to count."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import toy
from measure import machine, run


def first_iteration(config: Path, n_prompts: int) -> tuple[float, float]:
    """Seconds from the command's start to the end of a run of one iteration, and its peak GiB."""
    path = config.with_name(f"{n_prompts}.jsonl")
    with path.open("w") as file:
        for n in range(n_prompts):
            prompt = f"Question {n}: a shop sells {n % 97} boxes of {n % 13} pens each. How many pens is that in all?"
            print(json.dumps({"prompt": prompt, "answer": n % 97 * (n % 13), "data_source": "sums"}), file=file)
    keys = f"data.train={path}", "data.ground_truth=answer", "run.iterations=1", f"run.output={path.with_suffix('')}"
    start = time.perf_counter()
    _, peak = run("-m", "rl4text", "train", config, *keys)
    return time.perf_counter() - start, peak


def memory_over_a_long_run(config: Path, iterations: int = 1000) -> dict[int, float]:
    """Returns the MiB of the run and its workers, after every fifth of the run."""
    output, found = config.with_name("long"), {}
    keys = f"run.iterations={2 * iterations}", f"run.output={output}"
    command, metrics = [sys.executable, "-m", "rl4text", "train", str(config), *keys], output / "metrics.jsonl"
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        root = psutil.Process(process.pid)
        for step in range(iterations // 5, iterations + 1, iterations // 5):
            while not metrics.exists() or metrics.read_bytes().count(b"\n") <= step:
                if process.poll() is not None:
                    raise SystemExit(f"{command} exited with status {process.returncode}")
                time.sleep(0.2)
            found[step] = sum(one.memory_info().rss for one in [root, *root.children()]) / 2**20
        process.terminate()
    return found


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        config = toy.write(Path(folder))
        sizes = {n: first_iteration(config, n) for n in (100, 100_000, 1_000_000)}
        memory = memory_over_a_long_run(config)
    print(f"scale on {machine()}")
    for n, (seconds, peak) in sizes.items():
        print(f"  {n:,} prompts: one iteration is done after {seconds:.1f} s, in {peak:.2f} GiB")
    print("  MiB after so many iterations:", ", ".join(f"{step}: {size:.0f}" for step, size in memory.items()))
