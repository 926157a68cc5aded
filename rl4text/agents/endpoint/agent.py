"""The agent that serves the user's own: it opens a session for each episode, and has a worker run their code on it."""

import contextlib
import functools
import logging
from collections.abc import Hashable, Sequence

from rl4text.agents.base import Agent, AskForTurn, Coming, Episode
from rl4text.agents.endpoint.history import CallHistory, Encoders
from rl4text.agents.endpoint.host import AgentCall, AgentHost
from rl4text.agents.endpoint.server import Endpoint
from rl4text.agents.endpoint.session import MOST_REFUSALS, EpisodeSession
from rl4text.agents.endpoint.user_agent import UserAgent
from rl4text.agents.environment import ENVIRONMENT_FAILED
from rl4text.agents.trace import Trace
from rl4text.data.chats.by_default import as_text
from rl4text.data.chats.encoder import ChatEncoder
from rl4text.envs.pooled import LOST_EPISODE, MOST_REPLACEMENTS
from rl4text.envs.settings import EnvSettings
from rl4text.envs.turns import Rules
from rl4text.errors import UsageError
from rl4text.models.tokenizer import Vocabulary
from rl4text.rewards import extras
from rl4text.rewards.base import Progress, Reward
from rl4text.rewards.scoring import Scorer
from rl4text.support.seeds import derive_seed
from rl4text.support.settings import SettingError
from rl4text.types import Sample, Score
from rl4text.workers.jobs import Failure, Interrupted, MethodCall, Service
from rl4text.workers.pool import Pool

logger = logging.getLogger("rl4text")

_KILL_GRACE_SECONDS = 30
"""Seconds past `env.timeout` until a blocked worker is killed. It is generous, as other episodes die with it."""


class EndpointAgent(Agent):
    takes_turns = False

    def __init__(self, user: UserAgent, chats: ChatEncoder, reward: Reward, env: EnvSettings, n_workers: int) -> None:
        """Starts the endpoint and the workers, and loads the agent and the reward in them."""
        self._user, self._env, self._encoders = user, env, Encoders(chats)
        self._vocabulary = Vocabulary.of(chats.tokenizer).ending_on(self._encoders.with_a_tool.end_ids())
        self._has_lost_an_episode = False
        with contextlib.ExitStack() as stack:
            self._endpoint = stack.enter_context(contextlib.closing(Endpoint(env.endpoint_host)))
            pool = stack.enter_context(contextlib.closing(Pool(n_workers, env)))
            # The agent waits for the thread that trains, so it needs a worker even where the rewards have none.
            self._workers = pool if n_workers else stack.enter_context(contextlib.closing(Pool(1)))
            self._hosts = Service(
                functools.partial(AgentHost, user.source, self._endpoint.address, env.timeout), "The agent"
            )
            slots = range(self._workers.n_workers)
            self._workers.map(self._hosts, MethodCall("is_loaded"), slots, slots=slots)
            reward._bind(self._vocabulary)
            self._scorer = Scorer(pool, reward, env.timeout)
            self._scorer.load()
            if self._scorer.pays_per_token:
                raise SettingError(["env", "agent"], "{key} cannot have a reward with per_token. Score the episode.")
            self._closing = stack.pop_all()

    def rules(self, eos_ids: Sequence[int], stop: Sequence[str]) -> Rules:
        self._vocabulary = ending = self._vocabulary.ending_on(eos_ids, stop)
        limits = self._env.limits[1], self._env.max_turn_length or self._env.limits[1]
        return Rules(*limits, ending.eos_ids, ending.stop, converses=True, can_be_copied=True)

    def n_at_once(self, max_batch: int) -> int:
        """An evaluation runs no more agents at once than an iteration, as each may be a process."""
        return self._env.n_envs

    async def run(self, episode: Episode, sample: AskForTurn) -> Trace:
        assert episode.task.sample is not None
        is_suspect = False
        for _ in range(MOST_REPLACEMENTS + 1):
            history = CallHistory(self._encoders, self._vocabulary, self._env.limits[0])
            with self._endpoint.serving(session := EpisodeSession(episode, sample, history, self._env)) as key:
                [outcome] = await self._workers.submit(
                    self._hosts,
                    MethodCall("run", on="loop", is_repeatable=False, uses_threads=self._user.uses_threads),
                    [AgentCall(self._user.inputs(episode.task.sample), key)],
                    timeout=self._env.timeout + _KILL_GRACE_SECONDS,
                    slots=[episode.row % self._workers.n_workers],
                    alone=is_suspect,
                )
            if session.error is not None:
                raise session.error
            if not isinstance(outcome, Interrupted):
                break
            if not self._has_lost_an_episode:
                self._has_lost_an_episode = True
                logger.warning(LOST_EPISODE, outcome.message)
            episode.seed, is_suspect = derive_seed(episode.seed, "replacement", 0), is_suspect or outcome.is_suspect
        return _trace(as_text(episode.task.sample), session, outcome)

    async def score(self, completions: Coming, groups: Sequence[Hashable] | None, now: Progress) -> list[Score | None]:
        return await self._scorer.submit(completions, groups, now)

    def scorers(self) -> list[Scorer]:
        return [self._scorer]

    @property
    def pool(self) -> Pool:
        return self._scorer.pool

    def close(self) -> None:
        self._closing.close()


def _trace(sample: Sample, session: EpisodeSession, outcome: extras.Packed | Failure) -> Trace:
    """An agent that fails because a limit is in its way has no result, and is scored all the same."""
    history, problem, result = session.history, None, None
    if not isinstance(outcome, Failure):
        result = extras.unpack(outcome)["result"]
        problem = (
            None if history.calls else "The agent ended without an answer from the endpoint. Does it use base_url?"
        )
    elif outcome.kind is UsageError:
        raise UsageError(outcome.message)
    elif not session.is_cut:
        is_stopped = len(session.refusals) >= MOST_REFUSALS
        problem = f"{MOST_REFUSALS} of the agent's requests in a row were refused." if is_stopped else outcome.message
    if problem and session.refusals and session.refusals[0].message not in problem:
        problem += f"\nThe endpoint had refused a request: {session.refusals[0].message}"
    completion = history.completion(sample, result, is_cut=session.is_cut or problem is not None)
    score = Score(None, error=ENVIRONMENT_FAILED + problem) if problem else None
    return Trace(history.calls, completion, score)
