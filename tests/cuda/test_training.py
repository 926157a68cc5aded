"""The update's fast paths on a GPU, against the CPU's plain ones."""

import logging
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func

from rl4text.algorithms.preference import PreferenceAlgorithm
from rl4text.models.cuda import compiler, training, varlen
from rl4text.models.decoding.attention import AttentionOptions
from rl4text.models.forward import logprobs
from rl4text.models.memory import budgets
from rl4text.models.memory.checkpointing import Checkpointing
from rl4text.models.memory.footprint import Footprint
from rl4text.models.memory.micro_batches import micro_batches
from rl4text.models.model import trained_states
from rl4text.models.settings import ModelSettings
from rl4text.parallel import ranks
from rl4text.training.update import check_outputs
from tests import fake_cuda, tiny
from tests.cuda.test_backend import NETS, gpu  # noqa: F401
from tests.experiment.test_peak_memory import large  # noqa: F401
from tests.models.test_lm import SHARED, bytes_kept_for_backward, load, logp_of, nudge


def trainer_of(id, name="biases", model_keys=None, **keys):
    env = tiny.vec_env(8, reward_function=lambda completion: len(completion) % 5)
    teacher = {"teacher": tiny.model("llama", seed=1, vocab_size=21)} if id == "distill" else {}
    trainer = tiny.trainer(id, NETS[name](), env, model_keys, **keys, **teacher)
    torch.manual_seed(0)
    nudge(torch.nn.ParameterList(weight for weight in trainer.policy.parameters() if weight.requires_grad))
    return trainer


def gradient(trainer, batch):
    if isinstance(trainer.algorithm, PreferenceAlgorithm):
        rows = torch.arange(len(batch.kept))
        batch = SimpleNamespace(kept=replace(batch.kept, group_B=rows // 2, chosen_B=rows % 2 == 0))
    tiny.backward(trainer, tiny.annotated(trainer, batch))
    return torch.cat([weight.grad.flatten() for weight in trainer.policy.parameters() if weight.grad is not None])


GRPO = {"group_size": 4}
CASES = {
    "grpo with a reference and entropy": ("grpo", "biases", {}, GRPO | {"kl_coef": 0.1, "ent_coef": 0.1}),
    "a separate critic, checkpointing": ("ppo", "biases", {"critic": "separate", "gradient_checkpointing": True}, {}),
    "lora, checkpointing": ("grpo", "biases", {"lora": True, "gradient_checkpointing": True}, GRPO),
    "nlpo": ("nlpo", "gpt2", {}, {"top_mask": 8, "min_tokens_to_keep": 2}),
    "distill": ("distill", "biases", {}, {}),
    "sft": ("sft", "window", {}, {}),
    "dpo": ("dpo", "narrow values", {}, {}),
    "reward_model": ("reward_model", "experts", {}, {}),
    "caps": ("grpo", "caps", {}, GRPO),
    "sinks": ("grpo", "sinks", {}, GRPO),
}


@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("case", CASES)
def test_the_gradient_is_the_cpus(case, compiles, monkeypatch, caplog):
    id, name, model_keys, keys = CASES[case]
    here = trainer_of(id, name, model_keys, **keys)
    batch = tiny.gather(here if here.algorithm.is_sampled else tiny.trainer("grpo", group_size=4))
    expected = gradient(here, batch)
    monkeypatch.setattr(logprobs, "LOGITS_AT_ONCE", 3 * tiny.PADDED_VOCABULARY)
    monkeypatch.setattr(budgets.PassMemory, "micro_batch_tokens", lambda *_: 20)
    with fake_cuda.gpu() as seen:
        there = trainer_of(id, name, model_keys | {"compile": compiles}, **keys)
        found = gradient(there, batch)
    assert (found - expected).norm() < 1e-4 * expected.norm()
    assert "slower" not in caplog.text and bool(seen.compiled) == compiles
    assert all(lm.uses_varlen == (name not in ("caps", "sinks")) for lm in there.learner.passes._lms)


@pytest.mark.slow
@pytest.mark.parametrize("failing", ["the entropy", "the entropy's gradient", "the second layer"])
def test_losing_the_compiler_in_the_middle_of_a_checkpointed_pass_costs_no_step(failing, caplog):
    def refuse(*_):
        raise RuntimeError("No kernel.")

    def backend(graph, inputs, options):
        compiled.append(graph)
        if len(compiled) == 2 and failing != "the entropy's gradient":
            refuse()
        backward = refuse if len(compiled) == 2 else lambda graph, _: make_boxed_func(graph)
        return aot_autograd(fw_compiler=lambda graph, _: make_boxed_func(graph), bw_compiler=backward)(graph, inputs)

    name, keys = "window" if failing == "the second layer" else "biases", GRPO | {"ent_coef": 0.1}
    here, compiled = trainer_of("grpo", name, **keys), []
    expected = gradient(here, batch := tiny.gather(here))
    with fake_cuda.gpu(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiler, "BACKEND", backend)
        there = trainer_of("grpo", name, {"compile": True, "gradient_checkpointing": True}, **keys)
        there.policy.lm.compiler.is_on = there.policy.lm.compiler.was_tried = True  # As after a trial that passed.
        for _ in range(2):
            there.policy.zero_grad()
            assert (gradient(there, batch) - expected).norm() < 1e-4 * expected.norm()
    torch.compiler.reset()
    assert len(compiled) == 2 and not there.policy.lm.compiler.is_on
    assert caplog.text.count("Training goes on uncompiled") == 1


def test_the_check_before_a_save_compiles_nothing(gpu):  # noqa: F811
    trainer = trainer_of("grpo", **GRPO)
    rows, lm = tiny.gather(trainer).kept, trainer.policy.lm
    lm.compiler.is_on = True
    check_outputs(trainer.learner.passes, rows)
    assert lm.compiler.is_on and not gpu.compiled


def test_only_half_precision_logits_are_kept_and_no_more_than_a_micro_batchs(gpu, monkeypatch):  # noqa: F811
    monkeypatch.setattr(logprobs, "LOGITS_AT_ONCE", 2**18)
    lm = load(tiny.model("llama", vocab_size=2**12, hidden_size=8), precision="bfloat16")
    lm.tokens_at_once = 600
    for n_tokens in 600, 2000:
        hidden, tokens = torch.randn(n_tokens, 8, requires_grad=True), torch.ones(n_tokens, dtype=torch.long)
        kept = bytes_kept_for_backward(
            lambda: sum(logprobs.token_logprobs(lm, hidden, tokens, 0.7, with_entropy=True))  # noqa: B023
        )
        assert 0.9 < kept / (600 * 2**12 * 2) < 1.1


def test_where_flash_attention_disagrees_the_plain_one_trains_and_the_user_is_told_once(caplog):
    def from_the_top_left(query, key, value, query_starts, key_starts, *others, **keys):
        return fake_cuda.varlen_attn(query, key.flip(0), value.flip(0), query_starts, key_starts, *others, **keys)

    here = trainer_of("grpo", kl_coef=0.1, **GRPO)
    expected = gradient(here, batch := tiny.gather(here))
    with fake_cuda.gpu(), pytest.MonkeyPatch.context() as patch, caplog.at_level(logging.WARNING):
        patch.setattr(varlen, "varlen_attn", from_the_top_left)
        found = gradient(trainer_of("grpo", kl_coef=0.1, **GRPO), batch)
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-3)
    [message] = caplog.messages
    assert "is trained without flash attention" in message and "log-probabilities differ" in message


def test_a_wrong_gradient_is_found_and_the_users_own_gradients_are_left_alone(caplog):
    def without_slope(query, key, value, *others, **keys):
        return fake_cuda.varlen_attn(query, key.detach(), value.detach(), *others, **keys)

    lm = load(tiny.model("llama"))
    logp_of(lm, SHARED).sum().backward()
    before = [weight.grad.clone() for weight in lm.parameters()]
    with fake_cuda.gpu(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(varlen, "varlen_attn", without_slope)
        training.use_varlen(lm)
    assert not lm.uses_varlen and "its gradient differs" in caplog.text
    torch.testing.assert_close([weight.grad for weight in lm.parameters()], before, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("gib", "keys", "tokens"),
    [(80, {}, 6656), (24, {}, 1024), (24, {"quantize": "nf4", "gradient_checkpointing": True}, 16384)],
)
def test_a_micro_batch_of_7b_with_lora_fills_the_card(large, gib, keys, tokens):  # noqa: F811
    settings = ModelSettings(name=large, lora={}, **keys)
    model = Footprint.of(settings, torch.bfloat16)
    memory, [kind, *_] = (
        budgets.PassMemory(model, torch.bfloat16, 1),
        Checkpointing.allowed_by(settings.gradient_checkpointing),
    )
    free = gib * 2**30 - model.frozen_bytes
    found = memory.micro_batch_tokens(kind, budgets.USABLE * free)
    assert found == pytest.approx(tokens, rel=0.15) and memory.bytes_of(kind, found, found) < free


@pytest.mark.parametrize("is_resumed", [False, True])
def test_ddps_buckets_are_reserved_whether_or_not_the_optimiser_has_its_state(is_resumed, gpu, monkeypatch):  # noqa: F811
    trainer, reserved = trainer_of("grpo", **GRPO), []
    policy = trainer.policy
    policy.optimizer.state.update({weight: {} for weight in policy.parameters() if is_resumed})
    monkeypatch.setattr(budgets.PassMemory, "micro_batch_tokens", lambda _, __, room: reserved.append(-room) or 1024)
    with monkeypatch.context() as patch:
        patch.setattr(ranks, "have_joined", lambda: True)
        for size in 1, 2:
            patch.setattr(ranks, "place", lambda size=size: SimpleNamespace(size=size))
            trainer.learner.passes._size_passes()
    assert reserved[1] - reserved[0] == pytest.approx(sum(weight.nbytes for weight in policy.parameters()))


def test_many_short_answers_to_a_long_prompt_keep_no_more_than_a_micro_batchs_memory(gpu, monkeypatch):  # noqa: F811
    monkeypatch.setattr(budgets.PassMemory, "micro_batch_tokens", lambda *_: 200)
    trainer = trainer_of("grpo", **GRPO)
    rows, lm = tiny.gather(trainer).sampled, trainer.policy.lm
    rows = rows.select([int(rows.length_B.argmin())] * 40)
    rows = replace(rows, group_B=torch.zeros(40, dtype=torch.long), prompt_ids=[[4] * 100] * 40)
    trainer.learner.passes._prepare()
    most = max(
        bytes_kept_for_backward(lambda: trained_states(lm, rows.select(batch)))  # noqa: B023
        for batch in micro_batches(rows, None, lm)
    )
    # The budget leaves out the one prompt.
    assert most < 1.1 * bytes_kept_for_backward(
        lambda: lm.states([[4] * 300], torch.tensor([[5]]), np.ones((1, 1), bool))
    )


@pytest.mark.parametrize(("iterations", "compiles"), [(3, False), (500, True)])
def test_only_a_run_that_is_long_enough_compiles(large, iterations, compiles):  # noqa: F811
    model = Footprint.of(ModelSettings(name=large), torch.bfloat16)
    assert budgets.compiling_pays(model, iterations, 128, 512, sampled=True) == compiles


def test_torchs_own_varlen_attn_takes_our_arguments():
    """It has no kernel for a CPU, but it checks shapes."""
    shapes = (9, 4, 24), (9, 2, 24), (9, 2, 16)
    query, key, value = (
        torch.empty(shape, device="meta", dtype=torch.bfloat16, requires_grad=True) for shape in shapes
    )
    batch = varlen.VarlenBatch.of([5, 4], [np.arange(5), np.arange(9)], torch.device("meta"))
    output = batch.attend(query, key, value, AttentionOptions(0.2, window=3))
    assert output.shape == (9, 4, 16)
    assert tuple(slope.shape for slope in torch.autograd.grad(output.sum(), [query, key, value])) == shapes
