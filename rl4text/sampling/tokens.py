"""From a distribution to a token."""

import torch
from torch import Tensor

from rl4text.models.settings import Sampling
from rl4text.models.tokenizer import Vocabulary
from rl4text.models.truncation import most_likely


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
    if vocabulary.image_ids:
        logits_BV = logits_BV.index_fill(1, torch.tensor(vocabulary.image_ids, device=logits_BV.device), -torch.inf)
    if settings.min_new_tokens:
        eos = [id for id in vocabulary.eos_ids if id < logits_BV.shape[1]]
        logits_BV = logits_BV.clone()
        logits_BV[:, eos] = logits_BV[:, eos].masked_fill(too_short_B[:, None], -torch.inf)
    return logits_BV
