"""What must hold of every algorithm, on every kind of model."""

import contextlib
import copy
import itertools
import logging
import math
import random
from pathlib import Path

import pytest
import torch

import rl4text
from rl4text import RewardError, Sample, Score, UsageError
from rl4text.algorithms import grpo
from rl4text.algorithms.registry import BUILT_IN as ALGORITHMS
from rl4text.models.forward.truncation import unpack_bits
from rl4text.models.memory import micro_batches
from rl4text.models.memory.checkpointing import Checkpointing
from rl4text.rewards import Reward
from rl4text.training import summary
from tests import tiny

RL = [id for id in ALGORITHMS if ALGORITHMS[id].needs_rewards]
every_architecture = pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)


def iterate(trainer, count=1):
    return [tiny.learn(trainer, tiny.gather(trainer), done, count) for done in range(count)]


def weights(module):
    return torch.cat([parameter.detach().flatten() for parameter in module.parameters()])


def gradient(trainer, rollouts, **keys):
    tiny.backward(trainer, rollouts, **keys)
    return torch.cat([p.grad.flatten() for p in trainer.policy.parameters() if p.grad is not None])


class Scripted(Reward):
    scope = "iteration"

    def __init__(self, *values):
        self.values = values

    def __call__(self, completions):
        return [Score(value) for value, _ in zip(itertools.cycle(self.values), completions)]


@pytest.mark.parametrize("architecture", ["gpt2", "t5"])
@pytest.mark.parametrize("id", RL)
def test_the_reward_goes_up(id, architecture):
    keys = {"nlpo": {"min_tokens_to_keep": 20}}.get(id, {})
    trainer = tiny.trainer(id, tiny.model(architecture), tiny.vec_env(32), learning_rate=5e-3, kl_coef=0.001, **keys)
    rewards = [metrics["reward/mean"] for metrics in iterate(trainer, 14)]
    assert rewards[-1] > rewards[0] + 0.3


@every_architecture
@pytest.mark.parametrize(
    ("id", "sampling", "keys"),
    [
        ("ppo", {"temperature": 0.6, "top_k": 5, "top_p": 0.8, "min_new_tokens": 2}, {}),
        ("ppo", {"temperature": 0}, {}),
        ("nlpo", {"temperature": 1.3, "min_new_tokens": 3}, {"top_mask": 0.5, "min_tokens_to_keep": 1}),
        ("grpo", {"top_k": 3}, {"kl_coef": 0.1, "group_size": 4}),
    ],
)
@torch.no_grad()
def test_before_the_first_update_the_ratio_is_1_and_the_kl_0(architecture, id, sampling, keys):
    trainer = tiny.trainer(id, tiny.model(architecture), sampling=sampling, **keys)
    rollouts = tiny.annotated(trainer)
    temperature = sampling.get("temperature") or 1
    for logp in tiny.logprobs(trainer, rollouts), rollouts.ref_logp_BT:
        torch.testing.assert_close(logp, rollouts.logp_BT, atol=1e-4, rtol=0)
    pretrained = tiny.model(architecture).eval()
    for row, completion in enumerate(rollouts.completions):
        tokens, trained = completion.token_ids, rollouts.trained_BT[row]
        assert rollouts.token_ids_BT[row, trained].tolist() == list(tokens)
        assert tiny.EOS not in tokens[:-1] and (tokens[-1] == tiny.EOS or len(tokens) == 5)
        assert rollouts.rewards_BT[row, len(tokens) - 1] == pytest.approx(tiny.goodness(completion.text))
        if id != "nlpo":
            expected = tiny.plain_logp(pretrained, rollouts.prompt_ids[row], tokens, temperature)
            torch.testing.assert_close(rollouts.logp_BT[row, trained], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("minibatch_size", [8, 32])
@pytest.mark.parametrize(
    "model_keys",
    [{"precision": "bfloat16"}, {"precision": "bfloat16", "gradient_checkpointing": True}, {"lora": {"r": 2}}],
)
def test_rounding_in_bfloat16_does_not_move_the_ratio(model_keys, minibatch_size):
    net, env = tiny.model("llama", hidden_size=128).bfloat16(), tiny.vec_env(32, reward_function=Scripted(0, 1, 3))
    keys = {"learning_rate": 0, "minibatch_size": minibatch_size, "micro_batch_size": 5}
    (metrics,) = iterate(tiny.trainer("gspo", net, env, model_keys, **keys))
    assert metrics["grad_norm"] > 0
    assert (metrics["clip_fraction"], metrics["approx_kl"]) == (0, 0)


def test_nor_does_it_with_a_temperature_and_an_entropy_bonus():
    net, env = tiny.model("llama", hidden_size=128), tiny.vec_env(32, reward_function=Scripted(0, 1, 3))
    keys = {"learning_rate": 0, "ent_coef": 0.01}
    (metrics,) = iterate(tiny.trainer("gspo", net, env, {"precision": "bfloat16"}, {"temperature": 0.7}, **keys))
    assert metrics["clip_fraction"] == 0


def test_nlpos_mask_holds_a_token_that_the_minimum_length_allows():
    net = tiny.model("llama")
    net.lm_head.bias = torch.nn.Parameter(20.0 * (torch.arange(tiny.PADDED_VOCABULARY) == tiny.EOS))
    trainer = tiny.trainer("nlpo", net, sampling={"min_new_tokens": 2}, top_mask=1, min_tokens_to_keep=1)
    rollouts = tiny.gather(trainer).sampled
    assert rollouts.length_B.tolist() == [3] * 8
    assert rollouts.logp_BT.min() > -30


@every_architecture
def test_a_loaded_models_other_eos_ends_a_turn_and_is_trained_on(architecture):
    net = tiny.model(architecture)
    net.generation_config.eos_token_id = [tiny.EOS, tiny.END]
    rollouts = tiny.gather(tiny.trainer(net=net, env=tiny.vec_env(64))).sampled
    ended = [row for row, completion in enumerate(rollouts.completions) if tiny.END in completion.token_ids]
    assert ended
    for row in ended:
        assert (
            rollouts.token_ids_BT[row, rollouts.trained_BT[row]].tolist().index(tiny.END) == rollouts.length_B[row] - 1
        )
        assert "<end>" not in rollouts.completions[row].text


@every_architecture
@pytest.mark.parametrize("id", ["ppo", "grpo", "dr_grpo", "rloo"])
def test_micro_batches_and_checkpointing_leave_the_gradient_as_it_is(architecture, id):
    keys = {} if id == "ppo" else {"group_size": 4}
    trainer = tiny.trainer(
        id, tiny.model(architecture), tiny.vec_env(reward_function=Scripted(0, 1, 3)), kl_coef=0.1, **keys
    )
    rollouts = tiny.annotated(trainer)
    expected = gradient(trainer, rollouts)
    assert expected.norm() > 0
    for size, checkpointing in (1, False), (3, False), (3, True), (3, "offload"):
        trainer.policy.lm.checkpointing.allowed = Checkpointing.allowed_by(checkpointing)
        torch.testing.assert_close(gradient(trainer, rollouts, micro_batch_size=size), expected, atol=1e-5, rtol=1e-3)


@pytest.mark.slow
def test_the_number_of_workers_changes_nothing():
    found = []
    for n_workers in 0, 2:
        with contextlib.closing(tiny.vec_env(n_workers=n_workers)) as env:
            found.append(weights(tiny.trainer(env=env, learning_rate=1e-3).learn(60).policy))
    assert torch.equal(*found)


@every_architecture
def test_a_none_has_no_part_in_the_baseline_or_the_loss(architecture):
    env = tiny.vec_env(9, reward_function=Scripted(1, None, 0, 0.1, 0.1, 0.1, None, None, None))
    trainer = tiny.trainer("grpo", tiny.model(architecture), env, group_size=3)
    batch = tiny.gather(trainer)
    size = 0.5 / (math.sqrt(0.5) + 1e-4)
    assert tiny.annotated(trainer, batch).advantages_BT[:, 0].tolist() == pytest.approx([size, -size, 0, 0, 0])
    metrics = tiny.learn(trainer, batch)
    assert (metrics["reward/mean"], metrics["reward/flat_groups"]) == pytest.approx((1.3 / 5, 0.5))
    assert weights(trainer.policy).isfinite().all()


@pytest.mark.parametrize(
    ("id", "values", "why"),
    [
        ("grpo", [0.1], "no group's reward varied"),
        ("dapo", [1], "no group's reward varied"),
        ("ppo", [None], "no completion got a score"),
    ],
)
def test_a_run_with_nothing_to_learn_says_why_and_changes_nothing(id, values, why, caplog):
    trainer = tiny.trainer(
        id, env=tiny.vec_env(reward_function=Scripted(*values)), **({"overlong_buffer": 0} if id == "grpo" else {})
    )
    before = weights(trainer.policy)
    (metrics,) = iterate(trainer)
    assert why in caplog.text
    assert torch.equal(weights(trainer.policy), before)
    assert set(summary.CORE) <= metrics.keys()


@pytest.mark.parametrize(
    ("keys", "ends_early", "count"),
    [({"overlong_buffer": "auto"}, False, 1), ({"overlong_buffer": "auto"}, True, 0), ({}, False, 0)],
)
def test_dapo_warns_once_where_its_penalty_hits_nearly_every_completion(keys, ends_early, count, caplog):
    grpo._warn_of_overlong_penalty.cache_clear()
    net, env = tiny.model(), tiny.vec_env(32, reward_function=Scripted(0, 1, 3))
    net.generation_config.eos_token_id = [tiny.EOS, tiny.END, tiny.BAD, tiny.MARK]
    iterate(tiny.trainer("dapo", net, env, sampling={"min_new_tokens": 0 if ends_early else 100}, **keys), 2)
    assert caplog.text.count("set algorithm.overlong_buffer to 0") == count


@every_architecture
def test_cut_off_completions_leave_the_denominator_but_not_the_baseline(architecture):
    env = tiny.vec_env(32, reward_function=Scripted(0, 1, 3))
    keys = {"mask_unfinished": True, "loss_aggregation": "token", "scale_rewards": False}
    net = tiny.model(architecture)
    net.generation_config.eos_token_id = [tiny.EOS, tiny.END, tiny.BAD]
    trainer = tiny.trainer("grpo", net, env, **keys)
    batch = tiny.gather(trainer)
    rewards = torch.tensor([score.value for score in batch.kept.scores]).view(-1, 8)
    advantages = (rewards - rewards.mean(1, keepdim=True)).flatten()
    lengths = torch.tensor([len(c.token_ids) * c.finished for c in batch.kept.completions])
    assert 0 < lengths.count_nonzero() < 32
    metrics = tiny.learn(trainer, batch)
    assert metrics["loss"] == pytest.approx(float(-(advantages * lengths).sum() / lengths.sum()), abs=1e-4)
    assert metrics["reward/std"] == pytest.approx(rewards.std().item())


def test_dapo_replaces_groups_in_which_the_metric_does_not_vary():
    def reward(prompt, completion):
        return {"score": len(completion), "accuracy": prompt == "a" and len(completion) % 2}

    keys = {"group_size": 4, "filter_metric": "accuracy"}
    trainer = tiny.trainer("dapo", env=tiny.vec_env(reward_function=reward), filter_rounds=50, **keys)
    batch = tiny.gather(trainer)
    assert [completion.sample.prompt for completion in batch.kept.completions] == ["a"] * 8
    assert tiny.learn(trainer, batch)["filter/kept"] == 8 / len(batch.sampled) < 1

    never = tiny.vec_env(reward_function=reward, samples=["b c"])
    assert len(tiny.gather(tiny.trainer("dapo", env=never, filter_rounds=3, **keys)).sampled) == 3 * 8
    with pytest.raises(UsageError, match=r"filter_metric acuracy .* Did you mean accuracy"):
        tiny.gather(tiny.trainer("dapo", env=never, filter_metric="acuracy"))


@every_architecture
def test_nlpo_samples_inside_its_mask_which_is_refreshed_and_restored(architecture, tmp_path):
    keys = {"top_mask": 4, "min_tokens_to_keep": 1, "target_update_iterations": 2, "learning_rate": 1e-2}
    net = tiny.model(architecture, vocab_size=len(tiny.TOKENS))
    start = copy.deepcopy(net).eval()
    trainer = tiny.trainer("nlpo", net, tiny.vec_env(reward_function=Scripted(0, 1)), **keys)
    iterate(trainer)
    rollouts = tiny.gather(trainer).sampled
    for prompt, completion, allowed in zip(
        rollouts.prompt_ids, rollouts.completions, rollouts.allowed_BTW, strict=True
    ):
        top = tiny.plain_logits(start, prompt, completion.token_ids).topk(4).indices.sort().values
        assert torch.equal(unpack_bits(allowed, len(tiny.TOKENS)).nonzero()[:, 1], top.flatten())
    iterate(trainer)
    refreshed = weights(trainer.policy.lm)
    iterate(trainer)
    trainer.save(tmp_path / "saved")
    assert not torch.equal(refreshed, weights(start)) and not torch.equal(refreshed, weights(trainer.policy.lm))
    assert torch.equal(weights(rl4text.NLPO.load(tmp_path / "saved").learner.passes.frozen["mask"]), refreshed)


def test_no_critic_and_no_reference_where_they_are_not_needed():
    trainer = tiny.trainer("grpo")
    assert (trainer.policy.value_head, trainer.policy.critic, trainer.learner.passes.frozen) == (None, None, {})


@every_architecture
def test_lora_trains_only_the_adapter_and_shares_the_rest(architecture):
    model_keys = {"lora": {"r": 2, "lora_dropout": 0.5}, "critic": "separate", "gradient_checkpointing": True}
    env = tiny.vec_env(reward_function=Scripted(0, 1))
    trainer = tiny.trainer(net=tiny.model(architecture), env=env, model_keys=model_keys, learning_rate=1e-2)
    before = copy.deepcopy(trainer.policy.lm.state_dict())
    first, second = iterate(trainer, 2)
    changed = {name for name, weight in trainer.policy.lm.state_dict().items() if not torch.equal(weight, before[name])}
    assert changed and all("lora_" in name for name in changed)
    assert abs(first["kl"]) < 1e-5 < abs(second["kl"])
    models = trainer.policy.lm, trainer.policy.critic, trainer.learner.passes.frozen["reference"].lm
    assert len({model.net.get_input_embeddings().weight.data_ptr() for model in models}) == 1


@pytest.mark.parametrize(
    "poison", [lambda logp: logp * torch.nan, lambda logp: logp + torch.inf, lambda logp: (0 * logp).sqrt()]
)
def test_a_loss_or_gradient_that_is_not_finite_never_reaches_the_weights(poison, caplog):
    trainer = tiny.trainer(loss=lambda rollouts, logp_BT: poison(logp_BT))
    before = weights(trainer.policy)
    iterate(trainer)
    assert torch.equal(weights(trainer.policy), before)
    assert "An update was skipped" in caplog.text


def test_a_researchers_own_advantage_and_loss():
    spec = f"{Path(__file__).parents[2]}/configs/own_advantage.py:by_rank"
    trainer = tiny.trainer(
        "grpo", env=tiny.vec_env(4, reward_function=Scripted(5, 0, 900, 5)), group_size=4, advantage=spec
    )
    rollouts = tiny.annotated(trainer)
    assert rollouts.advantages_BT[:, 0].tolist() == [0, -0.75, 0.75, 0]

    expected = gradient(trainer, rollouts)
    tiny.backward(trainer, rollouts, loss=lambda part, logp: -2 * part.advantages_BT * logp)
    torch.testing.assert_close(torch.cat([p.grad.flatten() for p in trainer.policy.parameters()]), 2 * expected)
    with pytest.raises(UsageError, match=r"algorithm\.loss should return a tensor with a value a token"):
        iterate(tiny.trainer(loss=lambda rollouts, logp: logp.sum()))


def test_the_optimisers_keys_reach_it_and_the_kl_coefficient_adapts():
    keys = {"adam_betas": [0.5, 0.6], "adam_eps": 1e-5, "weight_decay": 0.1, "lr_schedule": "linear", "kl_target": 1.0}
    trainer = tiny.trainer(learning_rate=1e-4, n_epochs=3, minibatch_size=4, **keys)
    first, second = iterate(trainer, 2)
    (group,) = trainer.policy.optimizer.param_groups
    assert [group[key] for key in ("betas", "eps", "weight_decay", "lr")] == [(0.5, 0.6), 1e-5, 0.1, 5e-5]
    assert trainer.policy.optimizer.state[group["params"][0]]["step"] == 2 * 3 * 2
    assert (first["kl_coef"], second["kl_coef"]) == pytest.approx((0.05, 0.049))


def test_failures_are_left_out_and_shown_once_and_too_many_stop_the_run(caplog):
    def fussy(prompt, completion):
        return 1 / (prompt != "a")

    env = tiny.vec_env(16, reward_function=fussy, samples=[Sample("a", id="bad"), *["b"] * 7])
    with caplog.at_level(logging.WARNING):
        trainer = tiny.trainer(env=env, max_failure_rate=0.5).learn(300)
    assert caplog.text.count("ZeroDivisionError") == 1 and "sample: 'bad'" in caplog.text
    batch = tiny.gather(trainer)
    assert {completion.sample.prompt for completion in batch.kept.completions} == {"b"}
    with pytest.raises(RewardError, match=r"(?s)failed on 8 of 8.*ZeroDivisionError"):
        tiny.trainer(env=tiny.vec_env(reward_function=fussy, samples=["a"])).learn(1)
    excused = rl4text.rewards.load_reward(fussy).with_options(on_failure=-1)
    trainer = tiny.trainer(env=tiny.vec_env(reward_function=excused, samples=["a"])).learn(1)
    assert [iterate(trainer)[0][key] for key in ("reward/mean", "reward/failed")] == [-1, 8]


OPTIONS = {
    "lr_schedule": ["linear", "cosine"], "warmup": [1, 0.5], "n_epochs": [2], "minibatch_size": [3, 8],
    "micro_batch_size": [1, 3], "loss_aggregation": ["token", "sequence", "constant"], "clip_range_high": [0.3],
    "dual_clip": [3], "kl_coef": [0, 0.1], "ent_coef": [0.01], "max_grad_norm": [None], "gamma": [0.9],
    "normalize_advantage": [True, False], "clip_range_vf": [0.2], "group_size": [2, 4],
    "scale_rewards": [False, "batch"], "scale_epsilon": [0], "mask_unfinished": [True], "filter_metric": ["reward"],
    "overlong_buffer": [2], "top_mask": [3, 0.5], "target_update_iterations": [1],
}  # fmt: skip


@pytest.mark.parametrize("seed", range(40))
def test_any_mix_of_options_trains_and_logs_every_core_metric(seed):
    rng, id = random.Random(seed), RL[seed % len(RL)]
    algorithm = ALGORITHMS[id]()
    keys = {key: rng.choice(OPTIONS[key]) for key in algorithm.key_names() if key in OPTIONS and rng.random() < 0.4}
    model_keys = {"lora": rng.choice([None, None, {"r": 2}]), "gradient_checkpointing": rng.random() < 0.3}
    model_keys["critic"] = rng.choice(["shared", "separate"]) if algorithm.has_critic else None
    sampling = rng.choice([{}, {"temperature": 1.5, "top_p": 0.95}, {"stop": "a", "max_batch": 3}])
    net = tiny.model(rng.choice([*tiny.ARCHITECTURES, "bart"]))
    net.generation_config.eos_token_id = [tiny.EOS, tiny.END, tiny.BAD, tiny.MARK]
    trainer = tiny.trainer(id, net, tiny.vec_env(16, reward_function=Scripted(0, 1, 3)), model_keys, sampling, **keys)
    before = weights(trainer.policy.lm)
    absent = {"reward/group_std", "reward/flat_groups"} if algorithm.has_critic else {"value_loss"}
    absent |= {"clip_fraction"} if id == "sapo" else set()
    for metrics in iterate(trainer, 2):
        assert {key for key in summary.CORE if metrics[key] is None} == absent | (
            set() if trainer.algorithm.kl_coef else {"kl"}
        )
        assert all(math.isfinite(value) for value in metrics.values() if value is not None)
        assert abs(metrics["sampler/kl"]) < 1e-6
    assert not torch.equal(weights(trainer.policy.lm), before)


def test_micro_batches_hold_whole_groups_within_a_budget_of_tokens():
    trainer = tiny.trainer("grpo", env=tiny.vec_env(24), sampling={"min_new_tokens": 5})
    rollouts = tiny.gather(trainer).sampled
    trainer.policy.lm.tokens_at_once = 60
    assert list(micro_batches.micro_batches(rollouts, None, trainer.policy.lm)) == [
        list(range(n, n + 8)) for n in (0, 8, 16)
    ]
    trainer.policy.lm.tokens_at_once = 20
    assert [len(rows) for rows in micro_batches.micro_batches(rollouts, None, trainer.policy.lm)] == [4] * 6


def test_dapo_goes_on_past_a_round_whose_prompts_lack_its_metric():
    def reward(prompt, completion):
        return {"score": len(completion)} | ({"accuracy": len(completion) % 2} if prompt == "a" else {})

    env = tiny.vec_env(reward_function=reward, samples=["a", "b c"])
    trainer = tiny.trainer("dapo", env=env, group_size=4, filter_metric="accuracy", filter_rounds=50)
    for _ in range(6):
        tiny.learn(trainer, batch := tiny.gather(trainer))
        assert {completion.sample.prompt for completion in batch.kept.completions} == {"a"}
