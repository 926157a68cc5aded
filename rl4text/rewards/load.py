"""The one way from an id, or a function, to a `Reward`."""

import importlib
import inspect
import reprlib
from collections.abc import Callable, Mapping
from typing import Any

from rl4text.errors import UsageError, suggestion
from rl4text.rewards.adapt import adapt
from rl4text.rewards.base import Reward
from rl4text.rewards.builtin import BUILT_IN
from rl4text.rewards.conventions import Signature
from rl4text.rewards.functions import name_of
from rl4text.rewards.lazy import LazyReward
from rl4text.support.environ import expand
from rl4text.support.settings import SettingError
from rl4text.support.user_code import absolute_spec, load_object, make_portable

_READ_THEIR_OWN_SECRETS = {"judge"}


def load_reward(id: Any, /, **args: Any) -> Reward:
    """A `Reward` from a built-in's name, `file.py:name`, `package.module:name`, or the object that one could name.

    `args` go to a function at each call, and to a class when it is built. With `factory=True` the function is instead
    called once with the other `args`, on first use, and returns the reward. `${env:NAME}` in them reads a secret.
    """
    factory = args.pop("factory", False)
    if not isinstance(factory, bool):
        raise UsageError(f"A reward's factory should be true or false, not {reprlib.repr(factory)}.")
    expand(args)  # An unset variable is refused now, not in a worker.
    if isinstance(id, str) and ":" not in id:
        return _built_in(id, args)

    spec = absolute_spec(id) if isinstance(id, str) else None
    value = load_object(spec) if spec else id
    if not callable(value):
        raise UsageError(f"The reward {spec or 'given'} is {reprlib.repr(value)}, not an id, a function or a Reward.")
    name = name_of(value) if spec is None or isinstance(value, type) else spec.rpartition(":")[2]
    if factory or isinstance(value, type):
        return _lazy(value, args, name)
    reward = adapt(value, args, name=name, spec=spec)
    make_portable(reward)
    return reward


def _built_in(name: str, args: Mapping[str, Any]) -> Reward:
    if name not in BUILT_IN:
        hint = f"Name the function too: {name}:NAME." if name.endswith(".py") else suggestion(name, BUILT_IN)
        raise UsageError(f"There is no built-in reward {name}. {hint} Your own is file.py:name or package.module:name.")
    module, _, class_name = BUILT_IN[name].partition(":")
    cls = getattr(importlib.import_module(f"rl4text.rewards.builtin.{module}"), class_name)
    _check_arguments(cls, args, name)
    expanded = args if name in _READ_THEIR_OWN_SECRETS else expand(args)
    try:
        reward: Reward = cls(**expanded)
    except SettingError as error:
        raise UsageError(f"The reward {name}: {error}") from None
    if expanded == args:
        return reward
    recipe = LazyReward(cls, **args)  # It keeps the secrets out of pickles.
    recipe.name, recipe.needs_ground_truth = name, reward.needs_ground_truth
    return recipe


def _lazy(factory: Callable[..., Any], args: Mapping[str, Any], name: str) -> Reward:
    if inspect.isabstract(factory):
        raise UsageError(f"The reward {name} must define {', '.join(sorted(vars(factory)['__abstractmethods__']))}.")
    _check_arguments(factory, args, name)
    if LazyReward in getattr(factory, "__mro__", ()):
        return factory(**args)
    reward = LazyReward(factory, **args)
    reward.name = name
    return reward


def _check_arguments(factory: Callable[..., Any], args: Mapping[str, Any], name: str) -> None:
    signature = Signature.of(factory)
    signature.refuse_unknown(args, name)
    if missing := [key for key in signature.required if key not in args]:
        raise UsageError(f"The reward {name} needs {', '.join(missing)} in its args.")
