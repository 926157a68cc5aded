import pickle

import pytest
import torch
from pytest import approx

from rl4text.errors import UsageError
from rl4text.rewards.builtin.classifier import Classifier
from tests.rewards.scorer_helpers import WORDS, heavy_imports, said, save_tiny, values

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
HEAD = "ForSequenceClassification"
TEMPLATE = "{% for message in messages %}[CLS]{{ message.role }}: {{ message.content }}[SEP]{% endfor %}"


def logits(model, tokens):
    return model(torch.tensor([[WORDS.index(token) for token in tokens.split()]])).logits[0]


@pytest.fixture
def bert(tmp_path):
    return save_tiny(tmp_path, "Bert", HEAD, id2label={0: "Negative", 1: "Positive"})[0]


@pytest.fixture
def reward_model(tmp_path):
    """A decoder with one output, a chat template and no padding token."""
    return save_tiny(tmp_path, "GPT2", HEAD, num_labels=1, chat_template=TEMPLATE)[0]


@pytest.mark.slow
def test_a_real_classifier_agrees_with_the_transformers_pipeline():
    from transformers import pipeline

    text = " fine, if a little long."
    expected = {
        row["label"]: row["score"]
        for row in pipeline(model=SST2, task="text-classification", top_k=2)("It was" + text)[0]
    }
    assert values(Classifier(SST2, label="positive"), said(text, prompt="It was")) == approx([expected["POSITIVE"]])


@pytest.mark.parametrize("label", ["Positive", "POSITIVE", 1])
def test_a_label_is_a_name_in_any_case_or_an_index(bert, tmp_path, label):
    expected = logits(bert, "[CLS] the film was good [SEP]").softmax(0)[1].item()
    assert values(Classifier(tmp_path, label=label), said(" good")) == approx([expected])


@pytest.mark.parametrize(
    ("completion", "arguments", "tokens"),
    [
        (said(" good"), {"include_prompt": False}, "good"),
        (said(""), {"include_prompt": False}, ""),
        (said(" \n"), {}, "the film was"),
        (said(" good [SEP] bad"), {}, "the film was good [ sep ] bad"),
        (said("good", prompt="a film [SEP] "), {}, "a film [SEP] good"),
        (said("good", prompt=[{"role": "user", "content": "a film"}]), {}, "a film good"),
        (said(" good film", prompt="dull " * 40 + "a cat"), {}, "dull " * 10 + "a cat good film"),
        (said(" good" + " bad" * 40), {}, "good" + " bad" * 13),
        (said(" good"), {"max_length": 4}, "was good"),
    ],
    ids=["no prompt", "empty", "blank", "[SEP]", "prompt's [SEP]", "chat", "long prompt", "long text", "max_length"],
)
def test_what_the_model_reads(bert, tmp_path, completion, arguments, tokens):
    reward = Classifier(tmp_path, label=0, output="logit", **arguments)
    assert values(reward, completion) == approx([logits(bert, f"[CLS] {tokens} [SEP]")[0].item()])


@pytest.mark.parametrize(
    ("question", "answer", "tokens"),
    [
        ("a film", "good", "[CLS] user : a film [SEP] [CLS] assistant : good [SEP]"),
        ("a film", "[SEP]", "[CLS] user : a film [SEP] [CLS] assistant : [ sep ] [SEP]"),
        ("dull " * 40 + "film", "good", "[CLS] user :" + " dull" * 6 + " film [SEP] [CLS] assistant : good [SEP]"),
    ],
    ids=["short", "[SEP]", "long"],
)
def test_a_reward_model_reads_chat_through_its_own_whole_template(reward_model, tmp_path, question, answer, tokens):
    completion = said(answer, prompt=[{"role": "user", "content": question}])
    assert values(Classifier(tmp_path), completion) == approx([logits(reward_model, tokens).item()])


def test_one_output_as_a_probability_is_its_sigmoid(reward_model, tmp_path):
    expected = logits(reward_model, "the film was good").sigmoid().item()
    assert values(Classifier(tmp_path, output="probability"), said(" good")) == approx([expected])


def test_labels_that_do_not_exclude_each_other_have_their_own_probabilities(tmp_path):
    model, _ = save_tiny(tmp_path, "Bert", HEAD, num_labels=3, problem_type="multi_label_classification")
    expected = logits(model, "[CLS] the film was good [SEP]").sigmoid()[2].item()
    assert values(Classifier(tmp_path, label=2), said(" good")) == approx([expected])


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("Bert", {}), ("Roberta", {"pad_token_id": 0}), ("ConvBert", {}), ("GPT2", {}), ("GPT2", {"pad_token_id": 3})],
)
def test_a_score_is_the_same_alone_and_in_any_batch(tmp_path, kind, settings):
    save_tiny(tmp_path, kind, HEAD, num_labels=1, **settings)
    reward = Classifier(tmp_path, include_prompt=False, batch_size=3)
    batch = [said(text) for text in ["a cat sat on the mat", "", "good", "dull " * 40, "bad film"]]
    assert values(reward, *batch) == approx([values(reward, one)[0] for one in batch], abs=1e-4)


@pytest.mark.parametrize("label", ["happy", 2, -1, None])
def test_a_wrong_label_is_refused_from_the_config_alone(bert, tmp_path, label):
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(UsageError, match=r"label.*Negative \(0\), Positive \(1\)"):
        Classifier(tmp_path, label=label).prepare([])


def test_an_unknown_model_is_refused(tmp_path):
    with pytest.raises(UsageError, match="absent is not a folder"):
        Classifier(tmp_path / "absent").prepare([])


def test_a_model_with_no_classifier_head_is_refused(tmp_path):
    save_tiny(tmp_path, "Bert", "ForMaskedLM")
    with pytest.raises(UsageError, match="not a sequence classifier"):
        Classifier(tmp_path, label=0).prepare([])


@pytest.mark.parametrize("wrong", [{"batch_size": 0}, {"device": "gpu"}, {"output": "odds"}, {"lable": 1}])
def test_a_bad_argument_is_named(wrong):
    with pytest.raises(UsageError, match=next(iter(wrong))):
        Classifier(SST2, **wrong)


def test_it_pickles_small_after_use(bert, tmp_path):
    reward = Classifier(tmp_path, label=1)
    before = values(reward, said(" good"))
    assert len(pickle.dumps(reward)) < 2000
    assert values(pickle.loads(pickle.dumps(reward)), said(" good")) == before


def test_building_and_preparing_it_loads_no_model_library(bert, tmp_path):
    assert (
        heavy_imports(
            f"from rl4text.rewards.builtin.classifier import Classifier; Classifier('{tmp_path}', label=1).prepare([])"
        )
        == []
    )
