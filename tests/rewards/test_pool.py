"""RewardPool, and through it the supervised workers."""

import asyncio
import contextlib
import json
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import cloudpickle
import pytest

from rl4text import Completion, RewardError, Sample, Score, UsageError
from rl4text.rewards import LazyReward, Mixture, Reward, RewardPool
from rl4text.workers.process import ProcessWorker
from rl4text.workers.threads import cores
from tests.backends import each_backend  # noqa: F401
from tests.processes import alive, descendants, wait_until
from tests.rewards import unruly

DEADLINE = 2
"""The seconds after which a call that hangs is ended. Calls that return at once must meet it on a loaded machine."""


def completions(*texts, prompt="p"):
    return [Completion(Sample(prompt), str(text)) for text in texts]


def values(scores):
    return [score.value for score in scores]


def note(path, text):
    with Path(path).open("a") as file:
        file.write(f"{text}\n")


@pytest.mark.parametrize("function", [unruly.single, unruly.batched])
def test_of_a_thousand_exactly_the_faulty_fail(function, backend):
    faults = dict(zip([0, 333, 334, 500, 777, 999], unruly.FAULTS, strict=True))
    with RewardPool(function, timeout=DEADLINE, **backend) as pool:
        scores = pool(completions(*(faults.get(row, row) for row in range(1000))))
    assert values(scores) == [None if row in faults else row for row in range(1000)]
    assert {row for row, score in enumerate(scores) if score.error} == faults.keys()
    for row, fault in faults.items():
        assert unruly.FAULTS[fault] in scores[row].error


def test_faults_among_overlapping_async_calls_fail_alone(backend):
    with RewardPool(unruly.waiting, timeout=DEADLINE, **backend) as pool:
        scores = pool(completions(1, "raise", 2, "spin", 3, "die", "exit", "nan", 4))
    assert values(scores) == [1, None, 2, None, 3, None, None, None, 4]


def test_an_error_has_the_rewards_own_traceback():
    with RewardPool(unruly.single, n_workers=1) as pool:
        (score,) = pool(completions("raise"))
    assert "unruly.py" in score.error
    assert "1 / 0" in score.error
    assert "scoring.py" not in score.error


def test_no_finished_score_is_computed_again(tmp_path, backend):
    def noted(completion):
        note(tmp_path / "calls", completion)
        return unruly.misbehave(completion)

    texts = [*range(20), "die", *range(20, 40), "spin", 40]
    with RewardPool(noted, n_workers=1, timeout=DEADLINE, **backend) as pool:
        pool(completions(*texts))
    assert (tmp_path / "calls").read_text().split() == [str(text) for text in texts]


def test_a_batch_that_hides_a_hang_gets_under_twice_the_timeout_in_all():
    """The two deadlines that it runs into are stated in the errors."""
    with RewardPool(unruly.batched, n_workers=1, timeout=0.6) as pool:
        sent, real = [], pool._scorer.pool.submit
        pool._scorer.pool.submit = lambda *args, **how: sent.append(how.get("timeout") or 0) or real(*args, **how)
        assert values(pool(completions(1, "spin", 2))) == [1, None, 2]
    assert 0.6 < sum(sent) < 1.2


def test_the_deadline_is_for_each_call_and_excludes_loading(backend):
    def make():
        time.sleep(1.2 * DEADLINE)
        return lambda completion: time.sleep(DEADLINE / 10) or 1

    with contextlib.closing(RewardPool(LazyReward(make), n_workers=1, timeout=DEADLINE, **backend)) as pool:
        assert values(pool(completions(*range(12)))) == [1] * 12


def test_on_failure_gives_a_number_and_keeps_the_error():
    with RewardPool(unruly.single, timeout=DEADLINE, on_failure=-1) as pool:
        scores = pool(completions("spin", 2, "nan"))
    assert values(scores) == [-1, 2, -1]
    assert [score.error is not None for score in scores] == [True, False, True]


def test_a_worker_killed_while_idle_costs_no_score(backend):
    with RewardPool(lambda completion: os.getpid(), n_workers=1, **backend) as pool:
        first = int(pool(completions(1))[0].value)
        os.kill(first, signal.SIGKILL)
        scores = pool(completions(1, 2))
    assert all(score.error is None and score.value != first for score in scores)


def test_a_deadline_kills_the_processes_that_a_reward_started(tmp_path, backend):
    def spawner(completion):
        for own_session in False, True:
            note(tmp_path / "pids", subprocess.Popen(["sleep", "600"], start_new_session=own_session).pid)
        time.sleep(600)

    with RewardPool(spawner, n_workers=1, timeout=DEADLINE, **backend) as pool:
        assert "timed out" in pool(completions(1))[0].error
        pids = [int(pid) for pid in (tmp_path / "pids").read_text().split()]
        assert len(pids) == 2
        wait_until(lambda: not any(map(alive, pids)))


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_reward_may_use_multiprocessing(method):
    def parallel(completion):
        with multiprocessing.get_context(method).Pool(1) as inner:
            return inner.apply(abs, [-int(completion)])

    with RewardPool(parallel, n_workers=1) as pool:
        assert values(pool(completions(3, 4))) == [3, 4]


def test_closing_leaves_no_process_even_if_a_worker_will_not_exit():
    before = descendants()
    with RewardPool(lambda completion: threading.Thread(target=time.sleep, args=[600]).start() or 1) as pool:
        assert values(pool(completions(1, 2))) == [1, 1]
        started = descendants() - before
    assert started
    assert not any(map(alive, started))


def test_a_script_needs_no_main_guard_and_its_death_leaves_no_worker(tmp_path, backend):
    script = f"""
        import ctypes, os, pathlib
        from rl4text import Completion, Sample
        from rl4text.rewards import RewardPool

        def hang(completion):
            pathlib.Path({str(tmp_path)!r}, str(os.getpid()) + ".pid").touch()
            ctypes.PyDLL(None).sleep(600)

        RewardPool(hang, timeout=600, **{backend})([Completion(Sample("p"), "a"), Completion(Sample("p"), "b")])
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(script))
    with subprocess.Popen([sys.executable, tmp_path / "script.py"]) as parent:
        try:
            wait_until(lambda: len(list(tmp_path.glob("*.pid"))) == 2)
            workers = descendants(parent.pid) | {int(file.stem) for file in tmp_path.glob("*.pid")}
        finally:
            parent.kill()
    wait_until(lambda: not any(map(alive, workers)))


def test_what_a_reward_prints_goes_to_standard_error(capfd):
    with RewardPool(lambda completion: print("python") or os.write(1, b"below python\n"), n_workers=1) as pool:
        assert values(pool(completions(1))) == [13]
    output, errors = capfd.readouterr()
    assert output == ""
    assert "python\nbelow python" in errors


def test_workers_share_the_cores_and_load_nothing_heavy(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")

    def inside(completion):
        heavy = sorted({"torch", "transformers", "tensorflow"} & sys.modules.keys())
        return {"score": 0, "heavy": heavy, "environment": dict(os.environ)}

    with RewardPool(Mixture(["math", inside]), n_workers=2) as pool:
        extras = pool([Completion(Sample("p", "2"), "#### 2")])[0].extras
    assert (extras["math"], extras["inside/heavy"]) == (1, [])
    assert extras["inside/environment"]["OMP_NUM_THREADS"] == str(max(1, cores() // 2))
    assert extras["inside/environment"]["TF_NUM_INTRAOP_THREADS"] == str(max(1, cores() // 2))
    assert extras["inside/environment"]["TF_FORCE_GPU_ALLOW_GROWTH"] == "true"


def ranks(completions, **_):
    return [sorted(completions).index(text) for text in completions]


@pytest.mark.parametrize("scope", ["completion", "group", "iteration"])
def test_no_score_depends_on_the_number_of_workers(scope):
    batch = [Completion(Sample(f"p{row // 5}"), f"{row * 37 % 100:02}") for row in range(100)]
    found = [values(RewardPool(ranks, n_workers=n, scope=scope)(batch)) for n in (0, 1, 3)]
    assert found[0] == found[1] == found[2]
    assert max(found[0]) == {"completion": 15, "group": 4, "iteration": 99}[scope]


def test_a_fault_fails_its_whole_group_and_no_other(backend):
    batch = completions(1, "nan", prompt="a") + completions(2, 3, prompt="b") + completions("die", 4, prompt="c")
    with RewardPool(unruly.batched, scope="group", **backend) as pool:
        assert values(pool(batch)) == [None, None, 2, 3, None, None]


@pytest.mark.parametrize(
    ("size", "scope", "groups", "expected"),
    [
        (4, "completion", None, [4, 4, 4]),
        (7, "completion", "aaabbbcccddd", [6, 6]),
        (2, "completion", "aaaaabcddddd", [5, 2, 5]),
        (7, "group", "aaaabbbbbbcd", [4, 7, 1]),
    ],
)
def test_a_dispatch_holds_whole_groups_up_to_its_size(monkeypatch, size, scope, groups, expected):
    sent, send = [], ProcessWorker.send
    monkeypatch.setattr(ProcessWorker, "send", lambda self, order: sent.append(order) or send(self, order))
    with RewardPool(unruly.single, scope=scope, dispatch_size=size, n_workers=1) as pool:
        assert values(pool._scorer.score(completions(*range(12)), groups)) == list(range(12))
    jobs = [pickle.loads(order.body) for order in sent]
    assert [sum(map(len, calls)) for call, calls in jobs if call.method == "score"] == expected


@pytest.mark.parametrize("concurrency", [1, 6])
def test_concurrency_counts_calls_in_flight_over_all_workers(tmp_path, concurrency):
    async def slow(completion):
        note(tmp_path / "log", 1)
        await asyncio.sleep(0.1)
        note(tmp_path / "log", -1)
        return int(completion)

    with RewardPool(slow, n_workers=2, concurrency=concurrency) as pool:
        assert values(pool(completions(*range(12)))) == list(range(12))
    changes = [int(change) for change in (tmp_path / "log").read_text().split()]
    assert concurrency // 2 <= max(sum(changes[:end]) for end in range(len(changes))) <= concurrency


class Locked(Reward):
    def __init__(self, log=None):
        self.tools = {"lock": threading.Lock()}
        if log:
            note(log, os.getpid())

    def __call__(self, completions):
        return [Score(1.0) for _ in completions]


def test_a_lazy_reward_is_built_once_in_each_worker_and_never_here(tmp_path):
    with RewardPool(LazyReward(Locked, tmp_path / "builds")) as pool:
        for _ in range(3):
            assert values(pool(completions(*range(50)))) == [1] * 50
    builders = (tmp_path / "builds").read_text().split()
    assert len(builders) == len(set(builders)) == 2
    assert str(os.getpid()) not in builders


def test_a_lazy_reward_that_has_been_used_still_reaches_a_worker():
    reward = LazyReward(Locked)
    reward(completions(1))
    assert len(cloudpickle.dumps(reward)) < 2000
    assert values(RewardPool(reward, n_workers=1)(completions(1))) == [1]


@pytest.mark.parametrize("send", [RewardPool, cloudpickle.dumps])
def test_what_cannot_be_pickled_is_named(send):
    with pytest.raises(UsageError, match=r"\.tools\['lock'\] cannot be pickled.*LazyReward"):
        send(Locked())


def test_a_closures_variable_that_cannot_be_pickled_is_named():
    guard = threading.Lock()
    with pytest.raises(UsageError, match=r"guard cannot be pickled"):
        RewardPool(lambda completion: guard.locked())


@pytest.mark.parametrize(("order", "cause"), [("raise", "ZeroDivisionError"), ("die", "exited with status 3")])
def test_a_reward_that_cannot_load_raises(order, cause, backend):
    pool = RewardPool(LazyReward(unruly.misbehave, order), on_failure=0, **backend)
    with contextlib.closing(pool), pytest.raises(RewardError, match=f"(?s)cannot load.*{cause}"):
        pool(completions(1))


def test_negative_and_large_scores_are_left_as_they_are():
    with RewardPool(unruly.single, n_workers=1) as pool:
        assert values(pool(completions(-7.5, 1e30, "inf"))) == [-7.5, 1e30, None]
        assert pool([]) == []


@pytest.mark.slow
def test_bleurt_in_workers_gives_googles_scores(shared_data):
    rows = [json.loads(line) for line in (shared_data / "bleurt/expected.jsonl").read_text().splitlines()]
    layouts = ["wordpiece", "sentencepiece"]
    parts = [{"id": "bleurt", "name": name, "args": {"checkpoint": shared_data / "bleurt" / name}} for name in layouts]
    with RewardPool(Mixture(parts), n_workers=1, timeout=120) as pool:
        scores = pool([Completion(Sample("", row["reference"]), row["candidate"]) for row in rows])
    for name in layouts:
        assert [score.extras[name] for score in scores] == pytest.approx([row[name] for row in rows], abs=1e-4)


def test_an_async_deadline_ends_the_threads_and_processes_that_the_call_started(tmp_path, backend):
    async def leaky(completion):
        if completion == "hang":
            note(tmp_path / "pid", (await asyncio.create_subprocess_exec("sleep", "600")).pid)
            await asyncio.to_thread(time.sleep, 600)
        return os.getpid()

    with RewardPool(leaky, n_workers=1, timeout=DEADLINE, **backend) as pool:
        first, late = pool(completions("fine", "hang"))
        assert late.error == f"timed out after {DEADLINE} s"
        wait_until(lambda: not alive(int((tmp_path / "pid").read_text())))
        assert values(pool(completions("fine"))) not in ([first.value], [None])


def test_a_pool_inside_something_else_keeps_its_own_workers_and_options():
    inner = RewardPool(unruly.single, n_workers=1, timeout=DEADLINE, on_failure=-1)
    assert values(RewardPool(Mixture([inner]), n_workers=0)(completions(1, "spin", 2))) == [1, -1, 2]


def test_options_that_cannot_act_inside_a_factorys_mixture_are_refused():
    with pytest.raises(UsageError, match="on_failure of single would be ignored"):
        RewardPool(LazyReward(Mixture, [{"id": unruly.single, "on_failure": 0}]), n_workers=0)(completions(1))


def test_a_rewards_own_processes_get_the_users_python_path(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", "mine")
    assert values(RewardPool(lambda completion: os.environ["PYTHONPATH"] == "mine", n_workers=1)(completions(1))) == [1]
