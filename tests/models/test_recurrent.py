"""Packed rows through recurrent layers and shared keys, against transformers' own pass over each row alone."""

import copy
import logging
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.models.qwen3_5 import modeling_qwen3_5

from rl4text.models.forward import recurrent
from rl4text.models.memory.checkpointing import Checkpointing, CheckpointingRule
from rl4text.models.memory.footprint import Footprint
from tests import tiny
from tests.models.families import FAMILIES, family
from tests.models.test_lm import gradients, load, states_of
from tests.sampling.test_scheduler import words

START = words(70, 0)
PROMPTS = [START, START, [9], [*START[:40], *words(5, 1)], [*START, *words(20, 2)], words(3, 3)]
"""Two are a group, one parts from them, and one goes on from them."""
TOKENS, LENGTHS = torch.tensor([words(12, 10 + row) for row in range(6)]), [12, 2, 1, 7, 12, 9]


def logp_of(model, prompts, tokens_BT, lengths):
    wanted = torch.cat([row[:length] for row, length in zip(tokens_BT, lengths, strict=True)])
    return model.logits(states_of(model, prompts, tokens_BT, lengths)).log_softmax(1)[range(len(wanted)), wanted]


def plain_logp_of(net, prompts, tokens_BT, lengths):
    rows = zip(prompts, tokens_BT.tolist(), lengths, strict=True)
    return torch.cat([tiny.plain_logp(net, prompt, tokens[:length]) for prompt, tokens, length in rows])


@pytest.mark.parametrize("name", FAMILIES)
def test_log_probabilities_and_gradients_are_those_of_each_row_alone(name):
    plain = copy.deepcopy(net := family(name))
    expected = plain_logp_of(plain, PROMPTS, TOKENS, LENGTHS)
    expected_gradient, model = gradients(plain, expected.sum()), load(net)
    assert model.packs and model.pages
    for kind in Checkpointing.OFF, Checkpointing.ON:
        model.checkpointing = CheckpointingRule([kind])
        found = logp_of(model, PROMPTS, TOKENS, LENGTHS)
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
        torch.testing.assert_close(gradients(net, found.sum()), expected_gradient, atol=5e-4, rtol=1e-3)


@pytest.mark.parametrize("name", ["qwen3_5_text", "nemotron_h"])
def test_with_lora_in_bfloat16_the_gradient_is_near_the_plain_one(name, tmp_path):
    family(name).save_pretrained(tmp_path)
    model = load(str(tmp_path), precision="bfloat16", lora=True)
    trained = torch.nn.ParameterList(weight for weight in model.parameters() if weight.requires_grad)
    with model.autocast():
        expected = gradients(trained, plain_logp_of(model.net, PROMPTS, TOKENS, LENGTHS).sum())
    found = gradients(trained, logp_of(model, PROMPTS, TOKENS, LENGTHS).sum())
    assert model.packs and (found - expected).norm() < 0.1 * expected.norm()


@pytest.fixture(scope="module")
def qwen():
    return load(family("qwen3_5_text"))


@torch.no_grad()
@settings(max_examples=10)
@given(forks=st.lists(st.tuples(st.integers(0, 4), st.integers(0, 60), st.integers(1, 40)), min_size=1, max_size=5))
def test_any_tree_of_shared_starts_gives_the_plain_log_probabilities(qwen, forks):
    prompts = [words(50, 0)]
    for number, (other, n_shared, n_own) in enumerate(forks):
        prompts.append([*prompts[other % len(prompts)][:n_shared], *words(n_own, number + 1)])
    rows = prompts, TOKENS[: len(prompts)], LENGTHS[: len(prompts)]
    torch.testing.assert_close(logp_of(qwen, *rows), plain_logp_of(qwen.net, *rows), atol=1e-4, rtol=0)


@torch.no_grad()
def test_the_products_see_no_padding_and_a_groups_prompt_once_and_the_scan_little_padding(qwen, monkeypatch):
    lengths, fed, scanned = np.random.default_rng(0).integers(20, 400, 16).tolist(), [], []
    own = recurrent._own_functions(qwen.recurrent)

    def counted(query, *others, scan=own["torch_chunk_gated_delta_rule"], **keys):
        scanned.append(query.shape[0] * query.shape[1])
        return scan(query, *others, **keys)

    monkeypatch.setitem(own, "torch_chunk_gated_delta_rule", counted)
    tokens_BT = torch.tensor([[4 + row % 8, *words(399, row)] for row in range(16)])
    with qwen.net.model.layers[0].linear_attn.in_proj_qkv.register_forward_pre_hook(lambda _, x: fed.append(x[0])):
        states_of(qwen, [[4, *START]] * 8 + [[5, *START]] * 8, tokens_BT, lengths)
    n_tokens = 2 * 71 + sum(lengths) - 16
    assert [x.shape[:2] for x in fed] == [(1, n_tokens)] and 2 * n_tokens <= sum(scanned) < 1.15 * 2 * n_tokens


def test_a_model_of_the_same_family_on_another_thread_stays_out_of_the_pass(qwen):
    other, ids_BL, found = family("qwen3_5_text").eval(), torch.tensor([[4, 5, 6], [7, 8, 9]]), []

    def run_other():
        return other(ids_BL, use_cache=False).logits

    def in_the_middle(*_):
        with ThreadPoolExecutor() as thread:
            found.append(thread.submit(run_other).result())

    with qwen.net.get_input_embeddings().register_forward_hook(in_the_middle):
        logp_of(qwen, [[4, 5], [6]], torch.tensor([[7, 8], [9, 4]]), [2, 2])
    torch.testing.assert_close(found[0], run_other())


def test_transformers_gets_its_functions_back_even_after_an_error(qwen):
    before = dict(vars(modeling_qwen3_5))
    with pytest.raises(IndexError):
        states_of(qwen, [[10**6]], TOKENS[:1])
    assert vars(modeling_qwen3_5) == before


@pytest.mark.parametrize("name", FAMILIES)
@torch.no_grad()
def test_the_footprint_counts_what_transformers_own_cache_holds(name):
    net = family(name)
    layers, footprint = (
        net(torch.tensor([[4]]), use_cache=True).past_key_values.layers,
        Footprint.of_net(net, net.dtype),
    )
    assert footprint.cached == sum(2 * one.keys.numel() for one in layers if getattr(one, "keys", None) is not None)
    # A convolution needs one input fewer than transformers keeps.
    inputs = (one[..., 1:] for layer in layers for one in getattr(layer, "conv_states", {}).values() if one is not None)
    states = (one for layer in layers for one in getattr(layer, "recurrent_states", {}).values() if one is not None)
    assert footprint.recurrent_bytes == sum(state.nbytes for state in (*inputs, *states))


def test_a_scan_that_we_do_not_know_is_not_passed_over(caplog):
    keys = {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "mamba_d_state": 4}
    net = family("jamba", **keys, use_mamba_kernels=False)
    with torch.no_grad():
        net.model.layers[0].mamba.out_proj.weight *= 1e-7  # So no comparison of numbers finds it.
    with caplog.at_level(logging.INFO, "rl4text"):
        model = load(net)
    assert not (model.packs or model.pages) and "it has recurrent layers other than" in caplog.text
