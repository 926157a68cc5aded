"""From tasks to traces. Each episode is a coroutine, and the thread that waits for them runs the sampler."""

import asyncio
import copy
import math
import time
from array import array
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace

from torch import Tensor

from rl4text.agents.base import Agent, Coming, Episode
from rl4text.agents.trace import Trace
from rl4text.envs.turns import Task
from rl4text.models.settings import Sampling
from rl4text.models.tokenizer import Vocabulary
from rl4text.rewards.base import Progress, progress
from rl4text.sampling.sampler import Request, Sampler, SamplingParams, TopMask, Turn
from rl4text.support import event_loop
from rl4text.support.event_loop import on_caller, together
from rl4text.support.seeds import derive_seed
from rl4text.training.summary import Clock
from rl4text.types import Completion, Score

_SPARSE_BYTES = 17
"""What a sparse matrix of bytes takes for each that is not zero."""

_IDS: dict[int, int] = {}


@dataclass(eq=False)
class Round:
    """Episodes that were begun together. A group's are neighbours."""

    episodes: list[Episode]
    group_size: int
    now: Progress = field(default_factory=lambda: copy.copy(progress))
    traces: dict[int, Trace] = field(default_factory=dict)
    """By row, of the episodes that are over."""
    asked: set[int] = field(default_factory=set)
    """The episodes that have asked the sampler for a turn, or are over."""
    played_at: float = math.inf
    """When the last episode ended. What is waited for after that is the reward."""
    ended: Future[None] = field(default_factory=Future)

    @property
    def is_under_way(self) -> bool:
        """Whether every episode has begun to sample, so that what is left may happen during or after an update."""
        return self.ended.done() or len(self.asked) == len(self.episodes)

    @property
    def groups(self) -> list[list[Trace]]:
        firsts = range(0, len(self.episodes), self.group_size)
        return [[self.traces[first + member] for member in range(self.group_size)] for first in firsts]


class _Wave:
    """Episodes that take each turn together, so that the sampler's batches do not depend on timing."""

    def __init__(self, sampler: Sampler, n_playing: int) -> None:
        self._sampler, self._n_playing = sampler, n_playing
        self._requests: dict[int, Request] = {}
        self._ended: list[Episode] = []
        self._submitted = asyncio.Future[dict[int, Future[Turn]]]()

    async def submit(self, row: int, request: Request) -> Future[Turn]:
        self._requests[row], submitted = request, self._submitted
        await self._submit_if_all_wait()
        return (await submitted)[row]

    async def leave(self, episode: Episode | None) -> None:
        """An episode that is given has its cache released, but only between waves, or timing would decide what fits."""
        self._n_playing -= 1
        self._ended += [episode] if episode else []
        await self._submit_if_all_wait()

    async def _submit_if_all_wait(self) -> None:
        def release_and_submit() -> dict[int, Future[Turn]]:
            for episode in ended:
                self._sampler.release(episode)
            return {row: self._sampler.submit(request) for row, request in requests}

        if (self._requests or self._ended) and len(self._requests) == self._n_playing:
            requests, submitted = sorted(self._requests.items()), self._submitted
            ended = sorted(self._ended, key=lambda episode: episode.row)
            self._requests, self._ended, self._submitted = {}, [], asyncio.Future()
            submitted.set_result(await on_caller(release_and_submit))


class Collector:
    def __init__(self, agent: Agent, vocabulary: Vocabulary, sampler: Sampler, *, by_prompt: bool = False) -> None:
        """With `by_prompt`, a completion that comes in no group is scored as a group by itself."""
        self.agent, self.sampler, self.by_prompt = agent, sampler, by_prompt
        self.rules = agent.rules(sorted(vocabulary.eos_ids), vocabulary.stop)
        self._vocabulary = replace(vocabulary, eos_ids=self.rules.eos_ids, stop=self.rules.stop)
        self._caller = event_loop.Caller()
        self._rounds: list[Round] = []

    def params(self, settings: Sampling, mask: TopMask | None = None, n_top: int = 0) -> SamplingParams:
        """With turns that end where the agent ends them."""
        return SamplingParams(settings, self._vocabulary, mask, n_top)

    def start(self, tasks: Sequence[Task], group_size: int, params: SamplingParams, *, score: bool = True) -> Round:
        """Begins `group_size` episodes of each task. A task's seed decides its tokens."""
        round = Round([], group_size)
        for task in tasks:
            shared: dict[str, object] = {}
            for member in range(group_size):
                seed = derive_seed(task.seed, "member", member)
                round.episodes.append(Episode(task, seed, len(round.episodes), params, round.now, shared))
        # A round that overlaps another cannot repeat exactly, so it gains nothing from waves.
        needs_waves = not self.rules.converses or self.sampler.needs_waves
        in_waves = self.agent.takes_turns and needs_waves and not (self._rounds or self.rules.waits_to_start)
        n_at_once = self.agent.n_at_once(self.sampler.max_batch(params)) or len(round.episodes)
        round.ended = self._caller.spawn(self._play_round(round, max(1, n_at_once), in_waves, score))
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

    async def score(self, round: Round, completions: Coming) -> list[Score | None]:
        size = round.group_size
        groups = [row // size for row in range(len(completions))] if size > 1 or self.by_prompt else None
        return await self.agent.score(completions, groups, round.now)

    async def _play_round(self, round: Round, n_at_once: int, in_waves: bool, is_scored: bool) -> None:
        async def play(episode: Episode, wave: _Wave | None) -> None:
            trace = round.traces[episode.row] = await self._play(round, episode, wave)
            completions[episode.row].set_result(None if trace.score else trace.completion)

        async def play_when_free(episode: Episode) -> None:
            async with places:
                await play(episode, None)

        async def play_all() -> None:
            if not in_waves:
                await together(*map(play_when_free, round.episodes))
            for first in range(0, len(round.episodes) * in_waves, n_at_once):
                episodes = round.episodes[first : first + n_at_once]
                wave = _Wave(self.sampler, len(episodes))
                await together(*(play(episode, wave) for episode in episodes))
            round.played_at = time.perf_counter()

        async def score() -> None:
            scores = await self.score(round, completions) if is_scored else []
            for row, score in enumerate(scores):
                await completions[row]
                round.traces[row].score = score or round.traces[row].score

        completions = [asyncio.Future[Completion | None]() for _ in round.episodes]
        # An environment that cannot be copied has its own queue, in which an episode must not hold a place here.
        places = asyncio.Semaphore(n_at_once if self.rules.can_be_copied else len(completions))
        await together(play_all(), score())

    async def _play(self, round: Round, episode: Episode, wave: _Wave | None) -> Trace:
        async def sample(request: Request) -> Turn:
            future = await (wave.submit(episode.row, request) if wave else on_caller(self.sampler.submit, request))
            self._note_request(round, episode)
            return _compact(await asyncio.wrap_future(future))

        trace = await self.agent.run(episode, sample)
        completion = trace.completion
        completion.seed, completion.token_ids = derive_seed(episode.seed, "reward", 0), _shared(completion.token_ids)
        completion.episode_ids = completion.episode_ids and _shared(completion.episode_ids)
        self._note_request(round, episode)
        if wave:
            await wave.leave(episode if self.rules.converses else None)
        elif self.rules.converses:
            event_loop.tell_caller(self.sampler.release, episode)
        return trace

    def _note_request(self, round: Round, episode: Episode) -> None:
        if episode.row not in round.asked:
            round.asked.add(episode.row)
            if round.is_under_way:
                self._caller.wake()


def _compact(turn: Turn) -> Turn:
    """An array takes a tenth of a list's memory, and NLPO's mask is mostly zeros."""
    columns = {name: _sparse(column) if name == "allowed" else column for name, column in turn.columns.items()}
    return replace(turn, tokens=array("i", turn.tokens), columns=columns)


def _sparse(mask_TW: Tensor) -> Tensor:
    return mask_TW.to_sparse() if mask_TW.count_nonzero() * _SPARSE_BYTES < mask_TW.numel() else mask_TW


def _shared(ids: Sequence[int]) -> tuple[int, ...]:
    """With one object for each id. Otherwise each token has its own, of 32 bytes."""
    return tuple(map(_IDS.setdefault, ids, ids))
