"""Scoring in a pool of workers: what each call sees, and what becomes of one that fails."""

import asyncio
import contextlib
import functools
import itertools
import math
import reprlib
from collections.abc import Awaitable, Hashable, Iterator, Sequence
from typing import Any

from rl4text.errors import RewardError, RunError, printable
from rl4text.rewards.base import Progress, Reward, Scope, failed, seed_of
from rl4text.rewards.loaded import LoadedReward, Traits, unpacked
from rl4text.rewards.mixture import Mixture
from rl4text.rewards.progress import of_this_call
from rl4text.support.event_loop import run, run_inline, together
from rl4text.types import Completion, Score
from rl4text.workers.jobs import Failure, MethodCall, Service
from rl4text.workers.pool import Pool

_BATCH_SHARE = 2 / 3
"""Of the timeout, after which a batch is split. One that hides a hang is then late by under twice the timeout."""

Groups = Sequence[Hashable] | None
"""A key for each completion, under the group algorithms."""
_Row = Completion | None | asyncio.Future[Completion | None]


class Scorer:
    """Scores with one reward in `pool`. The parts of a mixture go out separately, each with its own options."""

    def __init__(self, pool: Pool, reward: Reward, timeout: float | None) -> None:
        self.pool, self.reward, self.timeout = pool, reward, timeout
        self._service = Service(functools.partial(LoadedReward, reward), f"The reward {reward.name}")
        is_mixture = isinstance(reward, Mixture) and type(reward).__call__ is Mixture.__call__
        self._mixture = reward if isinstance(reward, Mixture) and is_mixture else None
        self.parts = [Scorer.of(pool, part.reward, timeout) for part in self._mixture._parts] if self._mixture else []
        self._known: Traits | None = None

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
            run(self._ask_traits(range(max(1, self.pool.n_workers))))

    def score(self, completions: Sequence[Completion], groups: Groups = None) -> list[Score]:
        """A score each, in order, and no exception for a call that fails."""
        scoring: Any = self.submit(completions, groups, of_this_call.get())
        return run_inline(scoring) if self._never_waits else run(scoring)

    async def submit(self, rows: Sequence[_Row], groups: Groups, now: Progress) -> list[Score | None]:
        """As `score`, but rows may be futures. A call starts when its own rows have come. None needs no score."""
        if self._mixture is not None:
            return await self._submit_parts(self._mixture, rows, groups, now)
        if not await _has_any(rows):
            return [None] * len(rows)
        traits = self._known or await self._ask_traits()
        scope = traits.scope if traits.scope != "auto" else "group" if groups else "completion"

        async def score(own: Sequence[range]) -> None:
            arrived = {row: one for span in own for row in span if (one := await _arrival(rows[row])) is not None}
            calls = [call for span in own if (call := [row for row in span if row in arrived])]
            if scope == "group" and not groups:
                calls = [list(call) for _, call in itertools.groupby(arrived, lambda row: arrived[row].sample.prompt)]
            shares = _dispatches(calls, groups, size) if (size := self.pool.settings.dispatch_size) and calls else None
            results = await self._score([[arrived[row] for row in call] for call in calls], scope, now, shares)
            for row, result in zip(itertools.chain(*calls), results, strict=True):
                scores[row] = result

        scores: list[Score | None] = [None] * len(rows)
        spans = _spans(len(rows), scope, groups, traits.batch_size)
        if not (self.pool.n_workers and any(map(asyncio.isfuture, rows))):
            await score(spans)  # With no workers, each call would hold up the sampling.
        elif size := self.pool.settings.dispatch_size:
            await together(*(score(spans[share.start : share.stop]) for share in _dispatches(spans, groups, size)))
        else:
            await together(*(score([span]) for span in spans))
        return scores

    def corpus(self, completions: Sequence[Completion]) -> Score:
        """The reward's figure for a whole evaluation. Its value is None where it has none, or failed."""
        timeout = self.traits.timeout or self.timeout
        timeout = timeout and timeout * math.ceil(len(completions) / self.traits.batch_size)
        (result,) = run(self._submit(MethodCall("corpus", (of_this_call.get(),)), [completions], timeout=timeout))
        return Score(None, error=result.message) if isinstance(result, Failure) else unpacked(result)

    @property
    def traits(self) -> Traits:
        """On the event loop, only once they are known."""
        return self._known or run(self._ask_traits())

    @property
    def pays_per_token(self) -> bool:
        return any(part.pays_per_token for part in self.parts) if self._mixture else self.traits.pays_per_token

    @property
    def _never_waits(self) -> bool:
        if self._mixture is not None:
            return all(part._never_waits for part in self.parts)
        return not self.pool.n_workers and self._known is not None and not self._known.concurrency

    @functools.cached_property
    def _in_flight(self) -> asyncio.Semaphore:
        return asyncio.Semaphore(self.traits.concurrency or 0)

    async def _ask_traits(self, slots: Sequence[int] | None = None) -> Traits:
        answers = await self._submit(MethodCall("traits"), slots or [None], slots=slots)
        for failure in filter(_failed, answers):
            raise RewardError(f"{self._service.name} cannot load: {failure.message}")
        self._known = answers[0]
        return answers[0]

    async def _submit_parts(
        self, mixture: Mixture, rows: Sequence[_Row], groups: Groups, now: Progress
    ) -> list[Score | None]:
        async def later(part: int, row: Awaitable[Completion | None]) -> Completion | None:
            return mixture._shown_to(part, await row)

        def shown_to(part: int, row: Any) -> _Row:
            if not asyncio.isfuture(row):
                return mixture._shown_to(part, row)
            pending.callback((task := asyncio.create_task(later(part, row))).cancel)
            return task

        with contextlib.ExitStack() as pending:
            views = [[shown_to(part, row) for row in rows] for part in range(len(self.parts))]
            submits = (one.submit(view, groups, now) for one, view in zip(self.parts, views, strict=True))
            by_part = await together(*submits)
        return [
            None if await _arrival(row) is None else mixture._total_of([scores[index] for scores in by_part])
            for index, row in enumerate(rows)
        ]

    async def _score(
        self, calls: Sequence[Sequence[Completion]], scope: Scope, now: Progress, shares: Iterator[range] | None
    ) -> list[Score]:
        """A failure is that of its whole group or iteration. A mere batch is scored again, a completion a call."""
        timeout, on_failure = self.traits.timeout or self.timeout, self.traits.on_failure
        splits = scope == "completion" and any(len(call) > 1 for call in calls)
        results = await self._send(calls, timeout and timeout * (_BATCH_SHARE if splits else 1), now, shares)
        again = [
            [one] for call, result in zip(calls, results, strict=True) if splits and _failed(result) for one in call
        ]
        retried = iter(await self._send(again, timeout, now, None))
        scores: list[Score] = []
        for call, result in zip(calls, results, strict=True):
            if _failed(result):
                for own in itertools.islice(retried, len(call)) if splits else [result] * len(call):
                    scores.append(Score(None, error=own.message) if _failed(own) else unpacked(own[0]))
            elif scope != "completion" and (error := next((error for _, _, error in result if error), None)):
                scores += [Score(None, error=error) for _ in call]
            else:
                scores += map(unpacked, result)
        if on_failure is None:
            return scores
        return [failed(score.error, on_failure, score.extras) if score.error else score for score in scores]

    async def _send(
        self,
        calls: Sequence[Sequence[Completion]],
        timeout: float | None,
        now: Progress,
        shares: Iterator[range] | None,
    ) -> list[Any]:
        """Each call's scores, or its `Failure`."""

        async def send_async(call: Sequence[Completion]) -> Any:
            async with self._in_flight:
                return (await self._submit(MethodCall("score_async", (now,), on="loop"), [call], timeout=timeout))[0]

        if not calls:
            return []
        if self.traits.concurrency:
            return await together(*map(send_async, calls))
        method = MethodCall("score", (now,), reseeds=seed_of(calls[0]) is not None)
        return await self._submit(method, calls, timeout=timeout, shares=shares)

    async def _submit(self, call: MethodCall, items: Sequence[Any], **how: Any) -> list[Any]:
        try:
            return await self.pool.submit(self._service, call, items, **how)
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


async def _arrival(row: _Row) -> Completion | None:
    return await row if isinstance(row, asyncio.Future) else row


async def _has_any(rows: Sequence[_Row]) -> bool:
    """Known at the first completion to arrive. A reward that gets none is not loaded."""
    if any(isinstance(row, Completion) for row in rows):
        return True
    for coming in asyncio.as_completed([row for row in rows if isinstance(row, asyncio.Future)]):
        if await coming is not None:
            return True
    return False


def _spans(count: int, scope: Scope, groups: Groups, batch_size: int) -> list[range]:
    """The rows that each call waits for. They depend neither on timing nor on the number of workers."""
    if scope == "completion":
        starts = list(range(0, count, batch_size))
    else:
        starts = [
            0,
            *(row for row in range(1, count) if scope == "group" and groups and groups[row - 1] != groups[row]),
        ]
    return list(itertools.starmap(range, itertools.pairwise([*starts, count])))


def _dispatches(calls: Sequence[Sequence[int]], groups: Groups, size: int) -> Iterator[range]:
    """The calls that go to a worker together: at most `size` rows, unless that would part a call or a group."""
    n_before = [0, *itertools.accumulate(map(len, calls))]
    cuts = [i for i in range(1, len(calls)) if not groups or groups[calls[i - 1][-1]] != groups[calls[i][0]]]
    start = 0
    for cut, following in itertools.pairwise([*cuts, len(calls)]):
        if n_before[following] - n_before[start] > size:
            yield range(start, cut)
            start = cut
    yield range(start, len(calls))
