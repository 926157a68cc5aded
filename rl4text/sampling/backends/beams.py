"""Beam search, by transformers."""

from collections.abc import Sequence
from typing import Any

from transformers import GenerationConfig

from rl4text.models.forward.inputs import image_inputs, pad
from rl4text.models.model import Model
from rl4text.models.settings import EvalSampling
from rl4text.sampling.sampler import Request, Turn


def search(model: Model, requests: Sequence[Request]) -> list[Turn]:
    lm, params, prompts = model.lm, requests[0].params, [request.prompt for request in requests]
    settings, vocabulary = params.settings, params.vocabulary
    budgets = [request.max_tokens for request in requests]
    assert isinstance(settings, EvalSampling)
    net: Any = lm.net.get_base_model() if lm.has_adapter else lm.net
    ids, mask = pad(prompts, "right" if lm.encoder_decoder else "left", lm.device)
    start = {"decoder_input_ids": lm.decoder_start(len(ids))} if lm.encoder_decoder else {}
    config = GenerationConfig(
        num_beams=settings.num_beams,
        length_penalty=settings.length_penalty,
        min_new_tokens=settings.min_new_tokens,
        max_new_tokens=max(budgets),
        eos_token_id=sorted(vocabulary.eos_ids) or None,
        pad_token_id=vocabulary.pad_id,
        decoder_start_token_id=int(lm.decoder_start(1)[0, 0]),
        suppress_tokens=[*range(vocabulary.size, lm.vocabulary_size), *vocabulary.image_ids] or None,
    )
    own, net.generation_config = net.generation_config, config  # Or its defaults would fill in the rest.
    try:
        found = net.generate(input_ids=ids, attention_mask=mask, **start, **image_inputs(prompts, "left", ids.device))
    finally:
        net.generation_config = own
    rows = found[:, start.get("decoder_input_ids", ids).shape[1] :].tolist()
    return [
        Turn(next((row[:n] for n in range(1, len(row)) if one.params.ends(row[:n], one.max_tokens)), row))
        for row, one in zip(rows, requests, strict=True)
    ]
