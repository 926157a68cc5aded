"""Requests while they are being answered. Shapes: R places in the batch, L a row's tokens, T those of its turn."""

import hashlib
from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np
import torch

from rl4text.data.encoding.images import arrays_of
from rl4text.models.decoding.layout import power_of_two
from rl4text.sampling.backends.base import Decode, Drawn
from rl4text.sampling.sampler import Request, Turn
from rl4text.sampling.slots import NO_STATE
from rl4text.sampling.tokens import DrawRule, check_finite, uniform_numbers


@dataclass(eq=False)
class BatchRow:
    request: Request
    future: Future[Turn]
    drawn: dict[str, np.ndarray] = field(default_factory=dict)
    """Its turn's tokens and their columns, as of when it last left the batch."""
    versions: dict[int, int] = field(default_factory=dict)
    """The version of the weights, by how many tokens it had each time that it joined the batch."""
    state: np.ndarray = field(default_factory=NO_STATE.copy)
    """The number of its recurrent state, while it is in the batch."""

    @property
    def n_drawn(self) -> int:
        return len(self.drawn.get("token", ()))

    def ids(self) -> np.ndarray:
        prompt = np.array(self.request.prompt, np.int32)
        return np.concatenate([prompt, self.drawn["token"]], dtype=np.int32) if self.drawn else prompt

    def key(self, ids: np.ndarray) -> np.ndarray:
        """Returns its ids as the cache knows them. All images have the same ids, so a digest takes their place."""
        for one in arrays_of(self.request.prompt):
            digest = hashlib.sha256(one.digest + ids[one.start : one.stop].tobytes()).digest()
            ids = ids.copy()
            ids[one.start : one.stop] = np.resize(np.frombuffer(digest, np.int32), one.stop - one.start) | -(2**31)
        return ids

    def turn(self) -> Turn:
        columns = {name: torch.from_numpy(column) for name, column in self.drawn.items() if name != "token"}
        return Turn.of_versions(self.drawn["token"].tolist(), columns, self.versions)


class Table:
    """The rows of the batch, in arrays, so that a step's work on the host hardly grows with their number.

    Between steps, a row has a slot for each of its tokens but the last.
    """

    def __init__(self) -> None:
        self.rows: dict[int, BatchRow] = {}
        """By place, in the order in which they joined."""
        self.slots_RL = np.zeros((0, 0), np.int32)
        self._uniform_RT = np.zeros((0, 0), np.float32)
        self._drawn_RT: dict[str, np.ndarray] = {}
        self._numbers = np.zeros((8, 0), np.int64)
        self._free: list[int] = []
        self._rules: dict[DrawRule, int] = {}
        self._with_stop_texts: set[int] = set()
        self._name_numbers()

    def __len__(self) -> int:
        return len(self.rows)

    def add(self, row: BatchRow, ids: np.ndarray, slots: np.ndarray, offset: int) -> int:
        """Returns its place. The model adds `offset` to the positions of its new tokens."""
        request, n_prompt = row.request, len(row.request.prompt)
        if not self._free:
            self._free = list(reversed(range(len(self), max(8, 2 * len(self)))))
            self._numbers = _at_least(self._numbers, 8, len(self) + len(self._free))
            self._name_numbers()
        place, n_places = self._free.pop(), self._numbers.shape[1]
        self.slots_RL = _at_least(self.slots_RL, n_places, max(128, n_prompt + request.max_tokens))
        self._uniform_RT = _at_least(self._uniform_RT, n_places, request.max_tokens)
        self.slots_RL[place, : len(slots)] = slots
        self._uniform_RT[place, : request.max_tokens] = uniform_numbers(request.max_tokens, request.seed).numpy()
        for name, column in row.drawn.items():
            self._column(name, column, len(column))[place, : len(column)] = column
        rule = self._rules.setdefault(DrawRule.of(request.params), len(self._rules))
        self._numbers[:, place] = (
            n_prompt,
            row.n_drawn,
            request.max_tokens,
            ids[-1],
            len(slots),
            rule,
            *row.state,
            offset,
        )
        if request.params.vocabulary.stop:
            self._with_stop_texts.add(place)
        self.rows[place] = row
        return place

    def remove(self, place: int) -> tuple[BatchRow, np.ndarray]:
        """The row with what it has drawn, and a view of all its slots."""
        row, n_drawn = self.rows.pop(place), self._n_drawn_R[place]
        if n_drawn:
            row.drawn = {name: column_RT[place, :n_drawn].copy() for name, column_RT in self._drawn_RT.items()}
        self._free.append(place)
        self._with_stop_texts.discard(place)
        return row, self.slots_RL[place, : self._n_slots_R[place]]

    def places(self) -> np.ndarray:
        return np.fromiter(self.rows, np.int64, len(self))

    def room(self, places_B: np.ndarray) -> np.ndarray:
        """B: how many more tokens each may get."""
        return self._limit_R[places_B] - self._n_drawn_R[places_B]

    def may_stop_an_episode_on_text(self) -> bool:
        return any(self.rows[place].request.episode is not None for place in self._with_stop_texts)

    def by_rule(self) -> list[tuple[DrawRule, np.ndarray]]:
        places_B = self.places()
        groups = ((rule, places_B[self._rule_R[places_B] == number]) for rule, number in self._rules.items())
        return [(rule, places) for rule, places in groups if len(places)]

    def begin_step(self, rule: DrawRule, places_B: np.ndarray, counts_B: np.ndarray, slots: np.ndarray) -> Decode:
        """The rows get these slots, for so many more tokens each."""
        n_drawn_B, n_prompt_B, steps_T1 = self._n_drawn_R[places_B], self._n_prompt_R[places_B], _upto(counts_B)
        positions_B = n_prompt_B + n_drawn_B - 1
        rows, steps = np.nonzero((steps_T1 < counts_B).T)
        self.slots_RL[places_B[rows], positions_B[rows] + steps] = slots
        self._n_slots_R[places_B] += counts_B
        uniform_TB = self._uniform_RT[places_B, n_drawn_B + np.minimum(steps_T1, counts_B - 1)]
        where = self._last_R[places_B], positions_B, places_B, counts_B, self.slots_RL, n_prompt_B - 1
        beside = self._state_R[places_B], self._offset_R[places_B]
        return Decode(*where, *beside, rule.min_new_tokens - n_drawn_B, uniform_TB, rule)

    def end_step(self, step: Decode, drawn: Drawn) -> list[int]:
        """Takes the tokens as far as each turn goes. Returns the places of the rows whose turns have ended."""
        places_B, tokens_TB, steps_T1 = step.rows_B, drawn["token"], _upto(step.counts_B)
        n_drawn_B = self._n_drawn_R[places_B]
        ends_TB = n_drawn_B + steps_T1 + 1 >= self._limit_R[places_B]
        for id in step.rule.eos_ids:
            ends_TB |= tokens_TB == id
        if self._with_stop_texts:
            self._mark_stop_texts(places_B, tokens_TB, ends_TB)
        has_ended_B = ends_TB.any(0)
        kept_B = np.where(has_ended_B, ends_TB.argmax(0) + 1, step.counts_B)
        steps, rows = np.nonzero(is_kept_TB := steps_T1 < kept_B)
        check_finite(drawn["logp"][is_kept_TB])
        targets, width = (places_B[rows], n_drawn_B[rows] + steps), (n_drawn_B + kept_B).max()
        for name, column_TB in drawn.items():
            self._column(name, column_TB[0], width)[targets] = column_TB[is_kept_TB]
        self._n_drawn_R[places_B] += kept_B
        self._last_R[places_B] = tokens_TB[kept_B - 1, np.arange(len(places_B))]
        return places_B[has_ended_B].tolist()

    def _mark_stop_texts(self, places_B: np.ndarray, tokens_TB: np.ndarray, ends_TB: np.ndarray) -> None:
        for column, (place, new) in enumerate(zip(places_B.tolist(), tokens_TB.T.tolist(), strict=True)):
            if place not in self._with_stop_texts:
                continue
            vocabulary, n_drawn = self.rows[place].request.params.vocabulary, self._n_drawn_R[place]
            reach = max(len(text.encode()) for text in vocabulary.stop)
            old = self._drawn_RT["token"][place, max(0, n_drawn - reach) : n_drawn].tolist() if n_drawn else []
            tail = vocabulary.decode(old + new)
            if any(text in tail for text in vocabulary.stop):  # Only then is each token's own text needed.
                ends_TB[:, column] |= [vocabulary.stops(old + new[:count]) for count in range(1, len(new) + 1)]

    def _column(self, name: str, like: np.ndarray, width: int) -> np.ndarray:
        """RT, and whatever dimensions follow the first of `like`."""
        column_RT = self._drawn_RT.get(name, np.zeros((0, 0, *like.shape[1:]), like.dtype))
        self._drawn_RT[name] = _at_least(column_RT, self._numbers.shape[1], width)
        return self._drawn_RT[name]

    def _name_numbers(self) -> None:
        self._n_prompt_R, self._n_drawn_R, self._limit_R, self._last_R = self._numbers[:4]
        self._n_slots_R, self._rule_R, self._state_R, self._offset_R = self._numbers[4:]


def _upto(counts_B: np.ndarray) -> np.ndarray:
    """T1: the numbers of the steps that any row makes."""
    return np.arange(counts_B.max())[:, None]


def _at_least(array: np.ndarray, n_rows: int, n_columns: int) -> np.ndarray:
    """Itself, or a larger copy. Its columns double, so that a growing row is seldom copied."""
    old_rows, old_columns, *rest = array.shape
    if old_rows >= n_rows and old_columns >= n_columns:
        return array
    grown = np.zeros((max(old_rows, n_rows), max(old_columns, power_of_two(int(n_columns))), *rest), array.dtype)
    grown[:old_rows, :old_columns] = array
    return grown
