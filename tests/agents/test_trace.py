"""Traces as rollouts: each sampled token is trained on once, and the gradient does not depend on the segments."""

import collections
import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from rl4text import Completion, Learner, Sample, Score
from rl4text.agents.trace import Call, Trace, prompt_of, to_rollouts
from rl4text.sampling.sampler import Turn
from tests import tiny


def words(rng, least=1, most=4):
    return [rng.randrange(4, len(tiny.TOKENS)) for _ in range(rng.randint(least, most))]


def random_trace(rng, *, branches):
    """With `branches`, a call extends any earlier one or none. Otherwise it extends the last."""
    calls = []
    for number in range(rng.randint(1, 5)):
        after = rng.choice([None, *range(number)]) if branches else number - 1 if number else None
        ids = words(rng, least=after is None, most=6)
        turn = words(rng)
        calls.append(Call(after, ids, Turn(turn), np.array([0.0] * (len(turn) - 1) + [rng.random()])))
    return Trace(calls, Completion(Sample("p"), "", finished=True), Score(rng.random()))


def random_groups(seed, *, branches):
    rng = random.Random(seed)
    return [[random_trace(rng, branches=branches) for _ in range(4)] for _ in range(2)]


def recut(groups, seed):
    """The same calls, of which some repeat their whole prompt and do not say which call they extend."""
    rng = random.Random(seed)

    def calls(trace):
        alone = [one._replace(after=None, ids=prompt_of(trace.calls, one.after, one.ids)) for one in trace.calls]
        return [rng.choice(pair) for pair in zip(trace.calls, alone, strict=True)]

    return [[replace(trace, calls=calls(trace)) for trace in group] for group in groups]


def learner_for(architecture="llama", **algorithm):
    model = {"name": tiny.model(architecture), "tokenizer": tiny.tokenizer(), "precision": "float32"}
    return Learner(model, algorithm={"id": "grpo", **algorithm}, env={"max_episode_length": 8})


def gradient(learner, groups):
    """The sampler's columns are filled in as it would have filled them."""
    rollouts = to_rollouts(groups)
    learner.backward(replace(rollouts, logp_BT=learner.logprobs(rollouts)))
    found = torch.cat([weight.grad.flatten() for weight in learner.policy.parameters() if weight.grad is not None])
    learner.step(learning_rate=0.0)
    return found


@pytest.mark.parametrize("seed", range(40))
def test_each_sampled_token_is_trained_on_once_and_after_its_own_context(seed):
    groups = random_groups(seed, branches=True)
    rollouts = to_rollouts(groups)
    for row, trace in enumerate(trace for group in groups for trace in group):
        expected = collections.Counter(
            (*prompt_of(trace.calls, call.after, call.ids), *call.turn.tokens[:end])
            for call in trace.calls
            for end in range(1, len(call.turn.tokens) + 1)
        )
        found, tokens = collections.Counter(), rollouts.token_ids_BT[row].tolist()
        for column in rollouts.trained_BT[row].nonzero()[:, 0].tolist():
            start, prompt = max((one for one in rollouts.segments(row) if one.start <= column), key=lambda one: one[0])
            found[*prompt, *tokens[start : column + 1]] += 1
        assert found == expected
        paid = sum(call.paid.sum() for call in trace.calls)
        assert rollouts.return_B[row].item() == pytest.approx(trace.score.value + paid)


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "mistral", "mamba"])
@pytest.mark.parametrize("aggregation", ["token", "sequence"])
def test_the_gradient_is_that_of_each_call_by_itself_with_its_episodes_advantage(architecture, aggregation):
    groups = random_groups(1, branches=True)
    with learner_for(architecture, loss_aggregation=aggregation, scale_rewards="none") as learner:
        found, net, loss = gradient(learner, groups), tiny.model(architecture).eval(), 0
    n_tokens = {trace: sum(len(call.turn.tokens) for call in trace.calls) for group in groups for trace in group}
    for group in groups:
        returns = [trace.score.value + sum(call.paid.sum() for call in trace.calls) for trace in group]
        for trace, own in zip(group, returns, strict=True):
            share = 1 / sum(n_tokens.values()) if aggregation == "token" else 1 / n_tokens[trace] / len(n_tokens)
            for call in trace.calls:
                prompt = prompt_of(trace.calls, call.after, call.ids)
                logits = tiny.plain_logits(net, prompt, call.turn.tokens)
                logp = logits.log_softmax(-1)[range(len(logits)), call.turn.tokens]
                loss = loss - (own - np.mean(returns)) * share * logp.sum()
    loss.backward()
    torch.testing.assert_close(found, torch.cat([weight.grad.flatten() for weight in net.parameters()]))


@pytest.mark.parametrize("id", ["ppo", "a2c", "grpo", "dr_grpo", "dapo", "gspo", "cispo", "sapo", "rloo", "sft"])
def test_the_gradient_does_not_depend_on_how_an_episode_is_cut(id):
    with learner_for(id=id, **({} if id == "sft" else {"kl_coef": 0.1})) as learner:
        for seed in range(3):
            groups = random_groups(seed, branches=False)
            whole, cut = gradient(learner, groups), recut(groups, seed)
            assert to_rollouts(cut).later_segments and whole.norm() > 0
            torch.testing.assert_close(gradient(learner, cut), whole)


def test_a_start_that_segments_share_is_computed_once():
    system, rng = [5, 6, 7] * 20, random.Random(0)
    traces = [random_trace(rng, branches=False) for _ in range(4)]
    traces = [replace(one, calls=[Call(None, system + call.ids, call.turn) for call in one.calls]) for one in traces]
    own, fed = sum(len(call.ids) - 60 + len(call.turn.tokens) for one in traces for call in one.calls), []
    with learner_for() as learner:
        gradient(learner, [traces])  # The first pass tries its shortcuts out.
        embedding = learner.policy.lm.net.get_input_embeddings()
        with embedding.register_forward_pre_hook(lambda _, ids: fed.append(ids[0].numel())):
            learner.backward(to_rollouts([traces]))
    assert sum(fed) <= 60 + own


def test_an_episode_with_more_segments_than_a_pass_holds_has_the_same_gradient():
    groups = random_groups(2, branches=True)
    with learner_for() as learner:
        whole = gradient(learner, groups)
        learner.policy.lm.tokens_at_once = 1
        torch.testing.assert_close(gradient(learner, groups), whole)
