"""The loop of every algorithm: sample, score, compute advantages, update."""

import contextlib
import functools
import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from rl4text.algorithms.base import Algorithm
from rl4text.envs.turns import Environments
from rl4text.errors import UsageError
from rl4text.models.model import Policy
from rl4text.models.rollouts import Rollouts
from rl4text.rewards.progress import at_step
from rl4text.sampling.builtin import BuiltinSampler
from rl4text.sampling.sampler import Sampler
from rl4text.support.seeds import derive_seed, seeded
from rl4text.support.storage import json_line
from rl4text.training import distributed, ranks, summary
from rl4text.training.collect import Collector
from rl4text.training.diagnosis import why_nothing_was_learned
from rl4text.training.failures import FailureWatch
from rl4text.training.hooks import Batch, Hook
from rl4text.training.passes import Passes
from rl4text.training.schedule import Position, learning_rate_factor
from rl4text.training.summary import Clock, Metrics
from rl4text.training.tasks import Tasks
from rl4text.training.update import Update

logger = logging.getLogger("rl4text")


@dataclass
class State:
    """As of the last whole iteration. With the weights and the optimiser, it is all that a run needs to go on."""

    seed: int
    tasks: dict[str, Any]
    iterations: int = 0
    adapted: dict[str, float] = field(default_factory=dict)
    """The present values of the algorithm's keys that adapt, such as `kl_coef`."""
    algorithm: dict[str, Any] = field(default_factory=dict)
    """The algorithm's own `state`."""


class Loop:
    """Until an iteration's first step of the optimiser nothing has changed, so it may be interrupted or given up."""

    def __init__(
        self, policy: Policy, algorithm: Algorithm, n_episodes: int, seed: int, max_failure_rate: float
    ) -> None:
        self.policy, self.algorithm, self.n_episodes = policy, algorithm, n_episodes
        self.passes = Passes(policy, algorithm.frozen_models(policy), algorithm.micro_batch_size)
        self.sampler: Sampler = BuiltinSampler(policy)
        self.tasks = Tasks(seed, filter_metric=algorithm.group_filter[0])
        self.failures = FailureWatch(max_failure_rate)
        self.state = State(seed, self.tasks.state())
        self.notes: dict[str, Any] = {}
        """Whatever else its caller wants in a checkpoint."""
        self.is_whole = True
        """False while the weights are ahead of `state`."""

    def run(self, envs: Environments, positions: Iterable[Position], hooks: Sequence[Hook]) -> None:
        """An iteration for each position."""
        collector = Collector(envs, self.policy, self.sampler)
        with _started(hooks, collector):
            for position in positions:
                for hook in hooks:
                    hook.before_sampling(position)
                batch = self.sample(collector, position)
                for hook in hooks:
                    hook.after_sampling(batch)
                self.failures.check(batch.sampled)
                if not all(ranks.gather(all(hook.before_update(batch) for hook in hooks))):
                    break
                metrics = self.learn(batch, position, hooks)
                for hook in hooks:
                    hook.after_iteration(metrics)

    def sample(self, collector: Collector, position: Position) -> Batch:
        """Plays and scores an iteration's episodes. Groups that the tasks do not keep are replaced, for some rounds."""
        algorithm, step, size = self.algorithm, self.state.iterations, self.algorithm.rows_per_prompt
        self.tasks.restore(self.state.tasks)
        if not algorithm.is_sampled:
            return self._stored_batch()
        self.sampler.set_weights(step)
        params = collector.params(self.policy.sampling, algorithm.sampling_mask(self.passes))
        sampled, kept, infos, clock = [], [], [], Clock()
        groups = range(self.n_episodes // size)
        for _ in range(algorithm.group_filter[1]):
            tasks = [self.tasks.next() for _ in groups]
            with at_step(step, step - position.done + position.total, len(self.tasks.samples) / len(groups)):
                rollouts, new_infos = distributed.collect(collector, tasks, size, params, clock)
            rollouts = replace(rollouts, group_B=rollouts.group_B + groups.start)
            kept_B = self.tasks.observe(rollouts)
            sampled.append(rollouts)
            kept.append(rollouts.select(kept_B & rollouts.scored_B))
            infos += new_infos
            groups = range(groups.stop, groups.stop + int((~kept_B).sum()) // size)
            if not groups or not rollouts.scored_B.any():
                break
        return Batch(Rollouts.concat(sampled), Rollouts.concat(kept), infos, clock)

    def learn(self, batch: Batch, position: Position, hooks: Sequence[Hook] = ()) -> Metrics:
        """Computes advantages, updates the policy, and returns the iteration's metrics."""
        algorithm, done = self.algorithm.for_iteration(self.state.adapted, self.state.algorithm), self.state.iterations
        rate = algorithm.learning_rate * learning_rate_factor(algorithm, position.done, position.total)
        for group in self.policy.optimizer.param_groups:
            group["lr"] = rate
        update, before_step = Update(algorithm, self.passes), functools.partial(self._before_step, hooks)
        size, seed = algorithm.rows_in_minibatch(self.n_episodes), derive_seed(self.state.seed, "minibatches", done)
        try:
            with batch.clock("update"), seeded(derive_seed(self.state.seed, "algorithm", done)):
                rollouts, metrics = self._annotate(algorithm, batch)
                metrics["learning_rate"] = rate
                update.run(rollouts, size, seed, before_step)
        except BaseException:
            if update.steps and not update.in_step:  # Steps cannot be taken back, so they are a shorter iteration.
                self._advance(update, batch, metrics, hooks)
            raise
        if not update.steps:
            before_step()
        return self._advance(update, batch, metrics, hooks)

    def parameters(self) -> Iterator[torch.nn.Parameter]:
        """Of the policy and of the frozen models."""
        return torch.nn.ModuleList([self.policy, *self.passes.frozen.values()]).parameters()

    def _stored_batch(self) -> Batch:
        if not self.tasks.samples:
            raise UsageError(f"{self.algorithm.display_name} learns from data.train. Run it through rl4text.train.")
        rollouts = self.algorithm.stored_rollouts([self.tasks.next() for _ in range(self.n_episodes)], self.policy)
        return Batch(rollouts, rollouts, [{} for _ in range(len(rollouts))])

    def _annotate(self, algorithm: Algorithm, batch: Batch) -> tuple[Rollouts, Metrics]:
        """The rows to train on, with their advantages, and the metrics that are known before the update."""
        rollouts = algorithm.rows_to_train(algorithm.annotate(batch.kept, self.passes) if batch.kept else batch.kept)
        step = self.state.iterations + 1
        if why := why_nothing_was_learned(algorithm, batch, rollouts):
            logger.warning("Iteration %d learned nothing from the reward: %s.", step, why)
        metrics: Metrics = {**dict.fromkeys(summary.CORE), "step": step}
        metrics |= summary.describe(batch.sampled, grouped=algorithm.rows_per_prompt > 1)
        if self.tasks.filter_metric:
            metrics["filter/kept"] = len(batch.kept.group_B.unique()) / len(batch.sampled.group_B.unique())
        return rollouts, metrics | summary.pooled_means(algorithm.take_logged())

    def _before_step(self, hooks: Sequence[Hook]) -> None:
        for hook in hooks:
            hook.before_step()
        ranks.gather(None)  # No rank goes on before all hold their signals, so all make the step or none does.
        self.is_whole = False

    def _advance(self, update: Update, batch: Batch, metrics: Metrics, hooks: Sequence[Hook]) -> Metrics:
        metrics = {**metrics, **update.statistics(), **batch.clock.metrics()}
        adapted = self.state.adapted | update.algorithm.adapt(metrics, self.passes)
        own = json.loads(json_line(update.algorithm.state))  # As a checkpoint gives it back.
        self.state = State(self.state.seed, self.tasks.state(), self.state.iterations + 1, adapted, own)
        self.is_whole = True
        for hook in hooks:
            hook.after_update(metrics)
        return metrics


@contextlib.contextmanager
def _started(hooks: Sequence[Hook], collector: Collector) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for hook in hooks:
            stack.push(lambda _, error, __, hook=hook: hook.on_end(error))
            hook.on_start(collector)
        yield
