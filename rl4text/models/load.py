"""From settings to a model on its device."""

import copy
from typing import Any, TypeVar

import torch
import transformers
from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoModelForSeq2SeqLM

from rl4text.errors import UsageError
from rl4text.models import fast
from rl4text.models.adapters import check_lora as check_lora
from rl4text.models.adapters import with_adapter
from rl4text.models.lm import LanguageModel
from rl4text.models.save import save_model as save_model
from rl4text.models.settings import ModelSettings
from rl4text.models.tokenizer import explained, load_config, sees_images
from rl4text.support.environ import expand
from rl4text.support.settings import SettingError

Module = TypeVar("Module", bound=nn.Module)


def load_model(settings: ModelSettings, device: torch.device) -> LanguageModel:
    """A loaded model in the settings is trained in place."""
    net = settings.name
    if isinstance(net, str):
        auto_class = auto_class_for(load_config(settings))
        with explained("model", net):
            net = auto_class.from_pretrained(net, **{"dtype": torch.float32, **expand(settings.args)})
    net = with_adapter(net, settings)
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
    except (UsageError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # One that needs pixels or sound may fail in any way.
        if half or all(weight.dtype == torch.float32 for weight in net.parameters()):
            name = net.name_or_path or net.config.model_type
            raise UsageError(f"The forward pass of {name} fails on a few tokens of text: {error!r}") from error
        problem = f"should be bfloat16 where whole layers are trained beside frozen ones in half precision: {error}"
        raise SettingError(["model", "precision"], f"{{key}} {problem}") from None


def auto_class_for(config: Any) -> Any:
    """The first that has this architecture. transformers files Phi-4 with images as causal, and Mistral 4 as visual."""
    causal = AutoModelForCausalLM, transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    visual = AutoModelForImageTextToText, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    seq2seq = AutoModelForSeq2SeqLM, transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
    choices = [visual, causal, seq2seq] if sees_images(config) else [causal, visual, seq2seq]
    if config.is_encoder_decoder:
        choices = [seq2seq]
    own_code = getattr(config, "auto_map", ())
    return next((auto for auto, known in choices if type(config) in known or auto.__name__ in own_code), choices[0][0])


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


def _has_bfloat16(device: torch.device) -> bool:
    """Without instructions for it, bfloat16 is several times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
