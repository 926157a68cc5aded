"""From logits to a token. Shapes: B rows, V the vocabulary, in C chunks of K."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from rl4text.errors import Diverged
from rl4text.models.forward.truncation import most_likely, pack_bits
from rl4text.models.model import Model
from rl4text.sampling.sampler import SamplingParams

_CHUNK = 128
_NEVER = -1e30
"""A logit whose probability is 0. With minus infinity, 0 times the logit would put NaN in the entropy."""

Caller = Callable[..., Any]
"""Calls its first argument with the others, as `Compiler.by_rows` does."""


def _plainly(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)


@dataclass(frozen=True)
class DrawRule:
    """All settings that decide a token. Rows with equal rules can be drawn together."""

    temperature: float
    """0 is greedy."""
    top_k: int | None
    top_p: float | None
    min_p: float | None
    min_new_tokens: int
    n_tokens: int
    """No later id is sampled."""
    eos_ids: frozenset[int]
    image_ids: tuple[int, ...]
    mask: tuple[int | None, float | None, int] | None
    """NLPO's top-k, top-p and least number of tokens."""
    n_top: int = 0

    @classmethod
    def of(cls, params: SamplingParams) -> Self:
        keys, words, mask = params.settings, params.vocabulary, params.mask
        top: tuple[int | None, float | None, int] | None = None
        if mask is not None:
            top = (mask.top, None, mask.at_least) if isinstance(mask.top, int) else (None, mask.top, mask.at_least)
        cuts = keys.temperature, keys.top_k, keys.top_p, keys.min_p, keys.min_new_tokens
        return cls(*cuts, words.size, words.eos_ids, words.image_ids, top, params.n_top)

    def draw(
        self,
        model: Model,
        hidden_BH: Tensor,
        logits_BV: Tensor,
        of_mask_BV: Tensor | None,
        too_short_B: Tensor,
        uniform_B: Tensor,
        call: Caller = _plainly,
    ) -> dict[str, Tensor]:
        """Each row's `token`, and a `Turn`'s columns for it. `of_mask_BV` are the logits of the mask's model.

        Nothing here waits for the device or reads the host's memory, so a CUDA graph can hold it.
        """
        columns, temperature = {}, self.temperature or 1.0
        if self.mask is not None and of_mask_BV is not None:
            allowed_BV = most_likely((of_mask_BV.float() / temperature).softmax(1), *self.mask)
            # The mask always holds a token that may be sampled, also where it would hold only EOS, too early.
            allowed_BV.scatter_(1, self._unbanned(of_mask_BV, too_short_B).argmax(1, keepdim=True), True)
            columns["allowed"], logits_BV = pack_bits(allowed_BV), logits_BV.masked_fill(~allowed_BV, -torch.inf)
        if model.value_head is not None and model.critic is None:
            columns["values"] = model.values_of(hidden_BH)
        lse_BC, mean_BC = call(_by_chunk, logits_BV, temperature)
        lse_B = lse_BC.logsumexp(1)
        eligible_BV = self.eligible(logits_BV, too_short_B)
        tokens_B = self._pick(eligible_BV, uniform_B, lse_BC if eligible_BV is logits_BV else None, call)
        logp_B = logits_BV.gather(1, tokens_B[:, None])[:, 0].float() / temperature - lse_B
        if self.n_top:
            top_BK, ids_BK = logits_BV.topk(min(self.n_top, logits_BV.shape[1]))
            columns |= {"top_ids": ids_BK.int(), "top_logp": top_BK.float() / temperature - lse_B[:, None]}
        entropy_B = lse_B - (lse_BC.softmax(1) * mean_BC).sum(1)
        return {"token": tokens_B, "logp": logp_B, "entropy": entropy_B.clamp(min=0), **columns}

    def pick(self, logits_BV: Tensor, too_short_B: Tensor, uniform_B: Tensor) -> Tensor:
        """A token for each row, given a uniform number in (0, 1]. Rows that are `too_short_B` get no EOS."""
        return self._pick(self.eligible(logits_BV, too_short_B), uniform_B, None, _plainly)

    def eligible(self, logits_BV: Tensor, too_short_B: Tensor, also_B: Tensor | None = None) -> Tensor:
        """Without the tokens that are banned, or cut by top-k, top-p and min-p. The cuts spare the tokens `also_B`."""
        logits_BV = self._unbanned(logits_BV, too_short_B)
        if not self.temperature or not (self.top_k or self.top_p or self.min_p):
            return logits_BV
        p_BV = (logits_BV.float() / self.temperature).softmax(1)
        kept_BV = p_BV >= (self.min_p or 0) * p_BV.amax(1, keepdim=True)
        if self.top_k or self.top_p:
            kept_BV &= most_likely(p_BV, self.top_k, self.top_p)
        if also_B is not None:
            kept_BV.scatter_(1, also_B[:, None], True)
        return logits_BV.masked_fill(~kept_BV, -torch.inf)

    def _unbanned(self, logits_BV: Tensor, too_short_B: Tensor) -> Tensor:
        """Without the ids past the tokenizer's, those that stand for pixels, or an EOS that would come too early."""
        if self.n_tokens < logits_BV.shape[1]:
            logits_BV = logits_BV[:, : self.n_tokens]
        if self.image_ids or self.min_new_tokens:
            logits_BV = logits_BV.clone()
        for id in self.image_ids:  # One at a time, as a list of ids would have to be copied to the device.
            logits_BV[:, id].fill_(-torch.inf)
        for id in self.eos_ids if self.min_new_tokens else ():
            logits_BV[:, id : id + 1].masked_fill_(too_short_B[:, None], -torch.inf)
        return logits_BV

    def _pick(self, logits_BV: Tensor, uniform_B: Tensor, lse_BC: Tensor | None, call: Caller) -> Tensor:
        """The inverse CDF picks a chunk and then a token in it, so no sum runs along the whole vocabulary."""
        if not self.temperature:
            return logits_BV.argmax(1)
        if lse_BC is None:
            lse_BC = call(_logsumexp_by_chunk, logits_BV, self.temperature)
        chunk_B1, rest_B1 = _inverse_cdf(lse_BC.softmax(1), uniform_B[:, None])
        all_BK, last = chunk_B1 * _CHUNK + torch.arange(_CHUNK, device=logits_BV.device), logits_BV.shape[1] - 1
        ids_BK = all_BK.clamp(max=last)
        logits_BK = (logits_BV.gather(1, ids_BK).float() / self.temperature).masked_fill(all_BK > last, -torch.inf)
        return ids_BK.gather(1, _inverse_cdf(logits_BK.softmax(1), rest_B1)[0])[:, 0]


def uniform_numbers(count: int, seed: int) -> Tensor:
    """In (0, 1]. A longer draw begins with a shorter one."""
    return torch.from_numpy(1 - torch.rand(count, generator=torch.Generator().manual_seed(seed)).numpy())


def check_finite(logp: np.ndarray) -> None:
    if np.isnan(logp).any():
        raise Diverged("The model's logits are NaN. Lower the learning rate, or set model.precision to float32.")


def _chunks(logits_BV: Tensor, temperature: float) -> Tensor:
    """BCK."""
    scaled_BV = logits_BV.float() if temperature == 1 else logits_BV.float() / temperature
    if missing := -logits_BV.shape[1] % _CHUNK:
        scaled_BV = pad(scaled_BV, (0, missing), value=_NEVER)
    return scaled_BV.clamp(min=_NEVER).unflatten(1, (-1, _CHUNK))


def _logsumexp_by_chunk(logits_BV: Tensor, temperature: float) -> Tensor:
    return _chunks(logits_BV, temperature).logsumexp(2)


def _by_chunk(logits_BV: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """BC each: the logsumexp, and the mean logit under the chunk's own softmax."""
    chunks_BCK = _chunks(logits_BV, temperature)
    top_BC1 = chunks_BCK.amax(2, keepdim=True)
    weights_BCK = (chunks_BCK - top_BC1).exp()
    total_BC = weights_BCK.sum(2)
    return top_BC1[..., 0] + total_BC.log(), (weights_BCK * chunks_BCK).sum(2) / total_BC


def _inverse_cdf(p_BK: Tensor, uniform_B1: Tensor) -> tuple[Tensor, Tensor]:
    """The outcome that a number in (0, 1] falls on, and where in that outcome's share it falls, again in (0, 1]."""
    mass_BK = p_BK.cumsum(1)
    target_B1 = uniform_B1 * mass_BK[:, -1:]
    place_B1 = torch.searchsorted(mass_BK, target_B1).clamp(max=p_BK.shape[1] - 1)
    short_B1 = (mass_BK.gather(1, place_B1) - target_B1) / p_BK.gather(1, place_B1)
    return place_B1, (1 - short_B1).clamp(min=2**-24)
