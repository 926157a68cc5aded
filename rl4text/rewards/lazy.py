"""A reward as a recipe: what crosses to a worker is how to build it."""

import contextlib
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from rl4text.models.tokenizer import Vocabulary
from rl4text.rewards.adapt import adapt, reward_class
from rl4text.rewards.base import Options, Reward
from rl4text.rewards.functions import name_of
from rl4text.support.environ import expand
from rl4text.support.user_code import make_portable
from rl4text.types import Completion, Sample, Score
from rl4text.workers import pickling

_built: weakref.WeakValueDictionary[bytes, Reward] = weakref.WeakValueDictionary()
"""By pickled recipe, so that equal recipes in one process share one model."""


class LazyReward(Reward):
    """Calls `factory(*args, **kwargs)` on first use, for a `Reward` or a reward function.

    It pickles only those arguments, also after it has been used.
    """

    def __init__(self, factory: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        self._factory, self._args, self._kwargs = factory, args, kwargs
        self._samples: Sequence[Sample] | None = None
        self._vocabulary: Vocabulary | None = None
        self._shared: Reward | None = None
        """What the factory built. It is held here, since `_built` keeps nothing alive."""
        self._reward: Reward | None = None
        """A copy of that, with this one's name and options."""
        if type(self) is LazyReward:
            self.name = name_of(factory)
            make_portable((factory, args, kwargs))
        if self._class is not None:
            self.needs_ground_truth = self.needs_ground_truth or self._class.needs_ground_truth

    def __call__(self, completions: Sequence[Completion]) -> list[Score]:
        return self._load()(completions)

    def prepare(self, samples: Sequence[Sample]) -> None:
        """Keeps the samples for the worker, but only if the factory is a `Reward` class that reads them."""
        super().prepare(samples)
        if self._class is not None and self._class.prepare is not Reward.prepare:
            self._samples, self._reward = samples, None

    def _learns_from_data(self) -> bool:
        return self._class is not None and not self._class.prepare.__module__.startswith("rl4text.")

    def corpus(self, completions: Sequence[Completion]) -> float | Mapping[str, float] | None:
        return self._load().corpus(completions)

    def per_token(self, completion: Completion) -> float:
        return self._load().per_token(completion)

    def with_options(self, **options: Any) -> Self:
        changed = super().with_options(**options)
        changed._reward = None
        return changed

    @property
    def _class(self) -> type[Reward] | None:
        return reward_class(self._factory)

    def _load(self) -> Reward:
        if self._reward is None:
            options = {key: vars(self)[key] for key in Options.model_fields if key in vars(self)}
            self._shared = self._build_once()
            self._reward = self._shared.with_options(**options)
            self._reward.name = self.name
            if self._vocabulary is not None:
                self._reward._bind(self._vocabulary)
        return self._reward

    def _build_once(self) -> Reward:
        recipe = None
        with contextlib.suppress(pickling.PicklingError):  # It may never need to leave this process.
            recipe = pickling.dumps((self._factory, self._args, self._kwargs, self._samples), self.name)
        reward = _built.get(recipe) if recipe else None
        if reward is None:
            reward = adapt(self._factory(*expand(list(self._args)), **expand(self._kwargs)), name=self.name)._load()
            if self._samples is not None:
                reward.prepare(self._samples)
            if recipe:
                _built[recipe] = reward
        return reward

    def _per_token(self, completion: Completion) -> Score:
        return self._load()._per_token(completion)

    def _has_per_token(self) -> bool:
        if self._class is not None and self._class.per_token is Reward.per_token:
            return False
        return self._load()._has_per_token()

    def _bind(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        if self._reward is not None:
            self._reward._bind(vocabulary)

    def __getstate__(self) -> dict[str, Any]:
        # A tokenizer is large, so it travels only with a reward that is known to read it.
        known = self._class if self._reward is None else type(self._reward)
        vocabulary = self._vocabulary if known is not None and known._bind is not Reward._bind else None
        return {**super().__getstate__(), "_reward": None, "_shared": None, "_vocabulary": vocabulary}
