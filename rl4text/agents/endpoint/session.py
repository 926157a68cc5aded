"""One episode at the endpoint: its limits, its calls in flight, and which of their turns the agent has seen."""

import asyncio
import contextvars
from collections import defaultdict
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Any

from rl4text.agents.base import AskForTurn, Episode
from rl4text.agents.endpoint.apis.common import CONTEXT_TOO_LONG, ChatAnswer, ChatRequest, Refusal
from rl4text.agents.endpoint.history import CallHistory, EncodedRequest
from rl4text.envs.settings import EnvSettings
from rl4text.sampling.sampler import Request, Turn
from rl4text.support.seeds import derive_seed

MOST_REFUSALS = 100
"""An agent is stopped once so many of its requests in a row have been refused."""

_EPISODE_OVER = "episode_over"

_Sampling = tuple[EncodedRequest, asyncio.Task[Turn]]


class EpisodeSession:
    """It is made in the episode's coroutine, and then used by the server's, on the same event loop."""

    def __init__(self, episode: Episode, sample: AskForTurn, history: CallHistory, env: EnvSettings) -> None:
        self.history, self._episode, self._sample, self._env = history, episode, sample, env
        self._context = contextvars.copy_context()  # It tells `sample` which thread runs the sampler.
        self._n_tokens_left, self._n_calls, self._n_waiting = env.limits[1], 0, 0
        self._tasks: set[asyncio.Task[Turn]] = set()
        self._unclaimed = defaultdict[bytes, list[_Sampling]](list)
        """By a request's digest, the turns whose clients have hung up. Only a retry of the request gets one."""
        self._sent: dict[bytes, ChatAnswer] = {}
        self._changed = asyncio.Event()
        self._has_met_a_limit = False
        self.refusals: list[Refusal] = []
        """Those since the last answer."""
        self.error: BaseException | None = None
        """The sampler's, which ends the run."""
        self.is_closed = False

    @property
    def is_cut(self) -> bool:
        """Whether a limit is in the agent's way, so that an error of the agent's is only the episode's end."""
        lacks_context = any(refusal.code == CONTEXT_TOO_LONG for refusal in self.refusals[-1:])
        return bool(self.history.calls) and (self._has_met_a_limit or lacks_context)

    async def answer(
        self, request: ChatRequest, digest: bytes, hung_up: asyncio.Future[Any], *, is_retry: bool
    ) -> ChatAnswer | None:
        """Returns None if the client hangs up first. A turn is recorded only if it is returned."""
        if self._unclaimed.get(digest):
            encoded, task = self._unclaimed[digest].pop(0)
        elif is_retry and digest in self._sent:  # The client gave up just as the answer left.
            return self._sent[digest]
        else:
            encoded, task = self._begin(request)
        self._note_waiting(+1)
        try:
            await asyncio.wait([task, hung_up], return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._note_waiting(-1)
        if hung_up.done():
            self._unclaimed[digest].append((encoded, task))
            return None
        if self.is_closed or task.cancelled() or task.exception():
            raise Refusal("The episode has ended.", _EPISODE_OVER)
        turn = task.result()
        turn.tokens = turn.tokens[: self._room_after(encoded)]  # Calls in parallel may have used some up.
        self._n_tokens_left -= _n_between_turns(encoded) + len(turn.tokens)
        answer = self._sent[digest] = self.history.add(encoded, turn)
        self._has_met_a_limit |= answer.is_cut and not self._n_tokens_left
        self.refusals.clear()
        return answer

    def note_refusal(self, refusal: Refusal) -> None:
        if not self.is_closed:
            self.refusals.append(refusal)
        if len(self.refusals) == MOST_REFUSALS:
            self.close()

    async def waiting(self) -> AsyncIterator[bool]:
        """Yields whether the agent is waiting for the model, whenever that changes, until the session is closed."""
        while not self.is_closed:
            self._changed.clear()
            yield self._n_waiting > 0
            await self._changed.wait()

    def close(self) -> None:
        self.is_closed = True
        self._changed.set()
        for task in self._tasks:
            task.cancel()

    def _begin(self, request: ChatRequest) -> _Sampling:
        if self._n_calls == (self._env.max_turns or self._env.limits[1]):
            raise self._limit_met("max_turns" if self._env.max_turns else "max_episode_length")
        encoded = self.history.encode(request)
        self.history.check_length(len(encoded.ids))
        room = min(filter(None, [self._room_after(encoded), request.max_tokens, self._env.max_turn_length]))
        params, seed = self._episode.params, derive_seed(self._episode.seed, "turn", self._n_calls)
        if request.stop:
            params = replace(params, vocabulary=params.vocabulary.ending_on(stop=request.stop))

        async def sample() -> Turn:
            return await self._sample(Request(encoded.ids, room, seed, params, self._episode))

        self._n_calls += 1
        self._tasks.add(task := asyncio.create_task(sample(), context=self._context.copy()))
        task.add_done_callback(self._note_end)
        return encoded, task

    def _room_after(self, encoded: EncodedRequest) -> int:
        if (room := self._n_tokens_left - _n_between_turns(encoded)) < 1:
            raise self._limit_met("max_episode_length")
        return room

    def _limit_met(self, key: str) -> Refusal:
        self._has_met_a_limit = True
        return Refusal(f"The episode has reached env.{key} ({getattr(self._env, key)}).", _EPISODE_OVER)

    def _note_waiting(self, change: int) -> None:
        self._n_waiting += change
        self._changed.set()

    def _note_end(self, task: asyncio.Task[Turn]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and task.exception():
            self.error = task.exception()
            self.close()


def _n_between_turns(encoded: EncodedRequest) -> int:
    """Counts the tokens that a request adds to the episode. The prompt that opens a conversation adds none."""
    return 0 if encoded.after is None else len(encoded.new_ids)
