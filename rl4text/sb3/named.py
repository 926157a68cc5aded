"""The trainer under the names that users know. Any of them takes another `id`, as in `GRPO(..., id="dapo")`."""

from rl4text.algorithms.base import Algorithm
from rl4text.algorithms.registry import BUILT_IN
from rl4text.sb3.trainer import Trainer


class PPO(Trainer):
    """Proximal policy optimisation, with a critic and a KL penalty against the model that training began with."""

    _default_id = "ppo"


class A2C(Trainer):
    """Advantage actor-critic: one unclipped update an iteration."""

    _default_id = "a2c"


class NLPO(Trainer):
    """PPO that samples only from the tokens that a delayed copy of the policy finds likely."""

    _default_id = "nlpo"


class GRPO(Trainer):
    """Compares `group_size` completions of each prompt, and needs no critic. It also runs GRPO's variants."""

    _default_id = "grpo"


def trainer_class(algorithm: Algorithm) -> type[Trainer]:
    """Returns the trainer class for the algorithm, or for the one that it derives from."""
    named = (cls for cls in (A2C, NLPO, PPO, GRPO) if isinstance(algorithm, BUILT_IN[cls._default_id]))
    return next(named, Trainer)
