"""One worker with many calls in flight."""

import asyncio
import os
import time
from contextlib import closing

import pytest

from rl4text.support.event_loop import run, together
from rl4text.workers.jobs import Failure, MethodCall, Service
from rl4text.workers.pool import Pool
from rl4text.workers.settings import WorkerSettings
from tests.backends import each_backend, on_ray  # noqa: F401

LOOP = MethodCall("act_async", on="loop")


class Acts:
    def __init__(self, _slot):
        self._all = asyncio.Barrier(8)

    def act(self, item):
        if item == "crash":
            os._exit(3)
        time.sleep(item)
        return item

    async def act_async(self, item):
        await asyncio.sleep(0.05)
        if item == "meet":
            return await self._all.wait()
        if item == "crash on a thread":
            return await asyncio.to_thread(lambda: self.act(0.05) and self.act("crash"))
        if item == "block in a callback":
            asyncio.get_running_loop().call_soon(self.act, 600)
        if item == "block in a task":
            await asyncio.gather(self.act_async("block"))
        if item in ("crash", "block"):
            self.act(600 if item == "block" else item)
        return await asyncio.sleep(600 if isinstance(item, str) else item, item)


@pytest.fixture(params=["process", pytest.param("ray", marks=[pytest.mark.cluster, pytest.mark.slow])])
def submit(request):
    """Sends each item by itself and with its own timeout, all at once, to one worker."""
    service = Service(Acts, "Acts")

    def submit(call, *timed_items):
        results = run(together(*(pool.submit(service, call, [item], timeout=timeout) for item, timeout in timed_items)))
        return [result.message if isinstance(result, Failure) else result for [result] in results]

    with closing(Pool(1, WorkerSettings(**on_ray() if request.param == "ray" else {}))) as pool:
        yield submit


def test_calls_overlap(submit):
    assert sorted(submit(LOOP, *[("meet", 60)] * 8)) == list(range(8))


@pytest.mark.parametrize("hang", [600, "block in a task"])
def test_each_call_has_its_own_deadline(submit, hang):
    assert submit(LOOP, (0.8, 60), (hang, 0.3), (0, 60)) == [0.8, "timed out after 0.3 s", 0]


def test_a_loop_that_is_blocked_outside_any_call_is_ended_too(submit):
    assert submit(LOOP, ("block in a callback", 0.3)) == ["timed out after 0.3 s"]


@pytest.mark.parametrize("crash", ["crash", "crash on a thread"])
def test_a_crash_fails_only_the_call_that_caused_it(submit, crash):
    assert submit(LOOP, (0.3, 60), (crash, 60), (0.2, 60)) == [0.3, "the worker exited with status 3", 0.2]


def test_results_that_trickle_in_are_each_heard_once(backend):
    heard = []
    with closing(Pool(1, WorkerSettings(**backend))) as pool:
        pool.map(
            Service(Acts, "Acts"), MethodCall("act"), [0, 0.4, 0.4], on_result=lambda index, _: heard.append(index)
        )
    assert heard == [0, 1, 2]
