"""A language model as an SB3 policy."""

import functools
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import Schedule
from torch import Tensor, nn

from rl4text.data.prompts import PromptEncoder
from rl4text.envs.spaces import limits_of
from rl4text.errors import UsageError
from rl4text.models.inputs import Ids, pad
from rl4text.models.lm import LanguageModel
from rl4text.models.load import choose_device, copy_sharing_frozen, load_model, save_model
from rl4text.models.logprobs import entropy, log_distribution
from rl4text.models.sample import Sampler, pick
from rl4text.models.settings import EvalSampling, ModelSettings, Sampling
from rl4text.models.tokenizer import (
    Vocabulary,
    check_context,
    load_config,
    load_processor,
    load_tokenizer,
    sees_images,
    warn_of_rope_switch,
)
from rl4text.support.settings import SettingError, listed
from rl4text.types import Prompt, Sample


class TextPolicy(BasePolicy):
    """A causal or encoder-decoder Hugging Face model, for `TextGenEnv`.

    `model` and `sampling` are a config's sections of those names, and `model` may be a loaded one. The policy keeps
    the pretrained weights as they are, keeps dropout off, and skips SB3's preprocessing, which makes floats of ids.
    """

    def __init__(
        self,
        observation_space: spaces.Dict,
        action_space: spaces.Discrete,
        lr_schedule: Schedule,
        *,
        model: Any = None,
        sampling: Mapping[str, Any] | Sampling | None = None,
        with_critic: bool = True,
        use_sde: bool = False,
        optimizer_class: type[torch.optim.Optimizer] = torch.optim.AdamW,
        optimizer_kwargs: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(
            observation_space, action_space, optimizer_class=optimizer_class, optimizer_kwargs=optimizer_kwargs
        )
        if model is None:
            raise UsageError('TextPolicy needs a model, as in policy_kwargs={"model": "distilbert/distilgpt2"}.')
        if use_sde:
            raise UsageError("gSDE is for continuous actions, and TextPolicy's are tokens.")
        self.settings = ModelSettings.parse(model, "model")
        self.sampling = Sampling.parse(sampling or {}, "sampling")
        if self.settings.critic is not None and not with_critic:
            raise SettingError(["model", "critic"], "{key} does not apply: this algorithm has no critic.")
        self.max_prompt_length, self.max_episode_length = limits_of(observation_space)
        check_context(load_config(self.settings), self.max_prompt_length, self.max_episode_length)
        self.tokenizer = load_tokenizer(self.settings)
        self.chat_template_kwargs: Mapping[str, Any] = {}

        self.lm = load_model(self.settings, choose_device(self.settings.device))
        warn_of_rope_switch(self.lm.net.config, self.max_prompt_length + self.max_episode_length)
        self.vocabulary = self._vocabulary(int(action_space.n))
        self.critic = copy_sharing_frozen(self.lm) if self.settings.critic == "separate" else None
        self.value_head = _zero_linear(self.lm.hidden_size, self.lm.device) if with_critic else None
        defaults: dict[str, Any] = {"weight_decay": 0.0, "fused": True} if optimizer_class is torch.optim.AdamW else {}
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        self.optimizer = optimizer_class(trained, **{"lr": lr_schedule(1), **defaults, **self.optimizer_kwargs})

    def generate(
        self, prompts: Sequence[Prompt | Sample] | str, *, max_new_tokens: int | None = None, **sampling: Any
    ) -> list[str]:
        """A completion for each text, chat or sample. `sampling` overrides the policy's, and may have `num_beams`."""
        if self.tokenizer is None:
            raise UsageError('generate needs a tokenizer, as in policy_kwargs={"model": {"name": m, "tokenizer": t}}.')
        settings = EvalSampling.parse({**self.sampling.model_dump(), **sampling})
        samples = [prompt if isinstance(prompt, Sample) else Sample(prompt) for prompt in listed(prompts)]
        budget = max_new_tokens or self.max_episode_length
        processor = functools.partial(load_processor, self.settings)
        encode = PromptEncoder(
            self.tokenizer, None, chat_template_kwargs=self.chat_template_kwargs, load_processor=processor
        )
        ids = [encode(sample).ids for sample in samples]
        check_context(self.lm.net.config, max(map(len, ids), default=0), budget)
        vocabulary = replace(self.vocabulary, stop=tuple(settings.stop))
        turns = Sampler(self.lm, settings, vocabulary)(
            ids, [budget] * len(ids), torch.randint(2**32, [len(ids)]).tolist()
        )
        return [
            vocabulary.continuation(
                prompt if isinstance(sample.prompt, str) and not sample.images else (),
                turn.tokens[:-1] if turn.tokens[-1] in vocabulary.eos_ids else turn.tokens,
            )
            for sample, prompt, turn in zip(samples, ids, turns, strict=True)
        ]

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Writes the model and its tokenizer or processor, for `from_pretrained`. LoRA is merged in."""
        if sees_images(self.lm.net.config):
            try:
                load_processor(self.settings).save_pretrained(folder)
            except UsageError as error:  # One that was trained on text alone has not needed it.
                logging.getLogger("rl4text").warning("The model is saved without its processor. %s", error)
        save_model(self.lm, self.tokenizer, Path(folder))

    def _values(self, hidden_NH: Tensor) -> Tensor:
        """From the critic's hidden states, or the policy's where they share them."""
        assert self.value_head is not None
        with torch.autocast(hidden_NH.device.type, enabled=False):
            return self.value_head(hidden_NH.float())[:, 0]

    def train(self, mode: bool = True) -> "TextPolicy":
        return super().train(False)

    # What follows is for stock SB3, which acts and learns a token at a time.

    def forward(self, obs: dict[str, Tensor], deterministic: bool = False) -> tuple[Tensor, Tensor, Tensor]:
        rows = _Rows(obs)
        hidden_BH = rows.hidden(self.lm)
        logp_BV = self._log_distribution(hidden_BH)
        tokens_B = self._choose(logp_BV, rows, deterministic)
        return tokens_B, self._values_of(rows, hidden_BH), logp_BV.gather(1, tokens_B[:, None])[:, 0]

    def evaluate_actions(self, obs: dict[str, Tensor], actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        rows = _Rows(obs)
        hidden_BH = rows.hidden(self.lm)
        logp_BV = self._log_distribution(hidden_BH)
        return self._values_of(rows, hidden_BH), logp_BV.gather(1, actions.long().view(-1, 1))[:, 0], entropy(logp_BV)

    def predict_values(self, obs: dict[str, Tensor]) -> Tensor:
        return self._values(_Rows(obs).hidden(self.critic or self.lm))[:, None]

    def _predict(self, observation: Any, deterministic: bool = False) -> Tensor:
        rows = _Rows(observation)
        return self._choose(self._log_distribution(rows.hidden(self.lm)), rows, deterministic)

    def _values_of(self, rows: "_Rows", hidden_BH: Tensor) -> Tensor:
        return self._values(hidden_BH if self.critic is None else rows.hidden(self.critic))[:, None]

    def _log_distribution(self, hidden_BH: Tensor) -> Tensor:
        return log_distribution(self.lm.logits(hidden_BH), self.sampling.training_temperature)

    def _choose(self, logp_BV: Tensor, rows: "_Rows", deterministic: bool) -> Tensor:
        settings = self.sampling.model_copy(update={"temperature": 0}) if deterministic else self.sampling
        too_short_B = rows.n_written_B < settings.min_new_tokens
        uniform_B = 1 - torch.rand(len(logp_BV), device=logp_BV.device)
        tokens_B = pick(logp_BV.detach(), settings, self.vocabulary, too_short_B, uniform_B)
        for row, written in enumerate(rows.written):  # The environment may not know the stop texts, but it knows EOS.
            if self.vocabulary.stops(written):
                tokens_B[row] = min(self.vocabulary.eos_ids)
        return tokens_B

    def _vocabulary(self, n_actions: int) -> Vocabulary:
        size = self.lm.vocabulary_size
        if n_actions > size and (self.tokenizer is None or len(self.tokenizer) != n_actions):
            raise UsageError(f"The environment's tokenizer has {n_actions} tokens, and the model only {size}.")
        if self.tokenizer is None and self.sampling.stop:
            raise SettingError(["sampling", "stop"], "{key} needs model.tokenizer.")
        blank = Vocabulary(None, n_actions, 0, frozenset(), frozenset())
        vocabulary = blank if self.tokenizer is None else replace(Vocabulary.of(self.tokenizer), size=n_actions)
        config = self.lm.net.generation_config
        eos_ids = [id for id in listed(config.eos_token_id) if id is not None and id < n_actions]
        if self.settings.eos_token is not None:  # So that the saved model stops there too.
            config.eos_token_id = sorted(vocabulary.eos_ids.union(eos_ids))
        image_ids = tuple(id for id in self.lm.image_ids if id < n_actions)
        return replace(vocabulary, image_ids=image_ids).ending_on(eos_ids, self.sampling.stop)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return {
            "observation_space": self.observation_space,
            "action_space": self.action_space,
            "lr_schedule": self._dummy_schedule,
            "model": self.settings,
            "sampling": self.sampling,
            "with_critic": self.value_head is not None,
        }


class _Rows:
    """A batch of observations, as each one's prompt and the tokens written since."""

    def __init__(self, obs: Mapping[str, Tensor]) -> None:
        starts_B, ends_B = obs["prompt_length"].long()[:, 0], obs["attention_mask"].long().sum(1)
        rows = list(zip(obs["input_ids"].long().tolist(), starts_B.tolist(), ends_B.tolist(), strict=True))
        self.prompts: list[Ids] = [ids[:start] for ids, start, _ in rows]
        self.written: list[Ids] = [ids[start:end] for ids, start, end in rows]
        self.n_written_B = ends_B - starts_B

    def hidden(self, model: LanguageModel) -> Tensor:
        """BH: the states that predict the next token."""
        if any(id in prompt for id in model.image_ids for prompt in self.prompts):
            raise UsageError("An observation holds no pixels, so prompts with images need rl4text's own trainers.")
        tokens_BT, _ = pad([[*written, 0] for written in self.written], "right", model.device)
        hidden_BTH = model.hidden(self.prompts, tokens_BT, (self.n_written_B + 1).tolist())
        return hidden_BTH[torch.arange(len(tokens_BT)), self.n_written_B]


def _zero_linear(size: int, device: torch.device) -> nn.Linear:
    layer = nn.Linear(size, 1, device=device)
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer
