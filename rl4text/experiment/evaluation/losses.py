"""An algorithm's own loss on held-out data."""

import torch

from rl4text.algorithms.base import Algorithm
from rl4text.experiment.evaluation.standard_error import mean_and_error
from rl4text.models.rollouts import Rollouts
from rl4text.parallel import ranks
from rl4text.training.passes import Passes
from rl4text.training.summary import Metrics, numeric_extras


@torch.no_grad()
def with_losses(algorithm: Algorithm, rollouts: Rollouts, passes: Passes) -> Rollouts:
    """Replaces the rollouts' scores with the algorithm's held-out scores. Each rank computes its share."""
    annotated = rollouts if algorithm.is_sampled else algorithm.annotate(rollouts, passes)
    parts = passes.map(passes.policy, annotated, lambda part: algorithm.held_out_scores(part, passes))
    by_row = {row: score for rows, scores in parts for row, score in zip(rows, scores, strict=True)}
    scores = [score for share in ranks.gather([by_row[row] for row in sorted(by_row)]) for score in share]
    return rollouts.with_scores(scores)


def loss_figures(algorithm: Algorithm, rollouts: Rollouts) -> Metrics:
    """Averages the scores' extras over tokens, or over rows if the loss is a mean over sequences."""
    weights_B = rollouts.trained_BT.sum(1).double()
    weights_B = weights_B.sign() if algorithm.loss_aggregation == "sequence" else weights_B
    figures: Metrics = {"loss": None}
    for name, values in numeric_extras(rollouts.scores).items():
        if len(values) == len(rollouts):
            figures |= mean_and_error(name, values, rollouts.group_B.tolist(), weights_B.tolist())
    return figures
