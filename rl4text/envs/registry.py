"""From what `env.id` names to something that makes the environment."""

import functools
import inspect
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from rl4text.envs.text_gen import TextGenEnv
from rl4text.envs.textarena import TEXTARENA, TextArenaGame
from rl4text.errors import UsageError
from rl4text.support.user_code import load_object, make_portable


def find_env(id: Any) -> Any:
    """Returns a class, a function or an `EnvSpec`, any of which a worker can use without Gymnasium's registry."""
    found = _named(id) if isinstance(id, str) else id
    if isinstance(found, Mapping) and found:  # TRL's factories, by the name with which a row chooses one.
        return {name: find_env(factory) for name, factory in found.items()}
    if isinstance(found, gymnasium.Env):
        name = type(found.unwrapped).__name__
        raise UsageError(f"Episodes cannot share one {name}. Give its class, or a function that makes one.")
    is_other_class = isinstance(found, type) and not (issubclass(found, gymnasium.Env) or hasattr(found, "reset"))
    if is_other_class or not (callable(found) or isinstance(found, EnvSpec)):
        kinds = "a subclass of rl4text.TextGenEnv or gymnasium.Env, or a class with a reset method as for TRL"
        raise UsageError(f"An environment should be {kinds}, not {found!r}.")
    make_portable(found)
    return found


def is_game(found: Any) -> bool:
    return not (isinstance(found, type) and issubclass(found, TextGenEnv))


def is_for_trl(found: Any, *, has_data: bool) -> bool:
    """Returns whether it is a factory for TRL. A function that does not say what it returns is one if there is data."""
    if isinstance(found, Mapping):
        if not has_data:
            raise UsageError("With a dict of factories in env.id, data.train is required, with a column environment.")
        return True
    while isinstance(found, functools.partial):
        found = found.func
    if inspect.isfunction(found):
        made = inspect.get_annotations(found).get("return")
        found = found.__globals__.get(made) if isinstance(made, str) else made
        if not isinstance(found, type):
            return has_data
    return isinstance(found, type) and not issubclass(found, gymnasium.Env)


def game_maker(found: Any, args: Mapping[str, Any]) -> Any:
    """Returns what makes the environment with `args`, or refuses those if they do not fit. A dict gives a dict."""
    if isinstance(found, Mapping):
        return {name: game_maker(factory, args) for name, factory in found.items()}
    is_spec = isinstance(found, EnvSpec)
    function, given = (found.entry_point, {**found.kwargs, **args}) if is_spec else (found, args)
    try:
        inspect.signature(function).bind(**given)
    except TypeError as error:
        raise UsageError(f"{found.id if is_spec else getattr(found, '__name__', found)} {_verb(error)}.") from None
    if is_spec:  # The checker wants each action within the space, which a model's text need not be.
        return functools.partial(gymnasium.make, found, disable_env_checker=True, **args)
    return functools.partial(found, **args)


def _verb(error: TypeError) -> str:
    return f"is {error}" if str(error).startswith("missing") else str(error)


def _named(id: str) -> Any:
    if id.startswith(TEXTARENA):
        return functools.partial(TextArenaGame, id.removeprefix(TEXTARENA))
    where, _, name = id.rpartition(":")
    if name.endswith(".py") or (where and all(part.isidentifier() for part in name.split("."))):
        return load_object(id)
    if where:
        load_object(f"{where}:__name__")  # It registers its environments as it is imported.
    try:
        spec = gymnasium.spec(name)
    except gymnasium.error.Error as error:
        advice = "Name a class as file.py:Class, or the file or module that registers the id, as in file.py:Name-v0."
        raise UsageError(f"{error} {advice}") from None
    make = load_object(spec.entry_point) if isinstance(spec.entry_point, str) else spec.entry_point
    return replace(spec, entry_point=make) if is_game(make) else make
