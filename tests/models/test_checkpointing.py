"""Long rows on small cards: the results, the memory against its estimate, and checkpointing that turns itself on."""

import contextlib
import weakref
from types import SimpleNamespace

import psutil
import pytest
import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from transformers import Qwen3Config

import rl4text
from rl4text.experiment.checks import peak_memory
from rl4text.experiment.config.schema import Config
from rl4text.models.forward import fallbacks, logprobs
from rl4text.models.memory import budgets, checkpointing
from rl4text.models.memory.checkpointing import Checkpointing
from rl4text.models.memory.footprint import Footprint
from tests import fake_cuda, tiny
from tests.models.test_experts import mixture, trained
from tests.models.test_lm import SHARED, load, logp_of, nudge

OFF, ON, OFFLOAD = Checkpointing


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(checkpointing, "TILE_TOKENS", 5)
    monkeypatch.setattr(fallbacks, "reported", set())


@pytest.mark.parametrize(
    ("name", "lora"),
    [("gpt2", None), ("qwen", {}), ("t5", None), ("gpt_oss", None), ("qwen2_moe", {"target_modules": "all-linear"})],
)
def test_offloading_and_tiles_leave_the_results_and_gradients_as_they_are(name, lora):
    lm = load(tiny.model(name) if name in tiny.ARCHITECTURES else mixture(name), lora=lora)
    nudge(torch.nn.ParameterList(weights := list(trained(lm.net).values())))
    found = []
    for kind in OFF, OFFLOAD:
        lm.checkpointing.allowed = [kind]
        logp = logp_of(lm, SHARED)
        found.append([logp, *torch.autograd.grad(logp.sum(), weights)])
    assert lm.can_tile
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)
    with torch.no_grad():
        torch.testing.assert_close(logp_of(lm, SHARED), logp)


def test_an_mlp_that_looks_across_tokens_is_not_tiled():
    net = tiny.model("llama")
    net.model.layers[0].mlp.up_proj.register_forward_hook(lambda _, __, output: output.cumsum(-2))
    assert not load(net).can_tile


class DeviceMemory(TorchDispatchMode):
    """Counts the bytes of live tensors, as a GPU's allocator does. What `offload` copies is in main memory."""

    def __init__(self, existing):
        super().__init__()
        self.now = self.peak = self.offloaded = 0
        self._seen = weakref.WeakSet(tensor.untyped_storage() for tensor in existing)

    def __torch_dispatch__(self, operator, _, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        for storage in (leaf.untyped_storage() for leaf in tree_leaves(result) if torch.is_tensor(leaf)):
            if storage not in self._seen:
                self._seen.add(storage)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size):
        self.now += size
        self.peak = max(self.peak, self.now)

    def offload(self):
        def to_host(tensor):
            self.offloaded += tensor.nbytes
            with _disable_current_modes():
                return tensor.detach().clone()

        return saved_tensors_hooks(to_host, torch.clone)


@pytest.mark.slow
@pytest.mark.parametrize("keys", [{}, {"lora": {"r": 1}, "quantize": "nf4"}], ids=["whole", "nf4"])
def test_the_estimate_of_a_long_row_on_a_gpu_is_within_a_quarter_of_its_peak(keys, tmp_path, monkeypatch):
    """The model has the proportions of Qwen3-8B, and 6 layers."""
    sizes = {"hidden_size": 64, "intermediate_size": 192, "head_dim": 16, "num_key_value_heads": 1}
    tiny.model("qwen", **sizes, num_hidden_layers=6, vocab_size=2368).save_pretrained(tmp_path)
    n_tokens, n_logits = 512, 32
    monkeypatch.setattr(checkpointing, "TILE_TOKENS", 64)
    monkeypatch.setattr(logprobs, "LOGITS_AT_ONCE", 2 * 2368)
    with fake_cuda.gpu():
        lm = load(str(tmp_path), precision="bfloat16", **keys)
        lm.uses_varlen, lm.tokens_at_once = True, n_logits
        model = Footprint.of_net(lm.net, lm.dtype, quantized="quantize" in keys)
        errors = {}
        for kind in Checkpointing:
            lm.checkpointing.allowed = [kind]
            with DeviceMemory(lm.parameters()) as memory:
                monkeypatch.setattr(checkpointing, "save_on_cpu", memory.offload)
                for weight in trained(lm).values():  # As an earlier micro-batch has left it.
                    weight.grad = torch.zeros_like(weight)
                logp_of(lm, [[4]], torch.full((1, n_tokens), 5)).sum().backward()
            estimate = budgets.PassMemory(model, lm.dtype, 1).bytes_of(kind, n_tokens, n_logits)
            errors[kind.name] = round((estimate + budgets.gradient_bytes(model, lm.dtype, None)) / memory.peak - 1, 2)
    assert max(map(abs, errors.values())) < 0.25, errors
    assert memory.offloaded == n_tokens * model.n_layers * model.state_bytes


@pytest.mark.parametrize(("gib", "n_tokens"), [(24, 2**15), (80, 2**17)])
def test_by_the_estimate_8b_in_4_bits_trains_long_rows(gib, n_tokens, tmp_path):
    sizes = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "num_key_value_heads": 8}
    Qwen3Config(**sizes).save_pretrained(tmp_path)

    def estimate(**keys):
        model = {"name": str(tmp_path), "lora": True, "quantize": "nf4", "precision": "bfloat16", **keys}
        env = {"n_envs": 8, "max_prompt_length": 1024, "max_episode_length": n_tokens - 1024}
        tree = {"model": model, "algorithm": "grpo", "data": {"train": ["a"]}, "rewards": [tiny.goodness], "env": env}
        return peak_memory.MemoryEstimate(Config.parse(tree), torch.device("cuda"), gib * 2**30)

    found, usable = estimate(), budgets.USABLE * gib * 2**30
    assert found.checkpointing is OFFLOAD and found.peak <= usable < estimate(gradient_checkpointing=False).peak
    assert found.offloaded == n_tokens * 36 * 4096 * 2


def gradient_and_layer_passes(learner, rollouts):
    calls = []
    with learner.policy.lm.net.model.layers[0].input_layernorm.register_forward_pre_hook(
        lambda _, args: calls.append(args[0].shape[1])
    ):
        learner.backward(rollouts, loss=lambda rows, logp_BT: -logp_BT)
    return [weight.grad for weight in learner.policy.parameters()], calls


@pytest.fixture(scope="module")
def short_and_long():
    with learner_of() as learner:
        rollouts = learner.sample(["a b", "c " * 1500], n=1, max_new_tokens=1)
        return rollouts, gradient_and_layer_passes(learner, rollouts)[0]


def learner_of(**keys):
    net = tiny.model("llama", hidden_size=8, num_hidden_layers=6, num_attention_heads=2)
    model = {"name": net, "tokenizer": tiny.tokenizer(), "precision": "float32", **keys}
    env = {"max_prompt_length": 1500, "max_episode_length": 2, "n_workers": 0}
    algorithm = {"id": "grpo", "group_size": 2, "micro_batch_size": 1}
    return rl4text.Learner(model, algorithm=algorithm, env=env, data={"chat": False})


@pytest.mark.parametrize("on_gpu", [False, True])
@pytest.mark.parametrize(
    ("setting", "n_fitting", "said"),
    [
        ("auto", 3000, None),
        ("auto", 1000, "checkpointing turns itself on"),
        ("auto", 200, "tiles, turns"),
        (False, 200, None),
    ],
)
def test_it_turns_itself_on_only_for_a_row_that_would_not_fit(
    setting, n_fitting, said, on_gpu, short_and_long, monkeypatch, caplog
):
    monkeypatch.setattr(checkpointing, "TILE_TOKENS", 512)
    rollouts, expected = short_and_long
    with contextlib.ExitStack() as stack:
        gpu = stack.enter_context(fake_cuda.gpu()) if on_gpu else SimpleNamespace()
        learner = stack.enter_context(learner_of(gradient_checkpointing=setting, compile=False))
        model = Footprint.of_net(learner.policy.lm.net, torch.float32)
        needed = budgets.PassMemory(model, torch.float32, 1).bytes_of(OFF, n_fitting, 0) + 12 * model.trained
        gpu.free_memory = needed / budgets.USABLE
        monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=gpu.free_memory))
        found, calls = gradient_and_layer_passes(learner, rollouts)
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-3)
    assert sorted(calls) == [2, 1500] + [1500] * bool(said)
    assert said in caplog.messages[-1] if said else not caplog.messages


def test_a_row_that_runs_out_of_memory_is_tried_again_with_it(short_and_long, monkeypatch, caplog):
    def short_of_memory(_, args):
        if args[0].shape[-2] > 512:
            raise torch.OutOfMemoryError

    monkeypatch.setattr(checkpointing, "TILE_TOKENS", 512)
    rollouts, expected = short_and_long
    with learner_of() as learner:
        learner.policy.lm.net.model.layers[1].mlp.down_proj.register_forward_pre_hook(short_of_memory)
        found, _ = gradient_and_layer_passes(learner, rollouts)
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-3)
    assert "the MLP in tiles, turns itself on for passes of over 750 tokens" in caplog.messages[-1]
