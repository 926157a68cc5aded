"""A causal model's passes over a paged KV cache. `paged.py` explains the shapes."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from rl4text.data.encoding.images import Pictured
from rl4text.models.cpu import prepacked
from rl4text.models.cpu.fused import FusedStep
from rl4text.models.decoding import paged
from rl4text.models.decoding.layout import Piece
from rl4text.models.decoding.paged import CachePass, ImagePass, KVCache
from rl4text.models.forward import experts, recurrent
from rl4text.models.forward.inputs import image_inputs, image_positions
from rl4text.models.forward.plain import PlainModel, no_states
from rl4text.models.forward.shortcuts import cast_products, other_attention, other_forward


class Decoder:
    """It computes with the weights that the model had when it was made, and only inside `running`."""

    def __init__(self, model: PlainModel, *, fuses: bool) -> None:
        self.model, self.device, self.cache = model, model.device, KVCache(model.dtype)
        self.windows: list[int | None] = []
        """The sliding window that each layer with keys of its own asked for in the last prefill."""
        self._recurrent = recurrent.module_name(model.net)
        self._fused = FusedStep(model.net, model.dtype) if fuses else None
        self._products: dict[torch.nn.Module, Callable[..., Tensor]] = {}
        if not fuses and prepacked.suits(model.net, model.dtype):
            self._products = prepacked.products(model.net, model.dtype)
        elif not fuses and model.autocasts:
            self._products = cast_products(filter(prepacked.is_plain, model.net.modules()), model.dtype)
        self._products |= experts.decoding_forwards(model.net, model.dtype)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        attention = other_attention(self.model.net.config, paged.NAME)
        with attention, decoding_mode(self.model), other_forward(self._products, self._products.__getitem__):
            yield

    def prefill(self, ids_N: Tensor, pieces: Sequence[Piece]) -> None:
        """Only writes to the cache."""
        attention = CachePass(pieces, self.cache, self.device)
        if self._fused:
            self._fused.prefill(ids_N, attention)
        else:
            with recurrent.by(self._recurrent, attention.recurrent):
                self.model.run(no_states, **paged.model_inputs(ids_N, attention.positions_N, attention))
        self.windows = attention.windows

    def decode(self, ids_B: Tensor, pieces: Sequence[Piece]) -> tuple[Tensor, Tensor]:
        """BH and BV: the state and the logits after one more token of each row."""
        attention = CachePass(pieces, self.cache, self.device)
        if self._fused:
            return self._fused.decode(ids_B, attention)
        inputs = paged.model_inputs(ids_B, attention.positions_N, attention)
        with recurrent.by(self._recurrent, attention.recurrent):
            hidden_1BH, output = self.model.run(lambda states: states, **inputs)
        return hidden_1BH[0], output.logits[0]


def prefill_images(model: PlainModel, cache: KVCache, ids: Pictured, piece: Piece) -> None:
    """Writes one row's piece with images to the cache. The model itself computes it, on any device."""
    net, device = model.net, model.device
    attention, ids_1N = ImagePass([piece], cache, device), torch.tensor([ids], device=device)
    position_ids = image_positions(net, ids).to(device) + attention.positions_N[0]
    inputs = {"input_ids": ids_1N, "attention_mask": torch.ones_like(ids_1N), **image_inputs([ids], "right", device)}
    layers = recurrent.by(recurrent.module_name(net), attention.recurrent)
    with other_attention(net.config, paged.WITH_MASK), decoding_mode(model), layers:
        model.run(no_states, **inputs, position_ids=position_ids, paged=attention, use_cache=False)


@contextlib.contextmanager
def decoding_mode(model: PlainModel) -> Iterator[None]:
    """cuDNN's attention is left out, as it builds a graph for each new shape."""
    kernels = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    on_cuda = model.device.type == "cuda"
    with torch.no_grad(), model.autocast(), sdpa_kernel(kernels) if on_cuda else contextlib.nullcontext():
        yield
