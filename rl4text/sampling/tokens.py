"""From a distribution to a token."""

import numpy as np
import torch
from torch import Tensor

from rl4text.errors import Diverged
from rl4text.models.logprobs import entropy, log_distribution
from rl4text.models.model import Model
from rl4text.models.settings import Sampling
from rl4text.models.tokenizer import Vocabulary
from rl4text.models.truncation import most_likely, pack_bits
from rl4text.sampling.sampler import SamplingParams, TopMask


def uniform_numbers(count: int, seed: int) -> Tensor:
    """In (0, 1]. A longer draw begins with a shorter one."""
    return 1 - torch.rand(count, generator=torch.Generator().manual_seed(seed))


def draw(
    params: SamplingParams,
    model: Model,
    hidden_BH: Tensor,
    logits_BV: Tensor,
    of_mask_BV: Tensor | None,
    too_short_B: Tensor,
    uniform_B: Tensor,
) -> dict[str, Tensor]:
    """Each row's `token`, and a `Turn`'s columns for it. `of_mask_BV` are the logits of the mask's model."""
    columns, allowed_BV = {}, None
    if params.mask is not None and of_mask_BV is not None:
        allowed_BV = _allowed(params.mask, of_mask_BV, params, too_short_B)
        columns["allowed"] = pack_bits(allowed_BV)
    if model.value_head is not None and model.critic is None:
        columns["values"] = model.values_of(hidden_BH)
    logp_BV = log_distribution(logits_BV, params.settings.training_temperature, allowed_BV)
    tokens_B = pick(logp_BV, params.settings, params.vocabulary, too_short_B, uniform_B)
    return {
        "token": tokens_B,
        "logp": logp_BV.gather(1, tokens_B[:, None])[:, 0],
        "entropy": entropy(logp_BV),
        **columns,
    }


def check_finite(logp: np.ndarray) -> None:
    if np.isnan(logp).any():
        raise Diverged("The model's logits are NaN. Lower the learning rate, or set model.precision to float32.")


def pick(logp_BV: Tensor, settings: Sampling, vocabulary: Vocabulary, too_short_B: Tensor, uniform_B: Tensor) -> Tensor:
    """A token for each row, given a uniform number in (0, 1]. Rows that are `too_short_B` get no EOS."""
    logp_BV = eligible(logp_BV, settings, vocabulary, too_short_B)
    if settings.temperature == 0:
        return logp_BV.argmax(1)
    p_BV = logp_BV.softmax(1)
    if settings.top_k or settings.top_p:
        p_BV = p_BV * most_likely(p_BV, settings.top_k, settings.top_p)
    mass_BV = p_BV.cumsum(1)
    return torch.searchsorted(mass_BV, uniform_B[:, None] * mass_BV[:, -1:])[:, 0].clamp(max=mass_BV.shape[1] - 1)


def eligible(logits_BV: Tensor, settings: Sampling, vocabulary: Vocabulary, too_short_B: Tensor) -> Tensor:
    """Without the ids past the tokenizer's, those that stand for pixels, or an EOS that would come too early."""
    logits_BV = logits_BV[:, : vocabulary.size]
    if vocabulary.image_ids or settings.min_new_tokens:
        logits_BV = logits_BV.clone()
    for id in vocabulary.image_ids:  # One at a time, as a list of ids would have to be copied to the device.
        logits_BV[:, id].fill_(-torch.inf)
    for id in vocabulary.eos_ids if settings.min_new_tokens else ():
        logits_BV[:, id : id + 1].masked_fill_(too_short_B[:, None], -torch.inf)
    return logits_BV


def _allowed(mask: TopMask, logits_BV: Tensor, params: SamplingParams, too_short_B: Tensor) -> Tensor:
    """The mask always holds a token that may be sampled, also where it would hold only EOS, too early."""
    top_k, top_p = (mask.top, None) if isinstance(mask.top, int) else (None, mask.top)
    p_BV = (logits_BV.float() / params.settings.training_temperature).softmax(-1)
    best_B = eligible(logits_BV, params.settings, params.vocabulary, too_short_B).argmax(1)
    return most_likely(p_BV, top_k, top_p, mask.at_least).scatter(1, best_B[:, None], True)
