"""A language model with its shortcuts. `plain.py` explains the shapes."""

import contextlib
import copy
import functools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import DynamicSlidingWindowLayer

from rl4text.data.encoding.images import Pictured, arrays_of
from rl4text.errors import UsageError
from rl4text.models.cpu import fused, prepacked
from rl4text.models.cuda.compiler import Compiler, decoder_layers, uncompiled_forward
from rl4text.models.decoding.decoder import Decoder, decoding_mode
from rl4text.models.decoding.own_cache import CachedDecoding, PlainDecoding
from rl4text.models.forward import experts, recurrent
from rl4text.models.forward.attention_limits import drop_stray_windows, shortened
from rl4text.models.forward.fallbacks import described
from rl4text.models.forward.inputs import Ids, distinct, upload
from rl4text.models.forward.packed import PackedAttention, PackedRow, PaddedBlocks, packed_attention
from rl4text.models.forward.plain import PlainModel, no_states
from rl4text.models.forward.replay import RoutedLayers
from rl4text.models.forward.shortcuts import PreallocatedCacheLayer, other_forward, sparse_embedding_gradients
from rl4text.models.forward.trial import Trial
from rl4text.models.memory.checkpointing import Checkpointing, checkpointed, in_tiles

T = TypeVar("T")

logger = logging.getLogger("rl4text")

TOKENS_AT_ONCE = 1024


class LanguageModel(PlainModel):
    """Each shortcut is tried against the plain forward pass, and used only if it agrees."""

    is_sharded = False
    takes_one_pass = False
    """Whether a micro-batch must go through it in one pass, however many segments its rows have."""

    def __init__(self, net: Any, *, bfloat16: bool = False) -> None:
        # The trials are stricter in float32, but weights of several types may meet only under autocast.
        mixed = len({weight.dtype for weight in net.parameters()}) > 1
        super().__init__(net, bfloat16=bfloat16 and mixed)
        self.cached = self.trains_with_cache = self.packs = self.pages = self.fuses = False
        self.recurrent = recurrent.module_name(net)
        """The Python module that defines its recurrent layers, if it has any."""
        self._problems: dict[str, str] = {}
        """Why each shortcut that it goes without was lost."""
        self.suits_kernels = False
        """Whether torch's attention kernels can do what its layers ask for, which a cap or sinks rule out."""
        self.uses_varlen = False
        """Whether packed rows go through flash attention. `cuda/training.py` turns this and the compiler on."""
        self.compiler = Compiler("training")
        self.tokens_at_once = TOKENS_AT_ONCE
        """In a micro-batch, with any padding. On a GPU, `Passes` sets it by the free memory."""
        self.gathered_key_cost = 0.0
        """In such tokens, what a token of a shared prompt costs again for each further completion."""
        self.adds_in_place = False
        experts.implement(experts.replaceable(net), experts.GROUPED)
        self._routed = RoutedLayers(net)
        self.replays = False
        """Whether sampling records each token's experts, and packed rows send it to those again."""
        self._blank_record_1LK: Tensor | None = None
        """The record of a token that is routed freely. It is there once replay has passed its trial."""
        with torch.no_grad(), self.autocast():
            self._try_shortcuts()
        self.autocasts = bfloat16

    @property
    def precise(self) -> bool:
        """On a GPU, the kernels of recurrent layers may multiply in TF32."""
        return super().precise and not (self.recurrent and self.device.type != "cpu")

    def replay_experts(self) -> str | None:
        """Turns on the replay of experts, or returns why it cannot be used."""
        self.replays = self._blank_record_1LK is not None
        return (
            None
            if self.replays
            else self._problems.get("replay of experts", "it is no mixture of experts that is trained on packed rows")
        )

    def chosen_experts(self) -> dict[str, Tensor]:
        """Returns a turn's column with the experts of each token of the last pass, if the update will replay them."""
        return {"experts": self._routed.record()} if self.replays else {}

    def forward(self, compute: Callable[[], T]) -> T:
        """Calls a function that uses the weights and returns tensors. A sharded model gathers them for it."""
        return compute()

    def abandon_pass(self) -> None:
        """After an error inside `forward`, or inside its backward pass."""

    def copy(self, *, trained: bool) -> "LanguageModel":
        """It shares the frozen weights, so under LoRA it costs only the adapter."""
        twin = copy.deepcopy(self, {id(weight): weight for weight in self.parameters() if not weight.requires_grad})
        twin.replays = False  # The record is of this model's routers.
        return twin if trained else twin.requires_grad_(False)

    def for_saving(self, *, with_frozen: bool, rounded: bool) -> "LanguageModel":
        """Itself, or a copy that is whole and in main memory. `rounded` is in the type of the products."""
        if not (rounded and self.autocasts) or self.has_adapter:
            return self
        weights = {name: weight.detach().to("cpu", self.dtype) for name, weight in self.net.named_parameters()}
        return self.around(with_weights(self.net, weights))

    def around(self, net: Any) -> "LanguageModel":
        """The same model with another `net`. It makes no trials of its own, which would take minutes on a CPU."""
        twin = LanguageModel.__new__(LanguageModel)
        vars(twin).update(vars(self), _modules={"net": net}, _routed=RoutedLayers(net))
        return twin

    @contextlib.contextmanager
    def sampling(self) -> Iterator[None]:
        """Inside the block the weights stay as they are, so they can be laid out for decoding."""
        products = prepacked.products(self.net, self.dtype) if prepacked.suits(self.net, self.dtype) else {}
        forwards = products | experts.decoding_forwards(self.net, self.dtype)
        with decoding_mode(self), other_forward(forwards, forwards.__getitem__):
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
        """Whether `states` computes a prompt once, however many rows have it."""
        if any(one.stop > len(prompt) for prompt in prompts for one in arrays_of(prompt)):
            return False  # The pass over the completions takes no images.
        uses_cache = self.trains_with_cache and Checkpointing.OFF in self.checkpointing.allowed
        return self.encoder_decoder or self.is_packed(prompts) or uses_cache

    def is_packed(self, prompts: Sequence[Ids]) -> bool:
        """Whether `states` spends nothing on padding."""
        return self.packs and not any(isinstance(prompt, Pictured) for prompt in prompts)

    def obstacle(self, shortcut: str, prompts: Sequence[Ids]) -> str | None:
        """Why these prompts go without "packed rows" or "continuous batching", if they do."""
        if shortcut == "continuous batching" and self.pages:
            return None
        if shortcut == "packed rows" and self.packs:
            return None if self.is_packed(prompts) else "a prompt has images"
        if self.encoder_decoder:
            return "it is an encoder-decoder model"
        # With no trial lost, it was `Routers` that turned packing off.
        causes = (self._problems.get(name) for name in ("a KV cache", shortcut))
        return next(filter(None, causes), "algorithm.router_loss_coef needs whole rows")

    def hidden(self, prompts: Sequence[Ids], tokens_BT: Tensor) -> Tensor:
        n_distinct = len(distinct(prompts, self.device)[0])
        if not self.encoder_decoder and self.shares(prompts) and n_distinct < len(prompts):
            n_tokens = n_distinct * max(map(len, prompts)) + tokens_BT.numel()
            if self.checkpointing.for_pass(n_tokens) is Checkpointing.OFF:  # A layer's cache cannot be filled twice.
                return self._hidden_after_prompts(prompts, tokens_BT)
        return super().hidden(prompts, tokens_BT)

    def states(
        self, prompts: Sequence[Ids], tokens_BT: Tensor, wanted_BT: np.ndarray, experts_NLK: Tensor | None = None
    ) -> Tensor:
        """Returns NH: the states from which the wanted tokens are predicted. Later tokens of a row may be any.

        `experts_NLK` is the record of the experts that sampling chose for those states.
        """
        if not self.is_packed(prompts):
            return self.hidden(prompts, tokens_BT).flatten(0, 1)[upload(np.flatnonzero(wanted_BT), self.device)]
        lengths = np.where(wanted_BT, np.arange(1, wanted_BT.shape[1] + 1), 1).max(1)
        completions = [tokens[:length] for tokens, length in zip(tokens_BT.cpu().numpy(), lengths, strict=True)]
        row = PackedRow(prompts, completions, tokens_BT.shape[1])
        attention = row.varlen(self.device) if self.uses_varlen else PaddedBlocks(row, self.device)
        if experts_NLK is None and self.replays and (blank_1LK := self._blank_record_1LK) is not None:
            experts_NLK = blank_1LK.expand(wanted_BT.sum(), -1, -1)  # Or the layer would be compiled a second time.
        return self._packed_states(row, attention, row.states_BT[wanted_BT], experts_NLK)

    def decoder(self) -> Decoder:
        """For a model that `pages`."""
        with torch.no_grad():
            return Decoder(self, fuses=self.fuses and fused.suits(self.net, self.dtype))

    def decoding(self, prompts: Sequence[Ids]) -> CachedDecoding | PlainDecoding:
        return CachedDecoding(self, prompts) if self.cached else PlainDecoding(self, prompts)

    def _hidden_after_prompts(self, prompts: Sequence[Ids], tokens_BT: Tensor) -> Tensor:
        """A pass over the different prompts, and one over the completions with their KV cache."""
        decoding = CachedDecoding(self, prompts, into_head=no_states)
        first_B1H = decoding.hidden_BH[:, None]
        return first_B1H if tokens_BT.shape[1] == 1 else torch.cat([first_B1H, decoding.feed(tokens_BT[:, :-1])], 1)

    def _packed_states(
        self, row: PackedRow, attention: PackedAttention, places: np.ndarray, experts_NLK: Tensor | None = None
    ) -> Tensor:
        ids_N, positions_N, states = (upload(array, self.device) for array in (row.ids_N, row.positions_N, places))
        replayed = {} if experts_NLK is None else self._routed.arguments(len(ids_N), places, experts_NLK)
        kind = self.checkpointing.for_pass(len(ids_N))
        # Each number of tiles would be compiled anew.
        compiles = self.compiler.is_on and self.uses_varlen and kind is not Checkpointing.OFFLOAD
        layers = decoder_layers(self.net) if compiles or replayed else []

        def forward_of(layer: torch.nn.Module) -> Callable[..., Any]:
            is_compiled = compiles and not recurrent.module_name(layer)  # Its scans vary in number and shape.
            forward = self.compiler.layer_forward if is_compiled else uncompiled_forward
            return functools.partial(forward, layer, replayed=replayed.get(layer))

        @contextlib.contextmanager
        def as_packed() -> Iterator[None]:
            scans = recurrent.by(self.recurrent, functools.partial(row.recurrent, self.device))
            with packed_attention(self.net.config), scans, other_forward(layers, forward_of):
                yield

        inputs = {"input_ids": ids_N[None], "position_ids": positions_N[None], "packing": attention}
        with as_packed(), checkpointed(self.net, kind, as_packed, can_tile=self.can_tile):
            hidden_1NH, _ = self.run(no_states, **inputs, use_cache=False)
        return hidden_1NH[0].index_select(0, states)

    def _try_shortcuts(self) -> None:
        drop_stray_windows(self)
        with shortened(self.net):
            trial = Trial(self)
            if trial.expected_BTH.isfinite().all() and trial.sees_ahead():
                raise UsageError(
                    f"{self.name} lets a token see the ones after it, so training would show it the answer. "
                    "Use a causal or an encoder-decoder model."
                )
            with in_tiles(self.net, 5):
                problem = trial.problem_with(lambda: PlainModel.hidden(self, trial.prompts, trial.tokens_BT)[:, -1])
            self.can_tile = self._keeps("the MLP in tiles", problem)
            if (problem := trial.problem_with(trial.decoded)) is not None:
                logger.warning("%s samples without a KV cache, and so slowly. With one, %s.", self.name, problem)
            self.cached = self._keeps("a KV cache", problem)
            if self.cached and not self.encoder_decoder:
                self._try_what_builds_on_the_cache(trial)

    def _try_what_builds_on_the_cache(self, trial: Trial) -> None:
        def packed() -> Tensor:
            row = PackedRow(trial.prompts, list(trial.tokens_BT.cpu().numpy()), trial.tokens_BT.shape[1])
            blocks = PaddedBlocks(row, self.device)
            hidden_BH = self._packed_states(row, blocks, row.states_BT[:, -1].copy())
            self.suits_kernels = all(options.suits_kernels for options in blocks.asked)
            expected = "sdpa" if self.suits_kernels else "eager"  # sdpa passes over a cap on the scores.
            if (attention := self.net.config.get_text_config()._attn_implementation) != expected:
                raise NotImplementedError(f"its attention is {attention}, and not {expected}")
            windows = [options.window for options in blocks.asked if not options.shares_keys]
            trial.check_layers(windows, row.recurrent(self.device).n_calls)
            return hidden_BH

        # Only these cache layers support a backward pass.
        kinds = {type(layer) for layer in getattr(trial.cache, "layers", [trial.cache])}
        others = sorted(kind.__name__ for kind in kinds - {PreallocatedCacheLayer, DynamicSlidingWindowLayer})
        others = [kind for kind in others if kind != "DummyLayer"]  # It holds nothing.
        self.trains_with_cache = not others
        unknown = next((f"its cache has a {kind}" for kind in others if not kind.startswith("LinearAttention")), None)
        self.packs = self._keeps("packed rows", unknown or trial.problem_with(packed))
        if self.packs and self._routed.experts:
            self._try_replay(trial)
        self._try_paging(trial, unknown)

    def _try_replay(self, trial: Trial) -> None:
        """Gives each token its neighbour's experts, and checks that those computed it."""
        row = PackedRow(trial.prompts, list(trial.tokens_BT.cpu().numpy()), trial.tokens_BT.shape[1])
        run = functools.partial(self._packed_states, row, PaddedBlocks(row, self.device), np.arange(len(row.ids_N)))
        try:
            run()
            run(forced_NLK := self._routed.record().roll(1, 0))
            problem = None if self._routed.record().equal(forced_NLK) else "its routers do not choose by top-k"
        except Exception as error:  # A model that it does not fit may fail in any way.
            problem = described(error)
        if self._keeps("replay of experts", problem):
            self._blank_record_1LK = torch.zeros_like(forced_NLK[:1])

    def _try_paging(self, trial: Trial, problem: str | None) -> None:
        paged, fused_step = (functools.partial(trial.paged, fuses=fuses) for fuses in (False, True))
        self.pages = self._keeps("continuous batching", problem or trial.problem_with(paged))
        may_fuse = self.pages and fused.suits(self.net, torch.float32)
        self.fuses = may_fuse and self._keeps("fused decoding", trial.problem_with(fused_step))

    def _keeps(self, shortcut: str, problem: str | None) -> bool:
        if problem is not None:
            self._problems[shortcut] = problem
            logger.info("%s goes without %s: %s.", self.name, shortcut, problem)
        return problem is None


def with_weights(net: Any, weights: Mapping[str, Tensor]) -> Any:
    """A copy that has these in place of its own."""
    named = ((net.get_parameter(name), new) for name, new in weights.items())
    return copy.deepcopy(net, {id(old): torch.nn.Parameter(new, old.requires_grad) for old, new in named})
