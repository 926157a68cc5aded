"""The loop of every algorithm: sample, score, compute advantages, update."""

import contextlib
import functools
import json
import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from rl4text.algorithms.base import Algorithm
from rl4text.algorithms.losses import kl_estimate
from rl4text.envs.turns import ONE_TURN_ONLY, Environments
from rl4text.errors import Diverged, RunError, UsageError
from rl4text.models.folders import hub_revision, weights_digest
from rl4text.models.model import Policy
from rl4text.models.rollouts import Rollouts
from rl4text.parallel import ranks
from rl4text.sampling.engines import sampler_for
from rl4text.sampling.sampler import Sampler
from rl4text.support.seeds import derive_seed, seeded
from rl4text.support.storage import json_line
from rl4text.training import summary
from rl4text.training.batches import Batch, Batches
from rl4text.training.collect import Collector
from rl4text.training.diagnosis import limit_that_cut, why_nothing_was_learned
from rl4text.training.failures import FailureWatch
from rl4text.training.hooks import Hook
from rl4text.training.own_columns import with_own_columns
from rl4text.training.passes import Passes
from rl4text.training.schedule import Position, learning_rate_factor
from rl4text.training.summary import Metrics
from rl4text.training.tasks import Tasks
from rl4text.training.update import DIVERGED, Update, check_outputs, is_skipped

logger = logging.getLogger("rl4text")

_MOST_SKIPPED = 5
"""A run stops after so many updates in a row whose loss or gradient was not finite."""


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
        algorithm.check_engine(policy.sampling.engine)
        self.policy, self.algorithm, self.n_episodes = policy, algorithm, n_episodes
        self.passes = Passes(policy, algorithm.frozen_models(policy), algorithm.micro_batch_size)
        self.sampler: Sampler = sampler_for(policy)
        self.tasks = Tasks(seed, filter_metric=algorithm.group_filter[0])
        self.failures = FailureWatch(max_failure_rate)
        self.state = State(seed, self.tasks.state())
        self.base_digest = weights_digest(policy.settings.name, policy.settings.args)
        self.base_revision = hub_revision(policy.settings.name, policy.settings.args)
        """A checkpoint holds these two in place of the weights that training leaves alone."""
        self._own_vocabulary = policy.vocabulary
        self.is_whole = True
        """False while the weights are ahead of `state`."""
        self.is_cut_short = False
        """True if an error or a signal ended the last update."""
        self._unchecked: Rollouts | None = None
        """A row to try the weights on, if they have changed since they were last tried."""
        self._n_skipped = 0

    def run(self, envs: Environments, positions: Iterable[Position], hooks: Sequence[Hook]) -> None:
        """An iteration for each position."""
        with contextlib.closing(self.sampler):
            self._run(self.batches(envs), positions, hooks)

    def _run(self, batches: Batches, positions: Iterable[Position], hooks: Sequence[Hook]) -> None:
        with _started(hooks, batches.collector), contextlib.closing(batches.collector):
            for position in positions:
                for hook in hooks:
                    hook.before_sampling(position)
                batch = batches.next(self.state.iterations, position)
                for hook in hooks:
                    hook.after_sampling(batch)
                self.failures.check(batch.sampled)
                if not all(ranks.gather(all(hook.before_update(batch) for hook in hooks))):
                    break
                metrics = self.learn(batch, position, hooks)
                self.sampler.set_weights(self.state.iterations)
                for hook in hooks:
                    hook.after_iteration(metrics)
            self.check_weights()

    def check_weights(self) -> None:
        """Raises `Diverged` if the last update ruined the weights, which only the next pass would show otherwise."""
        rows, self._unchecked = self._unchecked, None
        if rows is not None:
            check_outputs(self.passes, rows)

    def batches(self, envs: Environments) -> Batches:
        """Those that follow the last whole iteration."""
        self.tasks.restore(self.state.tasks)
        self.sampler.set_weights(self.state.iterations)
        self.policy.vocabulary = self._own_vocabulary
        collector = Collector(envs, self.policy, self.sampler)
        # What is saved or generated from here on ends its turns where the environments do.
        self.policy.vocabulary = self._own_vocabulary.ending_on(collector.rules.eos_ids, collector.rules.stop)
        if collector.rules.converses and self.policy.lm.encoder_decoder:
            raise UsageError(ONE_TURN_ONLY.format(name=self.policy.lm.name))
        return Batches(collector, self.tasks, self.algorithm, self.passes, self.n_episodes)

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
                self._note_steps(update, rollouts)
        except BaseException:
            self.is_cut_short = True
            if update.steps and not update.in_step:  # Steps cannot be taken back, so they are a shorter iteration.
                self.is_whole = all(map(is_skipped, update.steps))
                if not self.is_whole:
                    self._advance(update, batch, metrics, hooks)
            raise
        self.is_cut_short = False
        if not update.steps:
            before_step()
        return self._advance(update, batch, metrics, hooks)

    def parameters(self) -> Iterator[torch.nn.Parameter]:
        """Of the policy and of the frozen models."""
        return torch.nn.ModuleList([self.policy, *self.passes.frozen.values()]).parameters()

    def _annotate(self, algorithm: Algorithm, batch: Batch) -> tuple[Rollouts, Metrics]:
        """The rows to train on, with their advantages, and the metrics that are known before the update."""
        kept = batch.kept
        if kept and self._distrusts_sampler(algorithm, batch):
            kept = with_own_columns(kept, self.passes, batch.remote_params)
        rollouts = algorithm.rows_to_train(algorithm.annotate(kept, self.passes) if kept else kept)
        step = self.state.iterations + 1
        key = limit_that_cut(int(batch.sampled.length_B.max()), self.policy.max_episode_length, batch.max_turn_length)
        if why := why_nothing_was_learned(algorithm, batch.sampled, kept, rollouts, key):
            logger.warning("Iteration %d learned nothing from the reward: %s.", step, why)
        metrics: Metrics = {**dict.fromkeys(summary.CORE), "step": step}
        metrics |= summary.describe(batch.sampled, grouped=algorithm.rows_per_prompt > 1)
        if algorithm.is_sampled:
            metrics |= summary.describe_episodes(batch.sampled, self.state.iterations)
        if kept.untruncated_logp_BT is not None:
            metrics["sampler/kl"] = summary.token_mean(kl_estimate(kept.untruncated_logp_BT, kept.logp_BT), kept)
        if kept is not batch.kept:
            metrics["entropy"] = summary.token_mean(kept.entropy_BT, kept)
        if self.tasks.filter_metric:
            metrics["filter/kept"] = len(batch.kept.group_B.unique()) / len(batch.sampled.group_B.unique())
        return rollouts, metrics | summary.pooled_means(algorithm.take_logged())

    def _distrusts_sampler(self, algorithm: Algorithm, batch: Batch) -> bool:
        """Whether the sampler's log-probabilities, entropy and values must be computed again before the update."""
        if batch.remote_params is not None:  # A server reports neither entropy nor values.
            return True
        # Stale log-probabilities must be recomputed, unless the only update's forward pass gives them.
        is_single = algorithm.n_epochs == 1 and algorithm.rows_in_minibatch(self.n_episodes) >= len(batch.kept)
        return bool(algorithm.iterations_ahead and (not is_single or algorithm.has_critic or self.passes.frozen))

    def _note_steps(self, update: Update, rollouts: Rollouts) -> None:
        if update.steps:
            first = int(rollouts.trained_BT.any(1).int().argmax()) // (together := rollouts.rows_together) * together
            self._unchecked = rollouts.select(range(first, first + together))
        for step in update.steps:
            self._n_skipped = self._n_skipped + 1 if is_skipped(step) else 0
        if (count := self._n_skipped) >= _MOST_SKIPPED:
            self._n_skipped = 0
            if math.isfinite(update.steps[-1]["loss"]):
                raise Diverged(f"The gradient was not finite in the last {count} updates. {DIVERGED}")
            raise RunError(f"The loss was not finite in the last {count} updates, though the model's outputs are.")

    def _before_step(self, hooks: Sequence[Hook]) -> None:
        for hook in hooks:
            hook.before_step()
        ranks.gather(None)  # No rank goes on before all hold their signals, so all make the step or none does.
        self.is_whole = False

    def _advance(self, update: Update, batch: Batch, metrics: Metrics, hooks: Sequence[Hook]) -> Metrics:
        metrics = {**metrics, **update.statistics(), **batch.clock.metrics(int(batch.sampled.trained_BT.sum()))}
        adapted = self.state.adapted | update.algorithm.adapt(metrics, self.passes)
        own = json.loads(json_line(update.algorithm.state))  # As a checkpoint gives it back.
        self.state = State(self.state.seed, batch.tasks, self.state.iterations + 1, adapted, own)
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
