import contextlib
import csv
import io
import json
import subprocess
import sys
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rl4text.data.sources.files import read_rows
from rl4text.errors import UsageError

CLEAN = [
    {"prompt": 'Say "café", twice', "answer": "007", "topic": "NA"},
    {"prompt": "Ten cubed; go", "answer": "1e3", "topic": "math"},
]
BODY = '"Say ""café"", twice",007,NA\nTen cubed; go,1e3,math\n'
CSV = "prompt,answer,topic\n" + BODY
TSV = 'prompt\tanswer\ttopic\nSay "café", twice\t007\tNA\nTen cubed; go\t1e3\tmath\n'
JSONL = "".join(json.dumps(row) + "\n" for row in CLEAN)
SEMICOLONS = 'prompt;answer;topic\n"Say ""café"", twice";007;NA\n"Ten cubed; go";1e3;math\n'


def values(path, **options):
    return [row.values for row in read_rows(path, **options)]


def table(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([rows[0], *(row.values() for row in rows)])
    return text.getvalue()


SAVED = {
    "clean.csv": CSV,
    "bom.csv": "\ufeff" + CSV,
    "crlf.csv": CSV.replace("\n", "\r\n"),
    "cr.csv": CSV.replace("\n", "\r"),
    "capitals.CSV": CSV.rstrip(),
    "semicolons.csv": SEMICOLONS,
    "sep-line.csv": "sep=;\n" + SEMICOLONS,
    "tabs.csv": table(CLEAN, delimiter="\t"),
    "header-case.csv": "Prompt ,ANSWER,Topic\n" + BODY,
    "empty-rows.csv": "\n" * 30 + CSV.replace("NA\n", "NA\n,,\n  \n") + ",,\n",
    "title.csv": "My prompts,,\n,,\n" + CSV,
    "title-with-commas.csv": "Prompts, answers, topics\n" + SEMICOLONS,
    "trailing-delimiters.csv": CSV.replace("\n", ",\n"),
    "padded.csv": 'prompt, answer, topic\n"Say ""café"", twice", 007, NA\nTen cubed; go, 1e3, math\n',
    "pandas.csv": ',prompt,answer,topic\n0,"Say ""café"", twice",007,NA\n1,Ten cubed; go,1e3,math\n',
    "clean.tsv": TSV,
    "title.tsv": "My prompts\n" + TSV,
    "spreadsheet.tsv": table(CLEAN, delimiter="\t"),
    "all-quoted.tsv": table(CLEAN, delimiter="\t", quoting=csv.QUOTE_ALL),
    "commas.tsv": CSV,
    "clean.jsonl": JSONL,
    "windows.jsonl": "\ufeff" + JSONL.replace("\n", "\r\n\r\n"),
    "clean.json": json.dumps(CLEAN, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": CLEAN}),
    "lines.json": JSONL,
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_reads_like_a_clean_one(write, name):
    assert values(write(name, SAVED[name]), expected=["prompt"]) == CLEAN


MISTAKES = [
    ("a.csv", "prompt,answer\na,1\nb,2,3\n", "a.csv:3: this row has 3 fields .* header on line 1 has 2"),
    ("a.csv", 'prompt,answer\n"a\nb",1\nc\n', "a.csv:4: this row has 1 field "),
    ("a.csv", "prompt\nWell, no\n", "a.csv:2: this row has 2 fields separated by ','.* in quotes"),
    ("a.csv", "Title\nx,y\n1,2\n", "a.csv:2: .* If line 1 is a title"),
    ("a.csv", 'prompt,answer\na,1\n"b,2\nc,3\n', "a.csv:3: a quoted field is not closed"),
    ("a.csv", "prompt,x,x\na,1,2\n", "a.csv:1: the header has 'x' twice"),
    ("a.csv", "prompt,,x\na,1,2\n", "a.csv:2: field 2 has no name"),
    ("a.csv", "prompt\n", "a.csv: the file has no rows"),
    ("a.csv", "prompt\na\ncafé\n".encode("cp1252"), "a.csv:3: .* not UTF-8"),
    ("a.txt", b"fine\n" * 5000 + b"\xff\n", "a.txt:5001: .* not UTF-8"),
    ("a.tsv", "prompt\na\n".encode("utf-16"), "a.tsv:1: .* UTF-16"),
    ("a.tsv", 'prompt\tx\n"a\t1\nb\t2\t3\n', "a.tsv:3: this row has 3 fields"),
    ("a.jsonl", '{"prompt": "a"}\n\n{"prompt": \n', "a.jsonl:3: not valid JSON"),
    ("a.jsonl", "[1, 2]\n", "a.jsonl:1: a row should be like"),
    ("a.jsonl", "[" * 100_000, "a.jsonl:1: not valid JSON: recursion limit"),
    ("a.jsonl", "9" * 5000, "a.jsonl:1: not valid JSON: number out of range"),
    ("a.jsonl", '"half an emoji: \\ud83d"', "a.jsonl:1: not valid JSON: .* escape"),
    ("a.json", '[\n{"prompt": "a"},\n{oops}\n]', "a.json:3: not valid JSON"),
    ("a.json", '{"train": [{"a": 1}], "test": [{"a": 2}]}', "a.json:1: .* one list of rows"),
    ("a.json", '["a", 3]', "a.json, row 2: a row should be like"),
    ("a.parquet", "prompt\na\n", "a.parquet: not a readable Parquet file"),
    ("a.xlsx", "", "a.xlsx: unknown kind of file.* .csv"),
    *((f"a.{kind}", "", f"a.{kind}: the file has no rows") for kind in ("csv", "tsv", "txt", "json", "jsonl")),
]


@pytest.mark.parametrize(("name", "content", "message"), MISTAKES, ids=[message for *_, message in MISTAKES])
def test_a_mistake_is_refused_with_its_file_line_and_cause(write, name, content, message):
    with pytest.raises(UsageError, match=message):
        values(write(name, content), expected=["prompt"])


def test_a_missing_file_or_a_folder_is_refused(tmp_path):
    with pytest.raises(UsageError, match=r"a\.csv: no such file"):
        values(tmp_path / "a.csv")
    with pytest.raises(UsageError, match="is a folder"):
        values(tmp_path)


@pytest.mark.parametrize(("name", "piece"), [("a.jsonl", "x"), ("a.csv", "x" * 999 + "\n")], ids=["line", "field"])
def test_an_oversize_row_is_refused_with_the_limit(write, name, piece):
    path = write(name, '"prompt"\n"' + piece * (16_001_000 // len(piece)) + '"\n')
    with pytest.raises(UsageError, match=f"{name}:2: .* 16,000,000 characters"):
        values(path)


def test_a_json_file_may_be_long_but_no_row_in_it(write, monkeypatch):
    monkeypatch.setattr("rl4text.data.sources.files.MAX_ROW_LENGTH", 100)
    rows = [{"prompt": "é" * 80}] * 2000
    assert values(write("a.json", json.dumps(rows))) == rows
    with pytest.raises(UsageError, match=r"a\.json, row 2001: this row is over the limit"):
        values(write("a.json", json.dumps([*rows, {"prompt": "a", "notes": [0] * 100}])))


def test_a_one_column_csv_is_read_whole(write):
    path = write("a.csv", "prompt\nhappy people; pep | pop\n")
    assert values(path) == [{"prompt": "happy people; pep | pop"}]


def test_a_field_of_200_kb_is_read_whole(write):
    assert values(write("a.csv", f"prompt,x\n{'a' * 200_000},1\n")) == [{"prompt": "a" * 200_000, "x": "1"}]


@pytest.mark.parametrize("header", ["prompt\tlabel\n", ""])
def test_bare_quotes_in_a_tsv_are_text(write, header):
    texts = ['"Opens, here', "plain", 'closes"', '"All of it"', '"Hi" she said']
    path = write("a.tsv", header + "".join(f"{text}\t1\n" for text in texts))
    assert [row["prompt"] for row in values(path, columns=[] if header else ["prompt", "label"])] == texts


def test_a_spreadsheets_tsv_may_hold_line_breaks(write):
    rows = [{"prompt": "a\nb\tc", "x": "1"}]
    assert values(write("a.tsv", table(rows, delimiter="\t"))) == rows


@pytest.mark.parametrize("content", [BODY, CSV, SEMICOLONS.partition("\n")[2]])
def test_columns_names_the_fields_of_a_file_without_a_header(write, content):
    assert values(write("a.csv", content), columns=["prompt", "answer", "topic"]) == CLEAN


def test_a_trailing_tab_does_not_make_a_comma_the_delimiter(write):
    assert values(write("a.tsv", "good, very\t1\t\n"), columns=["a", "b"]) == [{"a": "good, very", "b": "1"}]


def test_a_cell_that_spells_a_column_is_not_taken_for_the_header(write):
    path = write("a.csv", "prompt,x\nid,labels\nprompt,1\n")
    assert [row["prompt"] for row in values(path, expected=["prompt", "id", "labels"])] == ["id", "prompt"]


def test_a_header_keeps_its_case_for_a_caller_who_uses_it(write):
    assert values(write("a.csv", "Prompt,Topic\na,b\n"), expected=["Prompt"]) == [{"Prompt": "a", "Topic": "b"}]


def test_a_text_file_has_a_prompt_on_each_line(write):
    rows = read_rows(write("a.txt", '\ufeffa, "b" \r\n\r\n  c\u2028d'))
    assert [(row.line, row.values) for row in rows] == [(1, {"prompt": 'a, "b"'}), (3, {"prompt": "  c\u2028d"})]


def test_rows_know_the_line_on_which_they_start(write):
    path = write("a.csv", 'Title\nprompt\n"a\r\nb"\n\nc\n')
    rows = read_rows(path, expected=["prompt"])
    assert [(row.where, row.values["prompt"]) for row in rows] == [(f"{path}:3", "a\nb"), (f"{path}:6", "c")]


@pytest.mark.parametrize(("name", "line"), [("a.jsonl", '"{}"\n'), ("a.csv", "{}\n"), ("a.tsv", "{}\n")])
def test_long_files_are_streamed(write, name, line):
    path = write(name, line.format("prompt") + line.format("x" * 2000) * 2000)
    tracemalloc.start()
    try:
        assert sum(1 for _ in read_rows(path)) >= 2000
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()


def test_a_dash_reads_json_lines_from_standard_input():
    code = "from rl4text.data.sources.files import read_rows; print([(r.where, r.values) for r in read_rows('-')])"
    result = subprocess.run([sys.executable, "-c", code], input='\n{"output": "a"}\n', text=True, capture_output=True)
    assert result.stdout == "[('<stdin>:2', {'output': 'a'})]\n"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("generated")


cells = st.text(st.sampled_from('ab7é中 ,;|"\t\n\\'), max_size=8)
tables = st.lists(
    st.builds(lambda a, b: {"prompt": a, "x": b}, cells.filter(str.strip), cells), min_size=1, max_size=25
)


@given(
    tables,
    st.sampled_from(",;\t|"),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_whatever_csv_writes_is_read_back(folder, rows, delimiter, ending, quoting):
    text = table(rows, delimiter=delimiter, lineterminator=ending, quoting=quoting)
    (folder / "a.csv").write_bytes(text.encode("utf-8-sig"))
    assert values(folder / "a.csv", expected=["prompt"]) == rows


@given(st.lists(st.dictionaries(st.text(), st.text() | st.integers() | st.none()), min_size=1), st.booleans())
def test_whatever_json_writes_is_read_back(folder, rows, escaped):
    (folder / "a.jsonl").write_bytes("\n".join(json.dumps(row, ensure_ascii=escaped) for row in rows).encode())
    (folder / "a.json").write_bytes(json.dumps(rows, ensure_ascii=escaped, indent=1).encode())
    assert values(folder / "a.jsonl") == values(folder / "a.json") == rows


scraps = st.sampled_from([b"prompt", b"sep=;", b"\xff", b"\xef\xbb\xbf", *(bytes([c]) for c in b'a1 ,;\t"\n\r{}[]:\0')])


@pytest.mark.parametrize("kind", ["csv", "tsv", "txt", "json", "jsonl"])
@given(st.lists(scraps, max_size=30).map(b"".join), st.sampled_from([(), ("a",), ("prompt", "a")]))
def test_any_bytes_give_rows_or_a_usage_error(folder, kind, content, columns):
    (folder / f"a.{kind}").write_bytes(content)
    with contextlib.suppress(UsageError):
        assert values(folder / f"a.{kind}", columns=columns, expected=["prompt"])
