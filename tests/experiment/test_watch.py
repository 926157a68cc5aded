import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock

from rl4text.errors import UsageError
from rl4text.experiment.report import dumps, watch, write_report
from rl4text.experiment.report.page import Report
from rl4text.experiment.report.watch import watch_report
from rl4text.experiment.run.progress import RunProgress
from tests.experiment import test_report
from tests.experiment.test_report import make_run, row, run_of, visible, write_lines

browser = test_report.browser
RELOADS = '<html lang="en" data-reloads>'


class Training:
    """Writes a run's files as training does, while holding its lock."""

    def __init__(self, folder, total=3):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.total, self.lock = folder, total, FileLock(folder / ".lock")
        self.lock.acquire()

    def step(self, step, output="text"):
        write_lines(self.folder / f"rollouts/{step}.jsonl", [row("prompt", f"{output} {step}", step)])
        with (self.folder / "metrics.jsonl").open("a") as file:
            file.write(json.dumps({"step": step, "reward/mean": step}) + "\n")
        RunProgress(self.total, seconds_left=150).write(self.folder)

    def finish(self):
        RunProgress(self.total, is_finished=True).write(self.folder)
        self.lock.release()


def pages_while(monkeypatch, folder, *events):
    """Watches with one event in place of each pause, and returns the page before each and the page that is left."""
    pages, events, file = [], iter(events), folder / "report.html"

    def pause(_seconds):
        pages.append(file.read_text() if file.exists() else None)
        next(events)()

    monkeypatch.setattr(watch, "sleep", pause)
    assert list(watch_report([folder])) == [file] and next(events, None) is None
    return [*pages, file.read_text()]


def test_a_run_is_followed_from_before_its_folder_to_its_end(tmp_path, monkeypatch):
    folder, runs = tmp_path / "run", []

    def half_a_line():
        runs[0].step(1)
        with (folder / "metrics.jsonl").open("a") as file:
            file.write('{"step": 2, "rew')

    def the_rest():
        with (folder / "metrics.jsonl").open("a") as file:
            file.write('ard/mean": 2}\n')
        runs[0].step(3)
        runs[0].finish()

    events = lambda: runs.append(Training(folder)), half_a_line, the_rest
    absent, loading, first, last = pages_while(monkeypatch, folder, *events)
    assert absent is None and "no step yet" in loading and "With data.eval" not in loading
    assert RELOADS in first and "<b>Running</b>" in first and "step 1 of 3, about 2.5 min left<" in first
    assert RELOADS not in last and "<b>Finished</b>" in last and "step 3 of 3<" in last and "text 3" in last


def test_a_killed_run_is_stopped_and_its_resume_forgets_the_repeated_steps(tmp_path, monkeypatch):
    run = Training(tmp_path)
    run.step(1, "kept")
    run.step(2, "lost")
    run.lock.release()

    def resume():
        run.lock.acquire()
        write_lines(tmp_path / "metrics.jsonl", [{"step": 1}])
        run.step(2, "repeated")

    stopped, resumed, killed = pages_while(monkeypatch, tmp_path, resume, run.lock.release)
    assert "<b>Stopped</b>" in stopped and "step 2 of 3<" in stopped and "lost 2" in stopped
    assert "kept 1" in resumed and "repeated 2" in resumed and "lost 2" not in resumed
    assert "<b>Stopped</b>" in killed and RELOADS not in killed


def test_a_sweep_is_followed_from_one_run_to_the_next(tmp_path, monkeypatch):
    runs = [Training(tmp_path / "seed-0")]
    runs[0].step(1)

    def start_next():
        monkeypatch.setattr(watch, "START_SECONDS", -60)
        runs.append(Training(tmp_path / "seed-1"))
        runs[1].step(1, "second")

    *_, last = pages_while(monkeypatch, tmp_path, runs[0].finish, start_next, lambda: runs[1].finish())
    assert "2 runs compared" in last and "second 1" in last


def test_a_folder_in_which_no_run_starts_is_refused_and_not_made(tmp_path, monkeypatch):
    monkeypatch.setattr(watch, "START_SECONDS", 0)
    with pytest.raises(UsageError, match="not a run's folder"):
        list(watch_report([tmp_path / "typo"]))
    assert not (tmp_path / "typo").exists()


def test_a_refresh_reads_only_the_new_dumps(tmp_path, monkeypatch):
    report = Report([run_of(tmp_path, *[[row("a", "b", step)] for step in range(20)])])
    report.read()
    read, plain = [], dumps.read_json_lines
    monkeypatch.setattr(dumps, "read_json_lines", lambda file: read.append(file.name) or plain(file))
    assert not report.read()
    Training(tmp_path).step(21)
    assert report.read() and read == ["21.jsonl"] and report.runs[0].training.examples.count == 21


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_a_page_that_no_longer_reloads(tmp_path, number):
    run = Training(tmp_path)
    run.step(1)
    restore = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"  # A background job ignores it.
    code = f"{restore}; import sys, rl4text.cli; sys.exit(rl4text.cli.main())"
    with subprocess.Popen([sys.executable, "-c", code, "report", tmp_path, "--watch"], stdout=subprocess.PIPE) as child:
        file = Path(child.stdout.readline().decode().strip())
        reloaded = RELOADS in file.read_text()
        child.send_signal(number)
    assert reloaded and child.returncode == 128 + number and RELOADS not in file.read_text()


def test_a_reload_keeps_the_readers_place(browser, tmp_path):
    report = Report([make_run(tmp_path)])
    report.read()
    report.write(report.render(reloads=True))
    page = browser.new_page(offline=True)
    page.set_default_timeout(180_000)
    page.clock.install(time=0)
    page.clock.pause_at(3600)
    page.goto(report.path.as_uri())
    page.evaluate(
        """() => {
            Plotly.relayout(document.querySelector(".chart"), {"xaxis.range": [5, 9]});
            document.querySelector("#configs details").open = true;
            document.querySelector("[value=best]").click();
            document.querySelector("#more").click();
            document.querySelector("[name=query]").value = "prompt";
            scrollTo(0, document.querySelector("#completions").offsetTop + 300);
        }"""
    )
    with (tmp_path / "metrics.jsonl").open("a") as file:  # New charts push the completions down.
        file.write(json.dumps({"step": 31} | {f"rewards/new{n}": n for n in range(4)}) + "\n")
    write_report([tmp_path])
    with page.expect_event("load"):
        page.evaluate("dispatchEvent(new Event('keydown'))")
        page.clock.fast_forward(60_000)

    assert "new3" in visible(page, "figcaption b") and visible(page, ".while-reloading") == []
    assert page.evaluate("document.querySelector('#completions').getBoundingClientRect().top") == pytest.approx(
        -300, 1e-2
    )
    assert page.locator(".chart").first.evaluate("chart => chart.layout.xaxis.range") == [5, 9]
    assert page.locator("#configs pre").is_visible() and len(visible(page, "[data-view=best] article")) == 50
    assert page.get_by_role("searchbox").input_value() == "prompt"
    page.close()


def test_held_out_figures_have_their_errors_and_no_charts_of_those(browser, tmp_path):
    for name, last in {"near": 0.54, "far": 0.9}.items():
        lines = [{"step": step, "eval/reward": x, "eval/reward/stderr": 0.03} for step, x in [(0, 0.5), (5, last)]]
        write_lines(tmp_path / name / "metrics.jsonl", lines)
    page = browser.new_page(offline=True)
    page.set_default_timeout(180_000)
    page.goto(write_report([tmp_path / "near", tmp_path / "far"]).as_uri())

    assert visible(page, ".against-start") == ["within the noise of the start", "better than the start"]
    assert "0.500 ± 0.030 → 0.540 ± 0.030" in page.locator("#summary").inner_text()
    assert "0.900 ± 0.030 s.e." in page.locator("#results").inner_text()
    assert visible(page, "figcaption b") == ["Held-out reward"] and page.locator(".errorbar").count() == 4
    page.close()


@pytest.mark.parametrize("data", ["{eval: a.csv}", "{eval_size: 8}"])
def test_a_key_that_is_set_is_not_advised(tmp_path, data):
    (run_of(tmp_path, [row("a", "b", 1)]) / "config.yaml").write_text(f"data: {data}")
    assert "With data.eval" not in write_report([tmp_path]).read_text()


@pytest.mark.parametrize(
    "metrics",
    sorted(Path(__file__).parents[1].glob("released/format-[12]/*/metrics.jsonl")),
    ids=lambda file: file.parent.name,
)
def test_a_run_of_the_first_version_has_a_report_with_no_error_or_verdict(tmp_path, metrics):
    page = next(watch_report([shutil.copytree(metrics.parent, tmp_path / "run")])).read_text()
    summary = page.partition('<section id="summary">')[2].partition("</table>")[0]
    assert "<b>Running</b>" not in summary and "step " in summary and "±" not in summary and "the start" not in summary
