"""A pass's pieces as padded blocks for attention. `paged.py` explains the shapes."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rl4text.models.forward.inputs import upload
from rl4text.models.forward.recurrent import UNUSED

SCRATCH = 0
"""The slot that padding writes and reads."""

_KEYS_AT_ONCE = 2048
"""On a CPU, so many are gathered at a time, which stay in the processor's own caches."""

_MOST_SIBLINGS = 8
_EVERYONE = -1


class Piece(NamedTuple):
    """A row's newest tokens."""

    slots: np.ndarray
    """Of the whole row, up to the piece's end."""
    length: int
    n_shared: int = 0
    """So many of the first slots may be other rows' too."""
    source: int = UNUSED
    target: int = UNUSED
    """The recurrent states before and after it."""
    offset: int = 0
    """What the model adds to a token's position, after images that take fewer positions than tokens."""


PADDING = Piece(np.full(1, SCRATCH), 1)


class Block(NamedTuple):
    queries: slice
    slots: Tensor
    mask_R1QK: Tensor


class _Stretch(NamedTuple):
    """Queries that attend to the same keys."""

    tokens: Sequence[int]
    """The queries' places in the pass."""
    slots: np.ndarray
    own: np.ndarray
    """The place of each query's own key."""
    owners: np.ndarray | None = None
    """Where the queries are of different rows, the one that may see each key."""


class BlockLayout:
    """`order` takes the pass's tokens to their places in the blocks, and `back` returns them."""

    def __init__(self, pieces: Sequence[Piece], window: int | None, device: torch.device, dtype: torch.dtype) -> None:
        self.window, self.device, self.dtype = window, device, dtype
        self.on_cpu = device.type == "cpu"
        alike = defaultdict(list)
        for stretch in self._stretches(pieces):
            alike[self._bucket(stretch)].append(stretch)
        self.blocks: list[Block] = []
        order: list[int] = []
        for stretches in alike.values():
            n_queries, n_keys = self._shape(stretches)
            size = max(1, _KEYS_AT_ONCE // n_keys) if self.on_cpu else len(stretches)
            for part in (stretches[first : first + size] for first in range(0, len(stretches), size)):
                self.blocks.append(self._block(part, len(order), n_queries, n_keys))
                order += [token for one in part for token in _padded(one.tokens, n_queries, one.tokens[-1]).tolist()]
        back = np.unique(order, return_index=True)[1]
        in_order = order == list(range(len(back)))
        self.order = None if in_order else upload(np.array(order), device)
        self.back = None if in_order else upload(back, device)

    def _stretches(self, pieces: Sequence[Piece]) -> Iterator[_Stretch]:
        groups = defaultdict(list)
        for end, piece in zip(itertools.accumulate(piece.length for piece in pieces), pieces, strict=True):
            slots, length, n_shared = piece[:3]
            # Siblings score each other's keys for nothing, which pays only while the prompt is most of a row.
            is_mostly_prompt = length == 1 and len(slots) <= 2 * n_shared
            if is_mostly_prompt and self.on_cpu and not self.window:
                groups[slots[n_shared - 1]].append((end - 1, piece))
            else:
                yield self._of_one_row(piece, end - len(slots))
        for group in groups.values():
            for first in range(0, len(group), _MOST_SIBLINGS):
                yield _of_siblings(*zip(*group[first : first + _MOST_SIBLINGS], strict=True))

    def _of_one_row(self, piece: Piece, offset: int) -> _Stretch:
        """`offset` takes a position in the row to its place in the pass."""
        start, stop = len(piece.slots) - piece.length, len(piece.slots)
        first = max(0, start + 1 - self.window) if self.window else 0
        return _Stretch(range(offset + start, offset + stop), piece.slots[first:], np.arange(start, stop) - first)

    def _bucket(self, stretch: _Stretch) -> object:
        """Returns a key by which stretches are bucketed for padding. Off the CPU, a step of decoding has one bucket."""
        return power_of_two(len(stretch.tokens)), power_of_two(max(64, len(stretch.slots))) if self.on_cpu else 0

    def _shape(self, stretches: Sequence[_Stretch]) -> tuple[int, int]:
        n_queries, n_keys = max(len(one.tokens) for one in stretches), max(len(one.slots) for one in stretches)
        return n_queries, n_keys + -n_keys % 8

    def _block(self, stretches: Sequence[_Stretch], first: int, n_queries: int, n_keys: int) -> Block:
        def stacked(rows: list[np.ndarray]) -> Tensor:
            return upload(np.stack(rows), self.device)

        own_R1Q1 = stacked([_padded(one.own, n_queries, one.own[-1]) for one in stretches])[:, None, :, None]
        keys_K = torch.arange(n_keys, device=self.device)
        hidden_R1QK = keys_K > own_R1Q1
        for row, one in enumerate(stretches):
            if one.owners is not None:
                owners_K = torch.from_numpy(_padded(one.owners, n_keys, _EVERYONE))
                hidden_R1QK[row] |= (owners_K != _EVERYONE) & (owners_K != torch.arange(n_queries)[:, None])
        if self.window:
            hidden_R1QK |= keys_K <= own_R1Q1 - self.window
        mask_R1QK = torch.zeros_like(hidden_R1QK, dtype=self.dtype).masked_fill_(hidden_R1QK, -torch.inf)
        slots_RK = stacked([_padded(one.slots, n_keys, SCRATCH) for one in stretches])
        return Block(slice(first, first + len(stretches) * n_queries), slots_RK.flatten(), mask_R1QK)


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def _of_siblings(tokens: Sequence[int], pieces: Sequence[Piece]) -> _Stretch:
    """Rows with one prompt, which is read once: its keys, and then each row's own."""
    n_shared = pieces[0].n_shared
    parts = [pieces[0].slots[:n_shared], *(piece.slots[n_shared:] for piece in pieces)]
    lengths = [len(part) for part in parts]
    owners = np.repeat([_EVERYONE, *range(len(pieces))], lengths) if len(pieces) > 1 else None
    return _Stretch(tokens, np.concatenate(parts), np.cumsum(lengths)[1:] - 1, owners)


def _padded(values: Sequence[int] | np.ndarray, length: int, fill: int) -> np.ndarray:
    padded = np.full(length, fill)
    padded[: len(values)] = values
    return padded
