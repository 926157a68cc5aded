"""Runs the CUDA fast paths' own code on a CPU.

A CUDA graph repeats the same operations on the same addresses, with the same Python numbers. So does `Recording`, and
it finds a stale address or a frozen length as a GPU would. The kernels are slow and obvious stand-ins, or the Triton
kernel in its interpreter.
"""

import contextlib
import itertools
from dataclasses import dataclass, field
from unittest import mock

import torch
from torch._inductor import config as inductor_config
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers.utils import import_utils

from rl4text.models.cuda import compiler, paged_attention, passes, runtime, training, varlen
from rl4text.models.forward import fallbacks, truncation
from rl4text.sampling.backends import choice

aten = torch.ops.aten
WAITS = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten._unique2, aten.lift_fresh}
"""On a GPU these wait for the device, or upload from the host."""


def plain_paged_attention(query_BAD, new_BW, cache_SW, slots_BL, positions_B, n_kv_heads, options):
    outputs, size = [], query_BAD.shape[2]
    for query_AD, new_W, slots_L, position in zip(query_BAD.float(), new_BW, slots_BL, positions_B, strict=True):
        cache_SW[slots_L[position]] = new_W
        seen_KW = cache_SW[slots_L[: position + 1][-(options.window or position + 1) :]].float()
        keys, values = (
            part.unflatten(1, (n_kv_heads, -1)).repeat_interleave(len(query_AD) // n_kv_heads, 1)
            for part in seen_KW.tensor_split([n_kv_heads * size], 1)
        )
        scores = torch.einsum("ad,kad->ak", query_AD, keys) * (options.scale or size**-0.5)
        scores = options.softcap * (scores / options.softcap).tanh() if options.softcap else scores
        scores = scores if options.sinks_A is None else torch.cat([scores, options.sinks_A[:, None]], 1)
        outputs.append(torch.einsum("ak,kae->ae", scores.softmax(1)[:, : len(keys)], values))
    return torch.stack(outputs).to(query_BAD.dtype)


def plain_varlen(query, key, value, query_starts, key_starts, longest, scale, window):
    outputs = []
    for (a, b), (c, d) in zip(*(itertools.pairwise(s.tolist()) for s in (query_starts, key_starts)), strict=True):
        assert b - a <= d - c <= longest
        distance = torch.arange(d - c - (b - a), d - c)[:, None] - torch.arange(d - c)
        seen = (distance >= 0) & ((distance <= window) | (window < 0))
        parts = (part.transpose(0, 1) for part in (query[a:b], key[c:d], value[c:d]))
        outputs.append(scaled_dot_product_attention(*parts, seen, scale=scale, enable_gqa=True))
    return torch.cat(outputs, 1).transpose(0, 1).contiguous()


# As operators, which the compiler does not look into, as it does not into torch's own.
_ARGUMENTS = "Tensor q, Tensor k, Tensor v, Tensor qs, Tensor ks, SymInt longest, float? scale, int window"
_varlen = torch.library.custom_op(
    "fake_cuda::varlen", plain_varlen, mutates_args=(), schema=f"({_ARGUMENTS}) -> Tensor"
)
_varlen.register_fake(lambda query, *_: query.new_empty(query.shape))


@torch.library.custom_op("fake_cuda::slopes", mutates_args=(), schema=f"(Tensor slope, {_ARGUMENTS}) -> Tensor[]")
def _slopes(slope, query, key, value, *others):
    with torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), _NO_KEYS), torch.enable_grad():
        inputs = [part.detach().requires_grad_() for part in (query, key, value)]
        with torch.autocast("cpu", enabled=False):
            return [one.contiguous() for one in torch.autograd.grad(plain_varlen(*inputs, *others), inputs, slope)]


def _save(ctx, inputs, output):
    ctx.save_for_backward(*inputs[:5])
    ctx.others = inputs[5:]


_NO_KEYS = torch._C._dispatch_tls_local_exclude_set()
_slopes.register_fake(lambda _, *parts: [part.new_empty(part.shape) for part in parts[:3]])
_varlen.register_autograd(
    lambda ctx, slope: (*_slopes(slope, *ctx.saved_tensors, *ctx.others), *[None] * 5), setup_context=_save
)


def varlen_attn(query, key, value, query_starts, key_starts, _, longest, *, scale, window_size, enable_gqa=True):
    """With the checks that the real one makes."""
    assert query.dtype == key.dtype == value.dtype and query.shape[2] == key.shape[2] == value.shape[2] <= 256
    assert query_starts.dtype == key_starts.dtype == torch.int32 and window_size[1] == 0
    assert all(part.stride(2) == 1 for part in (query, key, value))
    return _varlen(query, key, value, query_starts, key_starts, longest, scale, window_size[0])


class Recording(TorchDispatchMode):
    """Like a capture, it leaves all memory as it was."""

    def __init__(self, waits):
        super().__init__()
        self._waits = waits
        self.calls, self._undo, self._addresses = [], [], []

    def __torch_dispatch__(self, operator, _, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operator is torch.ops.rl4text.attend_in_progress.default:  # A capture holds its kernels, and not its Python.
            with self:
                return passes.attend_in_progress(*args, **kwargs)
        if operator.overloadpacket in self._waits:
            raise RuntimeError(f"{operator} is not permitted when a stream is capturing")
        written = [arg for arg, spec in zip(args, operator._schema.arguments, strict=False) if spec.is_write]
        return self.record(operator, args, kwargs, written)

    def record(self, function, args, kwargs, written):
        with _disable_current_modes():
            self._undo += [(tensor, tensor.clone()) for tensor in tree_leaves(written)]
            result = function(*args, **kwargs)
            # Aliases keep the address and the shape of this moment, whatever becomes of the tensors.
            call = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs, result))
        self.calls.append((function, *call))
        self._addresses += [(leaf, leaf.data_ptr()) for leaf in tree_leaves(call) if torch.is_tensor(leaf)]
        return result

    def undo(self):
        for tensor, before in reversed(self._undo):
            tensor.copy_(before)
        self._undo.clear()

    def replay(self):
        assert all(tensor.data_ptr() == address for tensor, address in self._addresses), "a graph's memory has moved"
        for function, args, kwargs, result in self.calls:
            for old, new in zip(tree_leaves(result), tree_leaves(function(*args, **kwargs)), strict=True):
                if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@dataclass
class Seen:
    free_memory: int = 2**34
    has_grouped_products: bool = True
    n_captures: int = 0
    n_replays: int = 0
    compiled: list = field(default_factory=list)
    """The graphs that the compiler has been given."""


@contextlib.contextmanager
def gpu(*, interpreted=False, recorded=True, backend="aot_eager"):
    """Inside the block, the CPU passes for a GPU. A recorded step runs uncompiled layers."""
    seen, recordings, triton_kernel = Seen(), [], paged_attention.attend

    def kernel(query, new, cache, *others):
        if not interpreted:
            return plain_paged_attention(query, new, cache, *others)
        output = triton_kernel(query.float(), new.float(), wide := cache.float(), *others)  # It has no bfloat16.
        cache.copy_(wide)
        return output.to(query.dtype)

    def attend(*args):
        return recordings[-1].record(kernel, args, {}, [args[2]]) if recordings else kernel(*args)

    def capture(step, _):
        seen.n_captures += 1
        if recorded:
            recordings.append(
                recording := Recording(WAITS if seen.has_grouped_products else WAITS | {aten._grouped_mm})
            )
            try:
                with torch.compiler.set_stance("force_eager"), recording:
                    step()
            finally:
                recordings.pop().undo()

        def replay():
            seen.n_replays += 1
            (recording.replay if recorded else step)()

        return replay

    def counted(graph, inputs, options):
        seen.compiled.append(graph)
        with inductor_config.patch(options):
            return torch._dynamo.lookup_backend(backend)(graph, inputs)

    replacements = [
        (runtime, "is_gpu", lambda device: True),
        (runtime, "obstacle", lambda device, dtype: None),
        (runtime, "free_memory", lambda device: seen.free_memory),
        (runtime, "has_grouped_products", lambda device: seen.has_grouped_products),
        (runtime, "selected", contextlib.nullcontext),
        (runtime, "without_waits", lambda step: step()),
        (import_utils, "is_cuda_stream_capturing", lambda: bool(recordings)),
        (runtime, "capture", capture),
        (paged_attention, "attend", attend),
        (paged_attention, "PROGRAMS", 1),
        (truncation, "_sort_descending", lambda p_NV: p_NV.sort(descending=True).values),
        (varlen, "varlen_attn", varlen_attn),
        (compiler, "BACKEND", counted),
        (training, "LONG_TRIAL_TOKENS", 64),
        (choice, "TUNED_ROWS", 9),
    ]
    with contextlib.ExitStack() as stack:
        for replacement in replacements:
            stack.enter_context(mock.patch.object(*replacement))
        stack.callback(lambda: seen.compiled and torch.compiler.reset())
        stack.callback(fallbacks.reported.clear)
        stack.callback(choice._copies.clear)
        yield seen
