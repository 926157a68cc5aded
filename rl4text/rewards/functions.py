"""Users' functions as rewards."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from rl4text.errors import UsageError, suggestion
from rl4text.rewards import trl
from rl4text.rewards.asynchronous import AsyncReward
from rl4text.rewards.base import Reward, Scope, as_score, as_scores
from rl4text.rewards.conventions import GROUND_TRUTH_PARAMETERS, TRL, TRL_HOOKS, VERIFIERS, Signature, recognise
from rl4text.support.environ import expand
from rl4text.support.user_code import load_object, make_portable
from rl4text.types import Completion, Sample, Score


def name_of(function: Any) -> str:
    """Returns the name of a function, a partial, a class or a callable object."""
    function = _unwrap(function)
    names = (getattr(function, "name", None), getattr(function, "__name__", None), type(function).__name__)
    return next(name for name in names if isinstance(name, str)).strip("<>")


def function_reward(function: Callable[..., Any], args: Mapping[str, Any], name: str, spec: str | None) -> Reward:
    """Returns `function` as a reward. With a `spec`, each process loads it from there."""
    bound = BoundFunction(function, args, name, spec or _way_round_pickling(function))
    inner = _unwrap(function)
    waits = inspect.iscoroutinefunction(inner) or inspect.iscoroutinefunction(type(inner).__call__)
    if bound.convention.takes_lists:
        return AsyncListFunction(bound) if waits else ListFunction(bound)
    return AsyncSingleFunction(bound) if waits else SingleFunction(bound)


def _unwrap(function: Any) -> Any:
    while isinstance(function, functools.partial):
        function = function.func
    return function


def _way_round_pickling(function: Callable[..., Any]) -> str | None:
    """Returns a spec for a function that cannot be copied, if it stands at the top of a file other than the script."""
    if make_portable(function) or not inspect.isfunction(function) or function.__module__ == "__main__":
        return None
    file, name = function.__globals__.get("__file__"), function.__name__
    return f"{file}:{name}" if file and function.__globals__.get(name) is function else None


class BoundFunction:
    """How to call a function: worked out once in each process, and pickled with its secrets unexpanded."""

    def __init__(self, function: Callable[..., Any], args: Mapping[str, Any], name: str, spec: str | None) -> None:
        self.function, self.args, self.name, self.spec = function, dict(args), name, spec
        self._signature = Signature.of(function)
        self._signature.refuse_unknown(args, name)
        self._given = {*args, *(function.keywords if isinstance(function, functools.partial) else ())}
        self.convention = recognise(self._signature, self._given, name)
        self.required = [key for key in self._signature.required if key not in self._given]
        named = {key: get for key, get in self.convention.if_named.items() if key in self._signature.names}
        self.getters = [(key, get) for key, get in {**self.convention.getters, **named}.items() if self.takes(key)]

    def takes(self, key: str) -> bool:
        """Whether the function is to be passed a value that is on offer as `key`."""
        takes_any = self._signature.takes_kwargs and self.convention.fills_kwargs
        return key not in self._given and (takes_any or key in self._signature.names)

    @functools.cached_property
    def call(self) -> Callable[..., Any]:
        """The function with its `args` bound, taking everything else by name."""
        function = self._by_position if self._signature.positional_only else self.function
        return functools.partial(function, **expand(self.args)) if self.args else function

    def _by_position(self, /, **values: Any) -> Any:
        first = [values.pop(key) for key in self._signature.positional_only]
        return self.function(*first, **values)

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebind, (self.spec or self.function, self.args, self.name)


def _rebind(source: str | Callable[..., Any], args: Mapping[str, Any], name: str) -> BoundFunction:
    return (
        BoundFunction(load_object(source, reread=False), args, name, source)
        if isinstance(source, str)
        else BoundFunction(source, args, name, None)
    )


class _Function(Reward):
    def __init__(self, bound: BoundFunction) -> None:
        self.bound, self.name = bound, bound.name
        self.needs_ground_truth = not GROUND_TRUTH_PARAMETERS.isdisjoint(bound.required)


class SingleFunction(_Function):
    """A function of one completion."""

    batch_size = 1

    def __call__(self, completions: Sequence[Completion]) -> list[Score]:
        return [as_score(self._invoke(completion), self) for completion in completions]

    def prepare(self, samples: Sequence[Sample]) -> None:
        super().prepare(samples)
        for key in {"answer", "info"} & {*self.bound.required} if self.bound.convention is VERIFIERS else ():
            has_it = (key in one.meta or (key == "answer" and one.ground_truth is not None) for one in samples)
            if samples and not any(has_it):
                raise UsageError(f"The reward {self.name} needs {key}, which is neither a column nor in its args.")

    def _invoke(self, completion: Completion) -> Any:
        return self.bound.call(**{key: get(completion) for key, get in self.bound.getters})


class AsyncSingleFunction(AsyncReward, SingleFunction):
    """An async function of one completion."""

    async def call(self, completions: Sequence[Completion]) -> list[Score]:
        return [as_score(await self._invoke(completion), self) for completion in completions]


class ListFunction(_Function):
    """A function of lists, which may compare its rows."""

    scope: Scope = "auto"
    _columns: frozenset[str] = frozenset()
    """The data set's columns, so that TRL's `**kwargs` has the same keys whichever rows are in the call."""
    _has_images = False

    def __call__(self, completions: Sequence[Completion]) -> list[Score]:
        if not completions:
            return []
        log = trl.Log()
        return log.attach(self._scores(self._invoke(completions, log), len(completions)))

    def prepare(self, samples: Sequence[Sample]) -> None:
        if self.bound.convention is not TRL:
            super().prepare(samples)
        elif samples:
            self._columns |= trl.column_names(samples)
            self._has_images |= "images" in self._columns and any(sample.images for sample in samples)
            offered = sorted({*self._columns, *TRL.names, *TRL_HOOKS})
            if missing := [key for key in self.bound.required if key not in offered]:
                raise UsageError(
                    f"The reward {self.name} needs {missing[0]}, which is neither a column of the data nor in its "
                    f"args. {suggestion(missing[0], offered)}"
                )

    def _invoke(self, completions: Sequence[Completion], log: trl.Log) -> Any:
        values = {key: [get(completion) for completion in completions] for key, get in self.bound.getters}
        if self.bound.convention is TRL:
            values |= self._from_the_data([completion.sample for completion in completions])
            if self.bound.takes("environments") and (instances := trl.environments(completions)):
                values["environments"] = instances
            values |= {key: hook for key, hook in log.hooks().items() if self.bound.takes(key)}
        return self.bound.call(**values)

    def _scores(self, results: Any, count: int) -> list[Score]:
        """In TRL, NaN says that the reward does not apply, as None does."""
        scores = as_scores(results, count, self)
        if self.bound.convention is not TRL:
            return scores
        return [replace(score, value=None) if math.isnan(score.value or 0) else score for score in scores]

    def _from_the_data(self, samples: Sequence[Sample]) -> dict[str, list[Any]]:
        """Returns the data's columns. One may replace any parameter of its name but TRL's own three lists."""
        columns = {*self._columns, *trl.column_names(samples)}
        names = (columns | {*self.bound.required} - TRL.names) - TRL.getters.keys()
        has_images = self._has_images or any(sample.images for sample in samples)
        wanted = filter(self.bound.takes, sorted(names | {"prompts"} if has_images else names))
        return trl.columns(list(wanted), samples, has_images)


class AsyncListFunction(AsyncReward, ListFunction):
    """An async function of lists."""

    batch_size = ListFunction.batch_size

    async def call(self, completions: Sequence[Completion]) -> list[Score]:
        if not completions:
            return []
        log = trl.Log()
        return log.attach(self._scores(await self._invoke(completions, log), len(completions)))
