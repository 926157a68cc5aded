import json
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import pytest

from rl4text.experiment.run.tracker_clients import CLIENTS


class Notebook:
    """A tracker that keeps what it gets, and fails at the step that it is told to."""

    def __init__(self):
        self.ids, self.steps, self.ends = [], [], []

    def __call__(self, id, folder, config, fail_at=None):
        self.ids.append(id)
        self.config = config
        self.id, self.fail_at = id or "first", fail_at
        return self

    def log(self, step, numbers):
        if step == self.fail_at:
            raise ConnectionError("the server is away")
        self.steps.append(step)

    def close(self, error):
        self.ends.append(error)


def test_a_tracker_that_fails_costs_no_training_and_catches_up_on_resume(project, monkeypatch, caplog):
    monkeypatch.setitem(CLIENTS, "mlflow", notebook := Notebook())
    status, _, errors = project.run("train", project.config, "run.trackers.0.id=mlflow", "run.trackers.0.args.typo=1")
    assert (status, "mlflow cannot start" in errors, "typo" in errors) == (2, True, True)

    project.train("run.trackers.0.id=mlflow", "run.trackers.0.args.fail_at=2")
    assert (notebook.steps, len(project.read("metrics.jsonl"))) == ([0, 1], 5)
    assert "the server is away" in caplog.text
    project.train("run.trackers=mlflow", "--resume")
    assert (notebook.steps, notebook.ids, notebook.ends) == ([0, 1, 2, 3, 4], [None, "first"], [None])

    shutil.rmtree(project.out / "checkpoints/4")  # As if it had been killed before that save.
    project.train("run.trackers=mlflow", "--resume")
    assert notebook.steps[5:] == [3, 4]


def test_neither_a_tracker_nor_the_report_gets_a_secret(project, monkeypatch):
    monkeypatch.setitem(CLIENTS, "mlflow", notebook := Notebook())
    project.add_code("def asking(completion, url):\n    return 1\n")
    keys = "rewards.0.id=project/mine.py:asking", "rewards.0.args.url=sql://me:hunter2@db/x", "run.iterations=1"
    project.train("run.trackers=mlflow", *keys)
    assert notebook.config["rewards"][0]["args"] == {"url": "${env:URL}"}
    assert project.run("report", project.out)[0] == 0
    page = (project.out / "report.html").read_text()
    assert ("${env:URL}" in page, "hunter2" in page) == (True, False)


@pytest.fixture
def train_in_two_parts(project, monkeypatch):
    quiet = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    for name, value in quiet.items():
        monkeypatch.setenv(name, value)

    def train(tracker):
        project.train(f"run.trackers={tracker}", "eval.n=2", "run.iterations=2")
        project.train(f"run.trackers={tracker}", "eval.n=2", "algorithm.learning_rate=1e-3", "--resume")
        return project.read("metrics.jsonl")

    return train


def curve(lines, key):
    return [(line["step"], line[key]) for line in lines if line.get(key) is not None]


@pytest.mark.slow
@pytest.mark.cluster
def test_mlflow_has_a_resumed_run_as_one(train_in_two_parts, tmp_path):
    lines = train_in_two_parts("mlflow")
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{tmp_path}/mlflow.db")
    [run] = client.search_runs([client.get_experiment_by_name("rl4text").experiment_id])
    for theirs, ours in {"reward/mean": "reward/mean", "eval/pass_at_2": "eval/pass@2"}.items():
        assert [(m.step, m.value) for m in client.get_metric_history(run.info.run_id, theirs)] == curve(lines, ours)
    assert (run.info.run_name, run.info.status) == ("out", "FINISHED")
    assert (run.data.params["algorithm.learning_rate"], run.data.tags["now.algorithm.learning_rate"]) == (
        "0.002",
        "0.001",
    )


def wandb_records(file):
    """The file is a LevelDB log: blocks of 32 KiB, in which a record may go on in the next."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, place, begun = file.read_bytes(), 7, b""
    while place < len(data):
        if (room := -place % 32768) in range(1, 7):
            place += room
            continue
        _, length, kind = struct.unpack_from("<IHB", data, place)
        begun, place = begun + data[place + 7 : place + 7 + length], place + 7 + length
        if kind in (1, 4):  # A whole record, or the last part of one.
            yield Record.FromString(begun)
            begun = b""


@pytest.mark.slow
@pytest.mark.cluster
def test_weights_and_biases_has_a_resumed_run_as_one(train_in_two_parts, project):
    lines = train_in_two_parts("wandb")
    import wandb

    wandb.teardown()
    records = [record for file in sorted(project.out.glob("wandb/offline-*/*.wandb")) for record in wandb_records(file)]
    first, second = (record.run for record in records if record.HasField("run"))
    assert (first.run_id, first.display_name) == (second.run_id, "out")
    histories = [record.history.item for record in records if record.HasField("history")]
    sent = [{item.key or item.nested_key[0]: json.loads(item.value_json) for item in items} for items in histories]
    for key in "reward/mean", "eval/pass@2":
        assert curve(sent, key) == curve(lines, key)


@pytest.mark.slow
@pytest.mark.cluster
def test_weights_and_biases_gets_no_secret_from_the_command_line_or_the_console(train_in_two_parts, project):
    project.add_code("def asking(completion, login):\n    print(login)\n    return 1\n")
    keys = "rewards.0.id=project/mine.py:asking", "rewards.0.args.login=hunter2", "run.iterations=1"
    subprocess.run([sys.executable, "-m", "rl4text", "train", project.config, "run.trackers=wandb", *keys], check=True)
    [folder] = project.out.glob("wandb/offline-*")
    uploaded = [*folder.glob("*.wandb"), *filter(Path.is_file, folder.glob("files/**/*"))]
    assert uploaded and not [file for file in uploaded if b"hunter2" in file.read_bytes()]
