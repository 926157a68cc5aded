"""The agent of a run whose data sources have environments or rewards of their own."""

import asyncio
import contextlib
import functools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

from rl4text.agents.base import Agent, AskForTurn, Coming, Episode
from rl4text.agents.trace import Trace
from rl4text.envs.turns import Rules
from rl4text.rewards.base import Progress
from rl4text.rewards.scoring import Scorer
from rl4text.support.event_loop import together
from rl4text.types import Completion, Sample, Score
from rl4text.workers.pool import Pool


class AgentBySource(Agent):
    """It hands each episode to the agent of its sample's source. The one under None takes all other sources."""

    def __init__(self, agents: Mapping[str | None, Agent]) -> None:
        self._agents, self._rules = agents, dict[Agent, Rules]()
        self.takes_turns = all(agent.takes_turns for agent in agents.values())

    def rules(self, eos_ids: Sequence[int], stop: Sequence[str]) -> Rules:
        self._rules = {agent: agent.rules(eos_ids, stop) for agent in self._agents.values()}
        each = list(self._rules.values())
        ends, longest = frozenset().union(*(one.eos_ids for one in each)), max(one.max_turn_length for one in each)
        return replace(Rules.of_all(each), eos_ids=ends, stop=tuple(stop), max_turn_length=longest)

    def n_at_once(self, max_batch: int) -> int | None:
        return min(filter(None, (agent.n_at_once(max_batch) for agent in self._agents.values())), default=None)

    async def run(self, episode: Episode, sample: AskForTurn) -> Trace:
        """A turn ends where its own environment ends it, and not where another's would."""
        rules = self._rules[agent := self._agent_of(episode.task.sample)]
        vocabulary = replace(episode.params.vocabulary, eos_ids=rules.eos_ids, stop=rules.stop)
        episode.params = replace(episode.params, vocabulary=vocabulary)
        trace = await agent.run(episode, sample)
        if (given := episode.task.sample) and trace.completion.sample.source != given.source:  # As a game makes one.
            trace.completion.sample = replace(trace.completion.sample, source=given.source)
        return trace

    async def score(self, completions: Coming, groups: Sequence[Hashable] | None, now: Progress) -> list[Score | None]:
        def hand_over(row: int, arrived: asyncio.Future[Completion | None]) -> None:
            completion = None if arrived.cancelled() else arrived.result()
            for agent, view in views.items():
                if not view[row].done():
                    view[row].set_result(
                        completion if completion and self._agent_of(completion.sample) is agent else None
                    )

        views = {agent: [asyncio.Future[Completion | None]() for _ in completions] for agent in self._agents.values()}
        for row, coming in enumerate(completions):
            coming.add_done_callback(functools.partial(hand_over, row))
        by_agent = await together(*(agent.score(view, groups, now) for agent, view in views.items()))
        return [next(filter(None, scores), None) for scores in zip(*by_agent, strict=True)]

    def scorers(self) -> list[Scorer]:
        return [scorer for agent in self._agents.values() for scorer in agent.scorers()]

    @property
    def pool(self) -> Pool:
        return next(iter(self._agents.values())).pool

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for agent in self._agents.values():
                stack.callback(agent.close)

    def _agent_of(self, sample: Sample | None) -> Agent:
        return self._agents.get(sample.source if sample else None) or self._agents[None]
