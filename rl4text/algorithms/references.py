"""Stored text as rows to train on."""

from collections.abc import Sequence

import torch

from rl4text.data.images import followed_by
from rl4text.envs.turns import Task
from rl4text.models.model import Policy
from rl4text.models.rollouts import Rollouts, padded
from rl4text.types import Completion, Score


def reference_rollouts(tasks: Sequence[Task], policy: Policy, limit: int | None) -> Rollouts:
    """As if the model had written a reference of each sample, chosen by the task's seed, and then EOS."""
    completions = [_as_completion(task, policy, limit) for task in tasks]
    trained_BT = padded([[True] * len(completion.token_ids) for completion in completions], torch.bool)
    return Rollouts(
        completions=completions,
        scores=[Score(None) for _ in tasks],
        prompt_ids=[followed_by(task.prompt_ids or (), ()) for task in tasks],
        group_B=torch.arange(len(tasks)),
        token_ids_BT=padded([completion.token_ids for completion in completions], torch.long),
        trained_BT=trained_BT,
        rewards_BT=torch.zeros(trained_BT.shape),
        logp_BT=torch.zeros(trained_BT.shape),
    )


def _as_completion(task: Task, policy: Policy, limit: int | None) -> Completion:
    assert task.sample is not None
    references = task.sample.references
    text = references[task.seed % len(references)]
    ids = [*policy.tokenizer.encode(text, add_special_tokens=False, verbose=False), policy.tokenizer.eos_token_id]
    return Completion(task.sample, text, token_ids=tuple(ids[:limit]), finished=len(ids[:limit]) == len(ids))
