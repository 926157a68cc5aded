"""Sampling ahead of training."""

import copy
import shutil

import pytest
import torch
from stable_baselines3.common.env_util import make_vec_env

from rl4text import TextGenEnv, UsageError
from rl4text.agents.environment import EnvironmentAgent
from rl4text.sampling.backends.plain import PlainBackend
from rl4text.training.decks import Deck
from rl4text.training.hooks import Hook
from rl4text.training.schedule import Position
from tests import tiny
from tests.experiment.conftest import project  # noqa: F401


class Watching(Hook):
    """Keeps each iteration's batch and metrics, and the weights with which its update began."""

    def __init__(self, trainer):
        self.net, self.batches, self.nets, self.metrics = trainer.policy.lm.net, [], [], []

    def before_update(self, batch):
        self.batches.append(batch)
        self.nets.append(copy.deepcopy(self.net))
        return True

    def after_update(self, metrics):
        self.metrics.append(metrics)


def watched(trainer, iterations):
    positions = [Position(done, iterations, 1 - done / iterations) for done in range(iterations)]
    trainer.loop.run(EnvironmentAgent(trainer.env.environments), positions, [seen := Watching(trainer)])
    return seen


def plain_logps(net, rollouts):
    rows = zip(rollouts.prompt_ids, rollouts.completions, strict=True)
    return [tiny.plain_logp(net, prompt, list(completion.token_ids)) for prompt, completion in rows]


def logps_by_recorded_weights(seen, rollouts):
    by_row = zip(*(plain_logps(net, rollouts) for net in seen.nets), strict=True)
    versions = [
        version_T[mask_T].long() for version_T, mask_T in zip(rollouts.version_BT, rollouts.trained_BT, strict=True)
    ]
    return [torch.stack(logps).gather(0, own[None])[0] for logps, own in zip(by_row, versions, strict=True)]


@pytest.mark.parametrize(("ahead", "lags"), [(0, [0, 0, 0, 0]), (1, [0, 1, 1, 1]), (2, [0, 1, 2, 2])])
def test_a_row_records_the_weights_that_sampled_it(ahead, lags):
    seen = watched(tiny.trainer("grpo", group_size=4, learning_rate=0.02, max_staleness=ahead), 4)
    assert [metrics["sampler/staleness"] for metrics in seen.metrics] == lags
    for step, (batch, lag) in enumerate(zip(seen.batches, lags, strict=True)):
        rollouts = batch.sampled
        assert rollouts.version_B.tolist() == [step - lag] * 8
        found, expected = rollouts.sampler_logp_BT[rollouts.trained_BT], logps_by_recorded_weights(seen, rollouts)
        torch.testing.assert_close(found, torch.cat(expected), atol=1e-4, rtol=0)
        assert rollouts.version_BT[:, 0].tolist() == rollouts.version_B.tolist()


def test_a_long_row_goes_on_with_newer_weights_and_each_token_records_its_own():
    env = tiny.vec_env(16, max_episode_length=50)
    seen = watched(
        tiny.trainer("grpo", tiny.model("llama"), env, group_size=4, learning_rate=0.003, max_staleness=1), 3
    )
    rollouts = seen.batches[1].sampled
    assert rollouts.version_BT[rollouts.trained_BT].unique().tolist() == [0, 1]
    found, expected = rollouts.sampler_logp_BT[rollouts.trained_BT], logps_by_recorded_weights(seen, rollouts)
    torch.testing.assert_close(found, torch.cat(expected), atol=1e-4, rtol=0)


def test_the_next_iterations_rows_fill_the_batch_while_the_longest_finish(monkeypatch):
    def sizes_of_steps(ahead):
        env, sizes = tiny.vec_env(16, max_episode_length=50), []
        trainer = tiny.trainer("grpo", tiny.model("llama"), env, group_size=4, learning_rate=0, max_staleness=ahead)
        with monkeypatch.context() as patch:
            patch.setattr(PlainBackend, "decode", lambda self, step: sizes.append(len(step.ids_B)) or own(self, step))
            return sizes, [batch.sampled.token_ids_BT for batch in watched(trainer, 6).batches]

    own = PlainBackend.decode
    (in_step, expected), (ahead, found) = map(sizes_of_steps, (0, 1))
    torch.testing.assert_close(found, expected)
    assert sum(ahead) == sum(in_step) and len(ahead) < 0.8 * len(in_step)


def test_the_prompts_come_in_the_same_order_and_none_is_drawn_past_the_end():
    trainers = [tiny.trainer("grpo", group_size=4, max_staleness=ahead) for ahead in (0, 2)]
    in_step, ahead = ([b.sampled.prompt_ids for b in watched(one, 4).batches] for one in trainers)
    assert ahead == in_step and trainers[1].loop.tasks.drawn == 8


def test_each_tokens_loss_is_weighted_by_old_over_the_samplers_up_to_the_cap():
    keys = {"group_size": 8, "learning_rate": 0.05, "max_grad_norm": None, "loss_aggregation": "token"}
    trainer = tiny.trainer("grpo", tiny.model("llama"), max_staleness=1, correction_cap=1.5, **keys)
    seen = watched(trainer, 2)
    rollouts, net = seen.batches[1].sampled, seen.nets[1]
    rewards = rollouts.rewards_BT.sum(1)
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
    current, samplers = plain_logps(net, rollouts), logps_by_recorded_weights(seen, rollouts)
    ratios = [(now - then).detach().exp() for now, then in zip(current, samplers, strict=True)]
    terms = [-a * ratio.clamp(max=1.5) * logp for a, ratio, logp in zip(advantages, ratios, current, strict=True)]
    torch.cat(terms).mean().backward()
    ratio = torch.cat(ratios)
    assert ratio.max() > 1.5 and ratio.min() < 0.8
    norm = torch.cat([weight.grad.flatten() for weight in net.parameters()]).norm()
    assert seen.metrics[1]["grad_norm"] == pytest.approx(norm.item(), rel=1e-3)
    assert seen.metrics[1]["sampler/kl"] == pytest.approx((ratio - ratio.log() - 1).mean().item(), rel=1e-3)
    assert seen.metrics[1]["clip_fraction"] == 0


@pytest.mark.parametrize("keys", [{"id": "ppo"}, {"id": "grpo", "group_size": 4, "minibatch_size": 4}])
def test_the_old_log_probabilities_are_those_of_the_weights_that_the_update_begins_with(keys):
    shown = []

    def advantage(rollouts):
        shown.append(rollouts)
        return rollouts.advantages_BT

    seen = watched(tiny.trainer(**keys, learning_rate=0.02, max_staleness=1, advantage=advantage), 2)
    old, samplers = (column[shown[1].trained_BT] for column in (shown[1].logp_BT, shown[1].sampler_logp_BT))
    torch.testing.assert_close(old, torch.cat(plain_logps(seen.nets[1], shown[1])), atol=1e-4, rtol=0)
    assert (old - samplers).abs().max() > 0.05


def test_a_run_evaluates_filters_and_resumes_while_it_samples_ahead(project):  # noqa: F811
    keys = "algorithm.id=dapo", "algorithm.group_size=4", "algorithm.max_staleness=1", "env.n_workers=1"
    project.train(*keys, "run.iterations=3")
    project.train(*keys, "run.iterations=5", "--resume")
    lines = project.read("metrics.jsonl")
    assert [line["step"] for line in lines if "eval/reward" in line] == [0, 2, 3, 4, 5]
    assert [line["sampler/staleness"] > 0 for line in lines[1:]] == [False, True, True, False, True]


def test_no_prompt_that_was_in_flight_is_skipped_on_resume(project):  # noqa: F811
    project.add_code("def half(prompt, completion): return len(completion) * (prompt < 'd')")
    project.write_rows([{"prompt": f"{a} {b}", "answer": "a"} for a in "abcdef" for b in "abcdefgh"])
    keys = "algorithm.id=dapo", "algorithm.group_size=4", "algorithm.max_staleness=2", "data.eval=null", "--resume"
    keys += "rewards=project/mine.py:half", "run.iterations=6", "run.keep_checkpoints=all", "algorithm.filter_rounds=3"
    project.train(*keys)
    for step in 4, 6:
        shutil.rmtree(project.out / f"checkpoints/{step}")
    project.train(*keys)
    ids = [row["id"] for step in range(1, 7) for row in project.read(f"rollouts/{step}.jsonl")[::4]]
    in_order = Deck(range(48))
    assert len(ids) > 12 and sorted(ids) == sorted(in_order.place(count, 0) + 1 for count in range(len(ids)))


def test_a_reward_sees_the_step_that_trains_on_its_completion(project):  # noqa: F811
    project.add_code(
        "def step(completions, trainer_state, **_):\n    return [trainer_state.global_step] * len(completions)\n"
    )
    project.train(f"rewards.0.id={project.folder}/mine.py:step", "algorithm.max_staleness=2", "data.eval=null")
    assert [line["reward/mean"] for line in project.read("metrics.jsonl")] == [0, 1, 2, 3]


def test_sb3s_own_vector_environments_are_refused():
    trainer = tiny.trainer(env=make_vec_env(TextGenEnv, 2, env_kwargs=tiny.env_kwargs()), max_staleness=1)
    with pytest.raises(UsageError, match=r"max_staleness needs vec_env_cls=rl4text\.TextVecEnv"):
        trainer.learn(10)


def test_beam_search_waits_for_the_environments_of_episodes_that_are_ahead(project):  # noqa: F811
    project.add_code(
        "import time\nfrom rl4text import Reply, TextGenEnv\n"
        "class Slow(TextGenEnv):\n"
        "    def reply(self, messages):\n"
        "        time.sleep(0.3 * (self.sample.prompt == 'c'))\n"
        "        return Reply('b')\n"
    )
    env = f"env.id={project.folder}/mine.py:Slow", "env.max_turns=3", "env.max_turn_length=2", "env.n_workers=2"
    keys = "algorithm.max_staleness=1", "eval.sampling.num_beams=2", "eval.sampling.temperature=0", "run.eval_every=1"
    project.write_rows([{"prompt": prompt, "answer": "good"} for prompt in "accccccc"])
    project.train(*env, *keys, "data.shuffle=false", "env.max_episode_length=16", "run.iterations=3")
    rows = project.read("rollouts/2.jsonl") + project.read("evaluations/1.jsonl")
    assert [row["error"] for row in rows] == [None] * 11
