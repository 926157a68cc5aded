"""A few short rows, on which a shortcut must give what the plain pass gives."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl4text.models.decoding.decoder import Decoder
from rl4text.models.decoding.layout import Piece
from rl4text.models.decoding.own_cache import CachedDecoding
from rl4text.models.forward.fallbacks import described
from rl4text.models.forward.inputs import Ids
from rl4text.models.forward.plain import PlainModel
from rl4text.models.forward.recurrent import EMPTY

_PROMPTS, _TOKENS = [[5, 6, 7, 8], [9, 4], [9, 4]], [[4, 5, 6], [7, 8, 9], [6, 5, 4]]


def random_ids(model: PlainModel, count: int, seed: int) -> list[int]:
    """Of text. They come from the start of the vocabulary, where a tokenizer has its common pieces."""
    ids = np.setdiff1d(np.arange(min(model.vocabulary_size, 2000)), model.image_ids)
    return np.random.default_rng(seed).choice(ids, count).tolist()


def plain_logp(model: PlainModel, prompts: Sequence[Ids], tokens_BT: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the tokens' log-probabilities and their logits, by the plain pass."""
    logits_NV, tokens_N1 = (
        model.logits(PlainModel.hidden(model, prompts, tokens_BT).flatten(0, 1)),
        tokens_BT.view(-1, 1),
    )
    return logits_NV.log_softmax(1).gather(1, tokens_N1)[:, 0], logits_NV.detach().gather(1, tokens_N1)[:, 0]


def logp_problem(model: PlainModel, found_N: Tensor, expected_N: Tensor, logits_N: Tensor) -> str | None:
    """In half precision, rounding moves a log-probability by hundredths, and a wrong attention by more than 1.

    Large logits are themselves rounded by tenths: GPT-2's lie near -100, where bfloat16 has steps of 0.5.
    """
    error, rounding = float((found_N - expected_N).abs().mean()), float(logits_N.abs().mean()) * 2**-8
    if error <= (1e-3 if model.precise else 0.25 + rounding):
        return None
    return f"its log-probabilities differ from the plain pass's by {error:.2g}"


class Trial:
    def __init__(self, model: PlainModel) -> None:
        self.model = model
        self.prompts = [[id % model.vocabulary_size for id in prompt] for prompt in _PROMPTS]
        self.tokens_BT = torch.tensor(_TOKENS, device=model.device) % model.vocabulary_size
        self.expected_BTH = PlainModel.hidden(model, self.prompts, self.tokens_BT).float()
        self.cache: Any = None
        """What `decoded` left."""

    def problem_with(self, shortcut: Callable[[], Tensor]) -> str | None:
        """Why it cannot be used, if so. It gives BH, the states that predict each row's last token."""
        try:
            return self._difference(shortcut(), self.expected_BTH[:, -1])
        except Exception as error:  # A model that it does not fit may fail in any way.
            return described(error)

    def check_layers(self, windows: list[int | None], n_states: int) -> None:
        """Raises unless our attention and our scans were asked for all that transformers' own cache holds."""
        with_keys = [layer for layer in self.cache.layers if getattr(layer, "keys", None) is not None]
        if windows != [getattr(layer, "sliding_window", None) for layer in with_keys]:
            raise NotImplementedError("not every layer hands its window to transformers' attention interface")
        kinds = (
            getattr(layer, kind, {}) for layer in self.cache.layers for kind in ("conv_states", "recurrent_states")
        )
        if n_states != sum(state is not None for states in kinds for state in states.values()):
            raise NotImplementedError("it has recurrent layers other than Gated DeltaNet, Mamba 2 and convolutions")

    def decoded(self) -> Tensor:
        """A shortcut: a token at a time, with the KV cache."""
        decoding = CachedDecoding(self.model, self.prompts)
        for tokens_B in self.tokens_BT.T[:-1]:
            decoding.advance(tokens_B)
        self.cache = decoding.cache
        return decoding.hidden_BH

    def paged(self, *, fuses: bool) -> Tensor:
        """A shortcut: the prompts in one pass, and then a token at a time, with the paged KV cache."""
        decoder, device = Decoder(self.model, fuses=fuses), self.model.device
        slots_BK = 1 + np.arange(len(self.prompts) * 8).reshape(-1, 8)
        decoder.cache.size += slots_BK.size
        decoder.cache.states.size += len(self.prompts)
        rows = list(zip(slots_BK, map(len, self.prompts), itertools.count(EMPTY + 1)))
        halves = [
            Piece(slots[:stop], length // 2, 0, source, state)
            for slots, length, state in rows
            for stop, source in [(length // 2, EMPTY), (length, state)]
        ]
        with decoder.running():
            decoder.prefill(torch.tensor([id for prompt in self.prompts for id in prompt], device=device), halves)
            self.check_layers(decoder.windows, len(decoder.cache.states.tables))
            for done, tokens_B in enumerate(self.tokens_BT.T[:-1], 1):
                pieces = [Piece(slots[: length + done], 1, 0, state, state) for slots, length, state in rows]
                hidden_BH, _ = decoder.decode(tokens_B, pieces)
        return hidden_BH

    def sees_ahead(self) -> bool:
        """Whether a state depends on the tokens after it. The last two rows differ only in those."""
        return self._difference(self.expected_BTH[-1, 0], self.expected_BTH[-2, 0]) is not None

    def _difference(self, found: Tensor, expected: Tensor) -> str | None:
        error, size = (found - expected).norm(), expected.norm()
        if error <= size * (1e-4 if self.model.precise else 5e-2):
            return None
        return f"its hidden states differ from the plain pass's by {error / size:.2%}"
