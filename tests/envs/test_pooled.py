"""Users' code in a real worker: it runs once, as in a plain script, and no episode sees another's state."""

import asyncio
import contextlib
import contextvars
import decimal
import functools
import io
import math
import os
import random
import signal
import sqlite3
import subprocess
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import pytest

from rl4text import Reply, Sample, TextGenEnv, TextVecEnv, python_tool
from rl4text.envs import pooled
from rl4text.envs.connections import NotReady
from rl4text.envs.pooled import PooledEnvironments
from rl4text.envs.turns import Replaced, Task
from rl4text.rewards.base import progress
from rl4text.support.event_loop import ready, run, together
from rl4text.workers.jobs import Failure
from rl4text.workers.settings import WorkerSettings
from rl4text.workers.threads import own_cores
from tests import tiny
from tests.backends import on_ray
from tests.envs.talk import CHAT, call
from tests.processes import alive, wait_until
from tests.rewards import unruly

N = 4
ALL, ALL_ASYNC = threading.Barrier(N), asyncio.Barrier(N)
DATABASE = sqlite3.connect(":memory:")
OWNER = contextvars.ContextVar("owner")
NEW = "a new episode"
PROCESSES = []


def note(path: str, text: str = "called"):
    with Path(path).open("a") as file:
        print(text, file=file)


def as_in_a_script(log: str):
    """Each of these works only on the main thread, or only outside an event loop."""
    note(log)
    signal.signal(signal.SIGUSR1, signal.SIG_DFL)
    sqlite3.connect(":memory:").close()
    with contextlib.redirect_stdout(io.StringIO()) as output:
        print(asyncio.run(asyncio.sleep(0.01, "fine")), *DATABASE.execute("select 1").fetchone(), end="")
    return output.getvalue()


async def uses_signals():
    await asyncio.sleep(0)
    signal.signal(signal.SIGUSR1, signal.SIG_DFL)
    return "fine"


def is_patched():
    functions = signal.alarm, os.chdir, sqlite3.connect, random.random, np.random.rand
    return any(isinstance(function, functools.partial) or hasattr(function, "__wrapped__") for function in functions)


def meet():
    return ALL.wait(30)


async def meet_async():
    return await ALL_ASYNC.wait()


def draws():
    return [random.random(), np.random.rand(), random.random()]


async def draws_async():
    async def later():
        await meet_async()
        return np.random.rand()

    return [random.random(), *await asyncio.gather(later()), random.random()]


def naps(seconds: float):
    time.sleep(seconds)
    return "awake"


async def naps_async(seconds: float):
    await asyncio.sleep(seconds)
    return "awake"


async def blocks_async(seconds: float):
    await asyncio.sleep(0)
    return naps(seconds)


async def spans_async():
    start = time.time()
    await asyncio.sleep(0.05)
    return f"{start} {time.time()}"


async def will_not_stop():
    for _ in range(2):
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(600)


def holds_the_gil():
    return 9**9 ** int("9")


def starts_a_process():
    PROCESSES.append(subprocess.Popen(["sleep", "600"]))
    return PROCESSES[-1].pid


def waits_for_the_process():
    PROCESSES.pop().wait()


def waits_for_a_file(path: str):
    wait_until(Path(path).exists)


def dies():
    time.sleep(0.2)
    os.kill(os.getpid(), signal.SIGKILL)


async def dies_async():
    await asyncio.sleep(0.2)
    os.kill(os.getpid(), signal.SIGKILL)


def hangs_in_c():
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])
    unruly.misbehave("spin")


TOOLS = [note, as_in_a_script, uses_signals, is_patched, meet, meet_async, draws, draws_async, naps, naps_async]
TOOLS += [blocks_async, spans_async, will_not_stop, holds_the_gil, dies, dies_async, hangs_in_c]
TOOLS += [starts_a_process, waits_for_the_process, waits_for_a_file, python_tool(sandbox=False)]


class Desk(TextGenEnv):
    """Each episode works in a folder of its own, which it deletes in the end."""

    def __init__(self, **keys):
        super().__init__(**keys)
        decimal.getcontext().prec = 3

    def begin_episode(self):
        os.chdir(folder := Path(tempfile.mkdtemp()).resolve())
        self.folder = str(folder)
        OWNER.set(self.folder)

    def is_home(self):
        return str(Path.cwd()) == self.folder == OWNER.get() and str(decimal.Decimal(1) / 3) == "0.333"

    async def is_home_async(self):
        await meet_async()
        shell = await asyncio.wait_for(asyncio.create_subprocess_exec("pwd", stdout=subprocess.PIPE), 30)
        return self.is_home() and (await shell.communicate())[0].decode().strip() == self.folder

    def slow(self):
        return naps(0.8)

    async def reply(self, messages):
        return Reply(str(await meet_async()) if messages[-1]["content"] == "meet" else "")

    def end_episode(self):
        assert self.is_home()
        Path.cwd().rmdir()


def env_fn(kind=TextGenEnv, **keys):
    limits = {"max_prompt_length": 6000, "max_episode_length": 900, "samples": [Sample(CHAT)]}
    return functools.partial(
        kind, tokenizer=tiny.byte_tokenizer(), **{"reward_function": lambda completion: 1} | limits | keys
    )


def in_one_worker(*env_fns, timeout=60, **settings):
    return contextlib.closing(PooledEnvironments(env_fns, 1, timeout, WorkerSettings(**settings)))


def ids(text):
    return tiny.byte_tokenizer().encode(f"{text}<|im_end|>")


def answers(envs, *turns, first):
    """Plays an episode of two turns for each, all at once, with the seeds 0, 1, and so on."""

    async def play(env, turn):
        for text in turn, "":
            played = await envs.play(env, ids(text))
            if isinstance(played, Failure | Replaced):
                return getattr(played, "message", NEW)
        return played.info["completion"].messages[2]["content"]

    run(together(*(envs.start(first + seed, Task(0), seed, progress) for seed in range(len(turns)))))
    return run(together(*(play(*numbered) for numbered in enumerate(turns, first))))


PLAIN, HASTY, THREADED, HASTY_THREADED, PAIRS, DESKS = range(0, 6 * N, N)
HASTY_DESK, BRISK = 6 * N, 6 * N + 1


@pytest.fixture(scope="module", params=["process", pytest.param("ray", marks=[pytest.mark.cluster, pytest.mark.slow])])
def envs(request):
    kinds = [
        env_fn(tools=TOOLS, tool_timeout=40),
        env_fn(tools=TOOLS, tool_timeout=0.5),
        env_fn(tools=TOOLS, tool_timeout=40, tool_concurrency=N),
        env_fn(tools=TOOLS, tool_timeout=0.5, tool_concurrency=N),
        env_fn(tools=TOOLS, tool_timeout=40, tool_concurrency=2),
        env_fn(Desk, tools=["is_home", "is_home_async"], tool_concurrency=N, max_turns=2),
    ]
    kinds = [*(kind for kind in kinds for _ in range(N)), env_fn(Desk, tools=["slow"], tool_timeout=0.5, max_turns=2)]
    kinds.append(env_fn(tools=TOOLS, tool_timeout=3))
    with in_one_worker(*kinds, **on_ray() if request.param == "ray" else {}) as envs:
        yield envs


def worker_of(envs):
    return envs.pool._supervisor.workers.get(0)


def most_at_once(results):
    spans = [[*map(float, text.split())] for text in results]
    return max(sum(start <= moment < end for start, end in spans) for moment, _ in spans)


def test_a_def_tool_runs_once_for_each_call_as_in_a_plain_script(envs, tmp_path):
    assert answers(envs, *[call("as_in_a_script", log=str(tmp_path / "log"))] * N, first=PLAIN) == ["fine 1"] * N
    assert len((tmp_path / "log").read_text().split()) == N
    assert answers(envs, call("is_patched"), call("uses_signals"), first=PLAIN) == ["false", "fine"]


@pytest.mark.parametrize(("turn", "first"), [(call("meet_async"), PLAIN), (call("meet"), THREADED), ("meet", DESKS)])
def test_async_tools_and_replies_overlap_and_so_do_def_tools_on_threads(envs, turn, first):
    assert sorted(answers(envs, *[turn] * N, first=first)) == list("0123")


def test_tool_concurrency_limits_async_calls_too(envs):
    assert most_at_once(answers(envs, *[call("spans_async")] * N, first=PAIRS)) <= 2


def test_the_python_tool_runs_no_more_scripts_at_once_than_its_worker_has_cores(envs):
    script = "import time; start = time.time(); time.sleep(0.1); print(start, time.time())"
    assert most_at_once(answers(envs, *[call("python", code=script)] * N, first=PLAIN)) <= own_cores()


def test_random_numbers_do_not_depend_on_the_other_calls(envs):
    in_turn = answers(envs, *[call("draws")] * N, first=PLAIN)
    assert answers(envs, *[call("draws_async")] * N, first=PLAIN) == in_turn and len(set(in_turn)) == N


@pytest.mark.parametrize("tool", ["is_home", "is_home_async"])
def test_each_episode_keeps_its_own_folder_and_context_variables(envs, tool):
    run(together(*(envs.start(DESKS + env, Task(0), 0, progress) for env in range(N))))  # These are abandoned.
    assert answers(envs, *[call(tool)] * N, first=DESKS) == ["true"] * N


def test_late_tools_are_stopped_in_the_same_worker(envs):
    assert answers(envs, call("slow"), first=HASTY_DESK) == ["Error: slow timed out after 0.5 s."]
    worker, [pid] = worker_of(envs), answers(envs, call("starts_a_process"), first=PLAIN)
    turns = [call("holds_the_gil"), call("waits_for_the_process"), call("will_not_stop")]
    results = answers(envs, *turns, call("blocks_async", seconds=600), first=HASTY)
    assert all(result.endswith("timed out after 0.5 s.") for result in results)
    assert worker_of(envs) is worker
    wait_until(lambda: not alive(int(pid)))


@pytest.mark.parametrize("other", ["naps", "blocks_async"])
def test_a_call_is_not_charged_for_the_time_in_which_others_hold_the_thread(envs, other):
    async def both():
        waiting = asyncio.create_task(envs.play(BRISK, ids(call("naps_async", seconds=0.2))))
        await envs.play(PLAIN, ids(call(other, seconds=3.2)))
        await waiting
        return [(await envs.play(env, ids(""))).info["completion"].messages[2]["content"] for env in (BRISK, PLAIN)]

    run(together(*(envs.start(env, Task(0), 0, progress) for env in (BRISK, PLAIN))))
    assert run(both()) == ["awake", "awake"]


@pytest.mark.slow
def test_a_worker_with_a_late_thread_is_replaced_only_when_no_episode_would_be_lost(envs):
    run(envs.start(PLAIN, Task(0), 0, progress))
    run(envs.play(PLAIN, ids(call("naps", seconds=0))))
    worker = worker_of(envs)
    assert answers(envs, call("naps", seconds=600), first=HASTY_THREADED) == ["Error: naps timed out after 0.5 s."]
    assert run(envs.play(PLAIN, ids(""))).info["completion"].messages[2]["content"] == "awake"
    wait_until(lambda: worker_of(envs) is not worker)


@pytest.mark.slow
@pytest.mark.parametrize("killer", ["dies", "dies_async"])
def test_when_a_tool_kills_its_worker_its_episode_fails_the_others_are_replaced_and_no_call_is_repeated(
    envs, killer, tmp_path
):
    noted = call("note", path=str(tmp_path / "log"))
    run(envs.start(PAIRS, Task(0), 0, progress))
    run(envs.play(PAIRS, ids(noted)))
    in_flight, culprit = answers(envs, noted + call("naps_async", seconds=600), call(killer), first=PLAIN)
    assert in_flight == NEW and "died of signal 9" in culprit
    assert isinstance(run(envs.play(PAIRS, ids(""))), Replaced)  # This one was between two turns.
    assert len(run(envs.play(PAIRS, ids(""))).info["completion"].messages) == 2
    assert (tmp_path / "log").read_text().split() == ["called"] * 2


@pytest.mark.slow
def test_of_calls_on_threads_the_one_that_kills_the_worker_is_found_out_the_second_time(envs, tmp_path):
    turns = {THREADED: call("waits_for_a_file", path=str(tmp_path / "go")), THREADED + 1: call("dies")}
    assert answers(envs, *turns.values(), first=THREADED) == [NEW, NEW]
    (tmp_path / "go").touch()
    innocent, culprit = run(together(*(envs.play(env, ids(turn)) for env, turn in turns.items())))
    assert not isinstance(innocent, Failure) and "died of signal 9" in culprit.message


@pytest.mark.slow
def test_a_turn_gets_its_tools_time_on_top_of_the_timeout_and_then_its_worker_is_killed():
    with in_one_worker(*[env_fn(tools=TOOLS, tool_timeout=3)] * 2, timeout=0.5) as envs:
        envs._send = functools.partial(envs._send, timeout=120)  # Only turns are hurried, and not a cold start.
        assert answers(envs, call("naps", seconds=0.8), first=0) == ["awake"]
        assert answers(envs, call("naps_async", seconds=600), call("hangs_in_c"), first=0) == [
            NEW,
            "timed out after 6.5 s",
        ]


@pytest.mark.slow
def test_under_stock_sb3_an_episode_whose_tool_has_run_is_truncated_with_its_worker(tmp_path):
    with contextlib.closing(TextVecEnv([env_fn(tools=[note])], n_workers=1)) as env:
        start = env.reset()
        for token in ids(call("note", path=str(tmp_path / "log"))):
            last = env.step([token])[0]
        os.kill(worker_of(env.environments)._process.pid, signal.SIGKILL)
        observation, _, [done], [info] = env.step([65])
    assert done and info["TimeLimit.truncated"] and (tmp_path / "log").read_text() == "called\n"
    np.testing.assert_equal([observation, info["terminal_observation"]["input_ids"]], [start, last["input_ids"][0]])


def test_waiting_for_def_tools_is_pointed_out_once(envs, caplog, monkeypatch):
    monkeypatch.setattr(pooled, "_NOTABLE_WAIT", 2)
    envs._said.clear()
    monkeypatch.setattr(envs, "_began_at", math.inf)  # So a busy machine cannot make the waits seem a small share.
    for tool, first, count in ("naps_async", PLAIN, 0), ("naps", THREADED, 0), ("naps", PLAIN, 1):
        envs._blocked_seconds.clear()
        answers(envs, *[call(tool, seconds=0.7)] * N, first=first)
        assert caplog.text.count("env.tool_concurrency") == count


def test_an_episode_that_waits_to_begin_is_stalled_only_while_no_other_is_under_way():
    class Turnstile(TextGenEnv):
        def begin_episode(self):
            told.append(self._stalled_seconds)
            if len(told) < 5:
                raise NotReady

    async def behind_another():
        await envs.start(0, Task(0), 0, progress)
        await asyncio.create_task(envs.start(1, Task(0), 0, progress))

    told = []
    with contextlib.closing(PooledEnvironments([env_fn(), env_fn(Turnstile)], 0, 60)) as envs:
        run(behind_another())
        assert told == [0] * 5
        told.clear()
        run(envs.start(1, Task(0), 0, progress))  # The first has been abandoned.
        assert told == sorted(set(told)) and len(told) == 5


def test_a_def_reward_does_not_hold_up_an_environment_that_has_no_code_of_the_users(tmp_path):
    def waits(completion):
        (tmp_path / "scoring").touch()
        wait_until((tmp_path / "played").exists)
        return 1

    async def play_meanwhile():
        await envs.start(0, Task(0), 0, progress)
        completion = (await envs.play(0, ids("a"))).info["completion"]
        scoring = asyncio.create_task(envs.score([0], [ready(completion)], None, progress))
        await asyncio.to_thread(wait_until, (tmp_path / "scoring").exists)
        await envs.start(0, Task(1), 0, progress)
        await envs.play(0, ids("b"))
        (tmp_path / "played").touch()
        return await scoring

    with in_one_worker(env_fn(reward_function=waits)) as envs:
        assert [score.value for score in run(play_meanwhile())] == [1]
