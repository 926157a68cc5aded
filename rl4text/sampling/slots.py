"""Which of the KV cache's slots are in use, and which tokens they hold for later requests."""

import bisect
from collections.abc import Hashable, Iterator

import numpy as np

from rl4text.models.decoding.layout import SCRATCH
from rl4text.models.forward.inputs import common_length

NO_SLOTS = np.zeros(0, np.int32)


class Slots:
    """A slot is free once nothing holds it."""

    def __init__(self) -> None:
        self._holders = np.zeros(1, np.int32)
        self._holders[SCRATCH] = 1
        self._free = np.zeros(1, np.int32)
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
        self._holders[slots] += 1

    def let_go(self, slots: np.ndarray) -> None:
        self._holders[slots] = holders = self._holders[slots] - 1
        freed = slots[holders == 0]
        self._free[self.n_free : self.n_free + len(freed)] = freed[::-1]
        self.n_free += len(freed)

    def is_shared(self, slot: int) -> bool:
        return self._holders[slot] > 1

    def grow(self, count: int) -> None:
        new = np.arange(self.size, self.size + count, dtype=np.int32)
        self._free = np.concatenate([new[::-1], self._free])
        self._holders, self.n_free = np.pad(self._holders, (0, count)), self.n_free + count


class Prefixes:
    """Sequences of tokens that are in the cache. A new row takes the slots of the longest start that it shares."""

    def __init__(self, slots: Slots) -> None:
        self._slots = slots
        self._sorted: list[bytes] = []
        """The sequences' ids. One that shares the longest start with a row sorts next to that row."""
        self._held: dict[bytes, tuple[np.ndarray, set[Hashable]]] = {}
        """Each sequence's slots and owners. The owner of a prompt that any row may want is None."""
        self._owned: dict[Hashable, dict[bytes, None]] = {}

    @property
    def n_episodes(self) -> int:
        return len(self._owned) - (None in self._owned)

    def has(self, episode: Hashable) -> bool:
        return episode is not None and episode in self._owned

    def find(self, ids: np.ndarray) -> np.ndarray:
        """The slots of as many of the first ids as are here. The caller has yet to hold them."""
        place, best = bisect.bisect_left(self._sorted, ids.tobytes()), NO_SLOTS
        for key in self._sorted[max(0, place - 1) : place + 1]:
            if (length := common_length(ids, np.frombuffer(key, ids.dtype))) > len(best):
                best = self._held[key][0][:length]
        return best

    def keep(self, ids: np.ndarray, slots: np.ndarray, episode: Hashable = None) -> None:
        """Until the episode is released. What it kept earlier is dropped, if this goes on from it."""
        if not (key := ids.tobytes()):
            return
        if key not in self._held:
            self._slots.hold(slots)
            self._held[key] = slots.copy(), set()
            bisect.insort(self._sorted, key)
        self._held[key][1].add(episode)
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
            if not self._slots.is_shared(self._held[key][0][-1]):
                self._drop(key, None)

    def evict(self) -> Iterator[None]:
        """Drops more at each turn of the iterator. The episodes that were kept last go first, as they are due last."""
        for episode in reversed([episode for episode in self._owned if episode is not None]):
            self.release(episode)
            self.drop_unused_prompts()
            yield

    def _drop(self, key: bytes, episode: Hashable) -> None:
        slots, owners = self._held[key]
        owners.remove(episode)
        del self._owned[episode][key]
        if not self._owned[episode]:
            del self._owned[episode]
        if not owners:
            del self._held[key], self._sorted[bisect.bisect_left(self._sorted, key)]
            self._slots.let_go(slots)
