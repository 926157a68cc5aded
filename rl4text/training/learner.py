"""The model, its sampler and its optimiser, for `Loop` or for a loop of the user's own."""

import contextlib
import copy
import itertools
import json
import math
import os
import random
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from rl4text.agents.base import Agent
from rl4text.algorithms.base import Algorithm
from rl4text.algorithms.losses import kl_estimate
from rl4text.envs.turns import ONE_TURN_ONLY, Task
from rl4text.errors import Diverged, RunError, UsageError
from rl4text.models.model import Policy
from rl4text.models.rollouts import Rollouts
from rl4text.models.tokenizer import Vocabulary
from rl4text.models.weights.folders import hub_revision, weights_digest
from rl4text.parallel import ranks, shards
from rl4text.rewards.progress import at_step
from rl4text.sampling.engines import sampler_for
from rl4text.sampling.sampler import Sampler, SamplingParams
from rl4text.support.seeds import derive_seed, seeded
from rl4text.support.settings import Count, NonNegative, Section, Whole
from rl4text.support.storage import json_line
from rl4text.training import checkpoint, distributed, summary
from rl4text.training.checkpoint import State
from rl4text.training.collect import Collector
from rl4text.training.optimizer import class_and_arguments, make_optimizer
from rl4text.training.own_columns import with_own_columns
from rl4text.training.own_loop import OwnLoop, set_up
from rl4text.training.passes import Passes
from rl4text.training.schedule import Position, learning_rate_factor
from rl4text.training.setup import Setup
from rl4text.training.summary import Clock, Metrics
from rl4text.training.tasks import Tasks
from rl4text.training.update import DIVERGED, Update, check_outputs, is_skipped

_MOST_SKIPPED = 5
"""Training stops after this many consecutive updates whose loss or gradient was not finite."""
_OFF_POLICY = -1
"""The `version_B` of rows that were sampled with other settings than the policy's."""
_ANOTHER_LEARNERS = -2
"""The `version_B` of rows that another Learner sampled. It is older than any of this one's."""

_numbers = itertools.count()


class _SeedAndSteps(Section):
    seed: Annotated[Whole, Field(lt=2**32)]
    steps: Count | None


class _Step(Section):
    learning_rate: NonNegative | None


class Learner:
    """Samples, scores and learns, a call at a time. Under torchrun every rank makes each call with the same arguments.

    `model`, `algorithm`, `sampling`, `env` and `data` are a config's sections, of which `data` says how a row becomes a
    prompt. `steps` is how many are planned, which a schedule of the learning rate needs.
    """

    _steps: int | None
    _own: OwnLoop | None

    def __init__(
        self,
        model: Any,
        *,
        algorithm: Any = None,
        sampling: Mapping[str, Any] | None = None,
        env: Mapping[str, Any] | None = None,
        data: Mapping[str, Any] | None = None,
        seed: int = 0,
        steps: int | None = None,
    ) -> None:
        checked = _SeedAndSteps.parse({"seed": seed, "steps": steps})
        with contextlib.ExitStack() as stack:
            stack.enter_context(ranks.joined())
            setup = set_up({"model": model, "algorithm": algorithm, "sampling": sampling, "env": env, "data": data})
            rule = setup.config.algorithm
            if steps is None and (rule.lr_schedule != "constant" or 0 < rule.warmup < 1):
                raise UsageError(
                    "A schedule of the learning rate needs to know how long it is. Give the Learner steps."
                )
            self._set_up(_new_policy(setup, checked.seed), rule, checked.seed, setup)
            self._steps = checked.steps
            self._open.push(stack.pop_all())
            self._open.callback(self.sampler.close)

    def _set_up(self, policy: Policy, algorithm: Algorithm, seed: int, setup: Setup[Any] | None = None) -> None:
        algorithm.check_engine(policy.sampling.engine)
        self.policy, self.algorithm = policy, algorithm
        self.passes = Passes(policy, algorithm.frozen_models(policy), algorithm.micro_batch_size)
        # A script may have given each rank other random weights.
        ranks.copy_from_first(weight for weight in self.parameters() if not shards.is_sharded(weight))
        self.sampler: Sampler = sampler_for(policy)
        self.state = State(seed, Tasks(seed).state())
        self.base_digest = weights_digest(policy.settings.name, policy.settings.args)
        self.base_revision = hub_revision(policy.settings.name, policy.settings.args)
        """A checkpoint stores this digest and revision in place of the frozen weights."""
        self.is_whole = True
        """False while the weights are ahead of `state`."""
        self._setup, self._steps, self._own = setup, None, None
        self._open, self._number = contextlib.ExitStack(), next(_numbers)
        weakref.finalize(self, self._open.close)
        self._own_vocabulary, self._n_skipped, self._is_closed = policy.vocabulary, 0, False
        self._unchecked: Rollouts | None = None
        """A row on which `check_weights` will test the weights, or None if they are unchanged since its last test."""
        self._update: Update | None = None
        self._pending: tuple[Rollouts, Metrics] | None = None
        """The rows and metrics of the last `backward`, until `step`."""
        self._annotated: Metrics = {}
        """The metrics of the last `annotate`, until `backward` reports them."""

    def sample(
        self, prompts: Sequence[Any] | int, n: int | None = None, max_new_tokens: int | None = None, **sampling: Any
    ) -> Rollouts:
        """Returns `n` completions of each text, chat, row or `Sample`, by default the algorithm's `group_size`.

        With `env` they are whole episodes, and `prompts` may be the number of samples for it to make. `sampling`
        overrides keys of that section for this call, as for an evaluation.
        """
        own, policy = self._own_loop, self.policy
        samples, settings = own.samples(prompts), own.sampling(sampling)
        n, max_new_tokens = own.sizes(len(samples), n, max_new_tokens)
        # `drawn` is left alone: it is a run's place in the data, from which its trainer may continue.
        agent, first = own.agent_for(samples, max_new_tokens), self.state.tasks.get("sampled", 0)
        seeds = Tasks(self.state.seed, drawn=self.state.tasks["drawn"] + first)
        tasks = [Task(seeds.next().seed, one, own.setup.encoder(one).ids if one else None) for one in samples]
        is_on_policy = settings == policy.sampling
        if is_on_policy:
            policy.max_prompt_length, policy.max_episode_length = own.setup.config.env.limits
            self.passes.expect(self._n_steps - self.state.iterations, len(tasks) * n, sampled=True)
        with contextlib.closing(self.collector(agent)) as collector, at_step(self.state.iterations, self._n_steps):
            self.sampler.sync_weights()
            mask = self.algorithm.sampling_mask(self.passes) if is_on_policy else None
            params = collector.params(settings, mask, self.algorithm.n_top_tokens)
            rollouts, _ = distributed.begin(collector, tasks, n, params, score=own.setup.env_makes_samples)(Clock())
        self.state.tasks["sampled"] = first + len(tasks)
        limit_B, learner_B = (torch.full((len(rollouts),), value) for value in (max_new_tokens, self._number))
        rollouts = replace(rollouts, group_B=rollouts.group_B + first, limit_B=limit_B, learner_B=learner_B)
        return rollouts if is_on_policy else replace(rollouts, version_B=torch.full((len(rollouts),), _OFF_POLICY))

    def score(self, rollouts: Rollouts, rewards: Any, samples: Sequence[Any] | None = None) -> Rollouts:
        """Returns the rollouts with `scores`. `rewards` are as in a config. A failure leaves its row unscored.

        `samples` is the whole data set, for the `prepare` of a reward that loads in this call.
        """
        with at_step(self.state.iterations, self._n_steps):
            scored = self._own_loop.score(_checked(rollouts, "score"), rewards, samples)
        return replace(scored, advantages_BT=None, returns_BT=None)

    def annotate(self, rollouts: Rollouts) -> Rollouts:
        """Returns the scored rows with their advantages. Call it before you cut rollouts into minibatches."""
        update, rows = self._update_under_way(), self._trainable(rollouts, "annotate")
        # In half precision the sampler and the update round differently, which would clip later minibatches.
        is_current = rows.version_B is not None and bool((rows.version_B == self.state.iterations).all())
        rows = _scored(rows) if self.algorithm.needs_rewards else rows
        rows, self._annotated = self.with_advantages(update, rows, is_stale=is_current and not self.policy.lm.precise)
        return rows

    def backward(self, rollouts: Rollouts, loss: Callable[[Rollouts, Tensor], Tensor] | None = None) -> Metrics:
        """Adds the gradient of the rows' mean loss to what `step` will apply. `loss` is as for `algorithm.loss`."""
        update, rows, algorithm = self._update_under_way(), self._trainable(rollouts, "backward"), self.algorithm
        if loss is not None and "loss" in algorithm.unused_keys:
            raise UsageError(f"{algorithm.display_name} takes no loss of your own.")
        metrics = summary.describe(rollouts, grouped=algorithm.rows_per_prompt > 1)
        with seeded(derive_seed(self.state.seed, "algorithm", self.state.iterations)):
            logged, self._annotated = self._annotated, {}
            if rows.advantages_BT is None:
                needs_scores = algorithm.needs_rewards and (loss is None or rows.scored_B.any())
                rows, logged = self.with_advantages(update, _scored(rows) if needs_scores else rows)
            if rows.version_B is not None and (rows.version_B < self.state.iterations).any():
                rows = rows.with_old_logp(rows.logp_BT)  # The weights have moved since, so the ratio is clipped.
            metrics |= logged | (update.accumulate(rows, loss) if rows else {})
        last_rows, earlier = self._pending or (rows, Metrics())
        self._pending = rows or last_rows, earlier | metrics
        return metrics

    def step(self, learning_rate: float | None = None) -> Metrics:
        """Clips and applies the accumulated gradient. Later samples come from the new weights."""
        self._check_open()
        learning_rate = _Step.parse({"learning_rate": learning_rate}).learning_rate
        if self._update is None or self._pending is None:
            raise UsageError("step has no gradient to apply. Call backward first.")
        update, (rows, metrics), self._update, self._pending = self._update, self._pending, None, None
        rate = self._set_rate(update.rate if learning_rate is None else learning_rate)
        own: Metrics = {"step": self.state.iterations + 1, "learning_rate": rate}
        own["grad_norm"] = update.step_accumulated(rows) if rows else 0.0  # `mask_unfinished` may leave no rows.
        self.note_steps(update, rows)
        self.end_update(update, dict.fromkeys(summary.CORE) | metrics | own, self.state.tasks)
        return own

    def logprobs(self, rollouts: Rollouts) -> Tensor:
        """Returns each sampled token's log-probability (BT) under the current weights and sampling temperature."""
        self._check_open()
        return self.passes.logprobs(self.policy, self._as_own(_checked(rollouts, "logprobs")))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a checkpoint, whole or not at all: a zip for a `.zip` path, and otherwise a folder."""
        if self._pending is not None:
            raise UsageError("A checkpoint holds no gradient. Call step before save.")
        self.check_weights()
        checkpoint.write(path, self, checkpoint.sizes(self.policy, self._own_loop.setup.config.env.n_envs))

    def load(self, path: str | os.PathLike[str]) -> None:
        """Restores the weights, optimiser and counters from a checkpoint of the same model."""
        with checkpoint.opened(path, together=True) as saved:
            self.restore(saved)

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Writes the model and its tokenizer, for `from_pretrained`. LoRA is merged in."""
        self.check_weights()
        ranks.first_only(self.algorithm.save_model)(self.policy.for_saving(), Path(folder))

    def close(self) -> None:
        """Stops the workers and, under torchrun, synchronises with the other ranks for the last time."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self._is_closed = True
        self._open.__exit__(*error)

    # `Loop` uses the methods below too.

    @classmethod
    def from_setup(cls, setup: Setup[Any], seed: int) -> Self:
        learner = cls.__new__(cls)
        learner._set_up(_new_policy(setup, seed), setup.config.algorithm, seed, setup)
        return learner

    @classmethod
    def around(cls, policy: Policy, algorithm: Algorithm, seed: int) -> Self:
        """Wraps a policy that already has an optimiser, for a caller with its own tasks and agent."""
        learner = cls.__new__(cls)
        learner._set_up(policy, algorithm, seed)
        return learner

    def parameters(self) -> Iterator[torch.nn.Parameter]:
        """Yields the parameters of the policy and of the frozen models."""
        return torch.nn.ModuleList([self.policy, *self.passes.frozen.values()]).parameters()

    def restore(self, saved: checkpoint.Checkpoint) -> None:
        self.policy.zero_grad()
        saved.restore(self)
        self.is_whole, self._update, self._pending, self._unchecked = True, None, None, None
        self.sampler.set_weights(self.state.iterations)

    def collector(self, agent: Agent) -> Collector:
        """Makes a collector, and gives the policy the agent's stop rules for later saving and generation."""
        self.sampler.set_weights(self.state.iterations)
        collector = Collector(agent, self._own_vocabulary, self.sampler, by_prompt=self.algorithm.rows_per_prompt > 1)
        self.policy.vocabulary = self._own_vocabulary.ending_on(collector.rules.eos_ids, collector.rules.stop)
        if collector.rules.converses and self.policy.lm.encoder_decoder:
            raise UsageError(ONE_TURN_ONLY.format(name=self.policy.lm.name))
        return collector

    def begin_update(self, position: Position) -> Update:
        """Starts an update on a copy of the algorithm, so that abandoning it before any step changes nothing."""
        algorithm = self.algorithm.for_iteration(self.state.adapted, self.state.algorithm)
        rate = algorithm.learning_rate * learning_rate_factor(algorithm, position.done, position.total)
        return Update(algorithm, self.passes, self._set_rate(rate))

    def with_advantages(
        self, update: Update, rollouts: Rollouts, *, is_stale: bool = False
    ) -> tuple[Rollouts, Metrics]:
        """Returns the rows to train on, and the metrics that are known before the update.

        The sampler's columns are recomputed if `is_stale`, or if they come from a server, which gives only some.
        """
        algorithm, metrics = update.algorithm, Metrics()
        is_remote = self.sampler.is_remote and rollouts.sampler_logp_BT is not None
        if rollouts and (is_stale or is_remote):
            params = SamplingParams(self.policy.sampling, self.policy.vocabulary)
            rollouts = with_own_columns(rollouts, self.passes, params if is_remote else None)
            metrics["entropy"] = summary.token_mean(rollouts.entropy_BT, rollouts)
            if rollouts.untruncated_logp_BT is not None:
                kl_BT = kl_estimate(rollouts.untruncated_logp_BT, rollouts.logp_BT)
                metrics["sampler/kl"] = summary.token_mean(kl_BT, rollouts)
        rows = algorithm.rows_to_train(algorithm.annotate(rollouts, self.passes) if rollouts else rollouts)
        return rows, metrics | summary.pooled_means(algorithm.take_logged())

    def note_steps(self, update: Update, rollouts: Rollouts) -> None:
        """Keeps a row for `check_weights`, and raises once too many steps in a row have been skipped."""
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

    def end_update(self, update: Update, metrics: Metrics, tasks: dict[str, Any]) -> None:
        """Advances `state` to match the weights. `tasks` is the state of the caller's `Tasks` after this iteration."""
        adapted = self.state.adapted | update.algorithm.adapt(metrics, self.passes)
        own = json.loads(json_line(update.algorithm.state))  # Make it what a checkpoint would restore.
        self.state, self.is_whole = State(self.state.seed, tasks, self.state.iterations + 1, adapted, own), True
        self.sampler.set_weights(self.state.iterations)

    def check_weights(self) -> None:
        """Raises `Diverged` if the last update ruined the weights, which only the next pass would show otherwise."""
        rows, self._unchecked = self._unchecked, None
        if rows is not None:
            check_outputs(self.passes, rows)

    @property
    def _own_loop(self) -> OwnLoop:
        self._check_open()
        if self._setup is None:
            raise UsageError("The Learner of an SB3 trainer samples only in learn. Make one with rl4text.Learner.")
        if self._own is None:
            self._own = self._open.enter_context(contextlib.closing(OwnLoop(copy.copy(self._setup))))
        return self._own

    @property
    def _n_steps(self) -> int:
        """The planned number of steps. Without a plan it is twice the steps so far, and at least 100."""
        return max(self._steps or max(2 * self.state.iterations, 100), self.state.iterations + 1)

    def _trainable(self, rollouts: Rollouts, method: str) -> Rollouts:
        """Returns the rows whose rewards did not fail, and sets the policy's length limit to theirs."""
        algorithm, version_B = self.algorithm, _checked(rollouts, method).version_B
        if algorithm.is_sampled and version_B is not None and (version_B == _OFF_POLICY).any():
            problem = "were sampled with other settings than the Learner's, so their policy gradient would be biased."
            raise UsageError(f"These rollouts {problem} Give those settings to the Learner, as sampling.")
        rollouts = self._as_own(rollouts)
        if rollouts.limit_B is not None:
            self.policy.max_episode_length = int(rollouts.limit_B.max())
        if algorithm.learns_from == "pairs":
            return _chosen_first(rollouts, algorithm.display_name)
        has_failed_B = ~rollouts.scored_B & torch.tensor([bool(score.error) for score in rollouts.scores])
        return _scored(rollouts) if has_failed_B.all() else rollouts.select(~has_failed_B)

    def _as_own(self, rollouts: Rollouts) -> Rollouts:
        """Rows that another Learner sampled count as stale, and its choice of experts is not replayed."""
        if rollouts.learner_B is None or (rollouts.learner_B == self._number).all():
            return rollouts
        return replace(rollouts, experts_BTLK=None, version_B=torch.full((len(rollouts),), _ANOTHER_LEARNERS))

    def _set_rate(self, rate: float) -> float:
        for group in self.policy.optimizer.param_groups:
            group["lr"] = rate
        return rate

    def _update_under_way(self) -> Update:
        self._check_open()
        done, total = self.state.iterations, self._n_steps
        self._update = self._update or self.begin_update(Position(done, total, 1 - done / total))
        return self._update

    def _check_open(self) -> None:
        if self._is_closed:
            raise UsageError("This Learner is closed. Use it inside its `with` block.")


def _new_policy(setup: Setup[Any], seed: int) -> Policy:
    """Builds the policy, after seeding the global generators as SB3 does. They initialise a new adapter."""
    config, algorithm = setup.config, setup.config.algorithm
    for set_seed in random.seed, np.random.seed, torch.manual_seed:
        set_seed(seed)
    sizes = Vocabulary.of(setup.tokenizer).size, config.env.limits
    policy = Policy(config.model, config.sampling, *sizes, with_critic=algorithm.has_critic)
    cls, arguments = class_and_arguments(algorithm)
    policy.optimizer = make_optimizer(policy, cls, algorithm.learning_rate, arguments)
    policy.chat_template_kwargs = config.data.chat_template_kwargs
    return policy


def _checked(rollouts: Any, method: str) -> Rollouts:
    if not isinstance(rollouts, Rollouts):
        raise UsageError(f"{method} takes the Rollouts that sample returns, not {rollouts!r:.80}.")
    if not len(rollouts):
        raise UsageError(f"{method} got Rollouts with no rows. Skip a batch of which nothing is kept.")
    return rollouts


def _chosen_first(rollouts: Rollouts, name: str) -> Rollouts:
    """Returns the pairs, each with its chosen row first."""
    chosen_B, group_B = rollouts.chosen_B, rollouts.group_B
    is_paired = chosen_B is not None and chosen_B.shape == group_B.shape and group_B[::2].equal(group_B[1::2])
    if chosen_B is None or not is_paired or (chosen_B[::2] == chosen_B[1::2]).any():
        raise UsageError(
            f"{name} learns from pairs: two neighbouring rows of one prompt. Set the rollouts' chosen_B, with "
            "True for exactly one row of each pair, and leave out ties."
        )
    return rollouts.select(torch.arange(len(rollouts)) ^ chosen_B[1::2].long().repeat_interleave(2))


def _scored(rollouts: Rollouts) -> Rollouts:
    if not rollouts.scored_B.any():
        error = next((score.error for score in rollouts.scores if score.error), None)
        advice = f"The first failure:\n{error}" if error else "Call score first, and use the rollouts that it returns."
        raise UsageError(f"These rollouts have no scores to learn from. {advice}")
    return rollouts.select(rollouts.scored_B)
