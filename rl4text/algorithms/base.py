"""The base class of all algorithms."""

from __future__ import annotations

import copy
import inspect
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from types import FunctionType
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import BeforeValidator, Field, PrivateAttr

from rl4text.data.settings import Form
from rl4text.errors import UsageError
from rl4text.sampling.vllm.limits import refusal
from rl4text.support.settings import Count, IdAndArgs, NonNegative, Positive, Section, Share
from rl4text.support.user_code import load_object
from rl4text.types import Sample, Score

if TYPE_CHECKING:
    from torch import Tensor

    from rl4text.data.encoding.stored import StoredEncoder, StoredRow
    from rl4text.envs.turns import Task
    from rl4text.models.model import Model, Models, Policy
    from rl4text.models.rollouts import Rollouts
    from rl4text.sampling.sampler import TopMask

Aggregate = Literal["token", "sequence", "prompt", "constant"]

_WIDTH_OF_7B, _MOST_FOR_WIDTH = 4096, 10
"""An Adam step changes a layer's output in proportion to its width, so a narrower model takes a higher rate."""

_BUILT_IN_METRICS = (
    "step",
    "kl",
    "kl_coef",
    "approx_kl",
    "entropy",
    "loss",
    "value_loss",
    "grad_norm",
    "learning_rate",
)
_BUILT_IN_GROUPS = (
    "reward",
    "rewards",
    "counts",
    "length",
    "time",
    "eval",
    "filter",
    "turns",
    "segments",
    "tools",
    "sampler",
    "sources",
)


def _function(value: Any) -> Any:
    if value is None or isinstance(value, str) or callable(value):
        return value
    raise ValueError(f"should be a function or file.py:function, not {value!r}")


OwnFunction = Annotated[Any, BeforeValidator(_function)]


class Algorithm(Section):
    """An algorithm's fields are the keys of a config's `algorithm` (see docs/algorithms.md).

    Sizes count completions. The loop calls the methods in the order in which they are defined.
    """

    id: Any
    learning_rate: NonNegative = 1e-5
    adam_betas: tuple[Annotated[Share, Field(lt=1)], Annotated[Share, Field(lt=1)]] = (0.9, 0.999)
    adam_eps: Positive = 1e-8
    weight_decay: NonNegative = 0.0
    optimizer: IdAndArgs | None = None
    lr_schedule: Literal["constant", "linear", "cosine"] = "constant"
    warmup: NonNegative = 0.0
    min_lr_ratio: Share = 0.0
    max_grad_norm: Positive | None = 1.0
    n_epochs: Annotated[Count, Field(le=1000)] = 1
    minibatch_size: Count | None = None
    micro_batch_size: Count | None = None
    loss_aggregation: Aggregate = "token"
    loss: OwnFunction = None
    router_loss_coef: NonNegative = 0.0

    unused_keys: ClassVar[tuple[str, ...]] = ()
    """Inherited keys that mean nothing here, and are refused."""
    default_minibatches: ClassVar[int] = 1
    """The minibatches per iteration if `minibatch_size` is unset. Clipping acts only from the second."""
    rate_follows_width: ClassVar[bool] = False
    """Whether the default learning rate is that of a 7B model, and higher for a narrower one."""
    adapter_rate_factor: ClassVar[int] = 10
    """An adapter's default rate is this many times that of full fine-tuning, as LoRA moves a model less."""
    has_critic: ClassVar[bool] = False
    is_sampled: ClassVar[bool] = True
    """False if the algorithm learns from stored text, which `stored_rows` gives."""
    learns_from: ClassVar[Form] = "prompts"
    needs_rewards: ClassVar[bool] = True
    """If false, the algorithm is evaluated by its own loss, which `held_out_scores` gives."""
    evaluates_policy_alone: ClassVar[bool] = True
    """False if evaluation needs the frozen models or the scalar head."""
    writes_text: ClassVar[bool] = True
    """False if the trained model is not a language model."""

    _logged: list[tuple[str, Any, int]] = PrivateAttr(default_factory=list)
    _state: dict[str, Any] | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        for key in vars(cls).get("__annotations__", ()):
            if isinstance(inspect.getattr_static(cls.__mro__[1], key, None), property | FunctionType):
                raise UsageError(f"{cls.__name__} cannot have the key {key}, as its base class has such a method.")
        super().__init_subclass__(**kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_") or self._state is not None:
            raise UsageError(
                f"{type(self).__name__} cannot set self.{name}, which a checkpoint would lose. "
                f"During an update, use self.state[{name.lstrip('_')!r}]."
            )
        super().__setattr__(name, value)

    @property
    def state(self) -> dict[str, Any]:
        """The numbers, texts, lists and dicts that the algorithm keeps across iterations and in checkpoints."""
        if self._state is None:
            raise UsageError("self.state exists only during an update. Use self.state.get or setdefault there.")
        return self._state

    # Before training.

    @classmethod
    def key_names(cls) -> list[str]:
        return [key for key in cls.model_fields if key not in cls.unused_keys]

    def as_keys(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in self.key_names()}

    @property
    def display_name(self) -> str:
        return self.id.rpartition(":")[2] if isinstance(self.id, str) else self.id.__name__

    @property
    def rows_per_prompt(self) -> int:
        return 1

    @property
    def group_filter(self) -> tuple[str | None, int]:
        """The metric that must vary in a group for it to be trained on, and the most sampling rounds to try."""
        return None, 1

    @property
    def iterations_ahead(self) -> int:
        """The number of iterations by which sampling runs ahead of training."""
        return 0

    @property
    def n_top_tokens(self) -> int:
        """How many of the likeliest tokens the sampler must report at each position."""
        return 0

    def rows_in_minibatch(self, n_episodes: int) -> int:
        return min(self.minibatch_size or math.ceil(n_episodes / self.default_minibatches), n_episodes)

    def default_learning_rate(self, model_config: Any, *, has_adapter: bool) -> float:
        """Returns the rate for a run that sets none. A default in the user's own class is never scaled."""
        owner = next(cls for cls in type(self).__mro__ if "learning_rate" in inspect.get_annotations(cls))
        if not owner.__module__.startswith("rl4text.algorithms."):
            return self.learning_rate
        width = getattr(model_config.get_text_config(), "hidden_size", None) if self.rate_follows_width else None
        factor = min(max(_WIDTH_OF_7B / (width or _WIDTH_OF_7B), 1), _MOST_FOR_WIDTH)
        return float(f"{self.learning_rate * factor * (self.adapter_rate_factor if has_adapter else 1):.2g}")

    def check_sizes(self, n_episodes: int, max_episode_length: int) -> None:
        """Refuses settings that do not fit the environment's sizes."""

    def check_model(self, model_config: Any, tokenizer: Any, limits: tuple[int, int]) -> None:
        """Refuses a model that the algorithm cannot train, before any weights load."""

    def check_engine(self, engine: str) -> None:
        if engine == "vllm" and type(self).sampling_mask is not Algorithm.sampling_mask:
            raise refusal(f"apply the mask of {self.display_name}, which a second model computes at each token")

    def has_answer(self, sample: Sample) -> bool:
        """Whether `stored_rows` has any rows for the sample."""
        return True

    def usable_samples(self, samples: list[Sample]) -> list[Sample]:
        return samples

    @property
    def frozen_copies(self) -> list[str]:
        """The names of the frozen copies of the policy that the algorithm needs, such as the reference."""
        return []

    def frozen_models(self, policy: Policy) -> dict[str, Model]:
        """Returns every model that the algorithm needs besides the policy, by name."""
        return {name: policy.frozen_copy() for name in self.frozen_copies}

    # An iteration's rollouts.

    def stored_rows(self, task: Task, encoder: StoredEncoder) -> list[StoredRow]:
        raise NotImplementedError

    def sampling_mask(self, models: Models) -> TopMask | None:
        return None

    def for_iteration(self, adapted: Mapping[str, float], state: Mapping[str, Any]) -> Self:
        """Returns a copy for one update, so that an abandoned update changes nothing."""
        current = self.model_copy(update=adapted)
        current._state, current._logged[:] = copy.deepcopy(dict(state)), []
        return current

    def annotate(self, rollouts: Rollouts, models: Models) -> Rollouts:
        """Adds the columns that the loss needs to the iteration's scored rows."""
        return rollouts

    def rows_to_train(self, rollouts: Rollouts) -> Rollouts:
        return rollouts

    # The update.

    def rows_with_gradient(self, minibatch: Rollouts) -> Tensor:
        """Marks the rows (B) that need a forward pass. The others count only in the loss's denominator."""
        return minibatch.trained_BT.any(1)

    def total_loss(self, rollouts: Rollouts, models: Models) -> Tensor:
        """Returns a micro-batch's complete loss for each token (BT)."""
        raise NotImplementedError

    def has_moved_too_far(self, statistics: Mapping[str, float]) -> bool:
        """Whether to end the iteration's updates before this step, given the statistics that the step logged."""
        return False

    def adapt(self, metrics: Mapping[str, Any], models: Models) -> dict[str, float]:
        """Brings the frozen models up to date, and returns new values for the keys that adapt."""
        return {}

    # After an update.

    def held_out_scores(self, rollouts: Rollouts, models: Models) -> list[Score]:
        """Scores each row of a micro-batch, with `loss` among the extras. An evaluation reports their means."""
        raise NotImplementedError

    def save_model(self, policy: Policy, folder: Path) -> None:
        policy.save_pretrained(folder)

    # Metrics.

    def log(self, name: str, value: Tensor | float) -> None:
        """Makes `name` a metric of this iteration: the mean of all the numbers that were logged under it."""
        if not isinstance(name, str) or name in _BUILT_IN_METRICS or name.partition("/")[0] in _BUILT_IN_GROUPS:
            raise UsageError(f"{name!r} is taken by a built-in metric, or is no text. Log it as 'own/{name}'.")
        self._log(name, value)

    def _log(self, name: str, value: Tensor | float) -> None:
        numbers: Any = value.detach().float() if hasattr(value, "detach") else np.asarray(value, float)
        self._logged.append((name, numbers.sum(), math.prod(numbers.shape)))

    def take_logged(self) -> list[tuple[str, float, int]]:
        """Returns and clears the name, sum and count of each `log` call."""
        taken = [(name, float(total), count) for name, total, count in self._logged]
        self._logged.clear()
        return taken


def own_function(given: Any) -> Callable[..., Any]:
    return load_object(given) if isinstance(given, str) else given


def per_token(result: Any, rollouts: Rollouts, source: str) -> Tensor:
    """Checks an advantage's or a loss's result, and broadcasts it to BT if it has one value per row."""
    n_rows, width = rollouts.trained_BT.shape
    is_tensor = hasattr(result, "requires_grad")
    if not is_tensor or result.shape not in ((n_rows, width), (n_rows, 1), (n_rows,)):
        got = f"the shape {tuple(result.shape)}" if is_tensor else type(result).__name__
        wanted = f"a value a token, of shape {n_rows, width}, or one a row"
        raise UsageError(f"{source} should return a tensor with {wanted}, not {got}.")
    return result.float().reshape(n_rows, -1).where(rollouts.trained_BT, 0)
