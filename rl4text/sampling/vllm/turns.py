"""A request in vLLM's terms, and what vLLM's cuts to a distribution do to the log-probabilities that it reports."""

import heapq
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from rl4text.sampling.sampler import Request, SamplingParams, Turn
from rl4text.sampling.tokens import DrawRule
from rl4text.support.seeds import derive_seed

_MOST_STOP_TEXTS = 4
"""That vLLM takes. Any others are found in its answer."""

# Or the server would take them from the model's generation config.
_NO_PENALTIES = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}


async def write_turn(
    request: Request, vocabulary_size: int, complete: Callable[[dict[str, Any]], Awaitable[Any]]
) -> Turn:
    """Our rules say where it ends. A server that went further is cut, and one that stopped short is asked for more."""
    tokens: list[int] = []
    logp: list[float] = []
    likeliest: list[dict[str, float]] = []
    versions: dict[int, int] = {}
    while True:
        choice = await complete(_body(request, tokens, vocabulary_size))
        versions[len(tokens)] = choice["version"]
        for index, token in enumerate(choice["token_ids"] or ()):
            tokens.append(token)
            logp.append(choice["logprobs"]["token_logprobs"][index])
            if request.params.n_top:
                likeliest.append(choice["logprobs"]["top_logprobs"][index])
            if request.params.ends(tokens, request.max_tokens):
                columns = {"logp": torch.tensor(logp, dtype=torch.float32), **_top(likeliest, request.params.n_top)}
                return Turn.of_versions(tokens, columns, versions)


def _top(likeliest: list[dict[str, float]], n_top: int) -> dict[str, Tensor]:
    """vLLM names each token as `token_id:N`, and adds the sampled one where that is not among the likeliest."""
    if not n_top:
        return {}
    pairs = [heapq.nlargest(n_top, ((logp, name) for name, logp in found.items())) for found in likeliest]
    ids = [[int(name.removeprefix("token_id:")) for _, name in row] for row in pairs]
    logp = [[value for value, _ in row] for row in pairs]
    return {"top_ids": torch.tensor(ids, dtype=torch.int32), "top_logp": torch.tensor(logp, dtype=torch.float32)}


def _body(request: Request, written: list[int], vocabulary_size: int) -> dict[str, Any]:
    settings, vocabulary = request.params.settings, request.params.vocabulary
    room, banned = request.max_tokens - len(written), [*range(vocabulary.size, vocabulary_size), *vocabulary.image_ids]
    return {
        "prompt": [*map(int, request.prompt), *written],
        "seed": derive_seed(request.seed, "rest", len(written)) if written else request.seed,
        "max_tokens": room,
        "min_tokens": min(room, max(0, settings.min_new_tokens - len(written))),
        "temperature": settings.temperature,
        "top_k": settings.top_k or 0,
        "top_p": settings.top_p or 1,
        "min_p": settings.min_p or 0,
        **_NO_PENALTIES,
        "logit_bias": dict.fromkeys(banned, -100) or None,
        "ignore_eos": True,
        "stop_token_ids": sorted(vocabulary.eos_ids),
        "stop": vocabulary.stop[:_MOST_STOP_TEXTS],
        "skip_special_tokens": False,
        "logprobs": request.params.n_top,
        "return_tokens_as_token_ids": True,
        "return_token_ids": True,
    }


def log_kept_mass(logp_NV: Tensor, tokens_N: Tensor, params: SamplingParams, too_short_N: Tensor) -> Tensor:
    """N: the log of the probability that is left after top-k, top-p, min-p and the bans. vLLM divides by that."""
    rule = DrawRule.of(params)
    rule = replace(rule, temperature=rule.temperature and 1.0)  # The log-probabilities are at the temperature already.
    # The server kept the token that it sampled, also where our rounding or newer weights would cut it.
    return rule.eligible(logp_NV, too_short_N, also_B=tokens_N).logsumexp(1)
