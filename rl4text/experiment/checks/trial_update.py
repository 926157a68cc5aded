"""A dry run's update, in which made-up log-probabilities stand in for the model's."""

from dataclasses import replace
from types import SimpleNamespace
from typing import Any, cast

import torch
from torch import Tensor

from rl4text.algorithms.policy_gradient import PolicyGradient
from rl4text.experiment.config.schema import Config
from rl4text.models.model import Models, Outputs
from rl4text.models.rollouts import Rollouts


def try_update(config: Config, trial: Rollouts) -> None:
    """Computes advantages and a loss on copies of the trial episode, to surface errors in the user's code."""
    algorithm, size = config.algorithm.for_iteration({}, {}), config.env.n_envs
    if any(getattr(type(algorithm), name) is not getattr(PolicyGradient, name) for name in ("annotate", "total_loss")):
        return  # An override may need real models.
    rollouts = trial.select([0] * size)
    logp_BT = _made_up(rollouts)
    columns = {"logp_BT": logp_BT, "sampler_logp_BT": logp_BT, "entropy_BT": -logp_BT}
    columns["top_logp_BTK"] = logp_BT[..., None]
    rollouts = replace(rollouts, group_B=torch.arange(size) // algorithm.rows_per_prompt, **cast(Any, columns))
    models = _stand_ins(config)
    rollouts = algorithm.annotate(rollouts, models)
    algorithm.total_loss(rollouts.select(range(min(size, algorithm.micro_batch_size or size))), models)


def _stand_ins(config: Config) -> Models:
    def policy(rollouts: Rollouts, *_: Any, **__: Any) -> Outputs:
        logp_BT, entropy_BT, values_BT = (_made_up(rollouts).requires_grad_() for _ in range(3))
        return Outputs(logp_BT, entropy_BT, values_BT, rollouts.top_logp_BTK)

    vars(policy).update(sampling=config.sampling, max_episode_length=config.env.max_episode_length)
    frozen = dict.fromkeys(config.algorithm.frozen_copies, policy)
    models = SimpleNamespace(
        policy=policy, frozen=frozen, logprobs=lambda _, rows, *__: _made_up(rows), values=_made_up
    )
    return cast(Models, models)


def _made_up(rollouts: Rollouts) -> Tensor:
    return -rollouts.trained_BT.float()
