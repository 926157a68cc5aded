"""Requests shared out over the servers that have the weights, while the others are tried again in the background."""

import asyncio
import itertools
import logging
import math
import time
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from rl4text.errors import RunError
from rl4text.sampling.vllm.client import Unavailable
from rl4text.sampling.vllm.server import Server
from rl4text.sampling.vllm.weights import Weights

logger = logging.getLogger("rl4text")

_SECONDS_A_TOKEN = 0.2
"""With `max_wait`, how long an answer may take before its request counts as dropped."""
_SECONDS_TO_INTERRUPT = 10


@dataclass(eq=False)
class _Member:
    server: Server
    providing: asyncio.Task[None] | None = None
    """Ends when the server has the weights, or is refused."""
    n_requests: int = 0
    problem: str | None = None
    """Why the last try at providing the weights failed."""
    failed_at: float = -math.inf

    @property
    def is_ready(self) -> bool:
        """It raises a refusal."""
        return self.providing is not None and self.providing.done() and self.providing.result() is None


class Balancer:
    """Its coroutines run on the event loop."""

    def __init__(self, servers: Sequence[Server], max_wait: float) -> None:
        self._members, self._max_wait = [_Member(server) for server in servers], max_wait
        self._homes: dict[Hashable, _Member] = {}

    async def provide(self, weights: Weights) -> None:
        """Waits for each server that answers, and for one at least."""
        self._weights, start = weights, time.monotonic()
        for member in self._members:
            member.server.is_interrupted = False
            self._start_providing(member)
        while waited_for := [member for member in self._members if not member.is_ready and not member.problem]:
            await _a_moment_for(waited_for)
        await self._ready(start + self._max_wait)

    async def withdraw(self) -> None:
        """After this, none of its servers reads the weights' folder."""
        for member in self._members:
            async with member.server.loading:
                if member.providing is not None and not member.providing.cancel():
                    member.providing.result()
                member.providing, member.server.is_interrupted = None, True

    async def interrupt(self) -> None:
        """After `withdraw`, has the servers answer each open request with its tokens so far.

        A request that stays open is discarded when its answer comes, as the server's label has changed by then.
        """

        async def interrupt(member: _Member) -> None:
            while member.n_requests and time.monotonic() < deadline:
                await member.server.abort_requests()  # Again and again, as a request may still be on its way.
                await asyncio.sleep(0.02)

        deadline = time.monotonic() + _SECONDS_TO_INTERRUPT
        await asyncio.gather(*map(interrupt, self._members))

    async def complete(self, body: dict[str, Any], episode: Hashable | None) -> dict[str, Any]:
        """An episode stays with one server, whose prefix cache has its earlier turns."""
        deadline, pauses, failed, tries = math.inf, _pauses(), None, 0
        while True:
            tries += 1
            ready = await self._ready(time.monotonic() + self._max_wait)
            home = self._homes.get(episode)
            member = min(ready, key=lambda one: (one is failed, one is not home, one.n_requests))
            if episode is not None:
                self._homes[episode] = member
            providing = member.providing
            member.n_requests += 1
            try:
                return await member.server.complete(body, self._max_wait + _SECONDS_A_TOKEN * body["max_tokens"])
            except Unavailable as error:
                if time.monotonic() > deadline and tries > 3:  # One try at a long turn may outlast `max_wait`.
                    raise self._given_up([(member, str(error))]) from None
            finally:
                member.n_requests -= 1
            deadline, failed = min(deadline, time.monotonic() + self._max_wait), member
            if member.providing is providing:
                self._start_providing(member)
            await asyncio.sleep(next(pauses))

    def release(self, episode: Hashable) -> None:
        self._homes.pop(episode, None)

    async def close(self) -> None:
        tasks = [member.providing for member in self._members if member.providing is not None]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await asyncio.gather(*(member.server.close() for member in self._members))

    async def _ready(self, deadline: float) -> list[_Member]:
        while not (ready := [member for member in self._members if member.is_ready]):
            if all(member.problem and member.failed_at > deadline for member in self._members):
                raise self._given_up([(member, str(member.problem)) for member in self._members])
            await _a_moment_for(self._members)
        return ready

    def _start_providing(self, member: _Member) -> None:
        async def provide(weights: Weights) -> None:
            server, is_known = member.server, member.problem is not None
            for tries, pause in enumerate(_pauses(), 1):
                try:
                    await server.provide(weights)
                except Unavailable as error:
                    member.failed_at = time.monotonic()
                    if tries > 2:  # A dropped request is no outage.
                        member.problem = str(error)
                    if tries == 3 and not is_known:
                        message = "Waiting for the vLLM server at %s (%s). Is it running? %s"
                        logger.warning(message, server.client.url, error, server.how_to_start)
                    await asyncio.sleep(pause)
                else:
                    member.problem = None
                    return

        member.providing = asyncio.create_task(provide(self._weights))

    def _given_up(self, problems: Sequence[tuple[_Member, str]]) -> RunError:
        found = "; ".join(f"{member.server.client.url} ({problem})" for member, problem in problems)
        waited = f"No answer from vLLM for {self._max_wait:g} s, which is sampling.max_wait"
        return RunError(f"{waited}: {found}. {problems[0][0].server.how_to_start}")


async def _a_moment_for(members: Sequence[_Member]) -> None:
    if tasks := [member.providing for member in members if member.providing is not None]:
        await asyncio.wait(tasks, timeout=0.2, return_when=asyncio.FIRST_COMPLETED)
    else:  # New weights are being written.
        await asyncio.sleep(0.02)


def _pauses() -> Iterator[float]:
    return itertools.chain([0.05, 0.1, 0.2, 0.5, 1], itertools.repeat(2))
