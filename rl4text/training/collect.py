"""From tasks to rollouts: the sampler writes, and the environments answer and score."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from rl4text.data.images import Pictured
from rl4text.envs.episode import Episode
from rl4text.envs.turns import Environments, Task
from rl4text.errors import UsageError
from rl4text.models.model import Policy
from rl4text.models.rollouts import Rollouts, padded, spread
from rl4text.models.settings import Sampling
from rl4text.sampling.sampler import Sampler, SamplingParams, TopMask
from rl4text.support.seeds import derive_seed
from rl4text.training.summary import Clock
from rl4text.workers.jobs import Failure

Infos = list[dict[str, Any]]
"""Each episode's last `info`."""


class Collector:
    def __init__(self, envs: Environments, policy: Policy, sampler: Sampler) -> None:
        self.envs, self.policy, self.sampler = envs, policy, sampler
        self.rules = envs.rules(policy.vocabulary.eos_ids, policy.sampling.stop)

    def params(self, settings: Sampling, mask: TopMask | None = None) -> SamplingParams:
        """With turns that end where the environments end them."""
        vocabulary = replace(self.policy.vocabulary, eos_ids=self.rules.eos_ids, stop=self.rules.stop)
        return SamplingParams(settings, vocabulary, mask)

    def collect(
        self, tasks: Sequence[Task], group_size: int, params: SamplingParams, clock: Clock
    ) -> tuple[Rollouts, Infos]:
        """`group_size` episodes of each task. A task's seed decides its tokens."""
        limit, n_envs = self.rules.max_episode_length, self.envs.n_envs
        episodes = [Episode(task, member, params, limit) for task in tasks for member in range(group_size)]
        for first in range(0, len(episodes), n_envs):
            self._play(episodes[first : first + n_envs], clock)
        for first in range(0, len(episodes), group_size):
            if len({tuple(episode.prompt) for episode in episodes[first : first + group_size] if episode.prompt}) > 1:
                raise UsageError("One seed gave a group different prompts. make_sample must draw only from its rng.")
        with clock("reward"):
            self._score(episodes, group_size)
        return _as_rollouts(episodes, group_size), [episode.info for episode in episodes]

    def _play(self, episodes: Sequence[Episode], clock: Clock) -> None:
        """Each in the environment with its number, and all a turn at a time."""
        with clock("sample"):
            self._begin(episodes)
        while going := [env for env, episode in enumerate(episodes) if not episode.is_over]:
            with clock("sample"):
                turns = self.sampler.sample([episodes[env].request() for env in going])
            with clock("reward"):
                results = self.envs.play({env: turn.tokens for env, turn in zip(going, turns, strict=True)})
            for env, turn, result in zip(going, turns, results, strict=True):
                episodes[env].extend(turn, result)

    def _begin(self, episodes: Sequence[Episode]) -> None:
        """Pixels stay out of the workers, and a group's rows have the same ones, to compute once."""
        bare = [replace(e.task, prompt_ids=e.task.prompt_ids and list(e.task.prompt_ids)) for e in episodes]
        prompts = self.envs.start(bare, [derive_seed(episode.seed, "environment", 0) for episode in episodes])
        pictured: dict[int, Pictured] = {}
        for episode, prompt in zip(episodes, prompts, strict=True):
            if not isinstance(prompt, Failure) and isinstance(source := episode.task.prompt_ids or prompt, Pictured):
                prompt = Pictured(prompt, pictured.setdefault(id(episode.task), source).arrays)
            episode.begin(prompt)

    def _score(self, episodes: Sequence[Episode], group_size: int) -> None:
        rows = [row for row, episode in enumerate(episodes) if episode.needs_score]
        envs, completions = [row % self.envs.n_envs for row in rows], [episodes[row].info["completion"] for row in rows]
        groups = [row // group_size for row in rows] if group_size > 1 else None
        scores = dict(zip(rows, self.envs.score(envs, completions, groups), strict=True))
        for row, episode in enumerate(episodes):
            episode.finish(scores.get(row))


def _as_rollouts(episodes: Sequence[Episode], group_size: int) -> Rollouts:
    trained_BT = padded([episode.trained for episode in episodes], torch.bool)
    turns = [turn.columns for episode in episodes for turn in episode.turns]
    names = turns[0] if turns else ()
    columns_BT = {name: spread(torch.cat([turn[name] for turn in turns]), trained_BT) for name in names}
    return Rollouts(
        completions=[episode.info["completion"] for episode in episodes],
        scores=[episode.info["score"] for episode in episodes],
        prompt_ids=[episode.prompt for episode in episodes],
        group_B=torch.arange(len(episodes)) // group_size,
        token_ids_BT=padded([episode.tokens for episode in episodes], torch.long),
        trained_BT=trained_BT,
        rewards_BT=spread(torch.tensor([reward for episode in episodes for reward in episode.rewards]), trained_BT),
        logp_BT=columns_BT.get("logp", torch.zeros(trained_BT.shape)),
        sampler_logp_BT=columns_BT.get("logp"),
        entropy_BT=columns_BT.get("entropy"),
        values_BT=columns_BT.get("values"),
        allowed_BTW=columns_BT.get("allowed"),
        version_B=torch.tensor([episode.turns[0].version if episode.turns else 0 for episode in episodes]),
    )
