"""What the scheduler asks of a backend. The scheduler knows no device, and a backend no request or episode.

Shapes: N tokens, B rows of a step, R rows of the scheduler's table, L a row's tokens, T steps of decoding.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rl4text.data.encoding.images import Pictured, arrays_of, part_of
from rl4text.models.cuda import runtime
from rl4text.models.decoding.decoder import prefill_images
from rl4text.models.decoding.layout import Piece
from rl4text.models.decoding.paged import KVCache
from rl4text.models.forward.inputs import image_positions, upload
from rl4text.models.memory.budgets import SamplingLimits, sampling_limits
from rl4text.models.memory.footprint import Footprint
from rl4text.models.model import Model
from rl4text.models.settings import MAX_BATCH
from rl4text.sampling.tokens import DrawRule

Drawn = dict[str, np.ndarray]
"""TB each: `token`, and the columns of a `Turn`. Past a row's count of steps, they may hold anything."""


class Prefill(NamedTuple):
    """Tokens whose keys and values are to be written to the cache. A row may come twice, with the later tokens last."""

    ids_N: np.ndarray
    rows_B: np.ndarray
    starts_B: np.ndarray
    """The position of each row's first token here."""
    counts_B: np.ndarray
    sources_B: np.ndarray
    targets_B: np.ndarray
    offsets_B: np.ndarray
    """`Piece` explains these three."""
    slots_RL: np.ndarray

    def pieces(self) -> list[Piece]:
        columns = self.rows_B, self.starts_B, self.counts_B, self.sources_B, self.targets_B, self.offsets_B
        spans = np.stack(columns, 1).tolist()
        return [Piece(self.slots_RL[row, : start + count], count, 0, *rest) for row, start, count, *rest in spans]


class Decode(NamedTuple):
    """Rows that each get `counts_B` more tokens. Those tokens' slots are in the table."""

    ids_B: np.ndarray
    """Each row's last token, which is not yet in the cache."""
    positions_B: np.ndarray
    rows_B: np.ndarray
    counts_B: np.ndarray
    slots_RL: np.ndarray
    n_shared_B: np.ndarray
    """So many of a row's first slots hold its prompt, which other rows may have too."""
    states_B: np.ndarray
    """Each row's recurrent state. It moves on as far as the row's count of tokens, or its EOS."""
    offsets_B: np.ndarray
    n_too_short_B: np.ndarray
    """So many of its next tokens may not be EOS."""
    uniform_TB: np.ndarray
    rule: DrawRule


class Backend:
    """Computes with a model and, for NLPO, a mask model. Their weights may change only between `rest` and `wake`."""

    steps = 8
    """So many tokens are decoded before the host looks at them."""
    chunk, prefill_tokens = 1024, 4096
    """The most tokens of one row, and of all rows, that a pass prefills."""
    fewest_joining = 1 / 8
    """A pass of prefill costs as much as many steps, so rows wait until this share of the batch is free."""
    state_cost = 0
    """A row's recurrent states take the memory of so many slots."""

    def __init__(self, model: Model, mask_model: Model | None) -> None:
        self.model, self.device = model, model.lm.device
        self.lms = [model.lm, mask_model.lm] if mask_model else [model.lm]
        self.caches: list[KVCache] = []
        self.limits = SamplingLimits(MAX_BATCH)
        """As of the last `wake`."""
        self._footprint = None
        if runtime.is_gpu(self.device) or model.lm.recurrent:
            self._footprint = Footprint.of_net(model.lm.net, model.lm.dtype)
            self.state_cost = self._footprint.state_cost(model.lm.dtype)

    def wake(self) -> None:
        """Reads the weights as they are now, and starts with empty caches."""
        self.caches = [KVCache(lm.dtype) for lm in self.lms]
        if self._footprint is not None and runtime.is_gpu(self.device):
            free = runtime.free_memory(self.device)
            self.limits = sampling_limits(self._footprint, self.model.lm.dtype, free, len(self.lms))

    def rest(self) -> None:
        """Frees all that `wake` and the steps since have taken."""
        self.caches = []

    def reserve(self, n_slots: int, n_states: int) -> None:
        """The next steps may use the slots and states below these numbers. Those in use keep what they hold."""
        for cache in self.caches:
            cache.size, cache.states.size = n_slots, n_states

    def copy_states(self, sources: np.ndarray, targets: np.ndarray) -> None:
        for cache in self.caches:
            cache.states.copy(upload(sources, self.device), upload(targets, self.device))

    def image_shifts(self, prompt: Sequence[int]) -> list[int]:
        """Returns how many more positions than tokens each entry of the prompt's images takes. In Qwen it is fewer."""
        parts = (part_of(prompt, one.start, one.stop) for one in arrays_of(prompt))
        return [int(image_positions(self.model.lm.net, part).max()) + 1 - len(part) for part in parts]

    def prefill_images(self, ids: Pictured, step: Prefill) -> None:
        """Prefills a step of one row, whose ids have images."""
        for lm, cache in zip(self.lms, self.caches, strict=True):
            prefill_images(lm, cache, ids, *step.pieces())

    def forget_sizes(self) -> None:
        """After running out of memory, it should not take as much again."""

    def prefill(self, step: Prefill) -> None:
        raise NotImplementedError

    def decode(self, step: Decode) -> Drawn:
        """It waits for the device once."""
        raise NotImplementedError


def download(names: Sequence[str], columns: Sequence[Tensor]) -> Drawn:
    """In one copy, as bytes."""
    parts = [column.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8) for column in columns]
    copies = torch.cat(parts).cpu().split([len(part) for part in parts])
    return {
        name: copy.clone().view(column.dtype).view(column.shape).numpy()
        for name, column, copy in zip(names, columns, copies, strict=True)
    }
