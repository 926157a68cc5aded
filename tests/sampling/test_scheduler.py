"""Continuous batching, against the model's own forward pass over each row alone."""

import copy
import functools
import random
import weakref
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rl4text.errors import Diverged, RunError
from rl4text.models.decoding.decoder import Decoder
from rl4text.models.forward.truncation import unpack_bits
from rl4text.models.model import Model
from rl4text.models.settings import Sampling
from rl4text.sampling.backends import plain
from rl4text.sampling.builtin import BuiltinSampler
from rl4text.sampling.sampler import Request, SamplingParams, TopMask
from tests import tiny
from tests.models.test_lm import load, nudge
from tests.sampling.test_builtin import VOCABULARY

ENDLESS = replace(VOCABULARY, eos_ids=frozenset())


@functools.cache
def model_of(architecture, lora=False, **overrides):
    lm = load(tiny.model(architecture, **overrides), lora=lora)
    nudge(lm)
    assert lm.pages
    return Model(lm, value_head=torch.nn.Linear(lm.hidden_size, 1))


def params_of(vocabulary=VOCABULARY, mask=None, **keys):
    return SamplingParams(Sampling(**keys), vocabulary, mask)


def words(count, seed):
    return random.Random(seed).choices(range(4, len(tiny.TOKENS)), k=count)


def play(sampler, prompts, params, turns=3, timing=0, max_tokens=6, reply=4):
    """Each episode's requests and turns. `timing` seeds the steps at which its requests arrive."""
    played, due, pending, clock = [[] for _ in prompts], dict(enumerate(prompts)), {}, random.Random(timing)
    while due or pending:
        for row in [row for row in due if not timing or clock.random() < 0.3]:
            request = Request(
                due.pop(row), max_tokens, 100 * row + len(played[row]), params, row if turns > 1 else None
            )
            pending[row] = request, sampler.submit(request)
        if sampler.is_busy:
            sampler.step()
        for row in [row for row in pending if pending[row][1].done()]:
            request, future = pending.pop(row)
            played[row].append((request, future.result()))
            if len(played[row]) < turns:
                due[row] = [*request.prompt, *future.result().tokens, *words(row % (reply + 1), request.seed)]
            else:
                sampler.release(row)
    return [one for episode in played for one in episode]


@torch.no_grad()
def check(model, played, tolerance=1e-4):
    """A token is where the row's own uniform number falls in the plain pass's distribution."""
    for request, turn in played:
        keys, tokens = request.params.settings, turn.tokens
        logp_TV = (tiny.plain_logits(model.lm.net, request.prompt, tokens) / keys.training_temperature).log_softmax(1)
        hidden_TH = model.lm.hidden([request.prompt], torch.tensor([tokens]))[0]
        expected = {"logp": logp_TV[range(len(tokens)), tokens], "entropy": -(logp_TV.exp() * logp_TV).sum(1)}
        torch.testing.assert_close(
            turn.columns, expected | {"values": model.values_of(hidden_TH)}, atol=tolerance, rtol=0
        )
        uniform_T = 1 - torch.rand(len(tokens), generator=torch.Generator().manual_seed(request.seed))
        p_TV = logp_TV[:, : len(tiny.TOKENS)].softmax(1)
        for p_V, token, uniform in zip(p_TV, tokens, uniform_T, strict=True):
            is_drawn = p_V[:token].sum() - tolerance < uniform < p_V[: token + 1].sum() + tolerance
            assert is_drawn if keys.temperature else token == p_V.argmax()
        ends = [request.params.ends(tokens[:n], request.max_tokens) for n in range(1, len(tokens) + 1)]
        assert ends == [False] * (len(tokens) - 1) + [True]


@pytest.fixture
def passes(monkeypatch):
    """Each pass's kind, its tokens, and the cache's slots."""
    seen = []
    for name in "prefill", "decode":

        def counted(decoder, ids, pieces, name=name, own=getattr(Decoder, name), **keys):  # noqa: B008
            seen.append((name, len(ids), decoder.cache.size - 1))
            return own(decoder, ids, pieces, **keys)

        monkeypatch.setattr(Decoder, name, counted)
    return seen


PROMPTS = [words(9, 0), words(9, 0), [4], words(21, 1), words(9, 0), words(2, 2)]


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "llama+lora", "qwen", "qwen2", "mistral", "gemma"])
@pytest.mark.parametrize("turns", [1, 3])
def test_episodes_get_the_plain_passs_tokens_and_columns(architecture, turns, monkeypatch):
    monkeypatch.setattr(plain, "CPU_CHUNK", 5)
    model = model_of(architecture.removesuffix("+lora"), "lora" in architecture)
    check(model, play(BuiltinSampler(model), PROMPTS, params_of(max_batch=4, temperature=0.8), turns, timing=1))


@pytest.mark.parametrize("architecture", ["gpt2", "qwen"])
def test_in_bfloat16_the_cache_is_too(architecture):
    lm = load(tiny.model(architecture), precision="bfloat16")
    sampler = BuiltinSampler(model := Model(lm, value_head=torch.nn.Linear(lm.hidden_size, 1)))
    check(model, play(sampler, PROMPTS, params_of(), turns=2), 0.1)
    assert {layer.dtype for layer in sampler.schedulers[None].backend.caches[0].layers} == {torch.bfloat16}


@pytest.mark.parametrize("turns", [1, 2])
@pytest.mark.parametrize("window", [3, 530])
def test_a_window_holds_on_long_rows(window, turns):
    model = model_of("mistral", sliding_window=window)
    check(model, play(BuiltinSampler(model), [words(1100, 0)] * 2 + [words(525, 1)], params_of(ENDLESS), turns))


@settings(max_examples=8)
@given(st.integers(1, 6), st.none() | st.integers(1, 150), st.integers(0, 1000), st.sampled_from([1, 3]))
def test_no_budget_batch_or_timing_changes_a_token(max_batch, budget, timing, turns):
    model = model_of("llama")
    params = params_of(max_batch=max_batch, max_cache_tokens=budget)
    found = play(sampler := BuiltinSampler(model), PROMPTS, params, turns, timing)
    expected = play(BuiltinSampler(model), PROMPTS, params_of(), turns)
    assert [turn.tokens for _, turn in found] == [turn.tokens for _, turn in expected]
    slots, prefixes = sampler.schedulers[None].slots, sampler.schedulers[None].prefixes
    longest = max(len(request.prompt) + request.max_tokens for request, _ in found)
    assert slots.size - 1 <= max(longest, budget or max_batch * longest)
    prefixes.drop_unused_prompts()
    assert slots.n_free == slots.size - 1, "a slot was never freed"


@pytest.mark.parametrize(("precision", "size"), [("float32", 4), ("bfloat16", 2)])
def test_a_full_cache_has_the_bytes_of_the_docs_formula(precision, size):
    lm = load(tiny.model("llama"), precision=precision)
    sampler, params, config = BuiltinSampler(Model(lm)), params_of(ENDLESS, max_batch=3), lm.net.config
    for seed in range(7):
        sampler.submit(Request(words(20, seed), 5, seed, params))
    while sampler.is_busy:
        sampler.step()
    a_token = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * size
    layers = sampler.schedulers[None].backend.caches[0].layers
    assert sum(layer.nbytes for layer in layers) == a_token * (3 * (20 + 5) + 1)  # One slot is the padding's.


@torch.no_grad()
def test_a_whole_batchs_cache_is_in_bfloat16_too_and_frees_dropped_rows():
    lm = load(tiny.model("llama"), precision="bfloat16")
    with lm.sampling():
        decoding = lm.decoding(PROMPTS)
        decoding.advance(torch.full([len(PROMPTS)], 4))
    layer = decoding.cache.layers[0]
    assert layer.keys.dtype == layer.values.dtype == torch.bfloat16
    before = weakref.ref(layer.keys._base)
    decoding.keep(torch.tensor([0, 2]))
    assert before() is None


def test_each_token_is_computed_once_and_a_groups_prompt_is_stored_once(passes):
    model, prompt = model_of("llama"), words(200, 0)
    passes.clear()
    played = play(BuiltinSampler(model), [prompt] * 4, params_of(), turns=5, timing=1)
    own = [len(request.prompt) + len(turn.tokens) - len(prompt) for request, turn in played[4::5]]
    assert sum(tokens for _, tokens, _ in passes) == len(prompt) - 1 + sum(own)
    assert passes[-1][2] < 3 * len(prompt)


def test_prompts_that_begin_alike_compute_their_common_start_once(passes):
    model, start = model_of("llama"), words(100, 0)
    requests = [Request([*start[:n], first, *words(5, n)], 1, 0, params_of()) for n in (60, 100) for first in (2, 3)]
    passes.clear()
    check(model, zip(requests, BuiltinSampler(model).sample(requests), strict=True))
    assert passes[0][:2] == ("prefill", 100 + 4 * 5)


def test_a_paused_row_keeps_its_tokens_and_goes_on_with_the_new_weights():
    lm = load(tiny.model("llama"))
    sampler, old = BuiltinSampler(Model(lm)), copy.deepcopy(lm.net)
    future = sampler.submit(Request(PROMPTS[0], 7, 0, params_of(ENDLESS)))
    for _ in range(3):
        sampler.step()
    sampler.pause()
    nudge(lm)
    sampler.set_weights(1)
    while sampler.is_busy:
        sampler.step()
    turn = future.result()
    before, after = (tiny.plain_logp(net, PROMPTS[0], turn.tokens) for net in (old, lm.net))
    torch.testing.assert_close(turn.columns["logp"], torch.cat([before[:3], after[3:]]), atol=1e-4, rtol=0)
    assert turn.version == 0


def test_a_finished_rows_place_goes_to_the_next_request(passes):
    model, params = model_of("llama"), params_of(ENDLESS, max_batch=2)
    passes.clear()
    BuiltinSampler(model).sample([Request([4], length, 0, params) for length in (9, 2, 3, 4)])
    assert [tokens for _, tokens, _ in passes] == [2] * 9


def test_a_long_prompt_is_prefilled_in_chunks(passes):
    model = model_of("llama")
    passes.clear()
    BuiltinSampler(model).sample([Request(words(2500, 0), 1, 0, params_of())])
    assert [tokens for _, tokens, _ in passes] == [1024, 1024, 451, 1]


def test_a_turn_that_does_not_extend_the_last_is_computed_anew():
    sampler, params = BuiltinSampler(model := model_of("llama")), params_of()
    for prompt in words(9, 0), [5, *words(30, 0)], [5]:
        future = sampler.submit(request := Request(prompt, 4, 0, params, "episode"))
        while sampler.is_busy:
            sampler.step()
        check(model, [(request, future.result())])


def test_requests_with_different_settings_are_answered_together():
    model, kinds = model_of("llama"), [params_of(ENDLESS, temperature=t) for t in (0, 0.5, 2)]
    requests = [Request(prompt, 5, seed, kinds[seed % 3]) for seed, prompt in enumerate(PROMPTS)]
    check(model, zip(requests, BuiltinSampler(model).sample(requests), strict=True))


def test_a_mask_is_the_other_models_likeliest_tokens():
    model, other = model_of("llama"), model_of("llama", seed=1)
    for request, turn in play(BuiltinSampler(model), PROMPTS, params_of(mask=TopMask(other, 12, 1), max_batch=4)):
        with torch.no_grad():
            own_TV, other_TV = (tiny.plain_logits(one.lm.net, request.prompt, turn.tokens) for one in (model, other))
        allowed_TV = other_TV >= other_TV.topk(12).values[:, -1:]
        assert torch.equal(unpack_bits(turn.columns["allowed"], tiny.PADDED_VOCABULARY), allowed_TV)
        logp_TV = own_TV.masked_fill(~allowed_TV, -torch.inf).log_softmax(1)
        torch.testing.assert_close(turn.columns["logp"], logp_TV[range(len(logp_TV)), turn.tokens], atol=1e-4, rtol=0)


@pytest.mark.parametrize("architecture", ["llama", "t5"])
def test_a_cancelled_request_is_dropped_and_rest_cancels_the_others(architecture):
    sampler, params = BuiltinSampler(Model(load(tiny.model(architecture)))), params_of(ENDLESS, max_batch=2)
    futures = [sampler.submit(Request(prompt, 4, 0, params)) for prompt in PROMPTS]
    futures[5].cancel()
    sampler.step()
    futures[0].cancel()
    while sampler.is_busy:
        sampler.step()
    assert [len(future.result().tokens) for future in futures[1:5]] == [4] * 4 and futures[5].cancelled()
    late = sampler.submit(Request([4], 4, 0, params))
    sampler.rest()
    assert late.cancelled() and not sampler.is_busy


def test_between_steps_the_model_is_as_it_was_and_after_rest_new_weights_count():
    lm = load(tiny.model("gpt2"))
    sampler = BuiltinSampler(model := Model(lm, value_head=torch.nn.Linear(lm.hidden_size, 1)))
    sampler.submit(Request(PROMPTS[0], 4, 0, params_of(ENDLESS), 0))
    for _ in range(5):
        sampler.step()
        assert lm.net(torch.tensor([[4, 5]])).logits.requires_grad
        assert not any("forward" in vars(module) for module in lm.modules())
    sampler.rest()
    nudge(lm)
    sampler.set_weights(7)
    check(model, played := play(sampler, PROMPTS, params_of()))
    assert {turn.version for _, turn in played} == {7}


def test_out_of_memory_rows_keep_their_tokens_and_go_on_with_a_smaller_cache(monkeypatch, caplog):
    model, room = model_of("llama"), [120]
    expected = play(BuiltinSampler(model), PROMPTS, params_of())

    def limited(decoder, *arguments, own=Decoder.decode, **keys):
        return own(decoder, *arguments, **keys) if decoder.cache.size <= room[0] else torch.empty(2**60)

    monkeypatch.setattr(Decoder, "decode", limited)
    found = play(BuiltinSampler(model), PROMPTS, params_of())
    assert [turn.tokens for _, turn in found] == [turn.tokens for _, turn in expected]
    assert "Sampling ran out of memory on 6 completions at once, and goes on with 3" in caplog.text
    room[0] = 5
    with pytest.raises(RunError, match="even on one completion"):
        play(BuiltinSampler(model), PROMPTS, params_of())


@pytest.mark.parametrize(("n_failures", "limit"), [(1, 8), (2, 4)])
def test_running_out_of_memory_on_the_last_row_neither_ends_the_run_nor_leaves_a_batch_of_one(
    n_failures, limit, monkeypatch
):
    sampler, params, failures = BuiltinSampler(model := model_of("llama")), params_of(ENDLESS, max_batch=8), []
    requests = [Request(words(3, row), 2 if row else 6, row, params) for row in range(8)]

    def failing(decoder, ids_B, pieces, own=Decoder.decode):
        if len(ids_B) == 1 and len(failures) < n_failures:
            failures.append(ids_B)
            raise torch.OutOfMemoryError
        return own(decoder, ids_B, pieces)

    monkeypatch.setattr(Decoder, "decode", failing)
    check(model, zip(requests, sampler.sample(requests), strict=True))
    assert len(failures) == n_failures and sampler.schedulers[None].max_batch(params) == limit


def test_logits_that_are_nan_stop_the_run():
    lm = load(tiny.model("llama"))
    lm.net.model.norm.weight.data.fill_(torch.nan)
    with pytest.raises(Diverged, match="logits are NaN"):
        BuiltinSampler(Model(lm)).sample([Request([4, 5], 3, 0, params_of())])
