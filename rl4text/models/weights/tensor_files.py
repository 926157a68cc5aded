"""A checkpoint's weights or its optimiser's state: `PART.safetensors`, or a file for each rank in the folder `PART`."""

import functools
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from rl4text.parallel import ranks

WEIGHTS, OPTIMIZER = "weights", "optimizer"


def files_of(part: str, record: Mapping[str, Any]) -> list[str]:
    """Those that the checkpoint's record names, and nothing else that lies beside them. Format 1 names none."""
    return [name for name in record.get("checksums", [f"{part}.safetensors"]) if name.startswith(part)]


class TensorFiles:
    """One part, however many ranks wrote it. A sharded weight reads only its own rows."""

    _reader: Any

    def __init__(self, folder: Path, part: str, record: Mapping[str, Any]) -> None:
        from torch.distributed.checkpoint import HuggingFaceStorageReader

        self._reader = HuggingFaceStorageReader(str(folder))
        self._reader.fs.ls = lambda _: [str(folder / name) for name in files_of(part, record)]
        self._reader.read_metadata = functools.cache(self._reader.read_metadata)
        saved = self._reader.read_metadata().state_dict_metadata
        self.shapes = {name: tensor.size for name, tensor in saved.items()}
        self.dtypes = {name: tensor.properties.dtype for name, tensor in saved.items()}

    def read_into(self, tensors: Mapping[str, Tensor]) -> None:
        from torch.distributed.checkpoint import CheckpointException, load

        try:
            with warnings.catch_warnings(action="ignore"):  # That it is loading in one process.
                load({name: t.detach() for name, t in tensors.items()}, storage_reader=self._reader, no_dist=True)
        except CheckpointException as error:
            raise _cause(error) from None


def write_whole(tensors: Mapping[str, Tensor], folder: Path, part: str) -> None:
    save_file({name: tensor.detach().contiguous() for name, tensor in tensors.items()}, folder / f"{part}.safetensors")


def write_shards(tensors: Mapping[str, Tensor], folder: Path, part: str) -> None:
    """All ranks make this call."""
    from torch.distributed.checkpoint import CheckpointException, HuggingFaceStorageWriter, save

    writer, failure = HuggingFaceStorageWriter(str(folder / part), save_distributed=True), None
    with ranks.in_step("save a checkpoint"):
        try:
            save({name: tensor.detach() for name, tensor in tensors.items()}, storage_writer=writer)
        except CheckpointException as error:  # All ranks get it, so they are still in step.
            failure = _cause(error)
    if failure is not None:
        raise failure


def _cause(error: Any) -> BaseException:
    """torch wraps the ranks' errors in one that is no `Exception`."""
    return next(iter(error.failures.values()))[0]
