"""Running out of memory, and going on with fewer rows at once."""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch

from rl4text.errors import RunError

T = TypeVar("T")


@dataclass
class RowLimit:
    """The most rows in one batch. It is halved whenever a batch runs out of memory, and then stays."""

    work: str
    """What the batches are for, as a message calls it."""
    key: str
    """The key that sets their size."""
    advice: str
    """For when one row is too many."""
    rows: int | None = None

    def map(
        self,
        compute: Callable[[Sequence[int]], T],
        batches: Iterable[Sequence[int]],
        undo: Callable[[], object] = lambda: None,
        together: int = 1,
        save_memory: Callable[[], bool] = lambda: False,
    ) -> list[T]:
        """Returns `compute` of each batch of row numbers. After running out of memory it calls `undo`, and starts over.

        A batch is split only at multiples of `together`. For one that cannot be split, `save_memory` is called, which
        returns whether another try may fit.
        """
        batches = list(batches)
        while True:
            results = []
            try:
                for rows in (piece for batch in batches for piece in self._split(batch, together)):
                    results.append(compute(rows))
                return results
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error):
                    raise
            undo()  # Outside the handler, whose traceback holds the failed pass's tensors.
            if len(rows) > together or not save_memory():
                self.halve(len(rows), together)

    def halve(self, rows: int, together: int = 1) -> None:
        """Lowers the limit after a batch of so many rows ran out of memory."""
        if rows <= together:
            least = "one completion" if together == 1 else "one pair"
            raise RunError(f"{self.work} ran out of memory, even on {least}. {self.advice}")
        self.rows = (rows // together + 1) // 2 * together
        message = "%s ran out of memory on %d completions at once, and goes on with %d. To start so, set %s."
        logging.getLogger("rl4text").warning(message, self.work, rows, self.rows, self.key)

    def _split(self, batch: Sequence[int], together: int) -> list[Sequence[int]]:
        size = max(1, (self.rows or len(batch)) // together) * together
        return [batch[start : start + size] for start in range(0, len(batch), size)]


def is_out_of_memory(error: BaseException) -> bool:
    """On a CPU and on MPS, torch raises a plain `RuntimeError`."""
    signs = "DefaultCPUAllocator", "MPS backend out of memory"
    is_plain = isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    return is_plain or isinstance(error, MemoryError | torch.OutOfMemoryError)
