"""A config's `algorithm` section. An id is a set of defaults over its keys."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator, model_validator

from rl4text.errors import suggestion
from rl4text.support.settings import Count, NonNegative, Positive, Section, SettingError, Share, Whole

_POLICY_GRADIENT = {
    "clip_range": 0.2,
    "clip_range_high": None,
    "dual_clip": None,
    "kl_target": None,
    "target_kl": None,
    "ent_coef": 0.0,
    "advantage": None,
}
_CRITIC = {
    **_POLICY_GRADIENT,
    "kl_coef": 0.05,
    "max_grad_norm": 0.5,
    "gamma": 1.0,
    "gae_lambda": 0.95,
    "vf_coef": 0.5,
    "clip_range_vf": None,
    "normalize_advantage": True,
}
_GROUPS = {
    **_POLICY_GRADIENT,
    "learning_rate": 1e-6,
    "kl_coef": 0.0,
    "loss_aggregation": "sequence",
    "group_size": 8,
    "scale_rewards": "group",
    "scale_epsilon": 1e-4,
    "mask_unfinished": False,
    "filter_metric": None,
    "filter_rounds": 10,
    "overlong_buffer": 0,
}

RECIPES: dict[str, dict[str, Any]] = {
    "ppo": _CRITIC,
    "a2c": {**_CRITIC, "clip_range": None, "normalize_advantage": False},
    "nlpo": {**_CRITIC, "top_mask": 0.9, "min_tokens_to_keep": 100, "target_update_iterations": 5},
    "grpo": _GROUPS,
    "dr_grpo": {**_GROUPS, "scale_rewards": "none", "loss_aggregation": "constant"},
    "dapo": {
        **_GROUPS,
        "loss_aggregation": "token",
        "clip_range_high": 0.28,
        "filter_metric": "reward",
        "overlong_buffer": "auto",
    },
    "gspo": {**_GROUPS, "clip_range": 3e-4, "clip_range_high": 4e-4},
    "rloo": {**_GROUPS, "scale_rewards": "none"},
    "sft": {},
}
"""Each id's defaults. A key that is not here applies only if it is one of `_EVERYWHERE`."""

_EVERYWHERE = (
    *("id", "learning_rate", "adam_betas", "adam_eps", "weight_decay", "lr_schedule", "warmup", "min_lr_ratio"),
    *("n_epochs", "minibatch_size", "micro_batch_size", "loss_aggregation", "max_grad_norm", "loss"),
)
_SEVERAL_UPDATES = ("ppo", "nlpo", "dapo", "gspo")
"""Their clips act only from the second update, so by default an iteration is four."""

_COUNTS_TOKENS = {"batch_size": "algorithm.minibatch_size", "n_steps": "env.n_envs"}


def _scale(value: Any) -> Any:
    return {True: "group", False: "none", None: "none"}[value] if value is None or isinstance(value, bool) else value


def _function(value: Any) -> Any:
    if value is None or isinstance(value, str) or callable(value):
        return value
    raise ValueError(f"should be a function or file.py:function, not {value!r}")


class Algorithm(Section):
    """docs/algorithms.md explains each key. Sizes count completions."""

    id: str = "ppo"

    learning_rate: NonNegative = 1e-5
    adam_betas: tuple[Annotated[Share, Field(lt=1)], Annotated[Share, Field(lt=1)]] = (0.9, 0.999)
    adam_eps: Positive = 1e-8
    weight_decay: NonNegative = 0.0
    lr_schedule: Literal["constant", "linear", "cosine"] = "constant"
    warmup: NonNegative = 0
    min_lr_ratio: Share = 0.0
    max_grad_norm: Positive | None = 1.0

    n_epochs: Count = 1
    minibatch_size: Count | None = None
    micro_batch_size: Count | None = None

    loss_aggregation: Literal["token", "sequence", "constant"] = "token"
    clip_range: Positive | None = None
    clip_range_high: Positive | None = None
    dual_clip: Annotated[Positive, Field(gt=1)] | None = None
    kl_coef: NonNegative = 0.0
    kl_target: Positive | None = None
    target_kl: Positive | None = None
    ent_coef: NonNegative = 0.0

    gamma: Share = 1.0
    gae_lambda: Share = 0.95
    vf_coef: NonNegative = 0.5
    clip_range_vf: Positive | None = None
    normalize_advantage: bool = False

    group_size: Count = 1
    scale_rewards: Annotated[Literal["group", "batch", "none"], BeforeValidator(_scale)] = "none"
    scale_epsilon: NonNegative = 1e-4
    mask_unfinished: bool = False
    filter_metric: str | None = None
    filter_rounds: Count = 10
    overlong_buffer: Whole | Literal["auto"] | None = 0
    """Tokens. `auto` is a fifth of the episode's limit."""

    top_mask: int | float | None = None
    min_tokens_to_keep: Count = 1
    target_update_iterations: Count = 5

    advantage: Annotated[Any, BeforeValidator(_function)] = None
    loss: Annotated[Any, BeforeValidator(_function)] = None

    @model_validator(mode="before")
    @classmethod
    def _with_defaults(cls, given: Any) -> Any:
        given = {"id": given} if isinstance(given, str) else given
        if not isinstance(given, Mapping):
            return given
        id = str(given.get("id", "ppo")).lower()
        if id not in RECIPES:
            raise SettingError(["id"], f"unknown {{key}} {given['id']}. {suggestion(id, RECIPES)}")
        for key in given:
            if key in _COUNTS_TOKENS:
                problem = f"means tokens to some and sequences to others. Use {_COUNTS_TOKENS[key]}, in completions."
                raise SettingError([key], f"{{key}} {problem}")
            if key in cls.model_fields and key not in _EVERYWHERE and key not in RECIPES[id]:
                owners = ", ".join(other for other, recipe in RECIPES.items() if key in recipe)
                raise SettingError([key], f"{{key}} does not apply to {id}, only to {owners}.")
        return {**RECIPES[id], **given, "id": id}

    @field_validator("top_mask", mode="before")
    @classmethod
    def _share_or_count(cls, value: Any) -> Any:
        if (type(value) is int and value >= 1) or (type(value) is float and 0 < value <= 1):
            return value
        raise ValueError(f"should be a share of the probability (top-p) or a number of tokens (top-k), not {value!r}")

    @model_validator(mode="after")
    def _consistent(self) -> "Algorithm":
        if self.has_groups and self.group_size < 2:
            raise SettingError(["group_size"], "{key} must be at least 2: a completion is compared with its group.")
        if self.kl_target is not None and self.kl_coef == 0:
            raise SettingError(["kl_target"], "{key} scales kl_coef, which must then start above 0.")
        return self

    @property
    def has_critic(self) -> bool:
        return "vf_coef" in RECIPES[self.id]

    @property
    def has_groups(self) -> bool:
        return "group_size" in RECIPES[self.id]

    @property
    def kl_in_loss(self) -> bool:
        """Elsewhere the KL penalty is taken off the rewards."""
        return self.has_groups and self.id != "rloo"

    @property
    def ratio(self) -> Literal["token", "mean", "sum"]:
        """One ratio a token, or one a sequence from the mean or the sum of its log-ratios."""
        return "mean" if self.id == "gspo" else "sum" if self.id == "rloo" else "token"

    def rows_in_minibatch(self, n_episodes: int) -> int:
        default = math.ceil(n_episodes / 4) if self.id in _SEVERAL_UPDATES else n_episodes
        return min(self.minibatch_size or default, n_episodes)

    def overlong_tokens(self, max_episode_length: int) -> int:
        return max_episode_length // 5 if self.overlong_buffer == "auto" else self.overlong_buffer or 0

    def check_sizes(self, n_episodes: int, max_episode_length: int) -> None:
        if n_episodes % self.group_size:
            problem = f"({self.group_size}) must divide n_envs, the {n_episodes} episodes of an iteration."
            raise SettingError(["algorithm", "group_size"], f"{{key}} {problem}")
        if self.overlong_tokens(max_episode_length) > max_episode_length:
            problem = f"({self.overlong_buffer}) is longer than max_episode_length ({max_episode_length})."
            raise SettingError(["algorithm", "overlong_buffer"], f"{{key}} {problem}")

    def applicable(self) -> dict[str, Any]:
        """The keys that apply, from which these settings can be made again."""
        return {key: value for key, value in self if key in _EVERYWHERE or key in RECIPES[self.id]}
