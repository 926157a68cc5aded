"""The weights of a checkpoint's language model, without its critic, its optimiser or its counters."""

import contextlib
import hashlib
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import nn

from rl4text.errors import UsageError
from rl4text.models.folders import record_of
from rl4text.models.tensor_files import TensorFiles
from rl4text.parallel import shards

_PREFIX = "policy.lm.net."


def load_trained_weights(net: nn.Module, checkpoint: Path) -> None:
    try:
        with _intact_folder(checkpoint) as folder:
            _load(net, TensorFiles(folder), checkpoint)
    except (OSError, zipfile.BadZipFile, SafetensorError) as error:
        raise UsageError(f"The checkpoint {checkpoint} is damaged: {error}") from None


def _load(net: nn.Module, saved: TensorFiles, checkpoint: Path) -> None:
    for name, weight in net.named_parameters():
        if weight.requires_grad and saved.shapes.get(_PREFIX + name) != weight.shape:
            raise UsageError(f"{checkpoint} does not fit this model: it has no {name} of that shape.")
        if hasattr(weight, "own_rows"):  # It is being loaded to be sharded.
            if _PREFIX + name in saved.shapes:
                saved.read_into({_PREFIX + name: (whole := torch.empty(weight.shape))})
                weight.own_rows = shards.own_rows(whole, weight.own_rows.device)
        elif weight.requires_grad:  # Or a base in bfloat16 would round what was trained in float32.
            weight.data = weight.data.float()
    named = {_PREFIX + name: tensor for name, tensor in [*net.named_parameters(), *net.named_buffers()]}
    saved.read_into({key: t for key, t in named.items() if key in saved.shapes and not hasattr(t, "own_rows")})


@contextlib.contextmanager
def _intact_folder(checkpoint: Path) -> Iterator[Path]:
    checksums = record_of(checkpoint).get("checksums", {})
    with contextlib.ExitStack() as stack:
        folder = checkpoint if checkpoint.is_dir() else Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if folder != checkpoint:
            stack.enter_context(zipfile.ZipFile(checkpoint)).extractall(folder)
        for name in (name for name in checksums if name.endswith(".safetensors")):
            with (folder / name).open("rb") as file:
                if hashlib.file_digest(file, "sha256").hexdigest() != checksums[name]:
                    raise OSError(f"{name} is not as it was written.")
        yield folder
