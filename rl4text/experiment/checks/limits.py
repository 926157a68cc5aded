"""Works out the length limits that a config leaves unset, from its samples and the model's context."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from rl4text.data.encoding.images import named
from rl4text.data.encoding.overlong import MAX_CHECKED, MAX_CHECKED_CHARACTERS, MAX_CHECKED_WITH_IMAGES, spread
from rl4text.data.encoding.prompts import PromptEncoder
from rl4text.data.encoding.stored import StoredEncoder
from rl4text.data.samples.references import answers_of, most_answer_tokens
from rl4text.envs.settings import SAMPLED_TOKENS, UNSEEN_TOKENS
from rl4text.envs.turns import Task
from rl4text.errors import UsageError
from rl4text.experiment.config.schema import Config
from rl4text.models.tokenizer import context_of
from rl4text.types import Sample

_NO_LIMIT = 2**31
_MOST_DOUBTFUL = 20_000
"""An RL run tokenises at most this many of the prompts that have more bytes than the context has tokens."""


class Ruler:
    """Measures samples with `fit`, and then gives the `limits` that hold them all.

    A token takes at least a byte. So only the samples with the most bytes are tokenised, and bytes bound the others.
    """

    def __init__(self, config: Config, model_configs: Sequence[Any]) -> None:
        """`model_configs` are those of the policy and of any teacher."""
        self._algorithm, self._overlong = config.algorithm, config.data.overlong
        self._prompt_limit, self._episode_limit = config.env.max_prompt_length, config.env.max_episode_length
        self.context = min(context_of(each) or _NO_LIMIT for each in model_configs)
        self._apart = model_configs[0].is_encoder_decoder
        self.longest_prompt = self.longest_answer = 0
        """These are in tokens, and cover only the samples that were tokenised."""
        self.longest_sample: Sample | None = None
        self._prompt_bound = self._answer_bound = 0
        self._has_images = False

    def fit(self, samples: list[Sample], encoder: PromptEncoder, *, is_held_out: bool) -> list[Sample]:
        """Refuses a sample that the model's context cannot hold or, if `data.overlong` is drop, leaves it out."""
        if not samples or (self._prompt_limit and (self._episode_limit or self._algorithm.is_sampled)):
            return samples
        self._encoder = encoder.with_limit(self._prompt_limit or self.context, encoder.side)
        self._stored = StoredEncoder(self._encoder, _NO_LIMIT, apart=self._apart, cuts_answers=False)
        prompts_N = np.fromiter(map(self._encoder.most_tokens, samples), np.int64, len(samples))
        answers_N = np.zeros_like(prompts_N)
        if not self._algorithm.is_sampled:
            answers_N[:] = [self._most_answer_tokens(sample, is_held_out) for sample in samples]
        is_measured_N, dropped = self._worth_measuring(samples, prompts_N, answers_N), set()
        for index in np.flatnonzero(is_measured_N).tolist():
            prompt, answer = self._measure(sample := samples[index], is_held_out)
            if self._room_after(prompt) >= self._least_room(answer):
                self.longest_sample = sample if prompt > self.longest_prompt else self.longest_sample
                self.longest_prompt = max(self.longest_prompt, prompt)
                self.longest_answer = max(self.longest_answer, answer)
            elif self._overlong == "drop":
                dropped.add(index)
            else:
                raise self._refusal(sample, prompt, answer)
        if len(dropped) == len(samples):
            raise UsageError(f"data.overlong drops every sample: none fits the context of {self.context} tokens.")
        self._prompt_bound = int(prompts_N[~is_measured_N].max(initial=self._prompt_bound))
        self._answer_bound = int(answers_N[~is_measured_N].max(initial=self._answer_bound))
        return [sample for index, sample in enumerate(samples) if index not in dropped] if dropped else samples

    def limits(self, *, env_makes_prompts: bool) -> tuple[int, int]:
        """Returns `max_prompt_length` and `max_episode_length`."""
        wanted = max(SAMPLED_TOKENS, self.longest_answer)
        if not self._algorithm.writes_text:  # A reward model keeps this limit for the texts that it will score.
            wanted = max(self.longest_answer, self._answer_bound) + (0 if self._prompt_limit else UNSEEN_TOKENS)
        if self._prompt_limit:
            return self._prompt_limit, self._episode_limit or max(1, min(wanted, self._room_after(self._prompt_limit)))
        # In a tight context, untokenised prompts get a quarter of the room left, or half if none was tokenised.
        share = (self.context - self.longest_prompt) // (4 if self.longest_prompt else 2)
        bound = max(self.longest_prompt, self._prompt_bound)
        bound += UNSEEN_TOKENS if env_makes_prompts or self._has_images else 0
        has_unmeasured = self._prompt_bound > self.longest_prompt or self._has_images or not self.longest_prompt
        reserved = min(bound, self.longest_prompt + share * has_unmeasured)
        episode = self._episode_limit or min(wanted, self._room_after(reserved))
        return max(1, min(bound, self.context - (0 if self._apart else episode))), episode

    def _worth_measuring(self, samples: list[Sample], prompts_N: np.ndarray, answers_N: np.ndarray) -> np.ndarray:
        """Marks the longest samples, those that may not fit, and a few with images, which bytes do not measure."""
        prompts_N = np.minimum(prompts_N, self._prompt_limit or _NO_LIMIT)
        order_N = np.argsort(-(prompts_N + answers_N), kind="stable")
        is_doubtful_N = prompts_N + (self._episode_limit or np.maximum(answers_N, SAMPLED_TOKENS)) > self.context
        is_pictured_N = np.fromiter((bool(sample.images) for sample in samples), bool, len(samples))
        self._has_images |= bool(is_pictured_N.any())
        if self._overlong != "truncate":
            is_doubtful_N |= is_pictured_N
        elif self._algorithm.is_sampled:
            is_doubtful_N[order_N[_MOST_DOUBTFUL:]] = False
        longest = order_N[:MAX_CHECKED]
        n_affordable = np.searchsorted((prompts_N + answers_N)[longest].cumsum(), MAX_CHECKED_CHARACTERS) + 1
        longest = longest[:n_affordable]
        is_doubtful_N[longest[~is_pictured_N[longest]]] = True
        is_doubtful_N[spread(np.flatnonzero(is_pictured_N).tolist(), MAX_CHECKED_WITH_IMAGES)] = True
        return is_doubtful_N

    def _most_answer_tokens(self, sample: Sample, is_held_out: bool) -> int:
        with _ignoring_errors(is_held_out):
            return most_answer_tokens(sample, pairs=self._algorithm.learns_from == "pairs")
        return 0

    def _measure(self, sample: Sample, is_held_out: bool) -> tuple[int, int]:
        """Counts the tokens of the prompt, up to the user's limit, and of the longest answer that is trained on."""
        algorithm, prompt, answer = self._algorithm, self._encoder.length(sample), 0
        if not algorithm.is_sampled and algorithm.has_answer(sample) and (self._prompt_limit or prompt <= self.context):
            with _ignoring_errors(is_held_out):
                for seed in range(1 if algorithm.learns_from == "pairs" else len(answers_of(sample))):
                    for row in algorithm.stored_rows(Task(seed, sample), self._stored):
                        prompt, answer = max(prompt, len(row.prompt_ids)), max(answer, len(row.ids))
        return min(prompt, self._prompt_limit or prompt), answer

    def _room_after(self, prompt: int) -> int:
        if self._apart:  # The encoder and the decoder each have their own context.
            return self.context - 1 if prompt <= self.context else 0
        return self.context - prompt

    def _least_room(self, answer: int) -> int:
        """Returns the room that an answer needs. `drop` asks more, as a long prompt would shorten all completions."""
        is_strict = self._overlong == "drop" and self._algorithm.is_sampled
        return self._episode_limit or max(1, answer, min(SAMPLED_TOKENS, self.context // 2) * is_strict)

    def _refusal(self, sample: Sample, prompt: int, answer: int) -> UsageError:
        problem, keys = f"The prompt of {named(sample)} does not fit", "env.max_prompt_length"
        if self._room_after(prompt) > 0:
            rest = (
                f"env.max_episode_length ({self._episode_limit})" if self._episode_limit else f"its answer ({answer})"
            )
            problem = f"The prompt of {named(sample)} ({prompt} tokens) and {rest} do not fit"
            keys += "" if self._episode_limit else " and env.max_episode_length"
        advice = f"To leave such samples out, set data.overlong to drop. To cut them, set {keys}."
        return UsageError(f"{problem} the model's context of {self.context} tokens. {advice}")


def _ignoring_errors(is_held_out: bool) -> contextlib.suppress:
    """Ignores usage errors in held-out samples, whose ground truth may be meant only for a reward."""
    return contextlib.suppress(*[UsageError] if is_held_out else [])
