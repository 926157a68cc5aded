"""Training in float32: beside TRL, a bare PyTorch loop and the physical limit, and beside itself as the work changes.

usage: training.py [ROW ...]
The rows are ppo, grpo, long and envs; by default, all. Each side runs in a process of its own.
"""

import json
import sys
from pathlib import Path

import public_data
from measure import machine, run

HERE = Path(__file__).parent
Figures = dict[str, float]

FLOPS = {"ppo-sentiment": 0.86e12, "grpo-gsm8k": 1.3e12}
"""An iteration's: 2 a parameter and token forward, 4 more backward, and a shared prompt once."""


def ours(workload: str) -> Figures:
    output, peak = run(HERE / "workloads.py", workload)
    found = json.loads(output.splitlines()[-1]) | {"memory": peak}
    parts = ", ".join(f"{part} {found[part]:.1f} s" for part in ("sample", "reward", "update"))
    print(f"{workload}: {found['iteration']:.1f} s ({parts}), {peak:.2f} GiB")
    if workload in FLOPS:
        limit = FLOPS[workload] / found["flops"]
        share = limit / found["iteration"]
        print(f"  {share:.0%} of the physical limit, {limit:.1f} s at {found['flops'] / 1e9:.0f} GFLOP/s")
    return found


def beside(name: str, figures: Figures, *command: object) -> None:
    output, peak = run(*command)
    seconds = float(output.split()[-1])
    speed, memory = seconds / figures["iteration"], figures["memory"] / peak
    print(f"  {speed:.2f} times the speed of {name} ({seconds:.1f} s), in {memory:.0%} of its memory ({peak:.2f} GiB)")


def ppo() -> None:
    plain = ours("ppo-sentiment")
    beside("a bare loop", plain, HERE / "bare_ppo.py")
    added = ours("ppo-judge")["reward"] - plain["reward"]
    print(f"  a reward that waits 200 ms a completion adds {added / plain['iteration']:.1%} to an iteration")


def grpo() -> None:
    beside("TRL", ours("grpo-gsm8k"), HERE / "trl_grpo.py", "grpo-gsm8k")


def long() -> None:
    beside("TRL", ours("grpo-long-prompts"), HERE / "trl_grpo.py", "grpo-long-prompts")


def envs() -> None:
    few, many = ours("ppo-16-envs"), ours("ppo-160-envs")
    time, memory = (many[key] / few[key] for key in ("iteration", "memory"))
    print(f"  10 times the episodes take {time:.1f} times the time, and {memory:.2f} times the memory")


ROWS = {row.__name__: row for row in (ppo, grpo, long, envs)}

if __name__ == "__main__":
    if not set(sys.argv[1:]) <= set(ROWS):
        raise SystemExit(__doc__)
    print(f"training on {machine()}")
    for name in sys.argv[1:] or ROWS:
        if public_data.is_available(public_data.SST2 if name in ("ppo", "envs") else public_data.GSM8K, name):
            ROWS[name]()
