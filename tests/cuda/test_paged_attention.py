"""The Triton kernel: in its interpreter against plain attention, and built for real cards."""

import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rl4text.models.cuda import paged_attention
from rl4text.models.decoding.attention import AttentionOptions
from tests.fake_cuda import plain_paged_attention

SHARED_MEMORY = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}
"""The most that one program may take, by NVIDIA's table of compute capabilities."""


@settings(max_examples=12)
@given(
    sizes=st.sampled_from([(16, 16), (80, 80), (256, 256), (24, 16)]),
    heads=st.sampled_from([(1, 1), (6, 2)]),
    window=st.sampled_from([None, 1, 70]),
    softcap=st.sampled_from([None, 3.0]),
    has_sinks=st.booleans(),
    programs=st.sampled_from([1, 12]),
    positions=st.lists(st.sampled_from([0, 1, 63, 64, 65, 199]), min_size=1, max_size=3),
)
def test_it_gives_plain_attention_and_writes_only_the_new_tokens(
    sizes, heads, window, softcap, has_sinks, programs, positions
):
    torch.manual_seed(0)
    rows, width = len(positions), heads[1] * sum(sizes)
    query, new, cache = torch.randn(rows, heads[0], sizes[0]), torch.randn(rows, width), torch.randn(600, width)
    options = AttentionOptions(0.2, window, softcap, torch.randn(heads[0]) if has_sinks else None)
    others = torch.randperm(600).int().view(3, -1)[:rows], torch.tensor(positions), heads[1], options
    expected = plain_paged_attention(query, new, expected_cache := cache.clone(), *others)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(paged_attention, "PROGRAMS", programs)
        torch.testing.assert_close(paged_attention.attend(query, new, cache, *others), expected, atol=1e-5, rtol=0)
    assert torch.equal(cache, expected_cache)


def build(capability):
    """With the arguments that `attend` gives them, for the heads of Qwen2.5, Gemma 2 and 4, gpt-oss and DeepSeek."""
    import triton
    from triton.backends.compiler import GPUTarget

    class Builder:
        def __init__(self, kernel):
            self.kernel = kernel

        def __getitem__(self, grid):
            return self.build

        def build(self, *args, **options):
            kinds = {torch.bfloat16: "*bf16", torch.float32: "*fp32", torch.int32: "*i32", torch.int64: "*i64"}
            signature, constants, aligned = {}, {}, {}
            for place, (parameter, arg) in enumerate(zip(self.kernel.params, args, strict=True)):
                if parameter.is_constexpr or arg is None:
                    signature[parameter.name], constants[parameter.name] = "constexpr", arg
                    continue
                signature[parameter.name] = (
                    kinds[arg.dtype] if torch.is_tensor(arg) else {int: "i32", float: "fp32"}[type(arg)]
                )
                aligned[place,] = [] if isinstance(arg, float) else [["tt.divisibility", 16]]
            source = triton.compiler.ASTSource(self.kernel, signature, constants, aligned)
            built = triton.compile(source, GPUTarget("cuda", capability, 32), options)
            assert built.asm["cubin"] and built.metadata.shared <= SHARED_MEMORY[capability]
            if "attend" in built.name:  # Keys are read 16 bytes at a time, ahead of their use.
                assert "cp.async.cg.shared.global" in built.asm["ptx"] and "mma" in built.asm["ptx"]

    for name in "attend_kernel", "merge_kernel":
        setattr(paged_attention, name, Builder(getattr(paged_attention, name)))
    sinks = torch.zeros(64, dtype=torch.bfloat16)
    for rows, heads, kv_heads, key, value, options in [
        (256, 12, 2, 128, 128, AttentionOptions(None)),
        (8, 8, 4, 256, 256, AttentionOptions(0.1, 4096, 50.0)),
        (8, 8, 2, 512, 512, AttentionOptions(1.0)),
        (8, 64, 8, 64, 64, AttentionOptions(0.1, 128, None, sinks)),
        (64, 16, 16, 192, 128, AttentionOptions(0.1)),
    ]:
        query, states = (torch.zeros(rows, *shape).bfloat16() for shape in ([heads, key], [kv_heads * (key + value)]))
        places = torch.zeros(rows, 128, dtype=torch.int32), torch.zeros(rows, dtype=torch.long)
        paged_attention.attend(query, states, states, *places, kv_heads, options)


@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_it_builds_for_a_card_and_fits_its_shared_memory(capability, tmp_path):
    variables = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", f"from {__name__} import build; build({capability})"]
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
