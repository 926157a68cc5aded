"""A 4-bit base, against bitsandbytes' own rounding, and against peft on the unquantised base."""

import json

import peft
import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from stable_baselines3 import PPO

import rl4text
from rl4text import TextPolicy, UsageError
from rl4text.models.weights.save import save_adapter, save_model
from tests import tiny
from tests.models.test_lm import SHARED, load, logp_of
from tests.models.test_routers import mixture
from tests.models.test_save import LORAS, base_at, logits_of, opened, trained

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
slow = pytest.mark.slow


def test_after_sampling_its_gradient_is_that_of_a_base_that_was_rounded_to_nf4(tmp_path):
    base, lora = base_at(tmp_path), {"init_lora_weights": False, "seed": 0}
    ours, rounded = load(base, lora=lora, quantize="nf4"), load(base, lora=lora)
    for name, weight in rounded.named_parameters():
        if name.endswith("base_layer.weight"):
            assert ours.get_parameter(name).nbytes * 8 == weight.nbytes
            weight.data = dequantize_4bit(*quantize_4bit(weight.data, quant_type="nf4", compress_statistics=True))
    logits_of(ours.net)
    for model in ours, rounded:
        logp_of(model, SHARED).sum().backward()
    found, expected = ([w.grad for w in model.parameters() if w.requires_grad] for model in (ours, rounded))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("architecture", "kind", "precision"),
    [
        ("qwen2", "saved head", "bfloat16"),
        pytest.param("gpt2", "lora", "float32", marks=slow),
        pytest.param("t5", "lora", "float32", marks=slow),
        pytest.param("llama", "dora", "float32", marks=slow),
    ],
)
def test_the_model_is_the_adapter_merged_into_the_unquantised_base(architecture, kind, precision, tmp_path):
    base = base_at(tmp_path / "base", architecture)
    model = trained(load(base, lora=LORAS[kind], quantize="nf4", precision=precision))
    save_model(model, None, tmp_path / "model")
    save_adapter(model, None, tmp_path / "adapter")
    expected = peft.PeftModel.from_pretrained(opened(base), tmp_path / "adapter").merge_and_unload()
    found = opened(tmp_path / "model")
    assert found.dtype == torch.float32
    assert "quantization_config" not in json.loads((tmp_path / "model" / "config.json").read_text())
    tolerance = 1e-5 if precision == "float32" else 5e-3
    torch.testing.assert_close(found.float().state_dict(), expected.state_dict(), atol=tolerance, rtol=0)


def test_a_run_with_every_copy_of_the_model_resumes_to_the_same_bytes_and_its_checkpoint_opens(tiny_folder, tmp_path):
    def train(output, iterations, **keys):
        return rl4text.train(
            model={"name": tiny_folder, "lora": True, "quantize": "nf4", "critic": "separate"},
            data={"train": tiny.PROMPTS},
            rewards=[tiny.goodness],
            env={"n_envs": 4, "n_workers": 0, "max_prompt_length": 6, "max_episode_length": 4},
            algorithm={"id": "nlpo", "kl_coef": 0.1, "learning_rate": 0.01, "target_update_iterations": 1},
            run={"iterations": iterations, "output": tmp_path / output, "tensorboard": False},
            **keys,
        )

    whole = train("whole", 2)
    train("parts", 1)
    train("parts", 2, resume=True)
    for file in "model/model.safetensors", "adapter/adapter_model.safetensors":
        assert (tmp_path / "parts" / file).read_bytes() == (tmp_path / "whole" / file).read_bytes()
    checkpoint = tmp_path / "parts" / "checkpoints" / "2"
    for net in rl4text.PPO.load(checkpoint).policy.lm.net, load(str(checkpoint), precision="auto").net:
        torch.testing.assert_close(logits_of(net), logits_of(whole.policy.lm.net))


@slow
def test_stock_sb3_saves_and_loads_it(tiny_folder, tmp_path):
    model = {"name": tiny_folder, "lora": True, "quantize": "nf4"}
    first = PPO(TextPolicy, tiny.vec_env(2), 0.01, 4, 8, 1, policy_kwargs={"model": model}).learn(8)
    first.save(tmp_path / "stock.zip")
    torch.testing.assert_close(*(logits_of(each.policy.lm.net) for each in (first, PPO.load(tmp_path / "stock.zip"))))


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"lora": None}, "needs model.lora"),
        ({"lora": {"init_lora_weights": "pissa"}}, "does not go with init_lora_weights: pissa"),
        ({"args": {"quantization_config": {"quant_method": "gptq"}}}, "needs a model that is not quantised yet"),
        ({"args": {"device_map": "auto"}}, "loads the model on model.device"),
        ({"net": tiny.model()}, "needs model.name to be a name or a folder"),
    ],
)
def test_what_cannot_work_is_refused_by_its_cause(keys, cause, tiny_folder):
    with pytest.raises(UsageError, match=f"model.quantize {cause}"):
        load(**{"net": tiny_folder, "lora": True, "quantize": "nf4", **keys})


def test_experts_that_stay_as_they_are_get_a_warning(tmp_path, caplog):
    mixture("mixtral").save_pretrained(tmp_path)
    load(str(tmp_path), lora={"target_modules": ["q_proj"]}, quantize="nf4")
    assert "most weights are experts'" in caplog.text
