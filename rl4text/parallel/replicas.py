"""Whole models, one on each rank, whose gradients DDP sums while the last backward pass is still going."""

import inspect
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.futures import Future

from rl4text.parallel.shards import Root


def summing(module: nn.Module) -> Callable[[Callable[[], Tensor]], Tensor]:
    """A function that computes a loss, after whose `backward` each gradient is its sum over the ranks.

    Earlier passes add to the gradients as usual. A weight that has one on no rank keeps none.
    """
    has_new_name = "forward_sync_buffers" in inspect.signature(nn.parallel.DistributedDataParallel).parameters
    no_buffers: dict[str, Any] = {"forward_sync_buffers" if has_new_name else "broadcast_buffers": False}
    replica = nn.parallel.DistributedDataParallel(
        Root(module), init_sync=False, find_unused_parameters=True, gradient_as_bucket_view=True, **no_buffers
    )
    replica.register_comm_hook(None, _sum)
    return replica


def _sum(_: None, bucket: dist.GradBucket) -> Future[Tensor]:
    """DDP's own hook takes the mean, and a rank's loss is already its share of the whole."""
    return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda done: done.value()[0])
