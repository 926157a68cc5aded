"""A language model with its shortcuts. `plain.py` explains the shapes."""

import contextlib
import copy
import functools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from transformers.cache_utils import DynamicSlidingWindowLayer

from rl4text.data.images import Pictured
from rl4text.errors import UsageError
from rl4text.models.cpu import fused, layers, prepacked
from rl4text.models.decoder import Decoder, decoding_mode
from rl4text.models.decoding import CachedDecoding, PlainDecoding, ShortCachedDecoding
from rl4text.models.fast import PreallocatedCacheLayer, other_forward, sparse_embedding_gradients
from rl4text.models.inputs import Ids, distinct
from rl4text.models.limits import drop_stray_windows, limits_of, shortened
from rl4text.models.packed import Packing, packed_attention
from rl4text.models.plain import PlainModel, no_states
from rl4text.models.trial import Trial

T = TypeVar("T")

logger = logging.getLogger("rl4text")


class LanguageModel(PlainModel):
    """Each shortcut is tried against the plain forward pass, and used only if it agrees."""

    is_sharded = False

    def __init__(self, net: Any, *, bfloat16: bool = False, checkpointing: bool = False) -> None:
        # The trials are stricter in float32, but weights of several types may meet only under autocast.
        mixed = len({weight.dtype for weight in net.parameters()}) > 1
        super().__init__(net, bfloat16=bfloat16 and mixed, checkpointing=checkpointing)
        self.cached = self.trains_with_cache = self.packs = self.pages = self.fuses = self.fuses_layers = False
        self.cache_limit: int | None = None
        """The length from which the KV cache is wrong, if there is one."""
        self.adds_in_place = False
        with torch.no_grad(), self.autocast():
            self._try_shortcuts()
        self.autocasts = bfloat16

    def forward(self, compute: Callable[[], T]) -> T:
        """Calls a function that uses the weights and returns tensors. A sharded model gathers them for it."""
        return compute()

    def copy(self, *, trained: bool) -> "LanguageModel":
        """It shares the frozen weights, so under LoRA it costs only the adapter."""
        twin = copy.deepcopy(self, {id(weight): weight for weight in self.parameters() if not weight.requires_grad})
        return twin if trained else twin.requires_grad_(False)

    def for_saving(self, *, with_frozen: bool, rounded: bool) -> "LanguageModel":
        """Itself, or a copy that is whole and in main memory. `rounded` is in the type of the products."""
        if not (rounded and self.autocasts) or self.has_adapter:
            return self
        weights = {name: weight.detach().to("cpu", self.dtype) for name, weight in self.net.named_parameters()}
        return self._around(with_weights(self.net, weights))

    def _around(self, net: Any) -> "LanguageModel":
        """With no trials of its own, which would take minutes on a CPU."""
        twin = LanguageModel.__new__(LanguageModel)
        vars(twin).update(vars(self), _modules={"net": net})
        return twin

    @contextlib.contextmanager
    def sampling(self) -> Iterator[None]:
        """Inside the block the weights stay as they are, so they can be laid out for decoding."""
        products = prepacked.products(self.net, self.dtype) if prepacked.suits(self.net, self.dtype) else {}
        with decoding_mode(self), other_forward(products, products.__getitem__):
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
            return self._hidden_of_one_row(prompts, tokens_BT, lengths, fuses=self.fuses_layers)[0]
        if not self.encoder_decoder and self.shares(prompts) and len(distinct(prompts, self.device)[0]) < len(prompts):
            return self._hidden_after_prompts(prompts, tokens_BT)
        return super().hidden(prompts, tokens_BT)

    def decoder(self) -> Decoder:
        """For a model that `pages`."""
        with torch.no_grad():
            return Decoder(self, fuses=self.fuses and fused.suits(self.net, self.dtype))

    def decoding(self, prompts: Sequence[Ids]) -> CachedDecoding | PlainDecoding:
        if self.cache_limit is not None:
            return ShortCachedDecoding(self, prompts, self.cache_limit)
        return CachedDecoding(self, prompts) if self.cached else PlainDecoding(self, prompts)

    def _hidden_after_prompts(self, prompts: Sequence[Ids], tokens_BT: Tensor) -> Tensor:
        """A pass over the different prompts, and one over the completions with their KV cache."""
        decoding = CachedDecoding(self, prompts, into_head=no_states)
        first_B1H = decoding.hidden_BH[:, None]
        return first_B1H if tokens_BT.shape[1] == 1 else torch.cat([first_B1H, decoding.feed(tokens_BT[:, :-1])], 1)

    def _hidden_of_one_row(
        self, prompts: Sequence[Ids], tokens_BT: Tensor, lengths: Sequence[int] | None = None, *, fuses: bool
    ) -> tuple[Tensor, Packing]:
        completions = [tokens[: lengths[row]] if lengths else tokens for row, tokens in enumerate(tokens_BT.tolist())]
        packing = Packing(prompts, completions, tokens_BT.shape[1], self.device)
        forwards = layers.forwards(self.net, packing) if fuses else {}

        @contextlib.contextmanager
        def as_packed() -> Iterator[None]:
            with packed_attention(self.net.config), other_forward(forwards, forwards.__getitem__):
                yield

        inputs = {"input_ids": packing.ids_N[None], "position_ids": packing.positions_N[None]}
        with as_packed(), self._recomputing_layers(as_packed):
            hidden, _ = self.run(no_states, **inputs, packing=packing, use_cache=False)
        return hidden[0].index_select(0, packing.states_BT.flatten()).unflatten(0, tokens_BT.shape), packing

    def _try_shortcuts(self) -> None:
        drop_stray_windows(self)
        with shortened(self.net):
            trial = Trial(self)
            if trial.expected_BTH.isfinite().all() and trial.sees_ahead():
                raise UsageError(
                    f"{self.name} lets a token see the ones after it, so training would show it the answer. "
                    "Use a causal or an encoder-decoder model."
                )
            self.cached = trial.problem_with(trial.decoded) is None
            if self.cached and not self.encoder_decoder:
                self._try_what_builds_on_the_cache(trial)
        if not self.cached:
            self._try_the_cache_on_short_rows()

    def _try_what_builds_on_the_cache(self, trial: Trial) -> None:
        def packed(fuses: bool = False) -> Tensor:
            hidden_BTH, packing = self._hidden_of_one_row(trial.prompts, trial.tokens_BT, fuses=fuses)
            expected = "sdpa" if packing.suits_kernels else "eager"  # sdpa passes over a cap on the scores.
            if (attention := self.net.config.get_text_config()._attn_implementation) != expected:
                raise NotImplementedError(f"its attention is {attention}, and not {expected}")
            if packing.windows != [getattr(layer, "sliding_window", None) for layer in trial.cache.layers]:
                raise NotImplementedError("not every layer hands its window to transformers' attention interface")
            return hidden_BTH[:, -1]

        # These two began as layers that copy themselves. Others are written in place, where no gradient can follow.
        kinds = {type(layer) for layer in getattr(trial.cache, "layers", [trial.cache])}
        others = sorted(kind.__name__ for kind in kinds - {PreallocatedCacheLayer, DynamicSlidingWindowLayer})
        problem = f"no gradient passes its {others[0]}" if others else None
        self.trains_with_cache = self._keeps("shared prompts", problem)
        self.packs = self.trains_with_cache and self._keeps("packed rows", trial.problem_with(packed))
        self.fuses_layers = self.packs and self._keeps("fused training", trial.problem_with(lambda: packed(fuses=True)))
        self._try_paging(trial)

    def _try_paging(self, trial: Trial) -> None:
        paged, fused_step = (functools.partial(trial.paged, fuses=fuses) for fuses in (False, True))
        self.pages = self.trains_with_cache and self._keeps("continuous batching", trial.problem_with(paged))
        may_fuse = self.pages and fused.suits(self.net, torch.float32)
        self.fuses = may_fuse and self._keeps("fused decoding", trial.problem_with(fused_step))

    def _keeps(self, shortcut: str, problem: str | None) -> bool:
        if problem is not None:
            logger.info("%s goes without %s: %s.", self.name, shortcut, problem)
        return problem is None

    def _try_the_cache_on_short_rows(self) -> None:
        """It may be right up to one of the model's limits, as Llama 4's is."""
        limits = limits_of(self.net)
        for reached in range(len(limits) + 1):
            keys = list(limits)[:reached]
            with shortened(self.net, keys):
                trial = Trial(self)
                if (problem := trial.problem_with(trial.decoded)) is not None:
                    break
        rows = ""
        if keys:
            self.cached, self.cache_limit = True, limits[keys[-1]]
            rows = f" rows that reach {self.cache_limit} tokens, its {keys[-1]},"
        logger.warning("%s samples%s without a KV cache, and so slowly. With one, %s.", self.name, rows, problem)


def with_weights(net: Any, weights: Mapping[str, Tensor]) -> Any:
    """A copy that has these in place of its own."""
    named = ((net.get_parameter(name), new) for name, new in weights.items())
    return copy.deepcopy(net, {id(old): torch.nn.Parameter(new, old.requires_grad) for old, new in named})
