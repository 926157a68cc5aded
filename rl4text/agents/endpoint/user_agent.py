"""The function or program in `env.agent`: what it is given of a sample, and the reward that it may give itself."""

import inspect
import json
import reprlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from rl4text.data.chats.by_default import as_text
from rl4text.data.samples.maker import USUAL_ANSWERS, ground_truth_columns
from rl4text.data.settings import DataSettings
from rl4text.data.sources.cells import spelt_out
from rl4text.data.sources.named import all_settings
from rl4text.envs.settings import Program
from rl4text.errors import UsageError, suggestion
from rl4text.rewards.conventions import Signature
from rl4text.support.user_code import load_object, make_portable
from rl4text.support.values import as_json
from rl4text.types import Sample

CONNECTION = ("base_url", "api_key", "model")
"""The parameters that lead a function to the endpoint."""

_FIELDS = ("prompt", "id", "meta", "ground_truth", "references", "images", "source")
_UNASKED = ("prompt", "id", "meta")
"""A program gets these without naming them, and so does a function's `**kwargs`."""


class UserAgent:
    def __init__(self, source: str | Callable[..., Any] | Program, data: DataSettings) -> None:
        self.source, self.uses_threads = source, False
        truths = [name for settings in (data, *all_settings(data)) for name in ground_truth_columns(settings)]
        self._answers = {_last_name(name) for name in (*truths, *USUAL_ANSWERS)}
        if isinstance(source, Program):
            self._required, self._names = source.fields, [*_UNASKED, *source.fields]
            return
        function = load_object(source) if isinstance(source, str) else source
        if not callable(function):
            raise UsageError(f"env.agent should be a function, not {reprlib.repr(function)}.")
        make_portable(function)
        self.uses_threads = not inspect.iscoroutinefunction(function)
        signature = Signature.of(function)
        if signature.positional_only or not (signature.takes_kwargs or {"base_url", "api_key"} <= {*signature.names}):
            raise UsageError(
                "The agent's function must take base_url and api_key by name, and give them to its client. An agent "
                "that reads OPENAI_BASE_URL can run as a program: write env.agent as {command: [python, agent.py]}."
            )
        self._required = [name for name in signature.required if name not in CONNECTION]
        self._names = [*(_UNASKED if signature.takes_kwargs else ()), *signature.names]

    @property
    def own_reward(self) -> Callable[..., Any]:
        """The reward of a config that has none."""
        return printed_number if isinstance(self.source, Program) else returned_number

    def check(self, samples: Sequence[Sample]) -> None:
        for name in set(self._required).difference(_FIELDS):
            if lacking := next((sample for sample in samples if name not in sample.meta), None):
                hint = suggestion(name, [*CONNECTION, *_FIELDS, *lacking.meta])
                raise UsageError(f"The agent takes {name}, which is no column of sample {lacking.id}. {hint}")

    def inputs(self, sample: Sample) -> dict[str, Any]:
        """Returns what the agent names of the sample. It gets the ground truth in no other way."""
        self.check([sample])
        own = {"prompt": as_json(as_text(sample).prompt)}
        if "meta" in self._names:
            own["meta"] = _without(sample.meta, self._answers)
        return {
            name: own[name] if name in own else getattr(sample, name) if name in _FIELDS else sample.meta[name]
            for name in self._names
            if name in _FIELDS or (name in sample.meta and name not in CONNECTION)
        }


def returned_number(result: Any, finished: bool) -> Any:
    """An agent that a limit stopped gets 0. A text is refused, as it may be a number that the model chose."""
    if result is None and finished:
        raise UsageError("The agent returned None. Have it return its reward, or give the config rewards.")
    return 0.0 if result is None else result


def printed_number(result: str | None) -> float:
    try:
        return 0.0 if result is None else float(result.rpartition("\n")[2])
    except ValueError:
        advice = "Have its last line be its reward, or give the config rewards."
        raise UsageError(f"The agent printed {reprlib.repr(result)}. {advice}") from None


def _without(cell: Any, names: Collection[str]) -> Any:
    """Leaves these keys out at any depth, as verl's data has its answer in two columns of mappings.

    A table holds such a mapping as text, or flattened into columns such as `reward_model.ground_truth`.
    """
    if isinstance(cell, Mapping):
        return {key: _without(value, names) for key, value in cell.items() if _last_name(key) not in names}
    if type(cell) in (list, tuple):
        return type(cell)(_without(item, names) for item in cell)
    if isinstance(cell, str) and cell.lstrip().startswith(("{", "[")):
        kept = _without(parsed := spelt_out(cell), names)
        return cell if kept == parsed else json.dumps(as_json(kept), ensure_ascii=False)
    return cell


def _last_name(column: Any) -> str:
    return str(column).rpartition(".")[2].lower()
