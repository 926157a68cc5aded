"""How well the policy does on held-out samples. Every evaluation of a run has the same prompts and seeds."""

import contextlib
import functools
import logging
from collections import defaultdict
from dataclasses import replace
from statistics import fmean

from rl4text.algorithms.references import reference_rollouts
from rl4text.data.references import answers_of
from rl4text.envs.pooled import PooledEnvironments
from rl4text.envs.spaces import limits_of
from rl4text.envs.turns import Task
from rl4text.errors import printable
from rl4text.experiment.build import started_envs
from rl4text.experiment.plan import REFERENCE_PERPLEXITY, Plan
from rl4text.models.model import Policy
from rl4text.models.rollouts import Rollouts
from rl4text.models.tokenizer import room_after
from rl4text.rewards.progress import at_step
from rl4text.rewards.scoring import Scorer
from rl4text.sampling.builtin import BuiltinSampler
from rl4text.support.settings import SettingError
from rl4text.training import distributed, ranks
from rl4text.training.collect import Collector
from rl4text.training.failures import Failures
from rl4text.training.passes import Passes
from rl4text.training.summary import Clock, Metrics, describe_extras, mean, numeric_extras
from rl4text.training.tasks import Tasks

logger = logging.getLogger("rl4text")

OWN_SAMPLES = 64
"""Episodes, where the environment makes its samples and `eval.limit` is not given."""


def evaluate_model(plan: Plan) -> Metrics:
    """The config's model, as it is."""
    config = plan.config
    with started_envs(plan) as env:
        evaluation = Evaluation(plan, env.environments)
        if not evaluation.tasks:
            raise SettingError(["data", "eval"], "{key} or data.eval_size is required for evaluation.")
        model, n_actions = config.model.model_copy(update={"critic": None}), int(env.action_space.n)  # type: ignore[attr-defined]
        policy = Policy(model, config.sampling, n_actions, limits_of(env.observation_space), with_critic=False)
        with contextlib.closing(Collector(env.environments, policy, BuiltinSampler(policy))) as collector:
            return evaluation(collector, Passes(policy, {}, config.algorithm.micro_batch_size), 0)[0]


class Evaluation:
    def __init__(self, plan: Plan, envs: PooledEnvironments) -> None:
        self.plan, self.config = plan, plan.config
        self.files = [name for name, samples in plan.eval.items() for _ in samples]
        samples = [sample for samples in plan.eval.values() for sample in samples]
        own = (self.config.eval.limit or OWN_SAMPLES) if plan.env_makes_samples and not plan.train else 0
        tasks = Tasks(self.config.run.seed, "eval", samples, plan.encoder, shuffle=False)
        self.tasks = [tasks.next() for _ in range(len(samples) or own)]
        self.metrics = [(part, Scorer.of(envs.pool, part.reward, envs.timeout)) for part in plan.metrics._parts]
        for _, scorer in self.metrics if self.tasks and ranks.is_first() else ():
            scorer.load()

    def __call__(self, collector: Collector, passes: Passes, step: int) -> tuple[Metrics, Rollouts]:
        params, figures = collector.params(self.config.eval_sampling), Metrics()
        with at_step(step, self.plan.iterations, self.plan.iterations_per_epoch):
            rollouts, _ = distributed.begin(collector, self.tasks, self.config.eval.n, params)(Clock())
            for prefix, rows in self._subsets(rollouts).items():
                subset = rollouts.select(rows)
                found = self._rewards(subset) | ranks.from_first(functools.partial(self.metric_figures, subset))
                if self.plan.wants_reference_perplexity:
                    found[REFERENCE_PERPLEXITY] = self._reference_perplexity(passes, subset)
                figures |= {f"{prefix}/{name}": value for name, value in found.items()}
        if (failures := Failures(rollouts)).all:
            too_many = failures.exceed(self.config.run.max_failure_rate)
            consequence = ". That is over max_failure_rate, so eval/reward is null." if too_many else "."
            logger.warning(failures.describe(consequence, "evaluated completions"))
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
        has_reward = self.config.rewards or self.plan.env_makes_samples
        is_trusted = not Failures(rollouts).exceed(self.config.run.max_failure_rate)
        figures: Metrics = {
            "reward": mean(rewards_B.tolist()) if has_reward and is_trusted else None,
            **describe_extras(rollouts.scores),
            "failed": sum(score.error is not None for score in rollouts.scores),
            "length/mean": mean(rollouts.length_B.tolist()),
        }
        if settings.n > 1:
            passed = scored.group_B[rewards_B >= settings.pass_threshold - 1e-6].unique()
            figures[f"pass@{settings.n}"] = len(passed) / len(rollouts.group_B.unique()) if is_trusted else None
        return figures

    def metric_figures(self, rollouts: Rollouts) -> Metrics:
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
            figures |= {f"{name}/{key}": fmean(values) for key, values in numeric_extras(scores).items()}
        return figures

    def _reference_perplexity(self, passes: Passes, rollouts: Rollouts) -> float | None:
        """Over all tokens of every reference, with its EOS, as far as the model's context goes."""
        tasks = [
            Task(0, replace(rollouts.completions[row].sample, ground_truth=reference), rollouts.prompt_ids[row])
            for row in range(0, len(rollouts), self.config.eval.n)
            for reference in answers_of(rollouts.completions[row].sample)
            if rollouts.prompt_ids[row]
        ]
        if not tasks:
            return None
        policy = passes.policy
        shown = reference_rollouts(tasks, policy, room_after(policy.lm.net.config, policy.max_prompt_length))
        return (-passes.logprobs(policy, shown, 1.0)[shown.trained_BT].double().mean()).exp().item()
