"""Continuous batching: a row joins the batch once its prompt is in the KV cache, and leaves when its turn ends."""

import functools
from collections import deque
from collections.abc import Hashable, Iterator
from concurrent.futures import Future

import numpy as np

from rl4text.models.memory.out_of_memory import RowLimit, is_out_of_memory
from rl4text.sampling.backends.base import Backend, Prefill
from rl4text.sampling.rows import Row, Table
from rl4text.sampling.sampler import Request, SamplingParams, Turn, answer
from rl4text.sampling.slots import Prefixes, Slots

_HEADROOM = 32
"""A row joins only where every row has the slots for so many more tokens, or it would soon have to leave again."""

_PREFILL_KEYS = 2**19
"""The most keys that a pass of prefill attends to, as each layer gathers them. One row may have more."""

_Span = tuple[int, int, np.ndarray]
"""A row's place, and the position and ids of the tokens that it lacks in the cache."""


class Scheduler:
    def __init__(self, backend: Backend, limit: RowLimit) -> None:
        self.backend, self.limit = backend, limit
        self.waiting: deque[Row] = deque()
        self._cancelled: deque[Future[Turn]] = deque()
        """Any thread may add to these."""
        self.is_awake = False
        self._longest = 0
        """The most tokens that any row may reach."""
        self._peak_rows = 1
        """The most rows that have ever held slots at once."""
        self._has_retried = False
        """Whether memory has run out since the scheduler was last idle."""
        self._empty()

    @property
    def is_busy(self) -> bool:
        return bool(self.running or self.waiting)

    @property
    def is_draining(self) -> bool:
        return not self.waiting and 2 * len(self.running) <= self._most_rows

    def max_batch(self, params: SamplingParams) -> int:
        most = params.settings.max_batch or self.backend.limits.rows
        return min(most, self.limit.rows or most)

    def submit(self, request: Request, future: Future[Turn]) -> None:
        row = Row(request, future)
        future.add_done_callback(functools.partial(_note_cancellation, self._cancelled))
        self._longest = max(self._longest, len(request.prompt) + request.max_tokens)
        # A row that has a cache goes first, so that it ends and frees that before new ones fill the budget.
        add = self.waiting.appendleft if self.prefixes.has(request.episode) else self.waiting.append
        add(row)

    def release(self, episode: Hashable) -> None:
        self.prefixes.release(episode)

    def step(self, version: int) -> None:
        """Prefills the rows that can join, and decodes the batch's next tokens."""
        self._drop_cancelled()
        try:
            if not self.is_awake:
                self.backend.wake()
                self.is_awake = True
            self._prefill(self._admit(version))
            self._decode()
            self._has_retried &= self.is_busy
            return
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
        self._recover()  # Outside the handler, whose traceback holds the failed pass's tensors.

    def pause(self) -> None:
        """Frees the cache. Each row keeps its tokens, and is prefilled again when it next joins."""
        self.waiting.extendleft(self.running.remove(place)[0] for place in reversed(list(self.running.rows)))
        self._empty()
        if self.is_awake:
            self.is_awake = False
            self.backend.rest()

    def cancel(self) -> None:
        self.pause()
        while self.waiting:
            self.waiting.pop().future.cancel()
        self._cancelled.clear()
        self._longest, self._has_retried = 0, False

    def _empty(self) -> None:
        self.running, self.slots, self._most_rows = Table(), Slots(), 0
        self.prefixes = Prefixes(self.slots)

    def _drop_cancelled(self) -> None:
        if futures := {self._cancelled.pop() for _ in range(len(self._cancelled))}:
            self.waiting = deque(row for row in self.waiting if row.future not in futures)
            for place in [place for place, row in self.running.rows.items() if row.future in futures]:
                self.slots.let_go(self.running.remove(place)[1])

    def _admit(self, version: int) -> list[_Span]:
        """Moves waiting rows into the batch, in their order."""
        spans: list[_Span] = []
        headroom = int(np.minimum(self.running.room(self.running.places()), _HEADROOM).sum()) if self.waiting else 0
        while self.waiting and len(self.running) < (most := self.max_batch((row := self.waiting[0]).request.params)):
            ids = row.ids()
            cached = self.prefixes.find(ids[:-1])  # Decoding begins with the last token.
            n_missing, n_free = len(ids) - 1 - len(cached), most - len(self.running)
            if n_missing and not spans and n_free < min(len(self.waiting), self.backend.fewest_joining * most):
                break
            headroom += min(row.request.max_tokens - row.n_drawn, _HEADROOM)
            self.slots.hold(cached)
            if not self._make_room(n_missing + headroom, row.request.params):
                self.slots.let_go(cached)
                break
            slots, n_prompt = np.concatenate([cached, self.slots.take(n_missing)]), len(row.request.prompt) - 1
            row.versions[row.n_drawn] = version
            place = self.running.add(self.waiting.popleft(), ids, slots)
            if len(cached) < n_prompt:  # An episode's later prompts are kept too, for its calls in parallel.
                owner = row.request.episode if self.prefixes.has(row.request.episode) else None
                self.prefixes.keep(ids[:n_prompt], slots[:n_prompt], owner)
            if n_missing:
                spans.append((place, len(cached), ids[len(cached) : -1]))
        self._most_rows = max(self._most_rows, len(self.running))
        self._peak_rows = max(self._peak_rows, len(self.running) + self.prefixes.n_episodes)
        return spans

    def _prefill(self, spans: list[_Span]) -> None:
        for chunks in _passes(spans, self.backend.chunk, self.backend.prefill_tokens):
            places, starts, ids = zip(*chunks, strict=True)
            where = np.array(places), np.array(starts), np.array([len(chunk) for chunk in ids])
            self.backend.reserve(self.slots.size)
            self.backend.prefill(Prefill(np.concatenate(ids, dtype=np.int64), *where, self.running.slots_RL))

    def _decode(self) -> None:
        """Where the cache is full, the rows that joined last leave, and are prefilled again later."""
        while self.running and not self._make_room(int(self._counts(self.running.places()).sum()), self._params()):
            row, slots = self.running.remove(next(reversed(self.running.rows)))
            self.slots.let_go(slots)
            self.waiting.appendleft(row)
        for rule, places_B in self.running.by_rule():
            counts_B = self._counts(places_B)
            step = self.running.begin_step(rule, places_B, counts_B, self.slots.take(int(counts_B.sum())))
            self.backend.reserve(self.slots.size)
            for place in self.running.end_step(step, self.backend.decode(step)):
                self._finish(place)

    def _finish(self, place: int) -> None:
        row, slots = self.running.remove(place)
        if row.request.episode is not None:
            ids = row.ids()[:-1]
            self.prefixes.keep(ids, slots[: len(ids)], row.request.episode)
        self.slots.let_go(slots)
        answer(row.future, row.turn())

    def _counts(self, places_B: np.ndarray) -> np.ndarray:
        return np.minimum(self.running.room(places_B), self.backend.steps)

    def _params(self) -> SamplingParams:
        """The oldest row's."""
        return next(iter(self.running.rows.values())).request.params

    def _make_room(self, count: int, params: SamplingParams) -> bool:
        """Whether so many slots are free, after growing within the budget, and dropping what no row is using."""
        if self.slots.n_free < count:
            self.prefixes.drop_unused_prompts()
        if self.slots.n_free < count and (allowed := self._budget(params) + 1 - self.slots.size) > 0:
            self.slots.grow(min(allowed, max(self.slots.size, count - self.slots.n_free)))
        return self.slots.n_free >= count or any(self.slots.n_free >= count for _ in self.prefixes.evict())

    def _budget(self, params: SamplingParams) -> int:
        """In slots. One row always fits."""
        budget, given = self.max_batch(params) * self._longest, params.settings.max_cache_tokens
        if given is not None:
            budget = min(budget, given) if self.limit.rows else given
        elif self.backend.limits.slots is not None:
            budget = min(budget, self.backend.limits.slots)
        return max(budget, self._longest)

    def _recover(self) -> None:
        """After running out of memory, it tries again with an empty cache, and only then with half the rows.

        The largest batch so far is halved. The few rows that happen to be running say little about what fits.
        """
        self.pause()
        self.backend.forget_sizes()
        if self._has_retried:
            self.limit.halve(min([self._peak_rows, *(self.max_batch(row.request.params) for row in self.waiting)]))
        self._has_retried = True


def _note_cancellation(cancelled: deque[Future[Turn]], future: Future[Turn]) -> None:
    if future.cancelled():
        cancelled.append(future)


def _passes(spans: list[_Span], chunk: int, n_tokens: int) -> Iterator[list[_Span]]:
    """The spans in their order, cut to `chunk` tokens, with at most `n_tokens` in a pass."""
    chunks: list[_Span] = []
    tokens = keys = 0
    for place, start, ids in spans:
        for first in range(0, len(ids), chunk):
            part = ids[first : first + chunk]
            tokens, keys = tokens + len(part), keys + (end := start + first + len(part))
            if chunks and (tokens > n_tokens or keys > _PREFILL_KEYS):
                yield chunks
                chunks, tokens, keys = [], len(part), end
            chunks.append((place, start + first, part))
    if chunks:
        yield chunks
