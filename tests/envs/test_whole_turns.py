import gymnasium
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.monitor import Monitor

from rl4text import Reply, TextGenEnv
from rl4text.envs.turns import replay
from rl4text.envs.whole_turns import play_turn
from rl4text.rewards import Reward
from tests import tiny


class Talk(TextGenEnv):
    def reply(self, messages):
        return Reply("h", reward=0.5)


class Counting(TextGenEnv):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward + 1, *rest


class PerToken(Reward):
    def __call__(self, completions):
        return [0.0] * len(completions)

    def per_token(self, completion):
        return 1.0


def comparable(played):
    info = played.info and {**played.info, "episode": {**played.info["episode"], "t": 0}}
    return played.rewards.tolist(), played.ids.tolist(), info


@given(st.lists(st.lists(st.integers(0, len(tiny.TOKENS) - 1), min_size=1, max_size=6), max_size=5), st.booleans())
def test_a_whole_turn_does_what_its_tokens_do_one_by_one(turns, converses):
    kwargs = tiny.env_kwargs(max_episode_length=16, stop=["good bad", "c"])
    whole, stepped = (Monitor((Talk if converses else TextGenEnv)(**kwargs)) for _ in range(2))
    for env in whole, stepped:
        env.reset(seed=0)
    for turn in turns:
        expected = replay(stepped.step, stepped.unwrapped._completion, turn)
        assert comparable(play_turn(whole, turn)) == comparable(expected)
        assert whole.total_steps == stepped.total_steps
        if expected.info:
            break


def test_a_plain_turn_makes_one_observation(monkeypatch):
    env, made = Monitor(tiny.env()), []
    env.reset()
    monkeypatch.setattr(TextGenEnv, "_observe", lambda self, own=TextGenEnv._observe: made.append(1) or own(self))
    assert play_turn(env, [tiny.GOOD] * 5).rewards.tolist() == [0, 0, 0, 0, 1] and len(made) == 1


@pytest.mark.parametrize(
    "make",
    [
        lambda: Counting(**tiny.env_kwargs()),
        lambda: gymnasium.wrappers.TransformReward(tiny.env(), lambda reward: reward + 1),
        lambda: tiny.env(reward_function=PerToken()),
    ],
)
def test_whatever_acts_on_each_token_gets_each(make):
    (env := make()).reset()
    np.testing.assert_array_equal(play_turn(env, [tiny.BAD] * 5).rewards, 1)


@pytest.mark.parametrize(
    "make", [lambda: tiny.env(reward_function=PerToken()), lambda: gymnasium.wrappers.TransformReward(tiny.env(), abs)]
)
def test_a_replayed_token_copies_no_observation(monkeypatch, make):
    (env := make()).reset()
    made = []
    monkeypatch.setattr(
        TextGenEnv, "_observe", lambda self, own=TextGenEnv._observe: made.append(own(self)) or made[-1]
    )
    play_turn(env, [tiny.BAD] * 5)
    assert len(made) == 5 and len({id(observation["input_ids"]) for observation in made}) == 1


def test_a_wrapper_may_keep_its_observations():
    kept = []
    env = gymnasium.wrappers.TransformObservation(tiny.env(), lambda one: kept.append(one) or one, None)
    env.reset()
    play_turn(env, [tiny.BAD] * 5)
    assert [one["attention_mask"].sum() - one["prompt_length"][0] for one in kept] == list(range(6))
