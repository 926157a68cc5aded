"""What a run would do, without loading the policy's weights."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path

from rl4text.envs.pooled import PooledEnvironments
from rl4text.envs.text_gen import has_replies
from rl4text.envs.turns import Task
from rl4text.errors import RewardError, printable
from rl4text.experiment.folder import RunFolder
from rl4text.experiment.plan import Plan
from rl4text.rewards.progress import at_step
from rl4text.rewards.scoring import Scorer, explain
from rl4text.support.storage import json_line
from rl4text.training import ranks
from rl4text.types import Completion, Sample
from rl4text.workers.jobs import Failure


def describe(plan: Plan, *, resume: bool) -> Iterator[str]:
    """Lines for the user. The environments and rewards run in real workers, as they would in training."""
    if not ranks.is_first():
        return
    ranks.refuse_ray(plan.config.env.backend)
    plan.require_training_data()
    if plan.config.run.output is not None:
        RunFolder(Path(plan.config.run.output)).check_free(resume=resume)
    settings = plan.config.env
    with (
        contextlib.closing(
            PooledEnvironments(plan.env_fns()[:1], 0 if settings.n_workers == 0 else 1, settings.timeout)
        ) as envs,
        at_step(0, plan.iterations),
    ):
        sample = next((sample for sample in plan.train if sample.references), plan.train[0] if plan.train else None)
        (ids,) = envs.start([Task(plan.config.run.seed, sample, plan.encoder(sample).ids if sample else None)])
        if isinstance(ids, Failure):
            raise ids.kind(f"The environment failed: {ids.message}")
        sample = sample or envs.ask("get", [(0, "sample")])[0]
        yield from _data(plan)
        yield f"\nA prompt as the model sees it ({len(ids)} tokens), between the lines:\n---"
        yield printable(plan.tokenizer.decode(ids, clean_up_tokenization_spaces=False))
        yield "---\n"
        if plan.config.rewards:
            yield _trial(plan, sample, Scorer(envs.pool, plan.reward, settings.timeout))
        yield from _sizes(plan)


def _data(plan: Plan) -> Iterator[str]:
    held_out = sum(map(len, plan.eval.values()))
    yield f"Samples: {len(plan.train) or 'made by the environment'} for training, {held_out} held out."
    yield from plan.cuts or [f"No prompt that was checked is over {plan.encoder.max_length} tokens, so none is cut."]


def _trial(plan: Plan, sample: Sample, scorer: Scorer) -> str:
    text = next(iter(sample.references), "")
    asked = [{"role": "user", "content": sample.prompt}] if isinstance(sample.prompt, str) else sample.prompt
    is_chat = asked is sample.prompt or plan.config.env.tools or has_replies(plan.env_class)
    messages = (*asked, {"role": "assistant", "content": text}) if is_chat else ()
    ids = tuple(plan.tokenizer.encode(text, add_special_tokens=False, verbose=False))
    completion = Completion(sample, text, token_ids=ids, messages=messages)
    scorer.load()
    (score,) = scorer.score([completion])
    if score.error and score.value is None:
        raise RewardError(f"The reward failed. {explain(completion, score)}")
    answer = f"the reference answer {text[:200]!r}" if text else "an empty answer, as the sample has no reference,"
    return printable(f"The reward gives {answer} {score.value}: {json_line(score.extras)}")


def _sizes(plan: Plan) -> Iterator[str]:
    algorithm, env = plan.config.algorithm, plan.config.env
    rows, n_prompts = algorithm.rows_in_minibatch(env.n_envs), env.n_envs // algorithm.rows_per_prompt
    updates = algorithm.n_epochs * math.ceil(env.n_envs / rows)
    yield (
        f"An iteration of {algorithm.display_name}: {n_prompts} prompts x {algorithm.rows_per_prompt} "
        f"= {env.n_envs} completions of up to {env.max_episode_length} tokens."
    )
    if (n_ranks := ranks.place().size) > 1:
        idle = f", so {n_ranks - n_prompts} will sample nothing" if n_ranks > n_prompts else ""
        yield f"Ranks: {n_ranks}, each with up to {math.ceil(n_prompts / n_ranks)} of the prompts{idle}."
    micro = f"{algorithm.micro_batch_size} completions" if algorithm.micro_batch_size else "a bounded number of tokens"
    yield f"Updates an iteration: {updates}, on minibatches of {rows} completions, in micro-batches of {micro}."
    epochs = plan.iterations * env.n_envs / algorithm.rows_per_prompt / len(plan.train) if plan.train else None
    yield f"Iterations: {plan.iterations}" + (f", which is {epochs:.3g} passes over the data." if epochs else ".")
