"""transformers' own decoding, for what the scheduler cannot take: whole batches, on the model's own KV cache."""

import contextlib
from collections.abc import Sequence

import torch
from torch import Tensor

from rl4text.models.memory.out_of_memory import RowLimit
from rl4text.models.model import Model
from rl4text.models.settings import MAX_BATCH
from rl4text.sampling.backends import beams
from rl4text.sampling.sampler import Request, Turn
from rl4text.sampling.tokens import DrawRule, check_finite, uniform_numbers


def sample(model: Model, requests: Sequence[Request], limit: RowLimit) -> list[Turn]:
    """Requests whose `params` differ only in their stop texts, of which neighbours share a batch."""
    params, rows = requests[0].params, range(len(requests))
    size = max(1, (params.settings.max_batch or MAX_BATCH) // params.n_beams)
    write = beams.search if params.n_beams > 1 else _decode
    with model.lm.sampling(), params.mask.model.lm.sampling() if params.mask else contextlib.nullcontext():
        written = limit.map(
            lambda batch: write(model, [requests[row] for row in batch]),
            [rows[start : start + size] for start in rows[::size]],
        )
    return [turn for turns in written for turn in turns]


def _decode(model: Model, requests: Sequence[Request]) -> list[Turn]:
    params, device = requests[0].params, model.lm.device
    prompts, budgets = [request.prompt for request in requests], [request.max_tokens for request in requests]
    uniform_BT = torch.stack([uniform_numbers(max(budgets), request.seed) for request in requests]).to(device)
    decodings = [one.lm.decoding(prompts) for one in ([model, params.mask.model] if params.mask else [model])]
    tokens: list[list[int]] = [[] for _ in requests]
    columns_BT: dict[str, Tensor] = {}
    live, rule = list(range(len(requests))), DrawRule.of(params)
    for step in range(max(budgets)):
        too_short_B = torch.full((len(live),), step < params.settings.min_new_tokens, device=device)
        own, of_mask_BV = decodings[0], decodings[1].logits_BV if params.mask else None
        drawn = rule.draw(model, own.hidden_BH, own.logits_BV, of_mask_BV, too_short_B, uniform_BT[live, step])
        tokens_B = drawn.pop("token")
        for name, column in drawn.items():
            if step == 0:
                columns_BT[name] = column.new_zeros(*uniform_BT.shape, *column.shape[1:])
            columns_BT[name][live, step] = column
        for row, token in zip(live, tokens_B.tolist(), strict=True):
            tokens[row].append(token)
        going = [place for place, row in enumerate(live) if not requests[row].params.ends(tokens[row], budgets[row])]
        if not going:
            break
        for decoding in decodings:
            if len(going) < len(live):
                decoding.keep(torch.tensor(going, device=device))
            decoding.advance(tokens_B[going])
        live = [live[place] for place in going]
    columns_BT = {name: column.cpu() for name, column in columns_BT.items()}
    check_finite(columns_BT["logp"].numpy())
    # Copies, or one row that is kept would keep the whole padded batch.
    return [Turn(ids, {n: c[row, : len(ids)].clone() for n, c in columns_BT.items()}) for row, ids in enumerate(tokens)]
