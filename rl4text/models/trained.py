"""The weights of a checkpoint's language model, without its critic, its optimiser or its counters."""

import hashlib
import zipfile
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load, load_file
from torch import Tensor, nn

from rl4text.errors import UsageError
from rl4text.models.folders import inside, record_of

_WEIGHTS, _PREFIX = "weights.safetensors", "policy.lm.net."


def load_trained_weights(net: nn.Module, checkpoint: Path) -> None:
    try:
        weights = _read(checkpoint)
    except (OSError, zipfile.BadZipFile, SafetensorError) as error:
        raise UsageError(f"The checkpoint {checkpoint} is damaged: {error}") from None
    for name, weight in net.named_parameters():
        if weight.requires_grad and (name not in weights or weights[name].shape != weight.shape):
            raise UsageError(f"{checkpoint} does not fit this model: it has no {name} of that shape.")
        if weight.requires_grad:  # Or a base in bfloat16 would round what was trained in float32.
            weight.data = weight.data.float()
    net.load_state_dict(weights, strict=False)


def _read(checkpoint: Path) -> dict[str, Tensor]:
    file = inside(checkpoint) / _WEIGHTS
    if checksum := record_of(checkpoint).get("checksums", {}).get(_WEIGHTS):
        with file.open("rb") as stream:
            if hashlib.file_digest(stream, "sha256").hexdigest() != checksum:  # type: ignore[call-overload]
                raise OSError(f"{_WEIGHTS} is not as it was written.")
    saved = load_file(file) if isinstance(file, Path) else load(file.read_bytes())
    return {name.removeprefix(_PREFIX): weight for name, weight in saved.items() if name.startswith(_PREFIX)}
