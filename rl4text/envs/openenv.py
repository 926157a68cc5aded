"""OpenEnv servers. An episode is one WebSocket session, over which JSON messages reset and step the environment."""

import asyncio
import concurrent.futures
import contextlib
import functools
import json
import logging
import threading
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from pydantic import BeforeValidator

from rl4text.envs.adapter import Adapter
from rl4text.envs.connections import LONG_WAIT, Connection, ConnectionLost, NotReady
from rl4text.envs.mcp_tools import content_of
from rl4text.envs.settings import OPENENV
from rl4text.envs.tool_schemas import ServerTool, standard_schema
from rl4text.errors import RunError, UsageError, suggestion
from rl4text.rewards.builtin._thinking import without_reasoning
from rl4text.support.imports import require
from rl4text.support.settings import Positive, Section, SettingError, listed
from rl4text.types import Message, Reply, content_text
from rl4text.workers.deadlines import Timer, queueing

if TYPE_CHECKING:
    from websockets.asyncio.client import ClientConnection

logger = logging.getLogger("rl4text")

_FULL = "CAPACITY_REACHED"
_WAITING = "The OpenEnv server is full, and episodes wait for a session. Raise its max_concurrent_envs."


class OpenEnvSettings(Section):
    """The keys of `env.args`."""

    reset: dict[str, Any] = {}
    observation: Annotated[list[str], BeforeValidator(listed)] | None = None
    """The fields of an observation that the model sees."""
    headers: dict[str, str] = {}
    max_wait: Positive = 300


class OpenEnvServer(NamedTuple):
    """A server, and how the model acts on it. That is found out once, so that a new worker needs no server to start."""

    url: str
    settings: OpenEnvSettings
    text_field: str | None = None
    """The action's field that gets the model's turn, where an action is one text."""
    schemas: Sequence[dict[str, Any]] = ()
    """The tools that the model gets otherwise."""
    has_own_tools: bool = False
    """Whether those are the server's own. If not, there is one tool, whose arguments are an action."""


class _Session(NamedTuple):
    socket: "ClientConnection"
    first: dict[str, Any]
    """The server's answer to `reset`."""


class _Opening:
    """A session that has been asked for, with the arguments of its reset."""

    def __init__(self, server: OpenEnvServer, arguments: dict[str, Any]) -> None:
        self.arguments, self._max_wait, self._is_queued = arguments, server.settings.max_wait, threading.Event()
        self.connection = Connection(functools.partial(_session, server, arguments, self._is_queued))

    def check(self, stalled_seconds: float) -> None:
        """Raises `NotReady` until there is an answer, and gives up on a server that others keep full."""
        if self.connection.client.done():
            return
        if not self._is_queued.is_set():
            raise NotReady
        if stalled_seconds <= self._max_wait:
            raise NotReady(_WAITING)
        limit = f"{self._max_wait:g} s, its max_wait"
        raise RunError(f"Other clients have kept the OpenEnv server full for {limit}. Raise its max_concurrent_envs.")

    def wait(self) -> None:
        since, is_told = time.monotonic(), False
        while not concurrent.futures.wait([self.connection.client], 0.1).done:
            try:
                self.check(waited := time.monotonic() - since)
            except NotReady as waiting:
                if waiting.args and waited > LONG_WAIT and not is_told:
                    is_told = True
                    logger.warning(_WAITING)


def find_server(url: str, settings: OpenEnvSettings) -> OpenEnvServer:
    import httpx2

    require("websockets", "openenv")
    if not url.startswith(("http://", "https://", "ws://", "wss://")):
        raise SettingError(
            ["env", "id"], f"{{key}} should have a URL after {OPENENV}, as in {OPENENV}http://localhost:8000."
        )
    server = OpenEnvServer(("http" + url[2:] if url[0] == "w" else url).rstrip("/").removesuffix("/ws"), settings)
    try:
        response = httpx2.get(f"{server.url}/schema", headers=settings.headers, timeout=settings.max_wait)
        schemas = response.raise_for_status().json()
        action, shown = schemas["action"], [*schemas["observation"]["properties"]]
    except (httpx2.HTTPError, ValueError, LookupError, TypeError) as error:
        cause = f"status {error.response.status_code}" if isinstance(error, httpx2.HTTPStatusError) else repr(error)
        raise SettingError(["env", "id"], f"{{key}}: no OpenEnv server answers at that URL ({cause}).") from None
    shown += (schemas.get("reset_observation") or {}).get("properties", ())
    for name in set(settings.observation or ()) - set(shown):
        raise SettingError(
            ["env", "args", "observation"], f"{{key}}: the server has no field {name}. {suggestion(name, shown)}"
        )
    fields = {name: field for name, field in action.get("properties", {}).items() if name != "metadata"}
    if not fields or "tool_name" in fields:
        return server._replace(schemas=_list_tools(server), has_own_tools=True)
    if len(fields) == 1 and (only := next(iter(fields.values()))).get("type") == "string" and "enum" not in only:
        return server._replace(text_field=next(iter(fields)))
    parameters = {key: action[key] for key in ("required", "$defs") if key in action} | {"properties": fields}
    description = action.get("description") or "Takes an action."
    return server._replace(
        schemas=[standard_schema({"name": "step", "description": description, "parameters": parameters})]
    )


def _list_tools(server: OpenEnvServer) -> list[dict[str, Any]]:
    opening = _Opening(server, server.settings.reset)
    connection = opening.connection
    try:
        opening.wait()
        answer = connection.submit(lambda it: _ask(server, it.socket, "step", {"type": "list_tools"})).result()
    finally:
        connection.close(wait=5)
    if not (tools := answer.get("observation", {}).get("tools")):
        raise SettingError(
            ["env", "id"], f"{{key}}: the server's action has no fields, and it lists no tools: {answer!r:.300}"
        )
    return list(map(standard_schema, tools))


class OpenEnvAdapter(Adapter):
    """Plays a server's environment. Each step pays its reward, and the one that is `done` ends the episode."""

    _waits_to_start = _runs_last_calls = True

    def __init__(self, *, server: OpenEnvServer, tools: Sequence[Any] = (), **kwargs: Any) -> None:
        own = [
            ServerTool(schema, functools.partial(self._call, schema["function"]["name"])) for schema in server.schemas
        ]
        super().__init__(tools=[*listed(tools), *own], **kwargs)
        self._server = server
        self._opening: _Opening | None = None
        self._connection: Connection[_Session] | None = None

    def begin_episode(self) -> None:
        seed = {"seed": int(self.np_random.integers(2**31))}
        arguments = json.loads(json.dumps(seed | self._server.settings.reset | dict(self.sample.meta), default=_plain))
        if self._opening is None or self._opening.arguments != arguments:
            self._give_up_opening()
            self._opening = _Opening(self._server, arguments)
        try:
            self._opening.wait() if self._stalled_seconds is None else self._opening.check(self._stalled_seconds)
        except RunError:
            self._give_up_opening()
            raise
        connection = self._opening.connection
        self._opening, self._connection, self._unpaid, self._is_done = None, connection, 0.0, False
        first = connection.client.result().first
        self._note_state(first)
        self._add_to_prompt(self._shown(first), "\n\n")

    async def reply(self, messages: Sequence[Message]) -> Reply:
        if self._server.text_field is None:
            return Reply("", done=True)
        action = without_reasoning(content_text(messages[-1]["content"])).strip()
        shown = self._shown(await self._step({self._server.text_field: action}))
        return Reply(shown if self._transcript.is_chat else f"\n{shown}\n", done=self._is_done)

    def end_episode(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def close(self) -> None:
        self._give_up_opening()
        super().close()

    def _give_up_opening(self) -> None:
        if self._opening is not None:
            self._opening.connection.close()
            self._opening = None

    async def _answer_turn(self, *, threads: bool) -> float:
        await super()._answer_turn(threads=threads)
        reward, self._unpaid = self._unpaid, 0.0
        return reward

    def _tools_have_ended_it(self) -> bool:
        return self._is_done

    async def _call(self, name: str, arguments: dict[str, Any], timer: Timer) -> Any:
        """Runs a tool. The timer is not used, as a step that is given up would still change the server's state."""
        if self._is_done:
            return "Error: not run, as the episode is over."
        if not self._server.has_own_tools:
            return self._shown(await self._step(arguments))
        answer = await self._step({"type": "call_tool", "tool_name": name, "arguments": arguments})
        observation = answer.get("observation", {})
        if error := observation.get("error"):
            return f"Error: {error.get('message') if isinstance(error, Mapping) else error}"
        result = observation.get("result")
        if isinstance(result, Mapping) and isinstance(result.get("content"), list):
            return content_of(result)
        return self._shown(answer) if result is None else result

    async def _step(self, action: Mapping[str, Any]) -> dict[str, Any]:
        assert self._connection is not None
        with queueing():
            asked = self._connection.submit(lambda it: _ask(self._server, it.socket, "step", action))
            answer = await asyncio.wrap_future(asked)
        self._unpaid, self._is_done = self._unpaid + float(answer.get("reward") or 0), bool(answer.get("done"))
        self._note_state(answer)
        return answer

    def _note_state(self, answer: Mapping[str, Any]) -> None:
        fields = answer.get("observation", {})
        self.state |= {key: value for key, value in fields.items() if isinstance(value, str | int | float)}

    def _shown(self, answer: Mapping[str, Any]) -> str:
        """Returns an observation as the model sees it: a line for each field, or a lone field's value."""
        if "observation" not in answer:
            reasons = [f"{'.'.join(map(str, e.get('loc', ())))}: {e.get('msg')}" for e in answer.get("errors", ())]
            return f"Error: {'; '.join(reasons) or answer.get('message')}"
        fields = answer["observation"]
        names = self._server.settings.observation or [name for name in fields if name != "metadata"]
        texts = {
            name: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            for name in names
            if (value := fields.get(name)) not in (None, "", [], {})
        }
        return "\n".join(text if len(names) == 1 else f"{name}: {text}" for name, text in texts.items())


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


async def _ask(server: OpenEnvServer, socket: "ClientConnection", kind: str, data: Any = None) -> dict[str, Any]:
    """Sends a message, and returns the data of the answer. That of an error has a `code` and a `message`."""
    from websockets.exceptions import ConnectionClosed

    try:
        async with asyncio.timeout(server.settings.max_wait):
            with contextlib.suppress(ConnectionClosed):  # A server that turns us away says why before it closes.
                await socket.send(json.dumps({"type": kind} | ({} if data is None else {"data": data})))
            return json.loads(await socket.recv())["data"]
    except ConnectionClosed:
        raise ConnectionLost("The OpenEnv server closed its session.") from None
    except TimeoutError:
        limit = f"{server.settings.max_wait:g} s, its max_wait"
        raise RunError(f"The OpenEnv server did not answer a {kind} within {limit}.") from None


@contextlib.asynccontextmanager
async def _session(
    server: OpenEnvServer, arguments: Mapping[str, Any], is_queued: threading.Event
) -> AsyncIterator[_Session]:
    """Opens a session and resets it. A server that is down is tried again until `max_wait` has passed."""
    from websockets.exceptions import InvalidHandshake

    deadline = None
    while True:
        async with contextlib.AsyncExitStack() as stack:
            try:
                socket = await stack.enter_async_context(await _wait_for_place(server, is_queued))
                first = await _ask(server, socket, "reset", arguments)
            except (OSError, InvalidHandshake, ConnectionLost) as error:
                deadline = deadline or time.monotonic() + server.settings.max_wait
                if getattr(getattr(error, "response", None), "status_code", None) in (401, 403):
                    raise UsageError(f"The OpenEnv server refuses its sessions: {error}") from None
                if time.monotonic() > deadline:
                    limit = f"{server.settings.max_wait:g} s, its max_wait"
                    raise RunError(f"The OpenEnv server has been down for {limit}: {error}") from None
            else:
                if "observation" not in first:
                    raise RunError(f"The OpenEnv server's reset failed: {first.get('message')}")
                yield _Session(socket, first)
                return
        await asyncio.sleep(0.5)


async def _wait_for_place(server: OpenEnvServer, is_queued: threading.Event) -> "ClientConnection":
    """Returns a connection that the server has given a session. While it is full, one episode at a time asks it."""
    if socket := await _connect(server):
        return socket
    is_queued.set()
    try:
        async with _queue(server.url, asyncio.get_running_loop()):
            since = time.monotonic()
            while not (socket := await _connect(server)):
                await asyncio.sleep(min(1, 0.02 + (time.monotonic() - since) / 20))
            return socket
    finally:
        is_queued.clear()


async def _connect(server: OpenEnvServer) -> "ClientConnection | None":
    """Returns None if the server is full. It gets no pings, which it cannot answer during a step that blocks it."""
    from websockets.asyncio.client import connect

    url, settings = f"ws{server.url.removeprefix('http')}/ws", server.settings
    options: dict[str, Any] = {"ping_interval": None, "max_size": None, "open_timeout": settings.max_wait}
    async with contextlib.AsyncExitStack() as stack:
        socket = await stack.enter_async_context(await connect(url, additional_headers=settings.headers, **options))
        answer = await _ask(server, socket, "state")
        if answer.get("code") in ("FACTORY_ERROR", "SESSION_ERROR"):
            raise RunError(f"The OpenEnv server opened no session: {answer.get('message')}")
        if answer.get("code") == _FULL:
            return None
        stack.pop_all()
        return socket


@functools.cache
def _queue(url: str, loop: asyncio.AbstractEventLoop) -> asyncio.Lock:
    return asyncio.Lock()
