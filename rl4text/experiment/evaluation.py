"""How well the policy does on held-out samples. Every evaluation of a run has the same prompts and the same luck."""

import functools
import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from rl4text.algorithms import distributed, passes, ranks, schedules
from rl4text.algorithms.collect import Collector, demonstrations
from rl4text.algorithms.rollouts import Rollouts
from rl4text.algorithms.summary import Metrics, mean, mean_extras
from rl4text.envs.stage import WorkerStage
from rl4text.envs.turns import Start
from rl4text.errors import printable
from rl4text.experiment.plan import REFERENCE_PERPLEXITY, Plan
from rl4text.models.tokenizer import room_after
from rl4text.rewards.scoring import Scorer, explain

logger = logging.getLogger("rl4text")

OWN_SAMPLES = 64
"""Episodes, where the environment makes its samples and `eval.limit` is not given."""


class Evaluation:
    def __init__(self, plan: Plan, stage: WorkerStage) -> None:
        self.plan, self.config = plan, plan.config
        seed = self.config.run.seed
        self.files = [name for name, samples in plan.eval.items() for _ in samples]
        samples = [sample for samples in plan.eval.values() for sample in samples]
        own = (self.config.eval.limit or OWN_SAMPLES) if plan.env_makes_samples and not plan.train else 0
        prompts = schedules.Prompts(samples, plan.encoder, shuffle=False) if samples else None
        self.starts = schedules.starts(prompts, range(len(samples) or own), seed, "eval")
        self.metrics = [(part, Scorer.of(stage.pool, part.reward, stage.timeout)) for part in plan.metrics._parts]
        for _, scorer in self.metrics if self.starts and ranks.is_first() else ():
            scorer.load()

    def __call__(self, collector: Collector) -> tuple[Metrics, Rollouts]:
        n, sampling = self.config.eval.n, self.config.eval_sampling
        rollouts, _ = distributed.collect(collector, self.starts, group_size=n, sampling=sampling)
        figures: Metrics = {}
        for prefix, rows in self._subsets(rollouts).items():
            subset = rollouts.select(rows)
            found = self._rewards(subset) | ranks.from_first(functools.partial(self._metrics, subset))
            if self.plan.wants_reference_perplexity:
                found[REFERENCE_PERPLEXITY] = self._reference_perplexity(collector, subset)
            figures |= {f"{prefix}/{name}": value for name, value in found.items()}
        if failed := [row for row in zip(rollouts.completions, rollouts.scores, strict=True) if row[1].error]:
            logger.warning(
                "The reward failed on %d evaluated completions. The first:\n%s", len(failed), explain(*failed[0])
            )
        return figures, rollouts

    def _subsets(self, rollouts: Rollouts) -> dict[str, list[int]]:
        """By the prefix of their figures: all rows, each file's where there are several, and each data source's."""
        subsets = defaultdict(list)
        for row, (group, completion) in enumerate(zip(rollouts.group_B.tolist(), rollouts.completions, strict=True)):
            names = {self.files[group] if len(self.plan.eval) > 1 else None, completion.sample.meta.get("data_source")}
            for prefix in ["eval", *sorted(f"eval/{name}" for name in names if name)]:
                subsets[prefix].append(row)
        return subsets

    def _rewards(self, rollouts: Rollouts) -> Metrics:
        settings, scored = self.config.eval, rollouts.select(rollouts.scored_B)
        rewards_B = scored.rewards_BT.double().sum(1)
        figures: Metrics = {
            "reward": mean(rewards_B.tolist()) if self.config.rewards or self.plan.env_makes_samples else None,
            **{f"rewards/{name}": value for name, value in mean_extras(rollouts.scores).items()},
            "failed": sum(score.error is not None for score in rollouts.scores),
            "length/mean": mean(rollouts.length_B.tolist()),
        }
        if settings.n > 1:
            passed = scored.group_B[rewards_B >= settings.pass_threshold - 1e-6].unique()
            figures[f"pass@{settings.n}"] = len(passed) / len(rollouts.group_B.unique())
        return figures

    def _metrics(self, rollouts: Rollouts) -> Metrics:
        """A metric's figure for the corpus, or else the mean of its scores. One that fails is null, with a warning."""
        figures: Metrics = {}
        for part, scorer in self.metrics:
            completions = [completion for completion in rollouts.completions if part.applies(completion.sample)]
            scores = [scorer.corpus(completions)] if completions else []
            if scores and scores[0].value is None and not scores[0].error:
                scores = scorer.score(completions)
            name = part.reward.name
            if error := next((score.error for score in scores if score.error), None):
                logger.warning("The metric %s failed: %s", name, printable(error))
            figures[name] = mean(score.value for score in scores if score.value is not None)
            figures |= {f"{name}/{key}": value for key, value in mean_extras(scores).items()}
        return figures

    def _reference_perplexity(self, collector: Collector, rollouts: Rollouts) -> float | None:
        """Over all tokens of every reference, with its EOS, as far as the model's context goes."""
        firsts = range(0, len(rollouts), self.config.eval.n)
        starts: Sequence[Start] = [
            Start(0, replace(rollouts.completions[row].sample, ground_truth=reference), rollouts.prompt_ids[row])
            for row in firsts
            for reference in rollouts.completions[row].sample.references
        ]
        if not starts:
            return None
        policy = collector.policy
        shown = demonstrations(starts, policy, room_after(policy.lm.net.config, policy.max_prompt_length))
        size = self.config.algorithm.micro_batch_size
        logp_BT = distributed.column(shown, lambda own: passes.logprobs_under(policy.lm, own, 1.0, size))
        return math.exp(-logp_BT[shown.trained_BT].mean().item())
