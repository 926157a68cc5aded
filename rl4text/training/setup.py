"""What is checked and worked out for a `Learner` before its weights load."""

import contextlib
import copy
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from rl4text.data.encoding.prompts import PromptEncoder
from rl4text.data.samples.maker import chat_columns
from rl4text.data.sources.named import all_settings
from rl4text.envs.games import nothing_more
from rl4text.envs.pooled import PooledEnvironments
from rl4text.envs.settings import SAMPLED_TOKENS, UNSEEN_TOKENS, EnvSettings
from rl4text.envs.text_gen import Presets, TextGenEnv
from rl4text.envs.tools import Toolbox
from rl4text.models.tokenizer import (
    Vocabulary,
    check_context,
    context_of,
    is_processor,
    load_config,
    load_processor,
    load_tokenizer,
    processor_args,
    sees_images,
)
from rl4text.parallel import ranks
from rl4text.rewards.base import Reward
from rl4text.rewards.load import load_reward
from rl4text.rewards.scoring import Scorer
from rl4text.support.garbage import without_collection
from rl4text.support.settings import SettingError, at_key, listed
from rl4text.training.checks import check_one_turn, check_routers, checked_agent, checked_env, checked_tools
from rl4text.training.config import LearnerConfig
from rl4text.types import Sample
from rl4text.workers.pool import Pool
from rl4text.workers.threads import default_workers

if TYPE_CHECKING:
    from rl4text.agents.base import Agent

C = TypeVar("C", bound=LearnerConfig)

_TURN_KEYS = {"max_turns", "max_turn_length", "max_tool_output", "tool_timeout", "tool_concurrency"}
_AGENT_PROMPT = 16384
"""The default of `max_prompt_length` with `env.agent`, where the model's context has room for it."""


class Setup(Generic[C]):
    """Its methods complete `config`, in the order in which they stand. The constructor imports no torch."""

    def __init__(self, config: C, reward: Reward | None = None) -> None:
        self.config, self.user_agent = config, checked_agent(config)
        self.reward = reward or load_reward(self.user_agent.own_reward if self.user_agent else nothing_more)
        self.env_class, self._env_args = checked_env(config)
        self._tools = checked_tools(config, self.env_class)
        self.presets = Presets(config.env.stop_at_turn_end)

    @without_collection()
    def read_model(self) -> None:
        """Loads the model's config and its tokenizer."""
        from rl4text.models.weights.devices import choose_device
        from rl4text.models.weights.load import check_lora

        config = self.config
        choose_device(config.model.device)
        check_lora(config.model)
        with at_key("model"):
            self.model_config, self.tokenizer = load_config(config.model), load_tokenizer(config.model)
        if self.tokenizer is None:
            raise SettingError(["model", "tokenizer"], "{key} is required for a model that was not loaded by name.")
        if config.algorithm.writes_text and getattr(self.model_config, "rl4text_reward_model", False):
            advice = "Name the model that it began with, and give this one to the classifier reward."
            raise SettingError(["model", "name"], f"{{key}} is a reward model, which writes no text. {advice}")
        self.check_limits(config.env.max_prompt_length or 1, config.env.max_episode_length or 1)
        check_routers(config, self.model_config)
        self.check_episodes()

    def check_episodes(self) -> None:
        """Refuses an environment or an agent that the model cannot play."""
        check_one_turn(self.config, self.env_class, self.model_config)
        if self.user_agent and not self.tokenizer.chat_template:
            raise SettingError(["env", "agent"], "{key} needs a chat template. Give one in model.chat_template.")

    def make_encoder(self, samples: Sequence[Sample]) -> None:
        """The chat template gets the description of the environment's tools."""
        config = self.config
        self.presets = self.presets._replace(row_columns=self._chat_columns)
        with at_key("env", "tools"):
            toolbox = Toolbox(self._tools, config.env.tool_timeout)
        kwargs = self._subclass_kwargs(samples) or toolbox.described_in(config.data.chat_template_kwargs)
        self.complete("data", chat_template_kwargs=kwargs)
        self.encoder = PromptEncoder(
            self.tokenizer,
            None if self.agent_makes_prompts else config.env.max_prompt_length,
            side=config.data.truncation_side,
            chat_template_kwargs=kwargs,
            load_processor=functools.partial(load_processor, config.model),
            row_columns=self._chat_columns,
        )
        self.presets = self.presets._replace(texts_are_chats=config.data.chat is not False)

    def agent_limits(self) -> dict[str, int]:
        """Returns the length limits that are unset, for an agent. The data says nothing of its prompts' lengths."""
        env, context = self.config.env, context_of(self.model_config) or _AGENT_PROMPT + UNSEEN_TOKENS
        episode = env.max_episode_length or max(
            1, min(UNSEEN_TOKENS, context - (env.max_prompt_length or context // 2))
        )
        limits = {"max_prompt_length": max(1, min(_AGENT_PROMPT, context - episode)), "max_episode_length": episode}
        return {key: limit for key, limit in limits.items() if getattr(env, key) is None}

    def check_limits(self, max_prompt_length: int, max_episode_length: int) -> None:
        check_context(self.model_config, max_prompt_length, max_episode_length)
        with at_key("algorithm"):
            limits = max_prompt_length, max_episode_length
            self.config.algorithm.check_model(self.model_config, self.tokenizer, limits)

    def stop_at_turn_end(self) -> None:
        """Makes sampling stop where the chat template ends a turn. It is for prompts that are chats."""
        config, chats = self.config, self.encoder.chats
        if config.algorithm.is_sampled and config.env.tools and not self.env_makes_samples:
            chats.check_turns()  # The environment would wait for its first chat, after the weights have loaded.
        end = chats.turns.last_end
        own_ids = listed(getattr(self.model_config.get_text_config(), "eos_token_id", None))
        eos_ids = [*Vocabulary.of(self.tokenizer).eos_ids, *own_ids, *config.env.args.get("eos_token_ids", ())]
        if not end or self.tokenizer.convert_tokens_to_ids(end) in eos_ids or end in config.sampling.stop:
            return
        is_wanted = config.env.stop_at_turn_end or not config.algorithm.is_sampled
        if is_wanted and config.algorithm.writes_text and config.model.eos_token is None:
            self.complete("model", eos_token=end)

    def complete(self, section: str, **keys: Any) -> None:
        """Sets keys that were worked out here, since the policy is made from the config."""
        self.config = self.config.model_copy(update={section: getattr(self.config, section).model_copy(update=keys)})

    @property
    def env_makes_samples(self) -> bool:
        return self.env_class is not TextGenEnv

    @property
    def agent_makes_prompts(self) -> bool:
        """Whether the model never sees a sample's prompt but by way of `env.agent`."""
        return self.user_agent is not None and self.config.algorithm.is_sampled

    @property
    def is_encoder_decoder(self) -> bool:
        return self.model_config.is_encoder_decoder

    @property
    def needs_environments(self) -> bool:
        """Whether the config asks for more than a prompt and one completion."""
        env = self.config.env
        return self.env_makes_samples or bool(env.tools or env.args or env.max_turn_length or self.user_agent)

    def start_agent(self) -> "Agent":
        """Starts its workers, and loads the reward in them."""
        from rl4text.agents.environment import EnvironmentAgent
        from rl4text.agents.single_turn import SingleTurnAgent

        if self.user_agent is not None:
            return self.endpoint_agent()
        with contextlib.ExitStack() as stack:
            if not self.needs_environments:
                env, vocabulary = self.config.env, Vocabulary.of(self.tokenizer)
                self.reward._bind(vocabulary)
                pool = stack.enter_context(contextlib.closing(Pool(self._n_workers, env)))
                (scorer := Scorer(pool, self.reward, env.timeout)).load()
                if not scorer.pays_per_token:
                    stack.pop_all()
                    return SingleTurnAgent(vocabulary, env.limits[1], scorer)
                stack.close()
            agent = stack.enter_context(contextlib.closing(EnvironmentAgent(self.environments())))
            for scorer in agent.scorers():
                scorer.load()
            stack.pop_all()
            return agent

    def endpoint_agent(self, trial_calls: int | None = None) -> "Agent":
        """A trial's episodes have so many calls at most, in one worker on this machine."""
        from rl4text.agents.endpoint.agent import EndpointAgent

        assert self.user_agent is not None
        env, n_workers = self.config.env, self._n_workers
        if trial_calls is not None:
            limits = env.model_dump(include={"max_prompt_length", "max_episode_length", "max_turn_length", "timeout"})
            env, n_workers = EnvSettings(**limits, max_turns=min(env.max_turns or trial_calls, trial_calls)), 1
        return EndpointAgent(self.user_agent, self.encoder.chats, self.reward, env, n_workers)

    def environments(self, n_envs: int | None = None, *, is_trial: bool = False) -> PooledEnvironments:
        """A trial has one worker at most, on this machine."""
        env, env_fns = self.config.env, [self._env_fn()] * (n_envs or self.config.env.n_envs)
        if is_trial:
            return PooledEnvironments(env_fns, int(env.n_workers != 0), env.timeout)
        return PooledEnvironments(env_fns, self._n_workers, env.timeout, env)

    @property
    def _chat_columns(self) -> list[str]:
        """A column that any source uses for something else, such as its ground truth, adds to no prompt."""
        each = [chat_columns(settings) for settings in all_settings(self.config.data)]
        return [column for column in each[0] if all(column in columns for columns in each)]

    @property
    def _n_workers(self) -> int:
        count = ranks.workers_here(self.config.env.n_workers)
        return min(self.config.env.n_envs, default_workers()) if count is None else count

    def _env_fn(self) -> Callable[[], TextGenEnv]:
        config, plain = self.config, self.env_class is TextGenEnv and not self.config.env.tools
        kwargs = {
            **({"tokenizer": Vocabulary.of(self.tokenizer)} if plain else self._what_encodes()),
            "reward_function": self.reward,
            # A subclass may be asked for its tools before the limits are known.
            "max_prompt_length": config.env.max_prompt_length or UNSEEN_TOKENS,
            "max_episode_length": config.env.max_episode_length or SAMPLED_TOKENS,
            "prompt_truncation_side": config.data.truncation_side,
            "chat_template_kwargs": config.data.chat_template_kwargs,
            # Those that are left at their defaults are a subclass's to set.
            **config.env.model_dump(include=_TURN_KEYS, exclude_defaults=True),
            **({"tools": config.env.tools} if config.env.tools else {}),
        }
        return functools.partial(self.presets.make, self.env_class, **kwargs | self._env_args)

    def _subclass_kwargs(self, samples: Sequence[Sample]) -> dict[str, Any] | None:
        """A subclass may have tools of its own. It is asked only where it does not encode the prompts itself."""
        config = self.config
        is_own = self.env_class.__init__ is not TextGenEnv.__init__ or (self.env_makes_samples and config.env.args)
        if not is_own or (config.algorithm.is_sampled and not any(s.images or "tools" in s.meta for s in samples)):
            return None
        with contextlib.closing(self.environments(1, is_trial=True)) as envs:
            return envs.ask("get", [(0, "chat_template_kwargs")])[0]

    def _what_encodes(self) -> dict[str, Any]:
        """The arguments of an environment that may encode prompts of its own."""
        if is_processor(given := self.config.model.tokenizer):
            processor = copy.copy(given)
            processor.tokenizer = self.tokenizer
            return {"tokenizer": processor}
        args = processor_args(self.config.model) if sees_images(self.model_config) else {}
        return {"tokenizer": self.tokenizer} | ({"processor_args": args} if args else {})
