"""Advantages, losses and gradients beside TRL's, on the same tokens."""

import copy

import datasets
import pytest
import torch
import trl

from rl4text.rewards import Mixture
from tests import tiny

AS_TRL = {
    "grpo": {"loss_type": "grpo"},
    "dr_grpo": {"loss_type": "dr_grpo", "scale_rewards": "none"},
    "dapo": {"loss_type": "dapo", "epsilon_high": 0.28},
    "gspo": {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 3e-4, "epsilon_high": 4e-4},
    "rloo": {},
    "cispo": {"loss_type": "cispo", "epsilon_high": 1.1},
    "sapo": {"loss_type": "sapo"},
    "gdpo": {"loss_type": "grpo", "multi_objective_aggregation": "normalize_then_sum"},
}


def uneven(completion):
    return sum(map(ord, completion)) % 7 / 3


def patchy(completion):
    """On another scale, and for some completions only."""
    return None if len(completion) % 5 == 0 else 40.0 * (len(completion) % 3)


WEIGHTS = {"uneven": 1.0, "patchy": 0.25}


@torch.no_grad()
def shake(net, seed):
    generator = torch.Generator().manual_seed(seed)
    for parameter in net.parameters():
        parameter += 0.02 * torch.randn(parameter.shape, generator=generator)


def trl_trainer(id, keys, rollouts, folder):
    """One that "generates" the rollouts' completions, and gives them the same rewards."""
    tiny.model("llama").save_pretrained(folder)
    kind, config = (trl.RLOOTrainer, trl.RLOOConfig) if id == "rloo" else (trl.GRPOTrainer, trl.GRPOConfig)
    keys = AS_TRL[id] | keys | {"reward_weights": list(WEIGHTS.values())}
    keys |= {} if id == "rloo" else {"use_bias_correction_kl": False}
    sizes = {"per_device_train_batch_size": len(rollouts), "num_generations": 4, "max_completion_length": 5}
    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "disable_dropout": True, "report_to": []}
    prompts = [{"prompt": completion.sample.prompt} for completion in rollouts.completions]
    trainer = kind(
        model=str(folder),
        reward_funcs=[lambda name=name, **_: [score.extras[name] for score in rollouts.scores] for name in WEIGHTS],
        args=config(output_dir=str(folder), num_iterations=2, temperature=0.8, **sizes, **plain, **keys),
        train_dataset=datasets.Dataset.from_list(prompts),
        processing_class=copy.deepcopy(tiny.tokenizer()),
    )
    tokens = [list(completion.token_ids) for completion in rollouts.completions]
    trainer._generate_single_turn = lambda *_, **__: tokens if id == "rloo" else (tokens, None, None)
    trainer.current_gradient_accumulation_steps = 1
    trainer.model.train()
    return trainer, prompts


@pytest.mark.parametrize(
    ("id", "beta", "keys"),
    [*((id, beta, {}) for id in AS_TRL for beta in (0.0, 0.1)), ("grpo", 0.0, {"scale_rewards": "batch"})],
)
def test_the_same_as_trl(id, beta, keys, tmp_path):
    env = tiny.vec_env(16, reward_function=Mixture([uneven, {"id": patchy, "weight": WEIGHTS["patchy"]}]))
    own_keys = {"group_size": 4, "kl_coef": beta, "filter_metric": None, "overlong_buffer": 0, "micro_batch_size": 6}
    own_keys |= {"max_ratio": 1.1} if id == "cispo" else {}
    ours = tiny.trainer(
        id, tiny.model("llama", attention_dropout=0), env, sampling={"temperature": 0.8}, **own_keys, **keys
    )
    net = ours.policy.lm.net
    shake(net, 1)
    rollouts = tiny.annotated(ours)
    theirs, prompts = trl_trainer(id, {"beta": beta, **keys}, rollouts, tmp_path)
    for module in [*theirs.model.modules(), *(theirs.ref_model.modules() if beta else [])]:
        module.attention_dropout = 0
    theirs.model.load_state_dict(net.state_dict())
    inputs = theirs._generate_and_score_completions(prompts)
    torch.testing.assert_close(rollouts.advantages_BT[:, 0], inputs["advantages"], atol=1e-5, rtol=1e-4)

    shake(net, 2)
    theirs.model.load_state_dict(net.state_dict())
    expected = theirs._compute_loss(theirs.model, inputs)
    expected.backward()
    found = tiny.backward(ours, rollouts)
    assert id == "sapo" or 0 < found["clip_fraction"] < 1
    assert found["loss"] == pytest.approx(expected.item(), abs=1e-5)
    for name, parameter in net.named_parameters():
        torch.testing.assert_close(parameter.grad, theirs.model.get_parameter(name).grad, atol=1e-5, rtol=1e-3)
