"""What is saved, as plain transformers and peft load it."""

import copy
import json
from dataclasses import replace

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from rl4text import UsageError
from rl4text.models.tokenizer import Vocabulary
from rl4text.models.weights.load import auto_class_for
from rl4text.models.weights.save import save_adapter, save_model
from rl4text.sampling.vllm.weights import export
from tests import tiny
from tests.models.test_lm import SHARED, TOKENS, load, logp_of

PATTERNS = {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"v_proj": 3}}
LORAS = {
    "lora": {},
    "dora": {"use_dora": True},
    "rslora": {"use_rslora": True},
    "biases": {"bias": "all"},
    "saved head": {"modules_to_save": ["lm_head"]},
    "saved embeddings": {"modules_to_save": ["embed_tokens", "norm"]},
    "saved and tied": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "adapted embeddings": {"target_modules": ["embed_tokens", "q_proj"]},
    "adapted head": {"target_modules": ["lm_head"]},
    "adapted and tied": {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    "some tokens": {"trainable_token_indices": [5, 6]},
    **{
        name: {"init_lora_weights": name}
        for name in ("gaussian", "pissa", "pissa_niter_2", "olora", "orthogonal", "mica", "nora")
    },
    "pissa with all else": {
        "init_lora_weights": "pissa_niter_2",
        "use_dora": True,
        "use_rslora": True,
        "modules_to_save": ["norm"],
        **PATTERNS,
    },
    "olora with patterns": {"init_lora_weights": "olora", **PATTERNS},
    "ia3": {"peft_type": "IA3"},
}

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def opened(folder):
    return auto_class_for(AutoConfig.from_pretrained(folder)).from_pretrained(folder)


def base_at(folder, architecture="qwen2", **overrides):
    tiny.model(architecture, **{"tie_word_embeddings": True, **overrides}).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


@torch.no_grad()
def logits_of(net):
    with torch.autocast("cpu", enabled=len({weight.dtype for weight in net.parameters()}) > 1):
        return tiny.plain_logits(net.eval(), SHARED[0], TOKENS[0].tolist()).float()


def trained(model):
    """After a few steps, which must have changed it."""
    before = logits_of(model.net)
    optimizer = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], 0.02)
    for _ in range(2):
        optimizer.zero_grad()
        with model.learning():
            logp_of(model, SHARED).sum().backward()
        optimizer.step()
    assert (logits_of(model.net) - before).abs().max() > 0.01
    return model


def check_saved(model, base, folder):
    expected = logits_of(model.net)
    save_model(model, tiny.tokenizer(), folder / "model")
    found = [opened(folder / "model"), model.net]
    if model.has_adapter:
        save_adapter(model, tiny.tokenizer(), folder / "adapter")
        found.append(peft.PeftModel.from_pretrained(opened(base), folder / "adapter"))
    for net in found:
        torch.testing.assert_close(logits_of(net), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["whole", *LORAS])
def test_the_model_and_the_adapter_give_the_trained_logits(kind, tmp_path):
    base = base_at(tmp_path / "base")
    check_saved(trained(load(base, lora=LORAS.get(kind))), base, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["gpt2", "t5"])
@pytest.mark.parametrize("kind", ["lora", "dora", "saved head", "adapted head", "pissa_niter_2", "olora"])
def test_so_they_do_for_transposed_layers_and_an_encoder(architecture, kind, tmp_path):
    base = base_at(tmp_path / "base", architecture)
    check_saved(trained(load(base, lora=LORAS[kind])), base, tmp_path)


def test_so_they_do_where_layers_are_repeated(tmp_path):
    base = base_at(tmp_path / "base", "llama")
    check_saved(trained(load(base, lora={"layer_replication": [[0, 2], [1, 2]]})), base, tmp_path)


@pytest.mark.parametrize("kind", ["lora", "dora", "saved head", "pissa_niter_2"])
def test_an_adapter_is_continued_from_where_it_was(kind, tmp_path):
    base = base_at(tmp_path / "base")
    first = trained(load(base, lora=LORAS[kind]))
    save_adapter(first, None, tmp_path / "first")
    second = load(base, adapter=tmp_path / "first")
    torch.testing.assert_close(logits_of(second.net), logits_of(first.net), atol=1e-4, rtol=0)
    check_saved(trained(second), base, tmp_path)


def test_an_adapters_config_is_the_same_in_every_process(tmp_path):
    save_adapter(load(base_at(tmp_path / "base", "llama"), lora={}), None, tmp_path / "adapter")
    names = json.loads((tmp_path / "adapter" / "adapter_config.json").read_text())["target_modules"]
    assert len(names) > 6
    assert names == sorted(names)


def test_an_adapter_that_began_as_pissa_is_plain_lora_for_any_server(tmp_path):
    model = trained(load(base_at(tmp_path / "base"), lora={"init_lora_weights": "pissa", "r": 4}))
    save_adapter(model, None, tmp_path / "adapter")
    config = json.loads((tmp_path / "adapter" / "adapter_config.json").read_text())
    assert (config["init_lora_weights"], config["r"], model.net.active_peft_config.r) == (True, 8, 4)


@pytest.mark.parametrize("kind", [pytest.param("saved head", marks=pytest.mark.slow), "pissa"])
@pytest.mark.parametrize("given", ["trainable", "frozen", "named", "merged", "disabled", "by transformers"])
def test_a_model_that_comes_with_an_adapter_trains_it(given, kind, tmp_path):
    base = base_at(tmp_path / "base")
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], **LORAS[kind])
    net = peft.get_peft_model(opened(base), config)
    trained(load(net)).net.save_pretrained(tmp_path / "first")
    expected = logits_of(net)
    if given in ("frozen", "named"):
        net = peft.PeftModel.from_pretrained(opened(base), tmp_path / "first", "own" if given == "named" else "default")
    elif given == "merged":
        net.merge_adapter()
    elif given == "disabled":
        net.base_model.disable_adapter_layers()
    elif given == "by transformers":
        net = opened(base)
        net.load_adapter(tmp_path / "first")
        expected = logits_of(net)
    model = load(net)
    torch.testing.assert_close(logits_of(model.net), expected, atol=1e-4, rtol=0)
    check_saved(trained(model), base, tmp_path)


def test_an_adapter_that_is_not_the_whole_change_says_so(tmp_path, caplog):
    net = peft.get_peft_model(tiny.model("llama"), peft.LoraConfig())
    net.base_model.model.model.norm.requires_grad_(True)
    save_adapter(load(net), None, tmp_path)
    assert "norm.weight was trained beside it. Use the merged model" in caplog.text


@pytest.mark.parametrize(
    ("net", "lora", "message"),
    [
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), None, "PROMPT_TUNING cannot be merged"),
        (peft.LoraConfig(), True, r"model\.lora would add a second adapter"),
        (None, {"alora_invocation_tokens": [5]}, "aLoRA cannot be merged"),
        (None, {"lora_bias": True}, "layers that have no bias"),
        (None, {"init_lora_weights": "corda"}, r"model\.lora does not fit this model"),
        (None, {"peft_type": "lorra"}, r"model\.lora\.peft_type is not peft's"),
    ],
)
def test_an_adapter_that_could_not_be_saved_is_refused_before_training(net, lora, message):
    base = tiny.model("llama")
    with pytest.raises(UsageError, match=message):
        load(peft.get_peft_model(base, copy.deepcopy(net)) if net else base, lora=lora)


def always_writing(token, tokenizer, folder):
    """A model whose generation config knows another EOS than its tokenizer, and cannot be saved once it changes."""
    net = tiny.model("llama", vocab_size=len(tokenizer), eos_token_id=2, tie_word_embeddings=False)
    with torch.no_grad():
        net.model.embed_tokens.weight.fill_(100)
        net.lm_head.weight.zero_()[tokenizer.convert_tokens_to_ids(token)] = 1
    net.save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 2, "temperature": 0.6}))
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("stop", [(), ("bab",)])
def test_generate_stops_on_our_eos_and_needs_no_tokenizer(stop, lora, tmp_path):
    base = always_writing("<|im_end|>", tiny.byte_tokenizer(), tmp_path / "base")
    model, tokenizer = load(base, lora=lora), AutoTokenizer.from_pretrained(base)
    save_model(model, tokenizer, tmp_path / "model", replace(Vocabulary.of(tokenizer), stop=stop))
    written = opened(tmp_path / "model").generate(torch.tensor([[50]]), max_new_tokens=9)
    assert tokenizer.decode(written[0, 1:]) == "<|im_end|>"
    assert GenerationConfig.from_pretrained(tmp_path / "model").temperature == 0.6
    assert model.net.generation_config.eos_token_id == 2


@pytest.mark.parametrize("kind", ["lora", "saved head", "adapted embeddings"])
def test_where_the_products_are_bfloat16_so_is_the_base_and_the_merged_model_keeps_the_whole_update(kind, tmp_path):
    base = base_at(tmp_path / "base")
    model = trained(load(base, lora=LORAS[kind], precision="bfloat16"))
    assert {(w.requires_grad, w.dtype) for w in model.parameters()} == {(True, torch.float32), (False, torch.bfloat16)}
    before = copy.deepcopy(model.state_dict())
    save_model(model, None, tmp_path / "model")
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    saved = load_file(tmp_path / "model" / "model.safetensors")
    assert {weight.dtype for weight in saved.values()} == {torch.float32}
    unrounded = load(base, lora=LORAS[kind], precision="float32").net
    unrounded.load_state_dict({name: w for name, w in model.net.named_parameters() if w.requires_grad}, strict=False)
    expected = unrounded.merge_and_unload().state_dict()
    layers = {name: weight for name, weight in saved.items() if ".layers." in name}
    torch.testing.assert_close(layers, {name: expected[name] for name in layers}, atol=0, rtol=0)
    assert opened(tmp_path / "model").dtype == torch.float32
    assert not list((tmp_path / "model").glob(".*"))
    torch.testing.assert_close(logits_of(opened(tmp_path / "model")), logits_of(model.net), atol=0.1, rtol=0)


@pytest.mark.parametrize(
    "keys", [{}, {"lora": {"init_lora_weights": "pissa"}}, {"lora": {}, "args": {"dtype": "float32"}}]
)
def test_weights_stay_float32_where_they_are_trained_or_computed_or_the_user_says_so(keys, tmp_path):
    model = load(base_at(tmp_path), precision="bfloat16", **keys)
    assert {weight.dtype for weight in model.parameters()} == {torch.float32}


def test_merged_weights_for_a_server_are_in_the_products_type(tmp_path):
    keys = {"lora": True, "precision": "bfloat16"}
    policy = tiny.trainer(net=base_at(tmp_path / "base"), model_keys=keys).learner.policy
    export(policy, tmp_path / "sent", as_adapter=False)
    assert {weight.dtype for weight in load_file(tmp_path / "sent/model.safetensors").values()} == {torch.bfloat16}
    assert policy.lm.has_adapter
