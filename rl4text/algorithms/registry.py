"""Builds the algorithm that a config's `algorithm` names. This is the only place that reads an id."""

from collections.abc import Mapping
from typing import Any

from rl4text.algorithms.a2c import A2CAlgorithm
from rl4text.algorithms.base import Algorithm
from rl4text.algorithms.cispo import CISPOAlgorithm
from rl4text.algorithms.dapo import DAPOAlgorithm
from rl4text.algorithms.distill import DistillAlgorithm
from rl4text.algorithms.dpo import DPOAlgorithm
from rl4text.algorithms.dr_grpo import DrGRPOAlgorithm
from rl4text.algorithms.gdpo import GDPOAlgorithm
from rl4text.algorithms.grpo import GRPOAlgorithm
from rl4text.algorithms.gspo import GSPOAlgorithm
from rl4text.algorithms.nlpo import NLPOAlgorithm
from rl4text.algorithms.ppo import PPOAlgorithm
from rl4text.algorithms.reward_model import RewardModelAlgorithm
from rl4text.algorithms.rloo import RLOOAlgorithm
from rl4text.algorithms.sapo import SAPOAlgorithm
from rl4text.algorithms.sft import SFTAlgorithm
from rl4text.errors import UsageError, suggestion
from rl4text.support.settings import SettingError
from rl4text.support.user_code import load_object

_CLASSES: list[type[Algorithm]] = [
    PPOAlgorithm,
    A2CAlgorithm,
    NLPOAlgorithm,
    GRPOAlgorithm,
    DrGRPOAlgorithm,
    DAPOAlgorithm,
    GSPOAlgorithm,
    RLOOAlgorithm,
    SFTAlgorithm,
    CISPOAlgorithm,
    SAPOAlgorithm,
    GDPOAlgorithm,
    DPOAlgorithm,
    RewardModelAlgorithm,
    DistillAlgorithm,
]
BUILT_IN = {cls.model_fields["id"].default: cls for cls in _CLASSES}
DEFAULT_ID = "ppo"

_COUNTS_TOKENS = {"batch_size": "algorithm.minibatch_size", "n_steps": "env.n_envs"}
_TRL_NAMES = {
    "beta": "algorithm.kl_coef",
    "epsilon": "algorithm.clip_range",
    "epsilon_high": "algorithm.clip_range_high",
    "loss_type": "algorithm.id",
    "num_generations": "algorithm.group_size",
    "num_iterations": "algorithm.n_epochs",
    "num_ppo_epochs": "algorithm.n_epochs",
    "mask_truncated_completions": "algorithm.mask_unfinished",
    "lr_scheduler_type": "algorithm.lr_schedule",
    "per_device_train_batch_size": "algorithm.micro_batch_size",
    "max_completion_length": "env.max_episode_length",
    "max_prompt_length": "env.max_prompt_length",
    "temperature": "sampling.temperature",
    "max_steps": "run.iterations",
    "num_train_epochs": "run.epochs",
}


def load_algorithm(given: Any) -> Algorithm:
    """Builds an algorithm from a mapping, id, class or instance. An error's key is relative to the section."""
    keys = {"id": given} if isinstance(given, str | type | Algorithm) else given
    if not isinstance(keys, Mapping):
        raise SettingError([], f"{{key}} should be keys and values, not {given!r}.")
    id = keys.get("id", DEFAULT_ID)
    if isinstance(made := id, Algorithm):
        id = type(made) if made.id in BUILT_IN and type(made) not in _CLASSES else made.id  # The id was inherited.
        if len(keys) == 1:
            return made.model_copy(update={"id": id})
        keys = {**made.as_keys(), **keys}
    cls = class_of(id)
    for key in keys.keys() - cls.key_names():
        if key in _COUNTS_TOKENS:
            problem = f"means tokens to some and sequences to others. Use {_COUNTS_TOKENS[key]}, in completions."
            raise SettingError([key], f"{{key}} {problem}")
        ours = _TRL_NAMES.get(key, "")
        if ours and (not ours.startswith("algorithm.") or ours.removeprefix("algorithm.") in cls.key_names()):
            raise SettingError(
                [key], f"{{key}} does not apply to {getattr(id, '__name__', id)}. For TRL's {key}, set {ours}."
            )
        if owners := [other for other, rival in BUILT_IN.items() if key in rival.key_names()]:
            name = getattr(id, "__name__", id)
            raise SettingError([key], f"{{key}} does not apply to {name}, only to {', '.join(owners)}.")
    return cls.parse({**keys, "id": cls.model_fields["id"].default if cls in _CLASSES else id})


def class_of(id: Any) -> type[Algorithm]:
    if isinstance(id, str) and ":" in id:
        try:
            id = load_object(id)
        except UsageError as error:
            raise SettingError(["id"], f"{{key}}: {error}") from None
    elif not callable(id):
        if str(id).lower() not in BUILT_IN:
            raise SettingError(["id"], f"unknown {{key}} {id}. {suggestion(id, BUILT_IN)}")
        return BUILT_IN[str(id).lower()]
    if not (isinstance(id, type) and issubclass(id, Algorithm)):
        bases = "rl4text.algorithms.GRPOAlgorithm or PPOAlgorithm"
        raise SettingError(["id"], f"{{key}} should be a subclass of {bases}, not {id!r}.")
    return id


def nearest_built_in(algorithm: Algorithm) -> str:
    """Returns the id of the algorithm's class, or of the built-in class that it derives from."""
    ids = (id for base in type(algorithm).__mro__ for id, cls in BUILT_IN.items() if cls is base)
    return next(ids, "sft")
