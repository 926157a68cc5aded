"""Training goes on while a checkpoint is written, and the run's folder is as safe as if it had waited."""

import contextlib
import errno
import os
import shutil
import signal
import threading
from pathlib import Path

import pytest
import torch
from stable_baselines3.common.callbacks import BaseCallback

import rl4text
from benchmarks.kill_and_resume import contents
from rl4text.models.model import Policy
from rl4text.support import main_memory, storage
from rl4text.training import checkpoint
from rl4text.training.batches import Batches
from rl4text.training.writer import Writer
from tests import tiny
from tests.experiment.test_no_lost_step import reward, saved_steps
from tests.experiment.test_torchrun import TRAIN, torchrun

PEAKED = "def peaked(prompts, trainer_state): return [{1: 1, 4: 2}.get(trainer_state.global_step, 0)] * len(prompts)"


class SlowDisk:
    """Holds up the write of one step's checkpoint until the loop waits for it, or `finish` is called."""

    def __init__(self, patch, step, error=None):
        self.writing, self.released = threading.Event(), threading.Event()

        def held(tensors, folder, part, write=checkpoint.write_whole):
            if folder.name == f".{step}.partial":
                self.writing.set()
                assert self.released.wait(120), "The loop waited for the write."
                if error is not None:
                    raise error
            write(tensors, folder, part)

        def submit(writer, job, submit=Writer.submit):
            self.writer = writer
            submit(writer, job)

        def drain(writer, drain=Writer._drain):
            if self.is_submitted:
                self.released.set()
            drain(writer)

        def snapshot(path, *arguments, snapshot=checkpoint.snapshot):
            self.is_submitted |= path.name == str(step)
            return snapshot(path, *arguments)

        self.is_submitted = False
        patch.setattr(checkpoint, "write_whole", held)
        patch.setattr(checkpoint, "snapshot", snapshot)
        patch.setattr(Writer, "submit", submit)
        patch.setattr(Writer, "_drain", drain)

    def assert_still_writing(self):
        assert self.writing.wait(120) and not self.released.is_set()

    def finish(self):
        self.writer._drain()


def while_sampling(patch, iteration, act):
    def next_batch(batches, done, position, next_batch=Batches.next):
        if done + 1 == iteration:
            act()
        return next_batch(batches, done, position)

    patch.setattr(Batches, "next", next_batch)


def without_room(patch):
    patch.setattr(main_memory, "available_bytes", lambda: 1000)


@pytest.mark.parametrize("as_object", [False, True], ids=["named model", "model object"])
def test_training_goes_on_during_a_write_which_holds_the_state_of_its_own_step(project, monkeypatch, as_object):
    def train(output):
        model = {"name": tiny.model(), "tokenizer": tiny.tokenizer()} if as_object else {}
        algorithm = {"id": "nlpo", "min_tokens_to_keep": 2, "target_update_iterations": 1, "kl_target": 0.01}
        rl4text.train(project.config, model=model, algorithm=algorithm, run={"output": output})

    with monkeypatch.context() as patch:
        without_room(patch)
        train("foreground")
    disk, seen = SlowDisk(monkeypatch, 2), []
    while_sampling(monkeypatch, 4, lambda: seen.append(disk.assert_still_writing()))
    train("background")
    assert seen and "checkpoints/2/optimizer.safetensors" in contents(Path("background"))
    assert contents(Path("background")) == contents(Path("foreground"))


@pytest.mark.parametrize("cause", ["memory is short", "the copy fails"])
def test_without_room_for_a_snapshot_the_loop_writes(project, monkeypatch, cause):
    def refused(tensor, *arguments, to=torch.Tensor.to, **keys):
        return torch.empty(2**60, dtype=torch.uint8) if keys == {"copy": True} else to(tensor, *arguments, **keys)

    def noting(*arguments, write=checkpoint.write_whole):
        threads.append(threading.current_thread())
        write(*arguments)

    threads = []
    without_room(monkeypatch) if cause == "memory is short" else monkeypatch.setattr(torch.Tensor, "to", refused)
    monkeypatch.setattr(checkpoint, "write_whole", noting)
    project.train()
    assert (threads, saved_steps(project)) == ([threading.main_thread()] * 4, [2, 4])


def test_a_kill_during_the_write_of_a_new_best_keeps_the_old_best_and_resumes(project, monkeypatch):
    project.add_code(PEAKED)
    keys = reward(project, "peaked"), "run.iterations=6", "run.eval_every=1", "run.keep_checkpoints=1"

    def copy_as_a_kill_would_leave_it():
        disk.assert_still_writing()
        shutil.copytree(project.out, "killed")

    with monkeypatch.context() as patch:
        disk = SlowDisk(patch, 4)
        while_sampling(patch, 5, copy_as_a_kill_would_leave_it)
        project.train(*keys)
    assert project.read(Path.cwd() / "killed/metrics.jsonl")[-1]["eval/reward"] == 2
    assert sorted(path.name for path in Path("killed/checkpoints").iterdir()) == [".4.partial", "1", "3"]
    assert "Resuming from step 3" in project.run("train", project.config, *keys, "run.output=killed", "--resume")[2]
    assert saved_steps(project) == [4, 6] and contents(Path("killed")) == contents(project.out)


@pytest.mark.parametrize(
    ("fails_in", "iterations", "last_line"),
    [(5, 8, 4), (None, 8, 6), (None, 4, 4)],
    ids=["before the next update", "at the next save", "at the end"],
)
def test_a_failed_write_stops_the_run_and_deletes_no_checkpoint(project, monkeypatch, fails_in, iterations, last_line):
    project.add_code(PEAKED)
    keys = reward(project, "peaked"), f"run.iterations={iterations}", "run.keep_checkpoints=1"
    with monkeypatch.context() as patch:
        disk = SlowDisk(patch, 4, OSError(errno.ENOSPC, "No space left on device"))
        while_sampling(patch, fails_in, disk.finish)
        status, _, errors = project.run("train", project.config, *keys)
    assert status == 1 and f"Cannot write the checkpoint {project.out}/checkpoints/4: " in errors
    assert "No space left on device. Earlier ones are intact." in errors
    assert (saved_steps(project), project.read("metrics.jsonl")[-1]["step"]) == ([2], last_line)
    project.train(*keys, "--resume")
    project.train(*keys, "run.output=whole")
    assert contents(project.out) == contents(Path("whole"))


@pytest.mark.parametrize(("ending", "status", "saved"), [("signal", 143, [2, 3]), ("diverged", 1, [2])])
def test_a_run_that_ends_during_a_write_finishes_it(project, monkeypatch, ending, status, saved):
    def end():
        disk.assert_still_writing()
        if ending == "signal":
            os.kill(os.getpid(), signal.SIGTERM)
        monkeypatch.setattr(Policy, "step", lambda policy, *_: next(policy.parameters()).data.fill_(1e38).max().item())

    disk = SlowDisk(monkeypatch, 2)
    while_sampling(monkeypatch, 4, end)
    found, _, errors = project.run("train", project.config)
    assert (found, saved_steps(project), (project.out / "model").exists()) == (status, saved, True)
    assert ("model has the weights of step 2" in errors) == (ending == "diverged")


@pytest.mark.parametrize("use", ["on_evaluation", "load", "save"])
def test_a_callback_finds_the_checkpoint_written(project, monkeypatch, use):
    seen = []

    class Reading(BaseCallback):
        def _on_step(self):
            return True

        def on_evaluation(self, figures):
            if figures["step"] == 2:
                seen.append(saved_steps(project))

        def _on_rollout_start(self):
            if use != "on_evaluation" and self.model.learner.state.iterations == 2:
                disk.assert_still_writing()
                self.model.save("mine") if use == "save" else rl4text.PPO.load(project.out / "checkpoints/2")
                seen.append(saved_steps(project))

    disk = SlowDisk(monkeypatch, 2)
    rl4text.train(project.config, run={"callbacks": [Reading()], "eval_every": 2 if use == "on_evaluation" else 0})
    assert seen == [[2]]


def test_the_metrics_and_dumps_reach_the_disk_before_their_checkpoint_and_not_on_the_loops_time(project, monkeypatch):
    def noting(path, sync=storage.sync):
        if project.out / "rollouts/1.jsonl" in project.out.glob("rollouts/*"):
            synced.append((str(path.relative_to(project.out)), threading.current_thread() is threading.main_thread()))
        sync(path)

    synced = []
    monkeypatch.setattr(storage, "sync", noting)
    project.train("data.eval=null", "run.iterations=5")
    before = synced[: synced.index(("checkpoints/.2.partial", False))]
    assert {"metrics.jsonl", "rollouts/1.jsonl", "rollouts/2.jsonl", "rollouts"} <= {name for name, _ in before}
    assert not any(on_the_loop for _, on_the_loop in synced[: synced.index(("checkpoints/.4.partial", False))])


def test_a_write_does_not_follow_a_change_of_the_working_directory(project, monkeypatch):
    def wander():
        disk.assert_still_writing()
        with contextlib.chdir(project.folder):
            disk.finish()

    disk = SlowDisk(monkeypatch, 2)
    while_sampling(monkeypatch, 3, wander)
    rl4text.train(project.config, run={"output": "relative"})
    assert sorted(path.name for path in Path("relative/checkpoints").iterdir()) == ["2", "4"]


FULL_DISK = """
from rl4text.training import checkpoint

def full(tensors, folder, part, write=checkpoint.write_whole):
    if folder.name == ".4.partial":
        raise OSError(28, "No space left on device")
    write(tensors, folder, part)

checkpoint.write_whole = full
"""


@pytest.mark.cluster
@pytest.mark.slow
def test_a_write_that_fails_on_the_first_rank_stops_all_ranks(project):
    project.add_code(FULL_DISK)
    with torchrun(2, *TRAIN, project.config, "run.iterations=8") as process:
        errors = process.communicate(timeout=400)[1]
    assert process.returncode != 0 and "No space left on device. Earlier ones are intact." in errors, errors
    assert "lost contact" not in errors and saved_steps(project) == [2]


@pytest.mark.cluster
@pytest.mark.slow
def test_a_sharded_run_that_diverges_says_how_to_get_its_model(project):
    project.train("run.iterations=2")
    with torchrun(2, *TRAIN, project.config, "--resume", "model.shard=true", "algorithm.learning_rate=1e30") as process:
        errors = process.communicate(timeout=400)[1]
    assert errors.count(f"For that of step 2, run: rl4text export {project.out} FOLDER --step last") == 1, errors
    assert project.run("export", project.out, "exported", "--step", "last")[0] == 0
