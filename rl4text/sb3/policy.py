"""A language model as an SB3 policy."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import Schedule
from torch import Tensor

from rl4text import migrations
from rl4text.envs.spaces import limits_of
from rl4text.errors import UsageError
from rl4text.models.forward.inputs import Ids, pad
from rl4text.models.forward.logprobs import entropy, log_distribution
from rl4text.models.lm import LanguageModel
from rl4text.models.model import Policy
from rl4text.models.settings import EvalSampling, ModelSettings, Sampling
from rl4text.sampling.generate import generate
from rl4text.sampling.sampler import SamplingParams
from rl4text.sampling.tokens import DrawRule
from rl4text.sampling.vllm.limits import refusal
from rl4text.support.settings import listed
from rl4text.training.optimizer import make_optimizer
from rl4text.types import Prompt, Sample

_CORE_ATTRIBUTES = (
    *("settings", "sampling", "tokenizer", "vocabulary", "chat_template_kwargs", "optimizer"),
    *("max_prompt_length", "max_episode_length"),
)
"""`TextPolicy` reads and sets these attributes on `core`, the policy that the loop trains."""


class TextPolicy(BasePolicy):
    """A causal or encoder-decoder Hugging Face model, for `TextGenEnv`.

    `model` and `sampling` are a config's sections of those names, and `model` may be a loaded one. The policy keeps
    the pretrained weights as they are, keeps dropout off, and skips SB3's preprocessing, which makes floats of ids.
    """

    core: Policy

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
        core = model
        if not isinstance(core, Policy):
            sections = ModelSettings.parse(model, "model"), Sampling.parse(sampling or {}, "sampling")
            core = Policy(*sections, int(action_space.n), limits_of(observation_space), with_critic=with_critic)
            core.optimizer = make_optimizer(core, optimizer_class, lr_schedule(1), self.optimizer_kwargs)
        self._adopt(core)

    def _adopt(self, core: Policy) -> None:
        vars(self)["core"] = core  # As a submodule, it would prefix the name of every saved weight.
        self.lm, self.critic, self.value_head = core.lm, core.critic, core.value_head

    def __getattr__(self, name: str) -> Any:
        return getattr(self.core, name) if name in _CORE_ATTRIBUTES else super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _CORE_ATTRIBUTES or name in ("lm", "critic", "value_head"):
            setattr(self.core, name, value)
        if name not in _CORE_ATTRIBUTES:
            super().__setattr__(name, value)

    def generate(
        self,
        prompts: Sequence[Prompt | Sample] | str,
        *,
        n: int = 1,
        max_new_tokens: int | None = None,
        **sampling: Any,
    ) -> list[str]:
        """Returns `n` completions of each prompt. `sampling` overrides the policy's, and may have `num_beams`."""
        if not isinstance(n, int) or n < 1:
            raise UsageError(f"n should be a whole number of at least 1, not {n!r}.")
        settings = EvalSampling.parse({**self.sampling.model_dump(), **sampling})
        samples = [
            prompt if isinstance(prompt, Sample) else Sample(prompt) for prompt in listed(prompts) for _ in range(n)
        ]
        return generate(self.core, samples, max_new_tokens or self.max_episode_length, settings)

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Writes the model and its tokenizer or processor, for `from_pretrained`. LoRA is merged in."""
        self.core.save_pretrained(Path(folder))

    def train(self, mode: bool = True) -> "TextPolicy":
        return super().train(False)

    # The methods below serve stock SB3, which acts and learns a token at a time.

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """Loads weights. Stock SB3's files have no version, so an old release's adapter is told by its weights."""
        old = self.core
        if (lora := migrations.lora_of_state(old.settings, state_dict, self.state_dict())) is not None:
            sizes = int(old.vocabulary.size), (old.max_prompt_length, old.max_episode_length)
            settings = old.settings.model_copy(update={"lora": lora})
            core = Policy(settings, old.sampling, *sizes, with_critic=old.value_head is not None)
            rate = old.optimizer.param_groups[0]["lr"]
            core.optimizer = make_optimizer(core, self.optimizer_class, rate, self.optimizer_kwargs)
            self._adopt(core)
        return super().load_state_dict(state_dict, strict, assign)

    def forward(self, obs: dict[str, Tensor], deterministic: bool = False) -> tuple[Tensor, Tensor, Tensor]:
        if self.sampling.engine == "vllm":
            raise refusal("serve stock SB3's algorithms, which sample a token at a time")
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
        return self.core.values_of(_Rows(obs).hidden(self.critic or self.lm))[:, None]

    def _predict(self, observation: Any, deterministic: bool = False) -> Tensor:
        rows = _Rows(observation)
        return self._choose(self._log_distribution(rows.hidden(self.lm)), rows, deterministic)

    def _values_of(self, rows: "_Rows", hidden_BH: Tensor) -> Tensor:
        return self.core.values_of(hidden_BH if self.critic is None else rows.hidden(self.critic))[:, None]

    def _log_distribution(self, hidden_BH: Tensor) -> Tensor:
        return log_distribution(self.lm.logits(hidden_BH), self.sampling.training_temperature)

    def _choose(self, logp_BV: Tensor, rows: "_Rows", deterministic: bool) -> Tensor:
        settings = self.sampling.model_copy(update={"temperature": 0}) if deterministic else self.sampling
        too_short_B = rows.n_written_B < settings.min_new_tokens
        uniform_B = 1 - torch.rand(len(logp_BV), device=logp_BV.device)
        logits_BV = logp_BV.detach() * settings.training_temperature
        tokens_B = DrawRule.of(SamplingParams(settings, self.vocabulary)).pick(logits_BV, too_short_B, uniform_B)
        for row, written in enumerate(rows.written):  # End on EOS, as the environment may not know the stop texts.
            if self.vocabulary.stops(written):
                tokens_B[row] = min(self.vocabulary.eos_ids)
        return tokens_B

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
    """A batch of observations, each split into its prompt and the tokens generated so far."""

    def __init__(self, obs: Mapping[str, Tensor]) -> None:
        starts_B, ends_B = obs["prompt_length"].long()[:, 0], obs["attention_mask"].long().sum(1)
        rows = list(zip(obs["input_ids"].long().tolist(), starts_B.tolist(), ends_B.tolist(), strict=True))
        self.prompts: list[Ids] = [ids[:start] for ids, start, _ in rows]
        self.written: list[Ids] = [ids[start:end] for ids, start, end in rows]
        self.n_written_B = ends_B - starts_B

    def hidden(self, model: LanguageModel) -> Tensor:
        """Returns the hidden states (BH) that predict each row's next token."""
        if any(id in prompt for id in model.image_ids for prompt in self.prompts):
            raise UsageError("An observation holds no pixels, so prompts with images need rl4text's own trainers.")
        tokens_BT, _ = pad([[*written, 0] for written in self.written], "right", model.device)
        is_next_BT = np.arange(tokens_BT.shape[1]) == np.array([[len(written)] for written in self.written])
        return model.states(self.prompts, tokens_BT, is_next_BT)
