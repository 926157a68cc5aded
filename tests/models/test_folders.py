"""A run's folder, a checkpoint or an adapter's folder, named as a model."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch

import rl4text
from rl4text import UsageError
from rl4text.models.settings import ModelSettings
from rl4text.models.weights.folders import resolve
from rl4text.models.weights.load import check_lora
from tests import tiny
from tests.models.test_lm import load
from tests.models.test_save import LORAS, base_at, logits_of, opened

RELEASED = Path(__file__).parents[1] / "released" / "format-1"

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def train(output, seed=3, resume=False, iterations=1, **model):
    return rl4text.train(
        model={"precision": "float32", **model},
        data={"train": [{"prompt": prompt, "ground_truth": "good"} for prompt in tiny.PROMPTS]},
        env={"n_envs": 4, "n_workers": 0, "max_prompt_length": 6, "max_episode_length": 3},
        algorithm={"id": "sft", "learning_rate": 0.02},
        run={"iterations": iterations, "output": output, "seed": seed, "tensorboard": False},
        resume=resume,
    )


def assert_same_logits(net, expected):
    torch.testing.assert_close(logits_of(net), logits_of(expected), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("kind", "given"),
    [
        *[("whole", "name"), ("pissa_niter_2", "name"), ("saved head", "adapter"), ("pissa", "peft model")],
        *(
            pytest.param(kind, given, marks=pytest.mark.slow)
            for kind in ("dora", "rslora", "olora", "orthogonal", "adapted and tied", "some tokens", "ia3")
            for given in ("name", "object", "adapter", "peft model")
        ),
        *(pytest.param(kind, "object", marks=pytest.mark.slow) for kind in ("whole", "pissa_niter_2")),
    ],
)
def test_all_that_a_run_writes_gives_the_trained_logits(kind, given, tmp_path):
    base, run = base_at(tmp_path / "base"), tmp_path / "run"
    model = {"name": opened(base) if given == "object" else base, "lora": LORAS.get(kind)}
    if given in ("adapter", "peft model"):
        load(base, lora=LORAS[kind]).net.save_pretrained(first := tmp_path / "first")
        frozen = peft.PeftModel.from_pretrained(opened(base), first)
        model = {"name": base, "adapter": first} if given == "adapter" else {"name": frozen}
    net = train(run, **model).policy.lm.net
    assert (logits_of(net) - logits_of(opened(base))).abs().max() > 0.01
    found = [opened(run / "model"), rl4text.PPO.load(run / "checkpoints" / "1").policy.lm.net]
    found += [load(run).net, load(run / "checkpoints" / "1").net]
    if kind != "whole":
        found += [peft.PeftModel.from_pretrained(opened(base), run / "adapter"), load(run / "adapter").net]
    for other in found:
        assert_same_logits(other, net)


@pytest.mark.parametrize("part", [pytest.param("", marks=pytest.mark.slow), "adapter", "checkpoints/1"])
def test_a_run_starts_from_another_and_is_resumed_and_named_in_turn(part, tmp_path):
    base, keys = base_at(tmp_path / "base"), {"lora": {"r": 2}}
    train(tmp_path / "first", name=base, eos_token="<end>", **keys)
    train(tmp_path / "second", 4, name=tmp_path / "first" / part, **keys)
    second = train(tmp_path / "second", 4, True, 2, name=tmp_path / "first" / part, **keys).policy
    assert second.tokenizer.eos_token == "<end>"
    assert tiny.END in opened(tmp_path / "second" / "model").generation_config.eos_token_id
    for name in "checkpoints/2", "adapter":
        assert_same_logits(load(tmp_path / "second" / name).net, second.lm.net)


def test_a_zip_is_a_model_for_the_python_api(tiny_folder, tmp_path):
    first = tiny.trainer(net=tiny_folder, learning_rate=0.02).learn(1)
    first.save(tmp_path / "first.zip")
    assert_same_logits(tiny.trainer(net=tmp_path / "first.zip").policy.lm.net, first.policy.lm.net)


@pytest.fixture
def released(tmp_path):
    """The release's run with LoRA, whose base was in a folder that is gone."""
    run = Path(shutil.copytree(RELEASED / "grpo-lora", tmp_path / "run"))
    record, config = run / "checkpoints" / "2" / "checkpoint.json", run / "adapter" / "adapter_config.json"
    old = json.loads(config.read_text())["base_model_name_or_path"]
    for file in record, config:
        file.write_text(file.read_text().replace(old, str(RELEASED / "tiny")))
    return run


@pytest.mark.parametrize("part", ["", "adapter", "checkpoints/2"])
def test_what_the_release_stored_is_a_model(released, part):
    assert_same_logits(load(released / part).net, opened(released / "model"))


def test_resolving_changes_nothing_twice_and_leaves_plain_names(released):
    for name in released, released / "adapter", released / "checkpoints" / "2":
        once = resolve(ModelSettings(name=name))
        assert resolve(ModelSettings.parse(once.model_dump())).model_dump() == once.model_dump()
    for keys in {"name": "org/model"}, {"name": "x" * 5000}, {"name": released, "args": {"subfolder": "model"}}:
        assert resolve(ModelSettings(**keys)) == ModelSettings(**keys)
    assert resolve(ModelSettings(name="org/model", adapter=released)).adapter == str(released / "adapter")


@pytest.mark.parametrize(
    ("part", "keys", "change", "message"),
    [
        ("", {}, ("model checkpoints", None), r"model\.name is a run that has saved no model"),
        ("adapter", {"lora": {"r": 4}}, None, r"model\.lora\.r is not that of the adapter"),
        ("adapter", {"adapter": "other"}, None, r"model\.adapter needs a whole model"),
        ("adapter", {}, ("adapter/adapter_config.json", "{}"), "does not say what its base is"),
        ("checkpoints/2", {}, ("checkpoints/2/checkpoint.json", "{"), r"checkpoint\.json is damaged"),
        ("checkpoints/2", {}, ("checkpoints/2/weights.safetensors", ""), "checkpoint .* is damaged"),
        (RELEASED / "sft" / "checkpoints" / "2", {"lora": True}, None, r"model\.lora needs a base that peft can load"),
    ],
)
def test_a_folder_that_cannot_be_a_model_says_why(released, part, keys, change, message):
    if change and change[1] is None:
        for folder in change[0].split():
            shutil.rmtree(released / folder)
    elif change:
        (released / change[0]).write_text(change[1])
    with pytest.raises(UsageError, match=message):
        load(released / part, **keys)


def test_a_checkpoint_cannot_ask_for_code_to_be_run(released, caplog):
    file = released / "checkpoints" / "2" / "checkpoint.json"
    record = json.loads(file.read_text())
    record["model"] |= {"args": {"trust_remote_code": True}, "processor_args": {"trust_remote_code": True}}
    file.write_text(json.dumps(record))
    settings = resolve(ModelSettings(name=file.parent))
    assert settings.args == settings.processor_args == {}
    assert "model.args ['trust_remote_code']" in caplog.text


def test_a_model_with_nothing_to_train_is_refused():
    with pytest.raises(UsageError, match="LlamaForCausalLM is frozen"):
        tiny.trainer(net=tiny.model("llama").requires_grad_(False))


def test_an_adapter_for_other_layers_is_refused(tmp_path):
    load(tiny.model("llama", num_hidden_layers=1), lora={"target_modules": ["q_proj"]}).net.save_pretrained(tmp_path)
    with pytest.raises(UsageError, match=r"Cannot load the adapter .* missing adapter keys: \S+layers\.1\S+q_proj"):
        load(tiny.model("llama"), adapter=tmp_path)


def test_layers_that_lora_cannot_find_are_refused_without_the_weights(tmp_path):
    tiny.model("llama").config.save_pretrained(tmp_path)
    check_lora(ModelSettings(name=tmp_path, lora={"target_modules": ["q_proj"], "init_lora_weights": "pissa"}))
    with pytest.raises(UsageError, match=r"model\.lora does not fit this model: .*c_attn"):
        check_lora(ModelSettings(name=tmp_path, lora={"target_modules": ["c_attn"]}))
