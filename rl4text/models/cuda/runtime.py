"""Every call that needs a real GPU, but for the kernels. Tests without one replace these."""

import functools
import warnings
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager

import torch


def is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    """Why the attention kernels cannot run on this GPU, if so."""
    if torch.cuda.get_device_capability(device) < (8, 0):
        return f"{torch.cuda.get_device_name(device)} is older than Ampere"
    return "the model computes in float32" if dtype == torch.float32 else None


def has_grouped_products(device: torch.device) -> bool:
    """Whether torch has a kernel for `grouped_mm`. Elsewhere it loops over the groups, and waits for the device."""
    return torch.cuda.get_device_capability(device)[0] in (9, 10)


def free_memory(device: torch.device) -> int:
    """In bytes, with what torch's allocator holds and does not use."""
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + unused


def selected(device: torch.device) -> AbstractContextManager[object]:
    """Triton and CUDA graphs work on the current device, wherever the tensors are."""
    return torch.cuda.device(device)


def without_waits(step: Callable[[], None]) -> None:
    """Raises where the host would wait for the device. In a capture, such a wait can break the CUDA context."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # That the mode is a prototype.
        torch.cuda.set_sync_debug_mode("error")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode(mode)


def capture(step: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """Records the kernels of `step` without running them, and returns what replays them. It must have run before."""
    return _graph_pool(device).capture(step)


class _GraphPool:
    """The memory of all graphs' temporaries. It is safe to share, as no graph's temporaries outlive its replay."""

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()  # The allocator reuses a block only on the stream that freed it.
        self._graphs = weakref.WeakSet[torch.cuda.CUDAGraph]()
        """The allocator can take a pool back only once all its graphs are gone. The next graph then starts another."""

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        free, total = torch.cuda.mem_get_info()
        if not self._graphs and free < total / 4:  # Or earlier pools would leave nothing for the driver and NCCL.
            torch.cuda.empty_cache()
        try:
            return self._capture(step)
        except torch.OutOfMemoryError:
            pass
        torch.cuda.empty_cache()  # During a capture, the allocator cannot take back the blocks that it has cached.
        return self._capture(step)

    def _capture(self, step: Callable[[], None]) -> Callable[[], None]:
        graph, other = torch.cuda.CUDAGraph(), next(iter(self._graphs), None)
        torch.cuda.synchronize()
        # `torch.cuda.graph` would collect garbage and empty the allocator's cache each time.
        with torch.cuda.stream(self._stream):
            graph.capture_begin(other.pool() if other else None, capture_error_mode="thread_local")
            try:
                step()
            finally:
                graph.capture_end()
        self._graphs.add(graph)
        return graph.replay


@functools.cache
def _graph_pool(device: torch.device) -> _GraphPool:
    return _GraphPool()
