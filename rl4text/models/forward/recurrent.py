"""Recurrent layers over one row of tokens that holds many sequences, as in a packed row or a pass of the sampler.

In transformers, such a layer looks across tokens only through a few functions of its module: a short convolution, and
the scan of Gated DeltaNet or Mamba 2. Ours stand in for those. They sort the tokens into sequences, and call the
module's own on them, which run flash-linear-attention's or Mamba's kernels where those are installed.

Shapes: N tokens of the row, R spans of it, L a span's tokens, C channels, A heads, D a head's size, E a state's width.
"""

import contextlib
import functools
import math
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from rl4text.models.forward.inputs import upload

UNUSED, EMPTY = 0, 1
"""The numbers of two states: the one that padding writes, and the one before a sequence's first token."""

_CPU_PADDING, _GPU_PADDING = 128, 2048
"""The most tokens of padding in one call of a scan. A further call is taken to cost as much as these."""


class Span(NamedTuple):
    """The row's next tokens, with the numbers of the states before and after them."""

    length: int
    source: int
    target: int


class StateCache:
    """The recurrent states of all layers, by number. A convolution's state is its latest inputs."""

    def __init__(self, size: int = EMPTY + 1) -> None:
        self.size = size
        """A table grows to it when it is next used."""
        self.tables: list[Tensor] = []

    def table(self, number: int, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        if number == len(self.tables):
            self.tables.append(torch.zeros(self.size, *shape, dtype=dtype, device=device))
        return self._grown(number)

    def copy(self, sources: Tensor, targets: Tensor) -> None:
        for table in map(self._grown, range(len(self.tables))):
            table.index_copy_(0, targets, table.index_select(0, sources))

    def _grown(self, number: int) -> Tensor:
        if len(old := self.tables[number]) < self.size:
            self.tables[number] = old.new_zeros(self.size, *old.shape[1:])
            self.tables[number][: len(old)] = old
        return self.tables[number]


class _Block(NamedTuple):
    """Spans as a padded batch. Without `tokens_RL`, each token of the row is a span."""

    sources_R: Tensor
    targets_R: Tensor | None
    tokens_RL: Tensor | None
    is_real_RL: Tensor


class RecurrentPass:
    """Without a cache, the states last only within a layer, and gradients flow through them."""

    def __init__(self, blocks: Sequence[_Block], back_N: Tensor | None, cache: StateCache | int) -> None:
        self.blocks, self.back_N, self.cache = blocks, back_N, cache
        self.n_calls = 0

    @classmethod
    def of_step(cls, states_B: Tensor, cache: StateCache) -> Self:
        """Each token moves its own state on. Nothing is uploaded, so a CUDA graph can hold the pass."""
        return cls(
            [_Block(states_B, states_B, None, torch.ones_like(states_B, dtype=torch.bool)[:, None])], None, cache
        )

    @classmethod
    def of(cls, spans: Sequence[Span], device: torch.device, cache: StateCache | None = None) -> Self:
        """A span may go on from the state that an earlier one leaves."""
        lengths, sources, targets = map(np.array, zip(*spans, strict=True))
        are_apart = len(np.unique(targets)) == len(targets)
        if cache is not None and lengths.max() == 1 and np.array_equal(sources, targets) and are_apart:
            return cls.of_step(upload(sources, device), cache)
        starts, blocks, back_N, size = lengths.cumsum() - lengths, [], np.zeros(lengths.sum(), np.int64), 0
        for members in _batches(spans, _CPU_PADDING if device.type == "cpu" else _GPU_PADDING):
            steps_L = np.arange(lengths[members[0]])
            is_real_RL = steps_L < lengths[members, None]
            tokens_RL = starts[members, None] + steps_L * is_real_RL
            back_N[tokens_RL[is_real_RL]], size = size + np.flatnonzero(is_real_RL), size + tokens_RL.size
            written_R = upload(targets[members], device) if (targets[members] != UNUSED).any() else None
            places = upload(tokens_RL, device), upload(is_real_RL, device)
            blocks.append(_Block(upload(sources[members], device), written_R, *places))
        return cls(blocks, upload(back_N, device), cache or max(EMPTY, int(targets.max())) + 1)

    def scan(
        self, step: Callable[..., Sequence[Tensor]], shape: Sequence[int], dtype: torch.dtype, *inputs_1N: Tensor
    ) -> Tensor:
        """Returns the outputs of all tokens, like the first input. `shape` and `dtype` are those of one state.

        `step` takes a block's states, its `is_real_RL` and its inputs, and returns its outputs and its new states.
        """
        first_1N, outputs = inputs_1N[0], []
        if isinstance(self.cache, int):
            table = first_1N.new_zeros(self.cache, *shape, dtype=dtype)
        else:
            table = self.cache.table(self.n_calls, shape, dtype, first_1N.device)
        self.n_calls += 1
        for sources_R, targets_R, tokens_RL, is_real_RL in self.blocks:
            taken = (one[0] if tokens_RL is None else one[0].index_select(0, tokens_RL.flatten()) for one in inputs_1N)
            inputs_RL = (one.unflatten(0, is_real_RL.shape) for one in taken)
            output_RL, states_R = step(table.index_select(0, sources_R).to(dtype), is_real_RL, *inputs_RL)
            if targets_R is not None:
                table.index_copy_(0, targets_R, states_R.to(table.dtype))
            outputs.append(output_RL.flatten(0, 1))
        output_N = outputs[0] if self.back_N is None else torch.cat(outputs).index_select(0, self.back_N)
        return output_N[None].to(first_1N.dtype).contiguous()


def _batches(spans: Sequence[Span], most_padding: int) -> Iterator[list[int]]:
    """Yields the spans' numbers: each after the one that it goes on from, and like lengths together, longest first."""
    depths: dict[int, int] = {}
    by_depth = defaultdict(list)
    for number, span in enumerate(spans):
        by_depth[depth := depths.get(span.source, 0)].append(number)
        depths[span.target] = depth + 1
    for numbers in by_depth.values():
        batch: list[int] = []
        padding = 0
        for number in sorted(numbers, key=lambda number: -spans[number].length):
            if batch and (padding := padding + spans[batch[0]].length - spans[number].length) > most_padding:
                yield batch
                batch, padding = [], 0
            batch.append(number)
        yield batch


def module_name(net: nn.Module) -> str | None:
    """Returns the name of the Python module that defines the recurrent layers, if there are any."""
    return next((type(mixer).__module__ for mixer, _ in _mixers(net)), None)


def state_bytes(net: nn.Module, dtype: torch.dtype) -> int:
    """Counts one row's states in all layers, from shapes alone."""
    total = 0
    for mixer, convolution in _mixers(net):
        total += convolution.in_channels * (convolution.kernel_size[0] - 1) * dtype.itemsize
        for sizes in ("num_v_heads", "head_k_dim", "head_v_dim"), ("num_heads", "head_dim", "ssm_state_size"):
            total += 4 * math.prod(getattr(mixer, size, 0) for size in sizes)
    return total


def _mixers(net: nn.Module) -> Iterator[tuple[nn.Module, nn.Conv1d]]:
    for module in net.modules():
        if hasattr(sys.modules.get(type(module).__module__), "causal_conv1d_fn"):
            yield from ((module, child) for child in module.children() if isinstance(child, nn.Conv1d))


class _InProgress(threading.local):
    def __init__(self) -> None:
        self.passes: list[tuple[RecurrentPass, dict[str, Any]]] = []
        """This thread's passes, each with its module's own functions."""


_in_progress = _InProgress()


@contextlib.contextmanager
def by(name: str | None, make_pass: Callable[[], RecurrentPass]) -> Iterator[None]:
    """Inside the block, the recurrent layers of the module with this name go through the pass."""
    if name is None:
        yield
        return
    namespace, own = vars(sys.modules[name]), _own_functions(name)
    before = {key: namespace[key] for key in _STAND_INS if key in namespace}
    _in_progress.passes.append((make_pass(), own))
    namespace.update({key: _for_this_thread(name, key) for key in before})
    try:
        yield
    finally:
        namespace.update(before)
        _in_progress.passes.pop()


@functools.cache
def _own_functions(name: str) -> dict[str, Any]:
    return dict(vars(sys.modules[name]))


@functools.cache
def _for_this_thread(name: str, key: str) -> Callable[..., Any]:
    """Another thread may run a model of the same family meanwhile, and must get the module's own function."""
    stand_in = _STAND_INS[key]

    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or _in_progress.passes:
            return stand_in(*args, **kwargs)
        return _own_functions(name)[key](*args, **kwargs)

    return call


def _opaque(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Hides a function from the compiler, which compiles recurrent layers only for sampling."""
    operator = torch.library.custom_op(f"rl4text::{function.__name__.strip('_')}", function, mutates_args=())
    operator.register_fake(lambda first, *_: first.new_empty(first.shape))
    return lambda *args: (operator if torch.compiler.is_compiling() else function)(*args)


@_opaque
def _convolve(x_1NC: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    (current, own), reach = _in_progress.passes[-1], weight.shape[1] - 1

    def step(before_RKC: Tensor, is_real_RL: Tensor, x_RLC: Tensor) -> tuple[Tensor, Tensor]:
        all_RMC = torch.cat([before_RKC, x_RLC], 1)
        latest_RK = is_real_RL.sum(1, keepdim=True) + torch.arange(reach, device=x_RLC.device)
        output_RMC = own["causal_conv1d_fn"](all_RMC.mT, weight, bias, activation=activation).mT
        return output_RMC[:, reach:], all_RMC.take_along_dim(latest_RK[..., None], 1)

    return current.scan(step, [reach, len(weight)], x_1NC.dtype, x_1NC)


@_opaque
def _delta_rule(value_1NAD: Tensor, query: Tensor, key: Tensor, g: Tensor, beta: Tensor, normalises: bool) -> Tensor:
    current, own = _in_progress.passes[-1]

    def step(states_R: Tensor, is_real_RL: Tensor, v: Tensor, q: Tensor, k: Tensor, g: Tensor, beta: Tensor) -> Any:
        given = {"initial_state": states_R, "output_final_state": True, "use_qk_l2norm_in_kernel": normalises}
        if v.shape[1] == 1 and not torch.is_grad_enabled():  # This kernel has no backward pass.
            return own["torch_recurrent_gated_delta_rule"](q, k, v, g=g, beta=beta, **given)
        if v.is_cpu:  # Or a short span is padded to a whole chunk.
            given["chunk_size"] = min(64, v.shape[1])
        is_real_RL1 = is_real_RL[..., None]  # Padding neither fades the state nor writes to it.
        return own["torch_chunk_gated_delta_rule"](q, k, v, g=g * is_real_RL1, beta=beta * is_real_RL1, **given)

    shape = value_1NAD.shape[2], key.shape[3], value_1NAD.shape[3]
    return current.scan(step, shape, torch.float32, value_1NAD, query, key, g, beta)


@_opaque
def _mamba(x_1NAD: Tensor, dt_1NA: Tensor, a_A: Tensor, b: Tensor, c: Tensor, skip_A: Tensor, chunk: int) -> Tensor:
    current, own = _in_progress.passes[-1]

    def step(states_RADE: Tensor, is_real_RL: Tensor, x: Tensor, dt: Tensor, b: Tensor, c: Tensor) -> Any:
        if x.shape[1] > 1:  # In padding, no time passes.
            given = {"D": skip_A, "initial_states": states_RADE, "return_final_states": True}
            size = min(chunk, x.shape[1]) if x.is_cpu else chunk
            return own["mamba2_chunk_scan"](x, dt * is_real_RL[..., None], a_A, b, c, chunk_size=size, **given)
        b_RA1E, c_RA1E = (one[:, 0, :, None].repeat_interleave(len(a_A) // one.shape[2], 1) for one in (b, c))
        fade_RA11, new_RAD1 = (dt * a_A)[:, 0, :, None, None].exp(), (dt[..., None] * x)[:, 0, ..., None]
        states_RADE = torch.addcmul(states_RADE * fade_RA11, new_RAD1, b_RA1E.float())
        return (states_RADE * c_RA1E).sum(3)[:, None] + skip_A[:, None] * x, states_RADE

    return current.scan(step, [*x_1NAD.shape[2:], b.shape[3]], torch.float32, x_1NAD, dt_1NA, b, c)


# These have the signatures of transformers' functions.


def _causal_conv1d(x_1CN: Tensor, weight: Tensor, bias: Any = None, activation: Any = None, **_: Any) -> Tensor:
    return _convolve(x_1CN.mT, weight, bias, activation).mT


def _gated_delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **given: Any) -> tuple[Tensor, None]:
    return _delta_rule(v, q, k, g, beta, given["use_qk_l2norm_in_kernel"]), None


def _mamba2_scan(x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, **given: Any) -> Tensor:
    dt = nn.functional.softplus(dt.float() + given["dt_bias"]).clamp(*given["dt_limit"])
    return _mamba(x, dt, a, b, c, given["D"], given["chunk_size"])


_STAND_INS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": _causal_conv1d,
    "torch_chunk_gated_delta_rule": _gated_delta_rule,
    "mamba2_chunk_scan": _mamba2_scan,
}
