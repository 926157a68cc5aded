"""Rollouts as the sequences that a model reads: one for each segment (S) of each row."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rl4text.models.forward.inputs import Ids, upload
from rl4text.models.forward.packed import n_worth_sharing
from rl4text.models.lm import LanguageModel
from rl4text.models.rollouts import Rollouts


class Segments(NamedTuple):
    rows: Sequence[int]
    prompts: Sequence[Ids]
    tokens_ST: Tensor
    trained_ST: np.ndarray

    @classmethod
    def of(cls, rollouts: Rollouts) -> Self:
        trained_BT = rollouts.trained_BT.cpu().numpy()
        if not any(rollouts.later_segments or ()):
            return cls(range(len(rollouts)), rollouts.prompt_ids, rollouts.token_ids_BT, trained_BT)
        spans: list[tuple[int, Ids, int, int]] = []
        for row, length in enumerate(rollouts.length_B.tolist()):
            starts, prompts = zip(*rollouts.segments(row), strict=True)
            spans += zip([row] * len(starts), prompts, starts, [*starts[1:], length], strict=True)
        rows, prompts, starts, stops = zip(*spans, strict=True)
        columns_ST = np.array(starts)[:, None] + np.arange(max(np.subtract(stops, starts)))
        is_own_ST = columns_ST < np.array(stops)[:, None]
        places_ST = np.array(rows)[:, None] * trained_BT.shape[1] + columns_ST * is_own_ST
        tokens_ST = rollouts.token_ids_BT.take(upload(places_ST, rollouts.token_ids_BT.device))
        return cls(rows, prompts, tokens_ST, trained_BT.take(places_ST) & is_own_ST)

    def sequences(self) -> list[np.ndarray]:
        """What the model is fed of each."""
        lengths = np.where(self.trained_ST, np.arange(self.trained_ST.shape[1]), 0).max(1)
        columns = self.prompts, self.tokens_ST.cpu().numpy(), lengths
        return [np.concatenate([prompt, tokens[:length]]) for prompt, tokens, length in zip(*columns, strict=True)]


def trained_states(lm: LanguageModel, rollouts: Rollouts) -> Tensor:
    """NH: the states from which the trained tokens are predicted, row by row.

    An episode with more segments than fit in a pass takes several, and all but the last are made again in the backward
    pass. So its memory is that of its longest segments, and not of their sum.
    """
    segments, record_BTLK = Segments.of(rollouts), rollouts.experts_BTLK
    experts_NLK = record_BTLK[rollouts.trained_BT] if lm.replays and record_BTLK is not None else None

    def states(part: slice) -> Tensor:
        wanted_ST, first = segments.trained_ST[part], segments.trained_ST[: part.start or 0].sum()
        own_NLK = None if experts_NLK is None else experts_NLK[first : first + wanted_ST.sum()]
        return lm.states(segments.prompts[part], segments.tokens_ST[part], wanted_ST, own_NLK)

    if len(segments.rows) == len(rollouts) or lm.takes_one_pass:
        return states(slice(None))
    *early, last = _passes(segments, lm)
    again = functools.partial(checkpoint, states, use_reentrant=False) if torch.is_grad_enabled() else states
    return torch.cat([*map(again, early), states(last)])


def _passes(segments: Segments, lm: LanguageModel) -> Iterator[slice]:
    sequences, shares = segments.sequences(), lm.is_packed(segments.prompts)
    budget, first, total = max(lm.tokens_at_once, 2 * max(map(len, sequences))), 0, 0
    for number, (prompt, sequence) in enumerate(zip(segments.prompts, sequences, strict=True)):
        recent = sequences[max(first, number - 16) : number] if shares else []
        total += len(sequence) - max((n_worth_sharing(sequence, len(prompt), other) for other in recent), default=0)
        if total > budget:
            yield slice(first, number)
            first, total = number, len(sequence)
    yield slice(first, None)
