"""Any Hugging Face language model as two steps: tokens to hidden states, and hidden states to logits.

Shapes: B rows, U distinct prompts, P prompt tokens, T completion tokens, N tokens of any rows, H hidden, V vocabulary.
"""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.cache_utils import DynamicSlidingWindowLayer
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import BaseModelOutput

from rl4text.data.images import Pictured, followed_by
from rl4text.errors import UsageError
from rl4text.models.cpu import fused, prepacked
from rl4text.models.decoding import CachedDecoding, PlainDecoding
from rl4text.models.fast import PreallocatedCacheLayer, other_forward, sparse_embedding_gradients
from rl4text.models.inputs import Ids, distinct, image_inputs, pad
from rl4text.models.packed import Packing, packed_attention

Context = contextlib.AbstractContextManager[Any]

_TRIAL_PROMPTS, _TRIAL_TOKENS = [[5, 6, 7, 8], [9, 4], [9, 4]], [[4, 5, 6], [7, 8, 9], [6, 5, 4]]


class LanguageModel(nn.Module):
    """Dropout is always off. Each shortcut is tried against the plain forward pass, and used only if it agrees."""

    def __init__(self, net: Any, *, bfloat16: bool = False, checkpointing: bool = False) -> None:
        super().__init__()
        if net.get_output_embeddings() is None:
            raise UsageError(f"{type(net).__name__} has no language-model head, so it cannot write text.")
        self.net, self.checkpointing = net, checkpointing
        self.encoder_decoder: bool = net.config.is_encoder_decoder
        self.vocabulary_size, self.hidden_size = net.get_output_embeddings().weight.shape
        ids = [getattr(net.config, f"{kind}_token_id", None) for kind in ("image", "video")]
        self.image_ids: list[int] = [id for id in ids if id is not None and id < self.vocabulary_size]
        """Tokens that stand for pixels."""
        # The trials are stricter in float32, but weights of several types may meet only under autocast.
        self.autocasts = bfloat16 and len({weight.dtype for weight in net.parameters()}) > 1
        self.bare_head = self.cached = self.trains_with_cache = self.packs = self.fuses = False
        self.adds_in_place = False
        self.fused_step: fused.FusedStep | None = None
        self.eval()
        with torch.no_grad(), self.autocast():
            self.bare_head = self._head_is_bare()
            self._try_shortcuts()
        self.autocasts = bfloat16
        if not self.cached:
            logging.getLogger("rl4text").warning(
                "%s has no KV cache that fits, so sampling is slow.", type(net).__name__
            )

    @property
    def device(self) -> torch.device:
        return self.net.device

    @property
    def dtype(self) -> torch.dtype:
        """Of the matrix products."""
        return torch.bfloat16 if self.autocasts else self.net.get_output_embeddings().weight.dtype

    @property
    def precise(self) -> bool:
        """Whether a row's results are the same, to float32's precision, in any batch and by any path."""
        tf32 = self.device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
        return not (self.autocasts or tf32) and all(weight.dtype == torch.float32 for weight in self.parameters())

    @property
    def has_adapter(self) -> bool:
        return hasattr(self.net, "merge_and_unload")

    def train(self, mode: bool = True) -> "LanguageModel":
        return super().train(False)

    def autocast(self) -> Context:
        """Nested calls share the outermost one's bfloat16 copies of the weights."""
        return torch.autocast(self.device.type, torch.bfloat16) if self.autocasts else contextlib.nullcontext()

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
        with self._recomputing_layers(contextlib.nullcontext):
            if self.encoder_decoder:
                decoder_ids = torch.cat([self.decoder_start(len(prompts)), tokens_BT[:, :-1]], 1)
                hidden, _ = self.run(_nothing, **self.encode(prompts), decoder_input_ids=decoder_ids, use_cache=False)
                return hidden[:, -tokens_BT.shape[1] :]
            if self.shares(prompts) and len(distinct(prompts, self.device)[0]) < len(prompts):
                return self._hidden_after_prompts(prompts, tokens_BT)
            return self._hidden_of_whole_rows(prompts, tokens_BT)

    def logits(self, hidden_NH: Tensor) -> Tensor:
        """NV, in float32."""
        if self.bare_head:
            with self.autocast():
                return self.net.get_output_embeddings()(hidden_NH).float()
        # The model caps, scales or shifts its logits. Its own code does that, after a pass over one dummy token.
        dummy = torch.zeros(1, 1, dtype=torch.long, device=self.device)
        inputs = {
            "input_ids": dummy,
            "attention_mask": torch.ones_like(dummy),
            **({"decoder_input_ids": dummy} if self.encoder_decoder else {}),
        }
        return self.run(lambda _: hidden_NH[None], **inputs, use_cache=False)[1].logits[0].float()

    def decoding(self, prompts: Sequence[Ids]) -> CachedDecoding | PlainDecoding:
        return CachedDecoding(self, prompts) if self.cached else PlainDecoding(self, prompts)

    def run(self, into_head: Callable[[Tensor], Tensor], **inputs: Any) -> tuple[Tensor, Any]:
        """The states that were on their way to the output layer, which gets `into_head` of them; and the output."""
        seen = []

        def intercept(_: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor]:
            seen.append(args[0])
            return (into_head(args[0]),)

        with self.net.get_output_embeddings().register_forward_pre_hook(intercept), self.autocast():
            output = self.net(**inputs)
        return seen[0], output

    def encode(self, prompts: Sequence[Ids]) -> dict[str, Any]:
        """An encoder-decoder's arguments for these prompts."""
        if any(isinstance(prompt, Pictured) for prompt in prompts):
            raise UsageError("A sample has images, which an encoder-decoder model cannot have. Use a causal model.")
        different, index_B = distinct(prompts, self.device)
        ids, mask = pad(different, "right", self.device)
        with self.autocast():
            states = self.net.get_encoder()(input_ids=ids, attention_mask=mask).last_hidden_state
        return {"encoder_outputs": BaseModelOutput(states.index_select(0, index_B)), "attention_mask": mask[index_B]}

    def decoder_start(self, rows: int) -> Tensor:
        """What comes before the first token. BART has a BOS there too."""
        config = self.net.generation_config
        starts = (config.decoder_start_token_id, config.bos_token_id, config.pad_token_id, 0)
        ids = [next(id for id in starts if id is not None), config.forced_bos_token_id]
        return torch.tensor([id for id in ids if id is not None], device=self.device).expand(rows, -1)

    def _hidden_of_whole_rows(self, prompts: Sequence[Ids], tokens_BT: Tensor) -> Tensor:
        """The plain pass. Padding is on the right, where no causal model can see it."""
        rows = list(map(followed_by, prompts, tokens_BT[:, :-1].tolist()))
        ids, _ = pad(rows, "right", self.device)
        images = image_inputs(rows, "right", self.device)
        hidden, _ = self.run(_nothing, input_ids=ids, attention_mask=torch.ones_like(ids), **images, use_cache=False)
        first_B = torch.tensor([len(prompt) - 1 for prompt in prompts], device=self.device)
        positions_BT = first_B[:, None] + torch.arange(tokens_BT.shape[1], device=self.device)
        return hidden.take_along_dim(positions_BT[..., None], 1)

    def _hidden_after_prompts(self, prompts: Sequence[Ids], tokens_BT: Tensor) -> Tensor:
        """A pass over the different prompts, and one over the completions with their KV cache."""
        decoding = CachedDecoding(self, prompts, into_head=_nothing)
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
            hidden, _ = self.run(_nothing, **inputs, packing=packing, use_cache=False)
        return hidden[0].index_select(0, packing.states_BT.flatten()).unflatten(0, tokens_BT.shape), packing

    def _recomputing_layers(self, again: Callable[[], Context]) -> Context:
        """Gradient checkpointing. transformers' own works only in training mode, which turns dropout on."""
        if not (self.checkpointing and torch.is_grad_enabled()):
            return contextlib.nullcontext()
        layers = [module for module in self.net.modules() if isinstance(module, GradientCheckpointingLayer)]
        options: dict[str, Any] = {"use_reentrant": False, "context_fn": lambda: (contextlib.nullcontext(), again())}
        return other_forward(layers, lambda layer: functools.partial(checkpoint, layer.forward, **options))

    def _head_is_bare(self) -> bool:
        head = self.net.get_output_embeddings()
        large_NH = 1000 * torch.arange(2 * self.hidden_size).sin().view(2, -1).to(head.weight)
        return torch.equal(self.logits(large_NH), head(large_NH[None])[0].float())

    def _try_shortcuts(self) -> None:
        """A model that one does not fit may fail in any way."""
        prompts = [[id % self.vocabulary_size for id in prompt] for prompt in _TRIAL_PROMPTS]
        tokens_BT = torch.tensor(_TRIAL_TOKENS, device=self.device) % self.vocabulary_size
        expected_BH = self.hidden(prompts, tokens_BT)[:, -1].float()

        def agrees(hidden_BH: Tensor) -> bool:
            return bool((hidden_BH - expected_BH).norm() <= expected_BH.norm() * (1e-4 if self.precise else 5e-2))

        def decoded() -> CachedDecoding:
            decoding = CachedDecoding(self, prompts)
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
                self.fused_step = fused.FusedStep(self.net, torch.float32)
                self.fuses = agrees(decoded().hidden_BH)
            self.fused_step = None


def _nothing(hidden_BTH: Tensor) -> Tensor:
    return hidden_BTH[:, :0]
