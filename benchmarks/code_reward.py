"""`code-reward`: the `code` reward on HumanEval's 164 solutions, which must score 1, and on 164 empty bodies."""

import sys
import time

from human_eval.data import read_problems
from measure import machine

from rl4text import Completion, Sample
from rl4text.rewards import RewardPool

if __name__ == "__main__":
    print(f"code-reward on {machine()}")
    problems = list(read_problems().values())
    samples = [Sample(problem["prompt"], problem["test"], meta=problem) for problem in problems]
    solutions = [Completion(sample, sample.meta["canonical_solution"]) for sample in samples]
    empty = [Completion(sample, "    pass\n") for sample in samples]
    wrong = []
    for n_workers in 1, 2:
        with RewardPool("code", n_workers=n_workers) as pool:
            pool(solutions[:n_workers])
            for name, completions, expected in ("solutions", solutions, 1), ("empty bodies", empty, 0):
                start = time.perf_counter()
                scores = pool(completions)
                rate = len(scores) / (time.perf_counter() - start)
                missed = [
                    row["task_id"] for row, score in zip(problems, scores, strict=True) if score.value != expected
                ]
                right = len(scores) - len(missed)
                print(f"  {n_workers} worker(s): {right} of {len(scores)} {name} score {expected}, at {rate:.1f}/s")
                wrong += missed
    sys.exit(f"Scored wrongly: {', '.join(wrong)}" if wrong else 0)
