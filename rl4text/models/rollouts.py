"""The one record of an iteration."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from rl4text.types import Completion, Score


@dataclass(frozen=True)
class Rollouts:
    """A row a completion (B), and a column a token after the prompt (T). Outside `trained_BT`, numbers are 0."""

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

    def select(self, rows: Sequence[int] | Tensor) -> Self:
        """These rows, given by number or by a mask, with no more padding than they need. All rows are not copied."""
        rows = torch.as_tensor(rows).cpu()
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
            """A part in which nothing was sampled lacks the sampler's columns."""
            if not isinstance(like, Tensor):
                return [item for part in parts for item in getattr(part, name)]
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
