"""The loop of every algorithm: sample, score, compute advantages, update."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from rl4text.algorithms import advantages, passes, schedules, summary
from rl4text.algorithms.collect import Clock, Collector, demonstrations
from rl4text.algorithms.filtering import in_varied_group
from rl4text.algorithms.policy import TextPolicy
from rl4text.algorithms.recipes import Algorithm
from rl4text.algorithms.rollouts import Rollouts
from rl4text.algorithms.schedules import Prompts
from rl4text.algorithms.update import Update, a_value_a_token
from rl4text.errors import UsageError
from rl4text.models.load import twin
from rl4text.models.sample import TopMask
from rl4text.user_code import load_object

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
        self.reference = twin(policy.lm).requires_grad_(False) if algorithm.kl_coef > 0 else None
        self.mask: TopMask | None = None
        if algorithm.top_mask is not None:
            self.mask = TopMask(twin(policy.lm).requires_grad_(False), algorithm.top_mask, algorithm.min_tokens_to_keep)

    def gather(self, collector: Collector, prompts: Prompts | None) -> Batch:
        """An iteration's episodes. With a filter, groups that do not vary are replaced, for some rounds."""
        algorithm, counters = self.algorithm, self.counters
        if algorithm.id == "sft":
            return self._demonstrate(prompts)
        sampled, kept, infos, clock = [], [], [], Clock()
        first, missing = counters.prompts, self.n_episodes // algorithm.group_size
        for _ in range(algorithm.filter_rounds if algorithm.filter_metric else 1):
            starts = schedules.starts(prompts, range(first, first + missing), counters.seed, "train")
            rollouts, round_infos = collector.collect(
                starts, group_size=algorithm.group_size, mask=self.mask, clock=clock
            )
            sampled.append(replace(rollouts, group_B=rollouts.group_B + first - counters.prompts))
            varied = sampled[-1].select(in_varied_group(rollouts, algorithm.filter_metric))
            kept.append(varied.select(varied.scored_B))
            infos += round_infos
            first, missing = first + missing, missing - len(varied) // algorithm.group_size
            if missing == 0 or not rollouts.scored_B.any():
                break
        return Batch(Rollouts.concat(sampled), Rollouts.concat(kept), infos, clock)

    def improve(self, batch: Batch, learning_rate: float) -> summary.Metrics:
        """Updates the policy, and returns the iteration's metrics."""
        algorithm, counters = self.algorithm, self.counters
        with batch.clock("update"):
            rollouts = batch.kept if algorithm.id == "sft" or not len(batch.kept) else self.annotate(batch.kept)
            kl = summary.kl(rollouts)
            if algorithm.mask_unfinished:
                rollouts = rollouts.select(torch.tensor([c.finished for c in rollouts.completions], dtype=torch.bool))
            self._say_if_nothing_to_learn(batch, rollouts)
            for group in self.policy.optimizer.param_groups:
                group["lr"] = learning_rate
            update = Update(self.policy, algorithm, counters.kl_coef, self.own_loss)
            generator = schedules.generator(counters.seed, "minibatches", counters.iterations)
            statistics = update(rollouts, algorithm.rows_in_minibatch(self.n_episodes), generator)

        metrics = self._metrics(batch) | statistics | {"kl": kl, "learning_rate": learning_rate}
        counters.iterations += 1
        counters.prompts += len(batch.sampled) // algorithm.group_size
        if algorithm.kl_target is not None and kl is not None:
            counters.kl_coef = schedules.adapt_kl_coef(counters.kl_coef, kl, algorithm.kl_target)
        if self.mask is not None and counters.iterations % algorithm.target_update_iterations == 0:
            self.mask.model.load_state_dict(self.policy.lm.state_dict())
        return metrics

    def annotate(self, rollouts: Rollouts) -> Rollouts:
        """Adds the columns that the update needs."""
        policy, size = self.policy, self.algorithm.micro_batch_size
        temperature = policy.sampling.training_temperature
        if self.reference is not None:
            rollouts = replace(rollouts, ref_logp_BT=passes.logprobs_under(self.reference, rollouts, temperature, size))
        if policy.critic is not None:
            rollouts = replace(rollouts, values_BT=passes.values_under(policy, rollouts, size))
        rollouts = advantages.estimate(rollouts, self.algorithm, self.counters.kl_coef, policy.max_episode_length)
        if self.own_advantage is None:
            return rollouts
        own_BT = a_value_a_token(self.own_advantage(rollouts), rollouts, "algorithm.advantage")
        return replace(rollouts, advantages_BT=own_BT.detach())

    def _demonstrate(self, prompts: Prompts | None) -> Batch:
        if prompts is None:
            raise UsageError("sft learns from the references in data.train. Run it through rl4text.train.")
        counts = range(self.counters.prompts, self.counters.prompts + self.n_episodes)
        starts = schedules.starts(prompts, counts, self.counters.seed, "train")
        rollouts = demonstrations(starts, self.policy, self.policy.max_episode_length)
        return Batch(rollouts, rollouts, [{} for _ in counts])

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
