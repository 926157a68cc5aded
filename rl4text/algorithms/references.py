"""Stored text as rows to train on."""

from collections.abc import Sequence

import torch

from rl4text.data.chats.encoder import Demonstration
from rl4text.data.chats.template import text_of
from rl4text.data.prompts import PromptEncoder
from rl4text.data.references import answers_of
from rl4text.envs.turns import Task
from rl4text.models.model import Policy
from rl4text.models.rollouts import Rollouts, padded
from rl4text.sampling.generate import encoder_for
from rl4text.types import Completion, Score


def reference_rollouts(tasks: Sequence[Task], policy: Policy, limit: int | None) -> Rollouts:
    """As if the model had written a reference of each sample, chosen by the task's seed, and ended its turn."""
    encoder, apart = encoder_for(policy), policy.lm.net.config.is_encoder_decoder
    completions, shown = zip(*(_as_written(task, encoder, limit, apart=apart) for task in tasks), strict=True)
    trained_BT = padded([each.trained for each in shown], torch.bool)
    return Rollouts(
        completions=list(completions),
        scores=[Score(None) for _ in tasks],
        prompt_ids=[each.prompt_ids for each in shown],
        group_B=torch.arange(len(tasks)),
        token_ids_BT=padded([each.ids for each in shown], torch.long),
        trained_BT=trained_BT,
        rewards_BT=torch.zeros(trained_BT.shape),
        logp_BT=torch.zeros(trained_BT.shape),
    )


def _as_written(
    task: Task, encoder: PromptEncoder, limit: int | None, *, apart: bool
) -> tuple[Completion, Demonstration]:
    assert task.sample is not None
    answers = answers_of(task.sample)
    answer = answers[task.seed % len(answers)]
    whole = encoder.demonstration(task.sample, task.prompt_ids or [], answer, apart=apart)
    shown = whole._replace(ids=whole.ids[:limit], trained=whole.trained[:limit])
    text = "\n".join(text_of(message) for message in answer if message["role"] == "assistant")
    written = tuple(id for id, trained in zip(shown.ids, shown.trained, strict=True) if trained)
    return Completion(task.sample, text, token_ids=written, finished=len(shown.ids) == len(whole.ids)), shown
