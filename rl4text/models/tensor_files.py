"""A checkpoint's tensors, in safetensors: whole ones in named files, or each rank's rows in a file of its own."""

import warnings
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from rl4text.parallel import ranks


class TensorFiles:
    """All of a folder's, however many ranks wrote them. A sharded weight reads only its own rows."""

    def __init__(self, folder: Path) -> None:
        from torch.distributed.checkpoint import HuggingFaceStorageReader

        self._reader = HuggingFaceStorageReader(str(folder))
        self.shapes: dict[str, torch.Size] = {}
        self.dtypes: dict[str, torch.dtype] = {}
        for name, saved in self._reader.read_metadata().state_dict_metadata.items():
            self.shapes[name], self.dtypes[name] = saved.size, saved.properties.dtype  # type: ignore[union-attr]

    def read_into(self, tensors: Mapping[str, Tensor]) -> None:
        from torch.distributed.checkpoint import CheckpointException, load

        try:
            with warnings.catch_warnings(action="ignore"):  # That it is loading in one process.
                load({name: t.detach() for name, t in tensors.items()}, storage_reader=self._reader, no_dist=True)
        except CheckpointException as error:
            raise _cause(error) from None


def write_shards(tensors: Mapping[str, Tensor], folder: Path) -> None:
    """All ranks make this call."""
    from torch.distributed.checkpoint import CheckpointException, HuggingFaceStorageWriter, save

    writer, failure = HuggingFaceStorageWriter(str(folder), save_distributed=True), None
    with ranks.in_step("save a checkpoint"):
        try:
            save({name: tensor.detach() for name, tensor in tensors.items()}, storage_writer=writer)
        except CheckpointException as error:  # All ranks get it, so they are still in step.
            failure = _cause(error)
    if failure is not None:
        raise failure


def _cause(error: BaseException) -> BaseException:
    """torch wraps each rank's in one that is no `Exception`."""
    return next(iter(error.failures.values()))[0]  # type: ignore[attr-defined]
