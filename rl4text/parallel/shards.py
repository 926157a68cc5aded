"""Weights of which each rank holds some rows, by FSDP2. It gathers a layer for as long as that layer computes."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from rl4text.parallel import ranks

T = TypeVar("T")


class Root(nn.Module):
    """FSDP2 gathers the weights outside the layers for the length of one `forward`. This one's is any function."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, compute: Callable[[], T]) -> T:
        return compute()


def shard(
    module: nn.Module, layers: Iterable[nn.Module], rows: Mapping[str, Tensor], gather_as: torch.dtype | None = None
) -> None:
    """Gives a module whose weights have only shapes this rank's `rows` of each, by name. They are not copied.

    Gradients are then summed over the ranks, in float32, during every backward pass.
    """
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = _mesh(next(iter(rows.values())).device.type)
    precision = MixedPrecisionPolicy(gather_as, torch.float32, cast_forward_inputs=False)
    for part in [*layers, module]:
        sharded: Any = fully_shard(part, mesh=mesh, mp_policy=precision, reshard_after_forward=True)
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)
        sharded.set_reduce_scatter_unused_params(True, recurse=False)  # Only some ranks may have had images.
    filled = {old: nn.Parameter(of_rows(rows[name], old), old.requires_grad) for name, old in module.named_parameters()}
    tied_too = module.named_parameters(remove_duplicate=False)
    module.load_state_dict({name: filled[old] for name, old in tied_too}, strict=False, assign=True)


def of_rows(rows: Tensor, like: Tensor) -> Tensor:
    """A sharded tensor of that one's shape, of which this rank has these rows."""
    from torch.distributed.tensor import DTensor, Shard

    stride = torch.empty(like.shape, device="meta").stride()
    return DTensor.from_local(rows, _mesh(rows.device.type), [Shard(0)], shape=like.shape, stride=stride)


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "full_tensor")


def own_rows(weight: Any, device: torch.device | None = None) -> Tensor:
    """This rank's rows: a sharded weight's own tensor, or a copy from a whole weight."""
    if is_sharded(weight):
        return weight.detach().to_local()
    here = ranks.place()
    each = -(-len(weight) // here.size)
    return weight.detach()[here.rank * each :][:each].to(device, copy=True, memory_format=torch.contiguous_format)


def whole(weight: Any, dtype: torch.dtype | None = None) -> Tensor:
    """All ranks must ask for a sharded one together, in `ranks.in_step`."""
    weight = weight.detach().to(dtype=dtype)
    return weight.full_tensor() if is_sharded(weight) else weight


def copy_into(weight: Tensor, source: Tensor) -> None:
    """From a whole tensor, into a weight that is sharded or not."""
    if is_sharded(weight):
        own_rows(weight).copy_(own_rows(source))
    else:
        weight.detach().copy_(source.detach())


def total_norm(gradients: list[Tensor]) -> Tensor:
    if not any(map(is_sharded, gradients)):
        return nn.utils.get_total_norm(gradients)
    own = nn.utils.get_total_norm([own_rows(gradient) for gradient in gradients])
    return own.new_tensor(ranks.gather(float(own))).norm()


@functools.cache
def _mesh(device_type: str) -> Any:
    from torch.distributed.device_mesh import init_device_mesh

    return init_device_mesh(device_type, (ranks.place().size,))
