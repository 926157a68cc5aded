"""Plain functions as tools: their schemas, and running the model's calls. No call ever raises."""

import contextlib
import functools
import inspect
import json
import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from typing import Any

import gymnasium
from pydantic import PydanticUserError, TypeAdapter, ValidationError

from rl4text.data.chats.calls import ToolCall
from rl4text.envs.python import python_tool
from rl4text.errors import UsageError, suggestion
from rl4text.rewards.functions import name_of
from rl4text.support.seeds import undone_by
from rl4text.support.user_code import load_object, make_portable
from rl4text.types import Message
from rl4text.workers.deadlines import Overdue, Starved, call_within
from rl4text.workers.main_thread import NeedsMainThread, ThreadedCall, call_aside, on_main, on_trial
from rl4text.workers.threads import own_cores

CONCURRENCY = 64

_kept_on_main: set[str] = set()
"""The names of the tools that have shown, in this worker, that they cannot leave its main thread."""
_calls_aside = defaultdict[str, set[Future[None]]](set)
"""By tool, the calls that are under way on other threads."""
_semaphores: dict[int, threading.Semaphore] = {}


class Tool:
    """A function, or `file.py:function`. Its type hints check and convert the arguments."""

    def __init__(self, source: Any) -> None:
        source = python_tool() if source == "python" else source
        self.function = load_object(source) if isinstance(source, str) else source
        if not callable(self.function):
            raise UsageError(f"A tool should be a function or file.py:function, not {source!r}.")
        if not self.is_method:
            make_portable(self.function)
        self.name, self.signature = name_of(self.function), _signature(self.function)
        self.types = {name: _adapter(p.annotation) for name, p in self.signature.parameters.items()}

    @property
    def takes_a_core(self) -> bool:
        return getattr(self.function, "_takes_a_core", False)

    @property
    def is_method(self) -> bool:
        """Of an environment, on whose thread it must then run."""
        function = self.function.func if isinstance(self.function, functools.partial) else self.function
        return isinstance(getattr(function, "__self__", None), gymnasium.Env)

    @property
    def schema(self) -> dict[str, Any]:
        """What transformers makes of the function, or else as much as its hints and docstring say."""
        from transformers.utils import chat_template_utils as hf

        with contextlib.suppress(hf.DocstringParsingException, hf.TypeHintParsingException, NameError, TypeError):
            if inspect.isroutine(self.function):
                return hf.get_json_schema(self.function)
        described = self.function.func if isinstance(self.function, functools.partial) else self.function
        summary, notes, _ = hf.parse_google_format_docstring(inspect.getdoc(described) or "")
        named = [p for p in self.signature.parameters.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        properties = {
            p.name: self.types[p.name].json_schema() | {"description": (notes or {}).get(p.name, p.name)} for p in named
        }
        required = [p.name for p in named if p.default is p.empty]
        parameters = {"type": "object", "properties": properties, "required": required}
        return {
            "type": "function",
            "function": {"name": self.name, "description": summary or self.name, "parameters": parameters},
        }

    def bind(self, arguments: Mapping[str, Any]) -> Callable[[], Any]:
        """Raises TypeError for arguments that do not fit."""
        bound = self.signature.bind(**arguments)
        for name in [name for name in bound.arguments if name in arguments]:
            value = bound.arguments[name]
            as_text = self.signature.parameters[name].annotation is str and type(value) in (int, float)
            try:
                bound.arguments[name] = self.types[name].validate_python(str(value) if as_text else value)
            except ValidationError as error:
                raise TypeError(f"{name}: {error.errors()[0]['msg']}") from None
        return functools.partial(self.function, *bound.args, **bound.kwargs)


def with_methods_of(env: gymnasium.Env, sources: Iterable[Any]) -> list[Any]:
    """`sources`, where each that is a method of the environment's class, or the name of one, is bound to `env`."""
    own = [
        base for base in reversed(type(env).__mro__) if not base.__module__.startswith(("rl4text.envs.", "gymnasium."))
    ]
    functions = [(name, value) for base in own for name, value in vars(base).items() if inspect.isfunction(value)]
    names = dict.fromkeys(name for name, _ in functions if not name.startswith("_"))

    def bound(source: Any) -> Any:
        if isinstance(source, str) and source.isidentifier():
            if source not in {*names, "python"} and names:
                raise UsageError(
                    f"{type(env).__name__} has no method {source} to use as a tool. {suggestion(source, names)}"
                )
            return getattr(env, source) if source in names else source
        found = load_object(source) if isinstance(source, str) else source
        return next((getattr(env, name) for name, function in functions if function is found), found)

    return list(map(bound, sources))


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    """What the model may give, by name. A partial's keywords are the user's, and may be secrets."""
    try:
        signature = inspect.signature(function)
    except ValueError:
        raise UsageError(f"The tool {name_of(function)} has no signature. Wrap it in a function.") from None
    with contextlib.suppress(NameError):
        signature = inspect.signature(function, eval_str=True)
    fixed = function.keywords if isinstance(function, functools.partial) else {}
    free = [p for p in signature.parameters.values() if p.name not in fixed and not (fixed and p.kind is p.VAR_KEYWORD)]
    by_name = [p.replace(kind=p.POSITIONAL_OR_KEYWORD) if p.kind is p.POSITIONAL_ONLY else p for p in free]
    return signature.replace(parameters=by_name)


def _adapter(hint: Any) -> TypeAdapter[Any]:
    """One that takes anything, where the hint is missing or has no form in JSON."""
    with contextlib.suppress(PydanticUserError):
        adapter: TypeAdapter[Any] = TypeAdapter(hint)
        adapter.json_schema()
        return adapter
    return TypeAdapter(Any)


class Toolbox:
    def __init__(self, sources: Iterable[Any], timeout: float, concurrency: int = CONCURRENCY) -> None:
        self.timeout, self.concurrency = timeout, concurrency
        self.tools: dict[str, Tool] = {}
        for tool in map(Tool, sources):
            if self.tools.setdefault(tool.name, tool) is not tool:
                raise UsageError(f"Two tools are called {tool.name}, and the model could not tell them apart.")
        self.schemas = [tool.schema for tool in self.tools.values()]

    def described_in(self, template_kwargs: Mapping[str, Any] | None) -> dict[str, Any]:
        """A chat template's keyword arguments, with these tools among them."""
        return {**(template_kwargs or {}), **({"tools": self.schemas} if self.schemas else {})}

    def answer(self, calls: Sequence[ToolCall | None], advice: str) -> list[Message]:
        """A message for each call. None starts once a timeout has passed, so a turn waits for two at most."""
        messages: list[Message] = []
        seconds: list[float] = []
        for call in calls:
            if call is None:
                messages.append({"role": "tool", "name": "error", "content": f"Error: malformed call.{advice}"})
            elif sum(seconds) >= self.timeout:
                messages.append(call.result("Error: not run, as earlier calls took too long."))
            else:
                messages.append(call.result(self._run(call, seconds)))
        return messages

    def _run(self, call: ToolCall, seconds: list[float]) -> str:
        """It adds the time that it ran for, without queueing, to `seconds`."""
        if call.name not in self.tools:
            return f"Error: there is no tool {call.name}. Choose from: {', '.join(self.tools)}."
        try:
            bound = self.tools[call.name].bind(call.arguments)
        except Exception as error:  # A hint's own validator may raise anything.
            return f"Error: bad arguments for {call.name}: {error}."

        n_before = len(seconds)

        def timed(*how: Any, **more: Any) -> str:
            start = time.monotonic()
            try:
                result = call_within(self.timeout, bound, *how, **more)
                return result if isinstance(result, str) else _as_text(result)
            finally:
                seconds[n_before:] = [time.monotonic() - start]  # A second try takes the place of the first.

        try:
            return timed() if (aside := call_aside()) is None else self._overlap(self.tools[call.name], timed, aside)
        except Overdue:
            seconds.append(self.timeout)
            return f"Error: {call.name} timed out after {self.timeout:g} s."
        except (KeyboardInterrupt, NeedsMainThread):
            raise
        except BaseException as error:
            return f"Error: {call.name} raised {type(error).__name__}: {error}"

    def _overlap(self, tool: Tool, timed: Callable[..., str], aside: ThreadedCall) -> str:
        """Off the main thread nothing stops a tool that holds the GIL. The pool then tries the turn again, alone."""

        def under_alarm() -> str:
            start = time.thread_time()
            try:
                return timed()
            except Overdue:
                if time.thread_time() - start > self.timeout / 4:  # It computes, and would cost another worker.
                    _kept_on_main.add(tool.name)
                raise

        with contextlib.ExitStack() as stack:
            for limit in sorted({self.concurrency, own_cores() if tool.takes_a_core else self.concurrency}):
                if not _slots(limit).acquire(blocking=False):
                    with aside.deadline.replaced(math.inf):
                        _slots(limit).acquire()
                stack.callback(_slots(limit).release)
            if not aside.is_alone and tool.name not in _kept_on_main:
                with (
                    _running_aside(tool.name),
                    contextlib.suppress(NeedsMainThread, Starved),
                    undone_by(NeedsMainThread, Starved),
                    aside.deadline.replaced(self.timeout),
                    on_trial(keeps_its_thread=tool.is_method),
                ):
                    return timed(aside.deadline, stays=tool.is_method)
                _kept_on_main.add(tool.name)
            if tool.is_method and not aside.is_alone:
                raise NeedsMainThread(tool.name)  # Its environment moves with it.
            with aside.deadline.replaced(math.inf):  # Or the tool's other calls would starve this one again.
                wait(_calls_aside[tool.name].copy())
            return on_main(under_alarm)


@contextlib.contextmanager
def _running_aside(name: str) -> Iterator[None]:
    _calls_aside[name].add(over := Future[None]())
    try:
        yield
    finally:
        _calls_aside[name].remove(over)
        over.set_result(None)


def _slots(limit: int) -> threading.Semaphore:
    """For all of a worker's environments."""
    return _semaphores.setdefault(limit, threading.Semaphore(limit))


def _as_text(result: Any) -> str:
    with contextlib.suppress(TypeError, ValueError):
        return json.dumps(result, ensure_ascii=False)
    return str(result)
