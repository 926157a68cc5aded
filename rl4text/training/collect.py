"""From tasks to rollouts. Each episode is a coroutine, and the thread that waits for them runs the sampler."""

import asyncio
import contextlib
import copy
import itertools
import math
import time
from array import array
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any

from rl4text.data.images import Pictured
from rl4text.envs.episode import Episode
from rl4text.envs.turns import Environments, Task
from rl4text.errors import UsageError
from rl4text.models.model import Policy
from rl4text.models.settings import Sampling
from rl4text.rewards.base import Progress, progress
from rl4text.sampling.sampler import Sampler, SamplingParams, TopMask
from rl4text.support import event_loop
from rl4text.support.event_loop import on_caller, together
from rl4text.support.seeds import derive_seed
from rl4text.training.summary import Clock
from rl4text.types import Completion, Score
from rl4text.workers.jobs import Failure

_Coming = Sequence[asyncio.Future[Completion | None]]
"""Each episode's completion, once it is over. It is None if it needs no score."""


@dataclass(eq=False)
class Round:
    """Episodes that were begun together. A group's are neighbours."""

    episodes: list[Episode]
    group_size: int
    envs: range
    """The environments that its episodes are played in, in turn."""
    in_waves: bool
    """Whether they take each turn together."""
    now: Progress = field(default_factory=lambda: copy.copy(progress))
    played_at: float = math.inf
    """When the last episode ended. What is waited for after that is the reward."""
    ended: Future[None] = field(default_factory=Future)
    arrays: dict[int, Any] = field(default_factory=dict)
    """By group, what the processor made of the prompt's images."""
    asked: set[int] = field(default_factory=set)
    """The episodes that have asked the sampler for a turn, or are over."""

    @property
    def is_under_way(self) -> bool:
        """Whether every episode has begun to sample, so that what is left may happen during or after an update."""
        return self.ended.done() or len(self.asked) == len(self.episodes)

    def env_of(self, row: int) -> int:
        return self.envs[row % len(self.envs)]

    def finish(self, scores: Sequence[Score | None]) -> None:
        environment_pays = any(episode.was_paid for episode in self.episodes)
        for episode, score in zip(self.episodes, scores, strict=True):
            episode.finish(score, environment_pays=environment_pays)


class Collector:
    def __init__(self, envs: Environments, policy: Policy, sampler: Sampler) -> None:
        self.envs, self.policy, self.sampler = envs, policy, sampler
        self.rules = envs.rules(policy.vocabulary.eos_ids, policy.sampling.stop)
        self._caller = event_loop.Caller()
        self._rounds: list[Round] = []
        self._in_use = defaultdict[int, asyncio.Lock](asyncio.Lock)

    def params(self, settings: Sampling, mask: TopMask | None = None) -> SamplingParams:
        """With turns that end where the environments end them."""
        vocabulary = replace(self.policy.vocabulary, eos_ids=self.rules.eos_ids, stop=self.rules.stop)
        return SamplingParams(settings, vocabulary, mask)

    def start(self, tasks: Sequence[Task], group_size: int, params: SamplingParams, *, score: bool = True) -> Round:
        """Begins `group_size` episodes of each task. A task's seed decides its tokens."""
        limit = self.rules.max_episode_length
        episodes = [Episode(task, member, params, limit) for task in tasks for member in range(group_size)]
        # A round that overlaps another cannot repeat exactly. Its episodes start as soon as an environment is free.
        in_waves = (not self.rules.converses or self.sampler.needs_waves) and not self._rounds
        round = Round(episodes, group_size, self._envs_for(len(episodes), params), in_waves)
        round.ended = self._caller.spawn(self._play_round(round, score))
        self._rounds.append(round)
        return round

    def wait(self, round: Round, clock: Clock) -> None:
        """Samples until the round has ended, and any later one is under way. Then the weights are free to change.

        A later round's longest turns may be left unfinished. They go on when the next round's fill the batch.
        """

        def is_waiting() -> bool:
            if round.ended.done() and round.ended.exception():
                return False
            if not (round.ended.done() and all(one.is_under_way for one in self._rounds)):
                return True
            return self.sampler.is_busy and not self.sampler.is_draining

        try:
            while is_waiting():
                if has_sampled := self.sampler.is_busy:
                    with clock("sample"):
                        self.sampler.step()
                start = time.perf_counter()
                self._caller.serve(wait=not has_sampled)
                seconds, for_env = time.perf_counter() - start, max(0, round.played_at - start)
                clock.add(env=min(seconds, for_env), reward=max(0, seconds - for_env))
            self._rounds.remove(round)
            round.ended.result()
        except BaseException:
            self.sampler.rest()
            raise
        with clock("sample"):
            self.sampler.pause()

    def close(self) -> None:
        """Gives up the episodes that are not over."""
        self._caller.cancel()
        self.sampler.rest()

    async def score(self, round: Round, completions: _Coming) -> list[Score | None]:
        rows, size = range(len(completions)), round.group_size
        envs, groups = [row % self.envs.n_envs for row in rows], [row // size for row in rows] if size > 1 else None
        return await self.envs.score(envs, completions, groups, round.now)

    def _envs_for(self, n_episodes: int, params: SamplingParams) -> range:
        """Where environments can be copied, a round has its own, so that it need not wait for an earlier round's."""
        if not self.rules.can_be_copied:
            return range(self.envs.n_envs)
        # Single turns come in waves, each of which ends with a batch that is not full.
        most = max(self.envs.n_envs, self.sampler.max_batch(params) * (1 if self.rules.converses else 4))
        first, count = 0, max(1, min(most, n_episodes))
        for taken in sorted((round.envs for round in self._rounds), key=min):
            if first + count > taken.start:
                first = max(first, taken.stop)
        return range(first, first + count)

    async def _play_round(self, round: Round, is_scored: bool) -> None:
        async def play() -> None:
            await (self._play_in_waves if round.in_waves else self._play_apart)(round, completions)
            round.played_at = time.perf_counter()

        async def score() -> None:
            if is_scored:
                round.finish(await self.score(round, completions))

        completions = [asyncio.Future[Completion | None]() for _ in round.episodes]
        await together(play(), score())

    async def _play_apart(self, round: Round, completions: _Coming) -> None:
        """Each episode at its own pace, from when its environment is free."""

        async def play(row: int) -> None:
            async with self._in_use[round.env_of(row)]:
                await self._begin(round, row)
                while not completions[row].done():
                    await self._play_turn(round, completions, row)

        await together(*map(play, range(len(completions))))

    async def _play_in_waves(self, round: Round, completions: _Coming) -> None:
        """The sampler gets a wave's requests at once, so that its batches do not depend on timing."""
        rows, size = range(len(completions)), len(round.envs)
        async with contextlib.AsyncExitStack() as in_use:
            for env in round.envs:  # A later round waits for them.
                await in_use.enter_async_context(self._in_use[env])
            for wave in (rows[first : first + size] for first in rows[::size]):
                await together(*map(self._begin, itertools.repeat(round), wave))
                while playing := [row for row in wave if not completions[row].done()]:
                    await together(*(self._play_turn(round, completions, row) for row in playing))

    async def _begin(self, round: Round, row: int) -> None:
        """Pixels stay out of the workers, and a group's rows have the same ones, to compute once."""
        episode, group = round.episodes[row], row // round.group_size
        task, seed = episode.task, derive_seed(episode.seed, "environment", 0)
        bare = replace(task, prompt_ids=task.prompt_ids and list(task.prompt_ids))
        prompt = await self.envs.start(round.env_of(row), bare, seed, round.now)
        if not isinstance(prompt, Failure):
            if isinstance(source := task.prompt_ids or prompt, Pictured):
                prompt = Pictured(prompt, round.arrays.setdefault(group, source.arrays))
            members = round.episodes[group * round.group_size : (group + 1) * round.group_size]
            if (shared := next((other.prompt for other in members if other.prompt), prompt)) != prompt:
                raise UsageError(
                    "One seed gave a group different prompts. The environment must draw only from its rng, or from "
                    "random or np.random, and not from a counter, the clock or a generator of its own."
                )
            prompt = shared
        episode.begin(prompt)

    async def _play_turn(self, round: Round, completions: _Coming, row: int) -> None:
        """After an episode's last, its completion is handed on."""
        episode = round.episodes[row]
        if not episode.is_over:
            request = episode.request(self.rules.max_turn_length, continues=self.rules.converses)
            future = await on_caller(self.sampler.submit, request)
            round.asked.add(row)
            if round.is_under_way:
                self._caller.wake()
            turn = await asyncio.wrap_future(future)
            turn = replace(turn, tokens=array("i", turn.tokens))  # A tenth of a list's memory, while it waits.
            episode.extend(turn, await self.envs.play(round.env_of(row), turn.tokens))
        if episode.is_over:
            round.asked.add(row)
            event_loop.tell_caller(self.sampler.release, episode)
            completions[row].set_result(episode.info["completion"] if episode.needs_score else None)
