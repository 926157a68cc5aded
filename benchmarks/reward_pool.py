"""`reward-pool`: `RewardPool` beside `ProcessPoolExecutor`, what a worker costs, and the rate of `math`.

With the argument `ray`, it also starts a local Ray, and compares the pool on that with the pool of local workers.
"""

import functools
import json
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import psutil
import public_data
from measure import machine, rates

from rl4text import Completion, Sample
from rl4text.rewards import Reward, RewardPool, load_reward


def trivial(completion: str) -> float:
    return float(len(completion))


def busy(completion: str) -> float:
    end = time.process_time() + 0.005
    while time.process_time() < end:
        pass
    return 1.0


def through(reward: Reward, completions: list[Completion]) -> int:
    return sum(score.value is not None for score in reward(completions))


def one_by_one(executor: ProcessPoolExecutor, completions: list[Completion]) -> int:
    futures = [executor.submit(trivial, completion.text) for completion in completions]
    return len([future.result() for future in futures])


def against_the_executor(completions: list[Completion]) -> None:
    for n in 1, 2:
        with ProcessPoolExecutor(n) as executor, RewardPool(trivial, n_workers=n) as pool:
            sides = functools.partial(through, pool, completions), functools.partial(one_by_one, executor, completions)
            ours, theirs = rates(sides)
        print(f"  trivial, {n} worker(s): {ours:,.0f}/s, {ours / theirs:.1f} times the executor's {theirs:,.0f}")


def against_one_worker(completions: list[Completion]) -> None:
    with RewardPool(busy, n_workers=2) as two, RewardPool(busy, n_workers=1) as one:
        both, single = rates([functools.partial(through, pool, completions) for pool in (two, one)], rounds=3)
    print(f"  5 ms, 2 workers: {both:.0f}/s, {both / single:.2f} times one worker's {single:.0f}")


def ray_against_local(completions: list[Completion]) -> None:
    with RewardPool(busy, n_workers=2, backend="ray") as on_ray, RewardPool(busy, n_workers=2) as local:
        far, near = rates([functools.partial(through, pool, completions) for pool in (on_ray, local)], rounds=5)
    print(f"  5 ms, 2 workers on Ray: {far:.0f}/s, {far / near:.0%} of the local pool's {near:.0f} (target: 80%)")


def rule_worker() -> None:
    lines = public_data.GSM8K_SOLUTIONS.read_text(encoding="utf-8").splitlines()
    solutions = [
        Completion(Sample(row["question"], row["ground_truth"]), answer["solution"])
        for row in map(json.loads, lines)
        for answer in row.values()
        if isinstance(answer, dict)
    ]
    reward = load_reward("math", marker="A:")
    reward.prepare([solution.sample for solution in solutions])  # As a run does. No truth here needs math-verify.
    start = time.perf_counter()
    with RewardPool(reward, n_workers=1) as pool:
        pool(solutions[:1])
        seconds = time.perf_counter() - start
        here, there = rates([functools.partial(through, scorer, solutions) for scorer in (reward, pool)])
        memory = sum(child.memory_info().rss for child in psutil.Process().children(recursive=True))
    print(f"  a worker with `math` gives its first score after {seconds:.2f} s, and holds {memory / 2**20:.0f} MiB")
    print(f"  `math` on GSM8K solutions: {here:,.0f}/s in this process, {there:,.0f}/s through one worker")


if __name__ == "__main__":
    print(f"reward-pool on {machine()}")
    completions = [Completion(Sample(f"Question {n}?", str(n)), f"The answer is {n}.") for n in range(5000)]
    if public_data.is_available(public_data.GSM8K_SOLUTIONS, "The rate of `math`"):
        rule_worker()
    against_the_executor(completions)
    against_one_worker(completions[:300])
    if "ray" in sys.argv[1:]:
        ray_against_local(completions[:300])
