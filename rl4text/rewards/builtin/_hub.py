"""What can be known of a Hugging Face model without importing torch or fetching its weights."""

import json
import os
import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from rl4text.errors import UsageError
from rl4text.support.environ import expand


def _known_device(device: str) -> str:
    if not re.fullmatch(r"auto|cpu|(cuda|mps|xpu)(:\d+)?", device):
        raise ValueError(f"should be auto, cpu, or an accelerator such as cuda:0, not {device!r}")
    return device


def _model_in(name: object) -> object:
    if not isinstance(name, str | Path):
        return name
    is_run = all(os.path.isfile(Path(name, file)) for file in ("config.yaml", "model/config.json"))  # noqa: PTH113
    return os.fspath(Path(name, "model") if is_run else name)


Device = Annotated[str, AfterValidator(_known_device)]
ModelName = Annotated[str, Field(min_length=1), BeforeValidator(_model_in)]
"""A name on the hub, a model's folder, or a run's."""


def model_file(model: str, file: str) -> Path:
    from huggingface_hub import hf_hub_download

    name = expand(model)
    return Path(name, file) if Path(name).is_dir() else Path(hf_hub_download(name, file))


def read_config(model: str) -> dict[str, Any]:
    """The model's `config.json`."""
    try:
        return json.loads(model_file(model, "config.json").read_bytes())
    except UsageError:
        raise
    except Exception as error:  # The hub's client raises its own errors, its HTTP library's and Python's.
        cause = str(error).partition("\n")[0]
        raise UsageError(
            f"The model {model} is not a folder with a config.json, and the Hugging Face hub did not serve it: {cause}"
        ) from None


def count_labels(config: dict[str, Any]) -> int:
    return len(config.get("id2label") or ()) or config.get("num_labels", 2)
