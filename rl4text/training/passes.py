"""Rollouts through the models: shared out over the ranks, in micro-batches that fit in memory."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import psutil
import torch
from torch import Tensor

from rl4text.errors import RunError
from rl4text.models.cuda import runtime
from rl4text.models.cuda import training as cuda_training
from rl4text.models.lm import TOKENS_AT_ONCE
from rl4text.models.memory import budgets
from rl4text.models.memory.footprint import Footprint
from rl4text.models.memory.micro_batches import micro_batches
from rl4text.models.memory.out_of_memory import RowLimit, is_out_of_memory
from rl4text.models.model import Model, Policy
from rl4text.models.rollouts import Rollouts, copy_to
from rl4text.parallel import ranks, replicas
from rl4text.training import distributed

T = TypeVar("T")

_TO_SAVE_MEMORY = "Lower env.max_episode_length, set model.precision to bfloat16, or set model.lora."


class Passes:
    """An algorithm gets this as its `Models`. Every rank makes each call, with the same rollouts."""

    def __init__(self, policy: Policy, frozen: dict[str, Model], micro_batch_size: int | None) -> None:
        self.policy, self.frozen, self.micro_batch_size = policy, frozen, micro_batch_size
        advice = _TO_SAVE_MEMORY if policy.settings.gradient_checkpointing else "Set model.gradient_checkpointing."
        self._limit = RowLimit("A pass through the model", "algorithm.micro_batch_size", advice)
        scoring = (model for name, model in frozen.items() if name != "mask")  # The mask's model only samples.
        self._lms = [lm for model in (policy, *scoring) for lm in (model.lm, model.critic) if lm is not None]
        self._is_sized = False
        for lm in self._lms:
            lm.checkpointing = policy.lm.checkpointing
            cuda_training.use_varlen(lm)

    def expect(self, n_iterations: int, n_rows: int, *, sampled: bool) -> None:
        """Decides `model.compile: auto`, by the iterations that are to come and the rows of each."""
        policy = self.policy
        if policy.settings.compile == "auto" and runtime.is_gpu(policy.lm.device) and not policy.lm.compiler.is_wanted:
            sizes = n_iterations, n_rows // ranks.place().size, policy.max_episode_length
            sampled &= policy.sampling.engine == "builtin"
            policy.lm.compiler.is_wanted = budgets.compiling_pays(self._footprint, *sizes, sampled=sampled)

    def logprobs(self, model: Model, rollouts: Rollouts, temperature: float | None = None) -> Tensor:
        temperature = temperature or self.policy.sampling.training_temperature
        return self.column(model, rollouts, lambda part: model(part, temperature).logp_BT)

    def values(self, rollouts: Rollouts) -> Tensor:
        return self.column(self.policy, rollouts, lambda part: self.policy(part, logp=False, values=True).values_BT)

    def map(self, model: Model, rollouts: Rollouts, compute: Callable[[Rollouts], T]) -> list[tuple[Sequence[int], T]]:
        """Returns the row numbers and the result of each of this rank's micro-batches."""
        results = self._run(model, rollouts, lambda rows, _: (rows, compute(_part(rollouts, rows, model))))
        return [(rows, result) for rows, result in results if rows]

    def backward(
        self, rollouts: Rollouts, loss_of: Callable[[Rollouts, bool], Tensor], undo: Callable[[], object]
    ) -> float:
        """Gives the policy the gradient of all ranks' losses, and returns this rank's.

        `loss_of` is also told whether its micro-batch is only padding. `undo` is called before starting over with
        smaller micro-batches.
        """
        policy = self.policy
        has_replicas = ranks.have_joined() and ranks.place().size > 1 and not policy.lm.is_sharded

        def add_gradient(rows: Sequence[int], is_last: bool) -> Tensor:
            def compute() -> Tensor:
                loss = loss_of(_part(rollouts, rows, policy), not rows)
                return loss if rows else 0 * loss

            if has_replicas and is_last:
                loss = self._summing(compute)
                with _in_step():
                    loss.backward()
            else:
                with policy.learning():
                    (loss := compute()).backward()
            return loss.detach()

        return sum(map(float, self._run(policy, rollouts, add_gradient, undo, at_least=int(has_replicas))))

    @contextlib.contextmanager
    def uncompiled(self) -> Iterator[None]:
        """The block is for a rare pass of the policy, which would otherwise be compiled in the middle of a run."""
        self._prepare()
        with self.policy.lm.compiler.paused(), (self.policy.critic or self.policy.lm).compiler.paused():
            yield

    @functools.cached_property
    def _footprint(self) -> Footprint:
        return Footprint.of_net(self.policy.lm.net, self.policy.lm.dtype)

    def _prepare(self, longest: int = 0) -> None:
        """Sizes the passes by the free memory, once the rewards' models have taken theirs, and compiles.

        `longest` is the most tokens in a row. On a CPU, only long rows need sizing.
        """
        policy, device = self.policy, self.policy.lm.device
        if not self._is_sized and (runtime.is_gpu(device) or (device.type == "cpu" and longest > TOKENS_AT_ONCE)):
            self._is_sized = True
            self._size_passes()
        for lm in self._lms if policy.lm.compiler.is_wanted else ():
            cuda_training.use_compiler(lm, policy.max_prompt_length + policy.max_episode_length)

    def _size_passes(self) -> None:
        policy, lm, model = self.policy, self.policy.lm, self._footprint
        n_trained, n_ranks = 1 + (policy.critic is not None), ranks.place().size if ranks.have_joined() else 1
        to_come = n_trained * budgets.gradient_bytes(model, lm.dtype, n_ranks if lm.is_sharded else None)
        if not hasattr(policy, "optimizer"):  # It is only evaluated.
            to_come = 0
        elif not policy.optimizer.state:  # Adam's moments, which a resumed run has loaded by now.
            to_come += n_trained * 8 * model.trained / (n_ranks if lm.is_sharded else 1)
        if n_ranks > 1 and not lm.is_sharded:  # DDP's buckets.
            to_come += n_trained * 4 * model.trained
        if is_gpu := runtime.is_gpu(lm.device):
            free: float = runtime.free_memory(lm.device)
        else:
            free = psutil.virtual_memory().available / ranks.place().local_size
        memory, rule = budgets.PassMemory(model, lm.dtype, n_trained), lm.checkpointing
        room, usual = budgets.USABLE * free - to_come, rule.allowed[0]
        for one in self._lms if is_gpu else ():
            one.tokens_at_once = memory.micro_batch_tokens(usual, room)
            one.gathered_key_cost = memory.gathered_key_cost(usual)
        rule.most_tokens = {kind: memory.most_tokens(kind, room, lm.tokens_at_once) for kind in rule.allowed}

    @functools.cached_property
    def _summing(self) -> Callable[[Callable[[], Tensor]], Tensor]:
        return replicas.summing(self.policy)

    def _run(
        self,
        model: Model,
        rollouts: Rollouts,
        work: Callable[[Sequence[int], bool], T],
        undo: Callable[[], object] = lambda: None,
        at_least: int = 0,
    ) -> list[T]:
        """`work` gets each micro-batch's row numbers, or none for padding, and whether it is the last."""
        if not rollouts:
            return []
        self._prepare(max(map(len, rollouts.prompt_ids)) + rollouts.trained_BT.shape[1])
        cuda_training.report_if_unpacked(model.lm, rollouts.prompt_ids)
        batches, together = self._own_batches(model, rollouts), rollouts.rows_together
        if model.lm.is_sharded:  # Each pass gathers weights from all ranks, so all must make as many.
            results = []
            for rows in [*batches, *[[]] * (max(ranks.gather(len(batches))) - len(batches))]:
                with _in_step():
                    results.append(work(rows, False))
            return results
        if not batches:
            return [work([], True) for _ in range(at_least)]
        tighten = model.lm.checkpointing.tighten
        return self._limit.map(lambda rows: work(rows, rows[-1] == batches[-1][-1]), batches, undo, together, tighten)

    def _own_batches(self, model: Model, rollouts: Rollouts) -> list[list[int]]:
        own, together = distributed.rows_of_this_rank(rollouts), rollouts.rows_together
        batches = micro_batches(rollouts.select(own), self.micro_batch_size, model.lm)
        # The rest of a pair goes where its first row does.
        whole = ([own[row + n] for row in batch if row % together == 0 for n in range(together)] for batch in batches)
        return list(filter(None, whole))

    @torch.no_grad()
    def column(
        self, model: Model, rollouts: Rollouts, compute: Callable[[Rollouts], Tensor], more: Sequence[int] = ()
    ) -> Tensor:
        """Returns `compute` of all rows, on the CPU. Its shape is BT, followed by `more`."""
        column_BT = torch.zeros(*rollouts.trained_BT.shape, *more)
        for rows, part_BT in self.map(model, rollouts, lambda part: compute(part).cpu()):
            column_BT[rows, : part_BT.shape[1]] = part_BT
        ranks.add_up([column_BT])
        return column_BT


def _part(rollouts: Rollouts, rows: Sequence[int], model: Model) -> Rollouts:
    """Returns these rows on the model's device. For none, the shortest row or pair with tokens serves as padding."""
    if not rows:
        length_B = rollouts.length_B.view(-1, together := rollouts.rows_together).sum(1)
        first = together * int(length_B.masked_fill(length_B == 0, int(length_B.max()) + 1).argmin())
        rows = range(first, first + together)
    return copy_to(rollouts.select(rows), model.lm.device)


@contextlib.contextmanager
def _in_step() -> Iterator[None]:
    try:
        with ranks.in_step("make a pass through the model"):
            yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        problem = "A pass through the model ran out of memory, and cannot start over while other ranks wait for it."
        raise RunError(f"{problem} Resume with a lower algorithm.micro_batch_size.") from None
