"""The loop of every algorithm: sample, score, compute advantages, update."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from rl4text.algorithms import advantages, distributed, passes, schedules, summary
from rl4text.algorithms.collect import Clock, Collector, demonstrations
from rl4text.algorithms.filtering import in_varied_group
from rl4text.algorithms.policy import TextPolicy
from rl4text.algorithms.recipes import Algorithm
from rl4text.algorithms.rollouts import Rollouts
from rl4text.algorithms.schedules import Prompts
from rl4text.algorithms.update import Update, a_value_a_token
from rl4text.envs.turns import Start
from rl4text.errors import UsageError
from rl4text.models.load import copy_sharing_frozen
from rl4text.models.sample import TopMask
from rl4text.support.user_code import load_object

logger = logging.getLogger("rl4text")


@dataclass
class Counters:
    """With the weights and the optimiser, all that a run needs to go on."""

    seed: int
    kl_coef: float
    iterations: int = 0
    prompts: int = 0


@dataclass
class Batch:
    """What an iteration sampled."""

    sampled: Rollouts
    kept: Rollouts
    """The rows to learn from."""
    infos: list[dict[str, Any]]
    clock: Clock = field(default_factory=Clock)


class Learner:
    """`gather` changes nothing, so it may be interrupted or thrown away. `improve` then takes the run a step on."""

    def __init__(self, policy: TextPolicy, algorithm: Algorithm, n_episodes: int, seed: int) -> None:
        self.policy, self.algorithm, self.n_episodes = policy, algorithm, n_episodes
        self.counters = Counters(seed, algorithm.kl_coef)
        self.own_advantage, self.own_loss = _function(algorithm.advantage), _function(algorithm.loss)
        self.reference = copy_sharing_frozen(policy.lm).requires_grad_(False) if algorithm.kl_coef > 0 else None
        self.mask: TopMask | None = None
        if algorithm.top_mask is not None:
            self.mask = TopMask(
                copy_sharing_frozen(policy.lm).requires_grad_(False), algorithm.top_mask, algorithm.min_tokens_to_keep
            )

    def gather(self, collector: Collector, prompts: Prompts | None) -> Batch:
        """Samples and scores an iteration. With a filter, groups that do not vary are replaced, for some rounds."""
        algorithm = self.algorithm
        if algorithm.id == "sft":
            return self._demonstrate(prompts)
        sampled, kept, infos, clock = [], [], [], Clock()
        groups = range(self.n_episodes // algorithm.group_size)
        for _ in range(algorithm.filter_rounds if algorithm.filter_metric else 1):
            rollouts, last_infos = self._play(groups, collector, prompts, clock)
            varied = rollouts.select(in_varied_group(rollouts, algorithm.filter_metric))
            sampled.append(rollouts)
            kept.append(varied.select(varied.scored_B))
            infos += last_infos
            n_missing = len(groups) - len(varied) // algorithm.group_size
            if n_missing == 0 or not rollouts.scored_B.any():
                break
            groups = range(groups.stop, groups.stop + n_missing)
        return Batch(Rollouts.concat(sampled), Rollouts.concat(kept), infos, clock)

    def improve(self, batch: Batch, learning_rate: float) -> summary.Metrics:
        """Computes advantages, updates the policy, and returns the iteration's metrics."""
        with batch.clock("update"):
            rollouts = self.annotate(batch.kept)
            kl = summary.kl(rollouts)
            if self.algorithm.mask_unfinished:
                rollouts = rollouts.select(rollouts.finished_B)
            self._say_if_nothing_to_learn(batch, rollouts)
            statistics = self._update(rollouts, learning_rate)
        metrics = self._metrics(batch) | statistics | {"kl": kl, "learning_rate": learning_rate}
        self._advance(batch, kl)
        return metrics

    def annotate(self, rollouts: Rollouts) -> Rollouts:
        """Adds the columns that the update needs: the reference's log-probabilities, values and advantages."""
        if self.algorithm.id == "sft" or not len(rollouts):
            return rollouts
        policy, reference, size = self.policy, self.reference, self.algorithm.micro_batch_size
        temperature = policy.sampling.training_temperature
        if reference is not None:
            logp_BT = distributed.column(rollouts, lambda own: passes.logprobs_under(reference, own, temperature, size))
            rollouts = replace(rollouts, ref_logp_BT=logp_BT)
        if policy.critic is not None:
            values_BT = distributed.column(rollouts, lambda own: passes.values_under(policy, own, size))
            rollouts = replace(rollouts, values_BT=values_BT)
        rollouts = advantages.estimate(rollouts, self.algorithm, self.counters.kl_coef, policy.max_episode_length)
        if self.own_advantage is None:
            return rollouts
        own_BT = a_value_a_token(self.own_advantage(rollouts), rollouts, "algorithm.advantage")
        return replace(rollouts, advantages_BT=own_BT.detach())

    def parameters(self) -> Iterator[torch.nn.Parameter]:
        """Of the policy and of its copies."""
        models = self.policy, self.reference, self.mask.model if self.mask else None
        return torch.nn.ModuleList(model for model in models if model is not None).parameters()

    def _play(
        self, groups: range, collector: Collector, prompts: Prompts | None, clock: Clock
    ) -> tuple[Rollouts, list[dict[str, Any]]]:
        """The groups with these numbers, which count from the iteration's first."""
        rollouts, infos = distributed.collect(
            collector, self._starts(groups, prompts), group_size=self.algorithm.group_size, mask=self.mask, clock=clock
        )
        return replace(rollouts, group_B=rollouts.group_B + groups.start), infos

    def _starts(self, groups: range, prompts: Prompts | None) -> list[Start]:
        used = self.counters.prompts
        return schedules.starts(prompts, range(used + groups.start, used + groups.stop), self.counters.seed, "train")

    def _update(self, rollouts: Rollouts, learning_rate: float) -> dict[str, float]:
        for group in self.policy.optimizer.param_groups:
            group["lr"] = learning_rate
        update = Update(self.policy, self.algorithm, self.counters.kl_coef, self.own_loss)
        generator = schedules.generator(self.counters.seed, "minibatches", self.counters.iterations)
        return update(rollouts, self.algorithm.rows_in_minibatch(self.n_episodes), generator)

    def _advance(self, batch: Batch, kl: float | None) -> None:
        """Moves on all that changes between iterations: the counters, the KL coefficient and NLPO's mask model."""
        algorithm, counters = self.algorithm, self.counters
        counters.iterations += 1
        counters.prompts += len(batch.sampled) // algorithm.group_size
        if algorithm.kl_target is not None and kl is not None:
            counters.kl_coef = schedules.adapt_kl_coef(counters.kl_coef, kl, algorithm.kl_target)
        if self.mask is not None and counters.iterations % algorithm.target_update_iterations == 0:
            self.mask.model.load_state_dict(self.policy.lm.state_dict())

    def _demonstrate(self, prompts: Prompts | None) -> Batch:
        if prompts is None:
            raise UsageError("sft learns from the references in data.train. Run it through rl4text.train.")
        starts = self._starts(range(self.n_episodes), prompts)
        rollouts = demonstrations(starts, self.policy, self.policy.max_episode_length)
        return Batch(rollouts, rollouts, [{} for _ in starts])

    def _metrics(self, batch: Batch) -> summary.Metrics:
        algorithm, seconds = self.algorithm, batch.clock
        metrics: summary.Metrics = dict.fromkeys(summary.CORE)
        metrics |= summary.describe(batch.sampled, grouped=algorithm.has_groups)
        metrics |= {"step": self.counters.iterations + 1, "time/iteration": seconds.total()}
        metrics |= {f"time/{name}": spent for name, spent in seconds.items()}
        if self.reference is not None:
            metrics["kl_coef"] = self.counters.kl_coef
        if algorithm.filter_metric:
            metrics["filter/kept"] = len(batch.kept.group_B.unique()) / len(batch.sampled.group_B.unique())
        return metrics

    def _say_if_nothing_to_learn(self, batch: Batch, rollouts: Rollouts) -> None:
        algorithm = self.algorithm
        if algorithm.id == "sft" or (rollouts.advantages_BT is not None and rollouts.advantages_BT.any()):
            return
        if not batch.sampled.scored_B.any():
            why = "no completion got a score"
        elif algorithm.mask_unfinished and len(batch.kept) and not len(rollouts):
            why = "every completion was cut off, and mask_unfinished leaves those out. Raise max_episode_length"
        elif algorithm.has_groups:
            why = (
                f"no group's {algorithm.filter_metric or 'reward'} varied, so no completion was better than another. "
                "The task may be too hard or too easy, or sampling.temperature too low"
            )
        else:
            why = "every advantage was 0"
        logger.warning("Iteration %d learned nothing from the reward: %s.", self.counters.iterations + 1, why)


def _function(given: Any) -> Callable[..., Any] | None:
    return load_object(given) if isinstance(given, str) else given
