"""A learner's state on disk, in safetensors and JSON. docs/runs.md describes the format."""

import contextlib
import dataclasses
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import AutoConfig
from transformers.utils import PROCESSOR_NAME

from rl4text import migrations
from rl4text.algorithms.base import Algorithm
from rl4text.algorithms.registry import BUILT_IN, class_of, nearest_built_in
from rl4text.errors import UsageError
from rl4text.models.memory.out_of_memory import is_out_of_memory
from rl4text.models.model import Policy
from rl4text.models.settings import SERVER_KEYS, ModelSettings
from rl4text.models.tokenizer import is_processor, processor_from, tokenizer_from
from rl4text.models.weights.folders import check_base, with_moved_bases, without_code
from rl4text.models.weights.load import auto_class_for
from rl4text.models.weights.save import save_generation_config
from rl4text.models.weights.tensor_files import OPTIMIZER, WEIGHTS, TensorFiles, write_shards, write_whole
from rl4text.parallel import ranks
from rl4text.support import main_memory
from rl4text.support.environ import without_literal_secrets
from rl4text.support.settings import IdAndArgs
from rl4text.support.values import as_json
from rl4text.training import archive
from rl4text.training.passes import Passes
from rl4text.training.writer import wait_for_writes

FORMAT = 3

_OWN_FUNCTIONS = ("advantage", "loss", "optimizer")

_SNAPSHOT_SHARE = 0.5
"""A snapshot takes at most this share of the available main memory, which leaves the rest for training."""

_Parts = dict[str, dict[str, Tensor]]
"""A checkpoint's tensors by name, for `WEIGHTS` and for `OPTIMIZER`."""


@dataclasses.dataclass
class State:
    """The state after the last completed iteration. Resume needs only this, the weights and the optimiser."""

    seed: int
    tasks: dict[str, Any]
    iterations: int = 0
    adapted: dict[str, float] = dataclasses.field(default_factory=dict)
    """The present values of the algorithm's keys that adapt, such as `kl_coef`."""
    algorithm: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The algorithm's own `state`."""


class Saved(Protocol):
    """The parts of a `Learner` that a checkpoint holds."""

    policy: Policy
    algorithm: Algorithm
    passes: Passes
    state: State
    base_digest: str | None
    base_revision: str | None


def sizes(policy: Policy, n_envs: int, n_tokens: int = 0, max_failure_rate: float = 0.25) -> dict[str, Any]:
    """Returns the part of the record that an SB3 trainer needs to open the checkpoint."""
    limits = {"max_prompt_length": policy.max_prompt_length, "max_episode_length": policy.max_episode_length}
    trainer = {"schedules": [], "n_envs": n_envs, "n_steps": policy.max_episode_length, **limits}
    return {
        "trainer": trainer | {"n_actions": policy.vocabulary.size, "max_failure_rate": max_failure_rate},
        "timesteps": {"reported": n_tokens - n_tokens % n_envs, "unreported": n_tokens % n_envs, "since": 0},
    }


def write(place: archive.PathOrFile, learner: Saved, record: Mapping[str, Any]) -> None:
    """Writes a checkpoint, on the first rank unless the model is sharded. `record` comes from `sizes`."""
    wait_for_writes()
    is_sharded = learner.policy.lm.is_sharded

    def fill(folder: Path) -> dict[str, Any]:
        _write_configs(folder, learner.policy)
        for part, tensors in _tensors(learner).items():
            (write_shards if is_sharded else write_whole)(tensors, folder, part)
        return _record(learner, record)

    (archive.write_together if is_sharded else ranks.first_only(archive.write))(place, fill)


def snapshot(path: Path, learner: Saved, record: Mapping[str, Any]) -> Callable[[], None] | None:
    """Copies the state to main memory, and returns a function that writes it as the folder `path`, on any thread.

    It returns None where the caller has to `write`: if memory is short, on ranks that do not write, and for a sharded
    model, whose ranks write through collectives.
    """
    if learner.policy.lm.is_sharded or not ranks.is_first() or (parts := _in_main_memory(_tensors(learner))) is None:
        return None
    whole_record = as_json(_record(learner, record))

    def start(folder: Path) -> archive.Fill:
        _write_configs(folder, learner.policy)  # Two threads cannot share a tokenizer.
        return fill

    def fill(folder: Path) -> dict[str, Any]:
        for part in list(parts):
            write_whole(parts.pop(part), folder, part)  # Each part's memory is freed once it is written.
        return whole_record

    return archive.begin(path, start)


@contextlib.contextmanager
def opened(place: archive.PathOrFile, *, together: bool = False) -> Iterator["Checkpoint"]:
    wait_for_writes()
    with archive.opened(place, together=together) as (folder, record):
        if record["format"] > FORMAT:
            raise UsageError(f"{place} has format {record['format']}, which needs a newer rl4text.")
        yield Checkpoint(folder, with_moved_bases(migrations.checkpoint(record), folder), place)


@dataclasses.dataclass
class Checkpoint:
    folder: Path
    record: dict[str, Any]
    path: archive.PathOrFile
    """The checkpoint's name in messages."""

    def algorithm_keys(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the saved algorithm keys that apply beside `given`, without the user's own class or functions."""
        keys = dict(self.record["algorithm"])
        own = {key: keys.pop(key, None) for key in _OWN_FUNCTIONS} | {"id": keys["id"] not in BUILT_IN and keys["id"]}
        for key, name in own.items():
            if name and key not in given:
                message = f"{self.path} was trained with {key}={name!r}. To go on so, pass it to load."
                warnings.warn(message, stacklevel=4)
        for key in set(self.record["trainer"]["schedules"]) - given.keys():
            warnings.warn(
                f"{key} was a function, and now stays at {keys[key]}. To go on, pass it to load.", stacklevel=4
            )
        if "teacher" in keys and "teacher" not in given:
            if keys["teacher"]["name"] is None:
                raise UsageError(f"{self.path} does not hold its teacher, which had no name. Pass teacher to load.")
            keys["teacher"] = self._without_code(keys["teacher"], "algorithm.teacher", "teacher")
        if "batch_size" in given:
            del keys["minibatch_size"]
        keys["id"] = self.record["built_in"]
        return {key: keys[key] for key in class_of(given.get("id", keys["id"])).key_names() if key in keys}

    def policy_kwargs(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Returns `TextPolicy`'s arguments. A `model` in `given` replaces the saved one, which may have moved."""
        sampling = {key: value for key, value in self.record["sampling"].items() if key not in SERVER_KEYS}
        return {"sampling": sampling, **given, "model": given.get("model") or self._model()}

    def restore(self, learner: Saved) -> None:
        """Restores the learner. An adaptive key starts afresh if its initial value has changed."""
        model, policy = self.record["model"], learner.policy
        needs_base = policy.lm.has_adapter or "reference" in learner.passes.frozen
        if needs_base and _model_record(policy.settings, policy.lm.net)["name"] == model["name"]:
            check_base(self.path, model["name"], policy.settings.args, self.record.get("base"))
        self.restore_tensors(learner)
        policy.vocabulary = policy.vocabulary.ending_on(self.record.get("eos_ids", ()))
        state, then, now = State(**self.record["state"]), self.record["algorithm"], learner.algorithm.as_keys()
        state.adapted = {key: value for key, value in state.adapted.items() if now.get(key) == then[key]}
        learner.state = state

    def restore_tensors(self, learner: Saved) -> None:
        self._restore_weights(learner)
        self._restore_optimizer(learner)

    @torch.no_grad()
    def _restore_weights(self, learner: Saved) -> None:
        """Restores the weights. A mask model or reference that was not saved starts as the restored policy."""
        whole = self.record["model"]["name"] is None
        saved, weights = TensorFiles(self.folder, WEIGHTS, self.record), _policy_weights(learner.policy, whole=whole)
        for name, weight in weights.items():
            if saved.shapes.get(name) != weight.shape:
                raise UsageError(f"{self.path} does not fit this model: it has no {name} of that shape.")
        saved.read_into(weights)
        for prefix, copy in _copies(learner, whole=whole).items():
            copy.load_state_dict(learner.policy.lm.state_dict())
            saved.read_into({prefix + name: w for name, w in copy.named_parameters() if prefix + name in saved.shapes})

    def _restore_optimizer(self, learner: Saved) -> None:
        optimizer = learner.policy.optimizer
        if type(optimizer).__name__ != self.record["optimizer"]:
            message = f"{self.path} has the state of {self.record['optimizer']}, which needs that optimiser."
            warnings.warn(f"{message} Without it, the optimiser starts afresh.", stacklevel=6)
            return
        saved, trained = TensorFiles(self.folder, OPTIMIZER, self.record), _trained(learner.policy, optimizer)
        places, moments = {weight: place for place, weight in enumerate(_held_by(optimizer))}, {}
        state: dict[int, dict[str, Tensor]] = {}
        for key, shape in saved.shapes.items():
            name, _, moment = key.rpartition("/")
            if name in trained:
                like = trained[name] if shape == trained[name].shape else torch.empty(shape)
                moments[key] = torch.empty_like(like, dtype=saved.dtypes[key])
                state.setdefault(places[trained[name]], {})[moment] = moments[key]
        saved.read_into(moments)
        for key, number in self.record.get("optimizer_numbers", {}).items():
            name, _, moment = key.rpartition("/")
            if name in trained:
                state.setdefault(places[trained[name]], {})[moment] = number
        groups = optimizer.state_dict()["param_groups"]
        for group, changed in zip(groups, self.record.get("optimizer_groups", ()), strict=False):
            group |= changed
        optimizer.load_state_dict({"state": state, "param_groups": groups})

    def _without_code(self, record: Mapping[str, Any], key: str, argument: str) -> dict[str, Any]:
        settings = without_code(record)
        if left_out := [name for name in record["args"] if name not in settings["args"]]:
            message = f"{self.path} was trained with {key}.args {left_out}, which apply only if {argument} has them."
            warnings.warn(message, stacklevel=6)
        settings["args"]["trust_remote_code"] = False
        return settings

    def _model(self) -> dict[str, Any]:
        settings = self._without_code(self.record["model"], "model", "policy_kwargs")
        if (self.folder / "tokenizer" / PROCESSOR_NAME).exists():
            settings["tokenizer"] = processor_from(self.folder / "tokenizer", trust_remote_code=False)
        elif (self.folder / "tokenizer").exists():
            settings["tokenizer"] = tokenizer_from(self.folder / "tokenizer", trust_remote_code=False)
        if settings["name"] is None:
            config = AutoConfig.from_pretrained(self.folder / "model", trust_remote_code=False)
            net = auto_class_for(config).from_config(config, attn_implementation=None, trust_remote_code=False)
            net.generation_config = net.generation_config.from_pretrained(self.folder / "model")
            net.name_or_path = ""
            for name in self.record.get("frozen", ()):
                net.get_parameter(name).requires_grad_(False)
            settings["name"] = net
        return settings


def _write_configs(folder: Path, policy: Policy) -> None:
    """Writes the model's config and the tokenizer, if they came as objects and so have no name to be loaded by."""
    named = isinstance(policy.settings.name, str)
    if not named:
        policy.lm.net.config.save_pretrained(folder / "model")
        save_generation_config(policy.lm.net.generation_config, folder / "model")
    has_named_tokenizer = named and isinstance(policy.settings.tokenizer, str | None)
    if policy.tokenizer is not None and not has_named_tokenizer and ranks.is_first():
        if is_processor(policy.settings.tokenizer):
            policy.settings.tokenizer.save_pretrained(folder / "tokenizer")
        policy.tokenizer.save_pretrained(folder / "tokenizer")


def _tensors(learner: Saved) -> _Parts:
    policy = learner.policy
    whole = not isinstance(policy.settings.name, str)
    weights = _policy_weights(policy, whole=whole)
    for prefix, copy in _copies(learner, whole=whole).items():
        weights |= {prefix + name: copy.get_parameter(name) for name in _trained(policy.lm, policy.optimizer)}
    moments = {key: value for key, value in _optimizer_state(policy).items() if isinstance(value, Tensor)}
    return {WEIGHTS: weights, OPTIMIZER: moments}


def _in_main_memory(parts: _Parts) -> _Parts | None:
    """Returns a copy of the tensors, or None if there is no room for one."""
    size = sum(tensor.nbytes for tensors in parts.values() for tensor in tensors.values())
    if size > _SNAPSHOT_SHARE * main_memory.available_bytes():
        return None
    try:
        return {
            part: {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}
            for part, tensors in parts.items()
        }
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        return None


def _optimizer_state(policy: Policy) -> dict[str, Any]:
    return {
        f"{name}/{key}": value
        for name, parameter in _trained(policy, policy.optimizer).items()
        for key, value in policy.optimizer.state.get(parameter, {}).items()
    }


def _record(learner: Saved, record: Mapping[str, Any]) -> dict[str, Any]:
    policy = learner.policy
    numbers = {key: value for key, value in _optimizer_state(policy).items() if isinstance(value, int | float)}
    return {
        "format": FORMAT,
        **record,
        "algorithm": _by_name(learner.algorithm.as_keys()),
        "built_in": nearest_built_in(learner.algorithm),
        "optimizer": type(policy.optimizer).__name__,
        **({"optimizer_numbers": numbers} if numbers else {}),
        **({"optimizer_groups": groups} if any(groups := _changed_in_groups(policy.optimizer)) else {}),
        "state": dataclasses.asdict(learner.state),
        "model": _model_record(policy.settings, policy.lm.net, learner.base_revision),
        "frozen": _frozen_by_user(policy),
        "sampling": policy.sampling.model_dump(exclude=set(SERVER_KEYS)),
        "base": learner.base_digest,
        "eos_ids": sorted(policy.vocabulary.eos_ids),
        "stop": policy.vocabulary.stop,
    }


def _model_record(settings: ModelSettings, net: Any, revision: str | None = None) -> dict[str, Any]:
    record: dict[str, Any] = dict(settings) | {"device": "auto", "shard": False}
    for key in "name", "tokenizer", "adapter":
        value = record[key] if isinstance(record[key], str) else None
        record[key] = os.fspath(Path(value).resolve()) if value and Path(value).exists() else value
    if record["name"] is None and hasattr(net, "peft_config"):
        record |= {"adapter": None, "lora": net.active_peft_config.to_dict()}
    return record | {"args": without_literal_secrets(settings.args) | ({"revision": revision} if revision else {})}


def _by_name(keys: Mapping[str, Any]) -> dict[str, Any]:
    def named(value: Any) -> Any:
        if isinstance(value, ModelSettings):
            return _model_record(value, None)
        if isinstance(value, IdAndArgs):
            return named(value.id)
        return getattr(value, "__name__", type(value).__name__) if callable(value) else value

    return {key: named(value) for key, value in keys.items()}


def _changed_in_groups(optimizer: torch.optim.Optimizer) -> list[dict[str, Any]]:
    """Returns each parameter group's non-default numbers, where some optimisers keep counters or estimates."""
    numbers = ({k: v for k, v in group.items() if type(v) in (int, float)} for group in optimizer.param_groups)
    return [{k: v for k, v in own.items() if k != "lr" and v != optimizer.defaults.get(k)} for own in numbers]


def _held_by(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _trained(module: torch.nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
    """Returns the weights that the optimiser holds, even those frozen since, as they may have changed before."""
    held = set(_held_by(optimizer))
    return {name: weight for name, weight in module.named_parameters() if weight in held}


def _frozen_by_user(policy: Policy) -> list[str]:
    """Lists the frozen weights of a model that came as an object. Rebuilt from its config, it would train all."""
    net = policy.lm.net
    if isinstance(policy.settings.name, str) or hasattr(net, "peft_config"):
        return []
    trained = _trained(net, policy.optimizer)
    return [name for name, _ in net.named_parameters() if name not in trained]


def _policy_weights(policy: Policy, *, whole: bool) -> dict[str, Tensor]:
    """Returns the trained weights or, if `whole`, all weights, for a model that cannot be reloaded by name."""
    weights = _trained(policy, policy.optimizer)
    if whole:
        persistent = policy.state_dict()
        weights = {name: t for name, t in [*policy.named_parameters(), *policy.named_buffers()] if name in persistent}
    return {f"policy.{name}": weight for name, weight in weights.items()}


def _copies(learner: Saved, *, whole: bool) -> dict[str, torch.nn.Module]:
    """Returns the frozen copies of the policy that must be saved, by the prefix of their weights' names."""
    names = [name for name in learner.algorithm.frozen_copies if whole or name != "reference"]
    return {f"{name}.": learner.passes.frozen[name].lm for name in names}
