"""`model.float32_head`, against transformers' hidden states times the output matrix in float64."""

import contextlib

import pytest
import torch

from rl4text.models.model import Model
from rl4text.models.weights.save import save_model
from rl4text.sampling.backends.cuda import CudaBackend
from rl4text.sampling.builtin import BuiltinSampler
from tests import fake_cuda, tiny
from tests.cuda.test_backend import backend_of
from tests.models.test_lm import SHARED, TOKENS, load, logp_of, states_of
from tests.models.test_save import opened
from tests.sampling.test_scheduler import PROMPTS, params_of, play


def with_large_logits(tied=False):
    """Its logits lie near 100, where bfloat16 has steps of 0.5, and its layers add nothing that could be rounded."""
    net = tiny.model("gpt2", tie_word_embeddings=tied).eval()
    net.transformer.ln_f.weight.data.zero_()
    net.transformer.ln_f.bias.data.fill_(1)
    net.lm_head.weight.data += 3
    return net


@pytest.mark.parametrize("on_gpu", [False, True])
@pytest.mark.parametrize(("lora", "tied"), [(None, False), ({}, False), ({}, True)])
def test_sampling_and_training_give_unrounded_log_probabilities(lora, tied, on_gpu, tmp_path):
    with_large_logits(tied).save_pretrained(tmp_path)
    errors = {}
    for float32_head in False, True:
        with fake_cuda.gpu() if on_gpu else contextlib.nullcontext():
            lm = load(str(tmp_path), precision="bfloat16", lora=lora, float32_head=float32_head)
            expected_V = (lm.net.get_output_embeddings().weight.detach().double().sum(1) / 0.7).log_softmax(0)
            sampler = BuiltinSampler(Model(lm))
            [(_, turn)] = play(sampler, PROMPTS[:1], params_of(temperature=0.7), turns=1)
            assert isinstance(backend_of(sampler), CudaBackend) == on_gpu
            in_training = logp_of(lm, SHARED) - expected_V[TOKENS.flatten()]
            in_sampling = turn.columns["logp"] - expected_V[turn.tokens]
        errors[float32_head] = [in_training.abs().max(), in_sampling.abs().max()]
    assert max(errors[True]) < 1e-3 and min(errors[False]) > 1e-2


def test_the_output_layers_gradient_is_unrounded():
    lm = load(tiny.model("llama"), precision="bfloat16", float32_head=True)
    with lm.learning():
        logp_of(lm, SHARED).sum().backward()
    weight_VH = lm.net.lm_head.weight.detach().double().requires_grad_()
    logits_NV = states_of(lm, SHARED, TOKENS).detach().double() @ weight_VH.T / 0.7
    logits_NV.log_softmax(1).gather(1, TOKENS.view(-1, 1)).sum().backward()
    torch.testing.assert_close(lm.net.lm_head.weight.grad, weight_VH.grad.float(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("tied", [False, True])
def test_an_adapter_is_merged_into_the_base_as_its_files_have_it(tied, tmp_path):
    (base := tiny.model("llama", tie_word_embeddings=tied)).save_pretrained(tmp_path / "base")
    lm = load(str(tmp_path / "base"), precision="bfloat16", lora=True, float32_head=True)
    save_model(lm, None, tmp_path / "model")
    torch.testing.assert_close(opened(tmp_path / "model").state_dict(), base.state_dict(), atol=0, rtol=0)
