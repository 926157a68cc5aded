"""Continuous batching: a row joins the batch once its prompt is in the KV cache, and leaves when its turn ends."""

import functools
from collections import deque
from collections.abc import Hashable
from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np

from rl4text.data.encoding.images import Pictured
from rl4text.models.decoding.layout import SCRATCH
from rl4text.models.forward.recurrent import EMPTY
from rl4text.models.memory.out_of_memory import RowLimit, is_out_of_memory
from rl4text.sampling.backends.base import Backend, Prefill
from rl4text.sampling.prefill import Missing, missing_parts, passes
from rl4text.sampling.rows import BatchRow, Table
from rl4text.sampling.sampler import Request, SamplingParams, Turn, answer
from rl4text.sampling.slots import NO_STATE, Found, Prefixes, Slots

_HEADROOM = 32
"""A row joins only where every row has the slots for so many more tokens, or it would soon have to leave again."""

_FEWEST_STATES = 4
"""A row that joins may need the state that it starts from, its own, and two that it leaves for other rows."""

_WORTH_A_STATE = 16
"""Where a row parts from a kept sequence so many tokens after the last known state, that state is kept too."""


@dataclass
class _Joining:
    """What the rows that have just joined need before they can decode."""

    missing: list[Missing] = field(default_factory=list)
    copies: list[tuple[int, int]] = field(default_factory=list)
    """After the prefill, a row that ends on a kept state gets a copy of it."""
    held: list[np.ndarray] = field(default_factory=list)
    """The kept states that those read and write."""


class Scheduler:
    def __init__(self, backend: Backend, limit: RowLimit) -> None:
        self.backend, self.limit = backend, limit
        self.waiting: deque[BatchRow] = deque()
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
        row = BatchRow(request, future)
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
        self.running, self.slots, self.states, self._most_rows = Table(), Slots(SCRATCH + 1), Slots(EMPTY + 1), 0
        self.prefixes = Prefixes(self.slots, self.states, is_recurrent=self.backend.state_cost > 0)

    def _drop_cancelled(self) -> None:
        if futures := {self._cancelled.pop() for _ in range(len(self._cancelled))}:
            self.waiting = deque(row for row in self.waiting if row.future not in futures)
            for place in [place for place, row in self.running.rows.items() if row.future in futures]:
                self._leave(place)

    def _leave(self, place: int, *, keeps_cache: bool = False) -> BatchRow:
        row, slots = self.running.remove(place)
        if keeps_cache:
            key = row.key(row.ids())[:-1]
            self.prefixes.keep(key, slots[: len(key)], row.state, row.request.episode)
        self.slots.let_go(slots)
        self.states.let_go(row.state)
        return row

    def _admit(self, version: int) -> _Joining:
        """Moves waiting rows into the batch, in their order."""
        joining = _Joining()
        headroom = int(np.minimum(self.running.room(self.running.places()), _HEADROOM).sum()) if self.waiting else 0
        while self.waiting and len(self.running) < (
            most := self._most_running((row := self.waiting[0]).request.params)
        ):
            key = row.key(ids := row.ids())
            found = self.prefixes.find(key[:-1])  # Decoding begins with the last token.
            n_missing, n_free = len(ids) - 1 - len(found.slots), most - len(self.running)
            if (
                n_missing
                and not joining.missing
                and n_free < min(len(self.waiting), self.backend.fewest_joining * most)
            ):
                break
            headroom += min(row.request.max_tokens - row.n_drawn, _HEADROOM)
            self.slots.hold(found.slots)
            self.states.hold(found.state)
            params, lengths = row.request.params, _lengths_to_keep(row, found)
            if not (self._make_room(n_missing + headroom, params) and self._free_states(1 + len(lengths), joining)):
                self.slots.let_go(found.slots)
                self.states.let_go(found.state)
                break
            row.versions[row.n_drawn] = version
            self._join(self.waiting.popleft(), ids, key, found, joining)
        self._most_rows = max(self._most_rows, len(self.running))
        self._peak_rows = max(self._peak_rows, len(self.running) + self.prefixes.n_episodes)
        return joining

    def _join(self, row: BatchRow, ids: np.ndarray, key: np.ndarray, found: Found, joining: _Joining) -> None:
        prompt, episode, start = row.request.prompt, row.request.episode, len(found.slots)
        slots = np.concatenate([found.slots, self.slots.take(len(ids) - 1 - start)])
        row.state, shifts = self._new_state(), self.backend.image_shifts(prompt)
        place, states = self.running.add(row, ids, slots, sum(shifts)), {}
        joining.held.append(found.state)
        for length in _lengths_to_keep(row, found):
            joining.held.append(state := self._new_state())
            # An episode's later prompts are kept too, for its calls in parallel.
            owner = episode if length == len(prompt) - 1 and self.prefixes.has(episode) else None
            self.prefixes.keep(key[:length], slots[:length], state, owner)
            if self.backend.state_cost:
                states[length] = int(state[0])
        whole = Missing(place, start, ids[start:-1], int(found.state[0]), int(row.state[0]), 0)
        parts = list(missing_parts(whole, prompt, states, shifts, self.backend.prefill_tokens))
        joining.missing += parts
        if (last := parts[-1].target if parts else whole.source) != whole.target:
            joining.copies.append((last, whole.target))

    def _prefill(self, joining: _Joining) -> None:
        self.backend.reserve(self.slots.size, self.states.size)
        for parts in passes(joining.missing, self.backend.chunk, self.backend.prefill_tokens):
            places, starts, ids, *others = zip(*parts, strict=True)
            columns = map(np.array, [places, starts, [len(part) for part in ids], *others])
            step = Prefill._make([np.concatenate(ids, dtype=np.int64), *columns, self.running.slots_RL])
            if isinstance(ids[0], Pictured):
                self.backend.prefill_images(ids[0], step)
            else:
                self.backend.prefill(step)
        if joining.copies:
            self.backend.copy_states(*np.array(joining.copies).T.copy())
        for state in joining.held:
            self.states.let_go(state)

    def _decode(self) -> None:
        """Where the cache is full, the rows that joined last leave, and are prefilled again later."""
        while self.running and not self._make_room(int(self._counts(self.running.places()).sum()), self._params()):
            self.waiting.appendleft(self._leave(next(reversed(self.running.rows))))
        for rule, places_B in self.running.by_rule():
            counts_B = self._counts(places_B)
            step = self.running.begin_step(rule, places_B, counts_B, self.slots.take(int(counts_B.sum())))
            self.backend.reserve(self.slots.size, self.states.size)
            for place in self.running.end_step(step, self.backend.decode(step)):
                self._finish(place)

    def _finish(self, place: int) -> None:
        row = self._leave(place, keeps_cache=self.running.rows[place].request.episode is not None)
        answer(row.future, row.turn())

    def _counts(self, places_B: np.ndarray) -> np.ndarray:
        """Only the host sees a stop text, and a recurrent state that has moved past one cannot be taken back."""
        is_watched = self.backend.state_cost and self.running.may_stop_an_episode_on_text()
        return np.minimum(self.running.room(places_B), 1 if is_watched else self.backend.steps)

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

    def _free_states(self, count: int, joining: _Joining) -> bool:
        """Whether the next waiting row can have so many recurrent states. It makes room as `_make_room` does."""
        states, params = self.states, self.waiting[0].request.params
        if not self.backend.state_cost or states.n_free >= count:
            return True
        if (allowed := self._most_states(params) + EMPTY + 1 - states.size) > 0:
            states.grow(min(allowed, max(states.size // 4, count)))
        if states.n_free < count:
            self.prefixes.drop_spare_states(row.request.episode for row in self.running.rows.values())
        # What the joining rows hold is free by the next step, so no waiting episode need lose its state for them.
        return states.n_free >= count or (
            not joining.held and any(states.n_free >= count for _ in self.prefixes.evict())
        )

    def _new_state(self) -> np.ndarray:
        return self.states.take(1) if self.backend.state_cost else NO_STATE

    def _most_running(self, params: SamplingParams) -> int:
        """Half of the recurrent states are left for the prompts and the waiting episodes."""
        most = self.max_batch(params)
        return min(most, self._most_states(params) // 2) if self.backend.state_cost else most

    def _most_states(self, params: SamplingParams) -> int:
        """They take at most half of the cache's memory, and none that slots have."""
        most = 2 * self.max_batch(params) + _FEWEST_STATES
        if (tokens := params.settings.max_cache_tokens or self.backend.limits.slots) is not None:
            most = min(most, min(tokens // 2, tokens + 1 - self.slots.size) // self.backend.state_cost)
        return max(most, _FEWEST_STATES)

    def _budget(self, params: SamplingParams) -> int:
        """Returns the most slots. One row always fits."""
        budget, given = self.max_batch(params) * self._longest, params.settings.max_cache_tokens
        in_states = self.backend.state_cost * (self.states.size - EMPTY - 1)
        if given is not None:
            budget = min(budget, given - in_states) if self.limit.rows else given - in_states
        elif self.backend.limits.slots is not None:
            budget = min(budget, self.backend.limits.slots - in_states)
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


def _lengths_to_keep(row: BatchRow, found: Found) -> list[int]:
    """Returns the lengths of the row's starts that other rows may want, and that the cache lacks."""
    start, fork = len(found.slots), found.n_common
    lengths = {len(row.request.prompt) - 1, *([fork] if fork >= start + _WORTH_A_STATE else [])}
    return sorted(length for length in lengths if length > start)
