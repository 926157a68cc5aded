"""A model's copy for decoding: in half precision throughout, with the products that share an input joined."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from rl4text.models.cpu.prepacked import is_intercepted, is_plain
from rl4text.models.cuda import runtime
from rl4text.models.cuda.compiler import Compiler, decoder_layers
from rl4text.models.decoding import paged
from rl4text.models.forward import experts
from rl4text.models.lm import LanguageModel

_SIBLINGS = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")


class DecodingCopy:
    """It shares the model's frozen half-precision weights. The others take memory only between `wake` and `rest`."""

    def __init__(self, lm: LanguageModel, *, joins: bool) -> None:
        source = lm.net.get_base_model() if lm.has_adapter else lm.net
        self.weights = _Weights(lm.dtype)
        self.compiler = Compiler("sampling")
        self._n_awake = 0
        net = copy.deepcopy(source, {id(weight): weight for weight in source.parameters()})
        if joins:
            _join_products(net, self.weights)
        self.weights.convert(net, stay_float32=getattr(source, "_keep_in_fp32_modules_strict", None) or ())
        net.config.get_text_config()._attn_implementation = paged.NAME
        for layer in decoder_layers(net):
            vars(layer)["forward"] = functools.partial(self.compiler.layer_forward, layer)
        self._experts = experts.replaceable(net)
        self._captured_experts = experts.GROUPED if runtime.has_grouped_products(lm.device) else experts.DENSE
        self.lm = lm.around(net)
        self.lm.autocasts = False
        self._joints = [module for module in net.modules() if isinstance(module, _Joint)]

    def run(
        self, into_head: Callable[[Tensor], Tensor], inputs: dict[str, Any], *, captured: bool = False
    ) -> tuple[Tensor, Tensor]:
        """NH and NV: the states of one row of tokens, and the logits of `into_head` of them."""
        experts.implement(self._experts, self._captured_experts if captured else experts.GROUPED)
        for joint in self._joints:  # A pass that failed between two siblings has left some.
            joint.outputs.clear()
        hidden_1NH, output = self.lm.run(into_head, **inputs)
        return hidden_1NH[0], output.logits[0]

    def wake(self) -> None:
        """Reads the model's weights as they are now. Calls nest, as users' code may sample while a run does."""
        self.weights.fill()
        self._n_awake += 1

    def rest(self) -> None:
        self._n_awake -= 1
        if not self._n_awake:
            self.weights.free()


class _Weights:
    """The copy's tensors, and the weights that each is filled from."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self._copies: list[tuple[Tensor, Tensor]] = []
        self._freed: list[tuple[Tensor, int]] = []
        """With their bytes."""

    def is_shareable(self, weight: Tensor) -> bool:
        return not weight.requires_grad and weight.dtype == self.dtype

    def stacked(self, weights: Sequence[Tensor], dtype: torch.dtype | None = None) -> Tensor:
        """One below the other. Those that can be shared become views of the result, so that they are held once."""
        shape = sum(map(len, weights)), *weights[0].shape[1:]
        stack = torch.empty(shape, dtype=dtype or self.dtype, device=weights[0].device)
        views = stack.split([len(weight) for weight in weights])
        self._copies += zip(views, weights, strict=True)
        shared = [(view, weight) for view, weight in zip(views, weights, strict=True) if self.is_shareable(weight)]
        for view, weight in shared:
            weight.data, vars(weight)["is_joined"] = view.copy_(weight), True
        if not shared:
            self._freed.append((stack, stack.nbytes))
            stack.untyped_storage().resize_(0)
        return stack

    def placed(self, weights: Sequence[Tensor | None], n_rows: Sequence[int]) -> Tensor:
        """Along a diagonal, with zeros in the rows that have none."""
        given = [weight for weight in weights if weight is not None]
        matrix = given[0].new_zeros(sum(n_rows), sum(weight.shape[1] for weight in given), dtype=self.dtype)
        first = 0
        for weight, rows in zip(weights, matrix.split(list(n_rows)), strict=True):
            if weight is not None:
                self._copies.append((rows[:, first : first + weight.shape[1]], weight))
                first += weight.shape[1]
        return matrix

    def convert(self, net: nn.Module, stay_float32: Sequence[str]) -> None:
        """Gives a module copies in place of the weights that it cannot share."""
        made: dict[Tensor, nn.Parameter] = {}
        for name, weight in list(net.named_parameters(remove_duplicate=False)):
            stays = any(part in name for part in stay_float32) or not weight.is_floating_point() or not weight.ndim
            if not stays and not self.is_shareable(weight):
                if weight not in made:
                    made[weight] = nn.Parameter(self.stacked([weight]), requires_grad=False)
                owner, _, key = name.rpartition(".")
                net.get_submodule(owner)._parameters[key] = made[weight]

    @torch.no_grad()
    def fill(self) -> None:
        for tensor, size in self._freed:
            if not tensor.untyped_storage().nbytes():
                tensor.untyped_storage().resize_(size)
        for own, source in self._copies:
            if own.data_ptr() != source.data_ptr():
                own.copy_(source)

    def free(self) -> None:
        for tensor, _ in self._freed:
            tensor.untyped_storage().resize_(0)


class _Joint(nn.Module):
    """Linear layers that read one input. Their weights and LoRA's first matrices are one product, its second another.

    Bases that cannot be stacked, such as 4-bit ones, are called as they are.
    """

    weight: Tensor
    bias: Tensor | None
    second: Tensor | None

    def __init__(self, layers: Sequence[Any], weights: _Weights) -> None:
        super().__init__()
        bases, adapters = [_base_of(layer) for layer in layers], [_lora_of(layer) for layer in layers]
        self.sizes = [base.out_features for base in bases]
        self.outputs: list[Tensor] = []
        """Those that the model has yet to ask for."""
        stacked = bases if _can_stack(bases) else []
        self.bases = nn.ModuleList([] if stacked else bases)
        self.n_stacked = sum(base.out_features for base in stacked)
        self.scale = next((adapter[2] for adapter in adapters if adapter), 1.0)
        firsts, seconds = [one[0] for one in adapters if one], [one and one[1] for one in adapters]
        biases = [base.bias for base in stacked if base.bias is not None]
        self.register_buffer("weight", weights.stacked([base.weight for base in stacked] + firsts))
        self.register_buffer("bias", weights.stacked(biases) if biases else None)
        self.register_buffer("second", weights.placed(seconds, self.sizes) if firsts else None)

    def forward(self, x: Tensor) -> list[Tensor]:
        both = linear(x, self.weight)
        y = both[..., : self.n_stacked] if self.n_stacked else torch.cat([base(x) for base in self.bases], -1)
        if self.second is not None:
            y = y + self.scale * linear(both[..., self.n_stacked :], self.second)
        return list((y if self.bias is None else y + self.bias).split(self.sizes, -1))


class _Sibling(nn.Module):
    """Stands for each of a joint's layers. The model calls them in their order, and the first call computes all."""

    def __init__(self, joint: _Joint) -> None:
        super().__init__()
        self.joint = joint

    def forward(self, x: Tensor) -> Tensor:
        if not self.joint.outputs:
            self.joint.outputs.extend(self.joint(x))
        return self.joint.outputs.pop(0).contiguous()


def _join_products(net: nn.Module, weights: _Weights) -> None:
    for parent in [module for layer in decoder_layers(net) for module in layer.modules()]:
        for names in [*_SIBLINGS, *((name,) for name in parent._modules)]:
            if _is_worth_joining(layers := [parent._modules.get(name) for name in names]):
                parent._modules.update(dict.fromkeys(names, _Sibling(_Joint(layers, weights))))


def _is_worth_joining(layers: Sequence[Any]) -> bool:
    bases = [_base_of(layer) for layer in layers]
    if not all(isinstance(base, nn.Linear) for base in bases) or len({base.in_features for base in bases}) > 1:
        return False
    scales = {adapter[2] for adapter in map(_lora_of, layers) if adapter}
    return len(scales) == 1 or (not scales and len(layers) > 1 and _can_stack(bases))


def _can_stack(bases: Sequence[Any]) -> bool:
    """A frozen weight can be a view of only one stack, though several models may share it."""
    are_free = all(is_plain(base) and not hasattr(base.weight, "is_joined") for base in bases)
    return are_free and len({base.bias is None for base in bases}) == 1


def _base_of(layer: Any) -> Any:
    return layer.base_layer if _lora_of(layer) else layer


def _lora_of(layer: Any) -> tuple[Tensor, Tensor, float] | None:
    """A, B and the scale, if the layer adds one plain LoRA to its base and does nothing else."""
    if not type(layer).__module__.startswith("peft.tuners.lora.") or is_intercepted(layer):
        return None
    if len(layer.lora_A) != 1 or layer.lora_variant or layer.merged or layer.disable_adapters:
        return None
    [name] = layer.lora_A
    first, second = layer.lora_A[name], layer.lora_B[name]
    is_bare = name in layer.active_adapters and is_plain(first) and is_plain(second) and second.bias is None
    return (first.weight, second.weight, layer.scaling[name]) if is_bare else None
