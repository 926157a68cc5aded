"""The agent that plays a `TextGenEnv`: a turn and then the environment's answer, until the episode ends."""

import asyncio
import contextlib
from array import array
from collections import defaultdict
from collections.abc import AsyncIterator, Hashable, Sequence
from dataclasses import replace

import numpy as np

from rl4text.agents.base import Agent, AskForTurn, Coming, Episode
from rl4text.agents.trace import Call, Trace, prompt_of
from rl4text.data.chats.by_default import as_text
from rl4text.data.encoding.images import Pictured
from rl4text.envs.pooled import PooledEnvironments
from rl4text.envs.turns import Environments, Replaced, Rules
from rl4text.errors import RunError, UsageError
from rl4text.rewards.base import Progress
from rl4text.rewards.scoring import Scorer
from rl4text.sampling.sampler import Request
from rl4text.support.seeds import derive_seed
from rl4text.types import Completion, Sample, Score
from rl4text.workers.jobs import Failure
from rl4text.workers.pool import Pool

ENVIRONMENT_FAILED = "The environment failed: "


class EnvironmentAgent(Agent):
    def __init__(self, envs: Environments) -> None:
        self.envs, self.plays_unattended = envs, envs.plays_unattended
        self._locks = defaultdict[int, asyncio.Lock](asyncio.Lock)

    def rules(self, eos_ids: Sequence[int], stop: Sequence[str]) -> Rules:
        self._rules = self.envs.rules(eos_ids, stop)
        return self._rules

    def n_at_once(self, max_batch: int) -> int:
        """Single turns get more, as each wave of them ends with a batch that is not full."""
        copies = max_batch * (1 if self._rules.converses else 4) if self._rules.can_be_copied else 0
        return max(self.envs.n_envs, copies)

    async def run(self, episode: Episode, sample: AskForTurn) -> Trace:
        async with self._environment_for(episode) as env:
            # Pixels stay out of the workers.
            task = replace(episode.task, prompt_ids=episode.task.prompt_ids and list(episode.task.prompt_ids))
            prompt = await self.envs.start(env, task, derive_seed(episode.seed, "environment", 0), episode.now)
            if isinstance(prompt, Failure):
                return _failed(episode, [], prompt)
            return await self._play(env, episode, _shared_prompt(episode, prompt, self._rules), sample)

    async def score(self, completions: Coming, groups: Sequence[Hashable] | None, now: Progress) -> list[Score | None]:
        envs = [row % self.envs.n_envs for row in range(len(completions))]
        return await self.envs.score(envs, completions, groups, now)

    def scorers(self) -> list[Scorer]:
        return [scorer for scorer in dict.fromkeys(self.envs.scorers()) if scorer is not None]

    @property
    def pool(self) -> Pool:
        return self.envs.pool if isinstance(self.envs, PooledEnvironments) else Pool(0)

    def close(self) -> None:
        self.envs.close()

    @contextlib.asynccontextmanager
    async def _environment_for(self, episode: Episode) -> AsyncIterator[int]:
        """The episode's own environment once that is free, or if the environments can be copied, a free copy of it."""
        env = episode.row % self.envs.n_envs
        while self._rules.can_be_copied and self._locks[env].locked():
            env += self.envs.n_envs
        async with self._locks[env]:
            yield env

    async def _play(self, env: int, episode: Episode, prompt: Sequence[int], sample: AskForTurn) -> Trace:
        rules, calls, after, ids = self._rules, list[Call](), None, prompt
        while True:
            context = prompt_of(calls, after, ids)
            room = min(rules.max_turn_length, rules.max_episode_length - len(context) + len(prompt))
            seed, key = derive_seed(episode.seed, "turn", len(calls)), episode if rules.converses else None
            turn = await sample(Request(context, room, seed, episode.params, key))
            result = await self.envs.play(env, turn.tokens)
            if isinstance(result, Replaced):  # With the old seed, the model would repeat the calls that it has made.
                episode.seed, calls, after = derive_seed(episode.seed, "replacement", 0), [], None
                prompt = ids = prompt if list(prompt) == list(result.prompt) else result.prompt
                continue
            if isinstance(result, Failure):
                return _failed(episode, [*calls, Call(after, ids, turn)], result)
            paid, score = result.rewards.astype(float), (result.info or {}).get("score")
            paid[-1] -= score.value or 0.0 if score else 0.0  # An environment that scores by itself has added that.
            turn.tokens = turn.tokens[: len(paid)]  # A wrapper may end the episode before the turn's last token.
            calls.append(Call(after, ids, turn, paid if paid.any() else None))
            seen = np.concatenate([context, turn.tokens])
            if not np.array_equal(result.ids[: len(seen)], seen):
                raise RunError("The environment changed tokens that the model had seen. It may only append.")
            if result.info:
                return Trace(calls, result.info["completion"], score, result.info)
            answer = result.ids[len(seen) :].tolist()
            after, ids = len(calls) - 1, Pictured(answer, result.arrays) if result.arrays else array("i", answer)


def _shared_prompt(episode: Episode, prompt: Sequence[int], rules: Rules) -> Sequence[int]:
    """A group's episodes get one object, so that its pixels are computed once."""
    if rules.prompts_may_differ and isinstance(prompt, Pictured):
        return prompt
    if isinstance(source := episode.task.prompt_ids or prompt, Pictured):
        prompt = Pictured(prompt, episode.shared.setdefault("pixels", source.arrays))
    if (shared := episode.shared.setdefault("prompt", prompt)) != prompt:
        if rules.prompts_may_differ:
            return prompt
        raise UsageError(
            "One seed gave a group different prompts. The environment must draw only from its rng, or from "
            "random or np.random, and not from a counter, the clock or a generator of its own."
        )
    return shared


def _failed(episode: Episode, calls: list[Call], failure: Failure) -> Trace:
    """The environment has lost the episode, so its completion is made from the ids that are known here."""
    if failure.kind is UsageError:
        raise UsageError(failure.message)
    vocabulary, turns = episode.params.vocabulary, [list(call.turn.tokens) for call in calls]
    decode = vocabulary.decode if vocabulary.backend is not None else str
    sample = as_text(episode.task.sample or Sample(decode(list(calls[0].ids) if calls else [])))
    token_ids = tuple(token for turn in turns for token in turn)
    completion = Completion(sample, "\n".join(map(decode, turns)), token_ids=token_ids, finished=False)
    return Trace(calls, completion, Score(None, error=ENVIRONMENT_FAILED + failure.message))
