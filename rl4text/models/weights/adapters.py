"""peft's adapters: a new one, a saved one, or one that came with a loaded model."""

import contextlib
import copy
import dataclasses
import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from rl4text.errors import UsageError, suggestion
from rl4text.models.forward import experts
from rl4text.models.settings import ModelSettings
from rl4text.models.tokenizer import explained, load_config
from rl4text.models.weights.folders import is_checkpoint
from rl4text.support.imports import require
from rl4text.support.settings import SettingError

_MAMBAS = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")
"""peft refuses their `out_proj`, whose weight a fused kernel reads directly."""

_TARGET_KEYS = ("target_modules", "target_parameters", "rank_pattern", "alpha_pattern", "lora_dropout")
_VARIANTS = ("use_dora", "lora_bias", "velora_config", "kasa_config")


def with_adapter(net: Any, settings: ModelSettings) -> Any:
    """Returns a `PeftModel` whose adapter is ready to train. A model without an adapter is returned as it is."""
    wanted = settings.lora is not None or settings.adapter is not None
    if not wanted and not getattr(net, "peft_config", None):
        return net
    require("peft", "lora")
    import peft

    from rl4text.models.forward import stacked_lora

    if wanted and isinstance(net, peft.PeftModel):
        key = "adapter" if settings.lora is None else "lora"
        problem = "would add a second adapter. Leave it out to train the model's own, or call merge_and_unload first."
        raise SettingError(["model", key], f"{{key}} {problem}")
    if settings.adapter is not None:
        with explained("adapter", settings.adapter):  # By default peft only warns of weights that it cannot place.
            net = peft.PeftModel.from_pretrained(net, settings.adapter, is_trainable=True, strict_adapter_check="error")
    elif settings.lora is not None:
        check_lora_keys(settings)
        keys = dict(settings.lora)
        with _seeded(keys.pop("seed", None)):
            net = _with_new_adapter(net, keys, settings)
    elif not isinstance(net, peft.PeftModel):
        net = _wrapped(net)
    _check_mergeable(net)
    _thaw(net)
    stacked_lora.use_in(net)
    if _routers(net) and isinstance(getattr(net.active_peft_config, "target_modules", None), set):
        # peft shortens a long list to names such as `up_proj`, which it takes for the experts' when it loads them.
        net.active_peft_config.target_modules = set(net.base_model.targeted_module_names)
    for layer in net.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):  # Views that peft no longer needs, and that cannot be copied.
            layer.kwargs.pop("tied_adapter", None)
    return net


def check_lora_keys(settings: ModelSettings) -> None:
    if settings.lora is None and (settings.adapter is None or is_checkpoint(settings.adapter)):
        return
    require("peft", "lora")
    known = [field.name for field in dataclasses.fields(_config_class(settings.lora or {}))]
    for key in settings.lora or {}:
        if key not in (*known, "seed"):
            raise SettingError(["model", "lora", key], f"unknown key {{key}}. {suggestion(key, known)}")


def with_svd_seed(settings: ModelSettings, seed: int) -> ModelSettings:
    """`pissa_niter` changes the frozen base by a random SVD, which a checkpoint must be able to repeat."""
    if settings.lora is None or "_niter_" not in str(settings.lora.get("init_lora_weights")):
        return settings
    return settings.model_copy(update={"lora": {"seed": seed, **settings.lora}})


def moves_base(keys: Mapping[str, Any]) -> bool:
    """Returns whether the initialisation takes the adapter's first product out of the base, as PiSSA's does."""
    initialisation = str(keys.get("init_lora_weights")).lower()
    return initialisation.startswith(("pissa", "olora", "corda", "astra", "lora_ga"))


def first_factors(net: Any) -> dict[str, tuple[Tensor, Tensor]]:
    """Returns, by layer, the A and B whose product this process took out of this base."""
    layers = {name: layer for name, layer in net.named_modules() if hasattr(layer, "first_A")}
    if not all(torch.equal(layer.first_row, layer.weight[0]) for layer in layers.values()):  # A checkpoint replaced it.
        return {}
    return {name: (layer.first_A, layer.first_B) for name, layer in layers.items()}


@contextlib.contextmanager
def _seeded(seed: int | None) -> Iterator[None]:
    with torch.random.fork_rng([], enabled=seed is not None):
        if seed is not None:
            torch.default_generator.manual_seed(seed)
        yield


def _config_class(keys: dict[str, Any]) -> Any:
    """Returns the class of peft's config. A checkpoint keeps any of peft's methods under `lora`."""
    import peft

    methods = {method.value: config for method, config in peft.PEFT_TYPE_TO_CONFIG_MAPPING.items()}
    if (method := keys.get("peft_type") or "LORA") not in methods:
        raise SettingError(["model", "lora", "peft_type"], f"{{key}} is not peft's. {suggestion(method, methods)}")
    return methods[method]


def _with_new_adapter(net: Any, keys: dict[str, Any], settings: ModelSettings) -> Any:
    import peft

    config_class, targets = _config_class(keys), {}
    if config_class is peft.LoraConfig:
        if "target_modules" not in keys and (routers := _routers(net)):
            targets = _mixture_targets(net, routers, keys, settings)
        conv1d = any(type(module).__name__ == "Conv1D" for module in net.modules())
        keys = {"target_modules": "all-linear", "fan_in_fan_out": conv1d, **keys}
        if keys["target_modules"] == "all-linear" and (unfit := _unfit_layers(net)):
            own = keys.get("exclude_modules") or []
            keys["exclude_modules"] = (
                "|".join([own, *map(re.escape, unfit)]) if isinstance(own, str) else [*own, *unfit]
            )
    task = "SEQ_2_SEQ_LM" if net.config.is_encoder_decoder else "CAUSAL_LM"
    try:
        config = config_class(**{"task_type": task, **keys})
        vars(config).update(targets)
        net = peft.get_peft_model(net, config)
    except (AttributeError, ImportError, RuntimeError, TypeError, ValueError) as error:
        raise UsageError(f"model.lora does not fit this model: {error}") from None
    if not net.active_peft_config.base_model_name_or_path:  # A model that a checkpoint rebuilt has no name.
        net.active_peft_config.base_model_name_or_path = keys.get("base_model_name_or_path")
    if moves_base(keys):
        for layer in net.modules():
            if net.active_adapter in getattr(layer, "lora_A", ()):
                A, B = (factor[net.active_adapter].weight for factor in (layer.lora_A, layer.lora_B))
                for name, tensor in ("first_A", A), ("first_B", B), ("first_row", layer.weight[0]):
                    layer.register_buffer(name, tensor.detach().clone(), persistent=False)
    return net


def _routers(net: Any) -> list[str]:
    """Returns the names of the modules that choose among a mixture's experts."""
    blocks = {name: module for name, module in net.named_modules() if hasattr(module, "experts")}
    return [f"{name}.{key}" for name, block in blocks.items() for key in ("gate", "router") if key in block._modules]


def _mixture_targets(net: Any, routers: list[str], keys: Mapping[str, Any], settings: ModelSettings) -> dict[str, Any]:
    """Returns peft's keys for all linear layers and experts but the routers, which its `all-linear` would adapt too."""
    if own := getattr(net, "peft_config", {}).get("default"):  # Stock SB3 pickles a model with the adapter in it.
        return {key: getattr(own, key) for key in _TARGET_KEYS}
    head, prefixes = net.get_output_embeddings(), tuple(f"{router}." for router in routers)
    linear = {name for name, module in net.named_modules() if isinstance(module, nn.Linear) and module is not head}
    layers = {name for name in linear if not f"{name}.".startswith(prefixes)}
    # peft has only plain LoRA for stacked weights, and a server could not load merged ones into a quantised base.
    is_plain = keys.get("init_lora_weights", True) in (True, False, "gaussian") and not any(map(keys.get, _VARIANTS))
    can_adapt = is_plain and not getattr(load_config(settings), "quantization_config", None)
    stacks = set(experts.replaceable(net) if can_adapt else ())
    names = {name: experts.weight_names(module) for name, module in net.named_modules() if module in stacks}
    weights = keys.get("target_parameters", [f"{name}.{weight}" for name in names for weight in names[name]])
    # Dropout is always off, and peft refuses it beside stacked weights.
    return {"target_modules": layers, "target_parameters": weights, **({"lora_dropout": 0.0} if weights else {})}


def _unfit_layers(net: Any) -> list[str]:
    """Returns the linear layers that LoRA cannot wrap. Llama 4's router is one, and returns the chosen experts."""
    linear = {name: type(module).__name__ for name, module in net.named_modules() if isinstance(module, nn.Linear)}
    mamba = net.config.model_type in _MAMBAS
    return [name for name, kind in linear.items() if kind.endswith("Router") or (mamba and name.endswith(".out_proj"))]


def _wrapped(net: Any) -> Any:
    """transformers' `add_adapter` and `load_adapter` put an adapter into the model itself, which cannot merge it."""
    import peft

    if len(net.peft_config) > 1:
        raise UsageError(f"The model has the adapters {', '.join(net.peft_config)}. Delete all but the one to train.")
    [(name, config)] = net.peft_config.items()
    weights = {key: weight.clone() for key, weight in net.state_dict().items() if name in key.split(".")}
    blank = copy.copy(config)
    if moves_base(vars(config)):
        blank.init_lora_weights = True
    del net.peft_config
    if getattr(net, "_hf_peft_config_loaded", False):  # Or it would be saved as an adapter, by an adapter's names.
        net._hf_peft_config_loaded, net._weight_conversions = False, None
    with warnings.catch_warnings(action="ignore"):  # That the model has an adapter already.
        wrapped = peft.get_peft_model(net, blank, name)
    wrapped.peft_config[name] = config
    net.load_state_dict(weights, strict=False)
    return wrapped


def _check_mergeable(net: Any) -> None:
    """Refuses an adapter that cannot be merged, as its run would end without a `model/`."""
    config = net.active_peft_config
    if config.is_prompt_learning or config.is_adaption_prompt or getattr(config, "alora_invocation_tokens", None):
        kind = "aLoRA" if config.peft_type == "LORA" else config.peft_type.value
        raise UsageError(f"An adapter of the kind {kind} cannot be merged into a model's weights. Use LoRA.")
    adapted = (layer.get_base_layer() for layer in net.modules() if hasattr(layer, "lora_A"))
    if getattr(config, "lora_bias", False) and any(getattr(layer, "bias", None) is None for layer in adapted):
        raise UsageError("lora_bias cannot be merged into layers that have no bias, as this model's. Leave it out.")


def _thaw(net: Any) -> None:
    """peft loads an adapter frozen unless told otherwise, and one that is merged or disabled gets no gradient."""
    status = net.get_model_status()
    if status.merged_adapters:
        net.unmerge_adapter()
    if status.enabled is False:
        net.base_model.enable_adapter_layers()
    if not any(status.requires_grad.get(name) for name in status.active_adapters):
        net.base_model.set_adapter(status.active_adapters)
    net.active_peft_config.inference_mode = False
