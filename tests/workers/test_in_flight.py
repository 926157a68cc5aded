"""One worker with many calls in flight."""

import asyncio
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from rl4text.support.event_loop import run, together
from rl4text.workers.jobs import Call, Failure, Service
from rl4text.workers.pool import Pool
from rl4text.workers.settings import WorkerSettings
from tests.backends import each_backend, on_ray  # noqa: F401

THREADS, LOOP = Call("act", on="threads"), Call("act_async", on="loop")


class Acts:
    def __init__(self, _slot):
        self._threads, self._all = ThreadPoolExecutor(8), threading.Barrier(8)
        self._all_async = asyncio.Barrier(8)

    def thread_for(self, item):
        return self._threads

    def act(self, item):
        if item == "meet":
            return self._all.wait(30)
        if item == "crash":
            os._exit(3)
        time.sleep(item)
        return item

    async def act_async(self, item):
        if item == "meet":
            return await self._all_async.wait()
        return self.act(item) if item == "crash" else await asyncio.sleep(item, item)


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
    for call in THREADS, LOOP:
        assert sorted(submit(call, *[("meet", 60)] * 8)) == list(range(8))


@pytest.mark.parametrize("call", [THREADS, LOOP], ids=["threads", "loop"])
def test_each_call_has_its_own_deadline(submit, call):
    assert submit(call, (0.8, 60), (600, 0.3), (0, 60)) == [0.8, "timed out after 0.3 s", 0]


@pytest.mark.parametrize("call", [THREADS, LOOP], ids=["threads", "loop"])
def test_a_crash_fails_only_the_call_that_caused_it(submit, call):
    assert submit(call, (0.2, 60), ("crash", 60), (0.1, 60)) == [0.2, "the worker exited with status 3", 0.1]


def test_results_that_trickle_in_are_each_heard_once(backend):
    heard = []
    with closing(Pool(1, WorkerSettings(**backend))) as pool:
        pool.map(Service(Acts, "Acts"), Call("act"), [0, 0.4, 0.4], on_result=lambda index, _: heard.append(index))
    assert heard == [0, 1, 2]
