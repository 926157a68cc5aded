"""Training on long rows takes memory in line with their tokens, and gives the plain pass's results."""

import copy
import functools

import pytest
import torch
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rl4text.models.forward import packed
from rl4text.models.memory.checkpointing import Checkpointing
from tests import tiny
from tests.models.test_architectures import EXPERTS, TEXT
from tests.models.test_lm import bytes_kept_for_backward, gradients, load, logp_of, nudge, states_of

PROMPTS = [[4], [5, 6, 7, 8], [9, 8, 7, 6, 5, 4, 5], [4, 5, 6, 7, 8]]


@functools.cache
def pair(architecture, window):
    """One layer of two has the window."""
    if architecture == "gpt_oss":
        net = from_config("gpt_oss", **EXPERTS, sliding_window=window)
    else:
        keys = {"qwen": {"use_sliding_window": True, "max_window_layers": 1}, "gemma": {"attn_logit_softcapping": 0.1}}
        net = tiny.model(architecture, sliding_window=window, **keys[architecture]).eval()
    nudge(net)
    return copy.deepcopy(net), load(net)


def from_config(model_type, **keys):
    torch.manual_seed(0)
    return hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(model_type, **TEXT, **keys)).eval()


@settings(max_examples=40)
@given(
    architecture=st.sampled_from(["qwen", "gemma", "gpt_oss"]),
    rows=st.lists(st.tuples(st.sampled_from(PROMPTS), st.integers(1, 12)), min_size=1, max_size=6),
    window=st.sampled_from([2, 5, 40]),
    queries=st.integers(1, 5),
    keys=st.sampled_from([0, 10, 100]),
    checkpointing=st.sampled_from(Checkpointing),
)
def test_attention_in_tiles_gives_the_plain_results_and_gradients(
    architecture, rows, window, queries, keys, checkpointing
):
    (plain, model), (prompts, lengths) = pair(architecture, window), zip(*rows, strict=True)
    tokens = torch.randint(4, 20, (len(rows), 12), generator=torch.Generator().manual_seed(0))
    expected = torch.cat([tiny.plain_logits(plain, p, t[:n]) for (p, n), t in zip(rows, tokens.tolist(), strict=True)])
    model.checkpointing.allowed = [checkpointing]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packed, "QUERIES_AT_ONCE", queries)
        patch.setattr(packed, "KEYS_IN_ONE_MASK", keys)
        found = model.logits(states_of(model, prompts, tokens, lengths))
        slopes = gradients(model.net, found.sin().mean())
    assert model.packs
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(slopes, gradients(plain, expected.sin().mean()), atol=1e-5, rtol=1e-3)


class Largest(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self.size = max([self.size, *(leaf.numel() for leaf in tree_leaves(result) if torch.is_tensor(leaf))])
        return result


@pytest.mark.parametrize(("window", "n_rows"), [(None, 1), (100, 1), (None, 2), (100, 2)])
def test_twice_the_tokens_take_twice_the_memory(window, n_rows):
    model, found = load(tiny.model("mistral", sliding_window=window, hidden_size=8, intermediate_size=8)), []
    for length in 600, 1200:
        prompts, tokens, logps = [[4] * length] * n_rows, torch.full((n_rows, length), 5), []
        with Largest() as largest:
            kept = bytes_kept_for_backward(lambda: logps.append(logp_of(model, prompts, tokens)) or logps[0])  # noqa: B023
            logps[0].sum().backward()
        found.append(torch.tensor([kept, largest.size]))
    assert (found[1] / found[0]).max() < 2.1


@pytest.mark.parametrize(
    ("model_type", "keys"),
    [
        ("gemma2", {"final_logit_softcapping": 1.5}),
        ("cohere", {"logit_scale": 0.3}),
        ("granite", {"logits_scaling": 3.0}),
        ("llama", {"logit_scale": 0.3}),
    ],
)
def test_capped_or_scaled_logits_need_only_the_head(model_type, keys):
    net = from_config(model_type, **keys)
    expected, model, passes = tiny.plain_logp(net, [4, 5], [6, 7, 8], 0.7), load(net), []
    net.get_input_embeddings().register_forward_pre_hook(lambda *_: passes.append(1))
    torch.testing.assert_close(logp_of(model, [[4, 5]], torch.tensor([[6, 7, 8]])), expected, atol=1e-5, rtol=0)
    assert len(passes) == 1


def test_logits_that_the_config_does_not_explain_come_from_the_models_own_code():
    net = tiny.model("gemma").eval()
    net.register_forward_hook(lambda _, __, output: setattr(output, "logits", 2 * output.logits))
    expected = tiny.plain_logp(net, [4, 5], [6, 7, 8], 0.7)
    torch.testing.assert_close(logp_of(load(net), [[4, 5]], torch.tensor([[6, 7, 8]])), expected, atol=1e-5, rtol=0)
