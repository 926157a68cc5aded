"""What any agent is given, and what it must do."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from rl4text.agents.trace import Trace
from rl4text.envs.turns import Rules, Task
from rl4text.rewards.base import Progress
from rl4text.rewards.scoring import Scorer
from rl4text.sampling.sampler import Request, SamplingParams, Turn
from rl4text.types import Completion, Score
from rl4text.workers.pool import Pool

AskForTurn = Callable[[Request], Awaitable[Turn]]

Coming = Sequence[asyncio.Future[Completion | None]]
"""Each episode's completion, once it is over. It is None if it needs no score."""


@dataclass(eq=False)
class Episode:
    """One attempt at a task. It is also the key under which the sampler keeps its cache between turns."""

    task: Task
    seed: int
    row: int
    """Its place among the episodes that were begun together."""
    params: SamplingParams
    now: Progress
    shared: dict[str, Any] = field(default_factory=dict)
    """The episodes of a group all have this one dict."""


class Agent:
    """The coroutines run on the package's event loop, and the other methods on the thread that trains."""

    plays_unattended = True
    """Whether episodes may go on while the trainer, or a callback, does something else."""
    takes_turns = True
    """Whether an episode asks for one turn at a time, so that a wave of episodes can take each turn together."""

    def rules(self, eos_ids: Sequence[int], stop: Sequence[str]) -> Rules:
        """Ends turns on these too, and returns the rules that result. It is called before any episode."""
        raise NotImplementedError

    def n_at_once(self, max_batch: int) -> int | None:
        """The most episodes that are worth playing at once for a sampler with this batch, if there is a limit."""
        return None

    async def run(self, episode: Episode, sample: AskForTurn) -> Trace:
        """An error in the user's code fails the episode, and is then its trace's score."""
        raise NotImplementedError

    async def score(self, completions: Coming, groups: Sequence[Hashable] | None, now: Progress) -> list[Score | None]:
        """Scores each completion as soon as its reward's scope is complete."""
        raise NotImplementedError

    def scorers(self) -> list[Scorer]:
        """Those that `score` uses."""
        return []

    @property
    def pool(self) -> Pool:
        """Its workers, in which an evaluation's metrics run too."""
        raise NotImplementedError

    def close(self) -> None:
        """Ends its workers."""
