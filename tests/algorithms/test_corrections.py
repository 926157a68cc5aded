"""Corrections for the sampler beside TRL's, and the mean over prompts beside a plain loop."""

import copy
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from trl.trainer import async_grpo_trainer

import rl4text
from rl4text import UsageError
from tests import tiny
from tests.algorithms.test_against_trl import uneven

TEMPERATURE = 0.8


def learner(**keys):
    model = {"name": tiny.model("llama"), "tokenizer": tiny.tokenizer(), "precision": "float32", "device": "cpu"}
    algorithm = {"id": "grpo", "group_size": 4, "loss_aggregation": "token", "micro_batch_size": 5, **keys}
    return rl4text.Learner(model, algorithm=algorithm, sampling={"temperature": TEMPERATURE}, data={"chat": False})


def sampled(one):
    return one.annotate(one.score(one.sample(tiny.PROMPTS[:4], max_new_tokens=12), [uneven]))


def distributions(net, rollouts):
    """NV, at each sampled token."""
    rows = [
        (list(prompt), list(one.token_ids))
        for prompt, one in zip(rollouts.prompt_ids, rollouts.completions, strict=True)
    ]
    logits = [net(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1] for prompt, tokens in rows]
    return (torch.cat(logits) / TEMPERATURE).log_softmax(1)


def trls_loss(logp_NV, sampler_logp_NV, rollouts, centers):
    """TRL's own `compute_loss`, with plain log-probabilities where its model's would be."""
    tokens_N, top = rollouts.token_ids_BT[rollouts.trained_BT][:, None], sampler_logp_NV.topk(8)
    ones_1N, n_tokens = torch.ones(1, len(tokens_N), dtype=torch.long), len(tokens_N)
    inputs = dict.fromkeys(("attention_mask", "input_ids", "position_ids", "shift_labels"), ones_1N) | {
        "token_index": torch.arange(n_tokens)[None],
        "old_log_probs": sampler_logp_NV.gather(1, tokens_N).T,
        "advantages": rollouts.advantages_BT[rollouts.trained_BT][None],
        "segment_id": rollouts.trained_BT.nonzero()[None, :, 0],
        "sampling_mask_counts": 0 * ones_1N,
        "sampler_ids": top.indices[None],
        "sampler_log_probs": top.values[None],
    }
    outputs = SimpleNamespace(
        log_probs=logp_NV.gather(1, tokens_N),
        entropy=torch.zeros(n_tokens),
        score_log_probs=logp_NV.gather(1, top.indices)[None],
    )
    trainer = mock.MagicMock(aux_loss_enabled=False, epsilon_low=0.2, epsilon_high=0.2)
    defaults = async_grpo_trainer.AsyncGRPOConfig
    trainer.args.score_centering = centers
    trainer.args.vllm_importance_sampling_clip_min = defaults.vllm_importance_sampling_clip_min
    trainer.args.vllm_importance_sampling_clip_max = defaults.vllm_importance_sampling_clip_max
    trainer.accelerator = SimpleNamespace(num_processes=1, reduce=lambda sums, **_: sums, gather=lambda own: own)
    with mock.patch.object(async_grpo_trainer, "unpad_tree", lambda _: {}):
        return async_grpo_trainer.AsyncGRPOTrainer.compute_loss(
            trainer,
            lambda **_: outputs,
            mock.MagicMock(__getitem__=lambda _, key: inputs.get(key, torch.ones(1))),
            num_items_in_batch=torch.tensor(float(n_tokens)),
        )


def gradient(net):
    return torch.cat([weight.grad.flatten() for weight in net.parameters()])


@pytest.mark.parametrize("correction", ["mask", "center"])
@pytest.mark.parametrize("seed", range(3))
def test_the_gradient_is_that_of_trls_async_trainer(correction, seed):
    with learner(correction=correction) as one:
        rollouts, net = sampled(one), one.policy.lm.net
        with torch.no_grad():
            sampler_logp_NV, generator = distributions(net, rollouts), torch.Generator().manual_seed(seed)
            for weight in net.parameters():
                weight += 0.04 * torch.randn(weight.shape, generator=generator)
        trls_loss(
            distributions(twin := copy.deepcopy(net), rollouts), sampler_logp_NV, rollouts, correction == "center"
        ).backward()
        assert 0.02 < one.backward(rollouts)["sampler/masked"] < 0.9
        torch.testing.assert_close(gradient(net), gradient(twin), atol=1e-5, rtol=1e-3)


def test_prompt_gives_each_prompts_tokens_the_same_weight_in_all():
    with learner(loss_aggregation="prompt") as one:
        rollouts = sampled(one).select([0, 1, 2, 3, 4, 5, 8, 12, 13, 14])
        twin, mask_BT = copy.deepcopy(one.policy.lm.net), rollouts.trained_BT
        logp_N = distributions(twin, rollouts).gather(1, rollouts.token_ids_BT[mask_BT][:, None])[:, 0]
        loss_N, group_N = -rollouts.advantages_BT[mask_BT] * logp_N, rollouts.group_B[mask_BT.nonzero()[:, 0]]
        torch.stack([loss_N[group_N == group].mean() for group in range(4)]).mean().backward()
        one.backward(rollouts)
        assert len(set(group_N.bincount().tolist())) > 1
        torch.testing.assert_close(gradient(one.policy.lm.net), gradient(twin), atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("keys", [{"id": "gspo"}, {"id": "cispo"}, {"loss": lambda rollouts, logp_BT: logp_BT}])
def test_center_is_refused_where_it_would_replace_another_loss(keys):
    with pytest.raises(UsageError, match="center replaces the clipped loss"):
        learner(correction="center", **keys)


def test_center_is_refused_with_a_loss_for_one_call():
    with learner(correction="center") as one, pytest.raises(UsageError, match="center replaces the clipped loss"):
        one.backward(sampled(one), loss=lambda rollouts, logp_BT: logp_BT)


@pytest.mark.parametrize("id", ["ppo", "nlpo", "grpo"])
def test_a_run_with_center_learns_from_stale_samples(id, tmp_path):
    model = {"name": tiny.model("llama"), "tokenizer": tiny.tokenizer(), "precision": "float32", "device": "cpu"}
    trainer = rl4text.train(
        model=model,
        data={"train": tiny.PROMPTS, "chat": False},
        rewards=[tiny.goodness],
        env={"n_envs": 16, "n_workers": 0, "max_episode_length": 5},
        algorithm={"id": id, "correction": "center", "max_staleness": 1, "learning_rate": 3e-3, "kl_coef": 0},
        run={"iterations": 15, "output": tmp_path, "tensorboard": False},
    )
    texts = trainer.policy.generate(tiny.PROMPTS * 8)
    assert sum(map(tiny.goodness, texts)) / len(texts) > 0.4
