"""A language model whose weights are divided among the ranks. All ranks must make its passes together."""

import contextlib
import copy
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self, TypeVar
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook as on_new_module
from torch.nn.modules.module import register_module_parameter_registration_hook as on_new_weight
from transformers.modeling_layers import GradientCheckpointingLayer

from rl4text.models.lm import LanguageModel, with_weights
from rl4text.models.settings import ModelSettings
from rl4text.models.tokenizer import load_config
from rl4text.models.weights.adapters import moves_base
from rl4text.models.weights.folders import adapter_keys
from rl4text.parallel import ranks, shards
from rl4text.support.settings import SettingError

T = TypeVar("T")

_KEY = ("model", "shard")


def check_shard(settings: ModelSettings) -> None:
    """Before any weights load."""
    if settings.shard and (problem := obstacle(settings)) is not None:
        raise SettingError(_KEY, f"{{key}} {problem}")


def obstacle(settings: ModelSettings) -> str | None:
    """Why this model cannot be sharded, if so."""
    lora = adapter_keys(settings) or {}
    if torch.__version__ < "2.13":
        return "needs torch 2.13 or later."
    if not isinstance(settings.name, str):
        return "needs model.name to be a name or a folder, so that each rank can read its own part."
    if settings.quantize is not None or getattr(load_config(settings), "quantization_config", None):
        return "does not go with a quantised base. Use one or the other."
    if "device_map" in settings.args:
        return "loads the model on each rank's device. Leave device_map out of model.args."
    if moves_base(lora) or lora.get("init_lora_weights") == "loftq":
        return f"does not go with init_lora_weights: {lora['init_lora_weights']}, which needs the whole base."
    return None


@contextlib.contextmanager
def reading_own_rows(device: torch.device) -> Iterator[None]:
    """Around `from_pretrained`. As each of a layer's matrices arrives, this rank keeps its rows and drops the rest.

    What is left in the matrix's place has its shape and takes no memory, so an adapter can be put on it.
    """
    in_layers: set[nn.Module] = set()

    def note(_parent: nn.Module, _name: str, module: nn.Module) -> None:
        if isinstance(module, GradientCheckpointingLayer):
            in_layers.update(module.modules())

    def cut(module: nn.Module, _name: str, weight: Any) -> None:
        is_loaded = getattr(weight, "_is_hf_initialized", False) and not hasattr(weight, "own_rows")
        if is_loaded and module in in_layers and weight.ndim > 1 and weight.is_floating_point():
            weight.own_rows = shards.own_rows(weight, device)
            weight.data = weight.new_full((), torch.nan).expand_as(weight)

    # By default, threads would read all the weights before the first is placed.
    with on_new_module(note), on_new_weight(cut), mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"):
        yield


class ShardedModel(LanguageModel):
    """It trains and scores. To sample or to save, it gives a whole copy."""

    is_sharded = takes_one_pass = True
    _root: Any
    _blank: Any

    def __init__(self, blank: Any, rows: Mapping[str, Tensor], *, bfloat16: bool) -> None:
        """`blank` has weights with only shapes, and `rows` are this rank's of each."""
        root: Any = shards.Root(net := copy.deepcopy(blank))
        named = {f"module.{name}": own for name, own in rows.items()}
        with ranks.in_step("load the model"), torch.no_grad():
            # Autocast's own bfloat16 copy of each layer would be kept, whole, for the backward pass.
            shards.shard(root, _layers(net), named, torch.bfloat16 if bfloat16 else None)
            root(lambda: LanguageModel.__init__(self, net, bfloat16=bfloat16))
            root.reset_iter_state()  # A shortcut's trial may have ended inside a layer.
        if self.scaling is None:
            raise SettingError(_KEY, f"{{key}} cannot be used with {self.name}, whose logits need a pass of their own.")
        if self.image_ids:  # Or only ranks with images would go back past the first layer, and reduce in another order.
            net.get_input_embeddings().register_forward_hook(_with_gradient)
        vars(self).update(_root=root, _blank=blank)  # Not as submodules.
        self.trains_with_cache = False  # It takes one pass or two, by the prompts, and ranks must make as many.

    @classmethod
    def of(cls, net: Any, device: torch.device, *, trained: bool, bfloat16: bool) -> Self:
        """From a model that was loaded in `reading_own_rows`."""
        rows = {}
        for name, weight in net.named_parameters():
            if weight.ndim == 0 or not weight.is_floating_point():
                raise SettingError(_KEY, f"{{key}} cannot divide this model's {name}: it is a scalar, or quantised.")
            if not hasattr(weight, "own_rows") and weight.isnan().any():
                raise SettingError(_KEY, f"{{key}} cannot make {name}, which starts from a whole weight of the base.")
            weight.requires_grad_(trained and weight.requires_grad)
            own = vars(weight).pop("own_rows") if hasattr(weight, "own_rows") else shards.own_rows(weight, device)
            rows[name] = own.float() if weight.requires_grad else own
        if not _layers(net):
            raise SettingError(_KEY, f"{{key}} finds no separate layers to divide in {type(net).__name__}.")
        for buffer in net.buffers():
            buffer.data = buffer.to(device)
        shapes = {name: rows[name].new_empty(weight.shape, device="meta") for name, weight in net.named_parameters()}
        return cls(with_weights(net, shapes).eval(), rows, bfloat16=bfloat16)

    def forward(self, compute: Callable[[], T]) -> T:
        return self._root(compute)

    def abandon_pass(self) -> None:
        self._root.reset_iter_state()

    @contextlib.contextmanager
    def learning(self) -> Iterator[None]:
        """Nothing is added in place, as FSDP2 has to see every gradient."""
        yield

    def copy(self, *, trained: bool) -> "ShardedModel":
        rows = {name: shards.own_rows(weight) for name, weight in self.net.named_parameters()}
        rows |= {name: rows[name].clone() for name in self._changing()}
        blank = self._blank if trained else copy.deepcopy(self._blank).requires_grad_(False)
        twin = ShardedModel(blank, rows, bfloat16=self.autocasts)
        vars(twin)["_blank"] = self._blank
        return twin

    def for_sampling(self, earlier: LanguageModel | None) -> LanguageModel:
        """A whole copy on every rank, in the products' type. An `earlier` one is brought up to date."""
        dtype = torch.bfloat16 if self.autocasts else None
        with ranks.in_step("sample"):
            if earlier is None:
                weights = {name: shards.whole(weight, dtype).clone() for name, weight in self.net.named_parameters()}
            else:
                for name in self._changing():
                    earlier.net.get_parameter(name).copy_(shards.whole(self.net.get_parameter(name), dtype))
                return earlier
        whole = LanguageModel(with_weights(self._blank, weights).requires_grad_(False), bfloat16=self.autocasts)
        whole.replays = self.replays
        return whole

    def for_saving(self, *, with_frozen: bool, rounded: bool) -> LanguageModel:
        """A whole copy in the first rank's main memory. On the other ranks its weights have only shapes."""
        device, changing = "cpu" if ranks.is_first() else "meta", self._changing()
        wanted = {name: weight for name, weight in self.net.named_parameters() if with_frozen or name in changing}
        dtype = torch.bfloat16 if rounded and self.autocasts else None
        with ranks.in_step("save the model"):
            weights = {name: shards.whole(weight, dtype).to(device, copy=True) for name, weight in wanted.items()}
        net = with_weights(self._blank, weights)
        net.merges_in_place = True
        return self.around(net)

    def _changing(self) -> list[str]:
        """The names of the weights that are trained, here or in the model that this is a copy of."""
        return [name for name, weight in self._blank.named_parameters() if weight.requires_grad]

    def _try_paging(self, *_: Any) -> None:
        """It never samples."""


def _layers(net: Any) -> list[GradientCheckpointingLayer]:
    """Those that are gathered one at a time, inner ones first.

    Left out are a vision tower's, which not every pass goes through, and those that share a weight with another.
    """

    def uses(module: nn.Module) -> Counter[nn.Parameter]:
        return Counter(weight for _, weight in module.named_parameters(remove_duplicate=False))

    body, in_all = net if net.config.is_encoder_decoder else net.get_decoder(), uses(net)
    layers = [module for module in body.modules() if isinstance(module, GradientCheckpointingLayer)]
    return [layer for layer in layers[::-1] if all(in_all[weight] == count for weight, count in uses(layer).items())]


def _with_gradient(_: nn.Module, __: Any, embedded: Tensor) -> Tensor:
    return embedded.requires_grad_().clone() if torch.is_grad_enabled() else embedded
