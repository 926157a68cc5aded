"""A model as training sees it: the log-probabilities and values of `Rollouts`, a step, and a save."""

import contextlib
import copy
import functools
import logging
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from rl4text.errors import RunError, UsageError
from rl4text.models.forward.logprobs import Observer, token_logprobs
from rl4text.models.forward.segments import trained_states
from rl4text.models.lm import LanguageModel
from rl4text.models.memory.out_of_memory import is_out_of_memory
from rl4text.models.rollouts import Rollouts
from rl4text.models.settings import ModelSettings, Sampling
from rl4text.models.sharded import ShardedModel
from rl4text.models.tokenizer import (
    Vocabulary,
    check_context,
    load_config,
    load_processor,
    load_tokenizer,
    sees_images,
    warn_of_rope_switch,
)
from rl4text.models.weights.adapters import with_svd_seed
from rl4text.models.weights.devices import choose_device
from rl4text.models.weights.folders import resolve
from rl4text.models.weights.load import load_model
from rl4text.models.weights.save import save_adapter, save_model
from rl4text.parallel import ranks, shards
from rl4text.support.settings import SettingError, listed

logger = logging.getLogger("rl4text")


class Outputs(NamedTuple):
    """What was not asked for is zeros."""

    logp_BT: Tensor
    entropy_BT: Tensor
    values_BT: Tensor
    top_logp_BTK: Tensor | None = None
    """At the rollouts' `top_ids_BTK`."""


class Model(nn.Module):
    """A language model, and perhaps a scalar head on its states or on those of a separate `critic`."""

    def __init__(self, lm: LanguageModel, value_head: nn.Linear | None = None) -> None:
        super().__init__()
        self.lm = lm
        self.critic: LanguageModel | None = None
        self.value_head = value_head
        self._whole: list[Model] = []
        """The copy that samples for a sharded model. In a list, it is no submodule."""

    def forward(
        self,
        rollouts: Rollouts,
        temperature: float = 1.0,
        *,
        logp: bool = True,
        entropy: bool = False,
        values: bool = False,
        top: bool = False,
        observe: Observer | None = None,
    ) -> Outputs:
        """At the trained tokens of a micro-batch that is on the model's device."""
        zeros_BT = torch.zeros_like(rollouts.trained_BT, dtype=torch.float32)
        outputs, states_NH, top_BTK = Outputs(zeros_BT, zeros_BT, zeros_BT), None, None
        places = rollouts.trained_BT.nonzero(as_tuple=True)  # Each use of the mask itself would wait for the device.

        def with_logprobs() -> tuple[Tensor, ...]:
            hidden_NH, tokens_N = trained_states(self.lm, rollouts), rollouts.token_ids_BT[places]
            if top and rollouts.top_ids_BTK is not None:
                tokens_N = torch.cat([tokens_N[:, None], rollouts.top_ids_BTK[places].long()], 1)
            allowed_NW = None if rollouts.allowed_BTW is None else rollouts.allowed_BTW[places]
            return hidden_NH, *token_logprobs(
                self.lm, hidden_NH, tokens_N, temperature, allowed_NW=allowed_NW, with_entropy=entropy, observe=observe
            )

        if logp:
            states_NH, logp_N, entropy_N = self.lm(with_logprobs)
            if logp_N.ndim == 2:
                logp_N, top_NK = logp_N[:, 0], logp_N[:, 1:]
                top_BTK = zeros_BT.new_zeros(*zeros_BT.shape, top_NK.shape[1]).index_put(places, top_NK)
            logp_BT, entropy_BT = zeros_BT.index_put(places, logp_N), zeros_BT.index_put(places, entropy_N)
            outputs = Outputs(logp_BT, entropy_BT, zeros_BT, top_BTK)
        if values:
            if states_NH is None or self.critic is not None:
                critic = self.critic or self.lm
                states_NH = critic(functools.partial(trained_states, critic, rollouts))
            outputs = outputs._replace(values_BT=zeros_BT.index_put(places, self.values_of(states_NH)))
        return outputs

    def values_of(self, hidden_NH: Tensor) -> Tensor:
        """N: from the critic's hidden states, or the language model's where there is no separate one."""
        assert self.value_head is not None
        with torch.autocast(hidden_NH.device.type, enabled=False):
            return self.value_head(hidden_NH.float())[:, 0]

    def frozen_copy(self) -> "Model":
        """Of the language model as it is now."""
        return Model(self.lm.copy(trained=False))

    def for_sampling(self) -> "Model":
        """Itself, or if it is sharded, a whole copy with its present weights. All ranks then make this call."""
        if not isinstance(self.lm, ShardedModel):
            return self
        lm = self.lm.for_sampling(self._whole[0].lm if self._whole else None)
        self._whole = self._whole or [Model(lm)]
        self._whole[0].value_head = None if self.critic else self._whole_head(lm.device)
        return self._whole[0]

    def _whole_head(self, device: torch.device) -> nn.Linear | None:
        if self.value_head is None:
            return None
        head = nn.Linear(self.lm.hidden_size, 1, device="meta")
        with ranks.in_step("gather the value head"):
            weights = {name: shards.whole(w).to(device, copy=True) for name, w in self.value_head.named_parameters()}
        head.load_state_dict(weights, assign=True)
        return head.requires_grad_(False)


class Policy(Model):
    """The model that is trained, with its tokenizer and its limits. Whoever trains it gives it an `optimizer`."""

    optimizer: torch.optim.Optimizer

    def __init__(
        self, settings: ModelSettings, sampling: Sampling, n_actions: int, limits: tuple[int, int], *, with_critic: bool
    ) -> None:
        if settings.critic is not None and not with_critic:
            raise SettingError(["model", "critic"], "{key} does not apply: this algorithm has no critic.")
        settings = with_svd_seed(resolve(settings, "model"), torch.initial_seed())
        check_context(load_config(settings), *limits)
        tokenizer, lm = load_tokenizer(settings), load_model(settings, choose_device(settings.device))
        warn_of_rope_switch(lm.net.config, sum(limits))
        super().__init__(lm)
        lm.compiler.is_wanted = settings.compile is True
        if settings.replay_experts is True or (settings.replay_experts == "auto" and lm.dtype != torch.float32):
            problem = lm.replay_experts() if sampling.engine == "builtin" else "a server does not report them"
            if problem is not None and settings.replay_experts is True:
                raise SettingError(["model", "replay_experts"], f"{{key}} cannot be used with {lm.name}: {problem}.")
        self.settings, self.sampling, self.tokenizer = settings, sampling, tokenizer
        self.max_prompt_length, self.max_episode_length = limits
        self.chat_template_kwargs: Mapping[str, Any] = {}
        self.vocabulary = self._vocabulary(n_actions)
        self.critic = lm.copy(trained=True) if settings.critic == "separate" else None
        self.value_head = _zero_head(lm) if with_critic else None

    @contextlib.contextmanager
    def learning(self) -> Iterator[None]:
        """Around a forward pass and its `backward`."""
        with self.lm.learning(), (self.critic or self.lm).learning():
            yield

    def step(self, loss: float, max_grad_norm: float | None) -> float:
        """Applies the gradient of `loss`, unless either is not finite. Returns its norm before clipping."""
        total = shards.total_norm([weight.grad for weight in self.parameters() if weight.grad is not None])
        if math.isfinite(norm := float(total)) and math.isfinite(loss):
            try:
                with self._clipping(total, max_grad_norm if norm > (max_grad_norm or math.inf) else None):
                    self.optimizer.step()
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error):
                    raise
                raise RunError("The optimiser ran out of memory. Train fewer weights, with model.lora.") from None
        else:
            logger.warning("An update was skipped: its loss was %s, and its gradient's norm %s.", loss, norm)
        self.zero_grad()
        return norm

    def save_pretrained(self, folder: Path) -> None:
        """Writes the model and its tokenizer or processor, for `from_pretrained`. LoRA is merged in."""
        if self.lm.is_sharded:
            ranks.first_only(self.for_saving().save_pretrained)(folder)
            return
        if sees_images(self.lm.net.config):
            try:
                load_processor(self.settings).save_pretrained(folder)
            except UsageError as error:  # One that was trained on text alone has not needed it.
                logger.warning("The model is saved without its processor. %s", error)
        save_model(self.lm, self.tokenizer, folder, self.vocabulary)

    def save_adapter(self, folder: Path) -> None:
        """Writes what peft loads on the base model."""
        save_adapter(self.lm, self.tokenizer, folder)

    def for_saving(self, *, with_frozen: bool = True, rounded: bool = False) -> "Policy":
        """All ranks make this call. The result is whole on the first, and good for one `save_pretrained`."""
        whole, lm = copy.copy(self), self.lm.for_saving(with_frozen=with_frozen, rounded=rounded)
        head = self._whole_head(torch.device("cpu")) if self.lm.is_sharded else self.value_head
        whole._modules = {"lm": lm, "value_head": head, "critic": None}
        return whole

    @contextlib.contextmanager
    def _clipping(self, norm: Tensor, limit: float | None) -> Iterator[None]:
        """A fused optimiser divides as it reads the gradient, as it does for `GradScaler`. That saves a pass."""
        is_fused = all(group.get("fused") for group in self.optimizer.param_groups) and type(norm) is Tensor
        if limit and is_fused and not norm.is_mps and type(self.optimizer) in (torch.optim.Adam, torch.optim.AdamW):
            vars(self.optimizer)["grad_scale"] = (norm + 1e-6) / limit
        elif limit:
            nn.utils.clip_grads_with_norm_(self.parameters(), limit, norm)
        try:
            yield
        finally:
            vars(self.optimizer).pop("grad_scale", None)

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
        image_ids = tuple(id for id in self.lm.image_ids if id < n_actions)
        return replace(vocabulary, image_ids=image_ids).ending_on(eos_ids, self.sampling.stop)


def policy_alone(settings: ModelSettings, sampling: Sampling) -> Policy:
    """One to sample from or to save, with no environment to set its limits."""
    settings = resolve(settings, "model")
    return Policy(settings, sampling, len(load_tokenizer(settings)), (1, 1), with_critic=False)


class Models(Protocol):
    """What an algorithm has to work with. The methods take a whole iteration, and give no gradient."""

    policy: Policy
    frozen: dict[str, Model]

    def logprobs(self, model: Model, rollouts: Rollouts, temperature: float | None = None) -> Tensor:
        """BT, by default at the sampling temperature."""

    def values(self, rollouts: Rollouts) -> Tensor:
        """BT, by the policy's scalar head."""


def _zero_head(lm: LanguageModel) -> nn.Linear:
    head = nn.Linear(lm.hidden_size, 1, device=lm.device)
    for parameter in head.parameters():
        nn.init.zeros_(parameter)
    if lm.is_sharded:
        rows = {name: shards.own_rows(weight) for name, weight in head.named_parameters()}
        shards.shard(head.to("meta"), [], rows)
    return head
