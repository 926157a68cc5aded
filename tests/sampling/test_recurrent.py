"""Recurrent layers and shared keys in the scheduler, on both backends, against the model's own pass over each row."""

import contextlib
import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rl4text.models.memory.footprint import Footprint
from rl4text.models.model import Model
from rl4text.sampling.backends import choice, cuda, plain
from rl4text.sampling.builtin import BuiltinSampler
from rl4text.sampling.sampler import Request, TopMask
from tests import fake_cuda
from tests.cuda.test_backend import backend_of, gpu  # noqa: F401
from tests.models.families import FAMILIES, family
from tests.models.test_lm import load, nudge
from tests.sampling.test_builtin import VOCABULARY
from tests.sampling.test_scheduler import ENDLESS, PROMPTS, check, params_of, passes, play, words  # noqa: F401


@functools.cache
def model_of(name="qwen3_5_text", **keys):
    lm = load(family(name), **keys)
    if lm.has_adapter:
        nudge(torch.nn.ParameterList(weight for weight in lm.parameters() if weight.requires_grad))
    return Model(lm, value_head=torch.nn.Linear(lm.hidden_size, 1))


def answer(sampler, requests):
    """The cache stays."""
    futures = [sampler.submit(request) for request in requests]
    while sampler.is_busy:
        sampler.step()
    return [(request, future.result()) for request, future in zip(requests, futures, strict=True)]


def n_prefilled(passes):  # noqa: F811
    return sum(tokens for kind, tokens, _ in passes if kind == "prefill")


@pytest.mark.parametrize("name", FAMILIES)
def test_episodes_get_the_plain_passs_tokens_and_columns(name, monkeypatch):
    monkeypatch.setattr(plain, "CPU_CHUNK", 5)
    sampler = BuiltinSampler(model := model_of(name))
    check(model, play(sampler, PROMPTS, params_of(max_batch=4), turns=2, timing=1))
    assert isinstance(backend_of(sampler), plain.PlainBackend)


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        *((name, {}) for name in ("qwen3_5_text", "nemotron_h", "gemma4_text")),
        *(pytest.param(name, {}, marks=pytest.mark.slow) for name in ("qwen3_next", "lfm2", "falcon_h1")),
        pytest.param("qwen3_5_text", {"lora": True}, marks=pytest.mark.slow),
    ],
)
def test_replayed_steps_give_them_too(name, keys, gpu):  # noqa: F811
    sampler = BuiltinSampler(model := model_of(name, **keys))
    check(model, play(sampler, PROMPTS[:4], params_of(max_batch=3), turns=2, timing=1, max_tokens=10))
    assert isinstance(backend := backend_of(sampler), cuda.CudaBackend) and gpu.n_replays > 20
    assert (
        sum(layer.shape[1] for layer in backend.caches[0].layers) == Footprint.of_net(model.lm.net, torch.float).cached
    )


def test_on_a_gpu_a_state_stops_at_an_eos_and_at_a_stop_text(gpu):  # noqa: F811
    model, words_that_end = model_of("lfm2"), VOCABULARY.ending_on(stop=["good", "a", "b"])
    for vocabulary in VOCABULARY, words_that_end:
        played = play(BuiltinSampler(model), PROMPTS, params_of(vocabulary), turns=3, max_tokens=14)
        check(model, played)
        assert sum(len(turn.tokens) < 8 for _, turn in played) > 3


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_5_text", "nemotron_h", "gemma4_text"])
def test_compiled_layers_give_them_too_and_compile_no_layer_after_the_trial(name, gpu):  # noqa: F811
    model = model_of(name)
    choice.use_compiler(choice.backend_for(model, None))
    n_graphs, sampler = len(gpu.compiled), BuiltinSampler(model)
    check(model, play(sampler, PROMPTS, params_of(), turns=2))
    # The one more draws tokens, as the trial's rows have no ids past their tokenizer's.
    assert backend_of(sampler).copies[0].compiler.is_on and len(gpu.compiled) == n_graphs + 1 > 2


@pytest.mark.parametrize("device", [contextlib.nullcontext, fake_cuda.gpu], ids=["cpu", "gpu"])
def test_in_bfloat16_the_log_probabilities_are_near_the_plain_ones(device):
    model = model_of(precision="bfloat16")
    with device():
        check(model, play(sampler := BuiltinSampler(model), PROMPTS[:3], params_of(), turns=2), 0.15)
    assert {table.dtype for table in backend_of(sampler).caches[0].states.tables} == {torch.bfloat16, torch.float32}


def test_over_twenty_turns_each_token_is_fed_once_and_a_groups_prompt_once(passes):  # noqa: F811
    model, prompt = model_of(), words(100, 0)
    passes.clear()
    played = play(BuiltinSampler(model), [prompt] * 4, params_of(), turns=20, max_tokens=3)
    own = [len(request.prompt) + len(turn.tokens) - len(prompt) for request, turn in played[19::20]]
    assert sum(tokens for _, tokens, _ in passes) == len(prompt) - 1 + sum(own)
    check(model, played[19::20])


def test_a_common_start_is_fed_twice_however_many_prompts_have_it(passes):  # noqa: F811
    model, start = model_of(), words(100, 0)
    requests = [Request([*start, first, *words(5, first)], 2, 0, params_of()) for first in range(4, 10)]
    passes.clear()
    check(model, answer(BuiltinSampler(model), requests))
    assert n_prefilled(passes) == 2 * 100 + 6 * 5


def test_where_each_turn_is_rewritten_a_token_is_fed_at_most_twice(passes):  # noqa: F811
    """As when a chat template drops the reasoning of earlier turns."""
    sampler, history = BuiltinSampler(model := model_of()), words(30, 0)
    passes.clear()
    for turn in range(8):
        check(model, answer(sampler, [Request([*history, 2, 3], 2, turn, params_of(), "episode")]))
        history += words(20, turn + 1)
    assert n_prefilled(passes) < 2 * len(history)


@settings(max_examples=8)
@given(st.integers(1, 6), st.none() | st.integers(1, 200), st.integers(0, 1000), st.sampled_from([1, 3]))
def test_no_budget_batch_or_timing_changes_a_token(max_batch, budget, timing, turns):
    model, prompts = model_of("lfm2"), [*PROMPTS, [*PROMPTS[3][:19], 4, 4]]
    params = params_of(max_batch=max_batch, max_cache_tokens=budget)
    check(model, play(sampler := BuiltinSampler(model), prompts, params, turns, timing))
    scheduler = sampler.schedulers[None]
    scheduler.prefixes.drop_spare_states([])
    assert scheduler.states.n_free == scheduler.states.size - 2, "a state was never freed"
    assert scheduler.slots.n_free == scheduler.slots.size - 1, "a slot was never freed"


def test_states_count_in_the_caches_budget():
    sampler = BuiltinSampler(model := model_of())
    params, token_bytes = (
        params_of(ENDLESS, max_cache_tokens=200),
        4 * Footprint.of_net(model.lm.net, torch.float).cached,
    )
    check(model, answer(sampler, [Request(words(9, row), 20, row, params) for row in range(12)]))
    [cache] = backend_of(sampler).caches
    # The first slot and the first two states are the padding's.
    held = sum(layer[1:].nbytes for layer in cache.layers) + sum(table[2:].nbytes for table in cache.states.tables)
    assert 150 * token_bytes < held <= 200 * token_bytes


def test_a_paused_row_gets_its_state_again_and_a_mask_model_has_states_of_its_own():
    sampler, other = BuiltinSampler(model := model_of()), model_of("qwen3_next")
    requests = [Request(prompt, 6, 0, params_of(ENDLESS, TopMask(other, 12, 1))) for prompt in PROMPTS[:4]]
    expected, futures = BuiltinSampler(model).sample(requests), [sampler.submit(request) for request in requests]
    while sampler.is_busy:
        sampler.step()
        sampler.pause()
    found = [future.result() for future in futures]
    torch.testing.assert_close([turn.columns for turn in found], [turn.columns for turn in expected], atol=1e-4, rtol=0)
