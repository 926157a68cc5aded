import functools
import os
import signal
import subprocess
import sys
import time

import pytest

from rl4text.errors import UsageError
from rl4text.experiment.config import yaml_file
from rl4text.experiment.run.runner import run
from rl4text.experiment.sweep.grid import plan_sweep
from rl4text.experiment.sweep.processes import share_of_machine


def plan(project, *arguments, seeds=None):
    root, jobs = plan_sweep(str(project.config), arguments, seeds)
    return {str(job.folder.relative_to(root)): job for job in jobs}


def weights(folder):
    return (folder / "model/model.safetensors").read_bytes()


def test_each_combination_has_its_first_seed_before_any_has_its_second(project):
    jobs = plan(project, "env.n_envs=[4, 8, 4]", "algorithm.id=[ppo]", "run.seed=5", "run.iterations=7", seeds=2)
    assert list(jobs) == [f"algorithm.id=ppo,env.n_envs={n}/seed-{seed}" for seed in (5, 6) for n in (4, 8)]
    configs = [job.source.config for job in jobs.values()]
    assert [(c.run.seed, c.env.n_envs, c.run.iterations) for c in configs] == [
        (s, n, 7) for s in (5, 6) for n in (4, 8)
    ]
    assert list(plan(project, "run.seed=[3,7]")) == ["seed-3", "seed-7"]


def test_a_key_that_does_not_apply_is_left_out_with_a_note(project):
    keys = "model.critic=separate", "algorithm.vf_coef=0.3", "data.curriculum=difficulty"
    jobs = plan(project, "algorithm.id=[ppo,grpo]", "algorithm.group_size=[2,4]", *keys)
    ppo, grpo, _ = (job.source.config for job in jobs.values())
    assert list(jobs) == [
        "algorithm.id=ppo/seed-0",
        *(f"algorithm.group_size={n},algorithm.id=grpo/seed-0" for n in (2, 4)),
    ]
    assert (ppo.model.critic, ppo.algorithm.vf_coef, ppo.data.curriculum) == ("separate", 0.3, None)
    assert (grpo.model.critic, grpo.algorithm.group_size, grpo.algorithm.learning_rate) == (None, 2, 2e-3)
    assert project.capsys.readouterr().err.splitlines() == [
        "Left out for ppo, to which it does not apply: algorithm.group_size, data.curriculum.",
        "Left out for grpo, to which it does not apply: algorithm.vf_coef, model.critic.",
    ]


def test_a_key_of_ones_own_algorithm_is_left_out_for_the_others(project):
    project.add_code("from rl4text.algorithms import GRPOAlgorithm\nclass Mine(GRPOAlgorithm):\n    tilt: float = 0\n")
    own, built_in = plan(project, "algorithm.id=[project/mine.py:Mine,grpo]", "algorithm.tilt=2").values()
    assert (own.source.config.algorithm.tilt, built_in.left_out) == (2, ["algorithm.tilt"])


def test_any_value_gets_a_folder_of_its_own_inside_the_sweeps(project):
    texts = ["../{prompt}", "./{prompt}", "é" * 300 + "{prompt}", "é" * 301 + "{prompt}"]
    jobs = plan(project, f"data.prompt={texts}", "metrics=[[length,chrf]]", "data.system=[INST] a").values()
    assert [job.source.config.data.prompt for job in jobs] == texts
    assert {(job.folder.parents[1], len(job.source.config.metrics)) for job in jobs} == {(project.out, 2)}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["algorithm.id=[ppo,grpo]", "algorithm.learnig_rate=1"], "Did you mean learning_rate?"),
        (["algorithm.id=[ppo,grpoo]"], "Did you mean grpo?"),
        (["env.n_envs=[8,0]"], "env.n_envs should be"),
        (["env.n_envs=[8,", "4]"], "Put it in quotes"),
        (["env.n_envs=[]"], "no value to try"),
        (["env.n_envs=[4]", "env.n_envs=[8]"], "given twice"),
        (["run.output=[a,b]"], "cannot be swept"),
        (["run.seed=[1,2]", "--seeds", "2"], "Keep only one"),
        (
            ["sampling.engine=vllm", "sampling.url=http://localhost:1", "--seeds", "2", "--jobs", "2"],
            "Leave out --jobs",
        ),
        (["--seeds", "1000000000"], "at most 1,000 runs"),
        ([f"algorithm.k{key}={list(range(10))}" for key in range(8)], "would have 100,000,000"),
        (["env.args=[a," + "[" * 900 + "]" * 901], "is no list of values"),
        (["run.seed=[1,x]"], "run.seed should be"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_trained(project, arguments, words):
    status, _, errors = project.run("sweep", project.config, *arguments)
    assert (status, words in errors, project.out.exists()) == (2, True, False), errors


def test_only_what_is_new_is_trained_and_no_run_changes_halfway(project):
    [job] = plan(project, "run.iterations=1").values()
    run(job.source, resume=True)
    assert not job.is_finished
    job.mark(finished=True)
    assert [job.is_finished for job in plan(project, "run.iterations=1", seeds=2).values()] == [True, False]
    assert not plan(project, "run.iterations=2")["seed-0"].is_finished
    assert project.run("sweep", project.config, "run.iterations=1")[:2] == (0, f"{project.out / 'report.html'}\n")
    with pytest.raises(UsageError, match=r"algorithm\.learning_rate was 0\.002 .* halfway"):
        plan(project, "algorithm.learning_rate=1")
    with pytest.raises(UsageError, match="holds a single run"):
        plan(project, f"run.output={job.folder}")


@pytest.mark.parametrize("name", ["mine.py", "train.jsonl", "held-out.csv", "first"])
def test_a_sweep_is_not_extended_once_something_that_it_used_has_changed(project, name):
    project.train("run.iterations=1", "run.output=project/first")
    keys = "run.iterations=1", "model.name=project/first"
    [job] = plan(project, *keys).values()
    run(job.source, resume=True)
    job.mark(finished=True)
    assert len(plan(project, *keys, seeds=2)) == 2
    if name == "first":
        project.train("run.iterations=2", "run.output=project/first", "--resume")
    else:
        (project.folder / name).write_text((project.folder / name).read_text() + "\n")
    assert plan(project, *keys)["seed-0"].is_finished
    with pytest.raises(UsageError, match=f"{name} has changed since the run at"):
        plan(project, *keys, seeds=2)


def test_a_config_that_is_edited_meanwhile_trains_no_run_with_other_settings(project):
    edit = "config.write_text(config.read_text().replace('2e-3', '1e-3'))"
    project.add_code(f"import pathlib\nconfig = pathlib.Path({str(project.config)!r})\n{edit}\n")
    status, _, errors = project.run("sweep", project.config, "run.iterations=1", "--seeds", 2)
    assert (status, "seed-1 is not trained" in errors, (project.out / "seed-1").exists()) == (2, True, False)


def test_runs_at_once_share_the_machine(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,5")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(12), raising=False)
    assert share_of_machine(0, 1) == {}
    assert [tuple(share_of_machine(slot, 3).values()) for slot in range(3)] == [("4", "2"), ("4", "5"), ("4", "2")]


def test_runs_that_fail_are_named_with_their_cause(project):
    status, _, errors = project.run("sweep", project.config, "data.train=[a.csv,b.csv]", "--jobs", 2)
    assert status == 2
    assert "2 of the 2 runs failed" in errors
    assert errors.count("train.log ends:\n  error: ") == 2


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_sweep_goes_on_to_the_weights_of_a_plain_run(project, stop):
    project.add_code(
        "import pathlib, time\nplain = goodness\n"
        "def goodness(completion):\n"
        "    if pathlib.Path('hold').exists() and list(pathlib.Path().glob('project/out/*/*/evaluations/2.jsonl')):\n"
        "        pathlib.Path('held').touch(); time.sleep(200)\n"
        "    return plain(completion)\n"
    )
    here, keys = project.folder.parent, ["algorithm.id=[grpo,ppo]", "algorithm.group_size=4"]
    first, second = (project.out / f"algorithm.id={id}/seed-0" for id in ("grpo", "ppo"))
    (here / "hold").touch()
    command = [sys.executable, "-m", "rl4text", "sweep", project.config, *keys]
    heed_ctrl_c = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # A background job ignores it.
    with subprocess.Popen(command, stderr=subprocess.PIPE, preexec_fn=heed_ctrl_c) as sweep:
        while not (here / "held").exists() and sweep.poll() is None:
            time.sleep(0.1)
        sweep.send_signal(stop)
        assert b"Step 2 of 4 is saved" in sweep.communicate()[1]
    assert (sweep.returncode, second.exists()) == (130 if stop == signal.SIGINT else -9, False)

    (here / "hold").unlink()
    assert project.run("sweep", project.config, *keys, "--jobs", 2)[:2] == (0, f"{project.out / 'report.html'}\n")
    assert "Resuming from step 2" in (first / "train.log").read_text()
    assert "group_size" not in yaml_file.read(second / "config.yaml")[0]["algorithm"]
    project.train("algorithm.id=grpo", "algorithm.group_size=4", "run.output=plain")
    assert weights(first) == weights(here / "plain")
