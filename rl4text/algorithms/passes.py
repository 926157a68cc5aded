"""Rollouts through a model, in pieces that fit in memory."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from rl4text.algorithms.policy import TextPolicy
from rl4text.algorithms.rollouts import Rollouts, spread
from rl4text.models.lm import LanguageModel
from rl4text.models.logprobs import token_logprobs

TOKENS_AT_ONCE = {"cpu": 1024, "cuda": 4096}
"""In a micro-batch, with any padding, unless `micro_batch_size` says how many rows."""


def micro_batches(rollouts: Rollouts, size: int | None, model: LanguageModel) -> Iterator[list[int]]:
    """Row numbers. A group's rows stay together, to share their prompt, and like lengths, to need little padding."""
    lengths, groups, prompts = rollouts.length_B.tolist(), rollouts.group_B.tolist(), rollouts.prompt_ids
    longest = {group: length for length, group in sorted(zip(lengths, groups, strict=True))}
    order = sorted(range(len(rollouts)), key=lambda row: (-longest[groups[row]], groups[row], -lengths[row]))
    budget = TOKENS_AT_ONCE.get(model.device.type, TOKENS_AT_ONCE["cpu"])
    shares, packed = model.shares(prompts), model.is_packed(prompts)

    def cost(sizes: list[int]) -> int:
        return sum(sizes) if packed else max(sizes) * len(sizes)

    def fits(rows: list[int]) -> bool:
        if size is not None:
            return len(rows) <= size
        computed = list({groups[row] if shares else row: len(prompts[row]) for row in rows}.values())
        # One long prompt is not a reason to compute it again for each of its completions.
        return cost([lengths[row] for row in rows]) + (cost(computed) if len(computed) > 1 else 0) <= budget

    batch: list[int] = []
    for place, row in enumerate(order):
        opens_group = size is None and batch and groups[row] != groups[batch[-1]]
        coming = [other for other in order[place:] if groups[other] == groups[row]] if opens_group else [row]
        if batch and not fits(batch + coming):
            yield batch
            batch = []
        batch.append(row)
    if batch:
        yield batch


def trained_states(model: LanguageModel, rollouts: Rollouts) -> Tensor:
    """NH: the hidden state that predicts each trained token."""
    return model.hidden(rollouts.prompt_ids, rollouts.token_ids_BT, rollouts.length_B.tolist())[rollouts.trained_BT]


def logprobs(
    model: LanguageModel, hidden_NH: Tensor, rollouts: Rollouts, temperature: float, *, with_entropy: bool = False
) -> tuple[Tensor, Tensor]:
    """BT each: the trained tokens' log-probabilities, and the entropies there if they are asked for."""
    mask_BT = rollouts.trained_BT
    allowed_NW = None if rollouts.allowed_BTW is None else rollouts.allowed_BTW[mask_BT]
    logp_N, entropy_N = token_logprobs(
        model, hidden_NH, rollouts.token_ids_BT[mask_BT], temperature, allowed_NW=allowed_NW, with_entropy=with_entropy
    )
    return spread(logp_N, mask_BT), spread(entropy_N, mask_BT)


def logprobs_under(model: LanguageModel, rollouts: Rollouts, temperature: float, size: int | None) -> Tensor:
    """BT, with no gradient."""
    return _column(model, rollouts, size, lambda hidden_NH, part: logprobs(model, hidden_NH, part, temperature)[0])


def values_under(policy: TextPolicy, rollouts: Rollouts, size: int | None) -> Tensor:
    """BT, with no gradient."""
    model = policy.critic or policy.lm
    return _column(model, rollouts, size, lambda hidden_NH, part: spread(policy._values(hidden_NH), part.trained_BT))


@torch.no_grad()
def _column(
    model: LanguageModel, rollouts: Rollouts, size: int | None, compute: Callable[[Tensor, Rollouts], Tensor]
) -> Tensor:
    column_BT = torch.zeros(rollouts.trained_BT.shape)
    for rows in micro_batches(rollouts, size, model):
        part = rollouts.select(rows).to(model.device)
        column_BT[rows, : part.trained_BT.shape[1]] = compute(trained_states(model, part), part).cpu()
    return column_BT
