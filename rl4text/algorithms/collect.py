"""From starts to rollouts: the policy writes, the stage plays and scores."""

import contextlib
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rl4text.algorithms.policy import TextPolicy
from rl4text.algorithms.rollouts import Rollouts, spread
from rl4text.algorithms.schedules import derive_seed
from rl4text.data.images import Pictured, followed_by
from rl4text.envs.turns import Stage, Start, TurnResult, add_score
from rl4text.errors import RunError, UsageError
from rl4text.models.sample import Sampler, TopMask, Turn
from rl4text.models.settings import Sampling
from rl4text.types import Completion, Score


class Clock(Counter[str]):
    """Seconds spent, by what on."""

    @contextlib.contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self[name] += time.perf_counter() - start  # type: ignore[assignment]


@dataclass
class _Episode:
    env: int
    prompt: list[int]
    tokens: list[int] = field(default_factory=list)
    trained: list[bool] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    """One for each trained token."""
    columns: list[dict[str, Tensor]] = field(default_factory=list)
    info: dict[str, Any] = field(default_factory=dict)

    def extend(self, turn: Turn, played: TurnResult) -> None:
        """Whatever the environment appended after the model's tokens is not trained on."""
        n_played = len(played.rewards)
        seen = [*self.prompt, *self.tokens, *turn.tokens[:n_played]]
        if played.ids[: len(seen)] != seen:
            raise RunError(f"Environment {self.env} changed tokens that the model had seen. It may only append.")
        self.tokens = played.ids[len(self.prompt) :]
        self.trained += [True] * n_played
        self.trained += [False] * (len(self.tokens) - len(self.trained))
        self.rewards += played.rewards
        self.columns.append({name: column[:n_played] for name, column in turn.columns.items()})
        self.info = played.info or {}


class Collector:
    def __init__(self, stage: Stage, policy: TextPolicy) -> None:
        self.stage, self.policy = stage, policy
        self.rules = stage.rules(policy.vocabulary.eos_ids, policy.sampling.stop)

    def collect(
        self,
        starts: Sequence[Start],
        *,
        group_size: int = 1,
        sampling: Sampling | None = None,
        mask: TopMask | None = None,
        clock: Clock | None = None,
    ) -> tuple[Rollouts, list[dict[str, Any]]]:
        """`group_size` episodes from each start, and each one's last `info`. A start's seed decides its tokens."""
        clock = Clock() if clock is None else clock
        sampler = self._sampler(sampling or self.policy.sampling, mask)
        seeds = [derive_seed(start.seed, "member", member) for start in starts for member in range(group_size)]
        starts = [start for start in starts for _ in range(group_size)]
        groups = [row // group_size for row in range(len(starts))]
        episodes: list[_Episode] = []
        for first in range(0, len(starts), self.stage.n_envs):
            rows = slice(first, first + self.stage.n_envs)
            episodes += self._play(starts[rows], seeds[rows], sampler, clock)
        if any(episode.prompt != episodes[row - row % group_size].prompt for row, episode in enumerate(episodes)):
            raise UsageError("One seed gave a group different prompts. make_sample must draw only from its rng.")
        with clock("reward"):
            self._score(episodes, groups if group_size > 1 else None)
        return _as_rollouts(episodes, groups), [episode.info for episode in episodes]

    def _sampler(self, sampling: Sampling, mask: TopMask | None) -> Sampler:
        policy = self.policy
        vocabulary = replace(policy.vocabulary, eos_ids=self.rules.eos_ids, stop=self.rules.stop)
        shared_critic = policy.value_head is not None and policy.critic is None
        return Sampler(policy.lm, sampling, vocabulary, policy._values if shared_critic else None, mask)

    def _play(self, starts: Sequence[Start], seeds: Sequence[int], sampler: Sampler, clock: Clock) -> list[_Episode]:
        with clock("sample"):
            episodes = [_Episode(env, prompt) for env, prompt in enumerate(self._start(starts))]
        while going := [episode for episode in episodes if not episode.info]:
            with clock("sample"):
                budgets = [self.rules.max_episode_length - len(episode.tokens) for episode in going]
                luck = [derive_seed(seeds[episode.env], "turn", len(episode.columns)) for episode in going]
                turns = sampler([followed_by(episode.prompt, episode.tokens) for episode in going], budgets, luck)
            with clock("reward"):
                played = self.stage.play({episode.env: turn.tokens for episode, turn in zip(going, turns, strict=True)})
            for episode, turn, result in zip(going, turns, played, strict=True):
                episode.extend(turn, result)
        return episodes

    def _start(self, starts: Sequence[Start]) -> list[list[int]]:
        """Each one's prompt. Pixels stay out of the workers, and a group's rows have the same ones, to compute once."""
        bare = [replace(start, prompt_ids=start.prompt_ids and list(start.prompt_ids)) for start in starts]
        prompts = self.stage.start(bare)
        pictured: dict[int, Pictured] = {}
        for row, start in enumerate(starts):
            if isinstance(source := start.prompt_ids or prompts[row], Pictured):
                prompts[row] = Pictured(prompts[row], pictured.setdefault(id(start), source).arrays)
        return prompts

    def _score(self, episodes: Sequence[_Episode], groups: Sequence[int] | None) -> None:
        rows = [row for row, episode in enumerate(episodes) if "score" not in episode.info]
        waiting = [episodes[row] for row in rows]
        completions = [episode.info["completion"] for episode in waiting]
        scores = self.stage.score(
            [episode.env for episode in waiting], completions, groups and [groups[r] for r in rows]
        )
        for episode, score in zip(waiting, scores, strict=True):
            add_score(episode.info, score)
            episode.rewards[-1] += score.value or 0.0
        for episode in episodes:
            episode.info.setdefault("episode", {"r": sum(episode.rewards), "l": len(episode.rewards)})


def demonstrations(starts: Sequence[Start], policy: TextPolicy, limit: int | None) -> Rollouts:
    """Rollouts in which the model wrote a reference of each sample, chosen by its seed, and then EOS."""
    episodes = []
    for start in starts:
        assert start.sample is not None and start.prompt_ids is not None
        references = start.sample.references
        text = references[start.seed % len(references)]
        ids = [*policy.tokenizer.encode(text, add_special_tokens=False, verbose=False), policy.tokenizer.eos_token_id]
        tokens = ids[:limit]
        completion = Completion(start.sample, text, token_ids=tuple(tokens), finished=len(tokens) == len(ids))
        info = {"completion": completion, "score": Score(None)}
        episodes.append(
            _Episode(
                0, followed_by(start.prompt_ids, ()), tokens, [True] * len(tokens), [0.0] * len(tokens), [{}], info
            )
        )
    return _as_rollouts(episodes, range(len(episodes)))


def _as_rollouts(episodes: Sequence[_Episode], groups: Sequence[int]) -> Rollouts:
    trained_BT = pad_sequence([torch.tensor(episode.trained) for episode in episodes], batch_first=True)
    turns = [columns for episode in episodes for columns in episode.columns]
    columns_BT = {name: spread(torch.cat([turn[name] for turn in turns]), trained_BT) for name in turns[0]}
    return Rollouts(
        completions=[episode.info["completion"] for episode in episodes],
        scores=[episode.info["score"] for episode in episodes],
        prompt_ids=[episode.prompt for episode in episodes],
        group_B=torch.tensor(groups),
        token_ids_BT=pad_sequence([torch.tensor(episode.tokens) for episode in episodes], batch_first=True),
        trained_BT=trained_BT,
        rewards_BT=spread(torch.tensor([reward for episode in episodes for reward in episode.rewards]), trained_BT),
        logp_BT=columns_BT.get("logp", torch.zeros(trained_BT.shape)),
        entropy_BT=columns_BT.get("entropy"),
        values_BT=columns_BT.get("values"),
        allowed_BTW=columns_BT.get("allowed"),
    )
