"""Rollouts through the models: shared out over the ranks, in micro-batches that fit in memory."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor

from rl4text.models.memory import RowLimit
from rl4text.models.micro_batches import micro_batches
from rl4text.models.model import Model, Policy
from rl4text.models.rollouts import Rollouts, copy_to
from rl4text.training import distributed

T = TypeVar("T")

_TO_SAVE_MEMORY = "Set model.gradient_checkpointing, set model.precision to bfloat16, or lower env.max_episode_length."


class Passes:
    """It is what an algorithm gets as its `Models`."""

    def __init__(self, policy: Policy, frozen: dict[str, Model], micro_batch_size: int | None) -> None:
        self.policy, self.frozen, self.micro_batch_size = policy, frozen, micro_batch_size
        self._limit = RowLimit("A pass through the model", "algorithm.micro_batch_size", _TO_SAVE_MEMORY)

    def logprobs(self, model: Model, rollouts: Rollouts, temperature: float | None = None) -> Tensor:
        temperature = temperature or self.policy.sampling.training_temperature
        return self._column(model, rollouts, lambda part: model(part, temperature).logp_BT)

    def values(self, rollouts: Rollouts) -> Tensor:
        return self._column(self.policy, rollouts, lambda part: self.policy(part, logp=False, values=True).values_BT)

    def with_own_columns(self, rollouts: Rollouts) -> Rollouts:
        """With the policy's log-probabilities, entropy and values in place of the sampler's, from one pass."""
        policy, with_values = self.policy, rollouts.values_BT is not None

        def compute(part: Rollouts) -> Tensor:
            return torch.stack(policy(part, policy.sampling.training_temperature, entropy=True, values=with_values), 2)

        logp_BT, entropy_BT, values_BT = self._column(policy, rollouts, compute, [3]).unbind(2)
        return replace(rollouts, logp_BT=logp_BT, entropy_BT=entropy_BT, values_BT=values_BT if with_values else None)

    def map(
        self,
        model: Model,
        rollouts: Rollouts,
        compute: Callable[[Rollouts], T],
        undo: Callable[[], object] = lambda: None,
    ) -> list[tuple[Sequence[int], T]]:
        """Each micro-batch's row numbers and result. `undo` is called before it starts over with smaller ones."""

        def on_device(rows: Sequence[int]) -> tuple[Sequence[int], T]:
            return rows, compute(copy_to(rollouts.select(rows), model.lm.device))

        batches, together = micro_batches(rollouts, self.micro_batch_size, model.lm), rollouts.rows_together
        # The rest of a pair goes where its first row does.
        whole = ([row + n for row in batch if row % together == 0 for n in range(together)] for batch in batches)
        return self._limit.map(on_device, filter(None, whole), undo, together)

    @torch.no_grad()
    def _column(
        self, model: Model, rollouts: Rollouts, compute: Callable[[Rollouts], Tensor], more: Sequence[int] = ()
    ) -> Tensor:
        """BT, and `more` dimensions."""

        def of_share(own: Rollouts) -> Tensor:
            column_BT = torch.zeros(*own.trained_BT.shape, *more)
            for rows, part_BT in self.map(model, own, lambda part: compute(part).cpu()):
                column_BT[rows, : part_BT.shape[1]] = part_BT
            return column_BT

        return distributed.column(rollouts, of_share)
