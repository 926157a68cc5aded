import csv
import json
import subprocess
import sys

import pytest

from rl4text.experiment.commands import score_file


def score(project, *arguments):
    status, output, errors = project.run("score", *arguments)
    return status, [json.loads(line) for line in output.splitlines()], errors


def test_our_own_rollouts_get_the_scores_that_they_had(project):
    project.add_code("def sized(completions, answer): return [len(c) - len(a) for c, a in zip(completions, answer)]")
    project.train("run.iterations=1", f"rewards={project.folder}/mine.py:sized", "sampling.top_k=1")
    status, rows, _ = score(project, project.out / "rollouts/1.jsonl", "--reward", f"{project.folder}/mine.py:sized")
    assert status == 0
    assert [row["score"] for row in rows] == [row["score"] for row in project.read("rollouts/1.jsonl")]


def test_verls_dumps_with_verls_function_and_failures_in_place(project):
    project.add_code(
        "print('loading')\n"
        "def compute_score(data_source, solution_str, ground_truth, extra_info=None, scale=1):\n"
        "    print('scoring')\n"
        "    return {'score': scale * (int(solution_str) == int(ground_truth)), 'source': data_source}\n"
    )
    dump = [
        {"input": "user\n1+1\nassistant\n", "output": text, "gts": "2", "score": 0, "step": 1, "data_source": "sums"}
        for text in "2x3"
    ]
    project.write_rows(dump, "dump.jsonl")
    status, rows, errors = score(
        project,
        project.folder / "dump.jsonl",
        "--reward",
        f"{project.folder}/mine.py:compute_score",
        "--arg",
        "scale=5",
    )
    assert status == 0
    assert [row["score"] for row in rows] == [5, None, 0]
    assert rows[0] == {"score": 5, "error": None, "extras": {"source": "sums"}}
    assert "ValueError" in rows[1]["error"] and "failed on 1 of 3" in errors


def test_a_table_gives_the_completions_that_json_lines_give(project):
    project.add_code("def shown(prompt, ground_truth, finished, state): return {'score': 0, 'got': repr(locals())}")
    chat = [{"role": "user", "content": "Hi"}]
    dump = [
        {"input": chat, "output": "a", "gts": "1", "finished": False, "state": {"n": 1}},
        {"input": "Hi", "output": "", "gts": None, "finished": True, "state": None},
    ]
    project.write_rows(dump, "dump.jsonl")
    with (project.folder / "dump.csv").open("w") as file:
        csv.writer(file).writerows([dump[0], *(row.values() for row in dump)])
    options = ("--reward", f"{project.folder}/mine.py:shown", "--workers", 0)
    lines, table = (score(project, project.folder / name, *options)[1] for name in ("dump.jsonl", "dump.csv"))
    assert table == lines
    assert "'finished': False" in table[0]["extras"]["got"]


@pytest.mark.parametrize(("scope", "size"), [("group", 3), ("iteration", 12)])
def test_no_chunk_ends_inside_a_scope(project, monkeypatch, scope, size):
    monkeypatch.setattr(score_file, "CHUNK", 4)
    project.add_code(
        "from rl4text.rewards import Reward\n"
        f"class Size(Reward):\n    scope = {scope!r}\n    def __call__(self, rows): return [len(rows)] * len(rows)\n"
    )
    project.write_rows([{"input": str(row // 3), "output": "", "step": row // 12} for row in range(24)], "dump.jsonl")
    _, rows, _ = score(
        project, project.folder / "dump.jsonl", "--reward", f"{project.folder}/mine.py:Size", "--workers", 0
    )
    assert [row["score"] for row in rows] == [size] * 24


def test_a_ground_truth_that_comes_only_late_in_the_file_counts(project, monkeypatch):
    monkeypatch.setattr(score_file, "CHUNK", 2)
    project.write_rows([{"output": "A: 4"}] * 5 + [{"output": "A: 4", "gts": 4}], "dump.jsonl")
    _, rows, _ = score(project, project.folder / "dump.jsonl", "--reward", "math", "--arg", "marker=A:", "--workers", 0)
    assert [row["score"] for row in rows] == [None] * 5 + [1]


@pytest.mark.parametrize(
    ("row", "arguments", "message"),
    [
        ({"output": "4"}, ["--reward", "math"], "math needs a ground truth"),
        ({"response": "4"}, ["--reward", "length"], "dump.jsonl:1: a row needs the completion's text as `output`"),
        ({"output": "4"}, ["--reward", "nowhere.py:f"], "nowhere.py"),
        ({"output": "4"}, ["--reward", "length", "--arg", "unit"], "should be key=value"),
        ({"output": "4"}, ["--reward", "length", "--timeout", "0"], "timeout should be greater than 0"),
    ],
)
def test_a_mistake_exits_2(project, row, arguments, message):
    project.write_rows([row], "dump.jsonl")
    status, rows, errors = score(project, project.folder / "dump.jsonl", *arguments)
    assert (status, rows) == (2, [])
    assert message in errors


def test_results_come_while_the_input_is_still_open():
    command = [sys.executable, "-m", "rl4text", "score", "-", "--reward", "length"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        process.stdin.write('{"output": "a b"}\n' * (score_file.CHUNK + 1))
        process.stdin.flush()
        assert json.loads(process.stdout.readline())["score"] == 2
        process.stdin.close()
        assert len(process.stdout.readlines()) == score_file.CHUNK
    assert process.returncode == 0
