"""From rollouts with advantages to new weights."""

import contextlib
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from rl4text.algorithms.base import Algorithm
from rl4text.algorithms.losses import Aggregation
from rl4text.errors import Diverged, UsageError
from rl4text.models.forward.routers import Routers
from rl4text.models.rollouts import Rollouts
from rl4text.parallel import ranks
from rl4text.training import summary
from rl4text.training.passes import Passes

DIVERGED = "Lower the learning rate, or set model.precision to float32."


def is_skipped(step: Mapping[str, float]) -> bool:
    """Whether the optimiser left out the step with these statistics."""
    return not (math.isfinite(step["loss"]) and math.isfinite(step["grad_norm"]))


def check_outputs(passes: Passes, rollouts: Rollouts) -> None:
    """Raises `Diverged` if the policy's outputs for these rows are not finite. All ranks make this call."""
    policy = passes.policy

    def outputs(part: Rollouts) -> Tensor:
        found = policy(part, values=policy.value_head is not None)
        return found.logp_BT + found.values_BT

    with passes.uncompiled():
        outputs_BT = passes.column(policy, replace(rollouts, allowed_BTW=None), outputs)
    if not outputs_BT.isfinite().all():
        raise Diverged(f"The model has diverged: its outputs are not finite. {DIVERGED}")


@dataclass
class Update:
    """One iteration's steps of the optimiser."""

    algorithm: Algorithm
    passes: Passes
    rate: float = 0.0
    """The learning rate."""
    steps: list[dict[str, float]] = field(default_factory=list)
    """The statistics of each that was made."""
    in_step: bool = False
    """True while the optimiser is at work, when only some of the weights may have moved."""

    def __post_init__(self) -> None:
        self._routers = Routers(self.passes.policy.lm) if self.algorithm.router_loss_coef else None
        self._accumulated_loss = 0.0

    def run(self, rollouts: Rollouts, size: int, seed: int, before_step: Callable[[], None]) -> None:
        """A step for each minibatch of each epoch."""
        policy = self.passes.policy
        policy.zero_grad()  # An update that was interrupted has left its own.
        for minibatch in self._minibatches(rollouts, size, torch.Generator().manual_seed(seed)):
            statistics = self.backward(minibatch)
            if self.algorithm.has_moved_too_far(statistics):
                policy.zero_grad()
                break
            before_step()
            self._step(statistics, minibatch)

    def accumulate(self, rollouts: Rollouts, loss: Callable[..., Tensor] | None) -> dict[str, float]:
        """Adds the rows' gradient to that of the earlier calls, with `loss` in place of the algorithm's if given.

        The earlier one is set aside meanwhile, as a pass may start over, and its end sums over the ranks.
        """
        policy, own = self.passes.policy, self.algorithm
        earlier = {weight: weight.grad.clone() for weight in policy.parameters() if weight.grad is not None}
        policy.zero_grad()
        try:
            self.algorithm = own if loss is None else own.model_copy(update={"loss": loss})
            statistics = self.backward(rollouts)
        except BaseException:
            policy.zero_grad()
            raise
        finally:
            self.algorithm = own
            for weight, gradient in earlier.items():
                weight.grad = gradient if weight.grad is None else weight.grad.add_(gradient)
        self._accumulated_loss += statistics["loss"]
        return statistics

    def step_accumulated(self, last_rows: Rollouts) -> float:
        """Returns the gradient's norm."""
        self._step({"loss": self._accumulated_loss}, last_rows)
        return self.steps[-1]["grad_norm"]

    def statistics(self) -> dict[str, float]:
        """Means over the steps. Only the first shows how far the sampler is from the weights before the update."""
        first = {name: value for step in self.steps[:1] for name, value in step.items() if name == "sampler/kl"}
        return summary.pooled_means((name, value, 1) for step in self.steps for name, value in step.items()) | first

    def backward(self, minibatch: Rollouts) -> dict[str, float]:
        """Gives the policy the minibatch's gradient, the same for any size of micro-batch or number of ranks."""
        algorithm, policy = self.algorithm, self.passes.policy
        rows = minibatch.trained_BT, minibatch.group_B
        aggregation = Aggregation.of(algorithm.loss_aggregation, *rows, policy.max_episode_length)
        logged: list[tuple[str, float, int]] = []  # Set aside, so that what padding logs can be dropped.

        def share_of_loss(part: Rollouts, is_padding: bool) -> Tensor:
            logged.extend(algorithm.take_logged() if is_padding else ())
            with self._routers.recording() if self._routers else contextlib.nullcontext():
                share = aggregation.share(algorithm.total_loss(part, self.passes), part.trained_BT, part.group_B)
                if not share.requires_grad:
                    raise UsageError(
                        "The loss has no gradient. Compute it from logp_BT: rollouts.logp_BT is the old one."
                    )
                if self._routers:
                    algorithm.log("router_loss", loss_B := self._routers.loss(part))
                    share = share + algorithm.router_loss_coef * loss_B.sum() / len(minibatch)
            if is_padding:
                algorithm.take_logged()
            return share

        def undo() -> None:
            policy.zero_grad()
            algorithm.take_logged()

        loss = self.passes.backward(minibatch.select(self._rows_with_gradient(minibatch)), share_of_loss, undo)
        losses, logs = zip(*ranks.gather((loss, logged + algorithm.take_logged())), strict=True)
        return summary.pooled_means(entry for log in logs for entry in log) | {"loss": float(sum(losses))}

    def _step(self, statistics: dict[str, float], rollouts: Rollouts) -> None:
        self.in_step = True
        norm = self.passes.policy.step(statistics["loss"], self.algorithm.max_grad_norm)
        self.steps.append(statistics | {"grad_norm": norm})
        self.in_step = False
        if is_skipped(self.steps[-1]):
            check_outputs(self.passes, rollouts)

    def _rows_with_gradient(self, minibatch: Rollouts) -> Tensor:
        return minibatch.trained_BT.any(1) if self._routers else self.algorithm.rows_with_gradient(minibatch)

    def _minibatches(self, rollouts: Rollouts, size: int, generator: torch.Generator) -> Iterable[Rollouts]:
        """Of all epochs, and of near-equal size. Whole groups are shuffled, so a prompt is seldom computed twice."""
        groups, index_B = rollouts.group_B.unique(return_inverse=True)
        n_epochs, count = self.algorithm.n_epochs, math.ceil(len(rollouts) / size)

        def epoch() -> list[Tensor]:
            """Row numbers, so that one minibatch is copied at a time, and one of all rows never."""
            order = torch.randperm(len(groups), generator=generator)[index_B].argsort(stable=True)
            if count <= 1:
                return [torch.arange(len(rollouts))] * count
            return [rows.flatten() for rows in order.view(-1, rollouts.rows_together).tensor_split(count)]

        if n_epochs * count <= 1:  # Its own pass gives the old log-probabilities.
            return map(rollouts.select, epoch())
        if self.passes.policy.lm.precise or rollouts.sampler_logp_BT is None:
            every = [rows for _ in range(n_epochs) for rows in epoch()]
            return map(rollouts.with_old_logp(rollouts.logp_BT).select, every)
        once = epoch()
        return map(self._with_recomputed_logp(rollouts, once).select, once * n_epochs)

    def _with_recomputed_logp(self, rollouts: Rollouts, minibatches: list[Tensor]) -> Rollouts:
        """In bfloat16 another batch rounds otherwise, by more than GSPO's clip. So the old log-probabilities come from
        the very passes that the update will make."""
        logp_BT = rollouts.logp_BT.clone()
        for rows in minibatches:
            needed = rows[self._rows_with_gradient(rollouts.select(rows))]
            own_BT = self.passes.logprobs(self.passes.policy, rollouts.select(needed))
            logp_BT[needed, : own_BT.shape[1]] = own_BT
        return rollouts.with_old_logp(logp_BT)
