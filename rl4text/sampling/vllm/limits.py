"""What cannot be sampled on a server. Nothing here loads torch."""

from typing import Any

from rl4text.errors import UsageError
from rl4text.models.settings import EvalSampling, Sampling
from rl4text.support.settings import SettingError

LEAST_TEMPERATURE, MOST_TEMPERATURE = 0.01, 2
"""vLLM raises a lower temperature to the first, and refuses one above the second."""
MOST_BANNED_IDS = 1024
"""The longest `logit_bias` that vLLM takes."""


def refusal(what: str) -> UsageError:
    return SettingError(["sampling", "engine"], f"{{key}} vllm cannot {what}. Set it to builtin.")


def check_sampling(settings: Sampling, key: str = "sampling") -> None:
    if isinstance(settings, EvalSampling) and settings.num_beams > 1:
        raise refusal(f"do beam search, which {key}.num_beams asks for")
    if 0 < settings.temperature < LEAST_TEMPERATURE:
        raise refusal(f"sample with {key}.temperature between 0, which is greedy, and {LEAST_TEMPERATURE}")
    if settings.temperature > MOST_TEMPERATURE:
        raise refusal(f"sample with {key}.temperature above {MOST_TEMPERATURE}")


def check_model(model_config: Any, n_tokens: int) -> None:
    """`n_tokens` is the tokenizer's size."""
    name = model_config.name_or_path or model_config.model_type
    if model_config.is_encoder_decoder:
        raise refusal(f"sample from an encoder-decoder model, as {name} is")
    if (extra := getattr(model_config.get_text_config(), "vocab_size", 0) - n_tokens) > MOST_BANNED_IDS:
        raise refusal(f"ban over {MOST_BANNED_IDS} ids, and {name} has {extra} that its tokenizer lacks")
