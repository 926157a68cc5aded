"""Iterations at a real size on a GPU, through `rl4text.train` with default settings, or through TRL's GRPO.

usage: gpu_workloads.py WORKLOAD [rl4text|trl] [key=value ...]

The models have Qwen2.5's shapes and random weights, so nothing is downloaded. Each token ends its completion with a
fixed probability, so lengths are uneven, as in real runs. rl4text is told of a long run, so that it compiles, and is
stopped after a few iterations. The first is a warm-up.
"""

import json
import math
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
from random_models import qwen_config, text, write_tokenizer
from stable_baselines3.common.callbacks import BaseCallback
from toy import evenness
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback

import rl4text
from rl4text.models.forward import fallbacks

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
GROUP, TIMED = 8, 4
LEARNING_RATE = 1e-9
"""So that the lengths of completions do not drift."""
LORA = {"r": 16, "lora_alpha": 32, "target_modules": "all-linear"}


class Workload(NamedTuple):
    size: str
    n_rows: int
    prompt_length: int
    mean_length: int
    """Each token ends its completion with a probability of one in this. Stored answers have this length."""
    max_length: int
    algorithm: str = "grpo"
    lora: bool = False
    least_gib: int = 0
    """Of a card that it fits on."""


WORKLOADS = {
    "gpu-math": Workload("1.5B", 256, 200, 250, 512, least_gib=38),
    "gpu-lora": Workload("7B", 128, 200, 250, 512, lora=True, least_gib=30),
    "gpu-long": Workload("1.5B", 64, 200, 1000, 2048, least_gib=44),
    **{f"gpu-{id}": Workload("0.5B", 64, 200, 250, 512, id, least_gib=14) for id in ("ppo", "sft", "dpo")},
    **{f"tiny-{id}": Workload("tiny", 16, 6, 6, 12, id) for id in ("grpo", "ppo", "sft", "dpo")},
}


@torch.no_grad()
def write_model(work: Workload, parent: Path) -> str:
    """Its folder. One coordinate of the state is large and steady, and it sets the EOS's odds."""
    folder = parent / f"{work.size}-{work.mean_length}"
    if not (folder / "tokenizer").exists():
        torch.manual_seed(0)
        with torch.device(DEVICE):
            net = AutoModelForCausalLM.from_config(qwen_config(work.size), dtype=torch.bfloat16).eval()
        for layer in net.model.layers:
            layer.self_attn.o_proj.weight /= 1000
            layer.mlp.down_proj.weight /= 1000
        net.model.embed_tokens.weight[:, 0] = net.lm_head.weight[:, 0] = 0.25
        net.lm_head.weight[0, 1:] = 0
        net.model.norm.weight[2::2] = -1  # Or tied embeddings would repeat the last token.
        hidden_NH = net.model(torch.randint(2, 256, (4, 200), device=DEVICE)).last_hidden_state.flatten(0, 1)
        logits_NV = net.lm_head(hidden_NH).float()
        odds = (logits_NV[:, 0] - logits_NV[:, 1:].logsumexp(1)).mean()
        net.lm_head.weight[0, 0] += (-math.log(work.mean_length - 1) - odds) / hidden_NH[:, 0].float().mean()
        net.save_pretrained(folder)
        write_tokenizer(folder, net.config.vocab_size)
        del net, layer
        torch.cuda.empty_cache()
    return str(folder)


def config_of(work: Workload, folder: str) -> dict[str, Any]:
    answers = {"grpo": [], "ppo": [], "sft": ["answer"], "dpo": ["chosen", "rejected"]}[work.algorithm]
    rows = [
        {"prompt": text(work.prompt_length, n)} | {key: " " + text(work.mean_length, f"{key}{n}") for key in answers}
        for n in range(work.n_rows)
    ]
    return {
        "model": {"name": folder, "tokenizer": f"{folder}/tokenizer", "lora": LORA if work.lora else None},
        "data": {"train": rows, "chat": False, **({"ground_truth": "answer"} if work.algorithm == "sft" else {})},
        "rewards": [] if answers else [f"{Path(__file__).with_name('toy.py')}:evenness"],
        "env": {"n_envs": work.n_rows, "max_prompt_length": work.prompt_length, "max_episode_length": work.max_length},
        "algorithm": {"id": work.algorithm, "learning_rate": LEARNING_RATE},
        "run": {"iterations": 1000, "save_every": 1000},
    }


class Stopwatch:
    """It prints each iteration as it ends, and after the last, the medians."""

    def __init__(self, n_timed: int) -> None:
        self.n_timed, self.start, self.sampled, self.laps = n_timed, 0.0, 0.0, list[tuple[float, float, int]]()
        self.n_compiled = self.n_late = 0

    def begin(self) -> None:
        self.start = self.sampled = now()

    def end(self, n_tokens: int) -> bool:
        """Returns whether enough have been timed."""
        self.laps.append((now() - self.start, self.sampled - self.start, n_tokens))
        n_new = torch._dynamo.utils.counters["stats"]["unique_graphs"] - self.n_compiled
        self.n_compiled, self.n_late = self.n_compiled + n_new, self.n_late + n_new * (len(self.laps) > 1)
        print(
            "    {:.2f} s, of which sampling {:.2f}; {} tokens;".format(*self.laps[-1]), n_new, "compiled", flush=True
        )
        return len(self.laps) > self.n_timed

    def report(self, name: str) -> None:
        seconds, sampling, tokens = map(statistics.median, zip(*self.laps[1:], strict=True))
        mean = statistics.fmean(lap[0] for lap in self.laps[1:])
        peak = torch.cuda.max_memory_allocated() / 2**30 if DEVICE == "cuda" else 0
        parts = f"{seconds:.2f} s (mean {mean:.2f}), of which sampling {sampling:.2f}; {tokens:.0f} tokens"
        print(f"  {name}: {parts}; peak {peak:.1f} GiB; {self.n_late} compiled after the warm-up", flush=True)


def now() -> float:
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def time_rl4text(name: str, folder: str, overrides: list[str]) -> None:
    class Timer(BaseCallback):
        def _on_rollout_start(self) -> None:
            if watch.start and watch.end(int(self.locals["rollouts"].trained_BT.sum())):
                watch.report(f"{name}, rl4text")
                os._exit(bool(fallbacks.reported))  # Before the save of a large model.
            watch.begin()

        def _on_rollout_end(self) -> None:
            watch.sampled = now()

        def _on_step(self) -> bool:
            return True

    watch, config = Stopwatch(TIMED), config_of(WORKLOADS[name], folder)
    config["run"] |= {"output": tempfile.mkdtemp(dir=Path(folder).parent), "callbacks": [Timer()]}
    for override in overrides:
        section, key, value = override.replace("=", ".", 1).split(".", 2)
        config.setdefault(section, {})[key] = json.loads(value)
    rl4text.train(config)


def time_trl(name: str, folder: str) -> None:
    """Set up for speed: bfloat16 weights, no gradient checkpointing, and sampling by `generate`."""
    import datasets
    import peft
    from trl import GRPOConfig, GRPOTrainer

    class Timer(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            watch.begin()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            watch.end(lengths.pop())

    def reward(completions: list[str], completion_ids: list[list[int]], **_: Any) -> list[float]:
        watch.sampled = now()
        lengths.append(sum(map(len, completion_ids)))
        return [evenness(completion) for completion in completions]

    work, watch, lengths = WORKLOADS[name], Stopwatch(1), list[int]()
    torch.backends.cuda.enable_cudnn_sdp(False)  # It builds a graph for each new shape.
    rows = 16 if work.max_length <= 512 else 4
    settings = GRPOConfig(
        output_dir=tempfile.mkdtemp(dir=Path(folder).parent), per_device_train_batch_size=rows, num_generations=GROUP,
        gradient_accumulation_steps=work.n_rows // rows, max_completion_length=work.max_length, beta=0.0, max_steps=2,
        bf16=DEVICE == "cuda", use_cpu=DEVICE == "cpu", gradient_checkpointing=False, learning_rate=LEARNING_RATE,
        report_to=[], save_strategy="no", disable_tqdm=True, logging_steps=1000,
    )  # fmt: skip
    GRPOTrainer(
        model=AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16),
        processing_class=AutoTokenizer.from_pretrained(f"{folder}/tokenizer"),
        train_dataset=datasets.Dataset.from_list(config_of(work, folder)["data"]["train"]),
        peft_config=peft.LoraConfig(**LORA) if work.lora else None,
        reward_funcs=reward, args=settings, callbacks=[Timer()],
    ).train()  # fmt: skip
    watch.report(f"{name}, TRL")


if __name__ == "__main__":
    if not sys.argv[1:] or sys.argv[1] not in WORKLOADS:
        sys.exit(f"{__doc__}\nThe workloads are {', '.join(WORKLOADS)}.")
    parent = Path(os.environ.get("RL4TEXT_MODELS") or Path(tempfile.gettempdir(), "rl4text-benchmark-models"))
    model = write_model(WORKLOADS[sys.argv[1]], parent)
    if sys.argv[2:3] == ["trl"]:
        time_trl(sys.argv[1], model)
    else:
        time_rl4text(sys.argv[1], model, [argument for argument in sys.argv[2:] if "=" in argument])
