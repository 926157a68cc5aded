"""What our own Python adds to a GPU's iteration, which any machine can measure, as the model here costs nothing.

usage: host.py [host-step | host-iteration | compiles] ...
"""

import functools
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any
from unittest import mock

import gpu_workloads
import numpy as np
import torch
from measure import machine, use_test_helpers
from random_models import qwen_config, write_tokenizer
from stable_baselines3.common.callbacks import BaseCallback
from transformers import AutoModelForCausalLM

import rl4text
from rl4text.models import model as models
from rl4text.models.lm import LanguageModel
from rl4text.models.memory.budgets import SamplingLimits
from rl4text.models.memory.out_of_memory import RowLimit
from rl4text.models.settings import Sampling
from rl4text.models.tokenizer import Vocabulary
from rl4text.sampling.backends import choice
from rl4text.sampling.backends.base import Backend, Decode, Drawn, Prefill
from rl4text.sampling.backends.cuda import _GraphState
from rl4text.sampling.sampler import Request, SamplingParams
from rl4text.sampling.scheduler import Scheduler
from rl4text.training.batches import Batch, Batches

WORK = gpu_workloads.WORKLOADS["gpu-math"]
N_WORDS = qwen_config(WORK.size).vocab_size


class FreeBackend(Backend):
    """Random tokens, of which one in `mean_length` is EOS. It readies a step's arrays as the CUDA backend does."""

    def __init__(self, *_: Any) -> None:
        self.limits, self.caches, self.lms, random = SamplingLimits(512), [], [], np.random.default_rng(0)
        self.prefill_tokens, self._state = 8192, _GraphState(512, 1024, self.steps, torch.device("cpu"))
        self._tokens = random.integers(2, N_WORDS, 10**6) * (random.random(10**6) > 1 / WORK.mean_length)
        self._used = 0

    def wake(self) -> None:
        pass

    def prefill(self, step: Prefill) -> None:
        step.pieces()

    def decode(self, step: Decode) -> Drawn:
        self._state.load(step)
        self._used = (self._used + step.uniform_TB.size) % (9 * 10**5)
        tokens_TB = self._tokens[self._used :][: step.uniform_TB.size].reshape(step.uniform_TB.shape)
        return {"token": tokens_TB, "logp": -step.uniform_TB, "entropy": step.uniform_TB}


def host_step() -> None:
    vocabulary = Vocabulary(None, N_WORDS, 0, frozenset([0]), frozenset())
    params, random = SamplingParams(Sampling(max_batch=WORK.n_rows), vocabulary), np.random.default_rng(0)
    scheduler, times = Scheduler(FreeBackend(), RowLimit("", "", "")), []
    for group in range(1000):
        prompt = random.integers(2, N_WORDS, WORK.prompt_length).tolist()
        for member in range(8):
            scheduler.submit(Request(prompt, WORK.max_length, 8 * group + member, params), Future())
    while scheduler.waiting:
        start = time.perf_counter()
        scheduler.step(0)
        times.append(1000 * (time.perf_counter() - start))
    figures = f"{statistics.fmean(times[1:]):.2f} ms on average, and {statistics.median(times):.2f} at the median"
    print(f"host-step: 8 steps of {WORK.n_rows} rows that come and go take {figures}. The target is under 2.")


def timer(note: Callable[[], None]) -> BaseCallback:
    class Timer(BaseCallback):
        def _on_rollout_start(self) -> None:
            note()

        def _on_step(self) -> bool:
            return True

    return Timer()


def host_iteration() -> None:
    def states(lm: LanguageModel, row: Any, _: Any, places: np.ndarray, *__: Any, **___: Any) -> torch.Tensor:
        return lm.net.get_decoder().norm.weight.expand(len(places), -1)

    def logprobs(_: Any, hidden_NH: torch.Tensor, *__: Any, **___: Any) -> tuple[torch.Tensor, torch.Tensor]:
        return -hidden_NH[:, 0], hidden_NH[:, 0].detach()

    def as_on_a_gpu(batches: Batches, *arguments: Any) -> Batch:
        lm = batches.passes.policy.lm
        lm.uses_varlen, lm.tokens_at_once = True, 8192
        lm._packed_states = functools.partial(states, lm)
        starts.append(time.perf_counter())
        return next_batch(batches, *arguments)

    starts, next_batch = list[float](), Batches.next
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(choice, "backend_for", FreeBackend),
        mock.patch.object(models, "token_logprobs", logprobs),
        mock.patch.object(Batches, "next", as_on_a_gpu),
    ):
        config = qwen_config("tiny")
        config.update({"vocab_size": N_WORDS, "hidden_size": 8})
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        write_tokenizer(Path(folder), N_WORDS)
        keys = gpu_workloads.config_of(WORK, folder)
        keys["run"] |= {"iterations": 8, "output": f"{folder}/run"}
        rl4text.train(keys)
    seconds = statistics.median(np.diff(starts)[1:])
    print(f"host-iteration: {seconds:.2f} s for gpu-math's {WORK.n_rows} episodes. The target is under 0.3.")


def compiles() -> None:
    """Only a GPU shows those that Inductor adds. `make gpu-check` prints them."""
    use_test_helpers()
    from tests import fake_cuda

    work, counts = gpu_workloads.WORKLOADS["tiny-grpo"], list[int]()
    with tempfile.TemporaryDirectory() as folder, fake_cuda.gpu(recorded=False) as gpu:
        keys = gpu_workloads.config_of(work, gpu_workloads.write_model(work, Path(folder)))
        keys["model"] |= {"compile": True, "precision": "bfloat16"}
        keys["data"]["eval_size"] = 3
        callback = timer(lambda: counts.append(len(gpu.compiled)))
        keys["run"] |= {"iterations": 5, "eval_every": 2, "output": f"{folder}/run", "callbacks": [callback]}
        rl4text.train(keys)
        late = len(gpu.compiled) - counts[1]
    print(f"compiles: {counts[1]} up to the end of the first iteration, and {late} in the next four. The target is 0.")


ROWS = {row.__name__.replace("_", "-"): row for row in (host_step, host_iteration, compiles)}

if __name__ == "__main__":
    if not set(sys.argv[1:]) <= set(ROWS):
        raise SystemExit(__doc__)
    print(f"host on {machine()}")
    for name in sys.argv[1:] or ROWS:
        ROWS[name]()
