"""How well the policy does on held-out samples. Every evaluation of a run has the same prompts and seeds."""

import contextlib
import functools
import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rl4text.data.chats.by_default import as_chat
from rl4text.data.encoding.stored import StoredRow
from rl4text.data.samples.references import answers_of
from rl4text.envs.games import FIRST_HELD_OUT_SEED, GameEnv, game_sample
from rl4text.errors import UsageError, printable
from rl4text.experiment.checks.plan import Plan
from rl4text.experiment.checks.sources import REFERENCE_PERPLEXITY
from rl4text.experiment.evaluation.losses import loss_figures, with_losses
from rl4text.experiment.evaluation.pass_at_k import pass_figures, warn_if_absent
from rl4text.experiment.evaluation.standard_error import STDERR, mean_and_error
from rl4text.experiment.run.build import started_agent
from rl4text.experiment.run.resume import check_old_base
from rl4text.models.model import Policy
from rl4text.models.rollouts import Rollouts
from rl4text.models.tokenizer import Vocabulary, room_after
from rl4text.models.weights.folders import record_of
from rl4text.parallel import ranks
from rl4text.rewards.progress import at_step
from rl4text.rewards.scoring import Scorer
from rl4text.sampling.engines import sampler_for
from rl4text.support.settings import SettingError
from rl4text.training import distributed
from rl4text.training.checkpoint import opened
from rl4text.training.collect import Collector
from rl4text.training.decks import decks_of
from rl4text.training.failures import Failures
from rl4text.training.learner import Learner
from rl4text.training.passes import Passes
from rl4text.training.stored import as_written, stored_rollouts
from rl4text.training.summary import Clock, Metrics, as_number, describe_extras, numeric_extras
from rl4text.training.tasks import Tasks
from rl4text.types import Score
from rl4text.workers.pool import Pool

logger = logging.getLogger("rl4text")


def evaluate_model(plan: Plan, checkpoint: Path | None = None) -> tuple[Metrics, Rollouts | None]:
    """Evaluates the config's model as it is, or with the weights of a `checkpoint` of its run."""
    config = plan.config
    with started_agent(plan) as agent:
        evaluation = Evaluation(plan, agent.pool)
        if not evaluation.tasks:
            raise SettingError(["data", "eval"], "{key} or data.eval_size is required for evaluation.")
        if config.algorithm.evaluates_policy_alone:
            model, n_tokens = config.model.model_copy(update={"critic": None}), Vocabulary.of(plan.tokenizer).size
            policy = Policy(model, config.sampling, n_tokens, config.env.limits, with_critic=False)
            passes, sampler = Passes(policy, {}, config.algorithm.micro_batch_size), sampler_for(policy)
        else:
            learner = Learner.from_setup(plan, config.run.seed)
            if checkpoint is not None:
                check_old_base(record_of(checkpoint), learner.policy)
                with opened(checkpoint) as saved:
                    saved.restore_tensors(learner)
            passes, sampler = learner.passes, learner.sampler
        collector = Collector(agent, passes.policy.vocabulary, sampler, by_prompt=config.algorithm.rows_per_prompt > 1)
        with contextlib.closing(sampler), contextlib.closing(collector):
            return evaluation(collector, passes, 0)


class Evaluation:
    def __init__(self, plan: Plan, pool: Pool) -> None:
        self.plan, self.config = plan, plan.config
        self._by_prompt = plan.config.algorithm.rows_per_prompt > 1
        self.files = [name for name, samples in plan.eval.items() for _ in samples]
        samples = [sample for samples in plan.eval.values() for sample in samples]
        tasks = Tasks(self.config.run.seed, "eval", decks_of(samples, {}, False, None), plan.encode)
        self.tasks = [tasks.next() for _ in range(plan.n_held_out)]
        if issubclass(plan.env_class, GameEnv) and not samples:
            seeded = enumerate(self.tasks, FIRST_HELD_OUT_SEED)
            self.tasks = [replace(task, sample=game_sample(seed)) for seed, task in seeded]
        self.metrics = [
            (source, part, Scorer.of(pool, part.reward, self.config.env.timeout))
            for source, metrics in [(None, plan.metrics), *plan.source_metrics.items()]
            for part in metrics._parts
        ]
        """Each with the name of the source that has it, unless it is the run's."""
        for _, _, scorer in self.metrics if self.tasks and ranks.is_first() else ():
            scorer.load()

    @property
    def samples_completions(self) -> bool:
        """Pairs are judged as they are, unless there is something to score completions with."""
        return self.config.algorithm.learns_from != "pairs" or bool(
            self._has_rewards or self.config.metrics or self.plan.source_metrics
        )

    @property
    def _has_rewards(self) -> bool:
        return any(setup.config.rewards for setup in self.plan.setups.values())

    def __call__(self, collector: Collector, passes: Passes, step: int) -> tuple[Metrics, Rollouts | None]:
        """The figures, and the rows to dump."""
        algorithm, figures, sampled = self.config.algorithm, Metrics({"eval/failed": 0}), None
        if self.samples_completions:
            figures, sampled = self._sample(collector, passes, step)
        rows = sampled.select(sampled.trained_BT.any(1)) if sampled and algorithm.is_sampled else self._stored
        if rows and not algorithm.needs_rewards:
            rows = with_losses(algorithm, rows, passes)
            for prefix, subset in self._subsets(rows).items():
                figures |= {f"{prefix}/{name}": x for name, x in loss_figures(algorithm, rows.select(subset)).items()}
        return figures, sampled or rows

    @functools.cached_property
    def _stored(self) -> Rollouts | None:
        """The held-out answers, with their tasks' numbers as groups."""
        algorithm, parts = self.config.algorithm, []
        for number, task in enumerate(self.tasks):
            # A ground truth may be meant for a reward, and be nothing that a model could write.
            with contextlib.suppress(*[UsageError] if self.samples_completions else []):
                if task.sample is not None and algorithm.has_answer(task.sample):
                    part = stored_rollouts(algorithm, [task], self.plan.stored)
                    parts.append(replace(part, group_B=part.group_B + number))
        return Rollouts.concat(parts) if parts else None

    def _sample(self, collector: Collector, passes: Passes, step: int) -> tuple[Metrics, Rollouts]:
        params, figures = collector.params(self.config.eval_sampling), Metrics()
        collector.sampler.sync_weights()
        with at_step(step, self.plan.iterations, self.plan.iterations_per_epoch):
            rollouts, _ = distributed.begin(collector, self.tasks, self.config.eval.n, params)(Clock())
            for prefix, rows in self._subsets(rollouts).items():
                subset = rollouts.select(rows)
                found = self._rewards(subset) | ranks.from_first(functools.partial(self.metric_figures, subset, prefix))
                if self.plan.wants_reference_perplexity:
                    found[REFERENCE_PERPLEXITY] = self._reference_perplexity(passes, subset)
                figures |= {f"{prefix}/{name}": value for name, value in found.items()}
        warn_if_absent(rollouts, self.config.eval.pass_on)
        if (failures := Failures(rollouts)).all:
            too_many = failures.exceed(self.config.run.max_failure_rate)
            consequence = ". That is over max_failure_rate, so eval/reward is null." if too_many else "."
            logger.warning(failures.describe(consequence, "evaluated completions"))
        return figures, rollouts

    def _subsets(self, rollouts: Rollouts) -> dict[str, list[int]]:
        """By the prefix of their figures: all rows, each source's where there are several, and each `data_source`'s."""
        subsets = defaultdict(list)
        for row, (group, completion) in enumerate(zip(rollouts.group_B.tolist(), rollouts.completions, strict=True)):
            sample, file = completion.sample, self.files[group] if len(self.plan.eval) > 1 else None
            names = {file, sample.source, sample.meta.get("data_source")}
            for prefix in ["eval", *sorted(f"eval/{name}" for name in names if name)]:
                subsets[prefix].append(row)
        return subsets

    def _rewards(self, rollouts: Rollouts) -> Metrics:
        prompts, totals = rollouts.group_B.tolist(), zip(rollouts.return_B.tolist(), rollouts.scores, strict=True)
        has_reward = self._has_rewards or any(
            one.env_makes_samples or one.user_agent for one in self.plan.setups.values()
        )
        is_trusted = not Failures(rollouts).exceed(self.config.run.max_failure_rate)
        returns = [None if score.value is None else total for total, score in totals if has_reward and is_trusted]
        figures: Metrics = {
            **mean_and_error("reward", returns, prompts),
            **describe_extras(rollouts.scores),
            **_of_extras("rewards", rollouts.scores, prompts),
            "failed": sum(score.error is not None for score in rollouts.scores),
            **mean_and_error("length/mean", rollouts.length_B.tolist(), prompts),
            **mean_and_error("length/unfinished", (~rollouts.finished_B).tolist(), prompts),
        }
        passes = pass_figures(rollouts, self.config)
        return figures | (passes if is_trusted else dict.fromkeys(passes))

    def metric_figures(self, rollouts: Rollouts, prefix: str | None = None) -> Metrics:
        """A metric's figure for the corpus, or else the mean of its scores. One that fails is null, with a warning.

        A source's own metrics stand only under its `prefix`, which by default is that of the first row.
        """
        figures, prefix = Metrics(), prefix or f"eval/{rollouts.completions[0].sample.source}"
        for source, part, scorer in self.metrics:
            if source is not None and prefix != f"eval/{source}":
                continue
            rows = [row for row, completion in enumerate(rollouts.completions) if part.applies(completion.sample)]
            completions = [rollouts.completions[row] for row in rows]
            scores = [scorer.corpus(completions)] if completions else []
            prompts = rollouts.group_B[rows].tolist()
            if is_mean := bool(scores) and scores[0].value is None and not scores[0].error:
                scores = scorer.score(completions, prompts if self._by_prompt else None)
            name = part.reward.name
            if error := next((score.error for score in scores if score.error), None):
                logger.warning("The metric %s failed: %s", name, printable(error))
            found = mean_and_error(name, [score.value for score in scores], prompts) | _of_extras(name, scores, prompts)
            figures |= {key: value for key, value in found.items() if is_mean or not key.endswith(STDERR)}
        return figures

    def _reference_perplexity(self, passes: Passes, rollouts: Rollouts) -> float | None:
        """Over all tokens of every reference, with its EOS, as far as the model's context goes."""
        policy, encoder, apart = passes.policy, self.plan.encoder, self.plan.is_encoder_decoder
        limit = room_after(policy.lm.net.config, policy.max_prompt_length)
        prompts = list(zip(rollouts.completions, rollouts.prompt_ids, strict=True))[:: self.config.eval.n]
        groups = [
            (sample, [StoredRow.of(answer, encoder.demonstration(sample, ids, answer, apart=apart), limit)])
            for sample, ids in ((as_chat(each.sample), ids) for each, ids in prompts)
            for answer in answers_of(sample)
            if ids
        ]
        if not groups:
            return None
        shown = as_written(groups)
        return (-passes.logprobs(policy, shown, 1.0)[shown.trained_BT].double().mean()).exp().item()


def _of_extras(prefix: str, scores: Sequence[Score], prompts: Sequence[int]) -> Metrics:
    figures = Metrics()
    for name in numeric_extras(scores):
        figures |= mean_and_error(f"{prefix}/{name}", [as_number(score.extras.get(name)) for score in scores], prompts)
    return figures
