"""Runs whose episodes the user's own agent plays, through the endpoint."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.agents.endpoint import plain
from tests.backends import cluster
from tests.experiment.test_torchrun import ROOT, SMOOTH, TRAIN, figures, torchrun
from tests.processes import alive, descendants, wait_until

CONFIG = """\
model: {{name: {model}, precision: float32}}
data: {{train: train.jsonl, eval: held-out.csv, ground_truth: answer}}
env: {{agent: plain.py:summarising, n_envs: 8, n_workers: 1}}
algorithm: {{id: grpo, group_size: 4, learning_rate: 2e-3}}
run: {{iterations: 2, output: out, tensorboard: false}}
"""


@pytest.fixture
def project(project, tiny_folder):
    project.config.write_text(CONFIG.format(model=tiny_folder))
    shutil.copy(plain.__file__, project.folder)
    return project


def assert_same_metrics(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert figures(ours) == pytest.approx(figures(theirs), rel=1e-3, abs=1e-4)


def test_an_agent_that_summarises_learns_and_the_report_shows_its_conversations(project):
    project.train("env.n_envs=16", "run.iterations=10", "algorithm.learning_rate=1e-2", "eval.n=8")
    start, *steps = project.read("metrics.jsonl")
    assert start["eval/reward"] < 0.15 and steps[-1]["eval/reward"] > 0.5
    assert {(line["turns/mean"], line["segments/mean"], line["reward/failed"]) for line in steps} == {(3, 2, 0)}
    row = project.read("rollouts/10.jsonl")[0]
    assert row["result"] == row["score"] and [len(one["turns"]) for one in row["conversations"]] == [3, 1]

    status, output, errors = project.run("eval", project.out)
    assert (status, json.loads(output)["eval/reward"]) == (0, pytest.approx(steps[-1]["eval/reward"])), errors
    assert project.run("report", project.out)[0] == 0
    assert "Conversation 2 of 2" in (project.out / "report.html").read_text()


@pytest.mark.parametrize("keys", ["id: ppo", "id: grpo, max_staleness: 1"])
def test_ppo_and_stale_batches_train_and_rewards_get_the_result(project, keys):
    project.add_code(
        "def own(result, completion, messages):\n"
        "    return {'score': 2 * result, 'last': messages[0]['content'][0] == 'd' and len(messages) == 2}\n"
        "def trls(completions, result):\n"
        "    return result\n"
    )
    config = project.config.read_text().replace("id: grpo, group_size: 4", keys)
    project.config.write_text(f"{config}rewards: [mine.py:own, mine.py:trls]\n")
    project.train("env.n_workers=0")
    last, rows = project.read("metrics.jsonl")[-1], project.read("rollouts/2.jsonl")
    assert last["grad_norm"] > 0 and last["rewards/own/last"] == 1
    assert (last["value_loss"] is None, last["sampler/staleness"]) == ((False, 0) if "ppo" in keys else (True, 1))
    assert [row["score"] for row in rows] == pytest.approx([3 * row["result"] for row in rows])


def test_a_dry_run_plays_the_agent_and_shows_each_conversation(project):
    project.write_rows([{"prompt": "a " * 500, "answer": "good"}])  # The agent might cut it, so it need not fit.
    status, _, errors = project.run("train", project.config, "--dry-run")
    assert status != 0 and "maximum context length is 32 tokens" in errors
    project.write_rows([{"prompt": "a b", "answer": "good"}])
    status, output, errors = project.run("train", project.config, "--dry-run")
    assert status == 0, errors
    assert "user : a b <end> assistant :" in output and "user : d good <end> assistant :" in output
    assert "Calls: 3. Conversations: 2." in output and "the agent was given: prompt." in output
    assert not project.out.exists()


def test_a_column_that_the_agent_needs_is_looked_for_before_training(project):
    status, _, errors = project.run("train", project.config, f"env.agent={project.folder}/plain.py:unruly")
    assert status == 2 and "The agent takes folder, which is no column of sample 1" in errors


@pytest.mark.slow
def test_a_killed_run_leaves_no_process_and_resumes(project):
    (project.folder / "program.py").write_text(
        "import json, os, pathlib, sys, time, plain\n"
        "if pathlib.Path('stall').exists() and list(pathlib.Path('project/out').glob('checkpoints/1')):\n"
        "    pathlib.Path('stalled').touch()\n"
        "    time.sleep(600)\n"
        "prompt = json.load(sys.stdin)['prompt']\n"
        "print(plain.summarising(prompt, os.environ['OPENAI_BASE_URL'], os.environ['OPENAI_API_KEY']))\n"
    )
    program = f"{{command: [{sys.executable}, program.py]}}, n_envs: 4"
    project.config.write_text(project.config.read_text().replace("plain.py:summarising, n_envs: 8", program))
    keys = SMOOTH, "run.save_every=1"
    (stall := project.folder.parent / "stall").touch()
    with subprocess.Popen([sys.executable, *TRAIN, project.config, *keys], env={"PYTHONPATH": str(ROOT)}) as process:
        try:
            wait_until(stall.with_name("stalled").exists)
            started = descendants(process.pid)
        finally:
            process.kill()
    wait_until(lambda: not any(map(alive, started)))
    stall.unlink()
    project.train(*keys, "--resume")
    resumed, project.out = project.read("metrics.jsonl"), project.folder / "whole"
    project.train(*keys, f"run.output={project.out}")
    assert_same_metrics(resumed, project.read("metrics.jsonl"))


@pytest.mark.cluster
@pytest.mark.slow
@pytest.mark.parametrize("where", ["ray", "torchrun"])
def test_ray_and_torchrun_give_the_run_of_one_process(project, where):
    if where == "ray":
        project.train(SMOOTH, "env.backend=ray", f"env.address={cluster().address}", "env.n_workers=2")
    else:
        with torchrun(2, *TRAIN, project.config, SMOOTH) as process:
            errors = process.communicate(timeout=550)[1]
        assert process.returncode == 0, errors
    found, project.out = project.read("metrics.jsonl"), project.folder / "alone"
    project.train(SMOOTH, f"run.output={project.out}")
    assert found[-1]["grad_norm"] > 0
    assert_same_metrics(found, project.read("metrics.jsonl"))
