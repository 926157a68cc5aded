"""What the scheduler asks of a backend. The scheduler knows no device, and a backend no request or episode.

Shapes: N tokens, B rows of a step, R rows of the scheduler's table, L a row's tokens, T steps of decoding.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rl4text.models.cuda import runtime
from rl4text.models.decoding.layout import Piece
from rl4text.models.decoding.paged import KVCache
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
    slots_RL: np.ndarray

    def pieces(self) -> list[Piece]:
        spans = zip(self.rows_B, self.starts_B, self.counts_B.tolist(), strict=True)
        return [Piece(self.slots_RL[row, : start + count], count) for row, start, count in spans]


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

    def __init__(self, model: Model, mask_model: Model | None) -> None:
        self.model, self.device = model, model.lm.device
        self.lms = [model.lm, mask_model.lm] if mask_model else [model.lm]
        self.caches: list[KVCache] = []
        self.limits = SamplingLimits(MAX_BATCH)
        """As of the last `wake`."""
        self._footprint = Footprint.of_net(model.lm.net, model.lm.dtype) if runtime.is_gpu(self.device) else None

    def wake(self) -> None:
        """Reads the weights as they are now, and starts with empty caches."""
        self.caches = [KVCache(lm.dtype) for lm in self.lms]
        if self._footprint is not None:
            free = runtime.free_memory(self.device)
            self.limits = sampling_limits(self._footprint, self.model.lm.dtype, free, len(self.lms))

    def rest(self) -> None:
        """Frees all that `wake` and the steps since have taken."""
        self.caches = []

    def reserve(self, n_slots: int) -> None:
        """The next steps may use the slots below this number. Those in use keep what they hold."""
        for cache in self.caches:
            cache.size = n_slots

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
