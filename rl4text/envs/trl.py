"""Classes written for TRL's `environment_factory`."""

import inspect
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle
import gymnasium

from rl4text.envs.adapter import Adapter
from rl4text.errors import UsageError
from rl4text.rewards import trl
from rl4text.rewards.conventions import Signature
from rl4text.support import event_loop
from rl4text.support.settings import listed

_LARGEST_ATTRIBUTE = 2**20
"""Rewards do not get an attribute of more bytes than this, which is a data set or a model and no episode's result."""


class TrlEnv(Adapter):
    """Plays the instance that `factory` makes. Its public methods are tools, and `get_reward` pays at the end."""

    def __init__(self, *, factory: Callable[[], Any], tools: Sequence[Any] = (), **kwargs: Any) -> None:
        self._instance = factory()
        if isinstance(self._instance, gymnasium.Env):
            raise UsageError("data does not apply to a game, which brings its own prompts.")
        names = [name for name, _ in inspect.getmembers(type(self._instance), inspect.isfunction)]
        if "reset" not in names:
            raise UsageError(f"An environment needs a reset method, and {self._instance!r:.200} has none.")
        self._pays = "get_reward" in names
        self._left_out: set[str] = set()
        own = [name for name in names if name not in ("reset", "get_reward") and not name.startswith("_")]
        super().__init__(tools=[*listed(tools), *(getattr(self._instance, name) for name in own)], **kwargs)

    def begin_episode(self) -> None:
        signature, sample = Signature.of(self._instance.reset), self.sample
        columns = trl.columns(trl.column_names([sample]), [sample], bool(sample.images))
        row = {"prompt": sample.prompt} | {name: values[0] for name, values in columns.items()}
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
        pickled = {name: self._pickled(name, value) for name, value in attributes.items()}
        self.state |= {name: x for name, x in attributes.items() if isinstance(x, numbers.Real) and name[0] != "_"}
        kept = {name: data for name, data in pickled.items() if data is not None}
        self.state[trl.ENVIRONMENT] = trl.SavedInstance(type(self._instance), kept)

    def _pickled(self, name: str, value: Any) -> bytes | None:
        if name not in self._left_out:
            try:
                if len(data := cloudpickle.dumps(value)) <= _LARGEST_ATTRIBUTE:
                    return data
                self._left_out.add(name)
            except Exception:  # It is a connection, or the like.
                return None
        return None

    async def _answer_turn(self, *, threads: bool) -> float:
        reward = await super()._answer_turn(threads=threads)
        if not (self._over and self._pays):
            return reward
        paid = await event_loop.call_user(self._instance.get_reward)
        if not (paid is None or hasattr(paid, "__float__")) or math.isinf(paid or 0):
            raise UsageError(f"{type(self._instance).__name__}.get_reward should return a finite number, not {paid!r}.")
        return reward if paid is None or math.isnan(paid) else reward + float(paid)


def _attributes_of(instance: Any) -> dict[str, Any]:
    """Returns the instance's own attributes, with those in slots."""
    state: Any = object.__getstate__(instance)
    return {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else state or {}
