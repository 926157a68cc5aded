"""When a reward's calls start, and which of them overlap."""

import asyncio
import threading
from contextlib import closing

import pytest

from rl4text import Completion, Sample
from rl4text.rewards import Mixture, RewardPool, load_reward
from rl4text.rewards.base import progress
from rl4text.rewards.scoring import Scorer
from rl4text.support.event_loop import run
from rl4text.workers.pool import Pool
from rl4text.workers.settings import WorkerSettings
from tests.backends import each_backend  # noqa: F401

ONE = Completion(Sample("p"), "")


async def appears(path):
    async with asyncio.timeout(30):
        while not path.exists():
            await asyncio.sleep(0.01)


def test_a_group_is_scored_while_another_is_still_being_played(tmp_path, backend):
    def size(completions):
        (tmp_path / "scored").touch()
        return [len(completions)] * len(completions)

    async def play():
        rows = [asyncio.Future() for _ in range(5)]
        scores = asyncio.create_task(scorer.submit(rows, "aaabb", progress))
        for row in 0, 3, 4:
            rows[row].set_result(ONE)
        await appears(tmp_path / "scored")
        for row in 1, 2:
            rows[row].set_result(ONE)
        return [score.value for score in await scores]

    with closing(Pool(1, WorkerSettings(**backend))) as pool:
        scorer = Scorer.of(pool, load_reward(size).with_options(scope="group"), 60)
        assert run(play()) == [3, 3, 3, 2, 2]


@pytest.mark.parametrize("n_workers", [None, 0, 1])
def test_a_mixtures_async_parts_overlap_and_its_def_parts_stay_on_the_main_thread(tmp_path, n_workers):
    async def meet(own, other):
        (tmp_path / own).touch()
        await appears(tmp_path / other)
        return 1

    async def first(completion):
        return await meet("first", "second")

    async def second(completion):
        return await meet("second", "first")

    def on_main(completion):
        return threading.current_thread() is threading.main_thread()

    mixture = Mixture([first, on_main, second])
    if n_workers is None:
        assert mixture([ONE])[0].value == 3
    else:
        with RewardPool(mixture, n_workers=n_workers) as pool:
            assert pool([ONE])[0].value == 3
