"""Writing whole turns."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from rl4text.errors import RunError
from rl4text.models.inputs import Ids, image_inputs, pad
from rl4text.models.lm import LanguageModel
from rl4text.models.logprobs import entropy, log_distribution
from rl4text.models.settings import EvalSampling, Sampling
from rl4text.models.tokenizer import Vocabulary
from rl4text.models.truncation import most_likely, pack_bits


@dataclass
class Turn:
    tokens: list[int]
    columns: dict[str, Tensor] = field(default_factory=dict)
    """What was known as each token was sampled: `logp`, `entropy`, and where they apply `values` and `allowed`."""


@dataclass
class TopMask:
    """NLPO's mask: the tokens that another model finds likely."""

    model: LanguageModel
    top: float | int
    """A share of the probability, or a number of tokens."""
    at_least: int

    def __call__(self, logits_BV: Tensor, temperature: float) -> Tensor:
        top_k, top_p = (self.top, None) if isinstance(self.top, int) else (None, self.top)
        return most_likely((logits_BV.float() / temperature).softmax(-1), top_k, top_p, self.at_least)


@dataclass
class Sampler:
    model: LanguageModel
    settings: Sampling
    vocabulary: Vocabulary
    """Its EOS ids and stop texts end a turn, and no id past its size is sampled."""
    value_head: Callable[[Tensor], Tensor] | None = None
    mask: TopMask | None = None

    def __call__(self, prompts: Sequence[Ids], budgets: Sequence[int], seeds: Sequence[int]) -> list[Turn]:
        """A turn for each prompt, of at most its budget of tokens. A row's luck follows from its own seed alone."""
        width = max(budgets, default=0)
        luck = [1 - torch.rand(width, generator=torch.Generator().manual_seed(seed)) for seed in seeds]
        by_length = sorted(range(len(prompts)), key=lambda row: len(prompts[row]))
        beams = self.settings.num_beams if isinstance(self.settings, EvalSampling) else 1
        size = max(1, self.settings.max_batch // beams)
        turns: dict[int, Turn] = {}
        with self.model.sampling(), self.mask.model.sampling() if self.mask else contextlib.nullcontext():
            for start in range(0, len(prompts), size):
                rows = by_length[start : start + size]
                batch = [prompts[row] for row in rows], [budgets[row] for row in rows]
                uniform_BT = torch.stack([luck[row] for row in rows])
                written = self._search(*batch) if beams > 1 else self._sample(*batch, uniform_BT)
                turns.update(zip(rows, written, strict=True))
        return [turns[row] for row in range(len(prompts))]

    @property
    def _models(self) -> list[LanguageModel]:
        return [self.model, *([self.mask.model] if self.mask else [])]

    def _sample(self, prompts: Sequence[Ids], budgets: Sequence[int], uniform_BT: Tensor) -> list[Turn]:
        device, temperature = self.model.device, self.settings.training_temperature
        decodings = [model.decoding(prompts) for model in self._models]
        tokens: list[list[int]] = [[] for _ in prompts]
        columns_BT: dict[str, Tensor] = {}
        live, uniform_BT = list(range(len(prompts))), uniform_BT.to(device)
        for step in range(max(budgets)):
            too_short_B = torch.full((len(live),), step < self.settings.min_new_tokens, device=device)
            allowed = self._allowed(self.mask, decodings[1].logits_BV, too_short_B) if self.mask else None
            logp_BV = log_distribution(decodings[0].logits_BV, temperature, allowed)
            tokens_B = pick(logp_BV, self.settings, self.vocabulary, too_short_B, uniform_BT[live, step])
            for name, column in self._observe(logp_BV, tokens_B, decodings[0].hidden_BH, allowed).items():
                if step == 0:
                    columns_BT[name] = column.new_zeros(*uniform_BT.shape, *column.shape[1:])
                columns_BT[name][live, step] = column
            for row, token in zip(live, tokens_B.tolist(), strict=True):
                tokens[row].append(token)
            going = [place for place, row in enumerate(live) if not self._ends(tokens[row], budgets[row])]
            if not going:
                break
            for decoding in decodings:
                if len(going) < len(live):
                    decoding.keep(torch.tensor(going, device=device))
                decoding.advance(tokens_B[going])
            live = [live[place] for place in going]
        if columns_BT["logp"].isnan().any():
            raise RunError("The model's logits are NaN. Lower the learning rate, or set model.precision to float32.")
        columns_BT = {name: column.cpu() for name, column in columns_BT.items()}
        return [Turn(ids, {n: c[row, : len(ids)] for n, c in columns_BT.items()}) for row, ids in enumerate(tokens)]

    def _allowed(self, mask: TopMask, logits_BV: Tensor, too_short_B: Tensor) -> Tensor:
        """The mask always holds a token that may be sampled, also where it would hold only EOS, too early."""
        best_B = _eligible(logits_BV, self.settings, self.vocabulary, too_short_B).argmax(1)
        return mask(logits_BV, self.settings.training_temperature).scatter(1, best_B[:, None], True)

    def _observe(
        self, logp_BV: Tensor, tokens_B: Tensor, hidden_BH: Tensor, allowed_BV: Tensor | None
    ) -> dict[str, Tensor]:
        columns = {"logp": logp_BV.gather(1, tokens_B[:, None])[:, 0], "entropy": entropy(logp_BV)}
        if self.value_head is not None:
            columns["values"] = self.value_head(hidden_BH)
        if allowed_BV is not None:
            columns["allowed"] = pack_bits(allowed_BV)
        return columns

    def _ends(self, tokens: list[int], budget: int) -> bool:
        return tokens[-1] in self.vocabulary.eos_ids or len(tokens) == budget or self.vocabulary.stops(tokens)

    def _search(self, prompts: Sequence[Ids], budgets: Sequence[int]) -> list[Turn]:
        """Beam search, by transformers."""
        assert isinstance(self.settings, EvalSampling)
        net: Any = self.model.net.get_base_model() if self.model.has_adapter else self.model.net
        ids, mask = pad(prompts, "right" if self.model.encoder_decoder else "left", self.model.device)
        start = {"decoder_input_ids": self.model.decoder_start(len(ids))} if self.model.encoder_decoder else {}
        config = GenerationConfig(
            num_beams=self.settings.num_beams,
            length_penalty=self.settings.length_penalty,
            min_new_tokens=self.settings.min_new_tokens,
            max_new_tokens=max(budgets),
            eos_token_id=sorted(self.vocabulary.eos_ids) or None,
            pad_token_id=self.vocabulary.pad_id,
            decoder_start_token_id=int(self.model.decoder_start(1)[0, 0]),
            suppress_tokens=[*range(self.vocabulary.size, self.model.vocabulary_size), *self.vocabulary.image_ids]
            or None,
        )
        own, net.generation_config = net.generation_config, config  # Or its defaults would fill in the rest.
        try:
            found = net.generate(
                input_ids=ids, attention_mask=mask, **start, **image_inputs(prompts, "left", ids.device)
            )
        finally:
            net.generation_config = own
        rows = found[:, start.get("decoder_input_ids", ids).shape[1] :].tolist()
        return [
            Turn(next((row[:n] for n in range(1, len(row)) if self._ends(row[:n], budget)), row))
            for row, budget in zip(rows, budgets, strict=True)
        ]


def pick(logp_BV: Tensor, settings: Sampling, vocabulary: Vocabulary, too_short_B: Tensor, uniform_B: Tensor) -> Tensor:
    """A token for each row, given a uniform number in (0, 1]. Rows that are `too_short_B` get no EOS."""
    logp_BV = _eligible(logp_BV, settings, vocabulary, too_short_B)
    if settings.temperature == 0:
        return logp_BV.argmax(1)
    p_BV = logp_BV.softmax(1)
    if settings.top_k or settings.top_p:
        p_BV = p_BV * most_likely(p_BV, settings.top_k, settings.top_p)
    mass_BV = p_BV.cumsum(1)
    return torch.searchsorted(mass_BV, uniform_B[:, None] * mass_BV[:, -1:])[:, 0].clamp(max=mass_BV.shape[1] - 1)


def _eligible(logits_BV: Tensor, settings: Sampling, vocabulary: Vocabulary, too_short_B: Tensor) -> Tensor:
    """Without the ids past the tokenizer's, those that stand for pixels, or an EOS that would come too early."""
    logits_BV = logits_BV[:, : vocabulary.size]
    if vocabulary.image_ids:
        logits_BV = logits_BV.index_fill(1, torch.tensor(vocabulary.image_ids, device=logits_BV.device), -torch.inf)
    if settings.min_new_tokens:
        eos = [id for id in vocabulary.eos_ids if id < logits_BV.shape[1]]
        logits_BV = logits_BV.clone()
        logits_BV[:, eos] = logits_BV[:, eos].masked_fill(too_short_B[:, None], -torch.inf)
    return logits_BV
