"""The columns that a server does not report, from one pass through the policy."""

from dataclasses import replace

import torch
from torch import Tensor

from rl4text.models.rollouts import Rollouts
from rl4text.sampling.sampler import SamplingParams
from rl4text.sampling.vllm.turns import log_kept_mass
from rl4text.training.passes import Passes


def with_own_columns(rollouts: Rollouts, passes: Passes, params: SamplingParams) -> Rollouts:
    """With the policy's log-probabilities, entropy and values, and the sampler's log-probabilities before its cuts."""
    policy, settings = passes.policy, params.settings
    with_values = policy.value_head is not None

    def compute(part: Rollouts) -> Tensor:
        places = part.trained_BT.nonzero(as_tuple=True)
        tokens_N, too_short_N = part.token_ids_BT[places], _written_in_turn(part)[places] < settings.min_new_tokens
        mass_N = torch.zeros(len(tokens_N), device=tokens_N.device)

        def observe(rows: slice, logp_NV: Tensor) -> None:
            mass_N[rows] = log_kept_mass(logp_NV, tokens_N[rows], params, too_short_N[rows])

        outputs = policy(part, settings.training_temperature, entropy=True, values=with_values, observe=observe)
        return torch.stack([*outputs, torch.zeros_like(outputs.logp_BT).index_put(places, mass_N)], 2)

    logp_BT, entropy_BT, values_BT, mass_BT = passes.column(policy, rollouts, compute, [4]).unbind(2)
    return replace(
        rollouts,
        logp_BT=logp_BT,
        entropy_BT=entropy_BT,
        values_BT=values_BT if with_values else None,
        untruncated_logp_BT=rollouts.logp_BT + mass_BT,
    )


def _written_in_turn(rollouts: Rollouts) -> Tensor:
    """BT: how many tokens of its turn come before each."""
    written_BT = rollouts.trained_BT.cumsum(1)
    return written_BT - written_BT.masked_fill(rollouts.trained_BT, 0).cummax(1).values - 1
