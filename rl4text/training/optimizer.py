"""The policy's optimiser."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch

from rl4text.algorithms.base import Algorithm
from rl4text.errors import UsageError
from rl4text.models.model import Policy
from rl4text.support.environ import expand
from rl4text.support.settings import SettingError
from rl4text.support.user_code import load_object

_KEY = "algorithm", "optimizer"


def class_and_arguments(algorithm: Algorithm) -> tuple[Any, dict[str, Any]]:
    """From `algorithm.optimizer`. It gets `weight_decay` if it takes one, and Adam's two keys if the user gave them."""
    adam = {"betas": ("adam_betas", algorithm.adam_betas), "eps": ("adam_eps", algorithm.adam_eps)}
    if (given := algorithm.optimizer) is None:
        return torch.optim.AdamW, {"weight_decay": algorithm.weight_decay} | {n: v for n, (_, v) in adam.items()}
    found, defaults = load_object(given.id) if isinstance(given.id, str) else given.id, type(algorithm).model_fields
    if not callable(found):
        raise SettingError(_KEY, f"{{key}} should be an optimiser's class, such as torch.optim:SGD, not {found!r}.")
    if "lr" in given.args:
        raise SettingError([*_KEY, "args", "lr"], "{key} would be overwritten. Set algorithm.learning_rate instead.")
    arguments = {name: value for name, (key, value) in adam.items() if value != defaults[key].default}
    if algorithm.weight_decay or "weight_decay" in inspect.signature(found).parameters:
        arguments["weight_decay"] = algorithm.weight_decay
    return found, arguments | expand(given.args)


def make_optimizer(policy: Policy, cls: Any, rate: float, arguments: Mapping[str, Any]) -> torch.optim.Optimizer:
    if not any(weight.requires_grad for weight in policy.lm.parameters()):
        remedy = "Call requires_grad_(True) on the part to train, or set model.lora."
        raise UsageError(f"Every weight of this {policy.lm.name} is frozen, so it cannot learn. {remedy}")
    defaults = {"weight_decay": 0.0, "fused": True} if cls is torch.optim.AdamW else {}
    trained = [weight for weight in policy.parameters() if weight.requires_grad]
    try:
        return cls(trained, **{"lr": rate, **defaults, **arguments})
    except (TypeError, ValueError) as error:
        raise SettingError(_KEY, f"{{key}} cannot be made for these weights from its arguments: {error}") from None
