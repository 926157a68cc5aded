"""Which threads tools and environments run on, in a real worker."""

import asyncio
import contextlib
import functools
import io
import os
import random
import signal
import sqlite3
import threading
import time

import numpy as np
import pytest

from rl4text import Reply, Sample, TextGenEnv, python_tool
from rl4text.envs.pooled import PooledEnvironments
from rl4text.envs.turns import Task
from rl4text.rewards.base import progress
from rl4text.support.event_loop import run, together
from rl4text.workers.jobs import Failure
from rl4text.workers.settings import WorkerSettings
from rl4text.workers.threads import own_cores
from tests import tiny
from tests.backends import on_ray
from tests.envs.talk import CHAT, call

N = 4
ALL, ALL_ASYNC = threading.Barrier(N), asyncio.Barrier(N)
DATABASE = sqlite3.connect(":memory:")


def is_main():
    return threading.current_thread() is threading.main_thread()


def meet():
    return ALL.wait(30)


async def meet_async():
    return await ALL_ASYNC.wait()


def draws():
    first = random.random()
    meet()
    return [first, np.random.rand(), random.random()]


def draws_then_rings():
    first = random.random()
    signal.alarm(0)
    return [first, np.random.rand(), random.random()]


def rings():
    try:
        signal.signal(signal.SIGUSR1, signal.SIG_DFL)
    except Exception:
        return "swallowed"
    return "fine"


async def rings_async():
    return rings()


def queries():
    return DATABASE.execute("select 'fine'").fetchone()[0]


def prints():
    with contextlib.redirect_stdout(io.StringIO()) as output:
        time.sleep(0.02)
        print("fine", end="")
    return output.getvalue()


def uses_the_loop():
    return asyncio.get_event_loop().run_until_complete(asyncio.sleep(0, "fine"))


def naps(seconds: float):
    time.sleep(seconds)
    return "awake"


def computes():
    end = time.thread_time() + 0.05
    while time.thread_time() < end:
        pass
    return "done"


def spins():
    while True:
        pass


def holds_the_gil():
    return 9**9 ** int("9")


def dies():
    os.kill(os.getpid(), signal.SIGKILL)


TOOLS = [is_main, meet, meet_async, draws, draws_then_rings, rings, rings_async, queries, prints, uses_the_loop]
TOOLS += [python_tool(sandbox=False), naps, computes, spins, holds_the_gil, dies]


class Keeper(TextGenEnv):
    """It notes the thread of each of its methods, in a connection that only one thread may use."""

    def __init__(self, **keys):
        super().__init__(**keys)
        self.notes = sqlite3.connect(":memory:")
        self.notes.execute("create table threads (id)")
        self.note()

    def note(self):
        self.notes.execute("insert into threads values (?)", [threading.get_ident()])
        return self.notes.execute("select count(distinct id) from threads").fetchone()[0]

    def make_sample(self, rng):
        self.note()
        return Sample(CHAT)

    def reply(self, messages):
        asked = {"meet": meet, "rings": rings}.get(messages[-1]["content"], lambda: "")
        return Reply(f"{asked()} on {self.note()} thread")


def env_fn(kind=TextGenEnv, **keys):
    limits = {"max_prompt_length": 4000, "max_episode_length": 400, "max_turns": 2, "samples": [Sample(CHAT)]}
    return functools.partial(
        kind, tokenizer=tiny.byte_tokenizer(), reward_function=lambda completion: 1, **limits | keys
    )


def in_one_worker(*env_fns, **settings):
    return contextlib.closing(PooledEnvironments(env_fns, 1, 60, WorkerSettings(**settings)))


def answers(envs, *turns, first, step=1):
    """Plays an episode for each turn, all at once, with the seeds 0, 1, and so on."""

    async def play(seed, turn):
        await envs.start(env := first + seed * step, Task(0), seed, progress)
        for text in turn, "":
            played = await envs.play(env, tiny.byte_tokenizer().encode(f"{text}<|im_end|>"))
            if isinstance(played, Failure):
                return played.message
        return played.info["completion"].messages[2]["content"]

    return run(together(*(play(*numbered) for numbered in enumerate(turns))))


KEEPERS, HASTY, SERIAL = 0, N, 2 * N
PLAIN = SERIAL + 1


@pytest.fixture(scope="module", params=["process", pytest.param("ray", marks=[pytest.mark.cluster, pytest.mark.slow])])
def envs(request):
    kinds = [env_fn(Keeper)] * N + [env_fn(tools=TOOLS, tool_timeout=0.5)] * N
    kinds += [env_fn(tools=TOOLS, tool_concurrency=1)] + [env_fn(tools=TOOLS, tool_timeout=40)] * N
    with in_one_worker(*kinds, **on_ray() if request.param == "ray" else {}) as envs:
        yield envs


@pytest.mark.parametrize("tool", ["meet", "meet_async"])
def test_tools_overlap(envs, tool):
    assert sorted(answers(envs, *[call(tool)] * N, first=PLAIN)) == list("0123")


def test_with_a_concurrency_of_1_tools_stay_on_the_main_thread(envs):
    assert answers(envs, call("is_main"), first=SERIAL) == ["true"]
    assert answers(envs, call("is_main"), first=PLAIN) == ["false"]


def test_replies_overlap_and_an_environment_keeps_to_one_thread_even_if_it_needs_the_main_one(envs):
    assert sorted(answers(envs, *["meet"] * N, first=KEEPERS)) == [f"{place} on 1 thread" for place in range(N)]
    assert answers(envs, *["rings"] * N, first=KEEPERS) == ["fine on 1 thread"] * N


@pytest.mark.parametrize("tool", ["rings", "rings_async", "queries", "prints", "uses_the_loop"])
def test_a_tool_that_needs_the_main_thread_goes_back_there(envs, tool):
    assert answers(envs, *[call(tool)] * N, first=PLAIN) == ["fine"] * N


def test_random_numbers_depend_on_neither_the_thread_nor_the_other_calls(envs):
    alone = answers(envs, call("draws_then_rings"), first=SERIAL)
    overlapping = answers(envs, *[call("draws")] * N, first=PLAIN)
    assert overlapping[:1] == alone and len(set(overlapping)) == N
    for _ in "sent back to the main thread", "kept there":
        assert answers(envs, *[call("draws_then_rings")] * N, first=PLAIN) == overlapping


@pytest.mark.slow
def test_tools_that_compute_do_not_use_up_each_others_time(envs):
    assert answers(envs, *[call("computes")] * 16, first=HASTY, step=envs.n_envs) == ["done"] * 16


def test_the_python_tool_runs_no_more_scripts_at_once_than_its_worker_has_cores(envs):
    script = "import time; start = time.time(); time.sleep(0.1); print(start, time.time())"
    spans = [[*map(float, text.split())] for text in answers(envs, *[call("python", code=script)] * N, first=PLAIN)]
    assert max(sum(start <= moment < end for start, end in spans) for moment, _ in spans) <= own_cores()


def test_tools_that_block_or_spin_are_stopped_in_the_same_worker(envs):
    workers = dict(envs.pool._supervisor.workers)
    assert answers(envs, call("naps", seconds=600), call("spins"), call("naps", seconds=0), first=HASTY) == [
        "Error: naps timed out after 0.5 s.",
        "Error: spins timed out after 0.5 s.",
        "awake",
    ]
    assert envs.pool._supervisor.workers == workers


@pytest.mark.slow
def test_a_tool_that_holds_the_gil_is_stopped(envs):
    assert answers(envs, call("naps", seconds=0.2), call("holds_the_gil"), first=HASTY) == [
        "awake",
        "Error: holds_the_gil timed out after 0.5 s.",
    ]


@pytest.mark.slow
def test_a_tool_that_kills_its_worker_fails_only_its_own_episode(envs):
    before, killer, after = answers(envs, call("naps", seconds=1), call("dies"), call("naps", seconds=1), first=PLAIN)
    assert before == after == "awake" and "died of signal 9" in killer
