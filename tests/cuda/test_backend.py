"""The CUDA backend through recorded and replayed steps, against the model's own forward pass over each row alone."""

import logging

import pytest
import torch
import transformers as hf

from rl4text.models.cuda import paged_attention, runtime
from rl4text.models.forward import trial
from rl4text.models.memory import budgets
from rl4text.models.memory.footprint import Footprint
from rl4text.models.model import Model
from rl4text.sampling.backends import cuda
from rl4text.sampling.backends.plain import PlainBackend
from rl4text.sampling.builtin import BuiltinSampler
from rl4text.sampling.sampler import Request, TopMask
from tests import fake_cuda, tiny
from tests.models.test_architectures import CONFIGS, EXPERTS, TEXT, built
from tests.models.test_lm import load, nudge
from tests.sampling.test_builtin import VOCABULARY
from tests.sampling.test_scheduler import ENDLESS, PROMPTS, check, params_of, play, words

LATENT = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16}
NETS = {
    "gpt2": lambda: tiny.model("gpt2"),
    "biases": lambda: tiny.model("qwen2"),
    "window": lambda: tiny.model("qwen", use_sliding_window=True, sliding_window=5, max_window_layers=1),
    "caps": lambda: tiny.model("gemma", attn_logit_softcapping=0.5, attn_implementation="eager"),
    "sinks": lambda: built("gpt_oss"),
    "experts": lambda: from_config("qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16),
    "joined already": lambda: from_config("phi3"),
    "narrow values": lambda: from_config("deepseek_v3", **LATENT, head_dim=8, first_k_dense_replace=2, **EXPERTS),
    "with images": lambda: hf.Gemma3ForConditionalGeneration(
        hf.Gemma3Config(**CONFIGS["gemma3 with images"][1], image_token_index=23)
    ),
}


def from_config(model_type, **keys):
    torch.manual_seed(0)
    return hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(model_type, **TEXT | keys))


def model_of(name, **keys):
    lm = load(NETS[name]() if isinstance(name, str) else name, **keys)
    nudge(torch.nn.ParameterList(weight for weight in lm.parameters() if weight.is_floating_point()))
    return Model(lm, value_head=torch.nn.Linear(lm.hidden_size, 1))


def backend_of(sampler):
    [scheduler] = sampler.schedulers.values()
    return scheduler.backend


def joins(sampler):
    return sum(type(module).__name__ == "_Joint" for module in backend_of(sampler).copies[0].lm.modules())


@pytest.fixture
def gpu(caplog):
    """No fast path may be lost."""
    with fake_cuda.gpu() as seen:
        yield seen
    ours = (record.message for record in caplog.get_records("call") if record.name == "rl4text")
    assert [message for message in ours if "slower" in message] == []


@pytest.mark.parametrize(
    ("name", "lora", "n_joins"),
    [
        *((name, None, n) for name, n in zip(NETS, [0, 4, 4, 4, 2, 2, 0, 2, 5], strict=True)),
        ("biases", {}, 8),
        ("biases", {"target_modules": ["q_proj", "v_proj"], "lora_alpha": 3}, 4),
        ("biases", {"rank_pattern": {"k_proj": 2}, "modules_to_save": ["lm_head"]}, 12),
        ("biases", {"use_dora": True}, 0),
        ("joined already", {}, 8),
    ],
)
def test_episodes_get_the_plain_passs_tokens_and_columns(name, lora, n_joins, gpu):
    sampler = BuiltinSampler(model := model_of(name, lora=lora))
    played = play(sampler, PROMPTS, params_of(max_batch=4, temperature=0.8), turns=2, timing=1, max_tokens=11)
    check(model, played)
    assert gpu.n_replays > 30 and joins(sampler) == n_joins


def test_layers_with_heads_of_their_own_size_are_sampled_even_where_those_are_too_wide_for_flash_attention(gpu):
    keys = {"vocab_size_per_layer_input": TEXT["vocab_size"], "hidden_size_per_layer_input": 8, "head_dim": 8}
    net = from_config("gemma4_text", **keys, global_head_dim=512, layer_types=["sliding_attention", "full_attention"])
    sampler = BuiltinSampler(model := model_of(net))
    check(model, play(sampler, PROMPTS, params_of(), max_tokens=5))
    cache = net(input_ids=torch.tensor([[4]]), use_cache=True).past_key_values
    assert Footprint.of_net(net, torch.float32).cached == sum(2 * layer.keys.numel() for layer in cache.layers)
    assert isinstance(backend_of(sampler), cuda.CudaBackend)


def test_the_triton_kernel_decodes_inside_a_replayed_step():
    with fake_cuda.gpu(interpreted=True) as gpu:
        sampler = BuiltinSampler(model := model_of(tiny.model("mistral", num_key_value_heads=1, num_hidden_layers=1)))
        check(model, play(sampler, PROMPTS[:3], params_of(ENDLESS), turns=2, max_tokens=3))
    assert isinstance(backend_of(sampler), cuda.CudaBackend) and gpu.n_replays


@pytest.mark.parametrize(
    "keys",
    [
        {"temperature": 0},
        {"top_k": 5, "top_p": 0.9, "min_new_tokens": 10},
        {"min_p": 0.3, "temperature": 1.5, "max_cache_tokens": 70},
        {"mask": 12, "min_new_tokens": 2},
        {"mask": 0.8, "lora": {}},
    ],
)
def test_every_setting_gives_the_cpus_turns(keys):
    lora, top = keys.pop("lora", None), keys.pop("mask", None)
    model = model_of("biases", lora=lora)
    if mask := top and TopMask(model.frozen_copy(), top, 2):
        nudge(torch.nn.ParameterList(weight for weight in model.lm.parameters() if weight.requires_grad))
    params = params_of(VOCABULARY.ending_on(stop=["good", "a b"]), mask, **keys)
    expected = play(BuiltinSampler(model), PROMPTS * 2, params, turns=2, max_tokens=12)
    with fake_cuda.gpu():
        found = play(sampler := BuiltinSampler(model), PROMPTS * 2, params, turns=2, max_tokens=12)
    assert isinstance(backend_of(sampler), cuda.CudaBackend)
    assert [turn.tokens for _, turn in found] == [turn.tokens for _, turn in expected]
    torch.testing.assert_close(*([turn.columns for _, turn in one] for one in (found, expected)), atol=1e-4, rtol=0)


@pytest.mark.parametrize("keys", [{}, {"lora": True}, {"lora": True, "quantize": "nf4"}], ids=["whole", "lora", "nf4"])
def test_in_bfloat16_new_weights_count_and_between_iterations_the_copy_holds_next_to_nothing(keys, gpu, tmp_path):
    tiny.model("qwen2", hidden_size=64, intermediate_size=256).save_pretrained(tmp_path)
    lm = load(str(tmp_path), precision="bfloat16", **keys)
    sampler, requests = BuiltinSampler(Model(lm)), [Request(prompt, 9, 0, params_of(ENDLESS)) for prompt in PROMPTS]
    for _ in range(2):
        nudge(torch.nn.ParameterList(weight for weight in lm.parameters() if weight.requires_grad))
        for request, turn in zip(requests, sampler.sample(requests), strict=True):
            with torch.no_grad(), lm.autocast():
                expected = tiny.plain_logp(lm.net, request.prompt, turn.tokens).float()
            torch.testing.assert_close(turn.columns["logp"], expected, atol=0.15, rtol=0)

    def storages(model):
        tensors = [*model.parameters(), *model.buffers()]
        return {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}

    own, copys = storages(lm), storages(backend_of(sampler).copies[0].lm)
    assert sum(size for address, size in copys.items() if address not in own) < sum(own.values()) / 3
    assert sum(own.values()) < 1.2 * sum(weight.nbytes for weight in lm.parameters())


def test_there_is_one_graph_for_each_size_and_the_cache_stays_put_from_the_second_iteration_on(gpu):
    sampler, params = BuiltinSampler(model := model_of("biases")), params_of(ENDLESS)
    requests = [Request(words(3, row // 4), 3 + row, row, params) for row in range(20)]
    sampler.sample(requests)
    before = gpu.n_captures
    check(model, zip(requests, sampler.sample(requests), strict=True))
    assert gpu.n_captures - before == len({32, 16, 8})


def test_no_graph_outlives_the_capture_of_a_larger_one_or_the_iteration(gpu):
    sampler, params = BuiltinSampler(model_of("biases")), params_of(ENDLESS)
    sampler.sample([Request([4], 30, row, params) for row in range(12)])  # The cache then stays put.
    for n_rows, size in (3, 8), (9, 16):
        for row in range(n_rows):
            sampler.submit(Request([4], 20, row, params))
        sampler.step()
        assert [len(state.ids_B) for state in backend_of(sampler)._graphs.values()] == [size]
    sampler.rest()
    assert not backend_of(sampler)._graphs


def test_the_batch_and_the_cache_follow_the_free_memory(gpu):
    model, limits = model_of("biases"), []
    sampler, requests = (
        BuiltinSampler(model),
        [Request(words(9, row), 20, row, params_of(ENDLESS)) for row in range(20)],
    )
    least = budgets.prefill_bytes(Footprint.of_net(model.lm.net, torch.float32), torch.float32) / budgets.USABLE
    for gpu.free_memory in 2**34, least + 400_000:
        futures = [sampler.submit(request) for request in requests]
        while sampler.is_busy:
            sampler.step()
        check(model, zip(requests, (future.result() for future in futures), strict=True))
        limits.append(sum(layer.nbytes for layer in backend_of(sampler).caches[0].layers))
        sampler.rest()
    assert limits[1] < 60_000 < limits[0]


def test_running_out_of_memory_costs_no_token(gpu, monkeypatch, caplog):
    model, own = model_of("biases"), cuda.KernelPass.attend
    expected = play(BuiltinSampler(model), PROMPTS, params_of())

    def limited(self, *arguments):
        if self.cache.size > 120:
            raise torch.OutOfMemoryError
        return own(self, *arguments)

    monkeypatch.setattr(cuda.KernelPass, "attend", limited)
    found = play(BuiltinSampler(model), PROMPTS, params_of())
    assert [turn.tokens for _, turn in found] == [turn.tokens for _, turn in expected]
    assert "Sampling ran out of memory" in caplog.text


def frozen_length(patch):
    """As if the graph held a position as a number."""
    own = cuda.KernelPass
    patch.setattr(cuda, "KernelPass", lambda cache, slots, positions: own(cache, slots, positions.clamp(max=4)))


def waits(patch):
    own = cuda._GraphState.advance
    patch.setattr(cuda._GraphState, "advance", lambda state, *rest: (int(state.done_1), own(state, *rest)))


def no_compiler(patch):
    def attend(*_):
        raise RuntimeError("Failed to find C compiler.")

    patch.setattr(paged_attention, "attend", attend)


@pytest.mark.parametrize(
    ("fault", "why"),
    [
        (frozen_length, "its log-probabilities differ from the plain pass's by"),
        (waits, "is not permitted when a stream is capturing"),
        (no_compiler, "it raised RuntimeError: Failed to find C compiler."),
        (lambda patch: patch.setattr(runtime, "obstacle", lambda *_: "a T4 is older than Ampere"), "a T4 is older"),
    ],
)
def test_where_the_trial_fails_the_plain_backend_samples_and_the_user_is_told_once(fault, why, caplog):
    model = model_of("biases")
    with fake_cuda.gpu(), pytest.MonkeyPatch.context() as patch, caplog.at_level(logging.WARNING):
        fault(patch)
        for _ in range(2):
            check(model, play(sampler := BuiltinSampler(model), PROMPTS, params_of(), max_tokens=10))
    [message] = caplog.messages
    assert isinstance(backend_of(sampler), PlainBackend) and "without CUDA graphs" in message and why in message


def test_a_model_that_calls_its_products_in_another_order_goes_without_joining_them(gpu):
    class Backwards(hf.models.llama.modeling_llama.LlamaMLP):
        def forward(self, x):
            return self.down_proj(self.up_proj(x) * self.act_fn(self.gate_proj(x)))

    net = tiny.model("llama")
    net.model.layers[0].mlp.__class__ = Backwards
    sampler = BuiltinSampler(model := model_of(net))
    check(model, play(sampler, PROMPTS, params_of()))
    assert joins(sampler) == 0


def test_the_trial_allows_for_the_rounding_of_large_logits_and_no_more():
    lm, generator = load(tiny.model("gpt2"), precision="bfloat16"), torch.Generator().manual_seed(0)
    logits_NV, noise_NV = torch.randn(2, 24, 500, generator=generator)
    logits_NV, moved_NV = 2 * logits_NV - 150, 2 * logits_NV - 150 + 0.4 * noise_NV
    expected_N, found_N = (one.bfloat16().float().log_softmax(1)[:, 0] for one in (logits_NV, moved_NV))
    assert trial.logp_problem(lm, found_N, expected_N, logits_NV[:, 0]) is None
    assert trial.logp_problem(lm, found_N, expected_N, logits_NV[:, 0] + 150) is not None
    assert trial.logp_problem(lm, found_N.roll(1), expected_N, logits_NV[:, 0]) is not None
