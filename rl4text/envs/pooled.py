"""Environments shared out over supervised workers, which also do the scoring."""

import asyncio
import contextlib
import functools
import logging
import pickle
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium

from rl4text.envs.connections import LONG_WAIT, NotReady
from rl4text.envs.history import History, Started, env_of
from rl4text.envs.host import Host
from rl4text.envs.turns import Replaced, Rules, Task, TurnResult
from rl4text.errors import RunError, UsageError
from rl4text.rewards.base import Progress
from rl4text.rewards.scoring import Scorer
from rl4text.support.event_loop import on_caller, together
from rl4text.support.seeds import derive_seed
from rl4text.types import Completion, Score
from rl4text.workers.jobs import Failure, Interrupted, MethodCall, Service
from rl4text.workers.pool import Pool
from rl4text.workers.settings import WorkerSettings
from rl4text.workers.threads import default_workers

logger = logging.getLogger("rl4text")

MOST_REPLACEMENTS = 10
"""An episode that is lost more often than this fails."""
LOST_EPISODE = "An episode was lost, and a new one takes its place (%s)."
_LONGEST_PAUSE = 0.2
"""The most seconds between two tries to begin an episode that waits for a server."""
_NOTABLE_WAIT = 5.0
"""Seconds for which `def` calls must have kept a worker waiting before the user is told."""


@dataclass
class _Playing:
    """The episode that an environment is playing for a trainer."""

    task: Task
    seed: int
    now: Progress
    n_lost: int = 0
    is_suspect: bool = False
    """Whether it may have brought its worker down. It then takes its turns alone, so that the next time will tell."""
    player: asyncio.Task[Any] | None = None
    """Once the episode has begun, the task that plays it, which is done when the episode is over or abandoned."""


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
        build = functools.partial(Host, list(env_fns), self._histories, self._n_slots)
        self._hosts = Service(build, "The environment")
        self._scorers: dict[bytes, Scorer] = {}
        self._env_scorers: list[Scorer | None] | None = None
        self._playing: dict[int, _Playing] = {}
        self._blocked_seconds, self._began_at = defaultdict[int, float](float), 0.0
        self._said: set[str] = set()
        self._n_begun = 0

    def ask(self, method: str, items: Sequence[Any]) -> list[Any]:
        """Returns each item's answer from the `Host` of its environment. Any failure is raised."""
        return list(map(_raising, items, self._send(self.pool.map, MethodCall(method), items)))

    def step(self, actions: Sequence[int]) -> list[Any]:
        """Returns what `Host.step` does for each environment, or None if its episode was lost with its worker."""
        items, styles = list(enumerate(actions)), [self._histories[env].style for env in range(self.n_envs)]
        call = MethodCall("step", is_repeatable=all(style.is_repeatable for style in styles))
        timeout = self.timeout and self.timeout + max(style.tool_seconds for style in styles)
        results = self._send(self.pool.map, call, items, timeout=timeout)
        return [
            None if self._is_lost(result) else _raising(item, result)
            for item, result in zip(items, results, strict=True)
        ]

    def rules(self, eos_ids: Iterable[int], stop: Iterable[str]) -> Rules:
        return Rules.of_all(self.ask("rules", [(env, tuple(eos_ids), tuple(stop)) for env in range(self.n_envs)]))

    async def start(self, env: int, task: Task, seed: int, now: Progress) -> list[int] | Failure:
        self._playing[env], self._began_at = _Playing(task, seed, now), self._began_at or time.monotonic()
        return await self._start(env)

    async def play(self, env: int, tokens: Sequence[int]) -> TurnResult | Replaced | Failure:
        playing, style = self._playing[env], self._histories[env].style
        overlaps = style.on == "loop" and self.pool.n_workers > 0
        on = "main" if style.on == "loop" and not overlaps else style.on
        call = MethodCall("play_async" if overlaps else "play", on=on, is_repeatable=style.is_repeatable)
        timeout = self.timeout and self.timeout + style.tool_seconds
        [result] = await self._send(self.pool.submit, call, [(env, tokens)], timeout=timeout, alone=playing.is_suspect)
        if isinstance(result, TurnResult):
            self._note_blocking(env, result.blocked_seconds)
        if not self._is_lost(result) or playing.n_lost == MOST_REPLACEMENTS:
            return result
        playing.n_lost, playing.seed = playing.n_lost + 1, derive_seed(playing.seed, "replacement", 0)
        playing.is_suspect |= result.is_suspect
        prompt = await self._start(env)
        return prompt if isinstance(prompt, Failure) else Replaced(prompt)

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
            self._send(self.pool.map, MethodCall("close"), envs, timeout=2)
        self.pool.close()
        self._scorers.clear()
        self._env_scorers = None

    async def _start(self, env: int) -> list[int] | Failure:
        """Retries until the episode begins. The wait counts as a stall only while no other episode holds a session."""
        playing, style = self._playing[env], self._histories[env % self.n_envs].style
        call = MethodCall("start", on="side" if style.on == "side" else "main")
        playing.player, since, pause, stalled_seconds = None, time.monotonic(), 0.005, 0.0
        while True:
            item, n_begun = (env, playing.task, playing.seed, playing.now, stalled_seconds), self._n_begun
            [started] = await self._send(self.pool.submit, call, [item])
            if not isinstance(started, NotReady):
                break
            if started.args and time.monotonic() - since > LONG_WAIT:
                self._say_once(str(started))
            await asyncio.sleep(pause := min(1.5 * pause, _LONGEST_PAUSE))
            others_play = any(other.player and not other.player.done() for other in self._playing.values())
            stalled_seconds = 0 if others_play or n_begun != self._n_begun else stalled_seconds + pause
        if not isinstance(started, Started):
            return started
        playing.player, self._n_begun = asyncio.current_task(), self._n_begun + 1
        return started.prompt

    def _send(self, send: Callable[..., Any], call: MethodCall, items: Sequence[Any], **how: Any) -> Any:
        """Sends by the pool's `map` or `submit`. Each answer is noted at once, as the next may end its worker."""

        def remember(position: int, result: Any) -> None:
            env = env_of(items[position])
            self._histories[env].remember(call.method, items[position], result)
            pins = self.pool.pins[self._slot_of(env)]
            pins.add(env) if self._histories[env].episode is None else pins.discard(env)

        if call.method in ("assign", "call"):
            self._env_scorers = None
        slots = [self._slot_of(env_of(item)) for item in items]
        return send(self._hosts, call, items, slots=slots, on_result=remember, **{"timeout": self.timeout} | how)

    def _slot_of(self, env: int) -> int:
        return env % self.n_envs % self._n_slots

    def _is_lost(self, result: Any) -> bool:
        if isinstance(result, Interrupted):
            self._say_once(LOST_EPISODE, result.message)
        return isinstance(result, Interrupted)

    def _note_blocking(self, env: int, seconds: float) -> None:
        self._blocked_seconds[slot := self._slot_of(env)] += seconds
        is_long = self._blocked_seconds[slot] > max(_NOTABLE_WAIT, (time.monotonic() - self._began_at) / 2)
        if is_long and len(self._playing) > self._n_slots:
            self._say_once(
                "Most of the time goes to waiting for `def` tools or replies, which a worker runs one at a time. "
                "Write them as `async def`, or set env.tool_concurrency above 1 if the tools may run on threads."
            )

    def _say_once(self, message: str, *args: Any) -> None:
        if message not in self._said:
            self._said.add(message)
            logger.warning(message, *args)


def _raising(item: Any, result: Any) -> Any:
    if isinstance(result, Failure):
        where = f"Environment {env_of(item)} failed: " if result.kind is RunError else ""
        raise result.kind(where + result.message)
    return result


def _rows_by_scorer(scorers: Sequence[Scorer | None], envs: Sequence[int]) -> dict[Scorer, list[int]]:
    rows = defaultdict[Scorer, list[int]](list)
    for row, env in enumerate(envs):
        if (scorer := scorers[env]) is not None:
            rows[scorer].append(row)
    return rows
