"""A language model with its shortcuts. `plain.py` explains the shapes."""

import contextlib
import functools
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicSlidingWindowLayer

from rl4text.data.images import Pictured
from rl4text.models.cpu import fused, prepacked
from rl4text.models.decoding import CachedDecoding, PlainDecoding
from rl4text.models.fast import PreallocatedCacheLayer, sparse_embedding_gradients
from rl4text.models.inputs import Ids, distinct
from rl4text.models.packed import Packing, packed_attention
from rl4text.models.plain import PlainModel, no_states

_TRIAL_PROMPTS, _TRIAL_TOKENS = [[5, 6, 7, 8], [9, 4], [9, 4]], [[4, 5, 6], [7, 8, 9], [6, 5, 4]]


class LanguageModel(PlainModel):
    """Each shortcut is tried against the plain forward pass, and used only if it agrees."""

    def __init__(self, net: Any, *, bfloat16: bool = False, checkpointing: bool = False) -> None:
        # The trials are stricter in float32, but weights of several types may meet only under autocast.
        mixed = len({weight.dtype for weight in net.parameters()}) > 1
        super().__init__(net, bfloat16=bfloat16 and mixed, checkpointing=checkpointing)
        self.cached = self.trains_with_cache = self.packs = self.fuses = False
        self.adds_in_place = False
        self.fused_step: fused.FusedStep | None = None
        with torch.no_grad(), self.autocast():
            self._try_shortcuts()
        self.autocasts = bfloat16
        if not self.cached:
            logging.getLogger("rl4text").warning(
                "%s has no KV cache that fits, so sampling is slow.", type(net).__name__
            )

    @contextlib.contextmanager
    def sampling(self) -> Iterator[None]:
        """Inside the block the weights stay as they are, so they can be laid out for decoding."""
        dtype = self.dtype
        with torch.no_grad(), self.autocast(), contextlib.ExitStack() as stack:
            if self.fuses and fused.suits(self.net, dtype):
                self.fused_step = fused.FusedStep(self.net, dtype)
                stack.callback(setattr, self, "fused_step", None)
            elif prepacked.suits(self.net, dtype):
                stack.enter_context(prepacked.products(self.net, dtype))
            yield

    @contextlib.contextmanager
    def learning(self) -> Iterator[None]:
        """Around a forward pass and its `backward`. Gradients as large as the vocabulary are then added in place."""
        before, self.adds_in_place = self.adds_in_place, True
        try:
            with sparse_embedding_gradients(self.net):
                yield
        finally:
            self.adds_in_place = before

    def shares(self, prompts: Sequence[Ids]) -> bool:
        """Whether `hidden` computes a prompt once, however many rows have it."""
        return self.encoder_decoder or self.is_packed(prompts) or (self.trains_with_cache and not self.checkpointing)

    def is_packed(self, prompts: Sequence[Ids]) -> bool:
        """Whether `hidden` spends nothing on padding."""
        return self.packs and not any(isinstance(prompt, Pictured) for prompt in prompts)

    def hidden(self, prompts: Sequence[Ids], tokens_BT: Tensor, lengths: Sequence[int] | None = None) -> Tensor:
        """BTH: the state from which each token is predicted. Past a row's length, it may be any."""
        if self.is_packed(prompts):
            return self._hidden_of_one_row(prompts, tokens_BT, lengths)[0]
        if not self.encoder_decoder and self.shares(prompts) and len(distinct(prompts, self.device)[0]) < len(prompts):
            return self._hidden_after_prompts(prompts, tokens_BT)
        return super().hidden(prompts, tokens_BT)

    def decoding(self, prompts: Sequence[Ids]) -> CachedDecoding | PlainDecoding:
        return CachedDecoding(self, prompts, step=self.fused_step) if self.cached else PlainDecoding(self, prompts)

    def _hidden_after_prompts(self, prompts: Sequence[Ids], tokens_BT: Tensor) -> Tensor:
        """A pass over the different prompts, and one over the completions with their KV cache."""
        decoding = CachedDecoding(self, prompts, into_head=no_states)
        first_B1H = decoding.hidden_BH[:, None]
        return first_B1H if tokens_BT.shape[1] == 1 else torch.cat([first_B1H, decoding.feed(tokens_BT[:, :-1])], 1)

    def _hidden_of_one_row(
        self, prompts: Sequence[Ids], tokens_BT: Tensor, lengths: Sequence[int] | None = None
    ) -> tuple[Tensor, Packing]:
        completions = [tokens[: lengths[row]] if lengths else tokens for row, tokens in enumerate(tokens_BT.tolist())]
        packing = Packing(prompts, completions, tokens_BT.shape[1], self.device)
        attention = functools.partial(packed_attention, self.net.config)
        inputs = {"input_ids": packing.ids_N[None], "position_ids": packing.positions_N[None]}
        with attention(), self._recomputing_layers(attention):
            hidden, _ = self.run(no_states, **inputs, packing=packing, use_cache=False)
        return hidden[0].index_select(0, packing.states_BT.flatten()).unflatten(0, tokens_BT.shape), packing

    def _try_shortcuts(self) -> None:
        """A model that one does not fit may fail in any way."""
        prompts = [[id % self.vocabulary_size for id in prompt] for prompt in _TRIAL_PROMPTS]
        tokens_BT = torch.tensor(_TRIAL_TOKENS, device=self.device) % self.vocabulary_size
        expected_BH = self.hidden(prompts, tokens_BT)[:, -1].float()

        def agrees(hidden_BH: Tensor) -> bool:
            return bool((hidden_BH - expected_BH).norm() <= expected_BH.norm() * (1e-4 if self.precise else 5e-2))

        def decoded(step: fused.FusedStep | None = None) -> CachedDecoding:
            decoding = CachedDecoding(self, prompts, step=step)
            for tokens_B in tokens_BT.T[:-1]:
                decoding.advance(tokens_B)
            return decoding

        with contextlib.suppress(Exception):
            decoding = decoded()
            self.cached = agrees(decoding.hidden_BH)
            # These two began as layers that copy themselves. Others are written in place, where no gradient can follow.
            kinds = {type(layer) for layer in decoding.cache.layers}
            self.trains_with_cache = self.cached and kinds <= {PreallocatedCacheLayer, DynamicSlidingWindowLayer}
            if self.trains_with_cache and self.net.config.get_text_config()._attn_implementation == "sdpa":
                hidden_BTH, packing = self._hidden_of_one_row(prompts, tokens_BT)
                # So short a trial cannot show a window that a layer keeps to itself.
                windows = [getattr(layer, "sliding_window", None) for layer in decoding.cache.layers]
                self.packs = agrees(hidden_BTH[:, -1]) and packing.windows == windows
        if self.cached and fused.suits(self.net, torch.float32):
            with contextlib.suppress(Exception):
                self.fuses = agrees(decoded(fused.FusedStep(self.net, torch.float32)).hidden_BH)
