"""Episodes that are over, as the rows of `Rollouts`."""

from collections.abc import Sequence
from typing import Any

import torch

from rl4text.envs.episode import Episode
from rl4text.models.rollouts import Rollouts

Infos = list[dict[str, Any]]
"""Each episode's last `info`."""


def as_rollouts(episodes: Sequence[Episode], group_size: int) -> tuple[Rollouts, Infos]:
    """The episodes give up their tokens and turns, so that no column is held twice."""
    shape = len(episodes), max([1, *(len(episode.tokens) for episode in episodes)])
    token_ids_BT, trained_BT = torch.zeros(shape, dtype=torch.long), torch.zeros(shape, dtype=torch.bool)
    rewards_BT, columns_BT = torch.zeros(shape), {}
    version_B = torch.tensor([episode.turns[0].version if episode.turns else 0 for episode in episodes])
    for row, episode in enumerate(episodes):
        token_ids_BT[row, : len(episode.tokens)] = torch.from_numpy(episode.tokens)
        episode.tokens = episode.tokens[:0].copy()
        while episode.turns:
            turn = episode.turns.pop()
            span = slice(turn.start, turn.start + len(turn.rewards))
            trained_BT[row, span], rewards_BT[row, span] = True, torch.from_numpy(turn.rewards)
            for name, column in turn.columns.items():
                if name not in columns_BT:
                    columns_BT[name] = torch.zeros(*shape, *column.shape[1:], dtype=column.dtype)
                columns_BT[name][row, span] = column.to_dense()[: len(turn.rewards)]
    rollouts = Rollouts(
        completions=[episode.info["completion"] for episode in episodes],
        scores=[episode.info["score"] for episode in episodes],
        prompt_ids=[episode.prompt for episode in episodes],
        group_B=torch.arange(len(episodes)) // group_size,
        token_ids_BT=token_ids_BT,
        trained_BT=trained_BT,
        rewards_BT=rewards_BT,
        logp_BT=columns_BT["logp"] if "logp" in columns_BT else torch.zeros(shape),
        sampler_logp_BT=columns_BT.get("logp"),
        entropy_BT=columns_BT.get("entropy"),
        values_BT=columns_BT.get("values"),
        allowed_BTW=columns_BT.get("allowed"),
        version_B=version_B,
    )
    return rollouts, [episode.info for episode in episodes]
