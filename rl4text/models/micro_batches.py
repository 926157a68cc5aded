"""Which rows go through a model together."""

from collections.abc import Iterator

from rl4text.models.lm import LanguageModel
from rl4text.models.rollouts import Rollouts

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
