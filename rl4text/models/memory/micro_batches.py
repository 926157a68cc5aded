"""Which rows go through a model together."""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from rl4text.models.lm import LanguageModel
from rl4text.models.rollouts import Rollouts


class _Lengths(NamedTuple):
    n: int = 0
    total: int = 0
    longest: int = 0

    def plus(self, length: int) -> "_Lengths":
        return _Lengths(self.n + 1, self.total + length, max(self.longest, length))

    def cost(self, packed: bool) -> int:
        return self.total if packed else self.n * self.longest


class _Load(NamedTuple):
    """What a micro-batch computes so far, and its last row's group."""

    group: int | None = None
    prompts: _Lengths = _Lengths()
    completions: _Lengths = _Lengths()
    n_gathered: int = 0
    """The tokens of shared prompts whose keys are copied for a further completion."""


def micro_batches(rollouts: Rollouts, size: int | None, model: LanguageModel) -> Iterator[list[int]]:
    """Row numbers. A group's rows stay together, to share their prompt, and like lengths, to need little padding."""
    lengths, groups, prompts = rollouts.length_B.tolist(), rollouts.group_B.tolist(), rollouts.prompt_ids
    for row, later in enumerate(rollouts.later_segments or ()):
        lengths[row] += sum(len(segment.prompt_ids) for segment in later)
    longest = {group: length for length, group in sorted(zip(lengths, groups, strict=True))}
    order = sorted(range(len(rollouts)), key=lambda row: (-longest[groups[row]], groups[row], -lengths[row]))
    budget, shares, packed = model.tokens_at_once, model.shares(prompts), model.is_packed(prompts)
    if size is not None:
        yield from (order[start : start + size] for start in range(0, len(order), size))
        return

    def with_row(load: _Load, row: int) -> _Load:
        is_computed = not shares or groups[row] != load.group
        prompt = load.prompts.plus(len(prompts[row])) if is_computed else load.prompts
        n_gathered = load.n_gathered + (0 if is_computed else len(prompts[row]))
        return _Load(groups[row], prompt, load.completions.plus(lengths[row]), n_gathered)

    def fits(load: _Load) -> bool:
        # One long prompt is not a reason to compute it again for each of its completions.
        n_computed = load.completions.cost(packed) + (load.prompts.cost(packed) if load.prompts.n > 1 else 0)
        return n_computed + model.gathered_key_cost * load.n_gathered <= budget

    batch: list[int] = []
    load = _Load()
    for _, members in itertools.groupby(order, groups.__getitem__):
        group = list(members)
        for row in group:
            if batch and not fits(functools.reduce(with_row, group if row == group[0] else [row], load)):
                yield batch
                batch, load = [], _Load()
            batch.append(row)
            load = with_row(load, row)
    if batch:
        yield batch
