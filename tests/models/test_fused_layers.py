"""The derivatives that are written out for training, and the clip inside the optimiser, against torch's own."""

import copy

import pytest
import torch

from tests import tiny
from tests.models.test_lm import SHARED, TOKENS, bytes_kept_for_backward, load, logp_of, nudge


def gradient(model):
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    return torch.cat([part.flatten() for part in torch.autograd.grad(logp_of(model, SHARED).sum(), trained)])


@pytest.mark.parametrize(
    ("architecture", "keys"),
    [
        ("llama", {}),
        ("llama", {"lora": {"target_modules": "all-linear"}}),
        ("mistral", {"gradient_checkpointing": True}),
        ("qwen2", {}),
        ("qwen", {}),
        ("qwen", {"precision": "bfloat16"}),
        ("gpt2", {}),
    ],
)
def test_fused_layers_give_autograds_gradient_and_keep_less(architecture, keys):
    model, found, kept = load(tiny.model(architecture), **keys), [], []
    nudge(model.net)
    assert model.fuses_layers
    for model.fuses_layers in True, False:
        found.append(gradient(model))
        kept.append(bytes_kept_for_backward(lambda: logp_of(model, SHARED)))
    assert (found[0] - found[1]).norm() < found[1].norm() * (0.03 if model.autocasts else 1e-5)
    assert model.checkpointing or kept[0] < kept[1]


@pytest.mark.parametrize("name", ["mlp", "mlp.act_fn", "mlp.up_proj", "input_layernorm", "self_attn.k_proj"])
def test_a_hook_inside_a_fused_layer_counts(name):
    model = load(tiny.model("llama"))
    model.net.model.layers[1].get_submodule(name).register_forward_hook(lambda _, __, output: -output)
    expected = [tiny.plain_logp(model.net, p, t, 0.7) for p, t in zip(SHARED, TOKENS.tolist(), strict=True)]
    torch.testing.assert_close(logp_of(model, SHARED), torch.cat(expected), atol=1e-4, rtol=0)


@pytest.mark.parametrize("fused", [True, False])
def test_a_step_is_torchs_clip_and_then_adam(fused):
    policy = tiny.trainer("grpo").loop.policy
    plain = copy.deepcopy(policy.lm)
    policy.optimizer = torch.optim.AdamW(policy.parameters(), 0.1, eps=1e-2, fused=fused)
    optimizer = torch.optim.AdamW(plain.parameters(), 0.1, eps=1e-2)
    for limit in 0.5, 1e6, 2.0, None:
        for ours, theirs in zip(policy.parameters(), plain.parameters(), strict=True):
            ours.grad = torch.randn_like(ours)
            theirs.grad = ours.grad.clone()
        norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), limit or torch.inf)
        optimizer.step()
        assert policy.step(0.0, limit) == pytest.approx(norm.item())
        torch.testing.assert_close(list(policy.parameters()), list(plain.parameters()))
