"""The built-in sampler on long episodes. `uneven` is timed, also within `hybrid-turns`. The others only count.

usage: sampling.py [uneven | many-turns | hybrid-turns | long-context | device-waits] ...
"""

import contextlib
import multiprocessing
import random
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import public_data
import torch
import toy
from measure import machine, use_test_helpers
from transformers import AutoTokenizer, MistralConfig, MistralForCausalLM, Qwen3_5ForCausalLM, Qwen3_5TextConfig
from workloads import SMOL

import rl4text
from rl4text.models.decoding.decoder import Decoder
from rl4text.models.model import Model
from rl4text.models.settings import ModelSettings, Sampling
from rl4text.models.tokenizer import Vocabulary
from rl4text.models.weights.load import load_model
from rl4text.sampling.builtin import BuiltinSampler
from rl4text.sampling.sampler import Request, SamplingParams


def tiny_net(window: int | None = None) -> MistralForCausalLM:
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    torch.manual_seed(0)
    config = MistralConfig(vocab_size=len(toy.WORDS), num_hidden_layers=2, sliding_window=window, **sizes)
    return MistralForCausalLM(config)


def hybrid_net(n_words: int, hidden_size: int) -> Qwen3_5ForCausalLM:
    """Three of its four layers are recurrent, as in Qwen3.5."""
    sizes = {"hidden_size": hidden_size, "intermediate_size": 3 * hidden_size, "num_hidden_layers": 4}
    heads = dict.fromkeys(["num_attention_heads", "linear_num_key_heads", "linear_num_value_heads"], 4)
    widths = dict.fromkeys(["head_dim", "linear_key_head_dim", "linear_value_head_dim"], hidden_size // 4)
    torch.manual_seed(0)
    return Qwen3_5ForCausalLM(Qwen3_5TextConfig(vocab_size=n_words, num_key_value_heads=2, **sizes, **heads, **widths))


def sampler_of(model: Any, device: str, max_batch: int) -> Callable[[Sequence[list[int]], Sequence[int]], None]:
    """It gives each prompt a completion of exactly so many tokens."""
    lm = load_model(ModelSettings(name=model, precision="float32"), torch.device(device))
    endless = Vocabulary(None, lm.vocabulary_size, 0, frozenset(), frozenset())
    sampler, params = BuiltinSampler(Model(lm)), SamplingParams(Sampling(max_batch=max_batch), endless)

    def sample(prompts: Sequence[list[int]], lengths: Sequence[int]) -> None:
        rows = enumerate(zip(prompts, lengths, strict=True))
        sampler.sample([Request(prompt, length, seed, params) for seed, (prompt, length) in rows])

    return sample


def random_prompts(lengths: Sequence[int]) -> list[list[int]]:
    return [random.choices(range(len(toy.WORDS)), k=length) for length in lengths]


@contextlib.contextmanager
def noting(owner: Any, name: str, note: Callable[..., Any]) -> Iterator[list[Any]]:
    """`note` of each call's result and arguments."""
    own, notes = getattr(owner, name), []

    def noted(*arguments: Any, **keys: Any) -> Any:
        result = own(*arguments, **keys)
        notes.append(note(result, *arguments))
        return result

    with mock.patch.object(owner, name, noted):
        yield notes


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    """In a process of its own, as a peak of memory never falls, and the second device changes torch for good."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def uneven(model: Any = SMOL) -> None:
    """Equal completions go in 8 equal batches. So two are timed, one before the unequal ones and one after."""
    if not public_data.is_available(public_data.GSM8K, "uneven"):
        return
    tokenizer, sample = AutoTokenizer.from_pretrained(SMOL), sampler_of(model, "cpu", max_batch=16)
    questions = public_data.gsm8k_questions()[:16]
    prompts = [tokenizer.encode(question) for question in questions for _ in range(8)]
    lengths = random.sample([8 + round(row * 248 / 127) for row in range(128)], 128)

    def timed(rows: slice, lengths: Sequence[int]) -> tuple[float, int]:
        with noting(Decoder, "decode", lambda *_: None) as steps:
            start = time.perf_counter()
            sample(prompts[rows], lengths)
            return time.perf_counter() - start, len(steps)

    timed(slice(16), [2] * 16)
    first, mixed, last = timed(slice(16), [256] * 16), timed(slice(128), lengths), timed(slice(112, 128), [256] * 16)
    seconds, steps = (own / (4 * (a + b)) for own, a, b in zip(mixed, first, last, strict=True))
    tokens = sum(lengths) / (128 * 256)
    print(f"uneven: {tokens:.0%} of the tokens take {steps:.0%} of the steps and {seconds:.0%} of the time,")
    print(f"  which is {seconds / tokens:.2f} times their share. The target is within 1.15.")


class Talker(rl4text.TextGenEnv):
    def reply(self, messages: Any) -> rl4text.Reply:
        return rl4text.Reply("good bad a b c d")


def characters(completion: str) -> float:
    return len(completion)


def many_turns(net: Any = None) -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        noting(BuiltinSampler, "submit", lambda future, _, request: (request, future)) as turns,
        noting(Decoder, "prefill", lambda _, __, ids_N, pieces: len(ids_N)) as prefilled,
        noting(Decoder, "decode", lambda _, __, ids_B, pieces: len(ids_B)) as decoded,
    ):
        toy.write(Path(folder))
        limits = {"max_turns": 30, "max_prompt_length": 8, "max_episode_length": 2000}
        config = {
            "model": {"name": net or tiny_net(), "tokenizer": f"{folder}/toy", "precision": "float32", "device": "cpu"},
            "data": {"train": f"{folder}/prompts.txt"},
            "rewards": [characters],
            "env": {"id": Talker, "n_envs": 16, "n_workers": 0, **limits},
            "algorithm": {"id": "grpo"},
            "run": {"iterations": 1, "output": f"{folder}/run", "tensorboard": False},
        }
        rl4text.train(config)
    lengths = {request.episode: len(request.prompt) + len(future.result().tokens) for request, future in turns}
    times = (sum(prefilled) + sum(decoded)) / sum(lengths.values())
    print(f"many-turns: {len(lengths)} episodes of {len(turns) / len(lengths):.0f} turns.")
    print(f"  {times:.2f} times their tokens go through the model in sampling. The target is under 1.3.")


def hybrid_turns() -> None:
    print("hybrid-turns: the same targets, with a small Qwen3.5.")
    many_turns(hybrid_net(len(toy.WORDS), 32))
    uneven(hybrid_net(len(AutoTokenizer.from_pretrained(SMOL)), 256))


def memory(length: int, window: int | None) -> float:
    """MiB at the peak, above that of short prompts."""
    sample, peaks = sampler_of(tiny_net(window), "cpu", max_batch=16), []
    for longest in 16, length:
        sample(random_prompts([longest - row * longest // 64 for row in range(16)]), [8] * 16)
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    return (peaks[1] - peaks[0]) / 1024


def long_context() -> None:
    print("long-context: 16 unequal prompts. The target is linear, and under 400 MiB at 6,000.")
    for name, window in ("without a window", None), ("with a sliding window", 512):
        print(f"  {name}:", ", ".join(f"{apart(memory, n, window):.0f} MiB at {n:,}" for n in (1600, 6000, 16000)))


def waits(n_tokens: int) -> int:
    use_test_helpers()
    from tests import pretend_gpu

    sample = sampler_of(tiny_net(), pretend_gpu.NAME, max_batch=16)
    with pretend_gpu.counting() as seen:
        sample(random_prompts(range(8, 24)), [n_tokens] * 16)
    return seen.waits.total()


def device_waits() -> None:
    print(f"device-waits: {apart(waits, 64)} for 64 tokens of 16 rows. The target is one in 8 tokens.")


random.seed(0)
ROWS = {row.__name__.replace("_", "-"): row for row in (uneven, many_turns, hybrid_turns, long_context, device_waits)}

if __name__ == "__main__":
    if not set(sys.argv[1:]) <= set(ROWS):
        raise SystemExit(__doc__)
    print(f"sampling on {machine()}")
    for name in sys.argv[1:] or ROWS:
        ROWS[name]()
