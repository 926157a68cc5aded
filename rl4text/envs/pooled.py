"""Environments shared out over supervised workers, which also do the scoring."""

import contextlib
import functools
import pickle
from collections import defaultdict
from collections.abc import Awaitable, Callable, Hashable, Iterable, Sequence
from typing import Any

import gymnasium

from rl4text.envs.host import History, Host, Reset
from rl4text.envs.turns import Rules, Task, TurnResult
from rl4text.errors import RunError, UsageError
from rl4text.rewards.base import Progress
from rl4text.rewards.progress import at_step
from rl4text.rewards.scoring import Scorer
from rl4text.support.event_loop import on_caller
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
        self._hosts = Service(functools.partial(Host, list(env_fns), self._histories, self._n_slots), "The environment")
        self._scorers: dict[bytes, Scorer] = {}
        self._pickled_rewards: list[bytes | None] | None = None

    def ask(self, method: str, items: Sequence[Any]) -> list[Any]:
        """Each item's answer from the `Host` of its environment. Any failure is raised."""
        results = self._try(method, items)
        for item, result in zip(items, results, strict=True):
            if isinstance(result, Failure):
                where = f"Environment {_env_of(item)} failed: " if result.kind is RunError else ""
                raise result.kind(where + result.message)
        return results

    def rules(self, eos_ids: Iterable[int], stop: Iterable[str]) -> Rules:
        return Rules.of_all(self.ask("rules", [(env, tuple(eos_ids), tuple(stop)) for env in range(self.n_envs)]))

    async def start(self, env: int, task: Task, seed: int, now: Progress) -> list[int] | Failure:
        return (await on_caller(self._try, "start", [(env, task, seed, now)]))[0]

    async def play(self, env: int, tokens: Sequence[int]) -> TurnResult | Failure:
        return (await on_caller(self._try, "play", [(env, tokens)]))[0]

    async def score(
        self,
        envs: Sequence[int],
        completions: Sequence[Awaitable[Completion | None]],
        groups: Sequence[Hashable] | None,
        now: Progress,
    ) -> list[Score | None]:
        ready = {row: one for row, coming in enumerate(completions) if (one := await coming) is not None}

        def score() -> list[Score]:
            with at_step(now.step, now.max_steps, now.steps_per_epoch):
                own = [envs[row] for row in ready], list(ready.values()), groups and [groups[row] for row in ready]
                return self.score_now(*own)

        scores = dict(zip(ready, await on_caller(score), strict=True))
        return [scores.get(row) for row in range(len(completions))]

    def score_now(
        self, envs: Sequence[int], completions: Sequence[Completion], groups: Sequence[Hashable] | None
    ) -> list[Score]:
        scorers = self.scorers()
        scores: dict[int, Score] = {}
        for scorer in dict.fromkeys(scorers[env] for env in envs):
            assert scorer is not None
            rows = [row for row, env in enumerate(envs) if scorers[env] is scorer]
            own = scorer.score([completions[row] for row in rows], groups and [groups[row] for row in rows])
            scores.update(zip(rows, own, strict=True))
        return [scores[row] for row in range(len(envs))]

    def scorers(self) -> list[Scorer | None]:
        """Each environment's, or None where it scores by itself. Equal rewards have the same one."""
        if self._pickled_rewards is None:
            self._pickled_rewards = self.ask("pickled_reward", range(self.n_envs))
        for pickled in self._pickled_rewards:
            if pickled is not None and pickled not in self._scorers:
                self._scorers[pickled] = Scorer.of(self.pool, pickle.loads(pickled), self.timeout)
        return [None if pickled is None else self._scorers[pickled] for pickled in self._pickled_rewards]

    def close(self) -> None:
        holders = self.pool.holders(self._hosts)  # No worker is started only to be closed.
        envs = [env for env in range(self.n_envs) if env % self._n_slots in holders]
        with contextlib.suppress(RunError, UsageError):
            self.pool.map(self._hosts, Call("close"), envs, timeout=2, slots=[env % self._n_slots for env in envs])
        self.pool.close()
        self._scorers.clear()

    def _try(self, method: str, items: Sequence[Any]) -> list[Any]:
        """Each answer is remembered as it comes, since the next item may end its worker."""

        def remember(position: int, result: Any) -> None:
            self._remember(self._histories[_env_of(items[position])], method, items[position], result)

        if method in ("assign", "call"):
            self._pickled_rewards = None
        slots = [_env_of(item) % self.n_envs % self._n_slots for item in items]
        return self.pool.map(self._hosts, Call(method), items, timeout=self.timeout, slots=slots, on_result=remember)

    @staticmethod
    def _remember(history: History, method: str, item: Any, result: Any) -> None:
        match method, result:
            case "start" | "play", Failure():
                history.episode = []
            case _, Failure():
                pass
            case "rules", _:
                history.settings[method] = method, item
            case "assign", _:
                history.settings[f"attribute {item[1]}"] = method, item
            case "start", _:
                history.episode = [(method, item)]
            case ("reset", Reset() as reset) | ("step", (*_, Reset() as reset)):
                history.episode = [("reset", reset.again)]
            case "step", _:
                history.episode.append((method, item))
            case "play", TurnResult(info=None, answers=answers):
                history.episode += [("recall", (item[0], answers)), (method, item)]
            case "play", _:
                history.episode = []


def _env_of(item: Any) -> int:
    return item if isinstance(item, int) else item[0]
