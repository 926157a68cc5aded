"""Mixtures of experts on the fast paths, against transformers' and peft's own passes."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from rl4text.models.cuda import training
from rl4text.models.model import Model
from rl4text.sampling.backends import choice
from rl4text.sampling.backends.cuda import CudaBackend
from rl4text.sampling.builtin import BuiltinSampler
from tests import fake_cuda
from tests.cuda.test_backend import NETS, backend_of, gpu, model_of  # noqa: F401
from tests.models.test_lm import SHARED, load, logp_of
from tests.sampling.test_scheduler import PROMPTS, check, params_of, play


@pytest.mark.parametrize(("name", "lora"), [("experts", None), ("experts", {}), ("sinks", {"r": 3})])
def test_steps_are_captured_on_a_card_whose_grouped_products_wait(name, lora, gpu):  # noqa: F811
    gpu.has_grouped_products = False
    sampler = BuiltinSampler(model := model_of(name, lora=lora))
    check(model, play(sampler, PROMPTS, params_of(), max_tokens=6))
    assert isinstance(backend_of(sampler), CudaBackend)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_trained_experts_compute_in_bfloat16_and_get_float32_gradients(checkpointing):
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, _, args=(), kwargs=None):
            if operator.overloadpacket is torch.ops.aten._grouped_mm:
                dtypes.add(args[1].dtype)
            return operator(*args, **kwargs or {})

    here, dtypes = load(NETS["experts"]()), set()
    logp_of(here, SHARED).sum().backward()
    with fake_cuda.gpu():
        there = load(NETS["experts"](), precision="bfloat16", gradient_checkpointing=checkpointing)
        training.use_varlen(there)
        with Watch():
            logp_of(there, SHARED).sum().backward()
    expected, found = (lm.net.model.layers[0].mlp.experts.down_proj.grad for lm in (here, there))
    assert dtypes == {torch.bfloat16} and (found - expected).norm() < 0.05 * expected.norm()


@pytest.mark.slow
@pytest.mark.parametrize("lora", [None, {"target_modules": "all-linear"}])
def test_one_compiled_layer_serves_all_layers_of_experts(lora, caplog):
    with fake_cuda.gpu(recorded=False) as seen:
        seen.has_grouped_products = False
        lm = model_of("experts", lora=lora, precision="bfloat16", gradient_checkpointing=True).lm
        assert lm.replay_experts() is None
        training.use_varlen(lm)
        training.use_compiler(lm, 24)  # Each trial compares with transformers' and peft's own passes.
        choice.use_compiler(choice.backend_for(Model(lm), None))
    # For training, a layer and the logits. For sampling, a layer for prefill, one for decoding, and the draw.
    assert "slower" not in caplog.text and len(seen.compiled) == 5
