"""Selecting and joining rows copies no more than it must."""

from dataclasses import replace

import torch
from hypothesis import given
from hypothesis import strategies as st

from rl4text import Rollouts
from rl4text.models.rollouts import padded
from tests import tiny


def rollouts_of(masks):
    trained = padded(masks, torch.bool)
    logp, rows = torch.rand(trained.shape), list(range(len(masks)))
    return Rollouts(rows, rows, rows, torch.tensor(rows), trained.long(), trained, -logp, logp, sampler_logp_BT=logp)


@given(st.lists(st.lists(st.booleans(), max_size=6), min_size=1, max_size=4))
def test_a_rows_length_reaches_its_last_trained_token(masks):
    expected = [max((place + 1 for place, is_set in enumerate(mask) if is_set), default=0) for mask in masks]
    assert rollouts_of(masks).length_B.tolist() == expected


def test_all_rows_are_not_copied_and_one_tensor_in_two_columns_stays_one():
    rollouts = rollouts_of([[1, 1, 0], [1], [0, 1]])
    for same in rollouts.select([0, 1, 2]), rollouts.select([True] * 3), Rollouts.concat([rollouts]):
        assert same.rewards_BT.data_ptr() == rollouts.rewards_BT.data_ptr()
    for other in rollouts.select([2, 1, 0]), Rollouts.concat([rollouts, rollouts.select([1])]):
        assert other.logp_BT is other.sampler_logp_BT
    joined = Rollouts.concat([rollouts, replace(rollouts, sampler_logp_BT=None)])
    assert joined.logp_BT[3:].all() and not joined.sampler_logp_BT[3:].any()


def test_users_code_that_writes_to_a_column_changes_neither_the_record_nor_the_next_epoch():
    seen = []

    def advantage(rollouts):
        return rollouts.rewards_BT.add_(1)

    def loss(rollouts, logp):
        seen.append(rollouts.advantages_BT.mul_(2).sum().item())
        return logp

    trainer = tiny.trainer("grpo", env=tiny.vec_env(8), advantage=advantage, loss=loss, n_epochs=2)
    batch = tiny.gather(trainer)
    before = batch.sampled.rewards_BT.clone()
    tiny.learn(trainer, batch)
    assert torch.equal(batch.sampled.rewards_BT, before)
    assert len(seen) == 2 and seen[0] == seen[1] != 0
