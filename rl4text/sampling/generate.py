"""Completions as text, with no environment."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import torch

from rl4text.data.encoding.prompts import PromptEncoder
from rl4text.errors import UsageError
from rl4text.models.model import Policy
from rl4text.models.settings import EvalSampling
from rl4text.models.tokenizer import check_context, load_processor
from rl4text.sampling.builtin import BuiltinSampler
from rl4text.sampling.sampler import Request, SamplingParams
from rl4text.types import Sample


def encoder_for(policy: Policy) -> PromptEncoder:
    """One that cuts nothing."""
    processor = functools.partial(load_processor, policy.settings)
    return PromptEncoder(
        policy.tokenizer, None, chat_template_kwargs=policy.chat_template_kwargs, load_processor=processor
    )


def generate(policy: Policy, samples: Sequence[Sample], max_tokens: int, settings: EvalSampling) -> list[str]:
    if policy.tokenizer is None:
        raise UsageError('generate needs a tokenizer, as in policy_kwargs={"model": {"name": m, "tokenizer": t}}.')
    encode = encoder_for(policy)
    prompts = [encode(sample).ids for sample in samples]
    check_context(policy.lm.net.config, max(map(len, prompts), default=0), max_tokens)
    vocabulary = replace(policy.vocabulary, stop=tuple(settings.stop))
    params, seeds = SamplingParams(settings, vocabulary), torch.randint(2**32, [len(prompts)]).tolist()
    requests = [Request(prompt, max_tokens, seed, params) for prompt, seed in zip(prompts, seeds, strict=True)]
    return [
        vocabulary.continuation(
            prompt if isinstance(sample.prompt, str) and not sample.images else (),
            turn.tokens[:-1] if turn.tokens[-1] in vocabulary.eos_ids else turn.tokens,
        )
        for sample, prompt, turn in zip(samples, prompts, BuiltinSampler(policy).sample(requests), strict=True)
    ]
