"""The replay of experts, against transformers' own pass with its routers' choices replaced by hand."""

import contextlib
import copy
from dataclasses import replace

import pytest
import torch

import rl4text
from rl4text import Completion, Sample, UsageError
from rl4text.agents.trace import Call, Trace, to_rollouts
from rl4text.models.cuda import training
from rl4text.models.memory import checkpointing
from rl4text.models.model import Policy
from rl4text.models.settings import ModelSettings, Sampling
from rl4text.sampling.backends.cuda import CudaBackend
from rl4text.sampling.builtin import BuiltinSampler
from tests import fake_cuda, tiny
from tests.cuda.test_backend import backend_of
from tests.models.test_experts import mixture
from tests.sampling.test_scheduler import params_of, play

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def policy_of(net, **keys):
    keys = {"precision": "float32", "replay_experts": True, "tokenizer": tiny.tokenizer(), **keys}
    return Policy(ModelSettings(name=net, **keys), Sampling(), len(tiny.TOKENS), (32, 8), with_critic=False)


def sampled(policy, sampler=None):
    """Two episodes, each of two calls that share no context."""
    played = play(sampler or BuiltinSampler(policy), [[4, 5, 6], [7, 8], [9], [6, 5, 4, 7]], params_of(), turns=1)
    calls = [Call(None, request.prompt, turn) for request, turn in played]
    return to_rollouts([[Trace(calls[n : n + 2], Completion(Sample(""), ""))] for n in (0, 2)])


def logp_by_hand(net, rollouts, gates_of):
    """Each router's hook keeps its choices for the prompt, and takes those of the sampled tokens from the record."""
    routers, logps = [module for module in net.modules() if type(module).__name__.endswith("Router")], []
    for row in range(len(rollouts)):
        starts, prompts = zip(*rollouts.segments(row), strict=True)
        for prompt, own in zip(prompts, map(slice, starts, [*starts[1:], rollouts.length_B[row]]), strict=True):

            def route(router, _, output, record_TLK=rollouts.experts_BTLK[row, own], n_free=len(prompt) - 1):  # noqa: B008
                logits_NE, _, chosen_NK = output
                chosen_NK = torch.cat([chosen_NK[:n_free], record_TLK[:, routers.index(router)].long() - 1])
                return logits_NE, gates_of(logits_NE.gather(1, chosen_NK)), chosen_NK

            with contextlib.ExitStack() as hooks:
                for router in routers:
                    hooks.enter_context(router.register_forward_hook(route))
                logps.append(tiny.plain_logp(net, prompt, rollouts.token_ids_BT[row, own].tolist()))
    return torch.cat(logps)


def softmax(logits_NK):
    return logits_NK.softmax(1)


def scaled_sigmoid(logits_NK):
    return 2.5 * logits_NK.sigmoid() / logits_NK.sigmoid().sum(1, keepdim=True)


def check_other_experts(policy, plain, rollouts, gates_of):
    rollouts = replace(rollouts, experts_BTLK=rollouts.experts_BTLK % 8 + 1)
    found, expected = policy(rollouts).logp_BT[rollouts.trained_BT], logp_by_hand(plain, rollouts, gates_of)
    assert (found - rollouts.logp_BT[rollouts.trained_BT]).abs().max() > 0.01
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    (found.sum() + expected.sum()).backward()
    gradients = [{name: weight.grad for name, weight in net.named_parameters()} for net in (policy.lm.net, plain)]
    torch.testing.assert_close(*gradients, atol=2e-4, rtol=1e-3)
    assert all(slope.any() for name, slope in gradients[0].items() if name.endswith(("gate.weight", "router.weight")))


@pytest.mark.parametrize(
    ("family", "gates_of", "setting", "on_gpu"),
    [
        ("qwen3_moe", softmax, False, True),
        ("qwen3_5_moe_text", softmax, False, False),
        ("mixtral", softmax, True, False),
        ("gpt_oss", softmax, False, False),
        ("deepseek_v3", scaled_sigmoid, "offload", False),
    ],
)
def test_the_update_uses_the_recorded_experts_and_trains_the_gates(family, gates_of, setting, on_gpu, monkeypatch):
    monkeypatch.setattr(checkpointing, "TILE_TOKENS", 5)
    plain = copy.deepcopy(net := mixture(family, norm_topk_prob=True))
    with fake_cuda.gpu() if on_gpu else contextlib.nullcontext():
        policy = policy_of(net, gradient_checkpointing=setting)
        policy.lm.tokens_at_once = 1  # So that an episode's segments take several passes.
        training.use_varlen(policy.lm)
        rollouts = sampled(policy, sampler := BuiltinSampler(policy))
        assert isinstance(backend_of(sampler), CudaBackend) == policy.lm.uses_varlen == on_gpu
        as_recorded = logp_by_hand(plain, rollouts, gates_of)
        torch.testing.assert_close(rollouts.logp_BT[rollouts.trained_BT], as_recorded, atol=1e-4, rtol=0)
        check_other_experts(policy, plain, rollouts, gates_of)


@pytest.mark.slow
@pytest.mark.skipif(
    not hasattr(torch.ops.transformers, "grouped_mm_fallback_backward"),
    reason="This transformers cannot compile the backward pass of experts in float32.",
)
def test_one_compiled_layer_replays_rows_of_any_length(caplog):
    plain = copy.deepcopy(net := mixture("mixtral"))
    rollouts = sampled(policy := policy_of(net, gradient_checkpointing=True))
    with fake_cuda.gpu(recorded=False) as seen:
        training.use_varlen(policy.lm)
        training.use_compiler(policy.lm, 24)
        n_graphs = len(seen.compiled)
        check_other_experts(policy, plain, rollouts, softmax)
        assert policy.lm.compiler.is_on and len(seen.compiled) == n_graphs == 2 and "slower" not in caplog.text


def test_it_is_the_default_in_bfloat16_and_only_the_policy_replays():
    def learner(precision):
        model = {"name": mixture("qwen3_moe"), "tokenizer": tiny.tokenizer(), "precision": precision}
        keys = {"env": {"max_episode_length": 4, "n_workers": 0}, "data": {"chat": False}}
        return rl4text.Learner(model, algorithm={"id": "grpo", "group_size": 2, "kl_coef": 0.1}, **keys)

    with learner("float32") as exact, learner("bfloat16") as rounded:
        assert exact.sample(["a b"]).experts_BTLK is None
        rollouts = rounded.sample(["a b", "c"])
        others, passes = replace(rollouts, experts_BTLK=rollouts.experts_BTLK % 8 + 1), rounded.passes
        assert not rounded.logprobs(others).equal(rounded.logprobs(rollouts))
        assert passes.logprobs(passes.frozen["reference"], others).equal(
            passes.logprobs(passes.frozen["reference"], rollouts)
        )
        with learner("bfloat16") as another:
            assert another.logprobs(others).equal(another.logprobs(replace(rollouts, experts_BTLK=None)))
        assert rounded.backward(rounded.score(rollouts, [lambda completion: len(completion)]))["sampler/kl"] < 1e-3


@pytest.mark.parametrize(("net", "cause"), [(lambda: mixture("phimoe"), "top-k"), (tiny.model, "no mixture")])
def test_a_model_that_cannot_replay_is_refused_only_if_the_key_asks_for_it(net, cause):
    with pytest.raises(UsageError, match=rf"model\.replay_experts cannot be used .* {cause}"):
        policy_of(net())
    assert sampled(policy_of(net(), replay_experts="auto", precision="bfloat16")).experts_BTLK is None
