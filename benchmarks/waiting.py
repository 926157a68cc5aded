"""What waiting costs a run: `slow-tools` and `slow-judge`.

usage: waiting.py [--tiny] [ROW ...]
`--tiny` takes a small random model in place of SmolLM2-135M-Instruct.
"""

import asyncio
import json
import random
import statistics
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

from measure import machine
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM, set_seed

import rl4text
from rl4text.sampling.builtin import BuiltinSampler
from rl4text.sampling.sampler import Request, Turn, answer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
N_EPISODES, N_CALLS, ROUNDS = 32, 3, 2
JUDGED_ITERATIONS = 5


def model(tiny: bool) -> dict[str, Any]:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    if not tiny:
        return {"name": MODEL, "tokenizer": tokenizer, "precision": "float32"}
    set_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    net = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, **sizes))
    return {"name": net, "tokenizer": tokenizer, "precision": "float32"}


def train(config: dict[str, Any], iterations: int) -> list[dict[str, float]]:
    """Each iteration's metrics."""
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "run")
        rl4text.train(config | {"run": {"iterations": iterations, "output": output, "tensorboard": False}})
        return [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]


def now(seconds: float) -> str:
    return "done"


def block(seconds: float) -> str:
    time.sleep(seconds)
    return "done"


async def wait(seconds: float) -> str:
    await asyncio.sleep(seconds)
    return "done"


class Calls:
    """The model samples as many tokens as a call has, and the call then takes their place."""

    def __init__(self, tokenizer: Any, tool_by_iteration: list[str]) -> None:
        draw = random.Random(0)
        self.waits = [[round(draw.uniform(0.2, 2), 1) for _ in range(N_CALLS)] for _ in range(N_EPISODES)]
        self._tokenizer, self._tools = tokenizer, tool_by_iteration
        self._numbers: dict[Any, int] = {}
        self._n_turns: Counter[Any] = Counter()
        self._endless: dict[int, Any] = {}

    def submit(self, sampler: BuiltinSampler, request: Request, submit: Any = BuiltinSampler.submit) -> Future[Turn]:
        tokens, params = self._turn(request.episode), request.params
        endless = replace(params, vocabulary=replace(params.vocabulary, eos_ids=frozenset(), stop=()))
        _, endless = self._endless.setdefault(id(params), (params, endless))
        forced: Future[Turn] = Future()
        sampled = submit(sampler, replace(request, max_tokens=len(tokens), params=endless))
        sampled.add_done_callback(lambda _: answer(forced, replace(sampled.result(), tokens=tokens)))
        return forced

    def _turn(self, episode: Any) -> list[int]:
        iteration, row = divmod(self._numbers.setdefault(episode, len(self._numbers)), N_EPISODES)
        text, turn = "Done.", self._n_turns[episode]
        self._n_turns[episode] += 1
        if turn < N_CALLS:
            call = {"name": self._tools[iteration], "arguments": {"seconds": self.waits[row][turn]}}
            text = f"<tool_call>{json.dumps(call)}</tool_call>"
        return self._tokenizer.encode(text + self._tokenizer.eos_token, add_special_tokens=False)


def slow_tools(tiny: bool) -> None:
    """The tools take turns, an iteration each, after one to warm up. Updates are left out of the times."""
    tools, settings = ["now", *["now", "block", "wait"] * ROUNDS], model(tiny)
    calls = Calls(settings["tokenizer"], tools)
    limits = {"n_envs": N_EPISODES, "n_workers": 1, "max_prompt_length": 512, "max_episode_length": 320}
    config = {
        "model": settings,
        "data": {"train": [f"Wait for job {number}." for number in range(64)], "chat": True},
        "algorithm": {"id": "grpo", "group_size": 8, "learning_rate": 1e-6},
        "rewards": [lambda completion: random.random()],
        "env": {"tools": [now, block, wait], "tool_concurrency": N_EPISODES, **limits},
    }
    with mock.patch.object(BuiltinSampler, "submit", lambda *args: calls.submit(*args)):
        metrics = train(config, len(tools))
    if any(line["tools/calls"] != N_CALLS or line["tools/errors"] for line in metrics):
        raise SystemExit("Not every call was made.")

    def seconds(tool: str) -> float:
        own = [line for name, line in zip(tools[1:], metrics[1:], strict=True) if name == tool]
        return statistics.median(line["time/iteration"] - line["time/update"] for line in own)

    instant, slowest = seconds("now"), max(map(sum, calls.waits))
    print(f"slow-tools: {instant:.1f} s with instant tools")
    print(f"  the slowest episode waits {slowest:.1f} s, and all of them {sum(map(sum, calls.waits)):.0f} s")
    print(f"  in waves, the turns' slowest calls wait {sum(map(max, zip(*calls.waits, strict=True))):.1f} s")
    for kind, tool in (f"def, with tool_concurrency: {N_EPISODES}", "block"), ("async def", "wait"):
        print(f"  {kind}: {seconds(tool):.1f} s, {seconds(tool) / (instant + slowest):.2f} of the target (at most 1)")


def slow_judge(tiny: bool) -> None:
    def seconds(delay: float) -> float:
        async def judge(completion: str) -> float:
            await asyncio.sleep(delay)
            return random.random()

        config = {
            "model": model(tiny),
            "data": {"train": [f"Tell story number {number}." for number in range(64)], "chat": True},
            "algorithm": {"id": "grpo", "group_size": 4, "max_staleness": 1, "learning_rate": 1e-7},
            "rewards": [judge],
            "env": {"n_envs": 8, "n_workers": 1, "max_prompt_length": 64, "max_episode_length": 32},
        }
        # The first iteration has none to hide its wait behind, and the last samples for none.
        return statistics.fmean(line["time/iteration"] for line in train(config, JUDGED_ITERATIONS + 2)[1:-1])

    instant = seconds(0)
    slow = seconds(instant)
    print(
        f"slow-judge: {instant:.2f} s an iteration with an instant judge, and {slow:.2f} s with one that takes as long"
    )
    print(f"  it adds {slow / instant - 1:.0%} (target: under 15%)")


ROWS = {"slow-tools": slow_tools, "slow-judge": slow_judge}

if __name__ == "__main__":
    names = [argument for argument in sys.argv[1:] if argument != "--tiny"]
    if not set(names) <= set(ROWS):
        raise SystemExit(__doc__)
    print(f"waiting on {machine()}")
    for name in names or ROWS:
        ROWS[name]("--tiny" in sys.argv)
