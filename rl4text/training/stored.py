"""Stored text as rows to train on."""

from collections.abc import Sequence

import torch

from rl4text.algorithms.base import Algorithm
from rl4text.data.encoding.stored import StoredEncoder, StoredRow
from rl4text.envs.turns import Task
from rl4text.models.rollouts import Rollouts, padded
from rl4text.types import Completion, Sample, Score


def stored_rollouts(algorithm: Algorithm, tasks: Sequence[Task], encoder: StoredEncoder) -> Rollouts:
    groups = [(task.sample, algorithm.stored_rows(task, encoder)) for task in tasks if task.sample is not None]
    return as_written(groups, paired=algorithm.learns_from == "pairs")


def as_written(groups: Sequence[tuple[Sample, Sequence[StoredRow]]], *, paired: bool = False) -> Rollouts:
    """Builds rollouts as if the model had generated each sample's rows."""
    rows = [row for _, group in groups for row in group]
    trained_BT = padded([row.trained for row in rows], torch.bool)
    return Rollouts(
        completions=[_completion(sample, row) for sample, group in groups for row in group],
        scores=[Score(None) for _ in rows],
        prompt_ids=[row.prompt_ids for row in rows],
        group_B=torch.tensor([number for number, (_, group) in enumerate(groups) for _ in group]),
        token_ids_BT=padded([row.ids for row in rows], torch.long),
        trained_BT=trained_BT,
        rewards_BT=torch.zeros(trained_BT.shape),
        logp_BT=torch.zeros(trained_BT.shape),
        chosen_B=torch.arange(len(rows)) % 2 == 0 if paired else None,
    )


def _completion(sample: Sample, row: StoredRow) -> Completion:
    written = tuple(id for id, trained in zip(row.ids, row.trained, strict=True) if trained)
    return Completion(sample, row.text, token_ids=written, finished=row.finished)
