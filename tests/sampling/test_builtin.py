from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from rl4text import UsageError
from rl4text.models.forward.truncation import most_likely, pack_bits, unpack_bits
from rl4text.models.model import Model
from rl4text.models.settings import EvalSampling
from rl4text.models.tokenizer import Vocabulary
from rl4text.sampling.builtin import BuiltinSampler
from rl4text.sampling.sampler import Request, SamplingParams
from rl4text.sampling.tokens import DrawRule
from tests import tiny
from tests.models.test_lm import DISTINCT, load

VOCABULARY = Vocabulary.of(tiny.tokenizer())


def sample(model, prompts=DISTINCT * 10, budget=8, vocabulary=VOCABULARY, **settings):
    params = SamplingParams(EvalSampling(**settings), vocabulary)
    requests = [Request(prompt, budget, seed, params) for seed, prompt in enumerate(prompts)]
    return [turn.tokens for turn in BuiltinSampler(Model(model)).sample(requests)]


@given(st.integers(0, 1000), st.integers(1, 40), st.floats(0.05, 0.99), st.integers(1, 5))
def test_top_k_and_top_p_keep_what_transformers_keeps(seed, top_k, top_p, at_least):
    logits = 2 * torch.randn(3, 30, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    expected = logits
    for warper in (
        TopKLogitsWarper(top_k, min_tokens_to_keep=at_least),
        TopPLogitsWarper(top_p, min_tokens_to_keep=at_least),
    ):
        expected = warper(None, expected)
    assert torch.equal(most_likely(logits.softmax(1), top_k, top_p, at_least), expected.isfinite())


def rule_of(size=VOCABULARY.size, **settings):
    return DrawRule.of(SamplingParams(EvalSampling(**settings), replace(VOCABULARY, size=size)))


@given(
    seed=st.integers(0, 1000),
    n_tokens=st.sampled_from([100, 128, 129, 700]),
    temperature=st.sampled_from([0.3, 1, 2]),
    top_k=st.none() | st.integers(1, 300),
    top_p=st.none() | st.floats(0.05, 0.99),
    min_p=st.none() | st.floats(0.001, 1),
    min_new_tokens=st.integers(0, 1),
)
def test_a_token_is_where_its_number_falls_in_the_distribution_that_transformers_would_sample(seed, n_tokens, **keys):
    logits = 3 * torch.randn(40, 700, generator=torch.Generator().manual_seed(seed))
    logits[:, tiny.EOS] = 9
    uniform, too_short = torch.linspace(2**-24, 1, 40), (torch.arange(40) % 2 < keys["min_new_tokens"])
    drawn = rule_of(n_tokens, **keys).draw(Model(None), logits, logits, None, too_short, uniform)
    scores = TemperatureLogitsWarper(float(keys["temperature"]))(None, logits.double())
    whole = torch.distributions.Categorical(logits=scores)
    torch.testing.assert_close(drawn["logp"].double(), whole.log_prob(drawn["token"]), atol=1e-4, rtol=0)
    torch.testing.assert_close(drawn["entropy"].double(), whole.entropy(), atol=1e-4, rtol=0)
    scores[:, n_tokens:] = scores[too_short, tiny.EOS] = -torch.inf
    for warper, key in (TopKLogitsWarper, "top_k"), (TopPLogitsWarper, "top_p"), (MinPLogitsWarper, "min_p"):
        scores = scores if keys[key] is None else warper(keys[key])(None, scores)
    p, upto = (
        column.gather(1, drawn["token"][:, None])[:, 0] for column in (scores.softmax(1), scores.softmax(1).cumsum(1))
    )
    assert ((p > 0) & (upto - p - 1e-5 < uniform) & (uniform < upto + 1e-5)).all()


@given(st.lists(st.booleans(), min_size=1, max_size=30))
def test_packed_bits_come_back(bits):
    assert unpack_bits(pack_bits(torch.tensor([bits])), len(bits)).tolist() == [bits]


def test_tokens_come_up_as_often_as_their_probability():
    p, n = torch.tensor([0.0, 0.5, 0.0, 0.2, 0.3, 0.0]), 1000
    luck = torch.arange(1, n + 1) / n
    tokens = rule_of().pick(p.log().expand(n, -1), torch.zeros(n, dtype=torch.bool), luck)
    assert tokens.bincount(minlength=6).tolist() == pytest.approx((n * p).tolist(), abs=1)
    assert set(tokens.tolist()) == {1, 3, 4}


def test_a_turn_ends_on_its_first_eos_and_has_no_id_past_the_tokenizers():
    turns = sample(load(tiny.model()), vocabulary=VOCABULARY.ending_on([tiny.END]))
    ends = {tiny.EOS, tiny.END}
    assert {turn[-1] for turn in turns if len(turn) < 8} == ends
    assert not ends & {token for turn in turns for token in turn[:-1]}
    assert max(map(max, turns)) < len(tiny.TOKENS) < tiny.PADDED_VOCABULARY


def test_minimum_length_and_stop_texts():
    model = load(tiny.model())
    assert min(map(len, sample(model))) < 5 <= min(map(len, sample(model, min_new_tokens=4)))
    turns = sample(model, vocabulary=VOCABULARY.ending_on(stop=["good"]))
    assert any(turn[-1] == tiny.GOOD for turn in turns if len(turn) < 8)
    assert not any(tiny.GOOD in turn[:-1] for turn in turns)


def test_a_token_that_the_embedding_lacks_is_refused_by_its_name():
    with pytest.raises(UsageError, match="A prompt has the token assistant, which"):
        sample(load(tiny.model(vocab_size=12)), [tiny.ids("a assistant")])


def test_max_batch_changes_no_token():
    model = load(tiny.model("llama"))
    assert sample(model, max_batch=4) == sample(model)


def test_the_models_own_generation_settings_are_not_inherited():
    cautious = tiny.model()
    cautious.generation_config.update(do_sample=True, temperature=0.01, top_k=1, no_repeat_ngram_size=1)
    for settings in {}, {"num_beams": 2}:
        assert sample(load(cautious), **settings) == sample(load(tiny.model()), **settings)


@pytest.mark.parametrize("architecture", ["llama", "t5"])
@pytest.mark.parametrize("settings", [{"temperature": 0}, {"num_beams": 3}])
def test_greedy_decoding_and_beams_write_what_generate_writes(architecture, settings):
    model = load(tiny.model(architecture))
    found = sample(model, DISTINCT, vocabulary=replace(VOCABULARY, size=tiny.PADDED_VOCABULARY), **settings)
    for prompt, tokens in zip(DISTINCT, found, strict=True):
        ids = torch.tensor([prompt])
        expected = model.net.generate(ids, max_new_tokens=8, num_beams=settings.get("num_beams", 1))[0]
        assert tokens == expected[1 if architecture == "t5" else len(prompt) :].tolist()
