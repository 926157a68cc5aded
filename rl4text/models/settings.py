"""A config's `model` and `sampling` sections."""

import contextlib
import dataclasses
import json
import os
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from rl4text.support.settings import Count, NonNegative, Number, Positive, Section, SettingError, Whole, listed

SERVER_KEYS = ("engine", "url", "weights_folder", "merge_lora", "max_wait", "tolerance")
"""Of `sampling`. They belong to a run as a whole, and no checkpoint holds them."""

MAX_BATCH = 128


class _Pickled(Section):
    def __setstate__(self, state: dict[Any, Any]) -> None:
        """Stock SB3 pickles these with a policy, and one that was stored earlier lacks the newer keys."""
        defaults = {name: field.get_default() for name, field in type(self).model_fields.items()}
        super().__setstate__({**state, "__dict__": defaults | state["__dict__"]})


class ModelSettings(_Pickled):
    name: Any
    """A name on the Hugging Face hub, a folder, or a loaded model."""
    args: dict[str, Any] = {}
    tokenizer: Any = None
    chat_template: str | None = None
    response_template: dict[str, Any] | None = None
    """How tool calls and reasoning are parsed, in transformers' form."""
    eos_token: str | None = None
    processor_args: dict[str, Any] = {}
    critic: Literal["shared", "separate"] | None = None
    lora: dict[str, Any] | None = None
    adapter: str | None = None
    quantize: Literal["nf4"] | None = None
    shard: bool = False
    """Under torchrun, FSDP2 divides the weights, gradients and optimiser state among the ranks."""
    gradient_checkpointing: bool | Literal["auto", "offload"] = "auto"
    """`auto` is for the passes that would not fit otherwise. `offload` keeps the layers' inputs in main memory."""
    compile: bool | Literal["auto"] = "auto"
    """Compiles the decoder layer on CUDA. `auto` does so where the run is long enough to gain."""
    device: str = "auto"
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    float32_head: bool = False
    """Computes the output layer in float32, in sampling and in training."""
    replay_experts: bool | Literal["auto"] = "auto"
    """The update sends a token to the experts that sampling chose for it. `auto` does so in bfloat16."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return value if isinstance(value, Mapping | cls) else {"name": value}

    @field_validator("name", "tokenizer", "adapter", mode="before")
    @classmethod
    def _name_or_object(cls, value: Any) -> Any:
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if value is None or isinstance(value, str) or hasattr(value, "save_pretrained"):
            return value
        raise ValueError(f"should be a name or a folder, not {value!r}")

    @field_validator("lora", mode="before")
    @classmethod
    def _as_keys(cls, value: Any) -> Any:
        """A `LoraConfig` becomes the keys that were given to it, and keeps peft's own choice of modules."""
        if dataclasses.is_dataclass(value) and hasattr(value, "peft_type"):
            usual, keys = dataclasses.asdict(type(value)()), dataclasses.asdict(value)  # type: ignore[arg-type, misc]
            given = {
                key: item for key, item in keys.items() if item != usual[key] or key in ("peft_type", "target_modules")
            }
            return json.loads(json.dumps(given, default=sorted))
        return ({} if value else None) if isinstance(value, bool) else value

    @model_validator(mode="after")
    def _consistent(self) -> "ModelSettings":
        if self.name is None:
            raise SettingError(["name"], "{key} is required.")
        if self.lora is not None and self.adapter is not None:
            raise SettingError(["lora"], "{key} starts a new adapter, and model.adapter continues one. Give only one.")
        return self


def _checked_url(url: str) -> str:
    with contextlib.suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not re.search(r"[\s?#]", url):
            return url
    raise ValueError(f"should be an address such as http://localhost:8000, not {url!r}")


def _urls(value: Any) -> Any:
    return [] if value is None else listed(value)


def _text_of_path(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


class Sampling(_Pickled):
    temperature: NonNegative = 1.0
    """0 is greedy."""
    top_k: Whole | None = None
    top_p: Annotated[Positive, Field(le=1)] | None = None
    min_p: Annotated[NonNegative, Field(le=1)] | None = None
    """Cuts the tokens that are less likely than this share of the likeliest."""
    min_new_tokens: Whole = 0
    stop: Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(listed)] = []
    max_batch: Count | None = None
    """The most rows that are sampled at once. By default, what a GPU's free memory allows, or `MAX_BATCH`."""
    max_cache_tokens: Count | None = None
    """The most tokens in the KV cache. By default, those of `max_batch` rows of the greatest length, if they fit."""
    engine: Literal["builtin", "vllm"] = "builtin"
    url: Annotated[list[Annotated[str, AfterValidator(_checked_url)]], BeforeValidator(_urls)] = []
    weights_folder: Annotated[str | None, BeforeValidator(_text_of_path)] = None
    """One that the servers see under the same path. By default, the temporary folder."""
    merge_lora: bool = False
    """Sends whole weights with the adapter merged in, and not the adapter."""
    max_wait: Positive = 600
    """Seconds, for a server that does not answer."""
    tolerance: Positive | None = None
    """The greatest mean difference between a server's log-probabilities and the policy's, in nats."""

    @model_validator(mode="after")
    def _has_a_server(self) -> Self:
        if isinstance(self, EvalSampling):  # It gets them from training's.
            return self
        if self.engine == "vllm" and not self.url:
            raise SettingError(["url"], "{key} is required with vllm, as in http://localhost:8000.")
        if self.url and "engine" not in self.model_fields_set:
            raise SettingError(["url"], "{key} needs sampling.engine: vllm.")
        if len({url.rstrip("/").removesuffix("/v1") for url in self.url}) < len(self.url):
            raise SettingError(["url"], "{key} names one server twice.")
        return self

    @property
    def training_temperature(self) -> float:
        """The temperature of the log-probabilities. Greedy decoding has none, so it uses the model's own."""
        return self.temperature or 1.0


class EvalSampling(Sampling):
    num_beams: Count = 1
    length_penalty: Number = 1.0
