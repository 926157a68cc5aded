"""Runs on Qwen2 models that are built from configs, so that nothing is downloaded."""

import contextlib
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from toy import evenness
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen2Config
from transformers.utils import logging

from rl4text.experiment.checks.plan import Plan
from rl4text.experiment.config.schema import Config
from rl4text.support.imports import keep_tensorflow_out
from rl4text.training.batches import Batches
from rl4text.training.loop import Loop
from rl4text.training.schedule import Position

SIZES = {  # Layers, hidden size, MLP size, heads, KV heads, vocabulary. The last three are Qwen2.5's.
    "tiny": (2, 64, 128, 4, 2, 256),
    "30M": (8, 448, 2048, 7, 1, 8192),
    "20M": (16, 320, 864, 5, 5, 2048),
    "0.5B": (24, 896, 4864, 14, 2, 151_936),
    "1.5B": (28, 1536, 8960, 12, 2, 151_936),
    "7B": (28, 3584, 18944, 28, 4, 152_064),
}
POSITION = Position(0, 1, 1)

logging.disable_progress_bar()


def qwen_config(size: str) -> Qwen2Config:
    keys = "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads vocab_size"
    sizes = dict(zip(keys.split(), SIZES[size], strict=True))
    return Qwen2Config(**sizes, tie_word_embeddings=size != "7B", eos_token_id=0, pad_token_id=0)


def write_tokenizer(folder: Path, n_words: int) -> None:
    """One of a word a token, in `tokenizer/`."""
    words = Tokenizer(models.WordLevel({f"w{id}" if id else "<eos>": id for id in range(n_words)}, "w1"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<eos>").save_pretrained(folder / "tokenizer")


def write_model(parent: Path, size: str, device: str = "cpu", seed: int = 0) -> str:
    """Its folder. In float16 no run can use the file's pages as its weights, which would hide them from a count."""
    folder = parent / f"{size}-{seed}"
    if not folder.exists():
        torch.manual_seed(seed)
        with torch.device(device):
            AutoModelForCausalLM.from_config(config := qwen_config(size)).half().save_pretrained(folder)
        write_tokenizer(folder, config.vocab_size)
    return str(folder)


def text(length: int, seed: int | str) -> str:
    return " ".join(f"w{id}" for id in random.Random(seed).choices(range(2, 256), k=length))


def config_for(model: dict[str, Any], algorithm: dict[str, Any], rows: int, prompt: int, completion: int) -> Config:
    """Every row is as long as it may be."""
    answers = {"answer": 1, "chosen": 2, "rejected": 3}
    samples = [
        {"prompt": text(prompt, n), **{key: " " + text(completion - 1, 4 * n + k) for key, k in answers.items()}}
        for n in range(rows)
    ]
    pairs = algorithm["id"] in ("dpo", "reward_model")
    return Config.parse(
        {
            "model": {"tokenizer": f"{model['name']}/tokenizer", **model},
            "algorithm": algorithm,
            "data": {"train": samples, "chat": False, **({} if pairs else {"ground_truth": "answer"})},
            "rewards": [] if pairs else [evenness],
            "env": {"n_envs": rows, "n_workers": 0, "max_prompt_length": prompt, "max_episode_length": completion},
            "sampling": {"min_new_tokens": completion},
        }
    )


@contextlib.contextmanager
def started(config: Config) -> Iterator[tuple[Loop, Batches]]:
    """A run that writes nothing."""
    keep_tensorflow_out()
    from rl4text.experiment.run import build

    plan = Plan(config)
    with build.started_agent(plan) as agent:
        loop = build.make_loop(plan)
        batches = loop.batches(agent)
        with contextlib.closing(batches.collector):
            yield loop, batches


def iterate(loop: Loop, batches: Batches) -> None:
    loop.learn(batches.next(loop.learner.state.iterations, POSITION), POSITION)
