"""A causal model's passes over a paged KV cache. `paged.py` explains the shapes."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from rl4text.models import paged
from rl4text.models.cpu import prepacked
from rl4text.models.cpu.fused import FusedStep
from rl4text.models.fast import cast_products, other_forward
from rl4text.models.layout import Piece
from rl4text.models.paged import KVCache, Pass
from rl4text.models.plain import PlainModel, no_states


class Decoder:
    """It computes with the weights that the model had when it was made, and only inside `running`."""

    def __init__(self, model: PlainModel, *, fuses: bool) -> None:
        self.model, self.device, self.cache = model, model.device, KVCache(model.dtype)
        self.windows: list[int | None] = []
        """The sliding window that each layer asked for in the last pass."""
        self._fused = FusedStep(model.net, model.dtype) if fuses else None
        self._products = {}
        if not fuses and prepacked.suits(model.net, model.dtype):
            self._products = prepacked.products(model.net, model.dtype)
        elif not fuses and model.autocasts:
            self._products = cast_products(filter(prepacked.is_plain, model.net.modules()), model.dtype)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        config = self.model.net.config.get_text_config()
        own, config._attn_implementation = config._attn_implementation, paged.NAME
        try:
            with decoding_mode(self.model), other_forward(self._products, self._products.__getitem__):
                yield
        finally:
            config._attn_implementation = own

    def prefill(self, ids_N: Tensor, pieces: Sequence[Piece], *, exact: bool = False) -> None:
        """Only writes to the cache. `Layout` explains `exact`."""
        one = Pass(pieces, self.cache, self.device, exact=exact)
        if self._fused:
            self._fused.prefill(ids_N, one)
        else:
            self.model.run(no_states, **_inputs(ids_N, one))
        self.windows = one.windows

    def decode(self, ids_B: Tensor, pieces: Sequence[Piece], *, exact: bool = False) -> tuple[Tensor, Tensor]:
        """BH and BV: the state and the logits after one more token of each row."""
        one = Pass(pieces, self.cache, self.device, exact=exact)
        if self._fused:
            return self._fused.decode(ids_B, one)
        hidden_1BH, output = self.model.run(lambda states: states, **_inputs(ids_B, one))
        return hidden_1BH[0], output.logits[0]


def rounds_rows_alike(model: PlainModel) -> bool:
    """Whether `exact` passes give a row the same bits in any batch. Plain products, as experts make, do not."""
    owners = (module for module in model.net.modules() if any(w.dim() > 1 for w in module.parameters(recurse=False)))
    return (
        prepacked.suits(model.net, model.dtype)
        and all(prepacked.is_plain(module) or isinstance(module, nn.Embedding) for module in owners)
        and getattr(model.net.config.get_text_config(), "attn_logit_softcapping", None) is None
    )


@contextlib.contextmanager
def decoding_mode(model: PlainModel) -> Iterator[None]:
    """cuDNN's attention is left out, as it builds a graph for each new shape."""
    kernels = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    on_cuda = model.device.type == "cuda"
    with torch.no_grad(), model.autocast(), sdpa_kernel(kernels) if on_cuda else contextlib.nullcontext():
        yield


def _inputs(ids_N: Tensor, one: Pass) -> dict[str, object]:
    return {"input_ids": ids_N[None], "position_ids": one.positions_N[None], "paged": one, "use_cache": False}
