import json

import pytest

from rl4text.data.load import load_data
from rl4text.data.settings import DataSettings
from rl4text.data.splits import NO_HASHES, Splitter
from tests.compat.configs import converted

REVIEWS = [{"text": f"Film {number} was quite odd", "label": number % 2} for number in range(1000)]


@pytest.fixture
def load(tmp_path):
    """Loads a converted pool, with a file of these rows in place of each split on the hub."""

    def load_pool(id, args=None, rows=None):
        data = converted({"datapool": {"id": id, "args": args}})["data"]
        if rows:
            path = tmp_path / "rows.jsonl"
            path.write_text("".join(json.dumps(row) + "\n" for row in rows))
            data |= {key: str(path) for key in ("train", "eval") if key in data}
        loaded = load_data(settings := DataSettings.parse(data))
        return Splitter(settings, loaded.train, {}, None).split(NO_HASHES) if settings.eval_size else loaded

    return load_pool


def pairs(samples):
    return [(sample.prompt, sample.references) for sample in samples]


def test_the_dummy_pool_repeats_its_prompt(load):
    data = load("dummy_pool", {"prompt": "notes.txt {prompt}", "n_samples": 2})
    assert pairs(data.train) == pairs(*data.eval.values()) == [("notes.txt {prompt}", [])] * 2


def test_imdb_prompts_with_half_a_review_and_holds_out_a_fifth(load):
    data = load("imdb", rows=REVIEWS)
    [held_out] = data.eval.values()
    assert (len(data.train), len(held_out)) == (800, 200)
    assert ("Film 0", ["Film 0 was quite odd"]) in pairs(data.train + held_out)


def test_imdbs_seed_is_the_runs():
    assert converted({"datapool": {"id": "imdb", "args": {"seed": 42}}})["run"]["seed"] == 42


@pytest.mark.parametrize("ratio", [1, 0.5])
def test_imdb_seq2seq_completes_a_share_of_the_positive_reviews(load, ratio):
    with pytest.warns(UserWarning, match="positive reviews"):
        data = load("imdb_seq2seq", {"positive_ratio": ratio}, REVIEWS)
    assert len(data.train) == pytest.approx(400 * ratio, rel=0.1)
    assert all(int(sample.prompt.removeprefix("Film ")) % 2 for sample in data.train)
    assert data.train[0].references == ["was quite odd"]


@pytest.mark.parametrize(
    ("args", "prompt"),
    [
        ({}, "summarize: dog ball "),
        ({"prefix": "use: ", "concept_separator_token": ", ", "concept_end_token": "."}, "use: dog, ball."),
    ],
)
def test_commongen_lists_the_concepts(load, args, prompt):
    data = load("commongen", args, [{"concept_set_idx": 0, "concepts": ["dog", "ball"], "target": "A dog has a ball."}])
    assert pairs(data.train) == [(prompt, ["A dog has a ball."])]


def test_cnn_daily_mail_wraps_the_cut_article(load):
    args = {"prompt_prefix": "Sum up: ", "prompt_suffix": " TL;DR:", "truncate_article": 2}
    data = load("cnn_daily_mail", args, [{"id": "a1", "article": "Rain fell all day", "highlights": "Wet"}])
    assert pairs(data.train) == [("Sum up: Rain fell TL;DR:", ["Wet"])]


def test_cnn_daily_mails_max_size_cuts_the_split():
    data = converted({"datapool": {"id": "cnn_daily_mail", "args": {"max_size": 500}}})["data"]
    assert data["eval"] == {"source": "hf:abisee/cnn_dailymail", "subset": "3.0.0", "split": "validation[:500]"}


def test_iwslt_goes_from_english_to_german(load):
    with pytest.warns(UserWarning, match="loading script"):
        data = load("iwslt2017en_de", {"prompt_prefix": "In German: "}, [{"translation": {"de": "Ja.", "en": "Yes."}}])
    assert pairs(data.train) == [("In German: Yes.", ["Ja."])]


def test_narrative_qa_is_lower_cased_and_merged_by_prompt(load, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    with pytest.warns(UserWarning, match="save UnifiedQA's"):
        converted({"datapool": {"id": "narrative_qa"}})

    (tmp_path / "narrative_qa").mkdir()
    for name in ("train.tsv", "val.tsv"):
        (tmp_path / "narrative_qa" / name).write_text("Who? \\n A Tale\tTom \nWhy?\tLove\nWho? \\n A Tale\tThe Cat\n")
    data = load("narrative_qa")
    assert (
        pairs(data.train) == pairs(*data.eval.values()) == [("who? \\n a tale", ["tom", "the cat"]), ("why?", ["love"])]
    )
