"""Which fast paths a model gets. A dry run loads no weights, so the trials run on a narrow copy with random ones."""

import tempfile
from collections.abc import Iterator
from typing import Any

import torch

from rl4text.experiment.config.schema import Config
from rl4text.experiment.run.display import hide_loading_bars
from rl4text.models.cuda import runtime
from rl4text.models.cuda.varlen import WIDEST_HEAD
from rl4text.models.forward.fallbacks import described
from rl4text.models.lm import LanguageModel
from rl4text.models.settings import ModelSettings
from rl4text.models.tokenizer import load_config
from rl4text.models.weights.devices import choose_device, product_dtype
from rl4text.models.weights.load import auto_class_for, is_built_in, load_model

BATCHING, GRAPHS, PACKING, FLASH = "continuous batching", "CUDA graphs", "packed rows", "flash attention"

_LARGEST = {
    ("intermediate_size", "intermediate_size_mlp", "n_inner", "ffn_dim", "block_ff_dim"): 16,
    ("num_experts", "num_local_experts", "n_routed_experts"): 32,
    ("attention_heads", "key_value_heads", "n_head", "key_heads", "value_heads", "hidden_size_per_layer_input"): 2,
    ("mamba_num_heads",): 8,
    ("vocab_size", "vocab_size_per_layer_input"): 256,
}
"""The narrow copy's sizes, by how their keys end. It keeps the kinds of its layers and the size of its heads."""

_MOST_PARAMETERS = 2 * 10**8


def describe(config: Config) -> Iterator[str]:
    hide_loading_bars()
    try:
        problems = problems_of(narrow_copy(load_config(config.model), config.model.args.get("attn_implementation")))
    except Exception as error:  # A config may refuse the narrow sizes in any way.
        yield f"Fast paths: not known until the model loads. A narrow copy could not be tried: {described(error)}."
        return
    if getattr(config.algorithm, "router_loss_coef", 0):
        problems |= dict.fromkeys([PACKING, FLASH], "algorithm.router_loss_coef needs whole rows")
    if runtime.is_gpu(device := choose_device(config.model.device)):
        obstacle = runtime.obstacle(device, product_dtype(config.model, device))
        problems |= {path: problems[path] or obstacle for path in (GRAPHS, FLASH)}
    else:
        del problems[GRAPHS], problems[FLASH]
    if not config.algorithm.is_sampled or config.sampling.engine == "vllm":
        problems = {path: problem for path, problem in problems.items() if path not in (BATCHING, GRAPHS)}
    yield f"Fast paths: {', '.join(path for path, problem in problems.items() if problem is None) or 'none'}."
    for problem in dict.fromkeys(filter(None, problems.values())):
        yield f"It goes without {' and '.join(path for path in problems if problems[path] == problem)}: {problem}."


def problems_of(lm: LanguageModel) -> dict[str, str | None]:
    """Returns why the model goes without each fast path on text, or None where it has it."""
    problems: dict[str, str | None] = dict.fromkeys([BATCHING, GRAPHS], lm.obstacle(BATCHING, []))
    problems |= dict.fromkeys([PACKING, FLASH], lm.obstacle(PACKING, []))
    modules = list(lm.net.get_decoder().modules())
    if lm.pages and any("dynamic" in str(getattr(module, "rope_type", "")) for module in modules):
        problems[GRAPHS] = "its RoPE is dynamic"
    if lm.packs and not lm.suits_kernels:
        problems[FLASH] = "its attention has a cap or sinks"
    elif lm.packs and any(vars(module).get("head_dim", 0) > WIDEST_HEAD for module in modules):
        problems[FLASH] = f"its heads are wider than {WIDEST_HEAD}"
    return problems


def narrow_copy(config: Any, attention: str | None = None) -> LanguageModel:
    """Loads a model with this config's layers, and few random weights, as a run would load the real one."""
    if not is_built_in(config):
        raise NotImplementedError("the model has code of its own")
    narrow = type(config).from_dict(_narrowed(config.to_dict()))
    with torch.device("meta"):
        if auto_class_for(narrow).from_config(narrow).num_parameters() > _MOST_PARAMETERS:
            raise NotImplementedError("it would still be large")
    with tempfile.TemporaryDirectory() as folder, torch.random.fork_rng([]):
        auto_class_for(narrow).from_config(narrow, dtype=torch.float32).save_pretrained(folder)
        args = {"attn_implementation": attention} if attention else {}
        return load_model(ModelSettings(name=folder, precision="float32", args=args), torch.device("cpu"))


def _narrowed(keys: dict[Any, Any]) -> dict[Any, Any]:
    narrow = {key: value for key, value in keys.items() if key != "quantization_config"}
    for key, value in narrow.items():
        if key in ("vision_config", "audio_config") and value:  # The trials are on text, so one layer will do.
            narrow[key] = value | {depth: 1 for depth in ("depth", "num_hidden_layers") if depth in value}
        elif isinstance(value, dict):
            narrow[key] = _narrowed(value)
        elif key == "pad_token_id":
            narrow[key] = 0
        elif type(value) is int:
            narrow[key] = min([value, *(size for ends, size in _LARGEST.items() if str(key).endswith(ends))])
    for width, heads in ("hidden_size", "num_attention_heads"), ("n_embd", "n_head"):
        if type(keys.get(width)) is int and type(keys.get(heads)) is int:
            narrow[width] = 32 if keys.get("head_dim") else keys[width] // keys[heads] * narrow[heads]
    return narrow
