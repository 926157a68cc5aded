"""Which tokens are likely enough to sample: for top-k and top-p, and for NLPO's mask."""

import numpy as np
import torch
from torch import Tensor, nn


def most_likely(p_NV: Tensor, top_k: int | None = None, top_p: float | None = None, at_least: int = 1) -> Tensor:
    """A mask of the `top_k` likeliest tokens, and of those the fewest that hold `top_p` of their probability."""
    size = min(max(top_k, at_least) if top_k else p_NV.shape[1], p_NV.shape[1])
    sorted_NK = _sort_descending(p_NV) if size == p_NV.shape[1] else p_NV.topk(size).values
    last_N1 = torch.full((len(p_NV), 1), size - 1, device=p_NV.device)
    if top_p is not None and top_p < 1:
        mass_NK = sorted_NK.cumsum(1)
        last_N1 = torch.searchsorted(mass_NK, top_p * mass_NK[:, -1:]).clamp(min(at_least, size) - 1, size - 1)
    return p_NV >= sorted_NK.gather(1, last_N1)


def pack_bits(mask_NV: Tensor) -> Tensor:
    """NW, with 8 tokens a byte."""
    bits = nn.functional.pad(mask_NV, (0, -mask_NV.shape[1] % 8)).view(len(mask_NV), -1, 8)
    return (bits * _place_values(mask_NV.device)).sum(-1, dtype=torch.uint8)


def unpack_bits(packed_NW: Tensor, size: int) -> Tensor:
    return (packed_NW[..., None] & _place_values(packed_NW.device)).bool().flatten(1)[:, :size]


def _place_values(device: torch.device) -> Tensor:
    return 1 << torch.arange(8, dtype=torch.uint8, device=device)


def _sort_descending(p_NV: Tensor) -> Tensor:
    if p_NV.device.type == "cpu":  # NumPy sorts with vector instructions, and carries no indices along.
        return -torch.from_numpy(np.sort((-p_NV).numpy()))
    return p_NV.sort(descending=True).values
