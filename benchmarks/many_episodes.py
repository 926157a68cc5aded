"""What an iteration costs for each token beside the model: a worker's environments, rollouts, advantages and the dump.

The sampler draws tokens at random, and the loss computes no model. usage: many_episodes.py [EPISODES]
"""

import functools
import json
import sys
import tempfile
import threading
import time
from collections import deque
from concurrent.futures import Future
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
from measure import machine, run

TOKENS = 2000
SIZES = 408, 4096


def odd(completion: str) -> float:
    return len(completion) % 2


@functools.cache
def processes() -> list[psutil.Process]:
    return [psutil.Process(), *psutil.Process().children()]


def held() -> int:
    return sum(process.memory_info().rss for process in processes())


def one_iteration(n_episodes: int) -> dict[str, float]:
    """Seconds and bytes, from its start to its checkpoint. One of short episodes comes first, to warm up."""
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    import rl4text
    from rl4text.algorithms import GRPOAlgorithm
    from rl4text.sampling.sampler import Request, Sampler, Turn
    from rl4text.training import learner, loop

    class AtRandom(Sampler):
        def __init__(self, _: Any) -> None:
            self.waiting: deque[tuple[Request, Future[Turn]]] = deque()
            self.length = 2

        @property
        def is_busy(self) -> bool:
            return bool(self.waiting)

        def submit(self, request: Request) -> Future[Turn]:
            self.waiting.append((request, Future()))
            return self.waiting[-1][1]

        def step(self) -> None:
            request, future = self.waiting.popleft()
            tokens = [*torch.randint(50_000, [self.length - 1]).tolist(), *request.params.vocabulary.eos_ids]
            future.set_result(Turn(tokens, {"logp": -torch.rand(self.length), "entropy": torch.rand(self.length)}))

        def set_weights(self, version: int) -> None:
            self.length = TOKENS if version else 2

        def rest(self) -> None:
            pass

    class WithoutModel(GRPOAlgorithm):
        def total_loss(self, rollouts: Any, models: Any) -> Any:
            return self.compute_loss(rollouts, rollouts.logp_BT + next(models.policy.parameters()).flatten()[0])

    sizes, found, run_loop = [], {}, loop.Loop.run

    def watch() -> None:
        while not found:
            sizes.append(held())
            time.sleep(0.1)

    def positions_timed(positions: Any) -> Any:
        yield next(positions)
        before, start = held(), time.perf_counter()
        threading.Thread(target=watch, daemon=True).start()
        yield from positions
        found.update(seconds=time.perf_counter() - start, bytes=max(sizes) - before)

    def run_timed(self: loop.Loop, agent: Any, positions: Any, hooks: Any) -> None:
        run_loop(self, agent, positions_timed(positions), hooks)

    net = GPT2LMHeadModel(GPT2Config(n_embd=4, n_layer=1, n_head=1, n_positions=TOKENS + 8))
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(learner, "sampler_for", AtRandom),
        mock.patch.object(loop.Loop, "run", run_timed),
    ):
        config = {
            "model": {"name": net, "tokenizer": "openai-community/gpt2", "device": "cpu", "precision": "float32"},
            "data": {"train": [f"Prompt {n}" for n in range(n_episodes // 4)]},
            "rewards": [odd],
            "env": {"n_envs": n_episodes, "n_workers": 1, "max_prompt_length": 8, "max_episode_length": TOKENS},
            "algorithm": {"id": WithoutModel},
            "run": {"iterations": 2, "output": folder, "tensorboard": False},
        }
        rl4text.train(config)
    return found


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(one_iteration(int(sys.argv[1]))))
    else:
        print(f"many-episodes on {machine()}. The targets are 6 µs and 100 bytes a token.")
        for size in SIZES:
            figures, n_tokens = json.loads(run(Path(__file__), size)[0].splitlines()[-1]), size * TOKENS
            time_each, bytes_each = figures["seconds"] / n_tokens * 1e6, figures["bytes"] / n_tokens
            print(f"  {size:,} episodes of {TOKENS:,} tokens: {time_each:.1f} µs and {bytes_each:.0f} bytes a token")
