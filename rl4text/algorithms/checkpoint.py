"""A trainer on disk, in safetensors and JSON. docs/runs.md describes the format."""

import contextlib
import dataclasses
import json
import os
import tempfile
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers import AutoConfig
from transformers.utils import PROCESSOR_NAME

from rl4text.algorithms.learner import Counters, Learner
from rl4text.algorithms.recipes import Algorithm
from rl4text.errors import RunError, UsageError
from rl4text.models.load import auto_class_for
from rl4text.models.settings import ModelSettings
from rl4text.models.tokenizer import is_processor, processor_from, tokenizer_from
from rl4text.support import storage
from rl4text.support.environ import without_literal_secrets

FORMAT = 1
RECORD, WEIGHTS, OPTIMIZER = "checkpoint.json", "weights.safetensors", "optimizer.safetensors"

_OWN_FUNCTIONS = ("advantage", "loss")
_HARMLESS_ARGS = ("dtype", "revision", "subfolder", "variant", "local_files_only", "token")
"""Of `from_pretrained`'s. Others, such as `trust_remote_code`, can run code."""


def write(path: Path, learner: Learner, record: Mapping[str, Any]) -> None:
    if path.is_dir() and any(path.iterdir()) and not (path / RECORD).exists():
        raise UsageError(f"{path} holds other files than a checkpoint, and is left as it is.")
    try:
        with storage.replacing(path) as scratch:
            if path.suffix != ".zip":
                _write_folder(scratch, learner, record)
                return
            with (
                tempfile.TemporaryDirectory(dir=path.parent, prefix=".") as folder,
                zipfile.ZipFile(scratch, "w") as out,
            ):
                _write_folder(Path(folder), learner, record)
                for file in sorted(Path(folder).rglob("*")):
                    out.write(file, file.relative_to(folder))
    except (OSError, SafetensorError) as error:
        raise RunError(f"Cannot write the checkpoint {path}: {error}. Earlier ones are intact.") from error


@contextlib.contextmanager
def opened(path: Path) -> Iterator["Checkpoint"]:
    """As in SB3, a name means the same with and without `.zip`."""
    other = path.with_suffix("") if path.suffix == ".zip" else Path(f"{path}.zip")
    found = [candidate for candidate in map(storage.latest_whole, (path, other)) if candidate.exists()]
    if not found:
        raise UsageError(f"There is no checkpoint at {path}, nor at {other}.")
    path = found[0]
    try:
        if path.is_dir():
            yield Checkpoint(path, path)
            return
        with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(path) as archive:
            archive.extractall(folder)
            yield Checkpoint(Path(folder), path)
    except (zipfile.BadZipFile, SafetensorError, json.JSONDecodeError, FileNotFoundError) as error:
        raise UsageError(f"The checkpoint {path} is damaged: {error}") from None


class Checkpoint:
    def __init__(self, folder: Path, path: Path) -> None:
        self.folder, self.path = folder, path
        if not (folder / RECORD).exists():
            raise UsageError(f"{path} is no checkpoint of rl4text's. What stable_baselines3.PPO saved, it must load.")
        self.record = json.loads((folder / RECORD).read_text(encoding="utf-8"))
        if not isinstance(self.record, dict) or "format" not in self.record:
            raise UsageError(f"The checkpoint {path} is damaged: its {RECORD} has no format.")
        if self.record["format"] > FORMAT:
            raise UsageError(f"{path} has format {self.record['format']}, which needs a newer rl4text.")

    def algorithm_keys(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The saved keys that `given` leaves standing. A user's own functions are never among them."""
        keys = dict(self.record["trainer"]["algorithm"])
        for key in _OWN_FUNCTIONS:
            if (name := keys.pop(key, None)) and key not in given:
                warnings.warn(
                    f"{self.path} was trained with {key}={name!r}. To go on so, pass it to load.", stacklevel=4
                )
        for key in set(self.record["trainer"]["schedules"]) - given.keys():
            warnings.warn(
                f"{key} was a function, and now stays at {keys[key]}. To go on, pass it to load.", stacklevel=4
            )
        if "batch_size" in given:
            del keys["minibatch_size"]
        applicable = Algorithm.parse({"id": given.get("id", keys["id"])}).applicable()
        return {key: value for key, value in keys.items() if key in applicable}

    def policy_kwargs(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """A `model` among `given` replaces the saved settings, as when its folder has moved."""
        return {"sampling": self.record["sampling"], **given, "model": given.get("model") or self._model()}

    def restore(self, learner: Learner) -> None:
        self.restore_tensors(learner)
        counters = Counters(**self.record["counters"])
        same_start = learner.algorithm.kl_coef == self.record["trainer"]["algorithm"].get("kl_coef", 0)
        learner.counters = counters if same_start else dataclasses.replace(counters, kl_coef=learner.algorithm.kl_coef)

    def restore_tensors(self, learner: Learner) -> None:
        self._restore_weights(learner)
        self._restore_optimizer(learner)

    @torch.no_grad()
    def _restore_weights(self, learner: Learner) -> None:
        """A mask model or reference that the saved algorithm did not have starts as the restored policy."""
        whole = self.record["model"]["name"] is None
        with safe_open(self.folder / WEIGHTS, "pt") as saved:
            shapes = {name: tuple(saved.get_slice(name).get_shape()) for name in saved.keys()}  # noqa: SIM118
            for name, weight in _policy_weights(learner.policy, whole=whole).items():
                if shapes.get(name) != weight.shape:
                    raise UsageError(f"{self.path} does not fit this model: it has no {name} of that shape.")
                weight.copy_(saved.get_tensor(name))
            for prefix, copy in _copies(learner, whole=whole).items():
                own = {name.removeprefix(prefix): saved.get_tensor(name) for name in shapes if name.startswith(prefix)}
                copy.load_state_dict(learner.policy.lm.state_dict())
                copy.load_state_dict(own, strict=False)

    def _restore_optimizer(self, learner: Learner) -> None:
        optimizer = learner.policy.optimizer
        if type(optimizer).__name__ != self.record["optimizer"]:
            message = f"{self.path} has the state of {self.record['optimizer']}, which needs that optimizer_class."
            warnings.warn(f"{message} Without it, the optimiser starts afresh.", stacklevel=6)
            return
        places = {name: place for place, name in enumerate(_trained(learner.policy))}
        state: dict[int, dict[str, Tensor]] = {}
        with safe_open(self.folder / OPTIMIZER, "pt") as saved:
            for key in saved.keys():  # noqa: SIM118
                name, _, moment = key.rpartition("/")
                if name in places:
                    state.setdefault(places[name], {})[moment] = saved.get_tensor(key).clone()
        optimizer.load_state_dict({"state": state, "param_groups": optimizer.state_dict()["param_groups"]})

    def _model(self) -> dict[str, Any]:
        settings = dict(self.record["model"])
        if left_out := [key for key in settings["args"] if key not in _HARMLESS_ARGS]:
            message = f"{self.path} was trained with model.args {left_out}, which apply only if policy_kwargs has them."
            warnings.warn(message, stacklevel=5)
        settings["args"] = {key: value for key, value in settings["args"].items() if key in _HARMLESS_ARGS}
        settings["args"]["trust_remote_code"] = False
        settings["processor_args"] = {**settings.get("processor_args", {})}
        settings["processor_args"].pop("trust_remote_code", None)
        if (self.folder / "tokenizer" / PROCESSOR_NAME).exists():
            settings["tokenizer"] = processor_from(self.folder / "tokenizer", trust_remote_code=False)
        elif (self.folder / "tokenizer").exists():
            settings["tokenizer"] = tokenizer_from(self.folder / "tokenizer", trust_remote_code=False)
        if settings["name"] is None:
            config = AutoConfig.from_pretrained(self.folder / "model", trust_remote_code=False)
            net = auto_class_for(config).from_config(config, attn_implementation=None, trust_remote_code=False)
            net.generation_config = net.generation_config.from_pretrained(self.folder / "model")
            net.name_or_path = ""
            settings["name"] = net
        return settings


def _write_folder(folder: Path, learner: Learner, record: Mapping[str, Any]) -> None:
    policy = learner.policy
    folder.mkdir(exist_ok=True)
    named = isinstance(policy.settings.name, str)
    if not named:  # Nothing else can say what a model that came as an object is, or what its frozen weights were.
        policy.lm.net.config.save_pretrained(folder / "model")
        policy.lm.net.generation_config.save_pretrained(folder / "model")
    if policy.tokenizer is not None and not (named and isinstance(policy.settings.tokenizer, str | None)):
        if is_processor(policy.settings.tokenizer):
            policy.settings.tokenizer.save_pretrained(folder / "tokenizer")
        policy.tokenizer.save_pretrained(folder / "tokenizer")
    weights = _policy_weights(policy, whole=not named)
    for prefix, copy in _copies(learner, whole=not named).items():
        weights |= {prefix + name: copy.get_parameter(name) for name in _trained(policy.lm)}
    _save_tensors(weights, folder / WEIGHTS)
    state = policy.optimizer.state
    moments = {
        f"{name}/{key}": moment
        for name, parameter in _trained(policy).items()
        for key, moment in state.get(parameter, {}).items()
        if isinstance(moment, Tensor)
    }
    _save_tensors(moments, folder / OPTIMIZER)
    trainer = record["trainer"] | {"algorithm": _by_name(record["trainer"]["algorithm"])}
    contents = {
        "format": FORMAT,
        **record,
        "trainer": trainer,
        "optimizer": type(policy.optimizer).__name__,
        "counters": dataclasses.asdict(learner.counters),
        "model": _model_record(policy.settings, policy.lm.net),
        "sampling": policy.sampling.model_dump(),
    }
    (folder / RECORD).write_text(json.dumps(json.loads(storage.json_line(contents)), indent=2) + "\n", encoding="utf-8")


def _model_record(settings: ModelSettings, net: Any) -> dict[str, Any]:
    record = dict(settings) | {"device": "auto"}
    for key in "name", "tokenizer", "adapter":
        value = record[key] if isinstance(record[key], str) else None
        record[key] = os.fspath(Path(value).resolve()) if value and Path(value).exists() else value
    if record["name"] is None and hasattr(net, "peft_config"):
        record |= {"adapter": None, "lora": net.active_peft_config.to_dict()}
    return record | {"args": without_literal_secrets(settings.args)}


def _by_name(keys: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: getattr(value, "__name__", type(value).__name__) if callable(value) else value
        for key, value in keys.items()
    }


def _trained(module: torch.nn.Module) -> dict[str, Tensor]:
    return {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}


def _policy_weights(policy: torch.nn.Module, *, whole: bool) -> dict[str, Tensor]:
    """Those that training changes. `whole` adds those that the model's name would otherwise bring back."""
    weights = _trained(policy)
    if whole:
        persistent = policy.state_dict()
        weights = {name: t for name, t in [*policy.named_parameters(), *policy.named_buffers()] if name in persistent}
    return {f"policy.{name}": weight for name, weight in weights.items()}


def _copies(learner: Learner, *, whole: bool) -> dict[str, torch.nn.Module]:
    """The policy's copies that nothing else could bring back, by the prefix of their weights' names."""
    copies = {"mask.": learner.mask.model if learner.mask else None, "reference.": learner.reference if whole else None}
    return {prefix: copy for prefix, copy in copies.items() if copy is not None}


def _save_tensors(tensors: Mapping[str, Tensor], file: Path) -> None:
    save_file({name: tensor.detach().contiguous() for name, tensor in tensors.items()}, file)
