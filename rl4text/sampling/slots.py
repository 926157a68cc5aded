"""Which of the KV cache's slots hold which row's tokens."""

from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np

from rl4text.models.layout import SCRATCH


@dataclass(eq=False)
class Context:
    """Tokens, of which the first `len(slots)` are in the cache."""

    ids: list[int]
    n_shared: int
    """So many are the prompt, which other rows may have too."""
    slots: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))

    @property
    def n_missing(self) -> int:
        """To compute before decoding, which begins with the last token."""
        return len(self.ids) - 1 - len(self.slots)

    @property
    def prompt(self) -> tuple[int, ...]:
        return tuple(self.ids[: self.n_shared])


class Slots:
    """A slot is free once nothing holds it."""

    def __init__(self) -> None:
        self._holders = np.zeros(1, np.int32)
        self._holders[SCRATCH] = 1
        self._free: list[int] = []
        self._prompts: dict[tuple[int, ...], np.ndarray] = {}
        self.idle: dict[Hashable, Context] = {}
        """By episode, what its next turn will begin with."""

    @property
    def size(self) -> int:
        return len(self._holders)

    def make_room(self, count: int, budget: int) -> bool:
        """Whether so many slots are free, after dropping unused prompts and growing as far as the budget lets it."""
        if len(self._free) < count:
            for prompt in [prompt for prompt, slots in self._prompts.items() if self._holders[slots[-1]] == 1]:
                self._let_go(self._prompts.pop(prompt))
        if len(self._free) < count and self.size <= budget:
            self._grow(min(budget + 1 - self.size, max(self.size, count - len(self._free))))
        return len(self._free) >= count

    def extend(self, context: Context, count: int) -> None:
        """By slots that the next pass must write."""
        taken, self._free[-count:] = self._free[: -count - 1 : -1], []
        self._holders[taken] = 1
        context.slots = np.concatenate([context.slots, taken])

    def truncate(self, context: Context, length: int) -> None:
        self._let_go(context.slots[length:])
        context.slots = context.slots[:length]

    def offer_prompt(self, context: Context) -> None:
        if context.n_shared and context.prompt not in self._prompts:
            self._prompts[context.prompt] = slots = context.slots[: context.n_shared]
            self._holders[slots] += 1

    def find_prompt(self, context: Context) -> None:
        if not len(context.slots) and (slots := self._prompts.get(context.prompt)) is not None:
            self._holders[slots] += 1
            context.slots = slots

    def _grow(self, count: int) -> None:
        self._free[:0] = reversed(range(self.size, self.size + count))
        self._holders = np.pad(self._holders, (0, count))

    def _let_go(self, slots: np.ndarray) -> None:
        self._holders[slots] -= 1
        self._free.extend(slots[self._holders[slots] == 0][::-1].tolist())
