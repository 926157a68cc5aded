"""The backend for a GPU. A step of decoding is one CUDA graph, which reads and advances its state on the device."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from rl4text.models.cuda import runtime
from rl4text.models.cuda.decoding_copy import DecodingCopy
from rl4text.models.cuda.passes import KernelPass, OpaqueAttention, VarlenPass
from rl4text.models.decoding import paged
from rl4text.models.decoding.layout import SCRATCH
from rl4text.models.forward import recurrent
from rl4text.models.forward.inputs import upload
from rl4text.models.forward.plain import no_states
from rl4text.models.forward.recurrent import RecurrentPass
from rl4text.models.memory import budgets
from rl4text.models.model import Model
from rl4text.sampling.backends.base import Backend, Decode, Drawn, Prefill, download
from rl4text.sampling.tokens import DrawRule

BATCH_SIZES = (8, 16, 32, 64, 96, 128, 192, 256)
"""A step's rows are padded to one of these, or to a multiple of 128."""

_ATTENTION = OpaqueAttention()


class _GraphState:
    """What one graph reads and writes, at fixed addresses. Padding stays at position 0, in the scratch slot."""

    def __init__(self, size: int, width: int, n_steps: int, device: torch.device) -> None:
        self.numbers_6B = torch.zeros(6, size, dtype=torch.long, device=device)
        self.ids_B, self.positions_B, self.counts_B, self.n_too_short_B, self.states_B, self.offsets_B = self.numbers_6B
        self.slots_BL = torch.zeros(size, width, dtype=torch.int32, device=device)
        self.uniform_TB = torch.ones(n_steps, size, device=device)
        self.done_1 = torch.zeros(1, dtype=torch.long, device=device)
        self.drawn: dict[str, Tensor] = {}
        self.replay: Callable[[], None] | None = None

    def load(self, step: Decode) -> None:
        (n_steps, n_rows), size = step.uniform_TB.shape, len(self.ids_B)
        numbers_6B, uniform_TB = np.zeros((6, size), np.int64), np.ones(self.uniform_TB.shape, np.float32)
        numbers_6B[:4, :n_rows] = step.ids_B, step.positions_B, step.counts_B, step.n_too_short_B
        numbers_6B[4:, :n_rows] = step.states_B, step.offsets_B
        uniform_TB[:n_steps, :n_rows] = step.uniform_TB
        slots_BL = np.full((size, (step.positions_B + step.counts_B).max()), SCRATCH, np.int32)
        slots_BL[:n_rows] = step.slots_RL[step.rows_B, : slots_BL.shape[1]]
        device = self.ids_B.device
        self.numbers_6B.copy_(upload(numbers_6B, device))
        self.uniform_TB.copy_(upload(uniform_TB, device))
        self.slots_BL[:, : slots_BL.shape[1]] = upload(slots_BL, device)
        self.done_1.zero_()

    def advance(self, drawn: dict[str, Tensor], eos_ids: Iterable[int]) -> None:
        """A row that has had its count of tokens, or an EOS, becomes padding, so its keys and its state stay."""
        for name, column in drawn.items():
            if name not in self.drawn:
                self.drawn[name] = column.new_zeros(len(self.uniform_TB), *column.shape)
            self.drawn[name].index_copy_(0, self.done_1, column[None])
        self.done_1 += 1
        goes_on_B = self.done_1 < self.counts_B
        for id in eos_ids:
            goes_on_B &= drawn["token"] != id
        self.ids_B.copy_(drawn["token"])
        self.positions_B += 1
        self.numbers_6B *= goes_on_B  # Padding is all zeros, as are the scratch slot and the unused state.
        self.slots_BL[:, 0] *= goes_on_B


class CudaBackend(Backend):
    def __init__(self, model: Model, mask_model: Model | None, copies: Sequence[DecodingCopy]) -> None:
        super().__init__(model, mask_model)
        self.copies = copies
        self.prefill_tokens = budgets.PREFILL_TOKENS if model.lm.suits_kernels else Backend.prefill_tokens
        self.refuses_waits = False
        """Whether a capture raises before any wait for the device. That affects all threads: for trials only."""
        self._graphs: dict[tuple[DrawRule, int, int], _GraphState] = {}
        self._most_slots = self._most_states = 0
        """That any iteration has needed. The caches start so large, as graphs are lost when a cache moves."""

    def wake(self) -> None:
        with contextlib.ExitStack() as undo:
            for copy in self.copies:
                copy.wake()
                undo.callback(copy.rest)
            super().wake()
            undo.pop_all()

    def rest(self) -> None:
        self._graphs.clear()
        for copy in self.copies:
            copy.rest()
        super().rest()

    def reserve(self, n_slots: int, n_states: int) -> None:
        cache = self.caches[0]
        if n_slots > cache.size or n_states > cache.states.size:
            self._graphs.clear()
            self._most_states = max(n_states, self._most_states)
            room = (self.limits.slots or 0) - self._most_states * self.state_cost
            self._most_slots = max(n_slots, cache.size, min(self._most_slots, room))
            super().reserve(self._most_slots, self._most_states)

    def forget_sizes(self) -> None:
        self._most_slots = self._most_states = 0

    def prefill(self, step: Prefill) -> None:
        ids_N, pieces = upload(step.ids_N, self.device), step.pieces()
        with torch.no_grad(), runtime.selected(self.device):
            for copy, cache in zip(self.copies, self.caches, strict=True):
                attention = VarlenPass(pieces, cache, self.device)
                with _ATTENTION.by(attention), recurrent.by(copy.lm.recurrent, attention.recurrent):
                    copy.run(no_states, paged.model_inputs(ids_N, attention.positions_N, _ATTENTION))

    def decode(self, step: Decode) -> Drawn:
        n_steps, n_rows = step.uniform_TB.shape
        size = next((size for size in BATCH_SIZES if size >= n_rows), n_rows + -n_rows % 128)
        with torch.no_grad(), runtime.selected(self.device):
            if all(size > len(state.ids_B) for state in self._graphs.values()):
                self._graphs.clear()  # A larger graph cannot use the blocks that smaller ones hold in the pool.
            if (key := (step.rule, size, step.slots_RL.shape[1])) not in self._graphs:
                self._graphs[key] = _GraphState(*key[1:], self.steps, self.device)
            state, n_replays = self._graphs[key], n_steps
            state.load(step)
            if state.replay is None:
                one_step: Callable[[], None] = functools.partial(self._step, state, step.rule)
                one_step()  # It compiles, and allocates what must last, neither of which a capture can.
                if self.refuses_waits:
                    one_step = functools.partial(runtime.without_waits, one_step)
                state.replay, n_replays = runtime.capture(one_step, self.device), n_steps - 1
            for _ in range(n_replays):
                state.replay()
            return download(list(state.drawn), [column[:n_steps, :n_rows] for column in state.drawn.values()])

    def _step(self, state: _GraphState, rule: DrawRule) -> None:
        outputs, inputs = [], paged.model_inputs(state.ids_B, state.positions_B + state.offsets_B, _ATTENTION)
        for copy, cache in zip(self.copies, self.caches, strict=True):
            layers = recurrent.by(
                copy.lm.recurrent, functools.partial(RecurrentPass.of_step, state.states_B, cache.states)
            )
            with _ATTENTION.by(KernelPass(cache, state.slots_BL, state.positions_B)), layers:
                outputs.append(copy.run(lambda states: states, inputs, captured=True))
        (hidden_BH, logits_BV), *masks = outputs
        too_short_B, uniform_B = state.done_1 < state.n_too_short_B, state.uniform_TB.index_select(0, state.done_1)[0]
        of_mask_BV, call = masks[0][1] if masks else None, self.copies[0].compiler.by_rows
        columns = rule.draw(self.model, hidden_BH, logits_BV, of_mask_BV, too_short_B, uniform_B, call)
        state.advance(columns | self.copies[0].lm.chosen_experts(), rule.eos_ids)
