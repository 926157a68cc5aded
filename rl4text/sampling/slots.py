"""Which of the KV cache's slots and recurrent states are in use, and which tokens they hold for later requests."""

import bisect
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from rl4text.models.forward.inputs import common_length
from rl4text.models.forward.recurrent import EMPTY

NO_SLOTS, NO_STATE = np.zeros(0, np.int32), np.full(1, EMPTY, np.int32)


class Slots:
    """Numbers for the KV cache's slots, or for recurrent states. One is free once nothing holds it."""

    def __init__(self, n_reserved: int) -> None:
        self._holders = np.ones(n_reserved, np.int32)
        self._free = np.zeros(n_reserved, np.int32)
        """A stack, of which the first `n_free` count."""
        self.n_free = 0

    @property
    def size(self) -> int:
        return len(self._holders)

    def take(self, count: int) -> np.ndarray:
        taken = self._free[self.n_free - count : self.n_free][::-1].copy()
        self._holders[taken], self.n_free = 1, self.n_free - count
        return taken

    def hold(self, slots: np.ndarray) -> None:
        if slots is not NO_STATE:
            self._holders[slots.astype(np.intp)] += 1  # NumPy would convert the index for each of its two uses.

    def let_go(self, slots: np.ndarray) -> None:
        if slots is NO_STATE:
            return
        index = slots.astype(np.intp)
        self._holders[index] = holders = self._holders[index] - 1
        freed = slots[holders == 0]
        self._free[self.n_free : self.n_free + len(freed)] = freed[::-1]
        self.n_free += len(freed)

    def is_shared(self, slot: int) -> bool:
        return self._holders[slot] > 1

    def grow(self, count: int) -> None:
        new = np.arange(self.size, self.size + count, dtype=np.int32)
        self._free = np.concatenate([new[::-1], self._free])
        self._holders, self.n_free = np.pad(self._holders, (0, count)), self.n_free + count


class Found(NamedTuple):
    """What the cache has of a row. The caller has yet to hold it."""

    slots: np.ndarray
    state: np.ndarray
    """The recurrent state after those slots. It is an array of one number, as `Slots` takes arrays."""
    n_common: int
    """So many first tokens are those of a kept sequence. A recurrent model may have no state after them."""


class _Kept(NamedTuple):
    slots: np.ndarray
    state: np.ndarray
    owners: set[Hashable]
    """The owner of a prompt that any row may want is None."""


class Prefixes:
    """Sequences of tokens that are in the cache. A new row takes the slots of the longest start that it shares.

    A recurrent model's state is known only at a sequence's end, so its rows go on only from whole sequences.
    """

    def __init__(self, slots: Slots, states: Slots, *, is_recurrent: bool) -> None:
        self._slots, self._states, self._is_recurrent = slots, states, is_recurrent
        self._sorted: list[bytes] = []
        """The sequences' ids. One that shares the longest start with a row sorts next to that row."""
        self._held: dict[bytes, _Kept] = {}
        self._owned: dict[Hashable, dict[bytes, None]] = {}

    @property
    def n_episodes(self) -> int:
        return len(self._owned) - (None in self._owned)

    def has(self, episode: Hashable) -> bool:
        return episode is not None and episode in self._owned

    def find(self, ids: np.ndarray) -> Found:
        place, best = bisect.bisect_left(self._sorted, ids.tobytes()), NO_SLOTS
        for key in self._sorted[max(0, place - 1) : place + 1]:
            if (length := common_length(ids, np.frombuffer(key, ids.dtype))) > len(best):
                best = self._held[key].slots[:length]
        while 0 < len(best) < len(ids) and ids[len(best) - 1 : len(best) + 1].max() < 0:
            best = best[:-1]  # Two images' digests, which are negative, may begin alike by chance.
        if not self._is_recurrent:
            return Found(best, NO_STATE, len(best))
        start = ids[: len(best)]
        while place := bisect.bisect_right(self._sorted, start.tobytes()):
            kept = self._held[key := self._sorted[place - 1]]
            start = start[: common_length(start, np.frombuffer(key, ids.dtype))]
            if len(start) == len(kept.slots):
                return Found(kept.slots, kept.state, len(best))
        return Found(NO_SLOTS, NO_STATE, len(best))

    def keep(self, ids: np.ndarray, slots: np.ndarray, state: np.ndarray, episode: Hashable = None) -> None:
        """Until the episode is released. What it kept earlier is dropped, if this goes on from it."""
        if not (key := ids.tobytes()):
            return
        if key not in self._held:
            self._slots.hold(slots)
            self._states.hold(state)
            self._held[key] = _Kept(slots.copy(), state, set())
            bisect.insort(self._sorted, key)
        self._held[key].owners.add(episode)
        self._owned[episode] = owned = self._owned.pop(episode, {})  # It moves to the end.
        owned[key] = None
        for old in list(owned) if episode is not None else ():
            if old != key and key.startswith(old):
                self._drop(old, episode)

    def release(self, episode: Hashable) -> None:
        for key in list(self._owned.get(episode, ())):
            self._drop(key, episode)

    def drop_unused_prompts(self) -> None:
        for key in reversed(list(self._owned.get(None, ()))):  # A later one may go on from an earlier one.
            if not self._slots.is_shared(self._held[key].slots[-1]):
                self._drop(key, None)

    def drop_spare_states(self, running: Iterable[Hashable]) -> None:
        """Drops the prompts, and what these episodes keep beside their rows, unless a row is about to start there."""
        for owner in dict.fromkeys([None, *running]):
            for key in list(self._owned.get(owner, ())):
                if not self._states.is_shared(self._held[key].state[0]):
                    self._drop(key, owner)

    def evict(self) -> Iterator[None]:
        """Drops more at each turn of the iterator. The episodes that were kept last go first, as they are due last."""
        for episode in reversed([episode for episode in self._owned if episode is not None]):
            self.release(episode)
            self.drop_unused_prompts()
            yield

    def _drop(self, key: bytes, episode: Hashable) -> None:
        slots, state, owners = self._held[key]
        owners.remove(episode)
        del self._owned[episode][key]
        if not self._owned[episode]:
            del self._owned[episode]
        if not owners:
            del self._held[key], self._sorted[bisect.bisect_left(self._sorted, key)]
            self._slots.let_go(slots)
            self._states.let_go(state)
