"""All that can be checked and prepared before any weights load."""

import contextlib
import copy
import functools
import hashlib
import itertools
import logging
import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from rl4text.data.chats.by_default import as_text
from rl4text.data.encoding.completeness import check_samples
from rl4text.data.encoding.images import named
from rl4text.data.encoding.overlong import fit
from rl4text.data.encoding.prompts import EncodedPrompt, PromptEncoder
from rl4text.data.encoding.stored import StoredEncoder
from rl4text.data.load import load_data, texts_to_chats
from rl4text.data.samples.references import count_cuts
from rl4text.data.samples.transcripts import Transcript
from rl4text.data.sources.named import all_sources, named_sources
from rl4text.data.splits import ALLOW, Splitter
from rl4text.envs.games import GameEnv
from rl4text.envs.settings import MOST_EPISODES, SAMPLED_TOKENS
from rl4text.errors import printable
from rl4text.experiment.checks.limits import Ruler
from rl4text.experiment.checks.overlong import fit_whole, limit_in_words
from rl4text.experiment.checks.refusals import check_code, check_curriculum, check_pass_at_k
from rl4text.experiment.checks.sources import REFERENCE_PERPLEXITY, SourceSetup, mixture_of
from rl4text.experiment.config.schema import Config
from rl4text.experiment.folder.origin import Past, samples_digest, sources_digest
from rl4text.experiment.run.display import say
from rl4text.models.tokenizer import load_config
from rl4text.support.imports import require
from rl4text.support.settings import SettingError, at_key
from rl4text.training.checks import check_engine, check_images
from rl4text.training.config import default_learning_rate
from rl4text.training.setup import Setup
from rl4text.types import Sample

if TYPE_CHECKING:
    from rl4text.agents.base import Agent

logger = logging.getLogger("rl4text")

DEFAULT_ITERATIONS = 20
OWN_SAMPLES = 64
"""An evaluation has so many episodes where the environment makes its samples, unless `eval.limit` is given."""


class Plan(Setup[Config]):
    """A setup with its data. The checks that import no torch come first, so that most mistakes show at once."""

    def __init__(self, config: Config, past: Past | None = None, kept: Mapping[str, Any] | None = None) -> None:
        """By default, `past` is read from the runs that the model comes from. `kept` has a stored run's defaults."""
        self.past = past or Past.of_models([config.model.name, config.model.adapter])
        self.settled: dict[str, Any] = {}
        self._kept = kept or {}
        loaded = load_data(config.data, form=config.algorithm.learns_from)
        self._splitter = Splitter(config.data, loaded.train, loaded.eval, sources_digest(config.data.train))
        data = self.past.split(self._splitter, allow_trained=config.eval.allow_trained)
        self.trained = data.trained
        self.rewards, self.metrics = mixture_of(config.rewards, "rewards"), mixture_of(config.metrics, "metrics")
        super().__init__(config, self.rewards if config.rewards else None)
        self._set_up_sources()
        check_code(config)
        check_curriculum(config)
        check_pass_at_k(config, [part.reward.name for setup in self.setups.values() for part in setup.rewards._parts])

        self.read_model()
        if any(setup.agent_makes_prompts for setup in self.setups.values()):
            self.settle("env", **{key: self._kept.get(f"env.{key}", n) for key, n in self.agent_limits().items()})
        model_config = self.model_config
        sampled = [data.train if config.algorithm.is_sampled else [], *data.eval.values()]
        check_engine(config, sampled, model_config, len(self.tokenizer))
        check_images([data.train, *data.eval.values()], model_config)
        self.make_encoder(self._samples_of(self, data.train))
        for own in self._own.values():
            own.follow(self)
            with own.naming_its_keys():
                own.check_episodes()
                own.make_encoder(self._samples_of(own, data.train))
        self._choose_chat([sample for samples in (data.train, *data.eval.values()) for sample in samples])
        strict, form, writes_text = config.data.strict, config.algorithm.learns_from, config.algorithm.writes_text
        for samples, setup in itertools.product([data.train, *data.eval.values()], self.setups.values()):
            samples = self._samples_of(setup, samples)
            check_samples(samples, setup.encoder, form, model_config, strict=strict, writes_text=writes_text)
            if setup.user_agent:
                with at_key("env", "agent"):
                    setup.user_agent.check(samples)
        self.cuts: list[str] = []
        self.train, self.eval = config.algorithm.usable_samples(data.train), data.eval
        self._choose_limits()
        self.train = self._by_encoder(self._fit, self.train, name="training")
        self.eval = {
            name: self._by_encoder(self._fit, samples, name=name)[: config.eval.limit]
            for name, samples in self.eval.items()
        }

        if config.run.iterations is None and config.run.epochs is None:
            has_epochs = self.train and not config.algorithm.is_sampled
            self.settle("run", **({"epochs": 1.0} if has_epochs else {"iterations": DEFAULT_ITERATIONS}))
        if (rate := default_learning_rate(config.algorithm, config.model)) is not None:
            self.settle("algorithm", learning_rate=self._kept.get("algorithm.learning_rate", rate))
        if self.n_held_out * config.eval.n > MOST_EPISODES:
            problem = f"may have at most {MOST_EPISODES:,} completions, not {self.n_held_out * config.eval.n:,}."
            raise SettingError(["eval"], f"An evaluation {problem} Lower eval.n, or set a lower eval.limit.")

        held_out = [sample for samples in self.eval.values() for sample in samples]
        firsts = [*self.train[:1], *held_out[:1]]
        if not self.is_encoder_decoder and any(
            sample.images or not isinstance(sample.prompt, str) for sample in firsts
        ):
            for sample in firsts:
                self.encode(sample)  # A processor may bring the template.
            for each in self, *self._own.values():
                each.stop_at_turn_end()
        if config.algorithm.learns_from == "answers" and config.env.max_episode_length:
            self._count_cut_references()
        check_when = self.past.own_old_split is None  # A run of an old format may have begun with any `when`.
        train, held_out = list(map(as_text, self.train)), list(map(as_text, held_out))
        for setup in self.setups.values():
            own_train, own_held_out = self._samples_of(setup, train), self._samples_of(setup, held_out)
            is_shared = setup.config.rewards is self.config.rewards  # Then a `when` may be meant for another source.
            others = [*train, *held_out] if is_shared and self._own else own_held_out
            setup.rewards.prepare(own_train or own_held_out, others=others, check_when=check_when)
        for own in self._own.values():
            own.follow(self)
        for name, metrics in self.source_metrics.items():
            metrics.prepare([sample for sample in held_out if sample.source == name])
        self.metrics.prepare(held_out, others=train, check_when=check_when)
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

    def encode(self, sample: Sample) -> EncodedPrompt:
        """Encodes a prompt with the tools of its source."""
        return self._setup_of(sample).encoder(sample)

    def start_agent(self) -> "Agent":
        from rl4text.agents.by_source import AgentBySource

        if not self._own:
            return super().start_agent()
        with contextlib.ExitStack() as stack:
            agents = {
                name: stack.enter_context(contextlib.closing(Setup.start_agent(setup)))
                for name, setup in self.setups.items()
            }
            stack.pop_all()
        return AgentBySource(agents)

    def only(self, name: str | None) -> "Plan":
        """Returns the plan of a run with only one of `setups`, and its samples."""
        plan, setup = copy.copy(self), self.setups[name]
        vars(plan).update(vars(setup), _own={}, setups={None: plan}, train=self._samples_of(setup, self.train))
        plan.eval = {name: own for name, samples in self.eval.items() if (own := self._samples_of(setup, samples))}
        return plan

    def settle(self, section: str, **keys: Any) -> None:
        """Sets defaults that had to be worked out here. `config.yaml` gets them, and a resumed run keeps them."""
        self.complete(section, **keys)
        self.settled |= {f"{section}.{key}": value for key, value in keys.items()}

    def is_whole(self, samples: list[Sample]) -> bool:
        """Whether they are pairs or transcripts, whose prompt and answer are encoded together."""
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

    def _set_up_sources(self) -> None:
        """Sets `setups` by the name of a source. Under None is the plan itself, if any sample is left to it."""
        data = self.config.data
        named = {one.name: one for one in reversed(all_sources(data)) if one.source.given("env", "rewards")}
        self._own = {name: SourceSetup(self.config, one) for name, one in reversed(named.items())}
        samples = itertools.chain(self._splitter.samples, *self._splitter.eval.values())
        is_used = (data.train is None and self.env_makes_samples) or any(one.source not in named for one in samples)
        self.setups: dict[str | None, Plan | SourceSetup] = {None: self} if is_used or not named else {}
        self.setups.update(self._own.items())
        evaluated = named_sources(data, "train" if data.eval_size else "eval")
        self.source_metrics = {
            one.name: mixture_of(one.source.metrics, *one.key, "metrics") for one in evaluated if one.source.metrics
        }

    def _setup_of(self, sample: Sample) -> "Plan | SourceSetup":
        return self._own.get(sample.source or "", self)

    def _samples_of(self, setup: "Plan | SourceSetup", samples: list[Sample]) -> list[Sample]:
        return [sample for sample in samples if self._setup_of(sample) is setup] if self._own else samples

    def _by_encoder(self, fit: Callable[..., list[Sample]], samples: list[Sample], **keys: Any) -> list[Sample]:
        """Returns what `fit` keeps of the samples, if it is given each source's with their encoder."""
        runs = itertools.groupby(samples, self._setup_of) if self._own else [(self, samples)]
        return [kept for setup, own in runs for kept in fit(list(own), setup.encoder, **keys)]

    def _choose_chat(self, samples: list[Sample]) -> None:
        """Where `data.chat` is unset, text prompts go through the chat template, unless an earlier stage's did not."""
        config = self.config
        if pictured := next((sample for sample in samples if sample.images), None):
            self.encoder.find_template(pictured)
        template = self.encoder.chats.template
        has_own_prompts = self.env_makes_samples and not samples and not issubclass(self.env_class, GameEnv)
        if config.data.chat is None and template.source:
            if self.past.prompts_were_text and config.model.chat_template is None and config.data.system is None:
                self.settle("data", chat=False)
                say("Text prompts stay plain text, as in the model's last run. For the chat template, set data.chat.")
            elif (texts_to_chats(samples, template) or has_own_prompts) and not self.agent_makes_prompts:
                say("Text prompts go through the model's chat template. For plain text, set data.chat to false.")
        self.presets = self.presets._replace(texts_are_chats=self.config.data.chat is not False)

    def _choose_limits(self) -> None:
        """Works out the length limits that are unset. Only that of sampling is stored, so other data is not cut."""
        config, given = self.config, self.config.env
        teacher = getattr(config.algorithm, "teacher", None)
        ruler = Ruler(config, [self.model_config, *([load_config(teacher)] if teacher else [])])
        n_samples = len(self.train) + sum(map(len, self.eval.values()))
        self.train = self._by_encoder(ruler.fit, self.train, is_held_out=False)
        self.eval = {
            name: self._by_encoder(ruler.fit, samples, is_held_out=True) for name, samples in self.eval.items()
        }
        if n_dropped := n_samples - len(self.train) - sum(map(len, self.eval.values())):
            self._note_cut(f"{n_dropped} of the {n_samples} samples are too long for the context, and are dropped.")
        env_makes_prompts = any(setup.env_makes_samples or setup.user_agent for setup in self.setups.values())
        prompt, episode = ruler.limits(env_makes_prompts=env_makes_prompts)
        self.config = config.model_copy(update={"env": given.with_limits(prompt, episode)})
        if not (given.max_prompt_length and given.max_episode_length):
            self.check_limits(prompt, episode)
        if given.max_episode_length is None and config.algorithm.is_sampled:
            self.settle("env", max_episode_length=episode)
            if episode < SAMPLED_TOKENS:
                longest = (
                    f" The longest prompt is that of {named(ruler.longest_sample)}." if ruler.longest_sample else ""
                )
                say(printable(f"The model's context leaves {episode} tokens for a completion.{longest}"))
        if given.max_prompt_length is None:
            self.presets = self.presets._replace(uncut_limit=prompt)
            for setup in self, *self._own.values():
                setup.encoder = setup.encoder.with_limit(prompt, None)
        cuts_answers = given.max_episode_length is not None
        self.stored = StoredEncoder(self.encoder, episode, apart=self.is_encoder_decoder, cuts_answers=cuts_answers)
        self.longest = (
            given.max_prompt_length or ruler.longest_prompt,
            given.max_episode_length or ruler.longest_answer or episode,
        )
        """The tokens of the longest prompt and of the longest answer that training is expected to meet."""

    def _count_cut_references(self) -> None:
        limit = self.config.env.limits[1]
        samples = [sample for sample in self.train if not isinstance(sample, Transcript)]
        n_cut, total, is_exact = count_cuts(samples, self.encoder, limit, apart=self.is_encoder_decoder)
        if n_cut:
            self._note_cut(
                f"{'' if is_exact else 'At least '}{n_cut} of the {total} references are over {limit} tokens, and are "
                "cut, so the model does not learn to end them. Raise env.max_episode_length."
            )

    def _note_cut(self, message: str) -> None:
        self.cuts.append(message)
        logger.warning(message)

    def _fit(self, samples: list[Sample], encoder: PromptEncoder, name: str) -> list[Sample]:
        """Applies `data.overlong` to the samples that are over a limit which the user set."""
        algorithm, data, is_whole = self.config.algorithm, self.config.data, self.is_whole(samples)
        if encoder.side is None and not (is_whole and self.stored.answer_limit):
            return samples
        if is_whole:
            kept, n_cut, n_checked = fit_whole(samples, algorithm, self.stored, data.overlong)
            kind = "pairs" if algorithm.learns_from == "pairs" else "transcripts"
            limit, cut = limit_in_words(algorithm, self.stored), "cut"
        else:
            kept, n_cut, n_checked = fit(samples, encoder, data.overlong)
            kind, limit, cut = "prompts", f"{encoder.max_length} tokens", f"cut on the {data.truncation_side}"
        if n_cut:
            among = f"{n_checked} {name} {kind}{' checked' if n_checked < len(samples) else ''}"
            fate = "dropped" if data.overlong == "drop" else cut
            self._note_cut(f"{n_cut} of the {among} are over {limit}, and are {fate}.")
        return kept
