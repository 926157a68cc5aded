"""An environment's tools, and the running of the model's calls. A call that fails gets an error as its result."""

import asyncio
import contextlib
import functools
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import gymnasium
from pydantic import ValidationError
from pydantic.fields import FieldInfo

from rl4text.data.chats.calls import ToolCall
from rl4text.envs.mcp_tools import McpServer
from rl4text.envs.python import python_tool
from rl4text.envs.tool_results import Content, as_content
from rl4text.envs.tool_schemas import ServerTool, adapter_for, schema_of, signature_of, standard_schema
from rl4text.errors import RunError, UsageError, suggestion
from rl4text.rewards.functions import name_of
from rl4text.support import steps
from rl4text.support.event_loop import on_caller, on_callers_loop
from rl4text.support.user_code import load_object, make_portable
from rl4text.types import Message
from rl4text.workers.deadlines import Overdue, Timer, queueing
from rl4text.workers.threads import own_cores

_ASYNC_CALLS = 64
"""How many `async def` calls overlap in a worker, unless `tool_concurrency` says otherwise."""


class Tool:
    """A tool that is a function, or `file.py:function`. Its type hints check and convert the arguments."""

    def __init__(self, source: Any) -> None:
        source = python_tool() if source == "python" else source
        self.function = load_object(source) if isinstance(source, str) else source
        if not callable(self.function):
            raise UsageError(f"A tool should be a function or file.py:function, not {source!r}.")
        if not self.is_method:
            make_portable(self.function)
        self.name, self.signature = name_of(self.function), signature_of(self.function)
        self.types = {name: adapter_for(p) for name, p in self.signature.parameters.items()}

    @functools.cached_property
    def schema(self) -> dict[str, Any]:
        return schema_of(self.function, self.name, self.signature)

    @property
    def takes_a_core(self) -> bool:
        return getattr(self.function, "_takes_a_core", False)

    @property
    def is_method(self) -> bool:
        """Whether the function is a bound method of an environment."""
        function = self.function.func if isinstance(self.function, functools.partial) else self.function
        return isinstance(getattr(function, "__self__", None), gymnasium.Env)

    def bind(self, arguments: Mapping[str, Any]) -> Callable[[], Any]:
        """Returns the call, ready to run. It raises TypeError for arguments that do not fit."""
        bound = self.signature.bind(**arguments)
        for name in [name for name in bound.arguments if name in arguments]:
            value = bound.arguments[name]
            as_text = self.signature.parameters[name].annotation is str and type(value) in (int, float)
            try:
                bound.arguments[name] = self.types[name].validate_python(str(value) if as_text else value)
            except ValidationError as error:
                raise TypeError(f"{name}: {error.errors()[0]['msg']}") from None
        for name, parameter in self.signature.parameters.items():
            if name not in arguments and isinstance(parameter.default, FieldInfo):
                if parameter.default.is_required():
                    raise TypeError(f"missing a required argument: {name!r}")
                bound.arguments[name] = parameter.default.get_default(call_default_factory=True)
        return functools.partial(self.function, *bound.args, **bound.kwargs)


class SchemaTool(Tool):
    """A function that a JSON schema names and describes. The schema checks the arguments before the hints do."""

    def __init__(self, source: Mapping[str, Any]) -> None:
        import jsonschema

        if source.keys() != {"schema", "function"} or not isinstance(source["schema"], Mapping):
            forms = "{mcp: URL}, {mcp: [command, ...]} or {schema: {name: ...}, function: file.py:function}"
            raise UsageError(f"A tool with the keys {', '.join(map(str, source))} is not {forms}.")
        super().__init__(source["function"])
        self.schema = standard_schema(source["schema"])
        self.name, self._parameters = (self.schema["function"][key] for key in ("name", "parameters"))
        try:
            jsonschema.validators.validator_for(self._parameters).check_schema(self._parameters)
            self.signature.bind(**dict.fromkeys(self._parameters["properties"]))
        except jsonschema.SchemaError as error:
            raise UsageError(f"The schema of {self.name} is not valid at {error.json_path}: {error.message}.") from None
        except TypeError as error:
            raise UsageError(f"The function of {self.name} does not fit its schema: {error}.") from None

    def bind(self, arguments: Mapping[str, Any]) -> Callable[[], Any]:
        import jsonschema

        validator = jsonschema.validators.validator_for(self._parameters)(self._parameters)
        if error := jsonschema.exceptions.best_match(validator.iter_errors(arguments)):
            raise TypeError(": ".join([*map(str, error.absolute_path), error.message]))
        return super().bind(arguments)


def load_tools(source: Any) -> Sequence[Tool | ServerTool]:
    """Returns the tools that one entry of `env.tools` stands for."""
    if isinstance(source, Tool | ServerTool):
        return [source]
    if isinstance(source, Mapping):
        return McpServer(source).tools() if "mcp" in source else [SchemaTool(source)]
    return [Tool(source)]


def with_methods_of(env: gymnasium.Env, sources: Iterable[Any]) -> list[Any]:
    """Returns `sources`, with each method of the environment's class, or name of one, bound to `env`."""
    own = [
        base for base in reversed(type(env).__mro__) if not base.__module__.startswith(("rl4text.envs.", "gymnasium."))
    ]
    functions = [(name, value) for base in own for name, value in vars(base).items() if inspect.isfunction(value)]
    names = dict.fromkeys(name for name, _ in functions if not name.startswith("_"))

    def bound(source: Any) -> Any:
        if isinstance(source, Mapping):
            return {
                key: bound(value) if key == "function" and "schema" in source else value
                for key, value in source.items()
            }
        if isinstance(source, str) and source.isidentifier():
            if source not in {*names, "python"} and names:
                raise UsageError(
                    f"{type(env).__name__} has no method {source} to use as a tool. {suggestion(source, names)}"
                )
            return getattr(env, source) if source in names else source
        found = load_object(source) if isinstance(source, str) else source
        return next((getattr(env, name) for name, function in functions if function is found), found)

    return list(map(bound, sources))


class Toolbox:
    def __init__(self, sources: Iterable[Any], timeout: float, concurrency: int | None = None) -> None:
        self.timeout, self.concurrency = timeout, concurrency
        self.is_dry = False
        """Whether calls are only checked, and get a made-up result."""
        self.has_left_a_thread = False
        """Whether a call on a thread has timed out, and may still be running."""
        self.tools: dict[str, Tool | ServerTool] = {}
        for tool in (tool for source in sources for tool in load_tools(source)):
            if self.tools.setdefault(tool.name, tool) is not tool:
                raise UsageError(f"Two tools are called {tool.name}, and the model could not tell them apart.")
        self.schemas = [tool.schema for tool in self.tools.values()]
        self.on_servers = [tool for tool in self.tools.values() if isinstance(tool, ServerTool)]

    def described_in(self, template_kwargs: Mapping[str, Any] | None) -> dict[str, Any]:
        """Returns a chat template's keyword arguments, with these tools among them."""
        return {**(template_kwargs or {}), **({"tools": self.schemas} if self.schemas else {})}

    def end_sessions(self, wait: float = 0) -> None:
        for tool in self.on_servers:
            tool.end_session(wait)

    async def answer(
        self, calls: Sequence[ToolCall | None], offered: Collection[str], advice: str, *, threads: bool
    ) -> list[Message]:
        """Returns a message for each call. No call starts after one timeout's time, so a turn takes at most two.

        Only the `offered` tools may be called. Without `threads`, every `def` tool runs on the caller's thread.
        """
        messages, seconds = list[Message](), 0.0
        for call in calls:
            if call is None:
                messages.append({"role": "tool", "name": "error", "content": f"Error: malformed call.{advice}"})
            elif call.name not in offered:
                messages.append(call.result(f"Error: there is no tool {call.name}. Choose from: {', '.join(offered)}."))
            elif seconds >= self.timeout:
                messages.append(call.result("Error: not run, as earlier calls took too long."))
            else:
                timer = Timer(self.timeout, alarm=True)
                messages.append(call.result(await self._run(call, timer, threads)))
                seconds += self.timeout - timer.left
        return messages

    async def _run(self, call: ToolCall, timer: Timer, threads: bool) -> Content:
        tool = self.tools[call.name]
        try:
            if isinstance(tool, Tool):
                bound = functools.partial(_result_of, call.name, tool.bind(call.arguments))
        except Exception as error:  # A hint's own validator may raise anything.
            return f"Error: bad arguments for {call.name}: {error}."
        if self.is_dry:
            return "(A dry run calls no tool.)"
        try:
            if isinstance(tool, ServerTool):
                return await on_callers_loop(self._on_server, tool, call.arguments, timer)
            if threads and (limit := self._most_threads(tool)):
                result = await self._on_thread(bound, timer, limit)
            else:
                result = await on_caller(steps.step, functools.partial(timer.call, bound))
            return await on_callers_loop(self._on_loop, result, timer) if inspect.isawaitable(result) else result
        except Overdue:
            timer.left = 0
            return f"Error: {call.name} timed out after {self.timeout:g} s."
        except Exception as error:
            if isinstance(error, RunError) and isinstance(tool, ServerTool):
                raise
            return _error(call.name, error)

    def _most_threads(self, tool: Tool) -> int:
        """Returns how many calls of the tool may run on threads at once, or 0 if it stays on the main thread."""
        if self.concurrency == 1 or inspect.iscoroutinefunction(tool.function):
            return 0
        return min(self.concurrency or own_cores(), own_cores()) if tool.takes_a_core else self.concurrency or 0

    async def _on_thread(self, function: Callable[[], Any], timer: Timer, limit: int) -> Any:
        async with _one_of(limit):
            try:
                return await timer.call_on_thread(function)
            except Overdue:
                self.has_left_a_thread = True
                raise

    async def _on_loop(self, awaitable: Awaitable[Any], timer: Timer) -> Content:
        async with _one_of(self.concurrency or _ASYNC_CALLS):
            return as_content(await timer.wait(awaitable))

    async def _on_server(self, tool: ServerTool, arguments: dict[str, Any], timer: Timer) -> Content:
        async with _one_of(self.concurrency or _ASYNC_CALLS):
            return as_content(await tool.call(arguments, timer))


@contextlib.asynccontextmanager
async def _one_of(limit: int) -> AsyncIterator[None]:
    """Waits until fewer than `limit` calls are under way, in all the environments of a worker."""
    semaphore = _semaphore(asyncio.get_running_loop(), limit)
    with queueing():
        await semaphore.acquire()
    try:
        yield
    finally:
        semaphore.release()


@functools.cache
def _semaphore(loop: asyncio.AbstractEventLoop, limit: int) -> asyncio.Semaphore:
    return asyncio.Semaphore(limit)


def _result_of(name: str, function: Callable[[], Any]) -> Content | Awaitable[Any]:
    try:
        result = function()
        return result if inspect.isawaitable(result) else as_content(result)
    except (KeyboardInterrupt, Overdue):
        raise
    except BaseException as error:
        return _error(name, error)


def _error(name: str, error: BaseException) -> str:
    return f"Error: {name} raised {type(error).__name__}: {error}"
