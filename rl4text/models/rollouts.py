"""The one record of an iteration."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from rl4text.types import Completion, Score


class Segment(NamedTuple):
    """From the column `start` on, a row's tokens follow this prompt, and none of the row's earlier tokens."""

    start: int
    prompt_ids: Sequence[int]


@dataclass(frozen=True)
class Rollouts:
    """A row an episode (B), and a column a token after the prompt (T). Outside `trained_BT`, numbers are 0.

    An episode is one row however often it began a new context, so whatever counts rows counts episodes. Only the
    model's pass cuts a row into its segments.
    """

    completions: Sequence[Completion]
    scores: Sequence[Score]
    prompt_ids: Sequence[Sequence[int]]
    group_B: Tensor
    """Rows with one number here had one prompt, and are neighbours."""
    token_ids_BT: Tensor
    trained_BT: Tensor
    """True at the tokens that the model wrote."""
    rewards_BT: Tensor
    """The environment's, with the score at the last token. Without the KL penalty."""
    logp_BT: Tensor
    """At the sampling temperature: `old_logp_BT` in a loss, and before it the sampler's, recomputed, or zeros."""
    entropy_BT: Tensor | None = None
    ref_logp_BT: Tensor | None = None
    values_BT: Tensor | None = None
    advantages_BT: Tensor | None = None
    returns_BT: Tensor | None = None
    """What the critic learns to predict."""
    allowed_BTW: Tensor | None = None
    """NLPO's mask, 8 tokens a byte."""
    sampler_logp_BT: Tensor | None = None
    """What the sampler reported. Nothing overwrites it."""
    old_logp_BT: Tensor | None = None
    """The policy's as the iteration's update began. The ratio that algorithms clip is the current one over this."""
    version_B: Tensor | None = None
    """How many iterations had trained the weights that wrote the row's first token."""
    chosen_B: Tensor | None = None
    """Where the rows are pairs: True for each preferred answer, whose next row is the rejected one."""
    untruncated_logp_BT: Tensor | None = None
    """With vLLM, from the update on: `sampler_logp_BT` as it was before top-k, top-p and the bans on tokens."""
    paid_BT: Tensor | None = None
    """What the environment paid, if it paid anything."""
    limit_B: Tensor | None = None
    learner_B: Tensor | None = None
    """From `Learner.sample`: the most tokens that the row could have had, and the number of the Learner."""
    later_segments: Sequence[Sequence[Segment]] | None = None
    """Each row's segments after its first, if any row has several."""
    experts_BTLK: Tensor | None = None
    """With `model.replay_experts`: in each layer, the experts that computed the token's logits, numbered from 1."""
    version_BT: Tensor | None = None
    """How many iterations had trained the weights that wrote each token."""
    top_ids_BTK: Tensor | None = None
    top_logp_BTK: Tensor | None = None
    """With `correction: center`: the sampler's K likeliest tokens at each position, and what it reported for them."""

    def __len__(self) -> int:
        return len(self.completions)

    @property
    def rows_together(self) -> int:
        """So many neighbours have one loss, and are never split between minibatches, micro-batches or ranks."""
        return 1 if self.chosen_B is None else 2

    @property
    def scored_B(self) -> Tensor:
        return torch.tensor([score.value is not None for score in self.scores], dtype=torch.bool)

    @property
    def finished_B(self) -> Tensor:
        return torch.tensor([completion.finished for completion in self.completions], dtype=torch.bool)

    @property
    def length_B(self) -> Tensor:
        """Up to and including the last token that the model wrote."""
        return _lengths(self.trained_BT)

    @property
    def return_B(self) -> Tensor:
        """Each score plus what the environment paid, in float64."""
        return_B = torch.tensor([score.value or 0.0 for score in self.scores], dtype=torch.float64)
        return return_B if self.paid_BT is None else return_B + self.paid_BT.sum(1, dtype=torch.float64).cpu()

    def segments(self, row: int) -> list[Segment]:
        return [Segment(0, self.prompt_ids[row]), *(self.later_segments[row] if self.later_segments else ())]

    def with_scores(self, scores: Sequence[Score]) -> Self:
        """Where the environment pays, an episode to which no reward applies is trained on what it got, even on 0."""
        paid_BT, shape = self.paid_BT, self.trained_BT.shape
        if paid_BT is not None and paid_BT.any():
            scores = [replace(one, value=0.0) if one.value is None and not one.error else one for one in scores]
        values_B = torch.tensor([score.value or 0.0 for score in scores])
        rewards_BT = torch.zeros(shape) if paid_BT is None else paid_BT.clone()
        rewards_BT[range(shape[0]), self.length_B - 1] += values_B.where(self.length_B > 0, 0)
        scores = list(scores)
        for row in torch.linalg.vector_norm(rewards_BT, 1, dim=1).isfinite().logical_not().nonzero()[:, 0].tolist():
            scores[row] = Score(None, error="The episode's rewards do not add up to a finite float32.")
            rewards_BT[row] = 0
            paid_BT = None if paid_BT is None else paid_BT.index_fill(0, torch.tensor(row), 0)
        return replace(self, scores=scores, rewards_BT=rewards_BT, paid_BT=paid_BT)

    def select(self, rows: Sequence[int] | slice | Tensor) -> Self:
        """These rows, by number, slice or mask, with no more padding than they need. All rows are not copied."""
        rows = torch.as_tensor(range(len(self))[rows] if isinstance(rows, slice) else rows).cpu()
        numbers = rows.nonzero()[:, 0] if rows.dtype == torch.bool else rows.long()
        listed = numbers.tolist()
        index = slice(None) if len(listed) == len(self) and numbers.equal(torch.arange(len(self))) else numbers
        width = max([1, *_lengths(self.trained_BT[index]).tolist()])

        def pick(column: Any) -> Any:
            if not isinstance(column, Tensor):
                return [column[row] for row in listed]
            return column[index] if column.ndim == 1 else column[:, :width][index]

        return self._map(pick)

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Self:
        """One after another. Their groups' numbers stay as they are."""
        if len(parts) == 1:
            return parts[0]
        width = max(part.trained_BT.shape[1] for part in parts)

        def join(name: str, like: Any) -> Any:
            """A part may lack a column, as one in which nothing was sampled lacks the sampler's."""
            if not isinstance(like, Tensor):
                return [item for part in parts for item in getattr(part, name) or [()] * len(part)]
            columns = [getattr(part, name) for part in parts]
            blanks = (like.new_zeros(len(part), *like.shape[1:]) for part in parts if getattr(part, name) is None)
            return torch.cat([_widen(next(blanks) if column is None else column, width) for column in columns])

        names = {name: column for part in parts for name, column in part._columns().items()}
        sources = {name: tuple(id(getattr(part, name)) for part in parts) for name in names}
        distinct = {source: name for name, source in sources.items()}
        joined = {source: join(name, names[name]) for source, name in distinct.items()}
        return cls(**{name: joined[source] for name, source in sources.items()})

    def with_old_logp(self, old_logp_BT: Tensor) -> Self:
        return replace(self, old_logp_BT=old_logp_BT, logp_BT=old_logp_BT)

    def to(self, device: torch.device) -> Self:
        return self._map(lambda column: column.to(device) if isinstance(column, Tensor) else column)

    def _map(self, change: Callable[[Any], Any]) -> Self:
        """A tensor that stands in two columns stays one."""
        columns = self._columns()
        changed = {key: change(column) for key, column in {id(column): column for column in columns.values()}.items()}
        return replace(self, **{name: changed[id(column)] for name, column in columns.items()})

    def _columns(self) -> dict[str, Any]:
        return {name: column for name, column in vars(self).items() if column is not None}


def copy_to(rollouts: Rollouts, device: torch.device) -> Rollouts:
    """For users' code, which may write to a column in place. It does not wait for the device."""
    tensors = {name: column for name, column in vars(rollouts).items() if isinstance(column, Tensor)}
    copies: dict[str, Any] = {name: old.to(device, non_blocking=True, copy=True) for name, old in tensors.items()}
    return replace(rollouts, **copies)


def padded(rows: Sequence[Sequence[Any]], dtype: torch.dtype) -> Tensor:
    """BT, with zeros after each row, and at least one column."""
    width = max([1, *map(len, rows)])
    return torch.tensor([[*row, *[0] * (width - len(row))] for row in rows], dtype=dtype)


def _lengths(mask_BT: Tensor) -> Tensor:
    is_set_B, from_end_B = mask_BT.flip(1).max(1)
    return (mask_BT.shape[1] - from_end_B) * is_set_B


def _widen(column: Tensor, width: int) -> Tensor:
    if column.ndim == 1 or column.shape[1] == width:
        return column
    return nn.functional.pad(column, (0, 0) * (column.ndim - 2) + (0, width - column.shape[1]))
