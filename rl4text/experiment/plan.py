"""All that can be checked and prepared before any weights load."""

import contextlib
import copy
import functools
import hashlib
import logging
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from rl4text.data.completeness import check_samples
from rl4text.data.load import load_data
from rl4text.data.overlong import fit
from rl4text.data.prompts import PromptEncoder
from rl4text.data.references import count_cuts
from rl4text.data.samples import chat_columns
from rl4text.data.splits import ALLOW, Splitter
from rl4text.data.stored import StoredEncoder
from rl4text.data.transcripts import Transcript
from rl4text.envs.games import nothing_more
from rl4text.envs.pooled import PooledEnvironments
from rl4text.envs.text_gen import TextGenEnv
from rl4text.envs.tools import Toolbox
from rl4text.experiment.checks import (
    at_key,
    check_code,
    check_curriculum,
    check_engine,
    check_images,
    check_one_turn,
    check_pass_at_k,
    check_routers,
    checked_env,
    checked_tools,
)
from rl4text.experiment.config import MOST_EPISODES, Config
from rl4text.experiment.lengths import THE_SUM, fit_whole
from rl4text.experiment.origin import Past, samples_digest, sources_digest
from rl4text.models.tokenizer import (
    Vocabulary,
    check_context,
    is_processor,
    load_config,
    load_processor,
    load_tokenizer,
    processor_args,
    sees_images,
)
from rl4text.rewards.base import Reward
from rl4text.rewards.load import load_reward
from rl4text.rewards.mixture import Mixture, RewardSettings
from rl4text.support.imports import require
from rl4text.support.settings import SettingError, listed
from rl4text.types import Sample

logger = logging.getLogger("rl4text")

DEFAULT_ITERATIONS = 20
OWN_SAMPLES = 64
"""An evaluation has so many episodes where the environment makes its samples, unless `eval.limit` is given."""
REFERENCE_PERPLEXITY = "reference_perplexity"
"""The one metric that needs the policy, and so is no reward."""
_TURN_KEYS = {"max_turns", "max_turn_length", "stop_at_turn_end", "max_tool_output", "tool_timeout", "tool_concurrency"}


class Plan:
    """The checks that import no torch come first, so that most mistakes show at once."""

    def __init__(self, config: Config, past: Past | None = None) -> None:
        """By default, `past` is read from the runs that the config's model comes from."""
        self.config, self.past = config, past or Past.of_models([config.model.name, config.model.adapter])
        self.settled: dict[str, Any] = {}
        loaded = load_data(config.data, form=config.algorithm.learns_from)
        self._splitter = Splitter(config.data, loaded.train, loaded.eval, sources_digest(config.data.train))
        data = self.past.split(self._splitter, allow_trained=config.eval.allow_trained)
        self.trained = data.trained
        self.reward = _mixture(config.rewards, "rewards")
        self.metrics = _mixture(config.metrics, "metrics")
        self.env_class, self._env_args = checked_env(config)
        check_code(config)
        tools = checked_tools(config, self.env_class)
        check_curriculum(config)
        check_pass_at_k(config, [part.reward.name for part in self.reward._parts])

        from rl4text.models.devices import choose_device
        from rl4text.models.load import check_lora

        choose_device(config.model.device)
        check_lora(config.model)
        with at_key("model"):
            model_config, self.tokenizer = load_config(config.model), load_tokenizer(config.model)
        if self.tokenizer is None:
            raise SettingError(["model", "tokenizer"], "{key} is required for a model that was not loaded by name.")
        if config.algorithm.writes_text and getattr(model_config, "rl4text_reward_model", False):
            advice = "Name the model that it began with, and give this one to the classifier reward."
            raise SettingError(["model", "name"], f"{{key}} is a reward model, which writes no text. {advice}")
        check_context(model_config, config.env.max_prompt_length, config.env.max_episode_length)
        with at_key("algorithm"):
            limits = config.env.max_prompt_length, config.env.max_episode_length
            config.algorithm.check_model(model_config, self.tokenizer, limits)
        check_routers(config, model_config)
        check_one_turn(config, self.env_class, model_config)
        with at_key("env", "tools"):
            toolbox = Toolbox(tools, config.env.tool_timeout)
        self.sees_images, self.is_encoder_decoder = sees_images(model_config), model_config.is_encoder_decoder
        sampled = [data.train if config.algorithm.is_sampled else [], *data.eval.values()]
        check_engine(config, sampled, model_config, len(self.tokenizer))
        check_images([data.train, *data.eval.values()], model_config)
        self.chat_template_kwargs = self._subclass_kwargs(data.train) or toolbox.described_in(
            config.data.chat_template_kwargs
        )
        self._complete_config("data", chat_template_kwargs=self.chat_template_kwargs)
        self.encoder = PromptEncoder(
            self.tokenizer,
            config.env.max_prompt_length,
            side=config.data.truncation_side,
            chat_template_kwargs=self.chat_template_kwargs,
            load_processor=functools.partial(load_processor, config.model),
            row_columns=chat_columns(config.data),
        )
        self.stored = StoredEncoder(self.encoder, config.env.max_episode_length, apart=self.is_encoder_decoder)
        strict, form, writes_text = config.data.strict, config.algorithm.learns_from, config.algorithm.writes_text
        for samples in data.train, *data.eval.values():
            check_samples(samples, self.encoder, form, model_config, strict=strict, writes_text=writes_text)
        self.cuts: list[str] = []
        self.train = self._fit(config.algorithm.usable_samples(data.train), "training")
        self.eval = {name: self._fit(samples, name)[: config.eval.limit] for name, samples in data.eval.items()}

        if config.run.iterations is None and config.run.epochs is None:
            self.settle("run", iterations=DEFAULT_ITERATIONS)
        if self.n_held_out * config.eval.n > MOST_EPISODES:
            problem = f"may have at most {MOST_EPISODES:,} completions, not {self.n_held_out * config.eval.n:,}."
            raise SettingError(["eval"], f"An evaluation {problem} Lower eval.n, or set a lower eval.limit.")

        held_out = [sample for samples in self.eval.values() for sample in samples]
        self._check_template([*self.train[:1], *held_out[:1]], model_config)
        if config.algorithm.learns_from == "answers":
            self._count_cut_references()
        check_when = self.past.own_old_split is None  # A run of an old format may have begun with any `when`.
        self.reward.prepare(self.train or held_out, others=held_out, check_when=check_when)
        self.metrics.prepare(held_out, others=self.train, check_when=check_when)
        if self.wants_reference_perplexity and held_out and not any(sample.references for sample in held_out):
            raise SettingError(["metrics"], f"{REFERENCE_PERPLEXITY} needs references. Name them in data.ground_truth.")

    @property
    def iterations(self) -> int:
        run, prompts_each = self.config.run, self.config.env.n_envs // self.config.algorithm.rows_per_prompt
        if run.epochs is not None:
            return math.ceil(run.epochs * len(self.train) / prompts_each)
        return run.iterations or DEFAULT_ITERATIONS

    @property
    def iterations_per_epoch(self) -> float:
        return len(self.train) / (self.config.env.n_envs // self.config.algorithm.rows_per_prompt)

    @property
    def wants_reference_perplexity(self) -> bool:
        return any(entry.id == REFERENCE_PERPLEXITY for entry in self.config.metrics)

    @property
    def n_held_out(self) -> int:
        """The number of prompts in an evaluation."""
        own = (self.config.eval.limit or OWN_SAMPLES) if self.env_makes_samples and not self.train else 0
        return sum(map(len, self.eval.values())) or own

    @functools.cached_property
    def digests(self) -> dict[str, str]:
        """A resumed run knows its samples again by these. The questions are the same in any wording."""
        held_out = [sample for samples in self.eval.values() for sample in samples]
        questions = hashlib.sha256(np.sort(self._splitter.hashes(held_out)).tobytes()).hexdigest()
        return {"train": samples_digest(self.train), "eval": samples_digest(held_out), "questions": questions}

    def settle(self, section: str, **keys: Any) -> None:
        """Sets defaults that had to be worked out here. `config.yaml` gets them, and a resumed run keeps them."""
        self._complete_config(section, **keys)
        self.settled |= {f"{section}.{key}": value for key, value in keys.items()}

    def env_fns(self) -> list[Callable[[], TextGenEnv]]:
        config, plain = self.config, self.env_class is TextGenEnv and not self.config.env.tools
        kwargs = {
            **({"tokenizer": Vocabulary.of(self.tokenizer)} if plain else self._what_encodes()),
            "reward_function": self.reward if config.rewards else load_reward(nothing_more),
            "max_prompt_length": config.env.max_prompt_length,
            "max_episode_length": config.env.max_episode_length,
            "prompt_truncation_side": config.data.truncation_side,
            "chat_template_kwargs": config.data.chat_template_kwargs,
            # Those that are left at their defaults are a subclass's to set.
            **config.env.model_dump(include=_TURN_KEYS, exclude_defaults=True),
            **({"tools": config.env.tools} if config.env.tools else {}),
        }
        return [functools.partial(self.env_class, **kwargs | self._env_args)] * config.env.n_envs

    def is_whole(self, samples: list[Sample]) -> bool:
        """Whether they are pairs or transcripts, whose length limit is the two limits' sum."""
        return self.config.algorithm.learns_from == "pairs" or any(isinstance(each, Transcript) for each in samples)

    def check_trainable(self) -> None:
        if self._splitter.samples and not self.train:
            problem = "has every prompt of data.train, which leaves none to train on. Use data.eval_size,"
            raise SettingError(["data", "eval"], f"{{key}} {problem} {ALLOW}")
        if not self.train and not (self.config.algorithm.is_sampled and self.env_makes_samples):
            raise SettingError(["data", "train"], "{key} is required for training.")
        if self.config.run.patience is not None and self.train and not self.eval:
            raise SettingError(["run", "patience"], "{key} counts evaluations, which need data.eval or data.eval_size.")
        for tracker in self.config.run.trackers:
            require(tracker.id, tracker.id)

    @property
    def env_makes_samples(self) -> bool:
        return self.env_class is not TextGenEnv

    def _complete_config(self, section: str, **keys: Any) -> None:
        """With what was found out here, since the policy is made from the config."""
        self.config = self.config.model_copy(update={section: getattr(self.config, section).model_copy(update=keys)})

    def _subclass_kwargs(self, samples: list[Sample]) -> dict[str, Any] | None:
        """A subclass may have tools of its own. It is asked only where it does not encode the prompts itself."""
        settings = self.config.env
        is_own = self.env_class.__init__ is not TextGenEnv.__init__ or (self.env_makes_samples and settings.args)
        if not is_own or (self.config.algorithm.is_sampled and not any(sample.images for sample in samples)):
            return None
        envs = PooledEnvironments(self.env_fns()[:1], 0 if settings.n_workers == 0 else 1, settings.timeout)
        with contextlib.closing(envs):
            return envs.ask("get", [(0, "chat_template_kwargs")])[0]

    def _check_template(self, samples: list[Sample], model_config: Any) -> None:
        """Makes sampling stop where the chat template ends a turn."""
        config = self.config
        if model_config.is_encoder_decoder or all(isinstance(s.prompt, str) and not s.images for s in samples):
            return
        for sample in samples:
            self.encoder(sample)
        chats = self.encoder.chats  # Only now, as a processor may have brought the template.
        if config.algorithm.is_sampled and config.env.tools and not self.env_makes_samples:
            chats.check_turns()  # The environment would wait for its first chat, after the weights have loaded.
        end = chats.turns.last_end
        own_ids = listed(getattr(model_config.get_text_config(), "eos_token_id", None))
        eos_ids = [*Vocabulary.of(self.tokenizer).eos_ids, *own_ids, *config.env.args.get("eos_token_ids", ())]
        if not end or self.tokenizer.convert_tokens_to_ids(end) in eos_ids or end in config.sampling.stop:
            return
        if not config.algorithm.writes_text:
            return
        if config.model.eos_token is None and (config.env.stop_at_turn_end or not config.algorithm.is_sampled):
            self._complete_config("model", eos_token=end)

    def _count_cut_references(self) -> None:
        limit = self.config.env.max_episode_length
        samples = [sample for sample in self.train if not isinstance(sample, Transcript)]
        n_cut, total, is_exact = count_cuts(samples, self.encoder, limit, apart=self.is_encoder_decoder)
        if n_cut:
            self.cuts.append(
                f"{'' if is_exact else 'At least '}{n_cut} of the {total} references are over {limit} tokens, and are "
                "cut, so the model does not learn to end them. Raise env.max_episode_length."
            )
            logger.warning(self.cuts[-1])

    def _what_encodes(self) -> dict[str, Any]:
        """For an environment that may encode prompts of its own."""
        if is_processor(given := self.config.model.tokenizer):
            processor = copy.copy(given)
            processor.tokenizer = self.tokenizer
            return {"tokenizer": processor}
        args = processor_args(self.config.model)
        return {"tokenizer": self.tokenizer} | ({"processor_args": args} if args and self.sees_images else {})

    def _fit(self, samples: list[Sample], name: str) -> list[Sample]:
        algorithm, data = self.config.algorithm, self.config.data
        if self.is_whole(samples):
            kept, n_cut, n_checked = fit_whole(samples, algorithm, self.stored, data.overlong)
            kind = "pairs" if algorithm.learns_from == "pairs" else "transcripts"
            limit, cut = f"{self.stored.max_length} tokens, {THE_SUM}", "cut"
        else:
            kept, n_cut, n_checked = fit(samples, self.encoder, data.overlong)
            kind, limit, cut = "prompts", f"{self.encoder.max_length} tokens", f"cut on the {data.truncation_side}"
        if n_cut:
            among = f"{n_checked} {name} {kind}{' checked' if n_checked < len(samples) else ''}"
            fate = "dropped" if data.overlong == "drop" else cut
            self.cuts.append(f"{n_cut} of the {among} are over {limit}, and are {fate}.")
            logger.warning(self.cuts[-1])
        return kept


def _mixture(entries: list[RewardSettings], section: str) -> Mixture:
    parts = []
    for index, entry in enumerate(entries):
        if section == "rewards" or entry.id != REFERENCE_PERPLEXITY:
            with at_key(section, index):
                reward: Reward = entry.load()
            parts.append({"id": reward, "name": entry.name, "weight": entry.weight, "when": entry.when})
    return Mixture(parts)
