"""Sampling in this process, on the policy's own weights."""

import contextlib
from collections.abc import Sequence
from concurrent.futures import Future

import torch
from torch import Tensor

from rl4text.errors import Diverged
from rl4text.models.logprobs import entropy, log_distribution
from rl4text.models.memory import RowLimit
from rl4text.models.model import Model
from rl4text.models.settings import EvalSampling
from rl4text.models.truncation import most_likely, pack_bits
from rl4text.sampling import beams
from rl4text.sampling.sampler import Request, Sampler, SamplingParams, TopMask, Turn
from rl4text.sampling.tokens import eligible, pick


class BuiltinSampler(Sampler):
    """A step answers all the requests that wait, in batches of like lengths."""

    def __init__(self, model: Model) -> None:
        self.model, self._version = model, 0
        self._waiting: dict[SamplingParams, list[tuple[Request, Future[Turn]]]] = {}
        advice = "Lower env.max_prompt_length or env.max_episode_length, or set model.precision to bfloat16."
        self._limit = RowLimit("Sampling", "sampling.max_batch", advice)

    @property
    def is_busy(self) -> bool:
        return bool(self._waiting)

    def rest(self) -> None:
        for waiting in self._waiting.values():
            for _, future in waiting:
                future.cancel()
        self._waiting.clear()

    def submit(self, request: Request) -> Future[Turn]:
        future: Future[Turn] = Future()
        self._waiting.setdefault(request.params, []).append((request, future))
        return future

    def set_weights(self, version: int) -> None:
        self._version = version

    def step(self) -> None:
        params, waiting = self._waiting.popitem()
        waiting.sort(key=lambda entry: len(entry[0].prompt))
        n_beams = params.settings.num_beams if isinstance(params.settings, EvalSampling) else 1
        size, rows = max(1, params.settings.max_batch // n_beams), range(len(waiting))

        def write(batch: Sequence[int]) -> list[Turn]:
            requests = [waiting[row][0] for row in batch]
            return beams.search(self.model.lm, requests) if n_beams > 1 else self._decode(requests, params)

        with self.model.lm.sampling(), params.mask.model.lm.sampling() if params.mask else contextlib.nullcontext():
            written = self._limit.map(write, [rows[start : start + size] for start in rows[::size]])
        for (_, future), turn in zip(waiting, (turn for turns in written for turn in turns), strict=True):
            turn.version = self._version
            future.set_result(turn)

    def _decode(self, requests: Sequence[Request], params: SamplingParams) -> list[Turn]:
        settings, mask, device = params.settings, params.mask, self.model.lm.device
        prompts, budgets = [request.prompt for request in requests], [request.max_tokens for request in requests]
        uniform_BT = torch.stack([_uniform(max(budgets), request.seed) for request in requests]).to(device)
        decodings = [model.lm.decoding(prompts) for model in ([self.model, mask.model] if mask else [self.model])]
        tokens: list[list[int]] = [[] for _ in requests]
        columns_BT: dict[str, Tensor] = {}
        live = list(range(len(requests)))
        for step in range(max(budgets)):
            too_short_B = torch.full((len(live),), step < settings.min_new_tokens, device=device)
            allowed_BV = _allowed(mask, decodings[1].logits_BV, params, too_short_B) if mask else None
            logp_BV = log_distribution(decodings[0].logits_BV, settings.training_temperature, allowed_BV)
            tokens_B = pick(logp_BV, settings, params.vocabulary, too_short_B, uniform_BT[live, step])
            for name, column in self._columns(logp_BV, tokens_B, decodings[0].hidden_BH, allowed_BV).items():
                if step == 0:
                    columns_BT[name] = column.new_zeros(*uniform_BT.shape, *column.shape[1:])
                columns_BT[name][live, step] = column
            for row, token in zip(live, tokens_B.tolist(), strict=True):
                tokens[row].append(token)
            going = [place for place, row in enumerate(live) if not params.ends(tokens[row], budgets[row])]
            if not going:
                break
            for decoding in decodings:
                if len(going) < len(live):
                    decoding.keep(torch.tensor(going, device=device))
                decoding.advance(tokens_B[going])
            live = [live[place] for place in going]
        if columns_BT["logp"].isnan().any():
            raise Diverged("The model's logits are NaN. Lower the learning rate, or set model.precision to float32.")
        columns_BT = {name: column.cpu() for name, column in columns_BT.items()}
        return [Turn(ids, {n: c[row, : len(ids)] for n, c in columns_BT.items()}) for row, ids in enumerate(tokens)]

    def _columns(
        self, logp_BV: Tensor, tokens_B: Tensor, hidden_BH: Tensor, allowed_BV: Tensor | None
    ) -> dict[str, Tensor]:
        columns = {"logp": logp_BV.gather(1, tokens_B[:, None])[:, 0], "entropy": entropy(logp_BV)}
        if self.model.value_head is not None and self.model.critic is None:
            columns["values"] = self.model.values_of(hidden_BH)
        if allowed_BV is not None:
            columns["allowed"] = pack_bits(allowed_BV)
        return columns


def _uniform(count: int, seed: int) -> Tensor:
    """In (0, 1]. A longer draw begins with a shorter one."""
    return 1 - torch.rand(count, generator=torch.Generator().manual_seed(seed))


def _allowed(mask: TopMask, logits_BV: Tensor, params: SamplingParams, too_short_B: Tensor) -> Tensor:
    """The mask always holds a token that may be sampled, also where it would hold only EOS, too early."""
    top_k, top_p = (mask.top, None) if isinstance(mask.top, int) else (None, mask.top)
    p_BV = (logits_BV.float() / params.settings.training_temperature).softmax(-1)
    best_B = eligible(logits_BV, params.settings, params.vocabulary, too_short_B).argmax(1)
    return most_likely(p_BV, top_k, top_p, mask.at_least).scatter(1, best_B[:, None], True)
