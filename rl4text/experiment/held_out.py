"""An algorithm's own loss on held-out data."""

from dataclasses import replace

import torch

from rl4text.algorithms.base import Algorithm
from rl4text.models.rollouts import Rollouts
from rl4text.parallel import ranks
from rl4text.training.passes import Passes
from rl4text.training.summary import Metrics, numeric_extras


@torch.no_grad()
def with_losses(algorithm: Algorithm, rollouts: Rollouts, passes: Passes) -> Rollouts:
    """With the algorithm's scores in place of their own. Each rank computes its share."""
    annotated = rollouts if algorithm.is_sampled else algorithm.annotate(rollouts, passes)
    parts = passes.map(passes.policy, annotated, lambda part: algorithm.held_out_scores(part, passes))
    by_row = {row: score for rows, scores in parts for row, score in zip(rows, scores, strict=True)}
    scores = [score for share in ranks.gather([by_row[row] for row in sorted(by_row)]) for score in share]
    values_B1 = torch.tensor([[score.value or 0.0] for score in scores])
    rewards_BT = torch.zeros(rollouts.trained_BT.shape).scatter(1, rollouts.length_B[:, None] - 1, values_B1)
    return replace(rollouts, scores=scores, rewards_BT=rewards_BT)


def loss_figures(algorithm: Algorithm, rollouts: Rollouts) -> Metrics:
    """The means of those scores' extras: over tokens, or over rows where the loss is."""
    weights_B = rollouts.trained_BT.sum(1).double()
    weights_B = weights_B.sign() if algorithm.loss_aggregation == "sequence" else weights_B
    columns = {name: values for name, values in numeric_extras(rollouts.scores).items() if len(values) == len(rollouts)}
    means = {
        name: float(weights_B.new_tensor(values) @ weights_B / weights_B.sum()) for name, values in columns.items()
    }
    return {"loss": None} | means
