"""`Learner.sample` and `Learner.score`: episodes and rewards for a loop that the user writes."""

import contextlib
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from rl4text.agents.base import Agent
from rl4text.agents.environment import ENVIRONMENT_FAILED
from rl4text.agents.single_turn import SingleTurnAgent
from rl4text.data.load import load_rows, texts_to_chats
from rl4text.envs.settings import MOST_EPISODES, SAMPLED_TOKENS, UNSEEN_TOKENS
from rl4text.errors import UsageError
from rl4text.models.rollouts import Rollouts
from rl4text.models.settings import SERVER_KEYS, Sampling
from rl4text.models.tokenizer import Vocabulary, context_of, room_after
from rl4text.parallel import ranks
from rl4text.rewards.base import Reward
from rl4text.rewards.mixture import Mixture, Part, RewardSettings
from rl4text.rewards.scoring import Scorer
from rl4text.support.settings import Count, Section, SettingError, at_key, listed
from rl4text.training.checks import check_engine, check_images
from rl4text.training.config import LearnerConfig, default_learning_rate
from rl4text.training.distributed import sees_past_groups
from rl4text.training.setup import Setup
from rl4text.types import Sample, Score
from rl4text.workers.pool import Pool

_LOOP_KEYS = {
    "algorithm": ("minibatch_size", "n_epochs", "max_staleness", "target_kl", "filter_metric"),
    "data": ("train", "eval", "eval_size", "curriculum"),
}
"""The keys that only the built-in loop acts on."""
_MOST_SCORERS = 32
"""So many of the rewards that were last used stay loaded."""
_MIXING_KEYS = ("name", "weight", "when")
"""These keys of a reward may change without loading it again."""


class _Sizes(Section):
    n: Count
    max_new_tokens: Count


def set_up(sections: Mapping[str, Any]) -> Setup[LearnerConfig]:
    """Does for a `Learner` what a run does with its data, which is not known here."""
    config = LearnerConfig.parse(sections)
    for section, keys in _LOOP_KEYS.items():
        for key in getattr(config, section).model_fields_set.intersection(keys):
            raise SettingError([section, key], "{key} is for rl4text.train. With a Learner, your own loop does that.")
    setup = Setup(config)
    setup.read_model()
    if setup.agent_makes_prompts:
        setup.complete("env", **setup.agent_limits())
        config = setup.config
    setup.make_encoder([])
    if (rate := default_learning_rate(config.algorithm, config.model)) is not None:
        setup.complete("algorithm", learning_rate=rate)
    if setup.encoder.chats.template.source and config.data.chat is not False and not setup.is_encoder_decoder:
        setup.stop_at_turn_end()
    context = context_of(setup.model_config) or 2 * UNSEEN_TOKENS
    room = room_after(setup.model_config, config.env.max_prompt_length or context // 2)
    episode = config.env.max_episode_length or min(SAMPLED_TOKENS, room or SAMPLED_TOKENS)
    _set_limits(setup, config.env.max_prompt_length, episode, UNSEEN_TOKENS)
    return setup


def _set_limits(setup: Setup[Any], prompt_limit: int | None, episode: int, longest_prompt: int) -> None:
    """Without a `prompt_limit` no prompt is cut, and one that the model's context cannot hold is refused."""
    context = context_of(setup.model_config) or longest_prompt + episode
    prompt = prompt_limit or max(1, min(longest_prompt, context - (0 if setup.is_encoder_decoder else episode)))
    setup.check_limits(prompt, episode)
    setup.complete("env", max_prompt_length=prompt, max_episode_length=episode)
    if prompt_limit is None:
        setup.presets, setup.encoder = (
            setup.presets._replace(uncut_limit=prompt),
            setup.encoder.with_limit(prompt, None),
        )


class OwnLoop:
    """Holds the agent and the rewards between calls, so that workers and reward models load once."""

    def __init__(self, setup: Setup[Any]) -> None:
        self.setup, self._env = setup, setup.config.env
        self._agent: Agent | None = None
        self._vocabulary = Vocabulary.of(setup.tokenizer)
        self._pool = Pool(ranks.workers_here(self._env.n_workers or 0) or 0, self._env)
        self._scorers = deque[tuple[dict[str, Any], Scorer]](maxlen=_MOST_SCORERS)

    def samples(self, prompts: Any) -> Sequence[Sample | None]:
        """None stands for a sample that the environment makes."""
        setup = self.setup
        if isinstance(prompts, int) and setup.env_makes_samples and 0 < prompts <= MOST_EPISODES:
            return [None] * prompts
        if isinstance(prompts, str | bytes | Mapping) or not hasattr(prompts, "__len__") or not len(prompts):
            raise UsageError(f"prompts should be a list of texts, chats, rows or Samples, not {prompts!r:.80}.")
        samples = load_rows(prompts, setup.config.data, "prompts")
        check_engine(setup.config, [samples], setup.model_config, len(setup.tokenizer))
        check_images([samples], setup.model_config)
        setup.encoder.find_template(next((sample for sample in samples if sample.images), samples[0]))
        if setup.config.data.chat is None and (template := setup.encoder.chats.template).source:
            texts_to_chats(samples, template)
        return samples

    def sizes(self, n_prompts: int, n: int | None, max_new_tokens: int | None) -> tuple[int, int]:
        """Returns `n` and `max_new_tokens`, checked and with their defaults."""
        n = self.setup.config.algorithm.rows_per_prompt if n is None else n
        limit = self._env.limits[1] if max_new_tokens is None else max_new_tokens
        sizes = _Sizes.parse({"n": n, "max_new_tokens": limit})
        if n_prompts * sizes.n > MOST_EPISODES:
            raise UsageError(f"One call may sample at most {MOST_EPISODES:,} completions, not {n_prompts * sizes.n:,}.")
        return sizes.n, sizes.max_new_tokens

    def sampling(self, overrides: Mapping[str, Any]) -> Sampling:
        for key in overrides.keys() & {"stop", *SERVER_KEYS}:
            raise SettingError([key], "{key} cannot change for one call. Give it in the Learner's sampling.")
        return Sampling.parse(self.setup.config.sampling.model_dump(exclude_unset=True) | dict(overrides))

    def agent_for(self, samples: Sequence[Sample | None], max_new_tokens: int) -> Agent:
        """It sets the setup's limits to hold these samples, and starts another agent if they have changed."""
        setup, before = self.setup, self.setup.config.env.limits
        bounds = (setup.encoder.most_tokens(one) + UNSEEN_TOKENS * bool(one.images) for one in samples if one)
        longest = -(-max(bounds, default=1) // UNSEEN_TOKENS) * UNSEEN_TOKENS
        prompt_limit = None if setup.presets.uncut_limit else before[0]
        _set_limits(setup, prompt_limit, max_new_tokens, max(longest, before[0]))
        if not setup.needs_environments:
            has_chats = any(one and not isinstance(one.prompt, str) for one in samples)
            ends = setup.encoder.chats.end_ids() if has_chats and self._env.stop_at_turn_end else ()
            return SingleTurnAgent(self._vocabulary.ending_on(ends), max_new_tokens)
        if self._agent is None or setup.config.env.limits != before:
            self._close_agent()
            self._agent = setup.start_agent()
        return self._agent

    def score(self, rollouts: Rollouts, rewards: Any, samples: Sequence[Any] | None) -> Rollouts:
        """Each rank scores its share of the groups, unless a reward's call would see past them."""
        scorer = self._scorer(listed(rewards), rollouts, samples)
        groups = rollouts.group_B.unique_consecutive(return_inverse=True)[1]
        has_groups, n_groups = len(groups.unique()) < len(groups), int(groups.max()) + 1
        share = ranks.place().share(n_groups) if ranks.have_joined() else range(n_groups)
        if sees_past_groups([scorer], has_groups):
            share = range(n_groups if ranks.is_first() else 0)
        is_own_B = (groups >= share.start) & (groups < share.stop)
        is_playable_B = torch.tensor([not (one.error or "").startswith(ENVIRONMENT_FAILED) for one in rollouts.scores])
        rows = (is_own_B & is_playable_B).nonzero()[:, 0].tolist()
        by_prompt = has_groups or self.setup.config.algorithm.rows_per_prompt > 1
        own = scorer.score([rollouts.completions[row] for row in rows], groups[rows].tolist() if by_prompt else None)
        scores: dict[int, Score] = dict(
            pair for part in ranks.gather(list(zip(rows, own, strict=True))) for pair in part
        )
        return rollouts.with_scores([scores.get(row, old) for row, old in enumerate(rollouts.scores)])

    def close(self) -> None:
        with contextlib.closing(self._pool):
            self._close_agent()

    def _close_agent(self) -> None:
        agent, self._agent = self._agent, None
        if agent is not None:
            agent.close()

    def _scorer(self, rewards: list[Any], rollouts: Rollouts, samples: Sequence[Any] | None) -> Scorer:
        if not rewards:
            raise UsageError("rewards should be a list of at least one.")
        entries = [RewardSettings.parse(entry, "rewards", index) for index, entry in enumerate(rewards)]
        parts = [self._loaded(entry, rollouts, samples) for entry in entries]
        mixing = ({key: getattr(entry, key) for key in _MIXING_KEYS} for entry in entries)
        with at_key("rewards"):
            mixture = Mixture([keys | {"id": part.reward} for keys, part in zip(mixing, parts, strict=True)])
        scorer = Scorer(self._pool, mixture, self._env.timeout)
        scorer.parts = parts
        return scorer

    def _loaded(self, entry: RewardSettings, rollouts: Rollouts, samples: Sequence[Any] | None) -> Scorer:
        key = _snapshot({name: value for name, value in entry if name not in _MIXING_KEYS})
        if known := next((pair for pair in self._scorers if pair[0] == key), None):
            self._scorers.remove(known)
        else:
            with at_key("rewards"):
                reward = entry.load()
            reward._bind(self._vocabulary)
            self._prepare(reward, entry, rollouts, samples)
            known = key, Scorer.of(self._pool, reward, self._env.timeout)
            known[1].load()
            if known[1].pays_per_token:
                raise UsageError("A reward with per_token pays as the model writes, which only rl4text.train can do.")
        self._scorers.append(known)
        return known[1]

    def _prepare(self, reward: Reward, entry: RewardSettings, rollouts: Rollouts, given: Sequence[Any] | None) -> None:
        """Without the data set, the first batch stands in for it, but only for a reward that merely checks it."""
        if given is None and reward._learns_from_data():
            if not isinstance(entry.id, Reward):  # The user may have prepared an object.
                raise UsageError(f"The reward {reward.name} must first see the data set. Give it to score, as samples.")
            return
        batch = {one.sample.prompt_text: one.sample for one in rollouts.completions}
        samples = batch.values() if given is None else filter(None, self.samples(given))
        reward.prepare(list(filter(Part(reward, entry.weight, entry.when).applies, samples)))


def _snapshot(value: Any) -> Any:
    """Copies dicts and lists, which the user may change between calls, but not the objects in them."""
    if isinstance(value, Mapping):
        return {key: _snapshot(item) for key, item in value.items()}
    return list(map(_snapshot, value)) if isinstance(value, list) else value
