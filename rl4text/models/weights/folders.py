"""The folders that may be named as a model without being one: a run's, a checkpoint, or an adapter's.

Nothing here loads torch.
"""

import contextlib
import hashlib
import json
import logging
import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rl4text import migrations
from rl4text.errors import UsageError
from rl4text.models.settings import ModelSettings
from rl4text.support.settings import SettingError

RECORD, ADAPTER_CONFIG = "checkpoint.json", "adapter_config.json"
NOTES = "rl4text.json"
"""The file in a saved model or adapter that says its step, and how it was prompted."""
BASES = "bases"
"""The folder in which a run keeps the models that it took from other runs."""

_BLOCK, _N_BLOCKS = 4096, 1024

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
    return with_moved_bases(migrations.checkpoint_model(record), checkpoint)


def notes_of(model: Path) -> dict[str, Any]:
    return _read(model / NOTES) if (model / NOTES).is_file() else {}


def is_run(path: Path) -> bool:
    return (path / "config.yaml").is_file() and (path / "metrics.jsonl").is_file()


def run_of(name: object) -> Path | None:
    """Returns the run's folder that `name` is, or that holds it as a model, an adapter or a checkpoint."""
    if not _exists(name):
        return None
    path = Path(str(name)).resolve()
    if is_run(path):
        return path
    if path.parent.name in ("checkpoints", BASES):
        return path.parent.parent if is_run(path.parent.parent) else None
    return path.parent if path.name in ("model", "adapter") and is_run(path.parent) else None


def newest(run: Path, part: str) -> Path | None:
    """Returns a run's `model/` or `adapter/`, or its last checkpoint if it was killed or is still going."""
    steps = [int(path.name) for path in run.glob("checkpoints/*") if path.name.isdecimal()]
    folder, last = run / part, max(steps, default=0)
    if not last:
        return folder if folder.is_dir() else None
    checkpoint = run / "checkpoints" / str(last)
    if not folder.is_dir():
        return checkpoint
    step = notes_of(folder).get("step")
    return folder if (migrations.is_current(folder, checkpoint) if step is None else step >= last) else checkpoint


def moved(name: Any, near: Path) -> Any:
    """Returns `name` or, if it is in a run's `bases/`, its place in the run that is or holds the folder `near`."""
    if not isinstance(name, str) or Path(name).parent.name != BASES:
        return name
    places = (folder / BASES / Path(name).name for folder in [near.resolve(), *near.resolve().parents][:3])
    return str(next(filter(_exists, places), name))


def with_moved_bases(record: dict[str, Any], checkpoint: Path) -> dict[str, Any]:
    """Returns a checkpoint's record with the present places of its bases, as their run may have moved."""

    def relocated(model: Mapping[str, Any]) -> dict[str, Any]:
        return {key: moved(value, checkpoint) for key, value in model.items()}

    algorithm = record.get("algorithm", {})
    teacher = {"algorithm": algorithm | {"teacher": relocated(algorithm["teacher"])}} if "teacher" in algorithm else {}
    return record | {"model": relocated(record["model"])} | teacher


def built_on(path: Path) -> list[str]:
    """Returns the names of the base, the adapter and the tokenizer that a checkpoint or an adapter needs."""
    if is_checkpoint(path):
        return [name for key in ("name", "adapter", "tokenizer") if (name := record_of(path)["model"].get(key))]
    base = _read(path / ADAPTER_CONFIG).get("base_model_name_or_path") if (path / ADAPTER_CONFIG).is_file() else None
    return [moved(base, path)] if base else []


def weights_digest(name: object, args: Mapping[str, Any] | None = None) -> str | None:
    """Returns a digest of a model's weight files, in a folder or in the hub's cache. It is None if there are none.

    It reads 4 MB of each file, in blocks that are spread evenly over it, and so takes no time to speak of.
    """
    if not isinstance(name, str) or (folder := _folder_of(name, args or {})) is None:
        return None
    files = [folder] if folder.is_file() else _weight_files(folder, ".safetensors") or _weight_files(folder, ".bin")
    digest = hashlib.sha256()
    for file in files:
        size = file.stat().st_size
        with file.open("rb") as content:
            for start in range(0, size, max(_BLOCK, size // _N_BLOCKS)):
                digest.update(os.pread(content.fileno(), _BLOCK, start))
    return digest.hexdigest() if files else None


def hub_revision(name: object, args: Mapping[str, Any]) -> str | None:
    """Returns the commit from which a model on the hub was last loaded."""
    folder = _folder_of(name, {**args, "subfolder": None}) if isinstance(name, str) and not _exists(name) else None
    return folder.name if folder else None


def check_base(trained: Path | object, base: str | None, args: Mapping[str, Any], digest: str | None) -> None:
    """Refuses a base that no longer has the weights, given by their `digest`, on which something was trained."""
    if digest is not None and weights_digest(base, args) not in (None, digest):
        raise other_base(trained, base)


def other_base(trained: Path | object, base: str | None) -> UsageError:
    return UsageError(f"{trained} was trained on other weights than {base} has now. Put the original ones back there.")


def _folder_of(name: str, args: Mapping[str, Any]) -> Path | None:
    if _exists(name):
        return Path(name, args.get("subfolder") or "")
    from huggingface_hub import try_to_load_from_cache

    with contextlib.suppress(ValueError):  # It is no name on the hub.
        file = Path(args.get("subfolder") or "", "config.json").as_posix()
        found = try_to_load_from_cache(name, file, cache_dir=args.get("cache_dir"), revision=args.get("revision"))
        return Path(found).parent if isinstance(found, str) else None
    return None


def _weight_files(folder: Path, suffix: str) -> list[Path]:
    patterns = "model*", "pytorch_model*", "adapter_model*", "weights", "weights/*"
    return sorted(file for pattern in patterns for file in folder.glob(pattern + suffix))


def adapter_keys(settings: ModelSettings) -> dict[str, Any] | None:
    """peft's keys for the adapter that these settings train, as far as they are known. None for a whole model."""
    return _adapter_in({"lora": settings.lora, "adapter": settings.adapter})


def _resolved(settings: ModelSettings) -> ModelSettings:
    if settings.adapter is not None and _exists(settings.adapter) and is_run(Path(settings.adapter)):
        settings = settings.model_copy(update={"adapter": _part_of_run(Path(settings.adapter), "adapter", "adapter")})
    if not _exists(settings.name) or "subfolder" in settings.args:
        return settings
    path = Path(settings.name)
    if (path / "config.json").is_file():
        return settings
    if is_run(path):
        return _resolved(settings.model_copy(update={"name": _part_of_run(path, "model", "name")}))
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


def _part_of_run(run: Path, part: str, key: str) -> str:
    found = newest(run, part)
    if found is None or (part == "adapter" and is_checkpoint(found) and _adapter_in(record_of(found)["model"]) is None):
        raise SettingError([key], f"{{key}} is a run that has saved no {part}.")
    return str(found)


def _of_adapter(settings: ModelSettings, folder: Path) -> ModelSettings:
    config = _read(folder / ADAPTER_CONFIG)
    if not (base := moved(config.get("base_model_name_or_path"), folder)):
        problem = "is an adapter that does not say what its base is. Name the base here, and it as model.adapter."
        raise SettingError(["name"], f"{{key}} {problem}")
    _check_continued(settings, config)
    own = (folder / "tokenizer_config.json").is_file()
    notes = notes_of(folder)
    revision = config.get("revision") or notes.get("revision")
    args = ({"revision": revision} if revision else {}) | settings.args
    check_base(folder, base, args, notes.get("base"))
    return settings.model_copy(
        update={
            "name": base,
            "args": args,
            "tokenizer": settings.tokenizer or (str(folder) if own else None),
            "lora": None,
            "adapter": str(folder),
        }
    )


def _of_checkpoint(settings: ModelSettings, path: Path) -> ModelSettings:
    saved = (record := record_of(path))["model"]
    _check_continued(settings, adapter := _adapter_in(saved))
    if adapter is not None:
        check_base(path, saved["name"], saved["args"], record.get("base"))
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
