"""A causal model's passes over a paged KV cache. `paged.py` explains the shapes."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from rl4text.models.cpu import prepacked
from rl4text.models.cpu.fused import FusedStep
from rl4text.models.decoding import paged
from rl4text.models.decoding.layout import Piece
from rl4text.models.decoding.paged import CachePass, KVCache
from rl4text.models.forward.plain import PlainModel, no_states
from rl4text.models.forward.shortcuts import cast_products, other_forward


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

    def prefill(self, ids_N: Tensor, pieces: Sequence[Piece]) -> None:
        """Only writes to the cache."""
        attention = CachePass(pieces, self.cache, self.device)
        if self._fused:
            self._fused.prefill(ids_N, attention)
        else:
            self.model.run(no_states, **paged.model_inputs(ids_N, attention.positions_N, attention))
        self.windows = attention.windows

    def decode(self, ids_B: Tensor, pieces: Sequence[Piece]) -> tuple[Tensor, Tensor]:
        """BH and BV: the state and the logits after one more token of each row."""
        attention = CachePass(pieces, self.cache, self.device)
        if self._fused:
            return self._fused.decode(ids_B, attention)
        inputs = paged.model_inputs(ids_B, attention.positions_N, attention)
        hidden_1BH, output = self.model.run(lambda states: states, **inputs)
        return hidden_1BH[0], output.logits[0]


@contextlib.contextmanager
def decoding_mode(model: PlainModel) -> Iterator[None]:
    """cuDNN's attention is left out, as it builds a graph for each new shape."""
    kernels = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    on_cuda = model.device.type == "cuda"
    with torch.no_grad(), model.autocast(), sdpa_kernel(kernels) if on_cuda else contextlib.nullcontext():
        yield
