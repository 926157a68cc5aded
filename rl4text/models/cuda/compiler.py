"""torch.compile for functions whose number of tokens varies, with one compilation for all numbers and all layers."""

import contextlib
import functools
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers.modeling_layers import GradientCheckpointingLayer

from rl4text.models.cuda.varlen import VarlenBatch
from rl4text.models.forward.fallbacks import described, report
from rl4text.models.forward.replay import Replaying
from rl4text.parallel import ranks

T = TypeVar("T")

BACKEND: Any = "inductor"

_CONFIG = {
    # All kinds of layer of all models, with and without a gradient, count as recompilations of one function.
    "recompile_limit": 32,
    # A layer is one of DDP's buckets or less, so there is nothing to gain from splitting it.
    "optimize_ddp": False,
    # A temperature that varied would become a tensor on the host, which a CUDA graph cannot read.
    "specialize_float": True,
}

_OPTIONS: dict[str, Any] = {
    # Whether to fuse a norm's two backward reductions depends on the tokens, so other lengths would compile again.
    "triton.mix_order_reduction": False,
}


class Compiler:
    """Until it is turned on, and after it has failed, functions run as they are."""

    def __init__(self, work: str) -> None:
        self.work = work
        """What it speeds up, as messages call it."""
        self.is_wanted = self.is_on = self.was_tried = self._has_failed = False

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        """Turns it on, around the trial that compiles. The user is told what they are waiting for."""
        self.is_on = self.was_tried = True
        _say(f"Compiling {self.work}, which takes up to a minute. To skip this, set model.compile to false.")
        start = time.perf_counter()
        yield
        self.turn_off_if_failed()
        if self.is_on:
            _say(f"Compiled {self.work} in {time.perf_counter() - start:.0f} s.")

    def give_up(self, problem: str) -> None:
        """Nothing more is compiled. What has been stays in use until `turn_off_if_failed`."""
        report(f"{self.work.capitalize()} goes on uncompiled, and so slower", problem)
        self._has_failed = True

    def turn_off_if_failed(self) -> None:
        """Call it between passes only, as gradient checkpointing must recompute a function the way it first ran."""
        self.is_on &= not self._has_failed

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        was_on, self.is_on = self.is_on, False
        try:
            yield
        finally:
            self.is_on = was_on

    def by_rows(self, function: Callable[..., T], *args: Any) -> T:
        """Calls a function whose tensors all vary in their first dimension."""
        return self._call(function, [(arg, 0) for arg in args if isinstance(arg, Tensor) and arg.ndim], args, {})

    def layer_forward(self, layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """A decoder layer's forward pass over one row of tokens."""
        if not self.is_on:
            return uncompiled_forward(layer, *args, **kwargs)
        hidden_1NH, *others = args or [kwargs.pop("hidden_states")]
        if torch.is_grad_enabled() and not hidden_1NH.requires_grad:  # Or under LoRA the first layer is compiled apart.
            hidden_1NH = hidden_1NH.detach().requires_grad_()
        varying = list(_varying([hidden_1NH, others, kwargs], hidden_1NH.shape[-2]))
        return self._call(uncompiled_forward, varying, (layer, hidden_1NH, *others), kwargs)

    def _call(
        self, function: Callable[..., T], varying: Sequence[tuple[Tensor, int]], args: Any, kwargs: dict[str, Any]
    ) -> T:
        # The compiler takes sizes of 0 and 1 for constants.
        if self.is_on and all(tensor.shape[dimension] > 1 for tensor, dimension in varying):
            from torch._dynamo import config, exc, maybe_mark_dynamic, run
            from torch._functorch import config as autograd_config

            for tensor, dimension in varying:
                maybe_mark_dynamic(tensor, dimension)
            try:
                # The backward pass is compiled now, where a failure can be caught. `run` compiles nothing new.
                with config.patch(_CONFIG), autograd_config.patch(force_non_lazy_backward_lowering=True):
                    return (run(function) if self._has_failed else _compiled(function, BACKEND))(*args, **kwargs)
            except (exc.TorchDynamoException, exc.FailOnRecompileLimitHit) as error:
                self.give_up(described(error))
        return function(*args, **kwargs)


def decoder_layers(net: nn.Module) -> list[nn.Module]:
    """Returns the layers whose `forward` is their class's own."""
    layers = (module for module in net.modules() if isinstance(module, GradientCheckpointingLayer))
    return [layer for layer in layers if "forward" not in vars(layer)]


def uncompiled_forward(layer: nn.Module, *args: Any, replayed: tuple[Tensor, int] | None = None, **kwargs: Any) -> Any:
    """Runs a decoder layer's own forward pass. `replayed` are the arguments of `Replaying`."""
    if replayed is None:
        return type(layer).forward(layer, *args, **kwargs)
    with Replaying(*replayed):
        return type(layer).forward(layer, *args, **kwargs)


def _varying(arguments: Any, n_tokens: int) -> Iterable[tuple[Tensor, int]]:
    """The dimensions that differ from pass to pass. Unmarked, each would be compiled once more at its second size."""
    for leaf in tree_leaves(arguments, lambda node: isinstance(node, VarlenBatch)):
        if isinstance(leaf, VarlenBatch):
            yield from ((tensor, 0) for tensor in leaf)
        elif isinstance(leaf, Tensor) and n_tokens in leaf.shape:
            yield leaf, leaf.shape.index(n_tokens)


@functools.cache
def _compiled(function: Callable[..., T], backend: Any) -> Callable[..., T]:
    return torch.compile(function, fullgraph=True, backend=backend, options=_OPTIONS)


@ranks.first_only
def _say(message: str) -> None:
    with contextlib.suppress(OSError):
        print(message, file=sys.stderr, flush=True)
