"""Rewards that draw random numbers."""

import asyncio
import random

import numpy as np
import pytest
import torch

from rl4text import Completion, Sample
from rl4text.rewards import Mixture, Reward, RewardPool, load_reward

BATCH = [Completion(Sample("p"), str(seed), seed=seed) for seed in range(40)]


def scored(reward, n_workers=0, batch=BATCH):
    with RewardPool(reward, n_workers=n_workers) as pool:
        return pool(batch)


def first_draws(seed):
    return [random.Random(seed).random(), np.random.RandomState(seed).rand()]


@pytest.mark.parametrize("n_workers", [0, 2])
def test_each_call_starts_from_its_first_completions_seed(n_workers):
    def single(completion):
        return {"score": 0, "draws": [random.random(), np.random.rand()]}

    def batched(completions):
        return [random.random()] * len(completions)

    assert [score.extras["draws"] for score in scored(single, n_workers)] == [first_draws(seed) for seed in range(40)]
    assert [score.value for score in scored(batched, n_workers)] == [first_draws(n // 16 * 16)[0] for n in range(40)]


def test_torch_is_seeded_too():
    expected = [torch.rand(1, generator=torch.Generator().manual_seed(seed)).item() for seed in range(40)]
    assert [score.value for score in scored(lambda completion: torch.rand(1))] == expected


@pytest.mark.parametrize("n_workers", [0, 2])
def test_an_async_call_keeps_its_sequence_while_others_run(n_workers):
    async def waits(completion):
        first = random.random(), np.random.normal()
        await asyncio.sleep(int(completion) % 3 / 1000)
        return {"score": 0, "draws": [*first, random.random(), np.random.normal()]}

    for seed, score in enumerate(scored(waits, n_workers)):
        python, numpy = random.Random(seed), np.random.RandomState(seed)
        assert score.extras["draws"] == [python.random(), numpy.normal(), python.random(), numpy.normal()]


def test_a_seeded_async_call_is_still_cancelled_at_its_deadline():
    async def hangs(completion):
        await asyncio.sleep(600)

    (score,) = RewardPool(hangs, n_workers=0, timeout=0.01)(BATCH[:1])
    assert score.error == "timed out after 0.01 s"


def draw(completion):
    return random.random()


def test_no_two_parts_draw_the_same_numbers_even_in_a_mixture_within_a_mixture():
    scores = scored(Mixture([draw, draw, Mixture([draw, draw])]))
    draws = [value for score in scores for name, value in score.extras.items() if name != "mixture"]
    assert len(set(draws)) == 4 * len(BATCH)


def test_a_per_token_reward_draws_anew_for_each_token_and_part():
    class Noise(Reward):
        def per_token(self, completion):
            return random.random()

    def draws():
        so_far = [Completion(Sample("p"), "", token_ids=[0] * length, seed=3) for length in (1, 2)]
        return [value for each in so_far for value in Mixture([Noise(), Noise()])._per_token(each).extras.values()]

    assert draws() == draws()
    assert len(set(draws())) == 4


@pytest.mark.parametrize(("batch", "taken"), [(BATCH, 0), ([Completion(Sample("p"), "")], 1)])
def test_the_callers_generators_go_on_where_they_were_and_serve_an_unseeded_call(batch, taken):
    random.seed(5), np.random.seed(5)
    scored(draw, batch=batch)
    python = random.Random(5)
    assert random.random() == [python.random(), python.random()][taken]
    assert np.random.rand() == first_draws(5)[1]


def test_a_functions_own_seed_is_not_filled():
    assert load_reward(lambda completion, seed=-1: seed)(BATCH[:1])[0].value == -1
