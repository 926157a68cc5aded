"""The weights of a checkpoint's language model, without its critic, its optimiser or its counters."""

import contextlib
import hashlib
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from rl4text import migrations
from rl4text.errors import UsageError
from rl4text.models.weights.adapters import moves_base
from rl4text.models.weights.folders import other_base, record_of
from rl4text.models.weights.tensor_files import WEIGHTS, TensorFiles, files_of
from rl4text.parallel import shards

_PREFIX = "policy.lm.net."


def load_trained_weights(net: Any, checkpoint: Path) -> None:
    """Loads them into `net`, which is as the checkpoint's run began. Its turns then end as they did in that run."""
    record = record_of(checkpoint)
    _check_base(net, record, checkpoint)
    if eos_ids := record.get("eos_ids"):
        net.generation_config.eos_token_id = eos_ids
    try:
        with _opened(checkpoint) as saved:
            for name, weight in net.named_parameters():
                if weight.requires_grad and saved.shapes.get(_PREFIX + name) != weight.shape:
                    raise UsageError(f"{checkpoint} does not fit this model: it has no {name} of that shape.")
                if weight.requires_grad:  # Or a base in bfloat16 would round what was trained in float32.
                    held = getattr(weight, "own_rows", weight)
                    held.data = held.data.float()
            targets = {
                _PREFIX + name: shards.of_rows(tensor.own_rows, tensor) if hasattr(tensor, "own_rows") else tensor
                for name, tensor in [*net.named_parameters(), *net.named_buffers()]
            }
            saved.read_into({key: tensor for key, tensor in targets.items() if key in saved.shapes})
    except (OSError, KeyError, zipfile.BadZipFile, SafetensorError) as error:
        raise UsageError(f"The checkpoint {checkpoint} is damaged: {error}") from None


def _check_base(net: Any, record: dict[str, Any], checkpoint: Path) -> None:
    """An old checkpoint's digest is of tensors, which must be whole and as their file has them."""
    if not hasattr(net, "peft_config") or record["model"].get("quantize") or moves_base(vars(net.active_peft_config)):
        return
    is_whole = not any(hasattr(weight, "own_rows") for weight in net.parameters())
    if is_whole and not migrations.has_same_base(record, lambda: net, has_adapter=True):
        raise other_base(checkpoint, record["model"]["name"])


@contextlib.contextmanager
def _opened(checkpoint: Path) -> Iterator[TensorFiles]:
    record = record_of(checkpoint)
    with contextlib.ExitStack() as stack:
        folder = checkpoint if checkpoint.is_dir() else Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if folder != checkpoint:
            stack.enter_context(zipfile.ZipFile(checkpoint)).extractall(folder, files_of(WEIGHTS, record))
        for name in files_of(WEIGHTS, record) if "checksums" in record else ():
            with (folder / name).open("rb") as file:
                if hashlib.file_digest(file, "sha256").hexdigest() != record["checksums"][name]:
                    raise OSError(f"{name} is not as it was written.")
        yield TensorFiles(folder, WEIGHTS, record)
