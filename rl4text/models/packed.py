"""A batch as one row without padding, in which each prompt stands once, however many completions it has.

Only attention looks across tokens, so it alone is replaced. Shapes: N tokens of the row, R stretches of it, Q and K
a stretch's queries and keys, A attention heads, D a head's size.
"""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence
from transformers import AttentionInterface

from rl4text.models.inputs import Ids

_NAME = "rl4text_packed"


class Packing:
    """`states_BT` holds the place in the row of the state that predicts each completion's tokens."""

    def __init__(self, prompts: Sequence[Ids], completions: Sequence[Ids], width: int, device: torch.device) -> None:
        ids: list[int] = []
        positions: list[int] = []
        stretches: dict[tuple[bool, int], list[tuple[range, range]]] = defaultdict(list)

        def append(tokens: Ids, after: range = range(0)) -> range:
            own = range(len(ids), len(ids) + len(tokens))
            ids.extend(tokens)
            positions.extend(range(len(after), len(after) + len(tokens)))
            if own:  # Attention pads a block to its longest, so a block's lengths are within a factor of two.
                stretches[bool(after), (len(own) - 1).bit_length()].append((after, own))
            return own

        shared = {prompt: append(prompt) for prompt, n in Counter(map(tuple, prompts)).items() if n > 1}
        states: list[Sequence[int]] = []
        for prompt, completion in zip(prompts, completions, strict=True):
            if before := shared.get(tuple(prompt)):
                states.append([before[-1], *append(completion[:-1], before)])
            else:
                states.append(append([*prompt, *completion[:-1]])[len(prompt) - 1 :])

        self.ids_N, self.positions_N = torch.tensor(ids, device=device), torch.tensor(positions, device=device)
        self.states_BT = _padded([*states, range(width)], device)[:-1].clamp(min=0)
        self.blocks = [_Block(alike, self.positions_N) for alike in stretches.values()]
        # Padding is -1, and so sorts first.
        self.back_N = torch.cat([block.queries_RQ.flatten() for block in self.blocks]).argsort()[-len(ids) :]
        self.windows: list[int | None] = []
        """The sliding window that each layer has asked for."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
        """From 1AND each, to 1NAD."""
        self.windows.append(window)
        parts = [part[0].transpose(0, 1) for part in (query, key, value)]
        outputs = [block.attend(*parts, scale=scale, window=window).flatten(0, 1) for block in self.blocks]
        return torch.cat(outputs).index_select(0, self.back_N)[None]


class _Block:
    """Stretches of the row as a padded batch. Each sees its own tokens, and the prompt that it comes after."""

    def __init__(self, stretches: Sequence[tuple[range, range]], positions_N: Tensor) -> None:
        self.positions_N = positions_N
        self.queries_RQ = _padded([own for _, own in stretches], positions_N.device)
        self.keys_RK = _padded([[*after, *own] for after, own in stretches], positions_N.device)
        self.masks: dict[tuple[Any, ...], Tensor] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, *, scale: float | None, window: int | None) -> Tensor:
        """From NAD each, to RQAD."""
        query, key, value = _take(query, self.queries_RQ), _take(key, self.keys_RK), _take(value, self.keys_RK)
        if window is None and self.queries_RQ.shape == self.keys_RK.shape and self.queries_RQ.equal(self.keys_RK):
            output = scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale, enable_gqa=True)
            return output.transpose(1, 2)
        # Heads that share their keys become further queries, which every kernel takes together with a mask.
        sharing = query.shape[1] // key.shape[1]
        folded = query.unflatten(1, (-1, sharing)).flatten(2, 3)
        output = scaled_dot_product_attention(folded, key, value, self._mask(sharing, window, value.dtype), scale=scale)
        return output.unflatten(2, (sharing, -1)).flatten(1, 2).transpose(1, 2)

    def _mask(self, repeats: int, window: int | None, dtype: torch.dtype) -> Tensor:
        """Made once, or the backward pass would keep one for each layer. A stretch's keys are in order of position."""
        if (repeats, window, dtype) not in self.masks:
            own_RQ = torch.where(self.queries_RQ < 0, 0, self.positions_N[self.queries_RQ]).repeat(1, repeats)
            back_RQK = own_RQ[..., None] - torch.arange(self.keys_RK.shape[1], device=own_RQ.device)
            hidden_RQK = (back_RQK < 0) | (back_RQK >= (window or self.keys_RK.shape[1]))
            self.masks[repeats, window, dtype] = torch.where(hidden_RQK, -torch.inf, 0).to(dtype)[:, None]
        return self.masks[repeats, window, dtype]


@contextlib.contextmanager
def packed_attention(config: Any) -> Iterator[None]:
    """Inside the block, the model takes a `packing` in place of an attention mask."""
    config = config.get_text_config()
    own, config._attn_implementation = config._attn_implementation, _NAME
    try:
        yield
    finally:
        config._attn_implementation = own


def _attention(_: Any, query: Tensor, key: Tensor, value: Tensor, *__: Any, packing: Packing, **given: Any) -> Any:
    return packing.attend(query, key, value, given.get("scaling"), given.get("sliding_window")), None


def _padded(rows: Sequence[Sequence[int]], device: torch.device) -> Tensor:
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=-1).to(device)


def _take(states_NAD: Tensor, places_RK: Tensor) -> Tensor:
    """RAKD."""
    return states_NAD.index_select(0, places_RK.flatten().clamp(min=0)).unflatten(0, places_RK.shape).transpose(1, 2)


AttentionInterface.register(_NAME, _attention)
