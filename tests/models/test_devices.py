"""Which GPU is taken, with CUDA's answers mocked; and what MPS lacks, on a second device."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rl4text.models.weights.devices import choose_device
from rl4text.parallel import ranks
from tests import pretend, tiny


@pytest.fixture
def four_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch, "empty", lambda *_, **__: None)
    monkeypatch.delenv("OMP_NUM_THREADS")
    torch.backends.cuda.enable_cudnn_sdp(True)


def test_a_rank_and_what_it_starts_take_its_own_gpu_unless_one_is_named(four_gpus):
    with ranks._as_one_of_several(ranks.Place(6, 8, 2, 4)):
        assert [str(choose_device(name)) for name in ("auto", "cuda", "cuda:1")] == ["cuda:2", "cuda:2", "cuda:1"]
    assert str(choose_device("auto")) == "cuda"


def test_cudnns_attention_is_off_once_a_gpu_is_taken(four_gpus):
    choose_device("cpu")
    assert torch.backends.cuda.cudnn_sdp_enabled()
    choose_device("auto")
    assert not torch.backends.cuda.cudnn_sdp_enabled()


def dtypes_on_the_device():
    """By type, the operators that gave it in an iteration of three algorithms."""
    from tests import pretend_gpu

    found = {}

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, _, args=(), kwargs=None):
            for result in tree_leaves(results := operator(*args, **kwargs or {})):
                if torch.is_tensor(result) and result.device.type == pretend_gpu.NAME:
                    found.setdefault(str(result.dtype), set()).add(str(operator))
            return results

    for id in "nlpo", "gdpo", "rloo":
        model, sampling = {"device": pretend_gpu.NAME}, {"top_p": 0.9, "top_k": 9}
        trainer = tiny.trainer(id, tiny.model("llama"), None, model, sampling, kl_coef=0.1)
        with Watch():
            trainer.learn(1)
    return {dtype: sorted(operators) for dtype, operators in found.items()}


@pytest.mark.slow
def test_no_float64_reaches_the_device_as_mps_has_none():
    found = pretend.run(dtypes_on_the_device)
    assert "torch.float32" in found
    assert found.get("torch.float64") is None
