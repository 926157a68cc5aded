"""The formulas, against slow and obvious versions."""

import math
import statistics

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rl4text import Rollouts
from rl4text.algorithms import PPOAlgorithm, advantages, losses
from rl4text.algorithms.policy_gradient import adapt_kl_coef
from rl4text.training.schedule import learning_rate_factor
from tests import tiny

numbers = st.floats(-5, 5, width=32)
shares = st.floats(0, 1)


@given(st.lists(st.tuples(numbers, numbers, st.booleans()), min_size=1, max_size=8), shares, shares)
def test_gae_is_the_discounted_sum_of_surprises(steps, gamma, lam):
    rewards, values, mask = (torch.tensor([column]) for column in zip(*steps, strict=True))
    real = [(reward, value) for reward, value, is_step in steps if is_step] + [(0, 0)]
    surprises = [real[t][0] + gamma * real[t + 1][1] - real[t][1] for t in range(len(real) - 1)]
    expected = [sum((gamma * lam) ** k * later for k, later in enumerate(surprises[t:])) for t in range(len(surprises))]
    found = advantages.gae(rewards, values, mask, gamma, lam)
    assert found[mask].tolist() == pytest.approx(expected, abs=1e-4)
    assert not found[~mask].any()


@given(st.lists(st.tuples(st.integers(-20, 20), st.integers(0, 3)), min_size=1, max_size=12))
def test_group_statistics_in_ragged_groups(rows):
    rewards = torch.tensor([reward / 10 for reward, _ in rows], dtype=torch.float64)
    groups = torch.tensor([group for _, group in rows])
    for row, reward in enumerate(rewards.tolist()):
        own = rewards[groups == groups[row]].tolist()
        rest = (sum(own) - reward) / (len(own) - 1) if own[1:] else reward
        assert advantages.minus_group_mean(rewards, groups)[row] == pytest.approx(reward - statistics.mean(own))
        assert advantages.leave_one_out(rewards, groups)[row] == pytest.approx(reward - rest)
        assert advantages.group_std(rewards, groups)[row] == pytest.approx(statistics.stdev(own) if own[1:] else 0)


def test_equal_rewards_have_no_advantage_at_all():
    assert not advantages.minus_group_mean(torch.full((3,), 0.1, dtype=torch.float64), torch.zeros(3)).any()


@given(st.floats(0.1, 5), numbers, st.none() | st.floats(1.5, 4))
def test_the_clipped_surrogate(ratio, advantage, dual):
    expected = min(ratio * advantage, min(max(ratio, 0.8), 1.28) * advantage)
    expected = max(expected, dual * advantage) if dual and advantage < 0 else expected
    found, _ = losses.clipped_surrogate(torch.tensor(ratio), torch.tensor(advantage), 0.2, 0.28, dual)
    assert found.item() == pytest.approx(-expected, abs=1e-4)


def test_the_overlong_penalty_falls_across_the_buffer():
    assert advantages.overlong_penalty(torch.tensor([1, 16, 17, 18, 20]), 20, 4).tolist() == [0, 0, -0.25, -0.5, -1]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, [1, 1, 1, 1]),
        ({"lr_schedule": "linear"}, [1, 0.75, 0.5, 0.25]),
        ({"lr_schedule": "linear", "min_lr_ratio": 0.5}, [1, 0.875, 0.75, 0.625]),
        ({"lr_schedule": "cosine", "warmup": 2}, [0.5, 1, 1, 0.5]),
        ({"warmup": 0.75}, [1 / 3, 2 / 3, 1, 1]),
    ],
)
def test_learning_rate_schedules(keys, expected):
    assert [learning_rate_factor(PPOAlgorithm(**keys), done, 4) for done in range(4)] == pytest.approx(expected)


def test_the_kl_coefficient_moves_towards_its_target():
    assert [adapt_kl_coef(1, kl, 0.1) for kl in (0, 0.11, 5)] == pytest.approx([0.98, 1.01, 1.02])


def test_selecting_and_joining_keep_every_column_in_step():
    rollouts = tiny.gather(tiny.trainer("nlpo", env=tiny.vec_env(16))).sampled
    order = rollouts.length_B.argsort().tolist()
    parts = [rollouts.select(rows) for rows in (order[:2], [], order[2:])]
    assert parts[0].token_ids_BT.shape[1] < rollouts.token_ids_BT.shape[1]
    assert rollouts.select(slice(3, None, 2)).completions == rollouts.completions[3::2]
    joined = Rollouts.concat(parts)
    for name, column in rollouts._columns().items():
        if isinstance(column, torch.Tensor):
            assert torch.equal(getattr(joined, name), column[order]), name
        else:
            assert getattr(joined, name) == [column[row] for row in order], name


@pytest.mark.parametrize("critic", ["shared", "separate"])
def test_ppos_loss_is_the_papers_worked_out_a_token_at_a_time(critic):

    keys = {"kl_coef": 0.3, "gamma": 0.9, "gae_lambda": 0.8, "ent_coef": 0.01, "micro_batch_size": 3}
    trainer = tiny.trainer(model_keys={"critic": critic}, sampling={"temperature": 0.7}, **keys)
    policy, start = trainer.policy, tiny.model().eval()

    @torch.no_grad()
    def shake():
        for parameter in policy.parameters():
            parameter += 0.03 * torch.randn_like(parameter)

    @torch.no_grad()
    def look(prompt, tokens):
        body = (policy.critic or policy.lm).net.transformer
        hidden = body(torch.tensor([[*prompt, *tokens[:-1]]])).last_hidden_state[0, len(prompt) - 1 :]
        spread = torch.distributions.Categorical(logits=tiny.plain_logits(policy.lm.net, prompt, tokens) / 0.7)
        return (
            spread.log_prob(torch.tensor(tokens)).tolist(),
            policy.value_head(hidden)[:, 0].tolist(),
            spread.entropy(),
        )

    shake()
    rollouts = tiny.annotated(trainer)
    episodes = [
        (prompt, list(c.token_ids)) for prompt, c in zip(rollouts.prompt_ids, rollouts.completions, strict=True)
    ]
    steps = []
    for (prompt, tokens), score in zip(episodes, rollouts.scores, strict=True):
        old, values, _ = look(prompt, tokens)
        rewards = (-0.3 * (torch.tensor(old) - tiny.plain_logp(start, prompt, tokens, 0.7))).tolist()
        rewards[-1] += score.value
        surprises = [r + 0.9 * after - now for r, now, after in zip(rewards, values, [*values[1:], 0], strict=True)]
        gains = [sum(0.72**k * later for k, later in enumerate(surprises[t:])) for t in range(len(tokens))]
        steps += zip(old, gains, values, strict=True)
    mean, std = statistics.mean(step[1] for step in steps), statistics.stdev(step[1] for step in steps)

    shake()
    now = [step for episode in episodes for step in zip(*look(*episode), strict=True)]
    terms = []
    for (old, gain, old_value), (new, value, entropy) in zip(steps, now, strict=True):
        ratio, advantage = math.exp(new - old), (gain - mean) / std
        surrogate = min(ratio * advantage, min(max(ratio, 0.8), 1.2) * advantage)
        terms.append(-surrogate + 0.5 * (value - gain - old_value) ** 2 - 0.01 * entropy.item())
    found = tiny.backward(trainer, rollouts)
    assert found["loss"] == pytest.approx(statistics.mean(terms), abs=1e-4)
    assert 0 < found["clip_fraction"] < 1
