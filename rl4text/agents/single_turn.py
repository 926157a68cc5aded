"""The agent for a prompt and one completion. It needs no environment, so only finished completions go to a worker."""

from collections.abc import Hashable, Sequence

from rl4text.agents.base import Agent, AskForTurn, Coming, Episode
from rl4text.agents.trace import Call, Trace
from rl4text.envs.completions import single_completion
from rl4text.envs.turns import Rules
from rl4text.models.tokenizer import Vocabulary
from rl4text.rewards.base import Progress
from rl4text.rewards.scoring import Scorer
from rl4text.sampling.sampler import Request
from rl4text.support.seeds import derive_seed
from rl4text.types import Score
from rl4text.workers.pool import Pool


class SingleTurnAgent(Agent):
    """Its tasks must have a sample and its prompt's ids."""

    def __init__(self, vocabulary: Vocabulary, max_length: int, scorer: Scorer | None = None) -> None:
        self.vocabulary, self.max_length, self.scorer = vocabulary, max_length, scorer

    def rules(self, eos_ids: Sequence[int], stop: Sequence[str]) -> Rules:
        self.vocabulary = ending = self.vocabulary.ending_on(eos_ids, stop)
        return Rules(self.max_length, self.max_length, ending.eos_ids, ending.stop, converses=False, can_be_copied=True)

    async def run(self, episode: Episode, sample: AskForTurn) -> Trace:
        task = episode.task
        assert task.sample is not None and task.prompt_ids is not None
        seed = derive_seed(episode.seed, "turn", 0)
        turn = await sample(Request(task.prompt_ids, self.max_length, seed, episode.params))
        completion = single_completion(task.sample, task.prompt_ids, list(turn.tokens), self.vocabulary)
        return Trace([Call(None, task.prompt_ids, turn)], completion)

    async def score(self, completions: Coming, groups: Sequence[Hashable] | None, now: Progress) -> list[Score | None]:
        assert self.scorer is not None
        return await self.scorer.submit(completions, groups, now)

    def scorers(self) -> list[Scorer]:
        return [self.scorer] if self.scorer else []

    @property
    def pool(self) -> Pool:
        return self.scorer.pool if self.scorer else Pool(0)

    def close(self) -> None:
        if self.scorer is not None:
            self.scorer.pool.close()
