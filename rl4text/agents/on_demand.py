"""An agent whose workers start when it is first used, and again after it has been closed."""

from collections.abc import Callable, Hashable, Sequence

from rl4text.agents.base import Agent, AskForTurn, Coming, Episode
from rl4text.agents.environment import EnvironmentAgent
from rl4text.agents.single_turn import SingleTurnAgent
from rl4text.agents.trace import Trace
from rl4text.envs.pooled import PooledEnvironments
from rl4text.envs.turns import Rules
from rl4text.rewards.base import Progress
from rl4text.rewards.scoring import Scorer
from rl4text.types import Score
from rl4text.workers.pool import Pool


class AgentOnDemand(Agent):
    def __init__(self, make_agent: Callable[[], Agent], make_environments: Callable[[], PooledEnvironments]) -> None:
        self._make_agent, self._make_environments = make_agent, make_environments
        self._started: list[Agent] = []
        self._endings: tuple[Sequence[int], Sequence[str]] = (), ()

    @property
    def current(self) -> Agent:
        if not self._started:
            self._started.append(self._make_agent())
        return self._started[-1]

    def environments(self) -> PooledEnvironments:
        """For SB3's callbacks. They may change the environments, so an agent that had none plays these from here on.

        The user's own agent, and those of several sources, go on playing and leave them idle.
        """
        plays_on = not isinstance(self.current, SingleTurnAgent)
        agent = next((agent for agent in self._started if isinstance(agent, EnvironmentAgent)), None)
        if agent is None:
            agent = EnvironmentAgent(self._make_environments())
            self._started.insert(0 if plays_on else len(self._started), agent)
            agent.rules(*self._endings)
        assert isinstance(agent.envs, PooledEnvironments)
        return agent.envs

    def rules(self, eos_ids: Sequence[int], stop: Sequence[str]) -> Rules:
        self._endings, self.takes_turns = (eos_ids, stop), self.current.takes_turns
        return self.current.rules(eos_ids, stop)

    def n_at_once(self, max_batch: int) -> int | None:
        return self.current.n_at_once(max_batch)

    async def run(self, episode: Episode, sample: AskForTurn) -> Trace:
        return await self.current.run(episode, sample)

    async def score(self, completions: Coming, groups: Sequence[Hashable] | None, now: Progress) -> list[Score | None]:
        return await self.current.score(completions, groups, now)

    def scorers(self) -> list[Scorer]:
        return self.current.scorers()

    @property
    def pool(self) -> Pool:
        return self.current.pool

    def close(self) -> None:
        while self._started:
            self._started.pop().close()
