"""Where async rewards run."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from rl4text import Completion, Sample
from rl4text.rewards import Mixture, RewardPool, load_reward
from rl4text.rewards.progress import of_this_call
from rl4text.support import event_loop

HALF = Completion(Sample("p", "$0.5$"), r"\boxed{\frac{1}{2}}")


@pytest.mark.parametrize("n_workers", [0, 1])
def test_math_verify_inside_try_scores_as_under_asyncio_run_also_beside_a_def_reward(n_workers):
    def slow(completion):
        time.sleep(0.05)
        return 0

    async def verified(completion, ground_truth):
        from math_verify import parse, verify

        await asyncio.sleep(0)
        try:
            return float(verify(parse(ground_truth), parse(completion)))
        except Exception:
            return 0.0

    assert asyncio.run(verified(HALF.text, HALF.sample.ground_truth)) == 1
    with RewardPool(Mixture([slow, verified]), n_workers=n_workers, timeout=120) as pool:
        assert [score.value for score in pool([HALF] * 3)] == [1] * 3


def test_the_main_threads_calls_share_one_loop_and_other_threads_and_a_notebook_another():
    async def loop_id(completion):
        return id(asyncio.get_running_loop())

    async def cell():
        return reward([HALF])

    reward = load_reward(loop_id)
    with ThreadPoolExecutor(1) as thread:
        assert reward([HALF]) == reward([HALF]) != thread.submit(reward, [HALF]).result() == asyncio.run(cell())


def test_calls_from_two_threads_overlap():
    both = asyncio.Barrier(2)

    async def meet(completion):
        return await both.wait()

    reward = load_reward(meet).with_options(timeout=60)
    with ThreadPoolExecutor(2) as threads:
        assert {score.value for [score] in threads.map(reward, [[HALF]] * 2)} == {0, 1}


def test_the_loop_works_on_after_ctrl_c():
    async def interrupted(completion):
        if completion == "stop":
            raise KeyboardInterrupt
        return 1

    reward = load_reward(interrupted)
    with pytest.raises(KeyboardInterrupt):
        reward([Completion(Sample("p"), "stop")])
    with ThreadPoolExecutor(1) as thread:
        assert reward([HALF])[0].value == thread.submit(reward, [HALF]).result()[0].value == 1


def test_giving_up_on_a_mixture_leaves_no_task_waiting_for_an_episode():
    async def give_up(scorer):
        before = asyncio.all_tasks()
        rows = [asyncio.get_running_loop().create_future() for _ in range(3)]
        rows[0].set_result(HALF)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(scorer.submit(rows, None, of_this_call.get()), 0.2)
        await asyncio.sleep(0)
        return asyncio.all_tasks() - before

    with RewardPool(Mixture(["length", "repetition"]), n_workers=0) as pool:
        assert not event_loop.run(give_up(pool._own_scorer()))
