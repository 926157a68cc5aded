"""Today's architectures, loaded from a folder, against their own forward pass on rows longer than any trial's."""

import logging

import pytest
import torch
import transformers as hf

from rl4text import UsageError
from rl4text.models.weights.load import auto_class_for
from tests import tiny
from tests.models.test_lm import load, logp_of, nudge
from tests.models.test_save import check_saved

LIMIT = 12
"""Of windows and their like."""
PROMPTS = [list(range(4, 11)), [9], list(range(4, 11))]
TOKENS = torch.randint(4, 20, (3, 12), generator=torch.Generator().manual_seed(0))

LAYERS = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = {**LAYERS, "vocab_size": 24, "num_key_value_heads": 2, "head_dim": 16, "initializer_range": 0.1}
TEXT |= {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 0}
VISION = {**LAYERS, "num_hidden_layers": 1, "image_size": 8, "patch_size": 4}
WINDOW = {"sliding_window": LIMIT, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 4, "mamba_chunk_size": 8}
LLAMA4 = {**TEXT, **EXPERTS, "intermediate_size_mlp": 32, "no_rope_layers": [1, 0], "attention_chunk_size": LIMIT}
CONFIGS = {
    "llama with a stray window": ("llama", {**TEXT, "sliding_window": LIMIT}),
    "llama with stray chunks": ("llama", {**TEXT, "attention_chunk_size": LIMIT}),
    "llama with stray layer types": ("llama", {**TEXT, **WINDOW}),
    "mistral": ("mistral", {**TEXT, "sliding_window": LIMIT}),
    "olmo3": ("olmo3", {**TEXT, **WINDOW}),
    "gpt_oss": ("gpt_oss", {**TEXT, **WINDOW, **EXPERTS}),
    "mixtral with router logits": ("mixtral", {**TEXT, **EXPERTS, "output_router_logits": True}),
    "phimoe": ("phimoe", {**TEXT, **EXPERTS}),
    "llama4": ("llama4_text", LLAMA4),
    "llama4 past its floor": ("llama4_text", {**LLAMA4, "floor_scale": LIMIT - 2}),
    "falcon_h1": ("falcon_h1", {**TEXT, **MAMBA, "mamba_d_ssm": 64}),
    "lfm2": ("lfm2", {**TEXT, "layer_types": ["conv", "full_attention"]}),
    "qwen3_5": (
        "qwen3_5_text",
        {**TEXT, "layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8}
        | {"linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 2},
    ),
    "gemma3 with images": ("gemma3", {"text_config": TEXT | WINDOW, "vision_config": VISION, "mm_tokens_per_image": 4}),
    "phi4_multimodal": (
        "phi4_multimodal",
        {**TEXT, "vision_config": {**VISION, "crop_size": 8}}
        | {"audio_config": {"hidden_size": 16, "intermediate_size": 16, "num_blocks": 1, "num_attention_heads": 2}},
    ),
    "t5gemma": (
        "t5gemma",
        {"encoder": TEXT | WINDOW, "decoder": TEXT | WINDOW, "vocab_size": 24, "decoder_start_token_id": 0},
    ),
    "switch_transformers": (
        "switch_transformers",
        {"vocab_size": 24, "d_model": 32, "d_kv": 8, "d_ff": 32, "num_heads": 2, "num_experts": 2}
        | {"num_layers": 3, "num_decoder_layers": 3, "decoder_start_token_id": 0},
    ),
}

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def built(name):
    model_type, keys = CONFIGS[name]
    config = hf.AutoConfig.for_model(model_type, **keys)
    torch.manual_seed(0)
    return auto_class_for(config).from_config(config).eval()


def sampled_logp(model):
    """BT, with the first row dropped halfway and its later tokens left at 0."""
    logp, live = torch.zeros(TOKENS.shape), [0, 1, 2]
    with model.sampling():
        decoding = model.decoding(PROMPTS)
        for step in range(TOKENS.shape[1]):
            logp[live, step] = (decoding.logits_BV / 0.7).log_softmax(1)[range(len(live)), TOKENS[live, step]]
            if step == 1:
                decoding.keep(torch.tensor(live := [1, 2]))
            decoding.advance(TOKENS[live, step])
    return logp


@pytest.mark.parametrize(
    "lora", [pytest.param(False, id="whole", marks=pytest.mark.slow), pytest.param(True, id="lora")]
)
@pytest.mark.parametrize("name", CONFIGS)
def test_it_loads_and_gives_the_plain_log_probabilities(name, lora, tmp_path):
    built(name).save_pretrained(base := str(tmp_path / "base"))
    model = load(base, lora=lora)
    nudge(torch.nn.ParameterList(weight for weight in model.parameters() if weight.requires_grad))
    check_saved(model, base, tmp_path)
    with torch.no_grad():
        rows = zip(PROMPTS, TOKENS.tolist(), strict=True)
        expected = torch.stack([tiny.plain_logp(model.net, prompt, tokens, 0.7) for prompt, tokens in rows])
    with model.learning():
        found = logp_of(model, PROMPTS, TOKENS)
        found.sum().backward()
    torch.testing.assert_close(found.view_as(expected), expected, atol=1e-4, rtol=0)
    expected[0, 2:] = 0
    torch.testing.assert_close(sampled_logp(model), expected, atol=1e-4, rtol=0)
    assert model.cached == ("llama4" not in name), "its cache is wrong past its floor_scale"


def test_a_stray_window_changes_nothing_and_a_real_one_is_kept():
    stray, real = built("llama with a stray window"), built("mistral")
    with torch.no_grad():
        expected = tiny.plain_logits(stray, PROMPTS[0], TOKENS[0].tolist())
        assert load(stray).fuses and load(real).fuses
        assert torch.equal(tiny.plain_logits(stray, PROMPTS[0], TOKENS[0].tolist()), expected)
    assert (stray.config.to_dict().get("sliding_window"), real.config.sliding_window) == (None, LIMIT)


def test_a_window_that_only_the_mask_knows_is_not_passed_over():
    model = load(tiny.model("mistral", sliding_window=LIMIT, layer_types=["full_attention"] * 2))
    with torch.no_grad():
        expected = tiny.plain_logp(model.net, PROMPTS[2], TOKENS[2].tolist(), 0.7)
    torch.testing.assert_close(sampled_logp(model)[2], expected, atol=1e-4, rtol=0)


def test_a_shortcut_that_is_lost_is_logged_with_its_cause(caplog):
    def no_cache(_, __, inputs):
        if inputs["use_cache"]:
            raise OSError("No room for it.\nMore lines.")

    broken = tiny.model("llama")
    broken.register_forward_pre_hook(no_cache, with_kwargs=True)
    with caplog.at_level(logging.INFO, "rl4text"):
        for net in broken, tiny.model("llama", attn_implementation="eager"), built("llama4 past its floor"):
            load(net)
    assert "samples without a KV cache, and so slowly. With one, it raised OSError: No room" in caplog.text
    assert "LlamaForCausalLM goes without packed rows: its attention is eager" in caplog.text
    assert "Llama4ForCausalLM samples without a KV cache, and so slowly. With one, its hidden states" in caplog.text


def test_a_model_that_sees_later_tokens_is_refused():
    config = hf.Gemma3TextConfig(**TEXT, use_bidirectional_attention=True)
    with pytest.raises(UsageError, match="Gemma3ForCausalLM lets a token see the ones after it"):
        load(hf.AutoModelForCausalLM.from_config(config))


def test_a_model_that_cannot_run_on_text_alone_is_refused():
    qformer = {**LAYERS, "vocab_size": 24}
    config = hf.Blip2Config(text_config={**TEXT, "model_type": "llama"}, vision_config=VISION, qformer_config=qformer)
    with pytest.raises(UsageError, match=r"blip-2 fails on a few tokens of text: .*pixel_values"):
        load(auto_class_for(config).from_config(config))
