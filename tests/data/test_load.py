import json
import pickle

import pyarrow
import pyarrow.parquet
import pytest

from rl4text.errors import UsageError
from rl4text.types import Sample


def user(text):
    return {"role": "user", "content": text}


def prompts(samples):
    return [sample.prompt for sample in samples]


def test_meta_keeps_every_column_but_the_prompt(write, load):
    path = write("a.csv", "id,question,answer,topic\n007,Why?,NA,x\n,How?,,y\n")
    data = load(train=path, prompt="question", ground_truth="answer")
    assert data.eval == {}
    assert data.train == [
        Sample("Why?", "NA", meta={"id": "007", "answer": "NA", "topic": "x"}, id="007"),
        Sample("How?", None, meta={"id": "", "answer": "", "topic": "y"}, id=2),
    ]


def test_a_spreadsheets_file_gives_the_same_samples_as_a_clean_one(write, load):
    clean = write("a.csv", "prompt,ground_truth,topic\na,1,x\nb,2,y\n")
    saved = write("b.csv", "\ufeffMy data;;\r\n;;\r\nPrompt;Ground Truth;TOPIC\r\na;1;x\r\n;;\r\nb;2;y")
    assert load(train=saved).train == load(train=clean).train


def test_verls_parquet_needs_no_settings(tmp_path, load):
    common = {"prompt": [user("1+1?")], "data_source": "sums", "ability": "math", "extra_info": {"index": 0}}
    models = [{"style": "rule", "ground_truth": "2"}, {"style": "model"}, None]
    table = pyarrow.Table.from_pylist([common | {"reward_model": model} for model in models])
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    samples = load(train=tmp_path / "a.parquet").train
    assert [sample.ground_truth for sample in samples] == ["2", None, None]
    assert samples[0].prompt == [user("1+1?")]
    assert samples[0].meta == {
        "data_source": "sums",
        "ability": "math",
        "extra_info": {"index": 0},
        "reward_model": models[0],
    }


def test_trls_and_mindspeeds_rows_need_no_settings(write, load):
    rows = [{"prompt": [user("a")], "solution": "1"}, {"prompt": "b", "labels": "2", "categories": 1}]
    assert load(train=write("a.json", json.dumps(rows))).train == [
        Sample([user("a")], None, meta={"solution": "1"}, id=1),
        Sample("b", "2", meta={"labels": "2", "categories": 1}, id=2),
    ]


@pytest.mark.parametrize("truth", [0, False, "", ["a", "b"], {"a": 1}])
def test_a_ground_truth_is_kept_as_the_data_gave_it(load, truth):
    samples = load(train=[{"prompt": "a"}, {"prompt": "b", "x": {"y": truth}}], ground_truth="x.y").train
    assert [sample.ground_truth for sample in samples] == [None, truth]


def test_texts_chats_rows_and_samples_load_from_python(load):
    samples = load(train=["a", [user("b")], {"prompt": "c"}, Sample("d", "1"), Sample("e", id="own")]).train
    assert prompts(samples) == ["a", [user("b")], "c", "d", "e"]
    assert [sample.id for sample in samples] == [1, 2, 3, 4, "own"]


def test_the_callers_rows_are_left_alone(load):
    rows = [{"prompt": "a", "x": 1}]
    load(train=rows)
    load(train=rows, map=lambda row: {"prompt": row.pop("x")})
    assert rows == [{"prompt": "a", "x": 1}]


def test_a_template_replaces_only_columns(load, caplog):
    template = r'{q} Use \boxed{} or \frac{a}{b}, {"n": {n}}, {none}{list}'
    [sample] = load(train=[{"q": "Is {n} odd?", "n": 3, "none": None, "list": ["é"]}], prompt=template).train
    assert sample.prompt == r'Is {n} odd? Use \boxed{} or \frac{a}{b}, {"n": 3}, ["é"]'
    assert sample.meta["q"] == "Is {n} odd?"
    assert not caplog.text


def test_a_templated_sample_pickles_its_text_once(load):
    [sample] = load(train=[{"text": "x" * 5000}], prompt="Sum up: {text}").train
    assert len(pickle.dumps(sample)) < 5400
    assert pickle.loads(pickle.dumps(sample)) == sample


def test_a_text_file_fills_the_column_that_the_prompt_asks_for(write, load):
    assert prompts(load(train=write("a.txt", "Up\n"), prompt="Review: {title}").train) == ["Review: Up"]


def test_chat_and_system_make_messages(load):
    system, own = {"role": "system", "content": "Be brief."}, {"role": "system", "content": "Rhyme."}
    assert prompts(load(train=["a"], chat=True).train) == [[user("a")]]
    samples = load(train=["a", [user("b")], [own, user("c")]], system="Be brief.").train
    assert prompts(samples) == [[system, user("a")], [system, user("b")], [own, user("c")]]


def test_map_rewrites_and_drops_rows(write, load):
    code = "def keep(row, prefix):\n    return {'prompt': prefix + row['Text']} if row['Label'] == '1' else None\n"
    path = write("a.csv", "Text,Label\nbad,0\ngood,1\n")
    samples = load(train=path, map=write("rows.py", code) + ":keep", map_args={"prefix": "So "}).train
    assert samples == [Sample("So good", id=2)]


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        ([{"promt": "a"}], {}, ":1: no column 'prompt', which data.prompt asks for. Did you mean promt"),
        ([{"prompt": "a"}, {"x": 1}], {}, ":2: no column 'prompt'"),
        ([{"prompt": None}], {}, ":1: the prompt should be text, .* not null"),
        ([{"prompt": [{"from": "human"}]}], {}, ":1: the prompt should be text, or messages with role and content"),
        ([{"a": 1}], {"map": lambda row: {"prompt": "a\ud83d"}}, ":1: .* unpaired surrogate"),
        ([{"prompt": "a", "answer": 1}], {"ground_truth": "anser"}, ":1: no column 'anser'.* Did you mean answer"),
        ([{"prompt": "a", "x": {"y": 1}}], {"ground_truth": "x.z"}, ":1: no column 'x.z'"),
        ([{"title": "a", "b": 1}], {"prompt": "{b} {titel}"}, ":1: no column 'titel'.* Did you mean title"),
        ([{"title": "a"}], {"prompt": "Say {text}"}, ":1: no column 'text'"),
        ([{"a": 1, "b": 2}, {"a": 1}], {"prompt": "{a} {b}"}, ":2: no column 'b'"),
        ([{"a": 1}, {"a": 1, "b": 2}], {"prompt": "{a} {b}"}, ":1: no column 'b'"),
        ([{"a": 1}], {"map": lambda row: row["b"]}, ":1: data.map raised KeyError: 'b'\n.*test_load.py"),
        ([{"a": 1}], {"map": lambda row: "a"}, ":1: data.map should return a dict or None"),
        ([{"a": 1}], {"map": lambda row: None}, ": no rows are left after data.map"),
    ],
)
def test_a_row_that_gives_no_sample_is_refused_by_line(write, load, rows, settings, message):
    with pytest.raises(UsageError, match=f"a.jsonl{message}"):
        load(train=write("a.jsonl", "\n".join(map(json.dumps, rows))), **settings)


def test_a_file_without_a_header_points_to_columns(write, load):
    with pytest.raises(UsageError, match=r"data\.columns"):
        load(train=write("a.tsv", "so good\t1\nso bad\t0\n"))


def test_several_files_are_joined_for_training_and_kept_apart_for_evaluation(write, load):
    files = [write("x/test.txt", "a"), write("y/test.txt", "b"), write("dev.txt", "c")]
    data = load(train=files, eval=[*files, {"source": files[2], "name": "again"}])
    assert prompts(data.train) == ["a", "b", "c"]
    assert len({sample.id for sample in data.train}) == 3
    named = {name: prompts(samples) for name, samples in data.eval.items()}
    assert named == {"x-test": ["a"], "y-test": ["b"], "dev": ["c"], "again": ["c"]}


def test_merge_references_keeps_each_chat_an_answer_of_its_own(load):
    blue, so = ({"role": "assistant", "content": text} for text in ("Blue.", "So."))
    why = {"role": "user", "content": "Why?"}
    rows = [{"prompt": "a", "ref": ref} for ref in ([blue], [so], [blue, why, so])]
    [sample] = load(train=rows, ground_truth="ref", merge_references=True).train
    assert sample.ground_truth == ["Blue.", "So.", [blue, why, so]]


def test_merge_references_gathers_the_rows_of_a_prompt(load):
    rows = [{"prompt": "a", "ref": "1"}, {"prompt": "b", "ref": None}, {"prompt": "a", "ref": ["2", "3"]}]
    assert load(train=rows, ground_truth="ref", merge_references=True).train == [
        Sample("a", ["1", "2", "3"], meta={"ref": ["1", "2", "3"]}, id=1),
        Sample("b", None, meta={"ref": None}, id=2),
    ]
    with pytest.raises(UsageError, match=r"data\.ground_truth"):
        load(train=rows, merge_references=True)


def test_e2e_has_its_published_numbers_of_inputs_and_references(shared_data, load):
    data = load(eval=shared_data / "e2e/devset.csv", prompt="mr", ground_truth="ref", merge_references=True)
    assert data.train == []
    assert len(data.eval["devset"]) == 547
    assert sum(len(sample.references) for sample in data.eval["devset"]) == 4672


def test_sst2_gives_a_sample_for_each_line(shared_data, load):
    path = shared_data / "sst2/train.tsv"
    samples = load(train=path, columns=["prompt", "label"]).train
    assert [f"{sample.prompt}\t{sample.meta['label']}" for sample in samples] == path.read_text("utf-8").splitlines()
