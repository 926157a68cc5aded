"""An episode as the trainer sees it: one that is replaced, and one that only the environment pays."""

import os
import signal

import numpy as np
import pytest
from stable_baselines3.common.env_util import make_vec_env

from rl4text import Reply, Score, TextGenEnv, TextVecEnv
from rl4text.agents.trace import Call, Trace, to_rollouts
from rl4text.sampling.sampler import Turn
from tests import tiny


def scored(paid, scores):
    traces = [
        Trace([Call(None, [4], Turn([5]), np.array([own]))], None, score)
        for own, score in zip(paid, scores, strict=True)
    ]
    rollouts = to_rollouts([traces])
    return [score.value for score in rollouts.scores], rollouts.return_B.tolist()


def test_an_episode_to_which_no_reward_applies_is_trained_on_what_the_environment_paid():
    assert scored([0.5, 0.0], [Score(None)] * 2) == ([0, 0], [0.5, 0])
    assert scored([0.0], [Score(None)])[0] == [None]
    assert scored([0.5], [Score(None, error="It raised.")])[0] == [None]


@pytest.mark.slow
def test_an_iteration_whose_worker_dies_loses_only_the_culprits_row(tmp_path):
    class Fragile(TextGenEnv):
        def reply(self, messages):
            self.state["pids"] = [*self.state.get("pids", []), os.getpid()]
            if len(messages) > 2 and not (tmp_path / "died").exists():
                (tmp_path / "died").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return Reply(" h", reward=0.25)

    keys = tiny.env_kwargs(max_turns=3, max_turn_length=2, max_episode_length=12)
    env = make_vec_env(Fragile, 6, env_kwargs=keys, vec_env_cls=TextVecEnv, vec_env_kwargs={"n_workers": 1})
    trainer = tiny.trainer(env=env)
    rollouts = tiny.gather(trainer).sampled
    env.close()
    [error] = [score.error for score in rollouts.scores if score.error]
    whole = rollouts.select(rollouts.scored_B)
    assert "died of signal 9" in error and len(whole) == 5
    assert all(len(set(each.state["pids"])) == 1 and len(each.state["pids"]) == 3 for each in whole.completions)
    assert whole.rewards_BT.sum(1).tolist() == pytest.approx([0.75 + score.value for score in whole.scores])
    np.testing.assert_allclose(tiny.logprobs(trainer, whole), whole.logp_BT, atol=1e-4)
