import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.kill_and_resume import contents
from rl4text.algorithms.ppo import PPOAlgorithm
from rl4text.algorithms.registry import BUILT_IN as ALGORITHMS
from rl4text.experiment.checks import plan
from rl4text.models.model import Policy
from tests import tiny

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("id", [id for id, cls in ALGORITHMS.items() if cls.learns_from != "pairs"])
def test_a_run_stopped_during_an_update_ends_as_one_that_never_was(project, id, monkeypatch, tiny_folder):
    keys = [f"algorithm.id={id}", "run.iterations=7", "algorithm.lr_schedule=cosine", "env.n_envs=16"]
    keys += [] if id == "sft" else ["algorithm.kl_coef=0.1", "algorithm.kl_target=0.01"]
    keys += {
        "nlpo": ["algorithm.target_update_iterations=2", "algorithm.min_tokens_to_keep=2"],
        "distill": [f"algorithm.teacher={tiny_folder}"],
        "gspo": ["model.lora.r=2"],
    }.get(id, [])
    project.train(*keys, "run.output=whole")

    def interrupted(*arguments, update=Policy.step):
        if (project.out / "evaluations/2.jsonl").exists():
            os.kill(os.getpid(), signal.SIGTERM)
        return update(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Policy, "step", interrupted)
        assert project.run("train", project.config, *keys, "--resume")[0] == 143
    assert project.read("metrics.jsonl")[-1]["step"] == 3
    project.train(*keys, "--resume")
    assert contents(project.out) == contents(Path("whole"))


def test_resume_cuts_back_what_came_after_the_checkpoint_and_takes_more_iterations(project):
    project.train("run.iterations=6", "run.output=whole")
    project.train()
    with (project.out / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "eval/reward": 99}\n{"step": 6, "rew')
    (project.out / "rollouts/9.jsonl").write_text("stale")
    (project.out / "checkpoints/.6.partial").mkdir()
    project.train("--resume", "run.iterations=6")
    assert contents(project.out) == contents(Path("whole"))


@pytest.mark.parametrize(("keep", "kept"), [(None, "278"), (1, "28"), (4, "25678"), ("all", "12345678")])
def test_the_last_checkpoints_and_the_best_are_kept(project, keep, kept):
    project.add_code(
        "def peaked(completions, trainer_state): return [-abs(trainer_state.global_step - 2)] * len(completions)"
    )
    keys = [f"run.keep_checkpoints={keep}"] if keep else []
    project.train(f"rewards={project.folder}/mine.py:peaked", "run.iterations=8", "run.eval_every=1", *keys)
    best = max(project.read("metrics.jsonl")[1:], key=lambda line: line["eval/reward"])["step"]
    assert best == 2
    assert sorted(path.name for path in (project.out / "checkpoints").iterdir()) == list(kept)


@pytest.mark.parametrize(
    "change", ["algorithm.gamma=0.5", "run.seed=1", "env.n_envs=4", "rewards.0.weight=2", "run.iterations=3"]
)
def test_a_change_that_would_spoil_the_run_is_refused_by_its_key(project, change):
    project.train()
    before = contents(project.out), (project.out / "config.yaml").read_text()
    status, _, errors = project.run("train", project.config, "--resume", change)
    assert status == 2
    assert change == "run.iterations=3" or f"set model.name={project.out} and another run.output" in errors
    assert f"error: {change.partition('=')[0]} " in errors
    assert (contents(project.out), (project.out / "config.yaml").read_text()) == before


def test_other_training_data_is_refused_but_its_file_may_move(project):
    project.train()
    (project.folder / "train.jsonl").rename("moved.jsonl")
    project.train("--resume", "data.train=moved.jsonl", "run.iterations=5")
    project.write_rows([{"prompt": "a", "answer": "b"}])
    status, _, errors = project.run("train", project.config, "--resume", "run.iterations=6")
    assert status == 2 and "data.train gives other samples" in errors


@pytest.mark.slow
def test_a_run_that_is_killed_again_and_again_ends_as_one_that_never_was():
    script = subprocess.run(
        [sys.executable, ROOT / "benchmarks/kill_and_resume.py", "3", "ppo"], capture_output=True, text=True
    )
    assert script.returncode == 0, script.stderr
    assert "3 kills" in script.stdout


def test_a_trained_model_without_its_checkpoints_is_not_overwritten(project):
    project.train()
    shutil.rmtree(project.out / "checkpoints")
    before = contents(project.out)
    assert project.run("train", project.config, "--resume")[0] == 2
    assert contents(project.out) == before


def test_a_moved_run_resumes_from_its_own_config_and_keeps_the_users_files(project):
    assert project.run("train", "project/config.yaml")[0] == 0
    project.out.rename("moved")
    mine = [Path("moved/rollouts/2024.txt"), Path("moved/.draft.partial")]
    for path in mine:
        path.touch()
    assert project.run("train", "moved/config.yaml", "--resume", "run.iterations=5")[0] == 0
    assert Path("moved/checkpoints/5").exists() and not project.out.exists()
    assert all(path.exists() for path in mine)


def test_other_columns_or_other_starting_weights_are_refused(project, tiny_folder):
    shutil.copytree(tiny_folder, "base")
    keys = "train", project.config, "model.name=base", "--resume"
    project.write_rows([{"prompt": "a", "answer": "b", "level": 1}])
    assert project.run(*keys)[0] == 0
    tiny.model(seed=1).save_pretrained("base")
    assert "model.name gives other weights" in project.run(*keys)[2]
    project.write_rows([{"prompt": "a", "answer": "b", "level": 2}])
    assert "data.train gives other samples" in project.run(*keys)[2]


def test_a_run_that_a_callback_ends_evaluates_its_last_step(project):
    stop = '{"id": "stable_baselines3.common.callbacks:StopTrainingOnMaxEpisodes", "args": {"max_episodes": 2}}'
    project.train(f"run.callbacks={stop}", "run.eval_every=0", "run.iterations=9", "sampling.min_new_tokens=5")
    assert [(line["step"], "eval/reward" in line) for line in project.read("metrics.jsonl")] == [(0, True), (1, True)]
    assert [path.name for path in (project.out / "rollouts").iterdir()] == ["1.jsonl"]


def test_a_run_keeps_the_defaults_that_it_began_with(project, monkeypatch):
    project.config.write_text(project.config.read_text().replace("iterations: 4, ", ""))
    monkeypatch.setattr(plan, "DEFAULT_ITERATIONS", 4)
    project.train("run.output=whole")
    project.train()
    shutil.rmtree(project.out / "checkpoints/4")

    class Later(PPOAlgorithm):
        vf_coef: float = 9.0

    monkeypatch.setitem(ALGORITHMS, "ppo", Later)
    monkeypatch.setattr(plan, "DEFAULT_ITERATIONS", 3)
    monkeypatch.setattr("rl4text.algorithms.registry._CLASSES", [Later])
    project.train("--resume")
    assert contents(project.out) == contents(Path("whole")) and not (project.out / "changes.jsonl").exists()
    project.train("--resume", "algorithm.vf_coef=9", "run.epochs=7")
    assert [(line["before"], line["now"]) for line in project.read("changes.jsonl")] == [(0.5, 9)]


def test_other_held_out_data_is_refused_and_costs_no_checkpoint(project):
    project.train()
    (project.folder / "held-out.csv").rename("moved.csv")
    project.train("--resume", "data.eval=moved.csv")
    before = contents(project.out)
    (project.folder / "held-out.csv").write_text("prompt,answer\nf,good f\n")
    for flags in [], ["--dry-run"]:
        status, _, errors = project.run("train", project.config, "--resume", "run.iterations=9", *flags)
        assert (status, "data.eval gives other samples" in errors, contents(project.out)) == (2, True, before)


def test_another_teacher_under_the_same_name_is_refused(project, tiny_folder):
    shutil.copytree(tiny_folder, "teacher")
    keys = "algorithm.id=distill", "algorithm.teacher=teacher", "run.iterations=1"
    project.train(*keys)
    tiny.model(seed=1).save_pretrained("teacher")
    for command in ["train", project.config, *keys, "--resume"], ["eval", project.out]:
        assert "algorithm.teacher.name gives other weights" in project.run(*command)[2]


@pytest.mark.parametrize("content", ["", "[]", "{", '{"mlflow": 1}'])
def test_a_damaged_record_is_named(project, content):
    project.train("run.iterations=1")
    for name in "trackers.json", "origin.json":
        (project.out / name).write_text(content)
        status, _, errors = project.run("train", project.config, "--resume")
        assert (status, f"{name} is damaged" in errors) == (2, True)


def test_the_next_run_in_one_process_uses_edited_code(project):
    project.add_code("from amounts import AMOUNT\ndef paid(completion): return AMOUNT")
    for amount in 1, 2:
        (project.folder / "amounts.py").write_text(f"AMOUNT = {amount}")
        project.train("rewards=project/mine.py:paid", f"run.iterations={amount}", "--resume")
    assert [line["reward/mean"] for line in project.read("metrics.jsonl")[1:]] == [1, 2]
