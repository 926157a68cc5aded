"""Real torchrun on gloo. What one process does is the expected value."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file

from rl4text.algorithms.registry import BUILT_IN as ALGORITHMS
from rl4text.cli import main
from tests.experiment import on_ranks
from tests.processes import alive, descendants, wait_until

pytestmark = [pytest.mark.cluster, pytest.mark.slow]

ROOT = Path(__file__).parents[2]
TRAIN = "-m", "rl4text", "train"
SMOOTH = "algorithm.adam_eps=1e-3"
STALLING = """
import os, pathlib, time
def stalling(completions, trainer_state):
    if trainer_state.global_step == 3 and pathlib.Path("stall").exists():
        pathlib.Path(f"stalled-{os.getppid()}").touch()
        while pathlib.Path("stall").exists():
            time.sleep(0.1)
    return [goodness(completion) for completion in completions]
"""


@contextlib.contextmanager
def torchrun(n_ranks, *arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launcher, f"--nproc-per-node={n_ranks}", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, env=os.environ | {"PYTHONPATH": str(ROOT)}, **pipes) as process:
        try:
            yield process
        finally:
            for pid in descendants(process.pid) if process.poll() is None else ():
                with contextlib.suppress(psutil.Error):
                    psutil.Process(pid).kill()
            process.kill()


def lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


UNLIKE = ("adapter_config.json", "origin.json", ".used.yaml")
"""peft lists a set in any order, a process has its own files loaded, and a stopped run had another config."""


def files(run):
    return sorted(path.relative_to(run) for path in run.rglob("*") if path.is_file() and path.name != ".lock")


def figures(metrics):
    return {key: value for key, value in metrics.items() if value is not None and not key.startswith("time/")}


def assert_same_run(found, expected, of_pairs=False):
    """The scores in a dump of pairs are the model's own numbers."""
    assert files(found) == files(expected)
    for name in files(expected):
        if name.name == "metrics.jsonl":
            for ours, theirs in zip(lines(found / name), lines(expected / name), strict=True):
                assert figures(ours) == pytest.approx(figures(theirs), rel=1e-4, abs=1e-5)
        elif name.suffix == ".jsonl" and of_pairs:
            for ours, theirs in zip(lines(found / name), lines(expected / name), strict=True):
                rounded = {key: pytest.approx(theirs[key], abs=1e-5) for key in ("score", "return", "extras")}
                assert ours == theirs | rounded
        elif name.suffix == ".safetensors":
            torch.testing.assert_close(load_file(found / name), load_file(expected / name), atol=1e-5, rtol=0)
        elif name.name == "checkpoint.json":
            ours, theirs = (json.loads((run / name).read_bytes()) for run in (found, expected))
            assert ours["state"].pop("adapted") == pytest.approx(theirs["state"].pop("adapted"))
            assert ours.pop("checksums").keys() == theirs.pop("checksums").keys() and ours == theirs
        elif name.name not in UNLIKE:
            assert (found / name).read_bytes() == (expected / name).read_bytes(), name


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tiny_folder):
    """With the runs that on_ranks.py made on two ranks."""
    folder = tmp_path_factory.mktemp("ranks")
    script = f"import sys, tests.conftest, {on_ranks.__name__} as script; script.run_all(*sys.argv[1:])"
    with torchrun(2, "--no-python", sys.executable, "-c", script, tiny_folder, folder) as process:
        errors = process.communicate(timeout=550)[1]
    assert process.returncode == 0, errors
    return folder


@pytest.fixture(scope="module")
def ranks(folder):
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("case", on_ranks.CASES)
def test_two_ranks_give_the_gradients_metrics_and_files_of_one(case, folder, ranks, tiny_folder, tmp_path):
    expected = on_ranks.gradients(on_ranks.config(tiny_folder, tmp_path, **on_ranks.CASES[case]))
    assert any(gradient.abs().max() > 1e-3 for step in expected for gradient in step.values()) == (
        case != "no gradient at all"
    )
    torch.testing.assert_close(ranks[0][case], expected, atol=1e-5, rtol=0)
    torch.testing.assert_close(ranks[1][case], ranks[0][case], atol=0, rtol=0)
    assert_same_run(folder / case, tmp_path, of_pairs=case in ("dpo", "reward_model"))


@pytest.mark.parametrize("case", ["own loop", "own sharded loop"])
def test_a_loop_of_ones_own_on_two_ranks_gives_the_weights_of_one(case, ranks, tiny_folder):
    scores, logp_BT = on_ranks.own_loop(tiny_folder)
    for seen in ranks:
        assert seen[case][0] == scores
        torch.testing.assert_close(seen[case][1], logp_BT, atol=1e-4, rtol=0)


@pytest.mark.parametrize("id", [id for id in ALGORITHMS if ALGORITHMS[id].needs_rewards])
def test_in_those_runs_the_ranks_had_unlike_lengths_and_failures(id, folder):
    rows = lines(folder / id / "rollouts/1.jsonl")[:12]
    cut = 8 if "group_size" in ALGORITHMS[id].key_names() else 6
    rows += lines(folder / id / "rollouts/2.jsonl")[:12]
    shares = [[row for place, row in enumerate(rows) if (place % 12 < cut) == first] for first in (True, False)]
    assert len({sum(row["length"] for row in share) / len(share) for share in shares}) == 2
    assert len({sum(row["error"] is not None for row in share) / len(share) for share in shares}) == 2
    assert id != "dapo" or len(lines(folder / id / "rollouts/1.jsonl")) > 12


@pytest.mark.parametrize(
    ("case", "first", "second", "saved"),
    [
        ("mistake", ("UsageError", "On rank 1: no such luck"), ("UsageError", "no such luck"), 2),
        ("bug", ("ZeroDivisionError", "by zero"), ("RunError", "Rank 0 failed with ZeroDivisionError"), 2),
        ("signal to rank 0", ("Stopped", "15"), ("KeyboardInterrupt", "15"), 1),
        ("signal to rank 1", ("KeyboardInterrupt", "15"), ("Stopped", "15"), 1),
        ("signal between two steps", ("KeyboardInterrupt", "15"), ("Stopped", "15"), 2),
        ("failures", *[("RewardError", "failed on 2 of 12")] * 2, 0),
        ("other samples", *[("UsageError", "data.train gives other samples than on rank 0")] * 2, None),
        ("other config", *[("UsageError", "run.iterations is 3, but 2 on rank 0")] * 2, None),
        ("taken folder", *[("UsageError", "holds another run")] * 2, None),
        ("learn", *[("UsageError", "Use rl4text.train")] * 2, None),
    ],
)
def test_what_ends_one_rank_ends_both(case, first, second, saved, folder, ranks):
    for seen, (kind, words) in zip(ranks, (first, second), strict=True):
        assert seen[case][0] == kind and words in seen[case][1]
    assert max((int(path.name) for path in (folder / case).glob("checkpoints/*")), default=None) == saved


def test_a_callback_stops_both_ranks_and_the_last_step_is_evaluated(folder, ranks):
    assert [seen["callback"] for seen in ranks] == [None, None]
    steps = [(line["step"], "eval/reward" in line) for line in lines(folder / "callback/metrics.jsonl")]
    assert steps == [(0, True), (1, True)]


def test_ranks_that_were_given_unlike_weights_all_train_the_firsts(ranks):
    torch.testing.assert_close(ranks[1]["unlike models"], ranks[0]["unlike models"], atol=0, rtol=0)


def test_rounding_in_bfloat16_does_not_move_the_ratio(folder):
    last = lines(folder / "bfloat16/metrics.jsonl")[-1]
    assert last["grad_norm"] > 0 and (last["clip_fraction"], last["approx_kl"]) == (0, 0)


def test_workers_are_shared_out_and_do_not_look_like_ranks(folder):
    rows = [row for dump in folder.glob("workers/*/*.jsonl") for row in lines(dump)]
    notes = [{key.split("/")[-1]: value for key, value in row["extras"].items()} for row in rows]
    assert not any(note["names"] for note in notes)
    parents = {note["pid"]: note["rank's pid"] for note in notes}
    assert sorted(map(list(parents.values()).count, set(parents.values()))) == [1, 2]


def test_eval_gives_the_figures_of_one_process(folder, ranks, capsys):
    assert main(["eval", str(folder / "metrics/config.yaml"), 'rewards=["length"]']) == 0
    assert json.loads(ranks[0]["eval"]) == pytest.approx(json.loads(capsys.readouterr().out))


def test_the_command_resumes_on_three_ranks_what_one_began_and_only_one_reports(project):
    keys = SMOOTH, "algorithm.id=nlpo", "algorithm.min_tokens_to_keep=2", "run.iterations=6"
    project.train(*keys, "run.output=whole")
    project.train(*keys, "run.iterations=2")
    with torchrun(3, *TRAIN, project.config, *keys, "--resume", "run.tensorboard=true") as process:
        output, errors = process.communicate(timeout=550)
    assert (process.returncode, output) == (0, f"{project.out}\n"), errors
    once = "Resuming from step 2", "6/6  held-out reward", "Step 6 of 6 is saved"
    assert [errors.count(words) for words in once] == [1, 1, 1]
    (events,) = (project.out / "tensorboard").iterdir()
    for path in events, project.out / "config.yaml", Path("whole/config.yaml"):
        path.unlink()
    assert_same_run(project.out, Path("whole"))


@pytest.mark.parametrize("blow", ["a rank is killed", "torchrun is told to stop"])
def test_a_run_that_is_cut_short_saves_leaves_no_process_and_resumes_in_one(project, blow):
    project.add_code(STALLING)
    keys = SMOOTH, f"rewards={project.folder}/mine.py:stalling"
    project.train(*keys, "run.output=whole")
    Path("stall").touch()
    with torchrun(2, *TRAIN, project.config, *keys, "env.n_workers=2", "env.timeout=600") as process:
        wait_until(lambda: len(list(Path().glob("stalled-*"))) == 2 or process.poll() is not None)
        started = descendants(process.pid)
        if blow == "a rank is killed":
            (second,) = [rank for rank in psutil.Process(process.pid).children() if rank.environ()["RANK"] == "1"]
            second.kill()
        else:
            process.send_signal(signal.SIGTERM)
        errors = process.communicate(timeout=60)[1]
    assert process.returncode != 0 and "forcefully" not in errors
    wait_until(lambda: not any(map(alive, started)))
    assert (project.out / "checkpoints/3").exists(), errors
    Path("stall").unlink()
    project.train(*keys, "--resume")
    assert_same_run(project.out, Path("whole"))
