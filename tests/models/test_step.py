"""The clip inside the optimiser, against torch's own."""

import copy

import pytest
import torch

from tests import tiny


@pytest.mark.parametrize("fused", [True, False])
def test_a_step_is_torchs_clip_and_then_adam(fused):
    policy = tiny.trainer("grpo").learner.policy
    plain = copy.deepcopy(policy.lm)
    policy.optimizer = torch.optim.AdamW(policy.parameters(), 0.1, eps=1e-2, fused=fused)
    optimizer = torch.optim.AdamW(plain.parameters(), 0.1, eps=1e-2)
    for limit in 0.5, 1e6, 2.0, None:
        for ours, theirs in zip(policy.parameters(), plain.parameters(), strict=True):
            ours.grad = torch.randn_like(ours)
            theirs.grad = ours.grad.clone()
        norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), limit or torch.inf)
        optimizer.step()
        assert policy.step(0.0, limit) == pytest.approx(norm.item())
        torch.testing.assert_close(list(policy.parameters()), list(plain.parameters()))
