import io
import json
import re
from types import SimpleNamespace

import pytest
import torch
from rich.cells import cell_len

from rl4text.experiment.commands.export import _announce
from rl4text.experiment.evaluation.against_start import against_start
from rl4text.experiment.evaluation.standard_error import Figure, mean_and_error
from rl4text.experiment.folder.run_folder import RunFolder
from rl4text.experiment.run import monitor
from rl4text.experiment.run.monitor import Monitor
from rl4text.experiment.run.progress import RunProgress, is_running
from rl4text.models.rollouts import Rollouts
from rl4text.training.batches import Batch
from rl4text.training.summary import Clock
from rl4text.types import Completion, Sample, Score


def table(errors):
    """The first row of the table, by its headings."""
    heading, row = re.search(r"^( *step .*)\n(.*)", errors, re.M).groups()
    return dict(zip(re.findall(r"cut off|teacher KL|\S+", heading), row.split(), strict=True))


def batch_of(prompt, text):
    one = torch.ones(1, 1)
    rollouts = Rollouts(
        completions=[Completion(Sample(prompt), text)],
        scores=[Score(1.0)],
        prompt_ids=[[0]],
        group_B=torch.tensor([0]),
        token_ids_BT=one.long(),
        trained_BT=one.bool(),
        rewards_BT=one,
        logp_BT=one,
    )
    return Batch(rollouts, rollouts, [{}], {}, Clock(sample=0))


def test_a_run_shows_its_metrics_its_errors_and_a_completion(project):
    status, _, errors = project.run("train", project.config)
    start, first, *_, last = project.read("metrics.jsonl")
    row, shown = project.read("rollouts/1.jsonl")[0], table(errors)

    assert status == 0 and list(shown)[:2] == ["step", "reward"] and "loss" not in shown
    assert float(shown["entropy"]) == pytest.approx(first["entropy"], abs=1e-3)
    assert float(shown["length"]) == pytest.approx(first["length/mean"], abs=0.06)
    assert float(shown["cut off"][:-1]) == pytest.approx(100 * first["length/unfinished"], abs=0.6)
    assert int(shown["tokens/s"].replace(",", "")) == round(first["time/tokens_per_second"])
    assert errors.count("Prompt:") == 1 and f"  | {row['input']}\n" in errors and f"  | {row['output']}\n" in errors
    assert re.search(r"0/4  held-out reward [\d.]+ ± [\d.]+\n", errors)
    assert re.search(r"4/4  held-out reward [\d.]+ ± [\d.]+, .* the start\n", errors)
    assert RunProgress.read(project.out) == RunProgress(4, is_finished=True) and not is_running(project.out)

    status, output, errors = project.run("eval", project.out)
    value, error = re.search(r"length/mean +([\d.]+) ± ([\d.]+)\n", errors).groups()
    assert float(value) == pytest.approx(last["eval/length/mean"], abs=0.06)
    assert float(error) == pytest.approx(json.loads(output)["eval/length/mean/stderr"], abs=0.06)

    project.run("export", project.out, "made")
    card = (project.folder.parent / "made/README.md").read_text()
    assert f"| `length/mean` | {Figure.of(start, 'eval/length/mean')} | " in card
    assert "± is the standard error" in card and re.search("this model is .* the start", card)


def test_a_supervised_run_shows_its_loss_and_no_completion(project):
    status, _, errors = project.run("train", project.config, "algorithm.id=sft", "rewards=[]", "run.iterations=1")
    assert status == 0 and list(table(errors)) == ["step", "loss", "length", "cut off", "tokens/s", "left"]
    assert "Completion" not in errors and re.search(r"held-out loss [\d.]+ ± [\d.]+", errors)


@pytest.mark.parametrize("value", [0.0, -0.5, -123.456, 98765.4, -3e30, float("inf"), float("nan")])
def test_the_widest_table_fits_80_columns(tmp_path, capsys, value):
    metrics = dict.fromkeys(monitor._COLUMNS, value) | {"length/unfinished": 1, "time/iteration": 1}
    Monitor(RunFolder(tmp_path), 9_998, 10_000).show({"step": 9_999, **metrics})
    heading, row = capsys.readouterr().err.splitlines()
    assert len(heading) == len(row) <= 80 and "teacher KL" in heading


def test_a_column_stays_when_an_iteration_lacks_its_value(tmp_path, capsys):
    shown = Monitor(RunFolder(tmp_path), 0, 2)
    for step, reward in (1, 0.5), (2, None):
        shown.show({"step": step, "reward/mean": reward, "loss": 1.0, "time/iteration": 1})
    assert [line.split()[1] for line in capsys.readouterr().err.splitlines()] == ["reward", "0.500", "-"]


@pytest.mark.parametrize("text", ["\x1b[2J\x9b1m\r\x07[bold]a[/] :smile:\n::error::b\u202e\ud83d", "漢字" * 9000, ""])
def test_a_completion_stays_text_behind_its_margin(tmp_path, monkeypatch, text):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr("sys.stderr", terminal)
    shown = Monitor(RunFolder(tmp_path), 0, 2)
    shown.after_sampling(batch_of(text, text))
    shown.show({"step": 1})

    lines = terminal.getvalue().strip("\n").split("\n")
    assert [line for line in lines if not line.startswith("  |")] == ["  Prompt:", "  Completion (reward 1):"]
    assert all(line.isprintable() and cell_len(line) <= 80 for line in lines) and len(lines) < 16
    assert ("[bold]a[/] :smile:" in text) == (r"\x1b[2J\x9b1m\r\x07[bold]a[/] :smile:\n" in lines[1])


def test_completions_are_some_iterations_apart(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(monitor, "SECONDS_BETWEEN_COMPLETIONS", 0)
    shown = Monitor(RunFolder(tmp_path), 0, 25)
    for step in range(1, 26):
        shown.after_sampling(batch_of("?", f"answer {step}"))
        shown.show({"step": step})
    assert re.findall(r"answer (\d+)", capsys.readouterr().err) == ["1", "11", "21"]


def test_a_figure_is_rounded_to_its_error():
    figures = [(0.49312, 0.03149), (1234.5, 123.4), (0.69314, 1e-9), (0.0, 0.0), (0.49312, None)]
    assert [str(Figure(*each)) for each in figures] == ["0.493 ± 0.031", "1234 ± 123", "0.6931 ± 0", "0 ± 0", "0.4931"]


def evaluated(step, name, value, error):
    return {"step": step, f"eval/{name}": value, f"eval/{name}/stderr": error}


@pytest.mark.parametrize(
    ("name", "value", "word"),
    [
        ("reward", 1.51, "better"),
        ("reward", 1.49, "within"),
        ("reward", 0.51, "within"),
        ("reward", 0.49, "worse"),
        ("loss", 0.49, "better"),
        ("loss", 1.51, "worse"),
    ],
)
def test_a_step_is_better_only_beyond_the_error_of_the_difference(tmp_path, name, value, word):
    # Errors of 0.3 and 0.4 give the difference one of 0.5.
    verdicts = against_start(RunFolder(tmp_path), evaluated(0, name, 1, 0.3), evaluated(5, name, value, 0.4))
    assert verdicts[name].startswith(word)


def test_there_is_no_verdict_without_errors_or_across_a_change(tmp_path):
    folder, first, now = RunFolder(tmp_path), evaluated(0, "reward", 0, 0.1), evaluated(5, "reward", 9, 0.1)
    assert against_start(folder, {"step": 0, "eval/reward": 0}, now) == against_start(folder, {}, now) == {}
    folder.append("changes.jsonl", {"step": 2, "evaluated_until": 2})
    assert against_start(folder, first, now) == {}


@pytest.mark.parametrize(
    ("start", "later", "word"),
    [
        ([1, 1, 0, 0], [1, 1, None, None], "within"),
        ([1, 1, 0, 0], [1.001, 1, None, None], "within"),
        ([1, 1, None, None], [1, 1, 0, 0], "within"),
        ([1, 1, 0, 0], [2, 2, None, None], "better"),
        ([1, 1, 0, 0], [0.5, 0.5, None, None], "worse"),
    ],
)
def test_the_verdict_is_by_the_rows_that_both_steps_scored(tmp_path, start, later, word):
    (tmp_path / "evaluations").mkdir()
    lines = []
    for step, scores in (0, start), (5, later):
        (tmp_path / f"evaluations/{step}.jsonl").write_text("".join(json.dumps({"score": x}) + "\n" for x in scores))
        lines.append({"step": step, **mean_and_error("eval/reward", scores, range(4))})
    assert against_start(RunFolder(tmp_path), *lines)["reward"].startswith(word)


@pytest.mark.parametrize("is_closed", [False, True], ids=["ascii", "closed"])
def test_a_log_file_that_refuses_a_line_does_not_end_the_run(tmp_path, monkeypatch, is_closed):
    with (tmp_path / "log").open("w", encoding="ascii") as log:
        monkeypatch.setattr("sys.stderr", log)
        if is_closed:
            log.close()
        shown = Monitor(RunFolder(tmp_path), 0, 2)
        shown.after_sampling(batch_of("?", "漢字"))
        shown.show(evaluated(1, "reward", 0.5, 0.1) | {"time/iteration": 1})
        monkeypatch.undo()
    assert RunProgress.read(tmp_path).seconds_left is not None


def test_export_names_the_figure_that_both_steps_have(tmp_path, capsys):
    folder = RunFolder(tmp_path)
    for line in evaluated(0, "loss", 2, 0.1), evaluated(2, "loss", 1, 0.1), evaluated(4, "reward", 1, 0.1):
        folder.record(line)
    _announce(SimpleNamespace(folder=folder), 2, "2")
    assert "It is better than the start, whose eval/loss was 2.00 ± 0.10." in capsys.readouterr().err
