"""Scoring in a pool of workers: what each call sees, and what becomes of one that fails."""

import functools
import itertools
import math
import reprlib
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from rl4text.errors import RewardError, RunError, UsageError, printable
from rl4text.rewards import extras
from rl4text.rewards.asynchronous import AsyncReward, Overdue
from rl4text.rewards.base import (
    Progress,
    Reward,
    Scope,
    as_score,
    as_scores,
    failed,
    fits_float32,
    out_of_range,
    progress,
    seed_of,
)
from rl4text.rewards.mixture import Mixture
from rl4text.support.seeds import reseed, seeded
from rl4text.support.values import as_text
from rl4text.types import Completion, Score
from rl4text.workers.jobs import Call, Failure, Result, Service, attempt
from rl4text.workers.pool import Pool

_BATCH_SHARE = 2 / 3
"""Of the timeout, after which a batch is split. One that hides a hang is then late by under twice the timeout."""

_ASYNC_GRACE = 0.5
"""Seconds that an async reward's worker gets to report its own time-outs, before it counts as hung."""

_Fields = tuple[float | None, extras.Packed, str | None]
"""A `Score` on its way back. As a tuple it pickles several times faster."""


@dataclass(frozen=True)
class _Traits:
    """How a reward wants to be called. For a lazy one, only a worker that has built it can say."""

    scope: Scope
    batch_size: int
    timeout: float | None
    on_failure: float | None
    concurrency: int | None
    """None unless the reward is async."""
    max_wait: float
    """Seconds for which an async call may go on retrying, apart from its timeout."""


class Scorer:
    """Scores with one reward in `pool`. The parts of a mixture go out separately, each with its own options."""

    def __init__(self, pool: Pool, reward: Reward, timeout: float | None) -> None:
        self.pool, self.reward, self.timeout = pool, reward, timeout
        self._service = Service(functools.partial(_LoadedReward, reward), f"The reward {reward.name}")
        is_mixture = isinstance(reward, Mixture) and type(reward).__call__ is Mixture.__call__
        self._mixture = reward if isinstance(reward, Mixture) and is_mixture else None
        self.parts = [Scorer.of(pool, part.reward, timeout) for part in self._mixture._parts] if self._mixture else []

    @classmethod
    def of(cls, pool: Pool, reward: Reward, timeout: float | None) -> "Scorer":
        """A `RewardPool` keeps to its own workers and deadlines."""
        own = getattr(reward, "_own_scorer", None)
        return own() if own else cls(pool, reward, timeout)

    def load(self) -> None:
        """Builds the reward in every worker now, so that one that cannot load says so before anything else starts."""
        for part in self.parts:
            part.load()
        if self._mixture is None:
            slots = range(max(1, self.pool.n_workers))
            self._ask_traits(slots, slots=slots)

    def score(self, completions: Sequence[Completion], groups: Sequence[Hashable] | None = None) -> list[Score]:
        """A score each, in order, and no exception for a call that fails. `groups` is given by group algorithms."""
        if (mixture := self._mixture) is not None:

            def score_part(part: int, rows: list[int]) -> list[Score]:
                own = [mixture._seeded_for(part, completions[row]) for row in rows]
                return self.parts[part].score(own, groups and [groups[row] for row in rows])

            return mixture._combine(completions, score_part)
        if not completions:
            return []
        traits = self._traits
        scope = traits.scope if traits.scope != "auto" else "group" if groups else "completion"
        timeout = traits.timeout or self.timeout
        # Without workers the calls reseed this process's generators, which must then go on where they were.
        with seeded(None if self.pool.n_workers else seed_of(completions)):
            if scope == "completion":
                scores = self._score_batches(completions, groups, timeout)
            else:
                scores = self._score_scopes(completions, _scopes(completions, scope, groups), timeout)
        if traits.on_failure is None:
            return scores
        return [failed(score.error, traits.on_failure, score.extras) if score.error else score for score in scores]

    def corpus(self, completions: Sequence[Completion]) -> Score:
        """The reward's figure for a whole evaluation. Its value is None where it has none, or failed."""
        (result,) = self._map(Call("corpus"), [completions], timeout=self._corpus_timeout(len(completions)))
        return Score(None, error=result.message) if isinstance(result, Failure) else _unpacked(result)

    def _corpus_timeout(self, count: int) -> float | None:
        timeout = self._traits.timeout or self.timeout
        return timeout and timeout * math.ceil(count / self._traits.batch_size)

    @functools.cached_property
    def _traits(self) -> _Traits:
        return self._ask_traits([None])

    def _ask_traits(self, items: Sequence[Any], **how: Any) -> _Traits:
        answers = self._map(Call("traits"), items, **how)
        for failure in filter(_failed, answers):
            raise RewardError(f"{self._service.name} cannot load: {failure.message}")
        return answers[0]

    def _score_batches(
        self, completions: Sequence[Completion], groups: Sequence[Hashable] | None, timeout: float | None
    ) -> list[Score]:
        """The batches do not depend on the number of workers. One that fails is scored again, a completion a call."""
        size = self._traits.batch_size
        if size == 1 or len(completions) == 1:
            return [scores[0] for scores in self._call([[completion] for completion in completions], timeout, groups)]
        batches = [completions[start : start + size] for start in range(0, len(completions), size)]
        results = self._send(batches, timeout and timeout * _BATCH_SHARE, groups)
        again = [[one] for batch, result in zip(batches, results, strict=True) if _failed(result) for one in batch]
        retried = (scores[0] for scores in self._call(again, timeout))
        return [
            score
            for batch, result in zip(batches, results, strict=True)
            for score in (itertools.islice(retried, len(batch)) if _failed(result) else result)
        ]

    def _score_scopes(
        self, completions: Sequence[Completion], scopes: list[list[int]], timeout: float | None
    ) -> list[Score]:
        by_row: dict[int, Score] = {}
        results = self._call([[completions[row] for row in rows] for rows in scopes], timeout)
        for rows, scores in zip(scopes, results, strict=True):
            error = next((score.error for score in scores if score.error), None)
            by_row.update(zip(rows, [Score(None, error=error) for _ in rows] if error else scores, strict=True))
        return [by_row[row] for row in range(len(completions))]

    def _call(
        self, calls: Sequence[Sequence[Completion]], timeout: float | None, groups: Sequence[Hashable] | None = None
    ) -> list[list[Score]]:
        return [
            [Score(None, error=result.message) for _ in call] if _failed(result) else result
            for call, result in zip(calls, self._send(calls, timeout, groups), strict=True)
        ]

    def _send(
        self, calls: Sequence[Sequence[Completion]], timeout: float | None, groups: Sequence[Hashable] | None
    ) -> list[Any]:
        """Each call's scores, or its `Failure`. `groups` has a key a completion, where calls may part a group."""
        concurrency, size = self._traits.concurrency, self.pool.settings.dispatch_size
        shares = _dispatches(calls, groups, size) if size else None
        if concurrency is None:
            results = self._map(Call("score", (progress,)), calls, timeout=timeout, shares=shares)
        else:
            lanes = max(1, min(self.pool.n_workers, concurrency))
            call = Call("overlap", (progress, concurrency // lanes, timeout), overlap=concurrency // lanes)
            if timeout and self._traits.max_wait:
                timeout += self._traits.max_wait + timeout  # The first try, the waiting, and the last try.
            results = self._map(call, calls, timeout=timeout and timeout + _ASYNC_GRACE, lanes=lanes, shares=shares)
        return [rows if _failed(rows) else [_unpacked(row) for row in rows] for rows in results]

    def _map(self, call: Call, items: Sequence[Any], **how: Any) -> list[Any]:
        try:
            return self.pool.map(self._service, call, items, **how)
        except RunError as error:
            raise RewardError(str(error)) from None


def explain(completion: Completion, score: Score) -> str:
    """A failure with the sample that caused it, safe to print."""
    brief = reprlib.Repr()
    brief.maxstring = brief.maxother = 400
    sample = completion.sample
    lines = [
        score.error or "It returned None, where a number is needed.",
        *([f"  sample: {sample.id!r}"] if sample.id is not None else []),
        f"  prompt: {brief.repr(sample.prompt_text)}",
        f"  completion: {brief.repr(completion.text)}",
        f"  ground truth: {brief.repr(sample.ground_truth)}",
    ]
    if "daemonic processes" in lines[0]:
        lines.append("SB3's own workers cannot start processes. Those of rl4text.TextVecEnv can.")
    return printable("\n".join(lines))


def number(completion: Completion, score: Score) -> float:
    """The score's value, for a `step`, which cannot do without one."""
    if score.value is None:
        raise RewardError(f"The reward failed. {explain(completion, score)}")
    return score.value


def _failed(result: Any) -> bool:
    return isinstance(result, Failure)


def _unpacked(fields: _Fields) -> Score:
    value, packed, error = fields
    return Score(value, extras=extras.unpack(packed), error=error)


def _scopes(completions: Sequence[Completion], scope: Scope, groups: Sequence[Hashable] | None) -> list[list[int]]:
    """The rows of each call. Where no groups are given, neighbours with the same prompt are one."""
    rows = range(len(completions))
    if scope == "iteration":
        return [list(rows)]
    keys: Sequence[Any] = groups or [completion.sample.prompt for completion in completions]
    return [list(group) for _, group in itertools.groupby(rows, keys.__getitem__)]


def _dispatches(calls: Sequence[Sequence[Completion]], groups: Sequence[Hashable] | None, size: int) -> Iterator[range]:
    """The calls that go to a worker together: at most `size` completions, unless that would part a call or a group."""
    rows = [0, *itertools.accumulate(map(len, calls))]
    cuts = [i for i in range(1, len(calls)) if not groups or groups[rows[i] - 1] != groups[rows[i]]]
    start = 0
    for cut, following in itertools.pairwise([*cuts, len(calls)]):
        if rows[following] - rows[start] > size:
            yield range(start, cut)
            start = cut
    yield range(start, len(calls))


class _LoadedReward:
    """The worker's side."""

    def __init__(self, reward: Reward, _slot: int) -> None:
        self.reward = reward._load()
        self._recipe = reward  # While it lives, equal lazy rewards in this worker share its model.
        for part in self.reward._parts if isinstance(self.reward, Mixture) else ():
            inner = part.reward._load()
            if inner.scope in ("group", "iteration") or inner.timeout or inner.on_failure is not None:
                raise UsageError(
                    f"The scope, timeout and on_failure of {inner.name} cannot act inside a mixture that a factory or "
                    "a subclass runs. Give the mixture itself, with the factory as its part."
                )

    def traits(self, _: Any) -> _Traits:
        reward = self.reward
        concurrency, max_wait = (reward.concurrency, reward._max_wait) if isinstance(reward, AsyncReward) else (None, 0)
        return _Traits(reward.scope, reward.batch_size, reward.timeout, reward.on_failure, concurrency, max_wait)

    def score(self, completions: Sequence[Completion], now: Progress) -> list[_Fields]:
        vars(progress).update(vars(now))
        reseed(seed_of(completions))
        return self._checked(self.reward(completions), len(completions))

    def overlap(
        self, calls: Sequence[Sequence[Completion]], now: Progress, concurrency: int, timeout: float | None
    ) -> Iterator[Result]:
        assert isinstance(self.reward, AsyncReward)
        vars(progress).update(vars(now))
        for position, future in self.reward._as_completed(calls, concurrency, timeout):
            result = attempt(future.result)
            if not future.cancelled() and isinstance(future.exception(), Overdue):
                result = Failure(str(future.exception()), lingers=True)
            yield position, result if _failed(result) else attempt(self._checked, result, len(calls[position]))

    def corpus(self, completions: Sequence[Completion]) -> _Fields:
        with seeded(seed_of(completions)):
            score = as_score(self.reward.corpus(completions), self.reward)
        return score.value, extras.pack(score.extras), score.error

    def _checked(self, results: Any, count: int) -> list[_Fields]:
        return [
            (score.value, extras.pack(score.extras), score.error and as_text(score.error))
            if score.value is None or fits_float32(score.value)
            else (None, extras.pack(score.extras), out_of_range(f"{self.reward.name} returned", score.value))
            for score in as_scores(results, count, self.reward)
        ]
