"""Requests while they are being answered, and the next tokens of a batch of them."""

from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future

import numpy as np
import torch
from torch import Tensor

from rl4text.models.decoder import Decoder
from rl4text.models.inputs import upload
from rl4text.models.layout import PADDING, Piece
from rl4text.models.model import Model
from rl4text.sampling.sampler import Request, Turn
from rl4text.sampling.slots import Context
from rl4text.sampling.tokens import check_finite, draw, uniform_numbers


class Row:
    def __init__(self, request: Request, future: Future[Turn], context: Context) -> None:
        self.request, self.future, self.context = request, future, context
        self.uniform_T = uniform_numbers(request.max_tokens, request.seed).numpy()
        self.tokens: list[int] = []
        self._columns: dict[str, list[np.ndarray]] = defaultdict(list)

    @property
    def room(self) -> int:
        return self.request.max_tokens - len(self.tokens)

    @property
    def converses(self) -> bool:
        """Then timing decides what is sampled beside it, and must not decide its tokens."""
        return self.request.episode is not None

    def append(self, drawn: dict[str, np.ndarray]) -> bool:
        """Takes tokens and their columns as far as the turn goes. Returns whether it has ended."""
        before, ended = len(self.tokens), False
        for token in drawn["token"].tolist():
            self.tokens.append(token)
            if ended := self.request.params.ends(self.tokens, self.request.max_tokens):
                break
        self.context.ids += self.tokens[before:]
        for name, column in drawn.items():
            if name != "token":
                self._columns[name].append(column[: len(self.tokens) - before].copy())
        check_finite(self._columns["logp"][-1])
        return ended

    def turn(self, version: int) -> Turn:
        columns = {name: torch.from_numpy(np.concatenate(parts)) for name, parts in self._columns.items()}
        return Turn(self.tokens, columns, version)


def decode(
    model: Model, decoders: Sequence[Decoder], rows: Sequence[Row], size: int, steps: int
) -> dict[str, np.ndarray]:
    """BT each: `steps` tokens and their columns, for rows that have the slots. The device is waited for once.

    The batch is padded to `size` rows. A second decoder is the mask's.
    """
    device, counts = model.lm.device, [min(steps, row.room) for row in rows]
    kinds = list(dict.fromkeys(row.request.params for row in rows))
    ids, kind_of = np.zeros((2, size), np.int64)
    uniform, too_short = np.ones((steps, size), np.float32), np.zeros((steps, size), bool)
    for place, (row, count) in enumerate(zip(rows, counts, strict=True)):
        done, params = len(row.tokens), row.request.params
        ids[place], kind_of[place] = row.context.ids[-1], kinds.index(params)
        uniform[:count, place] = row.uniform_T[done : done + count]
        too_short[: max(0, params.settings.min_new_tokens - done), place] = True
    ids_B, kind_B, uniform_TB, too_short_TB = (upload(array, device) for array in (ids, kind_of, uniform, too_short))
    exact = any(row.converses for row in rows)
    drawn: list[dict[str, Tensor]] = []
    for step in range(steps):
        pieces = [PADDING] * size
        for place, row in enumerate(rows):
            if step < counts[place]:
                pieces[place] = Piece(row.context.slots[: len(row.context.ids) + step], 1, row.context.n_shared)
        (hidden_BH, logits_BV), *of_mask = (decoder.decode(ids_B, pieces, exact=exact) for decoder in decoders)
        given = model, hidden_BH, logits_BV, of_mask[0][1] if of_mask else None, too_short_TB[step], uniform_TB[step]
        drawn.append(draw(kinds[0], *given))
        for kind, params in enumerate(kinds[1:], 1):
            for name, column in draw(params, *given).items():
                is_its = (kind_B == kind).view(-1, *[1] * (column.dim() - 1))
                drawn[-1][name] = torch.where(is_its, column, drawn[-1][name])
        ids_B = drawn[-1]["token"]
    return _download({name: torch.stack([columns[name] for columns in drawn], 1) for name in drawn[0]})


def _download(columns: dict[str, Tensor]) -> dict[str, np.ndarray]:
    """In one copy, as bytes."""
    if columns["token"].is_cpu:
        return {name: column.numpy() for name, column in columns.items()}
    parts = [column.flatten().view(torch.uint8) for column in columns.values()]
    copies = torch.cat(parts).cpu().split([len(part) for part in parts])
    return {
        name: copy.clone().view(column.dtype).view(column.shape).numpy()
        for (name, column), copy in zip(columns.items(), copies, strict=True)
    }
