"""The same rows give the same prompts, whichever library saved them and in whichever format."""

import json
import math

import datasets
import pandas
import pyarrow
import pyarrow.parquet
import pytest

from rl4text.errors import UsageError
from tests.data.test_files import table


def call(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


CHATS = [
    [
        {"role": "user", "content": 'It\'s "6 × 7",\nor \\frac{84}{2}?'},
        {"role": "assistant", "tool_calls": [call("times", a=6, b=7), call("search", where={"city": "Oslo"}, ids=[1])]},
        {"role": "tool", "name": "times", "content": "42"},
    ],
    [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}],
]
PARTS = [[{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What is it?"}]}]]
ANSWERS = [
    [{"role": "assistant", "content": "", "tool_calls": [call("stop", why="done")]}],
    [{"role": "assistant", "content": "Hi"}],
]


def as_json_cells(rows):
    return [{name: json.dumps(value) for name, value in row.items()} for row in rows]


def with_json_feature(rows):
    return datasets.Dataset.from_list(rows, on_mixed_types="use_json")


FILES = {
    "json.jsonl": lambda rows, path: path.write_text("\n".join(map(json.dumps, rows))),
    "json.json": lambda rows, path: path.write_text(json.dumps(rows)),
    "json.csv": lambda rows, path: path.write_text(table(as_json_cells(rows))),
    "json.tsv": lambda rows, path: path.write_text(table(as_json_cells(rows), delimiter="\t")),
    "arrow.parquet": lambda rows, path: pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path),
    "pandas.csv": lambda rows, path: pandas.DataFrame(rows).to_csv(path),
    "pandas.parquet": lambda rows, path: pandas.DataFrame(rows).to_parquet(path),
    "datasets.jsonl": lambda rows, path: datasets.Dataset.from_list(rows).to_json(path),
    "datasets.parquet": lambda rows, path: datasets.Dataset.from_list(rows).to_parquet(path),
    "json-feature.parquet": lambda rows, path: with_json_feature(rows).to_parquet(path),
}
OBJECTS = {
    "list": list,
    "dataset": datasets.Dataset.from_list,
    "json-feature": with_json_feature,
    "streamed": lambda rows: datasets.Dataset.from_list(rows).to_iterable_dataset(),
    "records": lambda rows: pyarrow.Table.from_pylist(rows).to_pandas(integer_object_nulls=True).to_dict("records"),
}


@pytest.fixture
def saved(tmp_path):
    def saved(form, rows):
        if form in OBJECTS:
            return OBJECTS[form](rows)
        FILES[form](rows, tmp_path / form)
        return tmp_path / form

    return saved


@pytest.mark.parametrize("form", [*FILES, *OBJECTS])
@pytest.mark.parametrize("chats", [CHATS, PARTS], ids=["tools", "parts"])
def test_chats_and_their_answers_come_back_as_they_were_written(saved, load, caplog, form, chats):
    rows = [{"prompt": chat, "ground_truth": answer} for chat, answer in zip(chats, ANSWERS, strict=False)]
    samples = load(train=saved(form, rows)).train
    assert [{"prompt": sample.prompt, "ground_truth": sample.ground_truth} for sample in samples] == rows
    assert not caplog.text


@pytest.mark.parametrize("form", ["arrow.parquet", "dataset"])
def test_a_call_gets_none_of_the_arguments_of_another_rows(saved, load, form):
    truths = [[{"role": "assistant", "tool_calls": [one]}] for one in (call("f", a=1), call("g", b=2))]
    samples = load(train=saved(form, [{"prompt": "Go", "ground_truth": truth} for truth in truths])).train
    assert [sample.ground_truth for sample in samples] == truths


@pytest.mark.parametrize("form", ["json.jsonl", "json.csv", "pandas.csv", "json-feature.parquet", "json-feature"])
def test_a_null_that_the_writer_meant_is_kept(saved, load, form):
    chat = [CHATS[0][0], {"role": "assistant", "content": None, "tool_calls": [call("f", limit=None)]}, CHATS[0][2]]
    assert load(train=saved(form, [{"prompt": chat}])).train[0].prompt == chat


@pytest.mark.parametrize("form", [*FILES, *OBJECTS])
def test_verls_ground_truth_is_found_in_any_format(saved, load, form):
    rows = [{"prompt": CHATS[1], "reward_model": model} for model in ({"ground_truth": "42"}, {"style": "model"})]
    assert [sample.ground_truth for sample in load(train=saved(form, rows)).train] == ["42", None]


def test_a_parquet_map_is_a_dict(tmp_path, load):
    truths = pyarrow.array([{"de": "Hallo"}], pyarrow.map_(pyarrow.string(), pyarrow.string()))
    pyarrow.parquet.write_table(pyarrow.table({"prompt": ["Hello"], "to": truths}), tmp_path / "a.parquet")
    assert load(train=tmp_path / "a.parquet", ground_truth="to.de").train[0].ground_truth == "Hallo"


@pytest.mark.parametrize("make", [datasets.Dataset.from_list, with_json_feature])
def test_messages_that_numpy_wrote_into_a_table_are_refused(tmp_path, load, make):
    make([{"prompt": chat} for chat in CHATS]).to_csv(tmp_path / "a.csv")
    with pytest.raises(UsageError, match=r"a\.csv:2: .* looks like messages, but is not valid JSON"):
        load(train=tmp_path / "a.csv")


@pytest.mark.parametrize("text", ["[1, 2]", "[]", '[{"role": "admin"}]', json.dumps(CHATS[1]) + " Is this valid?"])
def test_a_cell_that_is_no_chat_stays_text(write, load, text):
    [sample] = load(train=write("a.csv", table([{"prompt": text, "ground_truth": text}]))).train
    assert (sample.prompt, sample.ground_truth) == (text, text)


def test_pandas_nan_is_no_value(load):
    [sample] = load(
        train=[{"q": "a", "hint": math.nan, "ground_truth": math.nan, "id": math.nan}], prompt="{q}{hint}"
    ).train
    assert (sample.prompt, sample.ground_truth, sample.id) == ("a", None, 1)
    with pytest.raises(UsageError, match="row 1: the prompt should be text"):
        load(train=[{"prompt": math.nan}])


@pytest.mark.parametrize("form", ["json.jsonl", "arrow.parquet"])
def test_a_message_without_content_is_refused(saved, load, form):
    with pytest.raises(UsageError, match="2: a message needs a role and content"):
        load(train=saved(form, [{"prompt": CHATS[0]}, {"prompt": [{"role": "user", "content": None}]}]))


@pytest.mark.parametrize("prompt", ["x" * 101, [{"role": "user", "content": [{"type": "text", "text": "x" * 101}]}]])
def test_the_limit_on_a_row_holds_for_a_prompt_in_any_format(load, monkeypatch, prompt):
    monkeypatch.setattr("rl4text.data.samples.messages.MAX_ROW_LENGTH", 100)
    with pytest.raises(UsageError, match="row 1: this row is over the limit"):
        load(train=[prompt])
