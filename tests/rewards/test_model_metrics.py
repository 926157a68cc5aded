import math
import pickle

import pytest
import torch
from pytest import approx

from rl4text.errors import UsageError
from rl4text.rewards import load_reward
from rl4text.types import Sample
from tests.rewards.scorer_helpers import WORDS, said, save_tiny, values


@pytest.fixture
def gpt(tmp_path):
    return save_tiny(tmp_path, "GPT2", "LMHeadModel")[0]


@pytest.fixture
def bert_score(tmp_path):
    save_tiny(tmp_path, "Bert", "ForMaskedLM")
    return load_reward("bert_score", model=tmp_path, batch_size=3)


def loss(model, context, text):
    """Transformers' own mean cross-entropy of `text` after `context`."""
    context_ids, ids = ([WORDS.index(word) for word in part.split()] for part in (context, text))
    return model(torch.tensor([context_ids + ids]), labels=torch.tensor([[-100] * len(context_ids) + ids])).loss.item()


def test_perplexity_is_turned_round_as_a_reward_and_weighs_tokens_alike_in_a_corpus(gpt, tmp_path):
    reward = load_reward("perplexity", model=tmp_path)
    batch = [said("a cat sat on the mat"), said("good")]
    long, short = (loss(gpt, "[SEP]", completion.text) for completion in batch)
    assert values(reward, *batch) == approx([-long, -short], abs=1e-5)
    assert reward.corpus([*batch, said("")]) == approx(math.exp((6 * long + short) / 7), rel=1e-5)


def test_perplexity_may_read_the_prompt_and_cuts_it_first(gpt, tmp_path):
    reward = load_reward("perplexity", model=tmp_path, include_prompt=True)
    expected = [-loss(gpt, "[SEP] the film was", "good"), -loss(gpt, "dull " * 14, "good film")]
    assert values(reward, said(" good"), said(" good film", prompt="dull " * 40)) == approx(expected, abs=1e-5)


def test_perplexity_scores_every_token_of_a_text_longer_than_the_model(gpt, tmp_path):
    first, rest = "a cat sat " * 5, "on the mat"
    expected = (15 * loss(gpt, "[SEP]", first) + 3 * loss(gpt, "sat " + "a cat sat " * 4, rest)) / 18
    assert values(load_reward("perplexity", model=tmp_path), said(first + rest)) == approx([-expected], abs=1e-5)


def test_perplexity_reads_a_control_token_as_text(gpt, tmp_path):
    expected = -loss(gpt, "[SEP]", "[ sep ]")
    assert values(load_reward("perplexity", model=tmp_path), said("[SEP]")) == approx([expected], abs=1e-5)


def test_the_default_model_prefers_english_to_a_jumble_and_to_silence():
    texts = ["The cat sat on the mat.", "mat the. on The sat cat", "", "\n\n"]
    english, jumble, empty, blank = values(load_reward("perplexity"), *map(said, texts))
    assert english > jumble > empty == blank == approx(-math.log(50257))


def test_perplexity_refuses_a_masked_model(tmp_path):
    save_tiny(tmp_path, "Bert", "ForMaskedLM")
    with pytest.raises(UsageError, match="not a causal language model"):
        load_reward("perplexity", model=tmp_path).prepare([])


@pytest.mark.slow
def test_bert_score_equals_the_bert_score_package():
    reward = load_reward("bert_score", model="distilbert/distilbert-base-uncased-finetuned-sst-2-english", layer=5)
    texts = ["A cat was sitting on a rug.", "Stocks fell sharply today!"]
    near, far = reward([said(text, "The cat sat on the mat.") for text in texts])
    assert [near.value, far.value] == approx([0.804990, 0.378685], abs=1e-5)
    assert near.extras == approx({"precision": 0.801603, "recall": 0.808406}, abs=1e-5)


def test_bert_score_takes_the_best_reference(bert_score):
    batch = [said("a cat", ["the film", "a cat"]), said("[SEP]", "[ sep ]"), said("a cat")]
    assert values(bert_score, *batch) == [approx(1), approx(1), None]


def test_bert_score_of_an_empty_text_is_zero(bert_score):
    assert values(bert_score, said("", "a cat"), said(" \n", "a cat"), said("\0", "a cat"), said("a", "")) == [0] * 4


def test_bert_score_is_the_same_alone_in_a_batch_and_after_pickling(bert_score):
    batch = [said(text, "the film was good") for text in ["bad", "a cat sat on the mat", "dull " * 40]]
    alone = [values(bert_score, completion)[0] for completion in batch]
    assert len(pickle.dumps(bert_score)) < 2000
    assert values(pickle.loads(pickle.dumps(bert_score)), *batch) == approx(alone, abs=1e-5)


def test_bert_score_refuses_a_layer_that_the_model_lacks(bert_score, tmp_path):
    with pytest.raises(UsageError, match=r"layer is 3.*only 2"):
        load_reward("bert_score", model=tmp_path, layer=3).prepare([])


def test_bert_score_leaves_out_reasoning(bert_score):
    assert values(bert_score, said("<think>bad</think>a cat", "a cat")) == approx([1])


def test_bert_score_refuses_references_that_its_model_cannot_read(bert_score):
    bert_score.prepare([Sample("", "the film was good …")])
    with pytest.raises(UsageError, match=r"cannot read the script.*multilingual"):
        bert_score.prepare([Sample("", "这部电影很好")])


def test_perplexity_warns_of_prompts_that_its_model_cannot_read(gpt, tmp_path, caplog):
    load_reward("perplexity", model=tmp_path).prepare([Sample("Этот фильм")])
    assert "cannot read the script" in caplog.text
