"""Classes written for TRL's `environment_factory`."""

import inspect
import io
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import cloudpickle
import gymnasium

from rl4text.data.encoding.images import named
from rl4text.envs.adapter import Adapter
from rl4text.envs.tools import Toolbox
from rl4text.errors import UsageError, suggestion
from rl4text.rewards import trl
from rl4text.rewards.conventions import Signature
from rl4text.support import event_loop
from rl4text.support.settings import listed

_LARGEST_ATTRIBUTE = 2**20
"""Rewards do not get an attribute of more bytes than this, which is a data set or a model and no episode's result."""
_CHOICE = "environment"
"""With a dict of factories, this column names a row's."""


class TrlEnv(Adapter):
    """Plays the instance that `factory` makes. Its public methods are tools, and `get_reward` pays at the end.

    With a dict of factories, each episode plays the instance that its row names, and is shown only that one's tools.
    """

    def __init__(
        self, *, factory: Callable[[], Any] | Mapping[str, Callable[[], Any]], tools: Sequence[Any] = (), **kwargs: Any
    ) -> None:
        factories: Mapping[Any, Callable[[], Any]] = factory if isinstance(factory, Mapping) else {None: factory}
        self._instances = {name: make() for name, make in factories.items()}
        self._instance = next(iter(self._instances.values()))
        self._own_tools = {name: Toolbox(_tools_of(one), 1) for name, one in self._instances.items()}
        every = {name: tool for own in self._own_tools.values() for name, tool in own.tools.items()}
        super().__init__(tools=[*listed(tools), *every.values()], **kwargs)
        common = [tool.schema for name, tool in self._toolbox.tools.items() if name not in every]
        self._encoders = {
            name: self._encoder.with_options({"tools": [*common, *own.schemas] or None})
            for name, own in self._own_tools.items()
            if name is not None
        }

    def _choose_instance(self, name: Any) -> None:
        """Makes the instance of that name the episode's, with its tools."""
        if name not in self._instances:
            problem = f"The column {_CHOICE} of {named(self.sample)} should name one of env.id's factories"
            raise UsageError(f"{problem}, and is {name!r}. {suggestion(str(name), list(map(str, self._instances)))}")
        self._instance, self._encoder = self._instances[name], self._encoders[name]
        self._toolbox.tools |= self._own_tools[name].tools
        self._encoded.clear()

    def begin_episode(self) -> None:
        sample = self.sample
        columns = trl.columns(trl.column_names([sample]), [sample], bool(sample.images))
        row = {"prompt": sample.prompt} | {name: values[0] for name, values in columns.items()}
        if None not in self._instances:
            self._choose_instance(row.pop(_CHOICE, None))
        signature = Signature.of(self._instance.reset)
        name = f"{type(self._instance).__name__}.reset"
        for key in set(signature.required) - row.keys():
            raise UsageError(f"{name} needs {key}, which is not a column of the data. It has: {', '.join(row)}.")
        given = {key: value for key, value in row.items() if signature.takes_kwargs or key in signature.names}
        observation = event_loop.run_inline(event_loop.call_user(lambda: self._instance.reset(**given)))
        if not isinstance(observation, str | list | None):
            advice = "If it is a game with a step method, make it a subclass of gymnasium.Env."
            raise UsageError(f"{name} should return a string or None, not {observation!r:.200}. {advice}")
        self._add_to_prompt(observation or "")

    def end_episode(self) -> None:
        """Saves the instance for rewards, as it is reset for another episode before this one is scored."""
        attributes = _attributes_of(self._instance)
        pickled = {name: _pickled(value) for name, value in attributes.items()}
        self.state |= {name: x for name, x in attributes.items() if isinstance(x, numbers.Real) and name[0] != "_"}
        kept = {name: data for name, data in pickled.items() if data is not None}
        self.state[trl.ENVIRONMENT] = trl.SavedInstance(type(self._instance), kept)

    async def _answer_turn(self, *, threads: bool) -> float:
        reward = await super()._answer_turn(threads=threads)
        if not (self._over and "get_reward" in _methods_of(self._instance)):
            return reward
        paid = await event_loop.call_user(self._instance.get_reward)
        if not (paid is None or hasattr(paid, "__float__")) or math.isinf(paid or 0):
            raise UsageError(f"{type(self._instance).__name__}.get_reward should return a finite number, not {paid!r}.")
        return reward if paid is None or math.isnan(paid) else reward + float(paid)


def _methods_of(instance: Any) -> list[str]:
    return [name for name, _ in inspect.getmembers(type(instance), inspect.isfunction)]


def _tools_of(instance: Any) -> list[Callable[..., Any]]:
    if isinstance(instance, gymnasium.Env):
        raise UsageError("data does not apply to a game, which brings its own prompts.")
    if "reset" not in (names := _methods_of(instance)):
        raise UsageError(f"An environment needs a reset method, and {instance!r:.200} has none.")
    return [getattr(instance, name) for name in names if name not in ("reset", "get_reward") and name[0] != "_"]


class _SmallFile(io.BytesIO):
    """Stops a pickler as soon as it has written too much."""

    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > _LARGEST_ATTRIBUTE:
            raise OverflowError
        return super().write(data)


def _pickled(value: Any) -> bytes | None:
    try:
        cloudpickle.dump(value, file := _SmallFile())
    except Exception:  # It is too large, or a connection or the like.
        return None
    return file.getvalue()


def _attributes_of(instance: Any) -> dict[str, Any]:
    """Returns the instance's own attributes, with those in slots."""
    state: Any = object.__getstate__(instance)
    return {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else state or {}
