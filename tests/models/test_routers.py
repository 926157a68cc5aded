"""The routers' loss, against transformers' own."""

import copy

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from rl4text import UsageError
from tests import tiny

SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "initializer_range": 0.3}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
EXPERTS = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 8, "mlp_only_layers": [0]},
}


def mixture(kind):
    ids = {"vocab_size": tiny.PADDED_VOCABULARY, "eos_token_id": tiny.EOS}
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(
        AutoConfig.for_model(kind, num_experts_per_tok=2, **ids, **SIZES, **HEADS, **EXPERTS[kind])
    )


@pytest.mark.parametrize(("kind", "checkpointing", "size"), [("mixtral", False, None), ("qwen3_moe", True, 3)])
def test_without_advantages_the_gradient_is_that_of_each_rows_aux_loss(kind, checkpointing, size):
    plain = copy.deepcopy(net := mixture(kind)).eval()
    env = tiny.vec_env(reward_function=lambda completion: 0)
    trainer = tiny.trainer("grpo", net, env, {"gradient_checkpointing": checkpointing}, group_size=2)
    rollouts = tiny.annotated(trainer)
    statistics = tiny.backward(trainer, rollouts, router_loss_coef=0.5, micro_batch_size=size)

    rows = zip(rollouts.prompt_ids, rollouts.token_ids_BT.tolist(), rollouts.length_B, strict=True)
    inputs = [torch.tensor([[*prompt, *tokens[: length - 1]]]) for prompt, tokens, length in rows]
    expected = torch.stack([plain(ids, output_router_logits=True).aux_loss for ids in inputs]).mean()
    (0.5 * expected).backward()
    assert statistics["router_loss"] == pytest.approx(expected.item(), rel=1e-5)
    for ours, theirs in zip(net.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, torch.zeros_like(theirs) if theirs.grad is None else theirs.grad)


def test_a_model_without_routers_is_refused():
    with pytest.raises(UsageError, match=r"algorithm\.router_loss_coef needs a causal mixture of experts"):
        tiny.trainer("grpo", router_loss_coef=0.1).learn(1)
