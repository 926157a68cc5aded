"""The update's side of `long-context` and `device-waits`, with a model too small to count.

usage: update.py [memory TOKENS WINDOW ROWS | waits]
"""

import json
import resource
import sys
from collections.abc import Callable
from pathlib import Path

from measure import machine, run, use_test_helpers

LENGTHS = 1600, 6000, 16000
CASES = {"one row": (0, 1), "a sliding window": (512, 1), "two rows of one group": (0, 2), "both": (512, 2)}
"""The window, or 0, and the rows."""


def updater(device: str, layers: int, window: int, n_rows: int) -> Callable[[int], None]:
    """A step of GRPO on one micro-batch of rows of so many tokens, of which half are their prompt."""
    import torch
    from transformers import MistralConfig, MistralForCausalLM

    from rl4text import Rollouts
    from rl4text.algorithms import GRPOAlgorithm
    from rl4text.models.model import Policy
    from rl4text.models.settings import ModelSettings, Sampling
    from rl4text.training.passes import Passes
    from rl4text.training.update import Update

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = MistralConfig(vocab_size=64, num_hidden_layers=layers, sliding_window=window or None, **sizes)
    settings = ModelSettings(name=MistralForCausalLM(config), device=device, precision="float32")
    policy = Policy(settings, Sampling(), 64, (max(LENGTHS), max(LENGTHS)), with_critic=False)
    policy.optimizer = torch.optim.AdamW(policy.parameters())

    def update(length: int) -> None:
        ids_BT, blank = torch.randint(64, (n_rows, length // 2)), [None] * n_rows
        prompts, group_B, ones_BT = [ids_BT[0].tolist()] * n_rows, torch.zeros(n_rows), torch.ones(ids_BT.shape)
        rollouts = Rollouts(
            blank, blank, prompts, group_B, ids_BT, ones_BT > 0, ones_BT, ones_BT, advantages_BT=ones_BT
        )
        Update(GRPOAlgorithm(), Passes(policy, {}, n_rows)).run(rollouts, n_rows, 0, lambda: None)

    return update


def memory(length: int, window: int, n_rows: int) -> float:
    """MiB at the peak, above that of a short row."""
    update, peaks = updater("cpu", 2, window, n_rows), []
    for tokens in 16, length:
        update(tokens)
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    return (peaks[1] - peaks[0]) / 1024


def waits() -> dict[int, int]:
    """By the number of layers."""
    use_test_helpers()
    from tests import pretend_gpu

    found = {}
    for layers in 2, 8:
        update = updater(pretend_gpu.NAME, layers, 8, 2)
        with pretend_gpu.counting() as seen:
            update(32)
        found[layers] = seen.waits.total()
    return found


def measured(*arguments: object) -> float | dict[str, int]:
    """In a process of its own, as a peak never falls."""
    return json.loads(run(Path(__file__), *arguments)[0].splitlines()[-1])


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps({"memory": memory, "waits": waits}[sys.argv[1]](*map(int, sys.argv[2:]))))
    else:
        print(f"long-context in the update, on {machine()}. The target is linear, and under 400 MiB at 6,000.")
        for name, case in CASES.items():
            print(f"  {name}:", ", ".join(f"{measured('memory', n, *case):.0f} MiB at {n:,}" for n in LENGTHS))
        print("device-waits in an update of one micro-batch. The target is none that repeats for each layer.")
        print(" ", ", ".join(f"{count} with {layers} layers" for layers, count in measured("waits").items()))
