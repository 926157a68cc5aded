"""A batch of prompts as a model's keyword arguments."""

from collections.abc import Hashable, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rl4text.data.encoding.images import Pictured, arrays_of

Ids = Sequence[int]
Side = Literal["left", "right"]


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Without waiting for the device."""
    tensor = torch.from_numpy(array)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def common_length(ids: np.ndarray, other: np.ndarray) -> int:
    """How many of their first tokens are the same."""
    is_same = ids[: len(other)] == other[: len(ids)]
    return len(is_same) if is_same.all() else int(is_same.argmin())


def pad(rows: Sequence[Ids], side: Side, device: torch.device) -> tuple[Tensor, Tensor]:
    """The ids, and their attention mask."""
    ids = pad_sequence([torch.tensor(row) for row in rows], True, -1, side).to(device)
    return ids.clamp(min=0), (ids >= 0).long()


def distinct(prompts: Sequence[Ids], device: torch.device) -> tuple[list[Ids], Tensor]:
    """The different prompts, and each row's place among them."""
    found: dict[Hashable, tuple[int, Ids]] = {}
    keys = [(tuple(prompt), *(one.digest for one in arrays_of(prompt))) for prompt in prompts]
    index = [found.setdefault(key, (len(found), prompt))[0] for key, prompt in zip(keys, prompts, strict=True)]
    return [prompt for _, prompt in found.values()], torch.tensor(index, device=device)


def image_inputs(prompts: Sequence[Ids], side: Side, device: torch.device) -> dict[str, Tensor]:
    """What the processor made of each prompt's images, joined as it would have joined a batch."""
    each = [(row, one) for row, prompt in enumerate(prompts) for one in arrays_of(prompt) if one.stop <= len(prompt)]
    if not each:
        return {}
    inputs, first = {}, each[0][1]
    for name in first.pixels:
        inputs[name] = _joined([torch.as_tensor(one.pixels[name]) for _, one in each]).to(device)
    for name in first.marks:
        rows = [[0] * len(prompt) for prompt in prompts]
        for row, one in each:
            rows[row][one.start : one.stop] = one.marks[name].tolist()
        inputs[name] = pad(rows, side, device)[0]
    return inputs


def positions(net: Any, ids_BT: Tensor, mask_BT: Tensor, images: dict[str, Tensor]) -> Tensor:
    """BT, or 3BT for a model that numbers an image's tokens by frame, row and column, as Qwen's do."""
    for module in net.modules() if images else ():
        if hasattr(type(module), "get_rope_index"):
            return module.get_rope_index(input_ids=ids_BT, attention_mask=mask_BT, **images)[0]
    return (mask_BT.cumsum(1) - 1).clamp(min=0)


def image_positions(net: Any, ids: Ids) -> Tensor:
    """Returns the `positions` of one row with images, on the CPU."""
    ids_1T = torch.tensor([ids])
    sizes = [one._replace(pixels={n: a for n, a in one.pixels.items() if "pixel" not in n}) for one in arrays_of(ids)]
    return positions(net, ids_1T, torch.ones_like(ids_1T), image_inputs([Pictured(ids, sizes)], "right", ids_1T.device))


def _joined(parts: Sequence[Tensor]) -> Tensor:
    """One after another, with zeros where one has fewer tiles or pixels."""
    shape = torch.tensor([part.shape for part in parts]).amax(0).tolist()
    joined = parts[0].new_zeros(sum(map(len, parts)), *shape[1:])
    for rows, part in zip(joined.split(list(map(len, parts))), parts, strict=True):
        rows[tuple(map(slice, part.shape))] = part
    return joined
