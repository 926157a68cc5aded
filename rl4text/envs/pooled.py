"""Environments shared out over supervised workers, which also do the scoring."""

import asyncio
import contextlib
import functools
import pickle
from collections import defaultdict
from collections.abc import Awaitable, Callable, Hashable, Iterable, Sequence
from typing import Any

import gymnasium

from rl4text.envs.history import History, env_of
from rl4text.envs.threads import ThreadedHost
from rl4text.envs.turns import Rules, Task, TurnResult
from rl4text.errors import RunError, UsageError
from rl4text.rewards.base import Progress
from rl4text.rewards.scoring import Scorer
from rl4text.support.event_loop import on_caller, together
from rl4text.types import Completion, Score
from rl4text.workers.jobs import Call, Failure, Service
from rl4text.workers.pool import Pool
from rl4text.workers.settings import WorkerSettings
from rl4text.workers.threads import default_workers


class PooledEnvironments:
    """Environment `i` lives in worker `i % n_workers`. A batch of completions is scored by whichever is free."""

    plays_unattended = True

    def __init__(
        self,
        env_fns: Sequence[Callable[[], gymnasium.Env]],
        n_workers: int | None,
        timeout: float | None,
        settings: WorkerSettings | None = None,
    ) -> None:
        if not env_fns:
            raise UsageError("There must be at least one environment.")
        self.n_envs, self.timeout = len(env_fns), timeout
        self.pool = Pool(min(self.n_envs, default_workers()) if n_workers is None else n_workers, settings)
        self._n_slots = max(1, self.pool.n_workers)
        self._histories = defaultdict[int, History](History)
        build = functools.partial(ThreadedHost, list(env_fns), self._histories, self._n_slots)
        self._hosts = Service(build, "The environment")
        self._scorers: dict[bytes, Scorer] = {}
        self._env_scorers: list[Scorer | None] | None = None

    def ask(self, method: str, items: Sequence[Any]) -> list[Any]:
        """Each item's answer from the `Host` of its environment. Any failure is raised."""
        results = self._send(self.pool.map, method, items)
        for item, result in zip(items, results, strict=True):
            if isinstance(result, Failure):
                where = f"Environment {env_of(item)} failed: " if result.kind is RunError else ""
                raise result.kind(where + result.message)
        return results

    def rules(self, eos_ids: Iterable[int], stop: Iterable[str]) -> Rules:
        return Rules.of_all(self.ask("rules", [(env, tuple(eos_ids), tuple(stop)) for env in range(self.n_envs)]))

    async def start(self, env: int, task: Task, seed: int, now: Progress) -> list[int] | Failure:
        return (await self._send(self.pool.submit, "start", [(env, task, seed, now)]))[0]

    async def play(self, env: int, tokens: Sequence[int]) -> TurnResult | Failure:
        return (await self._send(self.pool.submit, "play", [(env, tokens)]))[0]

    async def score(
        self,
        envs: Sequence[int],
        completions: Sequence[Awaitable[Completion | None]],
        groups: Sequence[Hashable] | None,
        now: Progress,
    ) -> list[Score | None]:
        async def score(scorer: Scorer, rows: list[int]) -> None:
            own = [asyncio.ensure_future(completions[row]) for row in rows]
            scores.update(
                zip(rows, await scorer.submit(own, groups and [groups[row] for row in rows], now), strict=True)
            )

        scores: dict[int, Score | None] = {}
        scorers = self._env_scorers or await on_caller(self.scorers)
        await together(*(score(*share) for share in _rows_by_scorer(scorers, envs).items()))
        for row, coming in enumerate(completions):
            if row not in scores and await coming is not None:
                raise UsageError("A wrapper took `score` out of the last info, where the trainer needs it.")
        return [scores.get(row) for row in range(len(completions))]

    def score_now(
        self, envs: Sequence[int], completions: Sequence[Completion], groups: Sequence[Hashable] | None
    ) -> list[Score]:
        scores: dict[int, Score] = {}
        for scorer, rows in _rows_by_scorer(self.scorers(), envs).items():
            own = scorer.score([completions[row] for row in rows], groups and [groups[row] for row in rows])
            scores.update(zip(rows, own, strict=True))
        return [scores[row] for row in range(len(envs))]

    def scorers(self) -> list[Scorer | None]:
        """Each environment's, or None where it scores by itself. Equal rewards have the same one."""
        if self._env_scorers is None:
            rewards = self.ask("pickled_reward", range(self.n_envs))
            for pickled in rewards:
                if pickled is not None and pickled not in self._scorers:
                    self._scorers[pickled] = Scorer.of(self.pool, pickle.loads(pickled), self.timeout)
            self._env_scorers = [self._scorers.get(pickled) for pickled in rewards]
        return self._env_scorers

    def close(self) -> None:
        holders = self.pool.holders(self._hosts)  # No worker is started only to be closed.
        envs = [env for env in range(self.n_envs) if env % self._n_slots in holders]
        with contextlib.suppress(RunError, UsageError):
            self._send(self.pool.map, "close", envs, timeout=2)
        self.pool.close()
        self._scorers.clear()
        self._env_scorers = None

    def _send(self, send: Callable[..., Any], method: str, items: Sequence[Any], timeout: float | None = None) -> Any:
        """By the pool's `map` or `submit`. Each answer is remembered as it comes, since the next may end its worker."""

        def remember(position: int, result: Any) -> None:
            self._histories[env_of(items[position])].remember(method, items[position], result)

        if method in ("assign", "call"):
            self._env_scorers = None
        call, slots = (
            Call("do", (method,), on="threads"),
            [env_of(item) % self.n_envs % self._n_slots for item in items],
        )
        return send(self._hosts, call, items, timeout=timeout or self.timeout, slots=slots, on_result=remember)


def _rows_by_scorer(scorers: Sequence[Scorer | None], envs: Sequence[int]) -> dict[Scorer, list[int]]:
    rows = defaultdict[Scorer, list[int]](list)
    for row, env in enumerate(envs):
        if (scorer := scorers[env]) is not None:
            rows[scorer].append(row)
    return rows
