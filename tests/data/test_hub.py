import datasets
import pytest

from rl4text.errors import UsageError
from rl4text.types import Sample

CARD = """---
configs:
- {config_name: en, default: true, data_files: [{split: train, path: a.jsonl}, {split: test, path: b.jsonl}]}
- {config_name: de, data_files: [{split: train, path: c.jsonl}]}
---
"""


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


@pytest.fixture
def name(write, tmp_path):
    write("greetings/README.md", CARD)
    for file, text in {"a": "Hello", "b": "Bye", "c": "Hallo"}.items():
        write(f"greetings/{file}.jsonl", f'{{"prompt": "{text}"}}\n')
    return f"hf:{tmp_path / 'greetings'}"


def test_training_and_evaluation_take_their_usual_splits(name, load):
    data = load(train=name, eval=name)
    assert data.train == [Sample("Hello", id=1)]
    assert data.eval == {"greetings": [Sample("Bye", id=1)]}


def test_a_sources_own_subset_and_split_win_over_the_defaults(name, load):
    data = load(train=name, eval={"source": name, "subset": "en", "split": "test"}, subset="de", split="train")
    assert (data.train[0].prompt, data.eval["greetings"][0].prompt) == ("Hallo", "Bye")


def test_a_file_can_stand_in_for_a_data_set(write, load):
    assert load(train=write("a.csv", "text\na\n"), subset="de", split="train", prompt="text").train[0].prompt == "a"


def test_an_unknown_data_set_subset_or_split_is_refused(name, load):
    with pytest.raises(UsageError, match="hf:nobody/nothing: cannot load"):
        load(train="hf:nobody/nothing")
    with pytest.raises(UsageError, match=r"'fr' not found.*'de'"):
        load(train=name, subset="fr")
    with pytest.raises(UsageError, match=r"no split validation or test\. Set split to one of: train"):
        load(eval=name, subset="de")


def test_a_data_sets_transform_is_applied(load):
    dataset = datasets.Dataset.from_dict({"prompt": ["a", "b"]})
    louder = dataset.with_transform(lambda batch: {"prompt": [text.upper() for text in batch["prompt"]]})
    assert [sample.prompt for sample in load(train=louder).train] == [row["prompt"] for row in louder] == ["A", "B"]


def test_a_split_that_cannot_be_taken_is_not_ignored_in_silence(tmp_path, write, load):
    datasets.Dataset.from_dict({"prompt": ["a", "b"]}).save_to_disk(tmp_path / "saved")
    with pytest.raises(UsageError, match="cannot take a slice"):
        load(train=f"hf:{tmp_path / 'saved'}", split="train[:1]")
    with pytest.raises(UsageError, match=r"a\.txt is a file, which has no split"):
        load(train={"source": write("a.txt", "a\nb"), "split": "train[:1]"})


def test_a_data_set_loads_from_memory_and_from_save_to_disk(tmp_path, load):
    dataset = datasets.Dataset.from_dict({"prompt": ["a", "b"], "ground_truth": [1, 2]})
    splits = datasets.DatasetDict(train=dataset)
    splits.save_to_disk(tmp_path / "saved")
    expected = [Sample("a", 1, meta={"ground_truth": 1}, id=1), Sample("b", 2, meta={"ground_truth": 2}, id=2)]
    assert load(train=dataset).train == load(train=f"hf:{tmp_path / 'saved'}").train == expected
    with pytest.raises(UsageError, match="holds several splits"):
        load(train=splits)
