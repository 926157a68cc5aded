"""The most memory that a run's models will take on one device, and the keys that would make them fit."""

import functools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import psutil
import torch

from rl4text.experiment.config.schema import Config
from rl4text.models.cpu import prepacked
from rl4text.models.forward.logprobs import LOGITS_AT_ONCE
from rl4text.models.lm import TOKENS_AT_ONCE
from rl4text.models.memory import budgets
from rl4text.models.memory.budgets import ACTIVATION_BYTES, DRAW_BYTES, USABLE
from rl4text.models.memory.checkpointing import Checkpointing
from rl4text.models.memory.footprint import Footprint
from rl4text.models.settings import MAX_BATCH
from rl4text.models.tokenizer import load_config
from rl4text.models.weights import quantized
from rl4text.models.weights.devices import choose_device, product_dtype
from rl4text.models.weights.load import is_built_in
from rl4text.parallel import ranks


class MemoryEstimate:
    """Its sizes are in bytes, with every prompt and completion as long as it may be."""

    def __init__(self, config: Config, device: torch.device, capacity: float) -> None:
        """On a GPU, the sizes of batches follow from its `capacity`."""
        self.config, self.on_cpu, self.dtype = config, device.type == "cpu", product_dtype(config.model, device)
        self.capacity, (self.prompt_length, self.episode_length) = capacity, config.env.limits
        self.model = Footprint.of(config.model, self.dtype)
        teacher = getattr(config.algorithm, "teacher", None)
        self.teacher = Footprint.of(teacher, self.dtype, trained=False) if teacher else None
        self.copies = config.algorithm.frozen_copies
        self.n_trained = 2 if config.model.critic == "separate" else 1
        self._pass = budgets.PassMemory(self.model, self.dtype, self.n_trained)
        self._allowed = Checkpointing.allowed_by(config.model.gradient_checkpointing)
        self.n_ranks = ranks.place().size
        self.is_sharded = config.model.shard and self.n_ranks > 1
        samples_here = config.algorithm.is_sampled and config.sampling.engine != "vllm"
        self.n_sampled = 1 + ("mask" in self.copies) if samples_here else 0

    @property
    def peak(self) -> float:
        return self.weights + max(self.sampling, self.update)

    @property
    def weights(self) -> float:
        """With Adam's two moments, and DDP's buckets or the sampler's unsharded copy. Copies share what is frozen."""
        model = self.model
        frozen = model.frozen_bytes + (self.teacher.frozen_bytes if self.teacher else 0)
        total = frozen + model.trained * (12 * self.n_trained + 4 * len(self.copies))
        if self.is_sharded:
            return total / self.n_ranks + self.n_sampled * model.parameters * self.dtype.itemsize
        return total + (4 * model.trained * self.n_trained if self.n_ranks > 1 else 0)

    @property
    def sampling(self) -> float:
        config, model, size = self.config, self.model, self.dtype.itemsize
        if not self.n_sampled:
            return 0
        copies = model.float32_matrices * 2 if self.dtype == torch.bfloat16 and not self.is_sharded else 0
        if self.on_cpu and model.unquantized_matrices <= prepacked.MOST_PARAMETERS:
            copies = model.unquantized_matrices * size
        limits, free = (
            budgets.SamplingLimits(MAX_BATCH),
            self.capacity - (self.weights + copies * self.n_sampled) / USABLE,
        )
        if not self.on_cpu:
            limits = budgets.sampling_limits(model, self.dtype, free, self.n_sampled)
        max_batch = config.sampling.max_batch or limits.rows
        rows = min(max_batch, math.ceil(config.env.n_envs / self.n_ranks))
        longest = sum(config.env.limits)
        fitting = min(max_batch * longest, math.inf if limits.slots is None else limits.slots)
        budget = max(longest, config.sampling.max_cache_tokens or fitting)
        cache = min(budget, 1.5 * self._tokens(rows)) * model.cached * size  # It doubles as it grows.
        if model.recurrent_bytes:  # Each row has a state, and up to as many are kept, within half of the budget.
            most = (config.sampling.max_cache_tokens or limits.slots or math.inf) / 2 * max(1, model.cached * size)
            cache += min(2 * rows * model.recurrent_bytes, most)
        prompts = self._tokens(rows) - rows * self.episode_length
        prefill = 0 if self.on_cpu else budgets.prefill_bytes(model, self.dtype, min(prompts, budgets.PREFILL_TOKENS))
        return (cache + copies) * self.n_sampled + DRAW_BYTES * rows * model.vocabulary_size + prefill

    @property
    def update(self) -> float:
        return self._update_with(self.checkpointing)

    @functools.cached_property
    def checkpointing(self) -> Checkpointing:
        """The kind that the longest passes get: the fastest that fits."""
        fitting = (kind for kind in self._allowed if self.weights + self._update_with(kind) <= USABLE * self.capacity)
        return next(fitting, self._allowed[-1])

    @property
    def offloaded(self) -> float:
        """The layers' inputs that wait in main memory."""
        if self.on_cpu or self.checkpointing is not Checkpointing.OFFLOAD:
            return 0
        return self.n_trained * self._tokens(self.micro_batch_rows) * self.model.n_layers * self.model.state_bytes

    def _update_with(self, kind: Checkpointing) -> float:
        config, model, rows, size = self.config, self.model, self.micro_batch_rows, self.dtype.itemsize
        tokens, sampled = self._tokens(rows), rows * self.episode_length
        if not self.on_cpu:
            return self._gradients_and_copies + self._pass.bytes_of(kind, tokens, min(sampled, self.token_budget))
        # glibc asks for a little more to align a tensor, so the gap that a freed one leaves fits only smaller ones.
        # The heap thus has room for every widest tensor of a pass, and the rest fills the gaps or spills over.
        kept = model.activations * ACTIVATION_BYTES[self.dtype] + model.narrow_temporaries * size
        one_layer = kept / model.n_layers
        if kind is not Checkpointing.OFF:
            kept = 4 * model.n_layers * model.hidden_size + one_layer
        logits = min(LOGITS_AT_ONCE, sampled * model.vocabulary_size)
        needs_all_logits = getattr(config.algorithm, "ent_coef", 0) or "mask" in self.copies
        activations = tokens * (self.n_trained * kept + one_layer) + logits * (20 if needs_all_logits else 8)
        return max(self._gradients_and_copies + activations, tokens * self.n_trained * model.widest * size)

    @functools.cached_property
    def token_budget(self) -> int:
        """The most tokens in a micro-batch of several rows."""
        if self.on_cpu:
            return TOKENS_AT_ONCE
        room = USABLE * self.capacity - self.weights - self._gradients_and_copies
        return self._pass.micro_batch_tokens(self._allowed[0], room)

    @property
    def _gradients_and_copies(self) -> float:
        own = budgets.gradient_bytes(self.model, self.dtype, self.n_ranks if self.is_sharded else None)
        return self.n_trained * own + (self.teacher.gathered_bytes if self.teacher and self.is_sharded else 0)

    @property
    def micro_batch_rows(self) -> int:
        algorithm, env = self.config.algorithm, self.config.env
        most = math.ceil(algorithm.rows_in_minibatch(env.n_envs) / self.n_ranks)
        if algorithm.micro_batch_size:
            return min(most, algorithm.micro_batch_size)
        fitting = (
            rows
            for rows in range(min(most, self.token_budget), 1, -1)  # A single prompt is not counted.
            if self._tokens(rows) - (rows <= algorithm.rows_per_prompt) * self.prompt_length <= self.token_budget
        )
        return next(fitting, 1)

    def _tokens(self, rows: int) -> int:
        """A group's rows share their prompt."""
        n_prompts = math.ceil(rows / self.config.algorithm.rows_per_prompt)
        return n_prompts * self.prompt_length + rows * self.episode_length


def describe(config: Config) -> Iterator[str]:
    if not is_built_in(load_config(config.model)):
        yield "Peak memory: not estimated, as the model has code of its own."
        return
    device = choose_device(config.model.device)
    found = MemoryEstimate(config, device, capacity := capacity_of(device))
    parts = f"{_gib(found.weights)} for weights and the optimiser, and {_gib(found.update)} more in an update"
    parts += f" or {_gib(found.sampling)} in sampling" if found.sampling else ""
    yield f"Peak memory: about {_gib(found.peak)} of the {_gib(capacity)} on {device}: {parts}."
    if found.checkpointing is not Checkpointing.allowed_by(config.model.gradient_checkpointing)[0]:
        yield f"{found.checkpointing.described} for the longest rows."
    if found.offloaded:
        yield f"The layers' inputs take up to {_gib(found.offloaded)} of main memory."
    if found.peak <= USABLE * capacity:
        return
    keys, peak = keys_that_fit(config, device, capacity)
    fits = peak <= USABLE * capacity
    outcome = "It would take" if fits else "Use a smaller model or shorter rows, as it takes"
    yield f"That is likely too much. {outcome} about {_gib(peak)}" + (f" with: {' '.join(keys)}" if keys else ".")
    if not fits and isinstance(config.model.name, str):
        how = "torchrun" if found.n_ranks == 1 else "more ranks"
        sampler = " The built-in sampler then needs a whole copy on each, and sampling.engine=vllm needs none."
        unquantized = ", without model.quantize" if config.model.quantize or "model.quantize=nf4" in keys else ""
        advice = f"Or divide the model among devices: use {how} with model.shard=true{unquantized}."
        yield advice + (sampler if found.n_sampled else "")


def capacity_of(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return psutil.virtual_memory().total / ranks.place().local_size


def keys_that_fit(config: Config, device: torch.device, capacity: float) -> tuple[list[str], float]:
    """Returns the fewest overrides that make the run fit, or else all that help, and the peak with them."""
    # A 4-bit base cannot be sharded, so the two are alternatives.
    can_shard = ranks.place().size > 1 and isinstance(config.model.name, str) and config.model.quantize is None
    choices = []
    for shard in (True, False) if can_shard else (False,):
        choices.append(_fewest_keys(config, device, capacity, _remedies(config, shard=shard)))
        if choices[-1][1] <= USABLE * capacity:
            break
    return min(choices, key=lambda choice: choice[1])


def _fewest_keys(
    config: Config, device: torch.device, capacity: float, remedies: Iterable[tuple[str, Any]]
) -> tuple[list[str], float]:
    def peak_with(keys: dict[str, Any]) -> float:
        return MemoryEstimate(_with(config, keys), device, capacity).peak

    keys: dict[str, Any] = {}
    for key, value in remedies:
        if peak_with(keys := keys | {key: value}) <= USABLE * capacity:
            break
    limit = max(USABLE * capacity, 1.01 * peak_with(keys))
    for key in reversed(list(keys)):
        others = {other: value for other, value in keys.items() if other != key}
        is_required = key in ("model.lora", "model.shard") and "model.quantize" in others
        if not is_required and peak_with(others) <= limit:
            keys = others
    return [f"{key}={value}".lower() for key, value in keys.items()], peak_with(keys)


def _remedies(config: Config, *, shard: bool) -> Iterator[tuple[str, Any]]:
    """Yields keys that save memory. Those that leave the result as it is come first."""
    model, env = config.model, config.env
    if not model.gradient_checkpointing:
        yield "model.gradient_checkpointing", "auto"
    yield "sampling.max_cache_tokens", 8 * sum(env.limits)
    yield "algorithm.micro_batch_size", 2 if config.algorithm.learns_from == "pairs" else 1
    if shard != model.shard:
        yield "model.shard", shard
    if model.precision == "float32":
        yield "model.precision", "bfloat16"
    if model.critic == "separate":
        yield "model.critic", "shared"
    if model.lora is None and model.adapter is None:
        yield "model.lora", True
    if not shard and quantized.obstacle(model, load_config(model), trained=False) is None:
        yield "model.quantize", "nf4"


def _with(config: Config, keys: dict[str, Any]) -> Config:
    for key, value in keys.items():
        section, name = key.split(".")
        changed = getattr(config, section).model_copy(update={name: {} if name == "lora" else value})
        config = config.model_copy(update={section: changed})
    return config


def _gib(size: float) -> str:
    return f"{size / 2**30:.1f} GiB"
