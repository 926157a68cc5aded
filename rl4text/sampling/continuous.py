"""Continuous batching: a row joins the batch once its prompt is in the KV cache, and leaves when its turn ends."""

import contextlib
from collections import deque
from collections.abc import Hashable, Iterator
from concurrent.futures import Future

import numpy as np

from rl4text.models.decoder import Decoder
from rl4text.models.inputs import upload
from rl4text.models.layout import Piece, power_of_two
from rl4text.models.memory import RowLimit, is_out_of_memory
from rl4text.models.model import Model
from rl4text.models.paged import KVCache
from rl4text.sampling.rows import Row, decode
from rl4text.sampling.sampler import Request, Turn, answer
from rl4text.sampling.slots import Context, Slots

CPU_CHUNK, DEVICE_CHUNK = 256, 1024
"""The most tokens of one row that a pass prefills."""

_CHUNKS_A_PASS = 4

_DEVICE_STEPS = 8
"""Off the CPU, so many tokens are decoded before the host looks at them."""

_HEADROOM = 32
"""A row joins only where every row has the slots for so many more tokens, or it would soon have to leave again."""


class ContinuousBatch:
    """For one set of weights, and one mask model or none."""

    def __init__(self, model: Model, mask_model: Model | None, limit: RowLimit) -> None:
        self.model, self.limit = model, limit
        self.waiting: deque[Row] = deque()
        self.running: list[Row] = []
        self._slots, self._on_cpu = Slots(), model.lm.device.type == "cpu"
        self._lms = [model.lm, mask_model.lm] if mask_model else [model.lm]
        self._decoders: list[Decoder] = []
        self._longest = 0
        """The most tokens that any row may reach."""

    @property
    def is_busy(self) -> bool:
        return bool(self.running or self.waiting)

    @property
    def rows(self) -> list[Row]:
        return [*self.running, *self.waiting]

    def submit(self, request: Request, future: Future[Turn]) -> None:
        ids, context = list(request.prompt), self._slots.idle.pop(request.episode, None)
        if context is not None and len(ids) >= len(context.ids) and ids[: len(context.ids)] == context.ids:
            context.ids = ids
        else:
            if context is not None:
                self._slots.truncate(context, 0)
            context = Context(ids, len(ids) - 1)
        self._longest = max(self._longest, len(ids) + request.max_tokens)
        # A row that has a cache goes first, so that it ends and frees that before new ones fill the budget.
        add = self.waiting.appendleft if len(context.slots) else self.waiting.append
        add(Row(request, future, context))

    def release(self, episode: Hashable) -> None:
        if (context := self._slots.idle.pop(episode, None)) is not None:
            self._slots.truncate(context, 0)

    def step(self, version: int) -> None:
        """A pass of prefill if a waiting row can join, and otherwise the batch's next tokens."""
        self._drop_cancelled()
        try:
            if not self._prefill() and self.running:
                self._decode(version)
            return
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
        self._start_over()  # Outside the handler, whose traceback holds the failed pass's tensors.

    def _drop_cancelled(self) -> None:
        for rows in self.running, self.waiting:
            for row in [row for row in rows if row.future.cancelled()]:
                self._slots.truncate(row.context, 0)
                rows.remove(row)

    def _prefill(self) -> bool:
        """Moves rows into the batch, in their order. Returns whether that took a pass."""
        chunk = CPU_CHUNK if self._on_cpu else DEVICE_CHUNK
        ids: list[int] = []
        pieces: list[Piece] = []
        while self.waiting and len(self.running) < self._max_batch(row := self.waiting[0]):
            context = row.context
            self._slots.find_prompt(context)
            headroom = sum(min(one.room, _HEADROOM) for one in (*self.running, row))
            if not self._make_room(context.n_missing + headroom, row):
                break
            while context.n_missing and len(ids) + min(chunk, context.n_missing) <= _CHUNKS_A_PASS * chunk:
                start, count = len(context.slots), min(chunk, context.n_missing)
                self._slots.extend(context, count)
                ids += context.ids[start : start + count]
                pieces.append(Piece(context.slots, count))
            if context.n_missing:
                break
            self._slots.offer_prompt(context)
            self.running.append(self.waiting.popleft())
        if pieces:
            exact = any(row.converses for row in self.rows)
            with self._passes() as decoders:
                for decoder in decoders:
                    decoder.prefill(upload(np.array(ids), decoder.device), pieces, exact=exact)
        return bool(pieces)

    def _decode(self, version: int) -> None:
        steps = 1 if self._on_cpu else min(_DEVICE_STEPS, max(row.room for row in self.running))
        widest = max(self.running, key=self._max_batch)
        while not self._make_room(sum(min(steps, row.room) for row in self.running), widest):
            self.waiting.appendleft(self.running.pop())
            self._slots.truncate(self.waiting[0].context, 0)
        rows = list(self.running)
        for row in rows:
            self._slots.extend(row.context, min(steps, row.room))
        padded = min(power_of_two(max(8, len(rows))), self._max_batch(widest))
        with self._passes() as decoders:
            drawn = decode(self.model, decoders, rows, len(rows) if self._on_cpu else padded, steps)
        for place, row in enumerate(rows):
            if row.append({name: column[place] for name, column in drawn.items()}):
                self._finish(row, version)

    def _finish(self, row: Row, version: int) -> None:
        self.running.remove(row)
        episode = row.request.episode
        self._slots.truncate(row.context, 0 if episode is None else len(row.context.ids) - 1)
        if episode is not None:
            self.release(episode)
            self._slots.idle[episode] = row.context
        answer(row.future, row.turn(version))

    @contextlib.contextmanager
    def _passes(self) -> Iterator[list[Decoder]]:
        self._decoders = self._decoders or [lm.decoder() for lm in self._lms]
        with contextlib.ExitStack() as stack:
            for decoder in self._decoders:
                decoder.cache.size = self._slots.size
                stack.enter_context(decoder.running())
            yield self._decoders

    def _max_batch(self, row: Row) -> int:
        most = row.request.params.settings.max_batch
        return min(most, self.limit.rows or most)

    def _make_room(self, count: int, row: Row) -> bool:
        """For `row`, at the cost of rows that are not in the batch. Those that will be needed last go first."""
        budget, given = self._max_batch(row) * self._longest, row.request.params.settings.max_cache_tokens
        if given is not None:
            budget = min(budget, given) if self.limit.rows else given
        budget = max(budget, self._longest)  # So that one row always fits.
        if self._slots.make_room(count, budget):
            return True
        for context in reversed([*(one.context for one in self.waiting if one is not row), *self._slots.idle.values()]):
            if len(context.slots):
                self._slots.truncate(context, 0)
                if self._slots.make_room(count, budget):
                    return True
        return False

    def _start_over(self) -> None:
        """With an empty cache and half the rows. Each keeps the tokens that it has."""
        holding = len(self.running) + len(self._slots.idle) + sum(len(row.context.slots) > 0 for row in self.waiting)
        self.limit.halve(min(max(1, holding), *map(self._max_batch, self.rows)))
        self.waiting, self.running, self._slots = deque(self.rows), [], Slots()
        for row in self.waiting:
            row.context = Context(row.context.ids, row.context.n_shared)
        for decoder in self._decoders:
            decoder.cache = KVCache(decoder.cache.dtype)
