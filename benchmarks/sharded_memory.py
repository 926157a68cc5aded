"""A rank's memory under `model.shard`, with 1, 2 and 4 ranks: GRPO on all weights, with a reference, in float32.

usage: tools/loopback-only sharded_memory.py MODEL [URL]    with URL, it samples on that vLLM server
"""

import gc
import json
import os
import subprocess
import sys
import tempfile
import threading
from unittest import mock

import psutil
import torch

import rl4text
from rl4text.models.model import Policy
from rl4text.parallel import ranks


def resident() -> int:
    """Without mapped files."""
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


def tensor_bytes() -> int:
    """Of every tensor in this process, and of the gradients, each storage once."""
    found = [one for one in gc.get_objects() if issubclass(type(one), torch.Tensor)]
    found += [one.grad for one in found if one.is_leaf and one.grad is not None]
    local = (one.to_local() if hasattr(one, "to_local") else one for one in found if not one.is_meta)
    return sum({one.untyped_storage().data_ptr(): one.untyped_storage().nbytes() for one in local}.values())


def as_a_rank(model: str, url: str | None, output: str) -> None:
    def step_and_count(policy: Policy, *arguments: float) -> float:
        held.append(tensor_bytes())
        return step(policy, *arguments)

    def watch() -> None:
        while not done.wait(0.01):
            seen.append(resident())

    held, seen, step, done = [], [resident()], Policy.step, threading.Event()
    threading.Thread(target=watch, daemon=True).start()
    with mock.patch.object(Policy, "step", step_and_count):
        rl4text.train(
            model={"name": model, "shard": True, "precision": "float32"},
            data={"train": [f"The number after {n} is" for n in range(8)], "chat": False},
            rewards=[lambda completion: len(completion)],
            env={"n_envs": 16, "n_workers": 0, "max_prompt_length": 16, "max_episode_length": 8},
            algorithm={"id": "grpo", "group_size": 4, "kl_coef": 0.01},
            sampling={"engine": "vllm", "url": url} if url else {},
            run={"iterations": 2, "output": output, "tensorboard": False},
        )
    done.set()
    with ranks.joined():
        figures = ranks.gather((held[-1], max(seen) - seen[0]))  # The second step has Adam's moments.
        if ranks.is_first():
            print(json.dumps(figures))


def main(model: str, url: str | None = None) -> None:
    print("MiB on each rank: the tensors that it holds at a step; and its peak of resident memory over the run.")
    os.environ["MALLOC_MMAP_THRESHOLD_"] = str(2**17)  # Or glibc keeps freed tensors, and they count as resident.
    for n_ranks in 1, 2, 4:
        with tempfile.TemporaryDirectory() as output:
            launch = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={n_ranks}"]
            command = [sys.executable, *launch, "--local-addr=127.0.0.1", __file__, model, url or "", output]
            figures = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
        held, peaks = ([round(size / 2**20) for size in column] for column in zip(*figures, strict=True))
        print(f"{n_ranks} ranks: {held}; {peaks}", flush=True)


if __name__ == "__main__":
    (as_a_rank if "RANK" in os.environ else main)(*sys.argv[1:])
