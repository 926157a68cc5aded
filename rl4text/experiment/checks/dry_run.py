"""What a run would do, without loading the policy's weights."""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rl4text.envs.pooled import PooledEnvironments
from rl4text.envs.turns import Task
from rl4text.errors import RewardError, printable
from rl4text.experiment.checks.plan import Plan
from rl4text.experiment.config import changes
from rl4text.experiment.config.source import ConfigSource
from rl4text.experiment.folder.origin import Stored
from rl4text.experiment.folder.run_folder import RunFolder
from rl4text.parallel import ranks
from rl4text.rewards.progress import at_step
from rl4text.sampling.vllm.command import ServeCommand
from rl4text.support.imports import keep_tensorflow_out, require
from rl4text.support.storage import json_line

if TYPE_CHECKING:
    from rl4text.models.rollouts import Rollouts


def describe(source: ConfigSource, *, resume: bool) -> Iterator[str]:
    """Lines for the user. The environments, rewards and metrics run in a real worker, as they would in training."""
    if not ranks.is_first():
        return
    stored = Stored.read(RunFolder.to_resume(source.output, source.name).path) if resume else None
    past = source.past(stored if stored and RunFolder(stored.path).saved_steps else None)
    source = source.for_checks()
    plan = Plan(source.config, past, source.kept)
    config, settings = plan.config, plan.config.env
    plan.check_trainable()
    if config.run.output is not None:
        RunFolder(Path(config.run.output)).check_free(resume=resume)
    if config.run.tensorboard:
        require("tensorboard", "tensorboard")
    keep_tensorflow_out()
    if resume:
        yield from _resume(source, plan)

    from rl4text.experiment.checks import fast_paths, peak_memory
    from rl4text.experiment.run.build import make_callbacks, make_decks

    make_callbacks(plan)
    for deck in make_decks(plan):
        deck.try_out()
    yield from _data(plan)
    with at_step(0, plan.iterations, plan.iterations_per_epoch):
        for name in plan.setups:
            own = plan.only(name) if [*plan.setups] != [None] else plan
            yield from [] if own is plan else [f"\nThe source {name}:" if name else "\nThe other sources:"]
            yield from _agent(own) if own.user_agent else _environments(own)
    yield from _sizes(plan)
    yield from fast_paths.describe(config)
    yield from _servers(plan)
    yield from peak_memory.describe(config.model_copy(update={"env": settings.with_limits(*plan.longest)}))


def _environments(plan: Plan) -> Iterator[str]:
    # Two of a group show whether one seed gives them one prompt.
    envs = plan.environments(min(2, plan.config.algorithm.rows_per_prompt), is_trial=True)
    with contextlib.closing(envs):
        for scorer in filter(None, envs.scorers()):
            scorer.load()
        yield from _episode(plan, envs) if plan.config.algorithm.is_sampled else _demonstration(plan)
        yield from _evaluation(plan, envs)


def _agent(plan: Plan) -> Iterator[str]:
    from rl4text.experiment.checks.agent_trial import describe_agent

    if not plan.config.algorithm.is_sampled:
        yield from _demonstration(plan)
    yield from describe_agent(plan, _first_task(plan), functools.partial(_shown, plan))


def _resume(source: ConfigSource, plan: Plan) -> Iterator[str]:
    """What `--resume` would say of the run's folder, but for the weights. It changes nothing there."""
    folder = RunFolder.to_resume(source.config.run.output, source.name)
    if (saved := folder.saved_config()) is None:
        return
    for key, before, now in changes.allowed(saved, source.as_saved(plan.settled), source.config, folder.path):
        yield printable(f"On resume {'.'.join(map(str, key))} would be {now!r}. It was {before!r}.")

    from rl4text.experiment.run.resume import open_last_whole

    step, damaged = open_last_whole(folder, plan, lambda _: None)
    yield from map(str, damaged.values())
    if step is not None:
        yield f"It would resume from step {step}."


def _data(plan: Plan) -> Iterator[str]:
    held_out = sum(map(len, plan.eval.values()))
    if not (plan.train or held_out):
        yield "Samples: made by the environment, from other seeds in evaluation than in training."
        return
    yield f"Samples: {len(plan.train) or 'made by the environment'} for training, {held_out} held out."
    kind = "sample" if plan.is_whole(plan.train) else "prompt"
    yield from plan.cuts or [f"No {kind} that was checked is over a length limit, so none is cut."]


def _first_task(plan: Plan) -> Task:
    """A source that is only evaluated is tried with a held-out sample."""
    samples = plan.train or [sample for own in plan.eval.values() for sample in own if sample.source]
    sample = next((sample for sample in samples if sample.references), samples[0] if samples else None)
    return Task(plan.config.run.seed, sample, plan.encoder(sample).ids if sample else None)


def _episode(plan: Plan, envs: PooledEnvironments) -> Iterator[str]:
    from rl4text.experiment.checks.trial_episode import play
    from rl4text.experiment.checks.trial_update import try_update
    from rl4text.training.tasks import Tasks

    rollouts = play(plan, envs, _first_task(plan))
    plan.longest = max(plan.longest[0], len(rollouts.prompt_ids[0])), plan.longest[1]  # The environment may make it.
    if rollouts.prompt_ids[0]:
        yield from _shown(plan, "A prompt as the model sees it", rollouts.prompt_ids[0])
    _refuse_failures(rollouts)
    if (ids := rollouts.completions[0].episode_ids) is not None:
        yield from _shown(plan, "A trial episode after it, with turns from a script", ids)
    yield from _reward(plan, rollouts)
    if not any(reward.when for reward in plan.config.rewards):  # Or this prompt may rightly lack the filter's metric.
        Tasks(0, filter_metric=plan.config.algorithm.group_filter[0]).check_metric(rollouts)
    if rollouts.scored_B[0]:
        try_update(plan.config, rollouts)


def _demonstration(plan: Plan) -> Iterator[str]:
    algorithm = plan.config.algorithm
    rows = algorithm.stored_rows(_first_task(plan), plan.stored)
    titles = ["The chosen answer", "The rejected answer"] if rows[1:] else ["What it learns to write after that"]
    yield from _shown(plan, "A prompt as the model sees it", rows[0].prompt_ids)
    for title, row in zip(titles, rows, strict=True):
        yield from _shown(plan, title, row.ids if algorithm.writes_text else row.ids[:-1])
        if algorithm.writes_text and not all(row.trained):
            yield f"The loss is on the assistant's {sum(row.trained)} tokens alone."


def _evaluation(plan: Plan, envs: PooledEnvironments) -> Iterator[str]:
    from rl4text.experiment.checks.trial_episode import play
    from rl4text.experiment.evaluation.figures import Evaluation

    evaluation, is_sampled = Evaluation(plan, envs.pool), plan.config.algorithm.is_sampled
    if not (evaluation.tasks and evaluation.samples_completions) or (is_sampled and not evaluation.metrics):
        return
    rollouts = play(plan, envs, evaluation.tasks[0])
    if not is_sampled:  # Only evaluations use its reward.
        _refuse_failures(rollouts)
        yield from _reward(plan, rollouts)
    if evaluation.metrics:
        yield printable(f"The metrics give a held-out reference: {json_line(evaluation.metric_figures(rollouts))}")


def _refuse_failures(rollouts: "Rollouts") -> None:
    from rl4text.training.failures import Failures

    if (failures := Failures(rollouts)).unscored:
        raise RewardError(failures.describe(".", "trial completions"))


def _reward(plan: Plan, rollouts: "Rollouts") -> Iterator[str]:
    from rl4text.experiment.checks.trial_episode import reference_text

    completion, score = rollouts.completions[0], rollouts.scores[0]
    if plan.config.rewards:
        text = reference_text(completion.sample)
        answer = f"the reference answer {text[:200]!r}" if text else "an empty answer, as the sample has no reference,"
        cut = "" if completion.finished else " It was cut at env.max_episode_length."
        yield printable(f"The reward gives {answer} {score.value}: {json_line(score.extras)}{cut}")
    if abs(paid := rollouts.rewards_BT[0].sum().item() - (score.value or 0)) > 1e-4:
        yield f"Before any score, the episode was paid {paid:.4g}."


def _shown(plan: Plan, title: str, ids: Sequence[int]) -> Iterator[str]:
    yield f"\n{title} ({len(ids)} tokens), between the lines:\n---"
    yield printable(plan.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))
    yield "---\n"


def _servers(plan: Plan) -> Iterator[str]:
    config = plan.config
    if config.sampling.engine == "vllm":
        from rl4text.sampling.vllm.weights import planned_adapter  # This loads torch.

        context = sum(config.env.limits)
        command = ServeCommand.of(config.model, config.sampling, context, planned_adapter(config.model))
        sent = "whole weights" if command.lora_rank is None else "the adapter"
        yield f"Sampling: on vLLM, which gets {sent}. A dry run contacts no server. To start each:"
        yield from (printable(command.at(url)) for url in config.sampling.url)


def _sizes(plan: Plan) -> Iterator[str]:
    algorithm, env = plan.config.algorithm, plan.config.env
    rows, n_prompts = algorithm.rows_in_minibatch(env.n_envs), env.n_envs // algorithm.rows_per_prompt
    prompt, answer = plan.longest
    length = f"{prompt + answer} tokens with the prompt" if plan.is_whole(plan.train) else f"{answer} tokens"
    updates = algorithm.n_epochs * math.ceil(env.n_envs / rows)
    yield (
        f"An iteration of {algorithm.display_name}: {n_prompts} prompts x {algorithm.rows_per_prompt} "
        f"= {env.n_envs} completions of up to {length}."
    )
    if (n_ranks := ranks.place().size) > 1:
        idle = f", so {n_ranks - n_prompts} will sample nothing" if n_ranks > n_prompts else ""
        yield f"Ranks: {n_ranks}, each with up to {math.ceil(n_prompts / n_ranks)} of the prompts{idle}."
    micro = f"{algorithm.micro_batch_size} completions" if algorithm.micro_batch_size else "a bounded number of tokens"
    yield f"Updates an iteration: {updates}, on minibatches of {rows} completions, in micro-batches of {micro}."
    yield f"Learning rate: {algorithm.learning_rate:g}."
    epochs = plan.iterations * env.n_envs / algorithm.rows_per_prompt / len(plan.train) if plan.train else None
    yield f"Iterations: {plan.iterations}" + (f", which is {epochs:.3g} passes over the data." if epochs else ".")
