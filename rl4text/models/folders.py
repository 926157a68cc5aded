"""The folders that may be named as a model without being one: a run's, a checkpoint, or an adapter's.

Nothing here loads torch.
"""

import json
import logging
import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rl4text.errors import UsageError
from rl4text.models.settings import ModelSettings
from rl4text.support.settings import SettingError

RECORD, ADAPTER_CONFIG = "checkpoint.json", "adapter_config.json"

_HARMLESS_ARGS = ("dtype", "revision", "subfolder", "variant", "local_files_only", "token")
"""Of `from_pretrained`'s. Others, such as `trust_remote_code`, can run code."""

_INHERITED = ("tokenizer", "chat_template", "eos_token", "response_template", "quantize")


def resolve(settings: ModelSettings, *where: str) -> ModelSettings:
    """Settings whose `name` is a model for transformers. An adapter or a checkpoint becomes `adapter`, on its base.

    They stand at the key `where`.
    """
    try:
        return _resolved(settings)
    except SettingError as error:
        raise SettingError((*where, *error.key), error.problem) from None


def is_checkpoint(name: str | Path | None) -> bool:
    return _exists(name) and (inside(Path(str(name))) / RECORD).is_file()


def inside(checkpoint: Path) -> Path | zipfile.Path:
    """The root of its files, in a folder or a zip."""
    return zipfile.Path(checkpoint) if checkpoint.is_file() and zipfile.is_zipfile(checkpoint) else checkpoint


def record_of(checkpoint: Path) -> dict[str, Any]:
    record = _read(inside(checkpoint) / RECORD)
    if not isinstance(record.get("model"), dict):
        raise UsageError(f"{checkpoint} is damaged: its {RECORD} names no model.")
    return record


def adapter_keys(settings: ModelSettings) -> dict[str, Any] | None:
    """peft's keys for the adapter that these settings train, as far as they are known. None for a whole model."""
    return _adapter_in({"lora": settings.lora, "adapter": settings.adapter})


def _resolved(settings: ModelSettings) -> ModelSettings:
    if settings.adapter is not None and _exists(settings.adapter) and _is_run(Path(settings.adapter)):
        settings = settings.model_copy(update={"adapter": _part_of_run(Path(settings.adapter), "adapter", "adapter")})
    if not _exists(settings.name) or "subfolder" in settings.args:
        return settings
    path = Path(settings.name)
    if (path / "config.json").is_file():
        return settings
    if _is_run(path):
        return settings.model_copy(update={"name": _part_of_run(path, "model", "name")})
    if (path / ADAPTER_CONFIG).is_file():
        return _of_adapter(settings, path.resolve())
    if is_checkpoint(path):
        return _of_checkpoint(settings, path.resolve())
    return settings


def without_code(saved: Mapping[str, Any]) -> dict[str, Any]:
    """A model's saved settings, without the arguments that could run code."""
    processor_args = saved.get("processor_args", {})
    return {
        **saved,
        "args": {key: value for key, value in saved["args"].items() if key in _HARMLESS_ARGS},
        "processor_args": {key: value for key, value in processor_args.items() if key != "trust_remote_code"},
    }


def _exists(name: object) -> bool:
    """By `os.path`, which takes any text and raises nothing."""
    return isinstance(name, str | Path) and os.path.exists(name)  # noqa: PTH110


def _is_run(path: Path) -> bool:
    return (path / "config.yaml").is_file() and any((path / part).exists() for part in ("metrics.jsonl", "model"))


def _part_of_run(run: Path, part: str, key: str) -> str:
    if not (run / part).is_dir():
        problem = f"is a run that has written no {part}/. Name one of {run / 'checkpoints'}, or finish the run."
        raise SettingError([key], f"{{key}} {problem}")
    return str(run / part)


def _of_adapter(settings: ModelSettings, folder: Path) -> ModelSettings:
    config = _read(folder / ADAPTER_CONFIG)
    if not (base := config.get("base_model_name_or_path")):
        problem = "is an adapter that does not say what its base is. Name the base here, and it as model.adapter."
        raise SettingError(["name"], f"{{key}} {problem}")
    _check_continued(settings, config)
    own = (folder / "tokenizer_config.json").is_file()
    return settings.model_copy(
        update={
            "name": base,
            "args": ({"revision": config["revision"]} if config.get("revision") else {}) | settings.args,
            "tokenizer": settings.tokenizer or (str(folder) if own else None),
            "lora": None,
            "adapter": str(folder),
        }
    )


def _of_checkpoint(settings: ModelSettings, path: Path) -> ModelSettings:
    saved = record_of(path)["model"]
    _check_continued(settings, _adapter_in(saved))
    own = {key: part for key, part in (("name", "model"), ("tokenizer", "tokenizer")) if (inside(path) / part).exists()}
    if own and not path.is_dir():
        problem = "is a zip with a model or tokenizer that was given as an object. Unzip it, and name the folder."
        raise SettingError(["name"], f"{{key}} {problem}")
    saved |= {key: str(path / part) for key, part in own.items()}
    safe = without_code(saved)
    args = safe["args"] | settings.args
    if left_out := [key for key, value in saved["args"].items() if value and key not in args]:
        message = "%s was trained with model.args %s, which apply only if they are given again."
        logging.getLogger("rl4text").warning(message, path, left_out)
    return settings.model_copy(
        update={
            **{key: saved[key] for key in _INHERITED if saved.get(key) and getattr(settings, key, False) is None},
            "name": saved["name"],
            "args": args,
            "processor_args": safe["processor_args"] | settings.processor_args,
            "lora": None,
            "adapter": str(path),
        }
    )


def _adapter_in(saved: dict[str, Any]) -> dict[str, Any] | None:
    if saved["adapter"] is None:
        return saved["lora"]
    if is_checkpoint(saved["adapter"]):
        return _adapter_in(record_of(Path(saved["adapter"]))["model"])
    config = Path(saved["adapter"], ADAPTER_CONFIG)
    return _read(config) if config.is_file() else {}


def _check_continued(settings: ModelSettings, adapter: dict[str, Any] | None) -> None:
    """The config that trained an adapter may name it as its model, with `lora` left as it was."""
    if settings.adapter is not None:
        raise SettingError(["adapter"], "{key} needs a whole model as model.name, and not an adapter or a checkpoint.")
    if settings.lora is None:
        return
    if adapter is None:
        remedy = "Name the run's model/, or write one by rl4text export RUN FOLDER --step N."
        raise SettingError(["lora"], f"{{key}} needs a base that peft can load, which a checkpoint is not. {remedy}")
    # Lists of layers cannot be compared, as peft spells them out.
    for key, value in settings.lora.items():
        if isinstance(value, int | float) and adapter.get(key) != value:
            problem = "is not that of the adapter in model.name. To continue that one, leave model.lora out."
            raise SettingError(["lora", key], f"{{key}} {problem} For a new one, name a model that has it merged in.")


def _read(file: Path | zipfile.Path) -> dict[str, Any]:
    try:
        contents = json.loads(file.read_bytes())
    except (OSError, ValueError, zipfile.BadZipFile) as error:
        raise UsageError(f"{file} is damaged: {error}") from None
    if not isinstance(contents, dict):
        raise UsageError(f"{file} is damaged: it holds no JSON object.")
    return contents
