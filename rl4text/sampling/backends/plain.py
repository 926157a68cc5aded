"""The backend in plain torch. It is the CPU's, and any other device's where the CUDA backend cannot run."""

import contextlib
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from rl4text.models.decoding.decoder import Decoder
from rl4text.models.decoding.layout import PADDING, Piece
from rl4text.models.forward.inputs import upload
from rl4text.models.model import Model
from rl4text.sampling.backends.base import Backend, Decode, Drawn, Prefill, download

CPU_CHUNK = 256


class PlainBackend(Backend):
    def __init__(self, model: Model, mask_model: Model | None) -> None:
        super().__init__(model, mask_model)
        self._decoders: list[Decoder] = []
        if self.device.type == "cpu":  # Looking at a token costs nothing there, and a prefill only what its tokens do.
            self.steps, self.chunk, self.prefill_tokens, self.fewest_joining = 1, CPU_CHUNK, 4 * CPU_CHUNK, 0
        if self.state_cost:  # A row's state must not move past its EOS.
            self.steps = 1

    def wake(self) -> None:
        self._decoders = [lm.decoder() for lm in self.lms]
        super().wake()
        for decoder, cache in zip(self._decoders, self.caches, strict=True):
            decoder.cache = cache

    def rest(self) -> None:
        self._decoders = []
        super().rest()

    def prefill(self, step: Prefill) -> None:
        with self._running():
            for decoder in self._decoders:
                decoder.prefill(upload(step.ids_N, self.device), step.pieces())

    def decode(self, step: Decode) -> Drawn:
        too_short_TB = np.arange(len(step.uniform_TB))[:, None] < step.n_too_short_B
        ids_B, *by_step = (upload(array, self.device) for array in (step.ids_B, too_short_TB, step.uniform_TB))
        where = step.rows_B, step.positions_B, step.counts_B
        rows = np.stack([*where, step.n_shared_B, step.states_B, step.states_B, step.offsets_B], 1).tolist()
        drawn: list[dict[str, Tensor]] = []
        with self._running():
            for done, (too_short_B, uniform_B) in enumerate(zip(*by_step, strict=True)):
                pieces = [
                    Piece(step.slots_RL[row, : position + done + 1], 1, *rest) if done < count else PADDING
                    for row, position, count, *rest in rows
                ]
                (hidden_BH, logits_BV), *masks = (decoder.decode(ids_B, pieces) for decoder in self._decoders)
                of_mask_BV = masks[0][1] if masks else None
                columns = step.rule.draw(self.model, hidden_BH, logits_BV, of_mask_BV, too_short_B, uniform_B)
                drawn.append(columns | self.model.lm.chosen_experts())
                ids_B = drawn[-1]["token"]
        return download(list(drawn[0]), [torch.stack([columns[name] for columns in drawn]) for name in drawn[0]])

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for decoder in self._decoders:
                stack.enter_context(decoder.running())
            yield
