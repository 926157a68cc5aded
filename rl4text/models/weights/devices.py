"""Which device a model goes to, and in which precision it computes there."""

import torch

from rl4text.models.settings import ModelSettings
from rl4text.support.environ import own_gpu
from rl4text.support.settings import SettingError


def choose_device(name: str) -> torch.device:
    """`auto` and `cuda` are the GPU of this rank, also in its workers."""
    if name in ("auto", "cuda") and torch.cuda.is_available():
        index = own_gpu(torch.cuda.device_count())
        name = "cuda" if index is None else f"cuda:{index}"
    try:
        device = torch.device("cpu" if name == "auto" else name)
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise SettingError(["model", "device"], f"{{key}} {name!r} cannot be used here: {error}") from None
    if device.type == "cuda":  # cuDNN's attention builds a graph for each new shape, and most of our passes have one.
        torch.backends.cuda.enable_cudnn_sdp(False)
    return device


def product_dtype(settings: ModelSettings, device: torch.device) -> torch.dtype:
    half = settings.precision == "bfloat16" or (settings.precision == "auto" and _has_bfloat16(device))
    return torch.bfloat16 if half else torch.float32


def _has_bfloat16(device: torch.device) -> bool:
    """Without instructions for it, bfloat16 is several times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
