"""The loop of every algorithm: sample, score, compute advantages, update."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from rl4text.agents.base import Agent
from rl4text.models.rollouts import Rollouts
from rl4text.parallel import ranks
from rl4text.support.seeds import derive_seed, seeded
from rl4text.training import checkpoint, summary
from rl4text.training.archive import PathOrFile
from rl4text.training.batches import Batch, Batches
from rl4text.training.collect import Collector
from rl4text.training.diagnosis import limit_that_cut, why_nothing_was_learned
from rl4text.training.failures import FailureWatch
from rl4text.training.hooks import Hook
from rl4text.training.learner import Learner
from rl4text.training.schedule import Position
from rl4text.training.summary import Metrics
from rl4text.training.tasks import Tasks
from rl4text.training.update import Update, is_skipped

logger = logging.getLogger("rl4text")


class Loop:
    """Runs iterations. One can be interrupted or abandoned without effect until its first optimiser step."""

    def __init__(self, learner: Learner, n_episodes: int, max_failure_rate: float) -> None:
        self.learner, self.n_episodes = learner, n_episodes
        self.tasks = Tasks(learner.state.seed, filter_metric=learner.algorithm.group_filter[0])
        self.failures = FailureWatch(max_failure_rate)
        self._limits = learner.policy.max_prompt_length, learner.policy.max_episode_length
        self.n_tokens = 0
        """The number of tokens that the completed iterations have sampled or read."""
        self.is_cut_short = False
        """True if an error or a signal ended the last update."""
        self._last_diagnosis: str | None = None
        """Why the last iteration learned nothing, if so. The warning is not repeated while the cause stays."""

    def run(self, agent: Agent, positions: Iterable[Position], hooks: Sequence[Hook]) -> None:
        with contextlib.closing(self.learner.sampler):
            batches = self.batches(agent)
            with _started(hooks, batches.collector), contextlib.closing(batches.collector):
                for position in positions:
                    if not self._iterate(batches, position, hooks):
                        break
                self.learner.check_weights()

    def batches(self, agent: Agent) -> Batches:
        """Returns the batches that follow the last completed iteration."""
        learner = self.learner
        # The user may have called `learner.sample` with other limits.
        learner.policy.max_prompt_length, learner.policy.max_episode_length = self._limits
        self.tasks.restore(learner.state.tasks)
        return Batches(learner.collector(agent), self.tasks, learner.algorithm, learner.passes, self.n_episodes)

    def learn(self, batch: Batch, position: Position, hooks: Sequence[Hook] = ()) -> Metrics:
        """Computes advantages, updates the policy, and returns the iteration's metrics."""
        learner, seed, done = self.learner, self.learner.state.seed, self.learner.state.iterations
        update, before_step = learner.begin_update(position), functools.partial(self._before_step, hooks)
        size = update.algorithm.rows_in_minibatch(self.n_episodes)
        try:
            with batch.clock("update"), seeded(derive_seed(seed, "algorithm", done)):
                rollouts, metrics = self._annotate(update, batch)
                update.run(rollouts, size, derive_seed(seed, "minibatches", done), before_step)
                learner.note_steps(update, rollouts)
        except BaseException:
            self.is_cut_short = True
            if update.steps and not update.in_step:  # Steps cannot be undone, so count a shorter iteration.
                learner.is_whole = all(map(is_skipped, update.steps))
                if not learner.is_whole:
                    self._advance(update, batch, metrics, hooks)
            raise
        self.is_cut_short = False
        if not update.steps:
            before_step()
        return self._advance(update, batch, metrics, hooks)

    def save(self, path: PathOrFile) -> None:
        checkpoint.write(path, self.learner, self._sizes())

    def snapshot(self, path: Path) -> Callable[[], None] | None:
        """Returns a function that saves the present state later, or None if it has to be saved now."""
        return checkpoint.snapshot(path, self.learner, self._sizes())

    def restore(self, saved: checkpoint.Checkpoint) -> None:
        self.learner.restore(saved)
        timesteps: dict[str, Any] = saved.record["timesteps"]
        self.n_tokens = timesteps["reported"] + timesteps["unreported"]

    def _sizes(self) -> dict[str, Any]:
        return checkpoint.sizes(self.learner.policy, self.n_episodes, self.n_tokens, self.failures.max_rate)

    def _iterate(self, batches: Batches, position: Position, hooks: Sequence[Hook]) -> bool:
        """Runs one iteration, and returns False if a hook has ended the run."""
        for hook in hooks:
            hook.before_sampling(position)
        batch = batches.next(self.learner.state.iterations, position)
        for hook in hooks:
            hook.after_sampling(batch)
        self.failures.check(batch.sampled)
        if not all(ranks.gather(all(hook.before_update(batch) for hook in hooks))):
            return False
        metrics = self.learn(batch, position, hooks)
        for hook in hooks:
            hook.after_iteration(metrics)
        return True

    def _annotate(self, update: Update, batch: Batch) -> tuple[Rollouts, Metrics]:
        """Returns the rows to train on, with their advantages, and the metrics that are known before the update."""
        learner, algorithm, sampled, done = self.learner, update.algorithm, batch.sampled, self.learner.state.iterations
        # Stale log-probabilities must be recomputed, unless the only update's forward pass gives them.
        is_single = algorithm.n_epochs == 1 and algorithm.rows_in_minibatch(self.n_episodes) >= len(batch.kept)
        is_stale = algorithm.iterations_ahead and (not is_single or algorithm.has_critic or learner.passes.frozen)
        rollouts, logged = learner.with_advantages(update, batch.kept, is_stale=bool(is_stale))
        key = limit_that_cut(int(sampled.length_B.max()), learner.policy.max_episode_length, batch.max_turn_length)
        why = why_nothing_was_learned(algorithm, sampled, batch.kept, rollouts, key)
        if why and why != self._last_diagnosis:
            logger.warning("Iteration %d learned nothing from the reward: %s.", done + 1, why)
        self._last_diagnosis = why
        metrics: Metrics = {**dict.fromkeys(summary.CORE), "step": done + 1, "learning_rate": update.rate}
        metrics |= summary.describe(sampled, grouped=algorithm.rows_per_prompt > 1)
        if algorithm.is_sampled:
            metrics |= summary.describe_episodes(sampled, done)
            metrics |= summary.describe_sources(sampled, done, grouped=algorithm.rows_per_prompt > 1)
        if self.tasks.filter_metric:
            metrics["filter/kept"] = len(batch.kept.group_B.unique()) / len(sampled.group_B.unique())
        return rollouts, metrics | logged

    def _before_step(self, hooks: Sequence[Hook]) -> None:
        for hook in hooks:
            hook.before_step()
        ranks.gather(None)  # Wait until every rank defers signals, so that all take the step or none does.
        self.learner.is_whole = False

    def _advance(self, update: Update, batch: Batch, metrics: Metrics, hooks: Sequence[Hook]) -> Metrics:
        n_tokens = int(batch.sampled.trained_BT.sum())
        metrics = {**metrics, **update.statistics(), **batch.clock.metrics(n_tokens)}
        self.learner.end_update(update, metrics, batch.tasks)
        self.n_tokens += n_tokens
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
