import contextlib
import functools
import multiprocessing
import os
import signal
import threading

import gymnasium
import numpy as np
import pytest
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecMonitor

from rl4text import RewardError, Sample, Score, TextGenEnv, TextVecEnv, UsageError
from rl4text.envs.turns import Task
from rl4text.models.tokenizer import Vocabulary
from rl4text.rewards import LazyReward, Reward
from rl4text.rewards.base import progress
from rl4text.sb3.hook import _infos
from rl4text.sb3.vec_env import environments_of
from rl4text.support.event_loop import run, together
from tests import tiny
from tests.rewards import unruly
from tests.tiny import BAD, EOS, GOOD

TURNS = [[GOOD, BAD, EOS], [GOOD] * 5, [EOS], [BAD, GOOD, GOOD, EOS]]


class Shaped(Reward):
    def __call__(self, completions):
        return [Score(tiny.goodness(completion.text)) for completion in completions]

    def per_token(self, completion):
        return -0.125 * completion.text.count("bad")


class Doubling(TextGenEnv):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, 2 * reward, *rest


def clipped(env):
    return gymnasium.wrappers.TransformReward(env, lambda reward: min(reward, 0.3) - 0.01)


def light_env(reward):
    """One whose worker starts in a moment, as it needs no transformers."""
    vocabulary = Vocabulary.of(tiny.tokenizer())
    return functools.partial(
        TextGenEnv, tokenizer=vocabulary, reward_function=reward, max_prompt_length=4, max_episode_length=5
    )


def play_turns(envs, turns):
    start(envs, len(turns))
    return play(envs, turns)


def start(envs, count):
    run(together(*(envs.start(env, Task(0, Sample("a"), tiny.ids("a")), 0, progress) for env in range(count))))


def play(envs, turns):
    return run(together(*(envs.play(env, turn) for env, turn in enumerate(turns))))


@pytest.mark.parametrize("vec_class", [DummyVecEnv, functools.partial(TextVecEnv, n_workers=0)])
@pytest.mark.parametrize(
    ("env_class", "reward", "wrapper"),
    [
        (TextGenEnv, tiny.goodness, None),
        (TextGenEnv, Shaped(), None),
        (TextGenEnv, Shaped(), clipped),
        (Doubling, tiny.goodness, None),
        (TextGenEnv, Shaped(), functools.partial(gymnasium.wrappers.TimeLimit, max_episode_steps=3)),
    ],
)
def test_turns_earn_what_the_same_tokens_earn_one_by_one(vec_class, env_class, reward, wrapper):
    kwargs = tiny.env_kwargs(reward_function=reward)
    vec_env = make_vec_env(env_class, 8, env_kwargs=kwargs, wrapper_class=wrapper, vec_env_cls=vec_class)
    batch = tiny.gather(tiny.trainer(env=vec_env))
    rollouts, env = batch.sampled, (wrapper or Monitor)(env_class(**kwargs))
    infos = list(_infos(batch))
    for row, completion in enumerate(rollouts.completions):
        env.reset(options={"sample": completion.sample})
        steps = [env.step(token) for token in completion.token_ids]
        assert any(steps[-1][2:4])
        assert rollouts.rewards_BT[row, rollouts.trained_BT[row]].tolist() == pytest.approx([s[1] for s in steps])
        if wrapper is None:
            assert infos[row]["episode"]["r"] == pytest.approx(steps[-1][-1]["episode"]["r"])


def test_in_workers_it_steps_as_sb3s_own_do():
    ours, theirs = tiny.vec_env(3, n_workers=2), make_vec_env(TextGenEnv, 3, env_kwargs=tiny.env_kwargs())
    assert isinstance(ours, SubprocVecEnv)
    with contextlib.closing(ours):
        ours.seed(5), theirs.seed(5)
        np.testing.assert_equal(ours.reset(), dict(theirs.reset()))
        prompts = [[], [], []]
        for actions in np.random.default_rng(0).choice([GOOD, BAD, EOS], (30, 3)):
            (*found, infos), (observations, *expected, expected_infos) = ours.step(actions), theirs.step(actions)
            np.testing.assert_equal(found, [dict(observations), *expected])
            for own, info, expected_info in zip(prompts, infos, expected_infos, strict=True):
                assert info.keys() == expected_info.keys()
                if "episode" in info:
                    assert info["episode"]["r"] == pytest.approx(expected_info["episode"]["r"])
                    own.append(info["prompt"])
        assert prompts[0][:5] != prompts[1][:5]
        assert len({id(scorer) for scorer in ours.environments.scorers()}) == 1

        ours.set_attr("reward_function", Shaped(), indices=1)
        assert [type(reward) is Shaped for reward in ours.get_attr("reward_function")] == [False, True, False]
        assert ours.env_is_wrapped(Monitor) == [True] * 3
        assert ours.env_method("get_total_steps", indices=[2]) == [30]
        with pytest.raises(AttributeError):
            ours.get_attr("nothing")


def test_a_monitors_file_has_the_score(tmp_path):
    env = make_vec_env(
        TextGenEnv,
        1,
        monitor_dir=str(tmp_path),
        env_kwargs=tiny.env_kwargs(),
        vec_env_cls=TextVecEnv,
        vec_env_kwargs={"n_workers": 0},
    )
    play_turns(environments_of(env), [[GOOD] * 5])
    env.close()
    assert (tmp_path / "0.monitor.csv").read_text().splitlines()[-1].startswith("1.0,5,")


def test_environments_of_a_worker_share_one_model_and_one_batch(tmp_path):
    class Counting(Reward):
        def __init__(self):
            with (tmp_path / "builds").open("a") as file:
                print(os.getpid(), file=file)

        def __call__(self, completions):
            return [Score(len(completions)) for _ in completions]

    with contextlib.closing(TextVecEnv([light_env(LazyReward(Counting))] * 4, n_workers=1)) as env:
        completions = [played.info["completion"] for played in play_turns(env.environments, TURNS)]
        assert [score.value for score in env.environments.score_now(range(4), completions, None)] == [4] * 4
    (builder,) = (tmp_path / "builds").read_text().split()
    assert int(builder) != os.getpid()


def test_each_environment_keeps_its_own_reward():
    with contextlib.closing(TextVecEnv([light_env(lambda completion, n=n: n) for n in (1, 2, 1)], n_workers=2)) as env:
        completions = [played.info["completion"] for played in play_turns(env.environments, TURNS[:3])]
        assert [score.value for score in env.environments.score_now(range(3), completions, None)] == [1, 2, 1]


def test_a_reward_built_in_the_worker_need_not_pickle():
    def make(light=light_env(None)):  # noqa: B008
        lock = threading.Lock()
        return light(reward_function=lambda completion: 3 + lock.locked())

    with contextlib.closing(TextVecEnv([make], n_workers=1)) as env:
        assert play_turns(env.environments, [[EOS]])[0].rewards.tolist() == [3]


def test_an_episode_outlives_its_worker():
    with contextlib.closing(TextVecEnv([light_env(lambda completion: 1)] * 2, n_workers=1)) as env:
        envs = env.environments
        envs.rules([BAD], [])
        start(envs, 2)
        os.kill(envs.pool._supervisor.workers[0]._process.pid, signal.SIGKILL)
        played = play(envs, [[GOOD, BAD], [EOS]])
    assert [result.info["output"] for result in played] == [" good", ""]


def test_a_rewards_error_in_a_worker_shows_here_with_its_sample():
    samples = [Sample("a", meta={"order": "raise"}, id="row-7")]
    with contextlib.closing(tiny.vec_env(1, 1, reward_function=unruly.by_prompt, samples=samples)) as env:
        env.reset()
        with pytest.raises(RewardError, match=r"(?s)unruly\.py.*ZeroDivisionError.*sample: 'row-7'"):
            env.step([EOS])


@pytest.mark.slow
def test_under_stock_sb3_the_worker_prints_why_a_reward_cannot_start_processes(capfd):
    def parallel(completion):
        multiprocessing.Process(target=int).start()

    env = SubprocVecEnv([functools.partial(tiny.env, reward_function=parallel, samples=["b c"])], "spawn")
    env.reset()
    with pytest.raises((EOFError, ConnectionError)):
        env.step([EOS])
    env.processes[0].join()
    errors = capfd.readouterr().err
    assert all(part in errors for part in ("in parallel", "prompt: 'b c'", "rl4text.TextVecEnv can"))


@pytest.mark.parametrize(
    "make",
    [
        lambda: VecMonitor(tiny.vec_env()),
        lambda: tiny.vec_env(wrapper=lambda env: gymnasium.wrappers.TransformObservation(env, dict, None)),
        lambda: tiny.vec_env(wrapper=lambda env: gymnasium.wrappers.TransformAction(env, int, None)),
    ],
)
@pytest.mark.filterwarnings("ignore:The environment is already wrapped")
def test_our_trainers_refuse_wrappers_that_turns_bypass(make):
    with pytest.raises(UsageError, match=r"bypass an? \w+Wrapper"):
        tiny.trainer(env=make())


@pytest.mark.slow
def test_token_by_token_too_a_new_worker_carries_on_where_the_old_one_was():
    ours, theirs = tiny.vec_env(2, n_workers=1), tiny.vec_env(2)
    with contextlib.closing(ours):
        for env in ours, theirs:
            env.set_attr("samples", [Sample(word) for word in tiny.WORDS])
            env.seed(3), env.reset(), env.step([EOS, GOOD]), env.step([GOOD, GOOD])
        os.kill(ours.environments.pool._supervisor.workers[0]._process.pid, signal.SIGKILL)
        for actions in [EOS, GOOD], [GOOD, EOS]:
            np.testing.assert_equal(ours.step(actions)[:3], theirs.step(actions)[:3])
