import json
import multiprocessing
import pickle
import shutil

import pytest
from pytest import approx

from rl4text.errors import UsageError
from rl4text.rewards import Bleurt
from tests.rewards.scorer_helpers import heavy_imports, said, values

LAYOUTS = ["wordpiece", "sentencepiece"]


@pytest.fixture(scope="module")
def checkpoints(shared_data):
    return shared_data / "bleurt"


@pytest.fixture(scope="module")
def rows(checkpoints):
    """Pairs, with the score of Google's own scorer on each checkpoint."""
    return [json.loads(line) for line in (checkpoints / "expected.jsonl").read_bytes().splitlines()]


@pytest.fixture(scope="module")
def pairs(rows):
    return [said(row["candidate"], row["reference"]) for row in rows]


@pytest.fixture(scope="module")
def rewards(checkpoints):
    return {layout: Bleurt(checkpoint=checkpoints / layout) for layout in LAYOUTS}


@pytest.fixture(scope="module")
def torch_checkpoint(checkpoints, tmp_path_factory):
    """The WordPiece checkpoint's variables in a BertForSequenceClassification."""
    import tensorflow as tf
    import torch
    from transformers import BertConfig, BertForSequenceClassification, BertTokenizer

    source, folder = checkpoints / "wordpiece", tmp_path_factory.mktemp("bleurt")
    sizes = json.loads((source / "bert_config.json").read_text())
    model = BertForSequenceClassification(BertConfig(**{**sizes, "hidden_act": "gelu_new"}, num_labels=1))
    variables = tf.train.load_checkpoint(str(source / "variables" / "variables"))
    renames = {"/": ".", "layer_": "layer.", "gamma": "weight", "beta": "bias", "kernel": "weight"}
    weights = {}
    for name, shape in variables.get_variable_to_shape_map().items():
        if shape:
            key = name if name.startswith("bert/") else name.replace("dense", "classifier")
            for old, new in (renames | {"_embeddings": "_embeddings.weight"}).items():
                key = key.replace(old, new)
            tensor = torch.tensor(variables.get_tensor(name))
            weights[key] = tensor.T if name.endswith("kernel") else tensor
    model.load_state_dict(weights)
    model.save_pretrained(folder)
    BertTokenizer(vocab=str(source / "vocab.txt"), model_max_length=128).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("layout", LAYOUTS)
def test_scores_equal_those_of_googles_scorer(rewards, rows, pairs, layout):
    assert values(rewards[layout], *pairs) == approx([row[layout] for row in rows], abs=1e-4)


def test_the_torch_form_scores_the_same(torch_checkpoint, rows, pairs):
    assert values(Bleurt(torch_checkpoint), *pairs) == approx([row["wordpiece"] for row in rows], abs=1e-4)


def score_and_count_threads(rewards, pairs):
    scores = {layout: values(reward, *pairs) for layout, reward in rewards.items()}
    import tensorflow as tf

    return scores, tf.config.threading.get_intra_op_parallelism_threads()


@pytest.mark.parametrize("start_method", ["spawn", "forkserver"])
@pytest.mark.slow
def test_after_use_it_pickles_small_and_scores_in_a_daemon_with_limited_threads(rewards, rows, pairs, start_method):
    for reward in rewards.values():
        reward(pairs[:1])
        assert len(pickle.dumps(reward)) < 2000
    with multiprocessing.get_context(start_method).Pool(1) as daemons:
        scores, threads = daemons.apply(score_and_count_threads, (rewards, pairs))
    assert scores == {layout: approx([row[layout] for row in rows], abs=1e-4) for layout in LAYOUTS}
    assert threads > 0  # 0 is TensorFlow's "every core".


def test_the_best_reference_counts_and_a_row_with_none_is_not_scored(rewards, rows):
    blank = [row for row in rows if row["candidate"] == ""]
    several = said("", [row["reference"] for row in blank])
    best = max(row["wordpiece"] for row in blank)
    assert values(rewards["wordpiece"], said("text"), several) == [None, approx(best, abs=1e-4)]
    assert values(rewards["wordpiece"], said("text")) == [None]


def test_building_and_pickling_it_loads_no_model_library(checkpoints):
    build = f"reward = Bleurt('{checkpoints}/sentencepiece'); reward.prepare([]); pickle.dumps(reward)"
    assert heavy_imports(f"import pickle; from rl4text.rewards import Bleurt; {build}") == []


@pytest.mark.parametrize("name", ["BLEURT-20", "."], ids=["absent", "empty"])
def test_a_missing_checkpoint_says_where_google_publishes_them(tmp_path, name):
    with pytest.raises(UsageError, match=r"github\.com/google-research/bleurt"):
        Bleurt(tmp_path / name)


@pytest.mark.parametrize("missing", ["bleurt_config.json", "vocab.txt", "variables"])
def test_a_checkpoint_that_lacks_a_file_is_refused(checkpoints, tmp_path, missing):
    for file in (checkpoints / "wordpiece").iterdir():
        if file.name != missing:
            (tmp_path / file.name).symlink_to(file)
    with pytest.raises(UsageError, match=f"has no {missing}"):
        Bleurt(tmp_path)


@pytest.mark.parametrize(("config", "problem"), [("{", "JSON"), ("{}", "max_seq_length")])
def test_a_broken_config_is_refused(checkpoints, tmp_path, config, problem):
    shutil.copy(checkpoints / "wordpiece" / "saved_model.pb", tmp_path)
    (tmp_path / "bleurt_config.json").write_text(config)
    with pytest.raises(UsageError, match=f"bleurt_config.json: .*{problem}"):
        Bleurt(tmp_path)


@pytest.mark.parametrize(("model_type", "problem"), [("bleurt", "bleurt-pytorch"), ("gpt2", "is not BLEURT")])
def test_other_torch_models_are_refused(tmp_path, model_type, problem):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type, "num_labels": 1}))
    with pytest.raises(UsageError, match=problem):
        Bleurt(tmp_path)


def test_a_name_on_the_hub_is_checked_before_training():
    with pytest.raises(UsageError, match="is not BLEURT"):
        Bleurt("hf:distilbert/distilgpt2").prepare([])


@pytest.mark.parametrize("form", ["tensorflow", "torch"])
def test_a_device_that_is_not_there_is_named(checkpoints, torch_checkpoint, pairs, form):
    with pytest.raises(UsageError, match="cuda:99"):
        Bleurt(torch_checkpoint if form == "torch" else checkpoints / "wordpiece", device="cuda:99")(pairs)
