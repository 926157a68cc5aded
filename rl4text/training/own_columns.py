"""Recomputes columns with the policy, where the sampler's are missing or cannot be trusted."""

import functools
from dataclasses import replace

import torch
from torch import Tensor

from rl4text.models.rollouts import Rollouts
from rl4text.sampling.sampler import SamplingParams
from rl4text.sampling.vllm.turns import log_kept_mass
from rl4text.training.passes import Passes


def with_own_columns(rollouts: Rollouts, passes: Passes, remote: SamplingParams | None) -> Rollouts:
    """Returns the rollouts with the policy's log-probabilities, entropy and values.

    If a server sampled them with `remote`, its log-probabilities from before top-k and top-p are added too.
    """
    policy, with_values = passes.policy, passes.policy.value_head is not None
    run = functools.partial(policy, temperature=policy.sampling.training_temperature, entropy=True, values=with_values)

    def compute(part: Rollouts) -> Tensor:
        if remote is None:
            return torch.stack(run(part)[:3], 2)
        places = part.trained_BT.nonzero(as_tuple=True)
        tokens_N = part.token_ids_BT[places]
        too_short_N = _written_in_turn(part)[places] < remote.settings.min_new_tokens
        mass_N = torch.zeros(len(tokens_N), device=tokens_N.device)

        def observe(rows: Tensor, logp_NV: Tensor) -> None:
            mass_N[rows] = log_kept_mass(logp_NV, tokens_N[rows], remote, too_short_N[rows])

        outputs = run(part, observe=observe)
        return torch.stack([*outputs[:3], torch.zeros_like(outputs.logp_BT).index_put(places, mass_N)], 2)

    logp_BT, entropy_BT, values_BT, *mass = passes.column(policy, rollouts, compute, [4 if remote else 3]).unbind(2)
    return replace(
        rollouts,
        logp_BT=logp_BT,
        entropy_BT=entropy_BT,
        values_BT=values_BT if with_values else None,
        untruncated_logp_BT=rollouts.logp_BT + mass[0] if mass else None,
    )


def _written_in_turn(rollouts: Rollouts) -> Tensor:
    """Counts, for each token (BT), the earlier tokens of its turn."""
    written_BT = rollouts.trained_BT.cumsum(1)
    before_turn_BT = written_BT.masked_fill(rollouts.trained_BT, 0)
    for row, later in enumerate(rollouts.later_segments or ()):
        for start, _ in later:
            before_turn_BT[row, start] = written_BT[row, start - 1]
    return written_BT - before_turn_BT.cummax(1).values - 1
