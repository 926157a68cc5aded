"""What a server must be started with, and the command that does so. Nothing here loads torch."""

import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self
from urllib.parse import urlsplit

from rl4text.models.settings import ModelSettings, Sampling

_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
"""What `--max-lora-rank` takes."""

_BEYOND_PLAIN_LORA = (
    *("use_dora", "lora_bias", "use_qalora", "use_bdlora", "layer_replication"),
    *("modules_to_save", "trainable_token_indices", "target_parameters"),
)
_INITS_THAT_KEEP_THE_BASE = ("true", "false", "gaussian", "eva", "orthogonal")
_EMBEDDINGS = re.compile(r"\b(embed_tokens|embed_in|embed_out|word_embeddings|wte|lm_head)\b")

_THIS_MACHINE = ("localhost", "127.0.0.1", "::1")
_SHARE_OF_OWN_GPU = "0.3"
"""By default a server takes 92% of the first GPU, on which the policy trains."""


@dataclass(frozen=True)
class ServeCommand:
    model: str
    args: Mapping[str, Any]
    context: int
    """The most tokens of a prompt and its episode."""
    lora_rank: int | None
    """None where whole weights are sent."""
    float32_head: bool

    @classmethod
    def of(cls, model: ModelSettings, sampling: Sampling, context: int, adapter: Mapping[str, Any] | None) -> Self:
        """`adapter` has peft's keys, if one is trained."""
        name = model.name if isinstance(model.name, str) else getattr(model.name, "name_or_path", None) or "MODEL"
        rank = None if adapter is None or sampling.merge_lora else _rank_in_vllm(adapter)
        return cls(name, model.args, context, rank, model.float32_head)

    def at(self, url: str) -> str:
        address = urlsplit(url)
        variables, flags = ["VLLM_SERVER_DEV_MODE=1"], ["--host", address.hostname, "--port", address.port or 8000]
        flags += ["--logprobs-mode", "processed_logprobs", "--max-model-len", self.context]
        if address.hostname in _THIS_MACHINE:
            flags += ["--gpu-memory-utilization", _SHARE_OF_OWN_GPU]
        if revision := self.args.get("revision"):
            flags += ["--revision", revision]
        if self.args.get("trust_remote_code"):
            flags += ["--trust-remote-code"]
        if self.float32_head:
            flags += ["--hf-overrides", '{"head_dtype": "float32"}']
        if self.lora_rank is not None:
            variables += ["VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"]
            flags += ["--enable-lora", "--max-lora-rank", min(rank for rank in _LORA_RANKS if rank >= self.lora_rank)]
            flags += ["--api-server-count", 1]  # Data parallelism would start several, and then load no adapter.
        return shlex.join([*variables, "vllm", "serve", self.model, *map(str, flags)])


def _rank_in_vllm(keys: Mapping[str, Any]) -> int | None:
    """None for an adapter that vLLM cannot load, which is merged into the weights instead."""
    rank = max([keys.get("r", 8), *(keys.get("rank_pattern") or {}).values()])
    is_plain = (
        (keys.get("peft_type") or "LORA") == "LORA"
        and not any(keys.get(key) for key in _BEYOND_PLAIN_LORA)
        and keys.get("bias", "none") == "none"
        and str(keys.get("init_lora_weights", True)).lower() in _INITS_THAT_KEEP_THE_BASE
        and not _EMBEDDINGS.search(str(keys.get("target_modules")))
    )
    return rank if is_plain and rank <= _LORA_RANKS[-1] else None
