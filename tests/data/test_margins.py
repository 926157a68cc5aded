import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rl4text import UsageError
from rl4text.data.sources.files import read_rows
from tests.data.test_files import table, values


def test_a_code_fence_around_a_table_is_no_row(tmp_path):
    (tmp_path / "a.csv").write_text("```csv\nprompt\nThe film was\n```\n")
    assert [row.values for row in read_rows(tmp_path / "a.csv", expected=["prompt"])] == [{"prompt": "The film was"}]


def test_a_first_row_that_may_be_a_title_is_refused_by_its_line(write):
    with pytest.raises(UsageError, match=r"a\.tsv:1: 'Reviews' looks like a title"):
        values(write("a.tsv", "Reviews\t\n\t\nfine\t1\ndull\t0\n"), columns=["prompt", "label"])


@pytest.mark.parametrize(
    ("row", "problem"), [("Total,Summe", "'Total' looks like a total"), ("en,de", "this row repeats the header")]
)
def test_a_row_that_may_be_a_total_or_a_header_is_refused_unless_the_user_says_so(write, load, row, problem):
    path = write("a.csv", f"en,de\nTotal,Summe\n{row}\n")
    with pytest.raises(UsageError, match=rf"a\.csv:3: {problem}"):
        load(train=path, prompt="en")
    assert len(load(train=path, prompt="en", strict=False).train) == 2


def test_a_first_line_that_names_the_prompt_is_the_header(write, load):
    path = write("a.csv", 'question,answer\nWhy?,So\nQuestion,id\n"Name them:\nid;question;answer",3\n')
    samples = load(train=path, prompt="question", ground_truth="answer").train
    expected = [("Why?", "So"), ("Question", "id"), ("Name them:\nid;question;answer", "3")]
    assert [(sample.prompt, sample.ground_truth) for sample in samples] == expected


def test_a_row_below_the_header_does_not_stand_in_for_a_missing_column(write, load):
    with pytest.raises(UsageError, match=r"a\.csv:2: no column 'prompt'.*word, rank"):
        load(train=write("a.csv", "word,rank\nquick,1\nprompt,2\nslow,3\n"))


def test_skipped_text_is_warned_of(write, caplog):
    rows = values(write("a.csv", "Reviews, 2024\nprompt,x\na,1\nprompt,x\n"), expected=["prompt"])
    assert [row["prompt"] for row in rows] == ["a", "prompt"]
    assert "a.csv:2: this line is read as the header" in caplog.text


def test_a_header_of_20000_columns_is_read_and_not_listed_in_a_message(write, load):
    names = [f"C{index}" for index in range(20_000)]
    path = write("a.csv", f"Prompt,{','.join(names)}\na,{','.join(names)}\n")
    assert load(train=path).train[0].meta == {name.lower(): name for name in names}
    with pytest.raises(UsageError, match="no column 'question'") as refusal:
        load(train=path, prompt="question")
    assert len(str(refusal.value)) < 1000


words = st.sampled_from(
    ["prompt", "Prompt", "id", "labels", "answer", "Total", "sep=;", "```", "a;prompt", "x\nprompt"]
)


@settings(max_examples=60, derandomize=True)
@given(st.lists(st.tuples(words, words), min_size=1, max_size=25), st.sampled_from(",;|"))
def test_no_row_is_lost_for_what_it_says(tmp_path_factory, pairs, delimiter):
    rows = [{"prompt": prompt, "answer": answer} for prompt, answer in pairs]
    path = tmp_path_factory.mktemp("words") / "a.csv"
    path.write_text(table(rows, delimiter=delimiter))
    assert values(path, expected=["prompt", "id", "labels"]) == rows


def test_a_title_as_wide_as_a_header_that_names_two_columns_is_skipped(load, write, caplog):
    [sample] = load(train=write("a.csv", "Exported,2024\nprompt,answer\nUp,1\n"), ground_truth="answer").train
    assert (sample.prompt, sample.ground_truth) == ("Up", "1")
    assert "a.csv:2: this line is read as the header" in caplog.text
