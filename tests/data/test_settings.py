import subprocess
import sys
from pathlib import Path

import pytest

from rl4text.data.settings import DataSettings, is_source, sources_in
from rl4text.errors import UsageError
from rl4text.support.settings import Section
from rl4text.types import Sample


class Config(Section):
    data: DataSettings


@pytest.mark.parametrize(
    ("train", "sources"),
    [
        ("a.csv", ["a.csv"]),
        (Path("a.csv"), ["a.csv"]),
        ({"source": "hf:org/name", "split": "test"}, ["hf:org/name"]),
        (["my data.csv", Path("b.JSONL"), {"source": "hf:name"}], ["my data.csv", "b.JSONL", "hf:name"]),
        (["a.csv", "b.jsnol"], ["a.csv", "b.jsnol"]),
        ([{"source": "a.csv", "prompt": "question"}], ["a.csv"]),
        ([{"source": "a.csv", "prompt": "Solve {question}"}], ["a.csv"]),
        (["a.csv", {"source": "b.csv", "prompt": "Say it"}], ["a.csv", "b.csv"]),
        (["The film was", "Summarise notes.txt"], []),
        (["example.com", "a/b"], []),
        ([{"source": "Hallo", "target": "Hello"}], []),
        ([{"source": "notes.txt", "prompt": "Sum up"}], []),
        ([{"source": "notes.txt", "prompt": "总结"}], []),
        ([{"source": "words.csv", "prompt": "cat"}] * 100, []),
        ([{"source": "words.csv", "prompt": "cat"}, {"source": "words.csv", "prompt": "dog"}], []),
        ([{"source": "words.csv", "question": "cat", "ground_truth": "Katze"}], []),
        ([{"source": "sums.jsonl", "a": 1, "b": 2}], []),
    ],
)
def test_sources_are_told_from_texts_and_rows_and_survive_a_dump(train, sources):
    config = Config.parse({"data": {"train": train, "map": len}})
    assert [source.source for source in sources_in(config.data.train)] == sources
    assert Config.parse(config.model_dump()) == config


def test_only_names_of_data_count_as_sources():
    assert all(map(is_source, ["a.jsonl", "dir/a.Parquet", "hf:name"]))
    assert not any(map(is_source, ["The film was", "Read this:\na.txt", ""]))


@pytest.mark.parametrize("rows", [["a b"], [{"prompt": "a"}], [Sample("a")], ("a", "b")])
def test_rows_in_memory_are_never_copied(rows):
    assert Config.parse({"data": {"train": rows}}).model_dump()["data"]["train"] is rows


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"promt": "a"}, "unknown key data.promt. Did you mean prompt"),
        ({"train": {"source": "hf:a", "splt": "b"}}, "unknown key data.train.splt. Did you mean split"),
        ({"eval": ["a.csv", {"source": "hf:a", "split": 3}]}, "data.eval.1.split should be a valid string"),
        (
            {"train": [{"source": "a.csv", "splt": "b"}], "map": len},
            "unknown key data.train.0.splt. Did you mean split",
        ),
        ({"train": [{"source": "a.csv", "share": 2}]}, "unknown key data.train.0.share"),
        ({"eval": [{"source": "a.csv", "note": "the hard ones"}]}, "unknown key data.eval.0.note"),
        ({"train": ["a.csv", {"sorce": "b.csv"}]}, "unknown key data.train.1.sorce. Did you mean source"),
        ({"last_turn": "keep"}, "data.last_turn should be 'continue'"),
        ({"train": 3}, "data.train should be a file"),
        ({"train": []}, "data.train is an empty list"),
        ({"train": "a.csv", "eval": "b.csv", "eval_size": 2}, "data.eval_size .* Keep only one"),
        ({"eval_size": 2}, "data.eval_size needs data.train"),
        *(({"train": "a.csv", "eval_size": size}, "data.eval_size should be") for size in (0, 1.5, True, "2")),
        ({"train": "a.csv", "eval_seed": 0}, "data.eval_seed chooses the samples of data.eval_size"),
        ({"map": 3}, "data.map should be a function"),
        ({"map_args": {"a": 1}}, "data.map_args needs data.map"),
        ({"columns": ["a", "a"]}, "data.columns has a name twice"),
        ({"overlong": "cut"}, "data.overlong should be 'truncate'"),
    ],
)
def test_a_wrong_setting_is_refused_by_its_key(settings, message):
    with pytest.raises(UsageError, match=message):
        Config.parse({"data": settings})


def test_loading_a_text_format_imports_no_heavy_library(write):
    code = f"""
import sys
import rl4text.data.encoding.prompts
from rl4text.data.load import load_data
from rl4text.data.settings import DataSettings
load_data(DataSettings(train={write("a.txt", "a")!r}))
print(sorted(sys.modules.keys() & {{"torch", "transformers", "datasets", "pyarrow"}}))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
