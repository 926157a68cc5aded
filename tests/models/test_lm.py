"""Each shortcut against the model's own forward pass."""

import copy

import numpy as np
import peft
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rl4text import UsageError
from rl4text.models.forward import logprobs
from rl4text.models.forward import shortcuts as fast
from rl4text.models.settings import ModelSettings
from rl4text.models.weights.load import load_model
from tests import tiny

EVERY = [*tiny.ARCHITECTURES, "bart", "mamba", "gpt1"]
DISTINCT = [[4], [5, 6, 7, 8, 9], [10, 11]]
SHARED = [[5, 6, 7, 8, 9], [4], [5, 6, 7, 8, 9]]
TOKENS = torch.tensor([[4, 5, 6, 7, 8, 9], [9, 8, 0, 7, 6, 5], [12, 13, 4, 4, 5, 0]])


def load(net, **keys):
    return load_model(ModelSettings(name=net, **{"precision": "float32", **keys}), torch.device("cpu"))


def states_of(model, prompts, tokens, lengths=None):
    lengths = np.array(lengths or [tokens.shape[1]] * len(prompts))
    return model.states(prompts, tokens, np.arange(tokens.shape[1]) < lengths[:, None])


def logp_of(model, prompts, tokens=TOKENS):
    return logprobs.token_logprobs(model, states_of(model, prompts, tokens), tokens.flatten(), 0.7)[0]


def gradients(net, total):
    return torch.cat(
        [part.flatten() for part in torch.autograd.grad(total, list(net.parameters()), materialize_grads=True)]
    )


@pytest.mark.parametrize("architecture", EVERY)
@pytest.mark.parametrize("prompts", [DISTINCT, SHARED], ids=["distinct", "shared"])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_log_probabilities_and_gradients_are_those_of_each_row_alone(architecture, prompts, checkpointing, monkeypatch):
    monkeypatch.setattr(logprobs, "LOGITS_AT_ONCE", 7 * tiny.PADDED_VOCABULARY)
    net = tiny.model(architecture)
    plain = copy.deepcopy(net).eval()
    model = load(net, gradient_checkpointing=checkpointing).train()
    found = logp_of(model, prompts)
    expected = torch.cat([tiny.plain_logp(plain, p, t, 0.7) for p, t in zip(prompts, TOKENS.tolist(), strict=True)])
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(gradients(net, found.sum()), gradients(plain, expected.sum()), atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("architecture", EVERY)
@pytest.mark.parametrize("tied", [False, True])
def test_gradients_that_are_added_in_place_sum_to_the_plain_ones(architecture, tied):
    net = tiny.model(architecture, tie_word_embeddings=tied)
    plain, model = copy.deepcopy(net).eval(), load(net)
    for prompts in DISTINCT, SHARED:
        with model.learning():
            logp_of(model, prompts).sum().backward()
        for prompt, tokens in zip(prompts, TOKENS.tolist(), strict=True):
            tiny.plain_logp(plain, prompt, tokens, 0.7).sum().backward()
    for found, expected in zip(net.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(found.grad, expected.grad, atol=4e-4, rtol=1e-3)


@torch.no_grad()
def nudge(net):
    """Gains begin at 1 and biases at 0, where a shortcut that forgot one would still agree."""
    for weight in net.parameters():
        weight += 0.05 * torch.randn_like(weight)


def check_decoding(model, tolerance):
    with torch.no_grad():
        rows = [tiny.plain_logits(model.net, p, t) for p, t in zip(SHARED, TOKENS.tolist(), strict=True)]
    with model.sampling():
        decoding, live = model.decoding(SHARED), [0, 1, 2]
        for step, expected in enumerate(torch.stack(rows, 1)):
            torch.testing.assert_close(decoding.logits_BV.float(), expected[live], atol=tolerance, rtol=0)
            if step == 2:
                decoding.keep(torch.tensor(live := [1, 2]))
            decoding.advance(TOKENS[live, step])


@pytest.mark.parametrize("architecture", [*EVERY, "qwen2", "mistral"])
def test_decoding_follows_the_plain_pass_as_rows_drop_out_and_weights_change(architecture, monkeypatch):
    monkeypatch.setattr(fast, "_SPARE_TOKENS", 1)
    model = load(tiny.model(architecture))
    for _ in range(2):
        nudge(model.net)
        check_decoding(model, 1e-4)


@pytest.mark.parametrize("architecture", ["gpt2", "qwen2", "qwen", "t5"])
def test_decoding_in_bfloat16_stays_near_the_plain_pass(architecture):
    model = load(tiny.model(architecture), precision="bfloat16")
    nudge(model.net)
    check_decoding(model, 0.1)


def test_a_layer_is_trained_beside_frozen_ones_in_bfloat16_and_only_in_that():
    keys = {"lora": {"modules_to_save": ["lm_head"]}}
    assert logp_of(load(tiny.model("llama").bfloat16(), precision="bfloat16", **keys), SHARED).isfinite().all()
    with pytest.raises(UsageError, match=r"model\.precision should be bfloat16"):
        load(tiny.model("llama").bfloat16(), **keys)


def test_a_hook_on_the_output_layer_counts_in_training():
    net = tiny.model("llama").eval()
    net.lm_head.register_forward_hook(lambda _, __, logits: logits + torch.arange(logits.shape[-1]))
    expected = torch.cat([tiny.plain_logp(net, p, t, 0.7) for p, t in zip(SHARED, TOKENS.tolist(), strict=True)])
    torch.testing.assert_close(logp_of(load(net), SHARED), expected, atol=1e-4, rtol=0)


def test_a_vocabulary_of_a_few_tokens_loads():
    assert load(tiny.model("llama", vocab_size=4)).fuses


@pytest.mark.parametrize("change", ["adapter", "inner adapter", "hook"])
def test_decoding_passes_over_no_adapter_or_hook(change):
    model = load(tiny.model("llama"), lora=change == "adapter")
    if change == "inner adapter":
        peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["q_proj"]), model.net)
    if change == "hook":
        model.net.model.layers[0].mlp.register_forward_hook(lambda _, __, output: -output)
    nudge(model.net)
    check_decoding(model, 1e-4)


def test_shortcuts_are_taken_where_they_fit_and_only_there():
    models = {architecture: load(tiny.model(architecture)) for architecture in EVERY}
    assert all(models[name].cached for name in [*tiny.ARCHITECTURES, "bart"])
    assert all(models[name].shares(SHARED) for name in ("gpt2", "llama", "qwen", "gemma"))
    assert all(models[name].packs for name in ("gpt2", "llama", "qwen"))
    assert not (models["gpt1"].cached or models["mamba"].shares(SHARED) or models["gemma"].bare_head)
    assert models["llama"].bare_head
    assert [name for name, model in models.items() if model.fuses] == ["llama", "qwen"]
    assert all(load(tiny.model(name)).fuses for name in ("qwen2", "mistral"))


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "window"])
@settings(max_examples=15)
@given(rows=st.lists(st.tuples(st.sampled_from(DISTINCT), st.integers(1, 6)), min_size=1, max_size=7))
def test_a_packed_row_holds_each_token_once_and_gives_the_plain_results(architecture, rows):
    windowed = {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}
    net = tiny.model("qwen", **windowed) if architecture == "window" else tiny.model(architecture)
    plain, model, seen = copy.deepcopy(net).eval(), load(net), []
    net.get_input_embeddings().register_forward_pre_hook(lambda _, args: seen.append(args[0].numel()))
    prompts, lengths = zip(*rows, strict=True)
    tokens = TOKENS[torch.arange(len(rows)) % 3]
    found = model.logits(states_of(model, prompts, tokens, lengths))
    expected = torch.cat([tiny.plain_logits(plain, p, t[:n]) for (p, n), t in zip(rows, tokens.tolist(), strict=True)])
    assert seen == [sum(map(len, set(map(tuple, prompts)))) + sum(lengths) - len(rows)]
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(gradients(net, found.mean()), gradients(plain, expected.mean()), atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("architecture", ["llama", "t5"])
def test_a_shared_prompt_is_computed_once_without_packing_too(architecture):
    model, seen = load(tiny.model(architecture, attn_implementation="eager")), []
    embeddings = model.net.get_encoder().embed_tokens if architecture == "t5" else model.net.get_input_embeddings()
    embeddings.register_forward_pre_hook(lambda _, args: seen.append(tuple(args[0].shape)))
    prompts = [[5, 6, 7, 8, 9, 10, 11]] * 3
    states_of(model, prompts, TOKENS)
    model.decoding(prompts)
    assert [shape for shape in seen if shape[1] >= 7] == [(1, 7), (1, 7)]


def bytes_kept_for_backward(compute):
    kept = {}  # It holds each storage, or a freed one's address could be used again.

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        result = compute()
    assert result.requires_grad
    return sum(storage.nbytes() for storage in kept.values())


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_gradient_checkpointing_keeps_less(architecture):
    tokens = TOKENS.repeat(1, 8)
    models = [load(tiny.model(architecture), gradient_checkpointing=on) for on in (False, True)]
    plain, lean = (bytes_kept_for_backward(lambda model=model: logp_of(model, DISTINCT, tokens)) for model in models)
    assert lean < plain / 3


def test_a_large_vocabulary_does_not_set_the_memory():
    model, tokens = load(tiny.model("llama", vocab_size=150_000, hidden_size=8)), torch.ones(1115, dtype=torch.long)
    hidden = torch.randn(len(tokens), 8, requires_grad=True)
    kept = bytes_kept_for_backward(lambda: logprobs.token_logprobs(model, hidden, tokens, 1.0)[0])
    assert kept < len(tokens) * 150_000 * 4 / 4


@pytest.mark.parametrize(
    ("instructions", "precision", "half"), [(False, "auto", False), (True, "auto", True), (False, "bfloat16", True)]
)
def test_bfloat16_is_used_where_the_hardware_has_it_and_trained_weights_stay_float32(
    instructions, precision, half, monkeypatch
):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": instructions})
    model = load(tiny.model("llama").bfloat16(), precision=precision)
    assert model.autocasts == half
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}
