"""Mixtures of experts and their adapters, against transformers' and peft's own passes."""

import json

import peft
import pytest
import torch
import transformers as hf
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import rl4text
from rl4text.models.model import Model
from rl4text.models.weights.save import save_adapter
from rl4text.sampling.builtin import BuiltinSampler
from tests import tiny
from tests.models.test_architectures import CONFIGS, TEXT, WINDOW
from tests.models.test_lm import SHARED, TOKENS, load, logp_of, nudge
from tests.models.test_save import check_saved
from tests.sampling.test_scheduler import PROMPTS, params_of, play

EIGHT = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
LATENT = {
    "q_lora_rank": 8,
    "kv_lora_rank": 8,
    "head_dim": 8,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 8,
}
FAMILIES = {
    "qwen3_moe": {**EIGHT, "num_experts": 8},
    "mixtral": {"num_local_experts": 8, "num_experts_per_tok": 2},
    "gpt_oss": {**WINDOW, "num_local_experts": 8, "num_experts_per_tok": 2},
    # From 20 linear layers on, peft shortens their names, and those of the shared experts then match the routed ones.
    "qwen2_moe": {**EIGHT, "num_experts": 8, "shared_expert_intermediate_size": 16, "num_hidden_layers": 3},
    "deepseek_v3": {**EIGHT, **LATENT, "n_routed_experts": 8, "n_group": 4, "topk_group": 2}
    | {"first_k_dense_replace": 1, "num_key_value_heads": TEXT["num_attention_heads"]},
    "qwen3_5_moe_text": {**EIGHT, "num_experts": 8, "shared_expert_intermediate_size": 16}
    | {key: value for key, value in CONFIGS["qwen3_5"][1].items() if key.startswith(("layer_", "linear_"))},
    "phimoe": {"num_local_experts": 8, "num_experts_per_tok": 2},
}

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def mixture(family, **keys):
    torch.manual_seed(0)
    net = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(family, **TEXT | FAMILIES[family] | keys))
    nudge(net)
    return net.eval()


def saved(family, folder, **keys):
    mixture(family, **keys).save_pretrained(folder / "base")
    tiny.tokenizer().save_pretrained(folder / "base")
    return str(folder / "base")


def reference(folder):
    """transformers' own loop over the experts."""
    return hf.AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager")


def trained(net):
    return {name: weight for name, weight in net.named_parameters() if weight.requires_grad}


def plain_logp(net):
    return torch.cat([tiny.plain_logp(net, p, t, 0.7) for p, t in zip(SHARED, TOKENS.tolist(), strict=True)])


def adapted(lm):
    """The last two parts of the names of what has an adapter."""
    tuner = lm.net.base_model
    return {".".join(name.split(".")[-2:]) for name in tuner.targeted_module_names + tuner.targeted_parameter_names}


@pytest.mark.parametrize(
    ("family", "lora"),
    [
        *((family, {}) for family in FAMILIES),
        ("qwen3_moe", {"r": 3, "lora_alpha": 5, "lora_dropout": 0.1}),
        ("qwen2_moe", {"target_modules": "all-linear"}),
        ("gpt_oss", {"target_parameters": ["experts.down_proj"]}),
        ("mixtral", None),
        ("gpt_oss", None),
    ],
)
def test_training_sampling_and_saving_agree_with_transformers_and_peft(family, lora, tmp_path):
    lm = load(base := saved(family, tmp_path), lora=lora)
    plain = reference(base)
    if lora is not None:
        nudge(torch.nn.ParameterList(trained(lm.net).values()))
        check_saved(lm, base, tmp_path)
        plain = peft.PeftModel.from_pretrained(plain, tmp_path / "adapter", is_trainable=True).eval()
        assert any(".experts." in name for name in trained(plain))
    found, expected = logp_of(lm, SHARED), plain_logp(plain)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    (found.sum() + expected.sum()).backward()
    gradients = [{name: weight.grad for name, weight in trained(net).items()} for net in (lm.net, plain)]
    torch.testing.assert_close(*gradients, atol=2e-4, rtol=1e-3)
    for request, turn in play(BuiltinSampler(Model(lm)), PROMPTS[:3], params_of(temperature=0.7), turns=1):
        expected = tiny.plain_logp(plain, request.prompt, turn.tokens, 0.7).detach()
        torch.testing.assert_close(turn.columns["logp"], expected, atol=1e-4, rtol=0)


ATTENTION = {f"self_attn.{name}_proj" for name in "qkvo"}
ROUTED = {"experts.gate_up_proj", "experts.down_proj"}


@pytest.mark.parametrize(
    ("family", "lora", "expected"),
    [
        *((family, {}, ATTENTION | ROUTED) for family in ("qwen3_moe", "mixtral", "gpt_oss", "phimoe")),
        ("qwen3_moe", {"target_parameters": []}, ATTENTION),
        ("qwen3_moe", {"use_dora": True}, ATTENTION),
        ("qwen3_moe", {"target_modules": "all-linear"}, ATTENTION | ROUTED | {"gate.weight"}),
    ],
)
def test_the_router_is_adapted_only_on_request(family, lora, expected):
    assert adapted(load(mixture(family), lora=lora)) == expected


def test_an_adapter_that_is_continued_is_saved_as_it_was_loaded(tmp_path):
    first = load(base := saved("qwen2_moe", tmp_path), lora=True)
    save_adapter(first, None, tmp_path / "first")
    second = load(base, adapter=str(tmp_path / "first"))
    nudge(torch.nn.ParameterList(trained(second.net).values()))
    check_saved(second, base, tmp_path)


class Products(TorchDispatchMode):
    """Notes the largest tensor that is made, and the types of the grouped products."""

    def __init__(self):
        super().__init__()
        self.largest, self.dtypes = 0, set()

    def __torch_dispatch__(self, operator, _, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if not operator.is_view:
            self.largest = max([self.largest, *(one.numel() for one in tree_leaves(result) if torch.is_tensor(one))])
        if operator.overloadpacket is torch.ops.aten._grouped_mm:
            self.dtypes.add(args[1].dtype)
        return result


@pytest.mark.parametrize("lora", [{}, {"target_modules": "all-linear"}])
def test_no_pass_builds_all_experts_weights(lora):
    lm = load(mixture("qwen3_moe", num_experts=64, moe_intermediate_size=128, hidden_size=64), lora=lora)
    with Products() as seen:
        logp_of(lm, SHARED).sum().backward()
        play(BuiltinSampler(Model(lm)), PROMPTS[:2], params_of(), turns=1, max_tokens=2)
    assert seen.largest <= 64 * 128 * 64 / 2


@pytest.mark.parametrize("lora", [None, {}])
def test_experts_compute_in_the_runs_precision(lora):
    lm = load(mixture("qwen3_moe"), precision="bfloat16", lora=lora)
    with Products() as seen:
        logp_of(lm, SHARED).sum().backward()
        play(BuiltinSampler(Model(lm)), PROMPTS[:2], params_of(), turns=1, max_tokens=2)
    assert seen.dtypes == {torch.bfloat16}
    assert {weight.grad.dtype for weight in trained(lm.net).values()} == {torch.float32}


def config_of(base, output, iterations, **model):
    return {
        "model": {"name": base, "precision": "float32", "device": "cpu", "lora": True, **model},
        "data": {"train": tiny.PROMPTS, "chat": False},
        "rewards": [tiny.goodness],
        "env": {"n_envs": 16, "n_workers": 0, "max_prompt_length": 6, "max_episode_length": 5},
        "algorithm": {"id": "grpo", "group_size": 4, "learning_rate": 1e-2, "adam_eps": 1e-3},
        "run": {"iterations": iterations, "output": str(output), "tensorboard": False},
    }


def test_a_run_resumes_to_the_same_weights_and_exports_them(tmp_path):
    base = saved("qwen3_moe", tmp_path)
    whole = rl4text.train(config_of(base, tmp_path / "whole", 2)).policy.lm.net
    rl4text.train(config_of(base, tmp_path / "parts", 1))
    resumed = rl4text.train(config_of(base, tmp_path / "parts", 2), resume=True).policy.lm.net
    torch.testing.assert_close(trained(resumed), trained(whole), atol=0, rtol=0)
    merged = reference(tmp_path / "parts" / "model")
    torch.testing.assert_close(plain_logp(merged), plain_logp(whole), atol=1e-4, rtol=0)
    before, after = (net.model.layers[0].mlp for net in (reference(base), merged))
    assert after.gate.weight.equal(before.gate.weight) and not after.experts.down_proj.equal(before.experts.down_proj)
    assert "rl4text" not in json.dumps(json.loads((tmp_path / "parts/model/config.json").read_text()))
