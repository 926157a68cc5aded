"""From settings to a model on its device."""

import contextlib
import copy
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoModelForSeq2SeqLM

from rl4text.errors import UsageError
from rl4text.models.forward import shortcuts as fast
from rl4text.models.forward.heads import use_float32_head
from rl4text.models.lm import LanguageModel
from rl4text.models.memory.checkpointing import Checkpointing, CheckpointingRule
from rl4text.models.settings import ModelSettings
from rl4text.models.sharded import ShardedModel, check_shard, reading_own_rows
from rl4text.models.tokenizer import explained, load_config, sees_images
from rl4text.models.weights import quantized
from rl4text.models.weights.adapters import check_lora_keys, moves_base, with_adapter, with_svd_seed
from rl4text.models.weights.devices import product_dtype
from rl4text.models.weights.folders import is_checkpoint, record_of, resolve
from rl4text.models.weights.from_checkpoint import load_trained_weights
from rl4text.parallel import ranks
from rl4text.support.environ import expand
from rl4text.support.settings import SettingError

_LORA_TARGETS = ("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern")
_LORA_SIZES = ("r", "rank_pattern", "modules_to_save")


def load_model(settings: ModelSettings, device: torch.device, *, trained: bool = True) -> LanguageModel:
    """Returns the model that the settings describe. If they hold a loaded one, that is trained in place."""
    model = _load_model(settings, device, trained=trained)
    model.checkpointing = CheckpointingRule(Checkpointing.allowed_by(settings.gradient_checkpointing))
    return model


def _load_model(settings: ModelSettings, device: torch.device, *, trained: bool) -> LanguageModel:
    settings, dtype = resolve(settings, "model"), product_dtype(settings, device)
    half = dtype == torch.bfloat16
    if is_sharded := settings.shard and ranks.have_joined():
        check_shard(settings)
    with reading_own_rows(device) if is_sharded else contextlib.nullcontext():
        net = _network(settings, dtype, device, trained=trained)
    fast.fuse_activations(net)
    if settings.float32_head and half:
        use_float32_head(net)
    if _is_rounded(settings, net):
        unrounded = settings.model_copy(update={"quantize": None, "args": {**settings.args, "dtype": "auto"}})
        net.load_unrounded = lambda: _network(unrounded, dtype, torch.device("cpu"))
    if is_sharded:
        return ShardedModel.of(net, device, trained=trained, bfloat16=half)
    if device.type == "cpu":
        fast.keep_freed_memory()
    if settings.quantize is not None:
        net.load_unquantized = lambda: _network(settings.model_copy(update={"quantize": None}), dtype, device)
    for parameter in net.parameters():
        if trained and parameter.requires_grad:  # An update is too small to change a bfloat16.
            parameter.data = parameter.data.float()
    net = net.to(device).eval()
    try:
        return LanguageModel(net, bfloat16=half)
    except (UsageError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # One that needs pixels or sound may fail in any way.
        if half or all(weight.dtype in (torch.float32, torch.uint8) for weight in net.parameters()):
            name = net.name_or_path or net.config.model_type
            raise UsageError(f"The forward pass of {name} fails on a few tokens of text: {error!r}") from error
        problem = f"should be bfloat16 where whole layers are trained beside frozen ones in half precision: {error}"
        raise SettingError(["model", "precision"], f"{{key}} {problem}") from None


def check_lora(settings: ModelSettings) -> None:
    """Checks `model.lora` before any weights load, on a model that has only shapes."""
    check_lora_keys(settings)
    check_shard(settings)
    if settings.quantize is not None:
        quantized.check_quantize(settings, load_config(settings))
    keys = settings.lora or {}
    has_targets = keys.keys() & _LORA_TARGETS and not keys.keys() & {"peft_type", "layer_replication"}
    if has_targets and isinstance(settings.name, str) and is_built_in(load_config(settings)):
        skeleton(settings)


def is_built_in(config: Any) -> bool:
    """Whether transformers itself has the architecture's code."""
    return type(config).__module__.startswith("transformers.")


def skeleton(settings: ModelSettings, dtype: torch.dtype = torch.float32) -> Any:
    """Returns the model with any new adapter, in weights that have only shapes."""
    config, keys = copy.deepcopy(load_config(settings)), settings.lora
    shaping = None if keys is None else {key: keys[key] for key in (*_LORA_TARGETS, *_LORA_SIZES) if key in keys}
    with torch.device("meta"):
        net = auto_class_for(config).from_config(config, dtype=dtype, attn_implementation=None, trust_remote_code=False)
        return with_adapter(net, settings.model_copy(update={"lora": shaping, "adapter": None}))


def auto_class_for(config: Any) -> Any:
    """Returns its Auto class. transformers files Phi-4 with images as causal, and Mistral 4 as visual."""
    causal = AutoModelForCausalLM, transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    visual = AutoModelForImageTextToText, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    seq2seq = AutoModelForSeq2SeqLM, transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
    choices = [visual, causal, seq2seq] if sees_images(config) else [causal, visual, seq2seq]
    if config.is_encoder_decoder:
        choices = [seq2seq]
    own_code = getattr(config, "auto_map", ())
    return next((auto for auto, known in choices if type(config) in known or auto.__name__ in own_code), choices[0][0])


def stored_network(settings: ModelSettings) -> Any:
    """The base as its files have it, on the CPU."""
    plain = {"lora": None, "adapter": None, "quantize": None, "args": {**settings.args, "dtype": "auto"}}
    return _network(settings.model_copy(update=plain), torch.float32, torch.device("cpu"))


def base_dtype(settings: ModelSettings, products: torch.dtype, *, trained: bool = True) -> torch.dtype:
    """Frozen weights are held as the products use them, unless they are computed here, as PiSSA's are."""
    is_frozen = not trained or settings.lora is not None or settings.adapter is not None
    return products if is_frozen and not moves_base(settings.lora or {}) else torch.float32


def _is_rounded(settings: ModelSettings, net: Any) -> bool:
    """Whether an adapter's base was rounded as it loaded, which undoes most of an earlier stage's change."""
    if not isinstance(settings.name, str) or "dtype" in settings.args or not hasattr(net, "merge_and_unload"):
        return False
    is_half = any(weight.dtype == torch.bfloat16 for weight in net.parameters())
    return is_half and load_config(settings).dtype != torch.bfloat16


def _network(settings: ModelSettings, products: torch.dtype, device: torch.device, *, trained: bool = True) -> Any:
    if settings.adapter is not None and is_checkpoint(settings.adapter):
        return _of_checkpoint(settings, Path(settings.adapter), products, device)
    net, config = settings.name, load_config(settings)
    quantized.check_quantize(settings, config, trained=trained)
    if isinstance(net, str):
        args = {"dtype": base_dtype(settings, products, trained=trained), **expand(settings.args)}
        args |= quantized.loading_args(products, device) if settings.quantize else {}
        with explained("model", net):
            net = auto_class_for(config).from_pretrained(net, **args)
        if settings.quantize:
            quantized.prepare(net)
    return with_adapter(net, settings)


def _of_checkpoint(settings: ModelSettings, checkpoint: Path, products: torch.dtype, device: torch.device) -> Any:
    """The model as the checkpoint's run built it, with the weights that it had reached."""
    record = record_of(checkpoint)
    start = {key: record["model"][key] for key in ("lora", "adapter")}
    if record["model"]["name"] is None and isinstance(settings.name, str):  # It holds the frozen weights too.
        start["name"] = _blank(settings)
    settings = settings.model_copy(update=start)
    if record["format"] == 1:  # Later ones have the seed among the adapter's keys.
        settings = with_svd_seed(settings, record["counters"]["seed"])
    net = _network(settings, products, device)
    load_trained_weights(net, checkpoint)
    return net


def _blank(settings: ModelSettings) -> Any:
    """From a folder that has only configs."""
    config = load_config(settings)
    net = auto_class_for(config).from_config(config, dtype=torch.float32, attn_implementation=None)
    net.generation_config, net.name_or_path = net.generation_config.from_pretrained(settings.name), ""
    return net
