"""An iteration of `grpo-gsm8k` in a hand-written loop on `Learner`, beside the same one in `rl4text.train`."""

import json
import statistics
import tempfile
import time
from pathlib import Path

import public_data
from measure import machine
from workloads import grpo_gsm8k

import rl4text


def built_in() -> list[float]:
    config = grpo_gsm8k()
    with tempfile.TemporaryDirectory() as folder:
        rl4text.train(config | {"run": config["run"] | {"output": folder}})
        return [json.loads(line)["time/iteration"] for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def by_hand() -> list[float]:
    config, seconds = grpo_gsm8k(), []
    questions = public_data.gsm8k_questions()
    with rl4text.Learner(config["model"], algorithm=config["algorithm"]) as learner:
        for step in range(config["run"]["iterations"]):
            start = time.perf_counter()
            rollouts = learner.sample(questions[2 * step : 2 * step + 2], max_new_tokens=64)
            learner.backward(learner.score(rollouts, config["rewards"]))
            learner.step()
            seconds.append(time.perf_counter() - start)
    return seconds


if __name__ == "__main__" and public_data.is_available(public_data.GSM8K, "own-loop"):
    loop, own = (statistics.median(side()[1:]) for side in (built_in, by_hand))
    print(f"On {machine()}, train takes {loop:.2f} s and a loop by hand {own:.2f} s, or {own / loop:.3f} times that.")
