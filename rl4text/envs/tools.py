"""Plain functions as tools: their schemas, and running the model's calls. No call ever raises."""

import asyncio
import contextlib
import ctypes
import functools
import inspect
import json
import os
import signal
import threading
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, wait
from typing import Any

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from rl4text.data.chats.calls import ToolCall
from rl4text.envs.python import python_tool
from rl4text.errors import UsageError
from rl4text.rewards.functions import name_of
from rl4text.support.user_code import load_object, make_portable
from rl4text.types import Message


class Tool:
    """A function, or `file.py:function`. Its type hints check and convert the arguments."""

    def __init__(self, source: Any) -> None:
        source = python_tool() if source == "python" else source
        self.function = load_object(source) if isinstance(source, str) else source
        if not callable(self.function):
            raise UsageError(f"A tool should be a function or file.py:function, not {source!r}.")
        make_portable(self.function)
        self.name, self.signature = name_of(self.function), _signature(self.function)
        self.types = {name: _adapter(p.annotation) for name, p in self.signature.parameters.items()}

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
    def __init__(self, sources: Iterable[Any], timeout: float) -> None:
        self.timeout = timeout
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
        deadline = time.monotonic() + self.timeout
        for call in calls:
            if call is None:
                messages.append({"role": "tool", "name": "error", "content": f"Error: malformed call.{advice}"})
                continue
            try:
                late = time.monotonic() >= deadline
                content = "Error: not run, as earlier calls took too long." if late else self._run(call)
            except _Overdue:
                content = f"Error: {call.name} timed out after {self.timeout:g} s."
            messages.append(call.result(content))
        return messages

    def _run(self, call: ToolCall) -> str:
        if call.name not in self.tools:
            return f"Error: there is no tool {call.name}. Choose from: {', '.join(self.tools)}."
        try:
            bound = self.tools[call.name].bind(call.arguments)
        except Exception as error:  # A hint's own validator may raise anything.
            return f"Error: bad arguments for {call.name}: {error}."
        try:
            result = _within(self.timeout, bound)
            return result if isinstance(result, str) else _as_text(result)
        except (_Overdue, KeyboardInterrupt):
            raise
        except BaseException as error:
            return f"Error: {call.name} raised {type(error).__name__}: {error}"


def _as_text(result: Any) -> str:
    with contextlib.suppress(TypeError, ValueError):
        return json.dumps(result, ensure_ascii=False)
    return str(result)


class _Overdue(BaseException):
    """Not an Exception, which the tool might catch."""


def _within(seconds: float, function: Callable[[], Any]) -> Any:
    deadline = time.monotonic() + seconds
    on_main_thread = threading.current_thread() is threading.main_thread()
    result = (_under_alarm if on_main_thread else _on_thread)(seconds, function)
    return _awaited(deadline - time.monotonic(), result) if inspect.isawaitable(result) else result


def _under_alarm(seconds: float, function: Callable[[], Any]) -> Any:
    """A signal also stops what holds the GIL, such as 9**9**9 or a regular expression, which no thread could."""
    running = True

    def ring(*_: Any) -> None:
        if running:
            raise _Overdue

    handler, start = signal.signal(signal.SIGALRM, ring), time.monotonic()
    delay, interval = signal.setitimer(signal.ITIMER_REAL, 0)
    try:
        signal.setitimer(signal.ITIMER_REAL, seconds, 0.1)  # It rings again for a tool that swallows everything.
        return function()
    finally:
        running = False
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler or signal.SIG_DFL)
        if delay:
            signal.setitimer(signal.ITIMER_REAL, max(delay - (time.monotonic() - start), 1e-3), interval)


def _on_thread(seconds: float, function: Callable[[], Any]) -> Any:
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    thread = threading.Thread(target=run, name="rl4text-tool", daemon=True)
    thread.start()
    if not wait([future], seconds).done:
        # Left alone, an endless loop would take its share of the GIL for the rest of the run.
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(_Overdue))
        raise _Overdue
    return future.result()


def _awaited(seconds: float, awaitable: Awaitable[Any]) -> Any:
    async def outcome() -> Any:
        try:
            return await awaitable
        except (SystemExit, asyncio.CancelledError) as error:  # The first would end the loop.
            raise RuntimeError(repr(error)) from None

    loop = _event_loop(os.getpid())
    future = asyncio.run_coroutine_threadsafe(outcome(), loop)
    if wait([future], seconds).done:
        return future.result()
    future.cancel()
    if not wait([asyncio.run_coroutine_threadsafe(asyncio.sleep(0), loop)], 0.5).done:  # The tool blocks it.
        _event_loop.cache_clear()
    raise _Overdue


@functools.cache
def _event_loop(pid: int) -> asyncio.AbstractEventLoop:
    """One for all of a process's calls, so that they may share a client."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="rl4text-tools", daemon=True).start()
    return loop
