"""Whether a server can sample for a policy: its flags and model, and the log-probabilities that it gives."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from transformers import AutoConfig

from rl4text.sampling.vllm.client import Client, Rejected
from rl4text.sampling.vllm.command import ServeCommand
from rl4text.sampling.vllm.weights import Weights

FLOAT32_TOLERANCE, HALF_TOLERANCE, QUANTIZED_TOLERANCE = 0.01, 0.1, 1.0
"""Of the mean difference between a token's two log-probabilities, in nats. docs/results.md has what was measured."""

_SHAPE = (
    *("model_type", "vocab_size", "hidden_size", "intermediate_size"),
    *("num_hidden_layers", "num_attention_heads", "num_key_value_heads"),
)


class Unfit(Exception):
    """Its message continues "The server ..."."""


@dataclass(frozen=True)
class Expected:
    """Of any server of a run."""

    command: ServeCommand
    model_config: Any
    vocabulary_size: int
    """Of the output layer."""
    tolerance: float
    """For the rounding on our side, or what the user gave."""
    is_tolerance_given: bool


@dataclass(frozen=True)
class Served:
    name: str
    root: str
    """Where it loaded its model from when it started."""
    tolerance: float


async def inspect(client: Client, expected: Expected) -> Served:
    """Before any weights are sent, as those of another shape leave a server broken until it is restarted."""
    card = (await client.ask("/v1/models"))["data"][0]
    config = (await client.ask("/server_info?config_format=json"))["vllm_config"]
    model, command = config["model_config"], expected.command
    if model["logprobs_mode"] != "processed_logprobs":
        raise Unfit("lacks --logprobs-mode processed_logprobs, so its log-probabilities ignore the temperature.")
    if card["max_model_len"] < command.context:
        limits = f"env.max_prompt_length and env.max_episode_length add up to {command.context}"
        raise Unfit(f"has --max-model-len {card['max_model_len']}, and {limits}.")
    if command.lora_rank is not None:
        if not (lora := config["lora_config"]):
            raise Unfit("lacks --enable-lora. If vLLM has no LoRA for this model, set sampling.merge_lora.")
        if lora["max_lora_rank"] < command.lora_rank:
            raise Unfit(f"has --max-lora-rank {lora['max_lora_rank']}, and the adapter's rank is {command.lora_rank}.")
    if difference := _other_shape(card["root"], expected) or await _other_vocabulary(client, card["id"], expected):
        raise Unfit(f"has another model, {card['root']}: {difference}.")
    rounding = FLOAT32_TOLERANCE if model["dtype"] == "torch.float32" else HALF_TOLERANCE
    own = 0 if expected.is_tolerance_given else QUANTIZED_TOLERANCE if model["quantization"] else rounding
    return Served(card["id"], card["root"], max(expected.tolerance, own))


async def compare(client: Client, address: dict[str, str], weights: Weights, tolerance: float) -> float:
    """Returns the mean difference from our log-probabilities. `address` has a request's `model` and `cache_salt`."""
    ids = weights.probe_ids
    body = {**address, "prompt": ids[:-1], "max_tokens": 1, "temperature": 0, "logprobs": 5}
    body["return_tokens_as_token_ids"] = True
    cached, fresh = [
        (await client.ask("/v1/completions", body | more, client.max_wait))["choices"][0]
        for more in ({}, {"prompt_logprobs": 0})  # With the second, vLLM does not read its prefix cache.
    ]
    theirs = [found[str(id)]["logprob"] for id, found in zip(ids[1:-1], fresh["prompt_logprobs"][1:], strict=True)]
    if not (gap := _mean_gap(theirs, weights.probe_logp[:-1])) <= tolerance:
        raise Unfit(
            f"has another model, or has not taken the weights of step {weights.version}: its log-probabilities differ "
            f"from the policy's by {gap:.3g} a token, and sampling.tolerance is {tolerance:g}."
        )
    likeliest = [sorted(choice["logprobs"]["top_logprobs"][0].values())[::-1] for choice in (cached, fresh)]
    # One place is noisier than the mean over many.
    if not (stale := _mean_gap(*likeliest)) <= 3 * tolerance:
        raise Unfit(f"has a stale prefix cache, which moves its log-probabilities by {stale:.3g}.")
    return gap


def _mean_gap(first: Sequence[float], second: Sequence[float]) -> float:
    return fmean([abs(one - other) for one, other in zip(first, second, strict=False)] or [0])


def _other_shape(root: str, expected: Expected) -> str | None:
    """vLLM does not tell its model's sizes, so they are known only where this machine has that model too."""
    with contextlib.suppress(OSError, ValueError):
        theirs = AutoConfig.from_pretrained(root, local_files_only=True, trust_remote_code=False).get_text_config()
        ours = expected.model_config.get_text_config()
        for key in _SHAPE:
            if (there := getattr(theirs, key, None)) != (here := getattr(ours, key, None)):
                return f"its {key} is {there}, and the policy's {here}"
    return None


async def _other_vocabulary(client: Client, name: str, expected: Expected) -> str | None:
    async def has(id: int) -> bool:
        body = {"model": name, "prompt": [0], "max_tokens": 1, "logit_bias": {id: 1}}
        try:
            await client.ask("/v1/completions", body, client.max_wait)
        except Rejected as error:
            if "vocab" not in str(error):
                raise
            return False
        return True

    size = expected.vocabulary_size
    return None if await has(size - 1) and not await has(size) else f"its vocabulary is not of {size} tokens"
