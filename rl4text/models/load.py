"""From settings to a model on its device, and back to a folder."""

import copy
import dataclasses
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoModelForSeq2SeqLM

from rl4text.errors import UsageError, suggestion
from rl4text.models import fast
from rl4text.models.lm import LanguageModel
from rl4text.models.settings import ModelSettings
from rl4text.models.tokenizer import explained, load_config, sees_images
from rl4text.support.environ import expand
from rl4text.support.imports import require
from rl4text.support.settings import SettingError

Module = TypeVar("Module", bound=nn.Module)


def load_model(settings: ModelSettings, device: torch.device) -> LanguageModel:
    """A loaded model in the settings is trained in place."""
    net = settings.name
    if isinstance(net, str):
        auto_class = auto_class_for(load_config(settings))
        with explained("model", net):
            net = auto_class.from_pretrained(net, **{"dtype": torch.float32, **expand(settings.args)})
    if settings.lora is not None or settings.adapter is not None:
        net = _with_adapter(net, settings)
    for parameter in net.parameters():
        if parameter.requires_grad:  # An update is too small to change a bfloat16.
            parameter.data = parameter.data.float()
    fast.fuse_activations(net)
    if device.type == "cpu":
        fast.keep_freed_memory()
    half = settings.precision == "bfloat16" or (settings.precision == "auto" and _has_bfloat16(device))
    net = net.to(device).eval()
    try:
        return LanguageModel(net, bfloat16=half, checkpointing=settings.gradient_checkpointing)
    except RuntimeError as error:
        if half or all(weight.dtype == torch.float32 for weight in net.parameters()):
            raise
        problem = f"should be bfloat16 where whole layers are trained beside frozen ones in half precision: {error}"
        raise SettingError(["model", "precision"], f"{{key}} {problem}") from None


def auto_class_for(config: Any) -> Any:
    if config.is_encoder_decoder:
        return AutoModelForSeq2SeqLM
    return AutoModelForImageTextToText if sees_images(config) else AutoModelForCausalLM


def choose_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise SettingError(["model", "device"], f"{{key}} {name!r} cannot be used here: {error}") from None
    return device


def copy_sharing_frozen(module: Module) -> Module:
    """A copy with trainable weights of its own. It shares the frozen ones, so under LoRA it costs only the adapter."""
    shared = {id(parameter): parameter for parameter in module.parameters() if not parameter.requires_grad}
    return copy.deepcopy(module, shared)


def save_model(model: LanguageModel, tokenizer: Any, folder: Path) -> None:
    """Writes what `from_pretrained` loads without rl4text. LoRA is merged in."""
    (_merged(model.net) if model.has_adapter else model.net).save_pretrained(folder)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)


def _merged(adapted: Any) -> Any:
    """A copy on the CPU, in float32, where the adapter's small changes survive being added."""
    on_cpu = {id(old): nn.Parameter(old.detach().to("cpu", torch.float32, copy=True)) for old in adapted.parameters()}
    net = copy.deepcopy(adapted, on_cpu)
    layers = [net.get_input_embeddings(), net.get_output_embeddings()]
    if any(hasattr(layer, "get_base_layer") for layer in layers):  # Merging into one of a tied pair would change both.
        head = layers[1].get_base_layer() if hasattr(layers[1], "get_base_layer") else layers[1]
        head.weight = nn.Parameter(head.weight.detach().clone())
        net.config.tie_word_embeddings = False
    return net.merge_and_unload()


def _has_bfloat16(device: torch.device) -> bool:
    """Without instructions for it, bfloat16 is several times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def _with_adapter(net: Any, settings: ModelSettings) -> Any:
    require("peft", "lora")
    import peft

    if settings.adapter is not None:
        with explained("adapter", settings.adapter):
            return peft.PeftModel.from_pretrained(net, settings.adapter, is_trainable=True)
    defaults = {
        "task_type": "SEQ_2_SEQ_LM" if net.config.is_encoder_decoder else "CAUSAL_LM",
        "target_modules": "all-linear",
        "fan_in_fan_out": any(type(module).__name__ == "Conv1D" for module in net.modules()),
    }
    check_lora(settings)
    try:
        return peft.get_peft_model(net, peft.LoraConfig(**{**defaults, **(settings.lora or {})}))
    except (TypeError, ValueError) as error:
        raise UsageError(f"model.lora does not fit this model: {error}") from None


def check_lora(settings: ModelSettings) -> None:
    if settings.lora is None and settings.adapter is None:
        return
    require("peft", "lora")
    import peft

    known = [field.name for field in dataclasses.fields(peft.LoraConfig)]
    for key in settings.lora or {}:
        if key not in known:
            raise SettingError(["model", "lora", key], f"unknown key {{key}}. {suggestion(key, known)}")
