"""A trained model as folders that transformers and peft load without rl4text."""

import contextlib
import copy
import functools
import logging
import math
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig
from transformers.utils import GENERATION_CONFIG_NAME

from rl4text.errors import UsageError
from rl4text.models.forward.plain import PlainModel
from rl4text.models.tokenizer import Vocabulary
from rl4text.models.weights.adapters import first_factors, moves_base

logger = logging.getLogger("rl4text")

_BLOCK = 2**20


def save_model(model: PlainModel, tokenizer: Any, folder: Path, vocabulary: Vocabulary | None = None) -> None:
    """Any adapter is merged in, in float32. `generate` then stops at the vocabulary's EOS ids."""
    with without_adapter(model, folder) as net:
        own, net.generation_config = net.generation_config, GenerationConfig()
        try:
            net.save_pretrained(folder)
        finally:
            net.generation_config = own
    save_generation_config(own if vocabulary is None else _stopping(own, vocabulary), folder)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)


@contextlib.contextmanager
def without_adapter(model: PlainModel, folder: Path) -> Iterator[Any]:
    """Yields the network with any adapter merged in, in float32, to be saved to `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=folder, ignore_cleanup_errors=True) as scratch:
        yield merged(model.net, scratch=Path(scratch)) if model.has_adapter else model.net


def save_generation_config(config: GenerationConfig, folder: Path) -> None:
    """Its `save_pretrained` refuses settings that published models have, such as a temperature without `do_sample`."""
    folder.mkdir(parents=True, exist_ok=True)
    config.to_json_file(folder / GENERATION_CONFIG_NAME, keys_to_pop=["compile_config"])


def save_adapter(model: PlainModel, tokenizer: Any, folder: Path) -> None:
    """The adapter that was trained, for the base as it was before training."""
    net, name = model.net, model.net.active_adapter
    own = net.peft_config[name]
    config, weights = copy.deepcopy(own), net.state_dict()
    if (base := config.base_model_name_or_path) and Path(base).exists():
        config.base_model_name_or_path = str(Path(base).resolve())
    # The base is W - B₀A₀, so for W itself the adapter is BA - B₀A₀, which is plain LoRA of twice the rank.
    if factors := first_factors(net):
        for layer, (first_A, first_B) in factors.items():
            A, B = f"{layer}.lora_A.{name}.weight", f"{layer}.lora_B.{name}.weight"
            weights[A], weights[B] = torch.cat([weights[A], first_A]), torch.cat([weights[B], -first_B], 1)
        _double_rank(config)
    _warn_of_changes_to_base(net, config)
    # peft writes a set in its own order, which differs between processes.
    vars(config).update({key: sorted(value) for key, value in vars(config).items() if isinstance(value, set)})
    net.peft_config[name] = config
    try:
        net.save_pretrained(folder, selected_adapters=[name], state_dict=weights)
    finally:
        net.peft_config[name] = own
    if name != "default":  # peft gives any other a folder of its own.
        for file in list((folder / name).iterdir()):
            file.replace(folder / file.name)
        (folder / name).rmdir()
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)


def _stopping(config: GenerationConfig, vocabulary: Vocabulary) -> GenerationConfig:
    """Without the stop texts, with which every `generate` that lacks a tokenizer would raise."""
    config = copy.deepcopy(config)
    config.eos_token_id, config.stop_strings = sorted(vocabulary.eos_ids) or None, None
    return config


def _double_rank(config: Any) -> None:
    """The scale stays, which is alpha over the rank, or under rsLoRA over its root."""
    factor = math.sqrt(2) if config.use_rslora else 2
    config.init_lora_weights, config.r, config.lora_alpha = True, 2 * config.r, factor * config.lora_alpha
    config.rank_pattern = {layer: 2 * rank for layer, rank in (config.rank_pattern or {}).items()}
    config.alpha_pattern = {layer: factor * alpha for layer, alpha in (config.alpha_pattern or {}).items()}


def _warn_of_changes_to_base(net: Any, config: Any) -> None:
    trained = [key for key, weight in net.named_parameters() if weight.requires_grad]
    outside = [key for key in trained if net.active_adapter not in key.split(".")]
    outside = [key for key in outside if getattr(config, "bias", "none") == "none" or not key.endswith("bias")]
    if outside:
        why = f"{outside[0]} was trained beside it"
    elif moves_base(vars(config)) and config.init_lora_weights not in ("pissa", "olora"):  # peft repeats these two.
        why = f"peft cannot repeat what {config.init_lora_weights} took out of the base"
    else:
        return
    logger.warning("The adapter alone does not give the trained model, as %s. Use the merged model.", why)


def in_dtype(net: Any, dtype: torch.dtype) -> Any:
    """Returns a model to save in this type, with any adapter merged in. One without an adapter is itself converted."""
    return merged(net, dtype) if hasattr(net, "merge_and_unload") else net.to(dtype)


def merged(adapted: Any, dtype: torch.dtype = torch.float32, scratch: Path | None = None) -> Any:
    """Returns a copy on the CPU, which may share the weights that the adapter leaves alone.

    In half precision, most of a small update is rounded away. With `scratch`, the copy is kept in files there.
    """
    if hasattr(adapted, "merges_in_place"):  # It was gathered for this, and may fill the memory once already.
        net = adapted
    elif hasattr(adapted, "load_unquantized"):
        net = _on_unquantized_base(adapted)
    else:
        on_cpu = {id(old): nn.Parameter(old.detach().cpu(), old.requires_grad) for old in adapted.parameters()}
        net = copy.deepcopy(adapted, on_cpu)
    if dtype == torch.float32 and hasattr(adapted, "load_unrounded"):
        _undo_rounding(net, adapted.load_unrounded)
    return _merge(net, dtype, scratch)


def _undo_rounding(net: Any, load_unrounded: Callable[[], Any]) -> None:
    """Gives each frozen weight the value that the base's files have, if it is that value rounded."""
    try:
        with torch.random.fork_rng([]):  # A new adapter draws its first weights.
            stored = dict(load_unrounded().named_parameters())
    except UsageError as error:
        logger.warning("The adapter is merged into its base in bfloat16, as the base's files are gone. %s", error)
        return
    for name, weight in net.named_parameters():
        if not weight.requires_grad and name in stored and stored[name].bfloat16().to(weight).equal(weight):
            weight.data = stored[name].data


def _on_unquantized_base(adapted: Any) -> Any:
    with torch.random.fork_rng([]):  # A new adapter draws its first weights.
        net = adapted.load_unquantized()
    for name, weight in adapted.named_parameters():
        if weight.requires_grad:
            net.get_parameter(name).data = weight.detach().to("cpu", copy=True)
    base = net.get_base_model()
    base.config, base.generation_config = copy.deepcopy((adapted.config, adapted.generation_config))
    del base.config.quantization_config
    return net


def _merge(net: Any, dtype: torch.dtype, scratch: Path | None) -> Any:
    from peft.tuners.tuners_utils import BaseTunerLayer

    # Merging into one of two layers that share a weight would change both.
    if getattr(net.active_peft_config, "layer_replication", None):
        _untie(net)
    elif any(hasattr(layer, "get_base_layer") for layer in (net.get_input_embeddings(), net.get_output_embeddings())):
        _untie(net.get_output_embeddings())
    tied = getattr(net.config, "tie_word_embeddings", False)
    if scratch is not None:
        for number, weight in enumerate(net.parameters()):
            weight.data = _mapped(weight.data, scratch / str(number)) if weight.is_floating_point() else weight.data
    else:
        for layer in net.modules():
            if isinstance(layer, BaseTunerLayer):
                vars(layer)["merge"] = functools.partial(_merge_in_float32, layer, dtype)
    net = net.merge_and_unload()
    for weight in net.parameters():
        weight.data = weight.data.to(dtype) if weight.is_floating_point() else weight.data
    head = net.get_output_embeddings().weight
    if sum(weight is head for _, weight in net.named_parameters(remove_duplicate=False)) == 1:
        net.config.tie_word_embeddings = net.config.get_text_config().tie_word_embeddings = False
    elif tied:  # peft unties T5Gemma, whose output layer is tied to the decoder's embeddings and not the encoder's.
        net.config.tie_word_embeddings = True
    return net


def _merge_in_float32(layer: Any, dtype: torch.dtype, *args: Any, **kwargs: Any) -> None:
    """Merges on a copy of this layer's weights alone, and rounds the sum once."""
    weights = list(layer.get_base_layer().parameters())
    for weight in weights:
        weight.data = weight.data.to(torch.float32, copy=True)
    type(layer).merge(layer, *args, **kwargs)
    for weight in weights:
        weight.data = weight.data.to(dtype)


def _mapped(weight: Tensor, file: Path) -> Tensor:
    """Returns a float32 copy in a file, which takes no memory that the system cannot reclaim."""
    with file.open("wb") as copy:  # Filling a sparse file's mapping would kill the process once the disk is full.
        copy.writelines(block.to("cpu", torch.float32).numpy() for block in weight.flatten().split(_BLOCK))
    return torch.from_file(str(file), shared=True, size=weight.numel(), dtype=torch.float32).view(weight.shape)


def _untie(module: nn.Module) -> None:
    for part in module.modules():
        for name, weight in list(part.named_parameters(recurse=False)):
            setattr(part, name, nn.Parameter(weight.detach().clone(), weight.requires_grad))
