"""The tools of an MCP server, through the `mcp` package."""

import asyncio
import base64
import contextlib
import functools
import json
import time
from collections.abc import AsyncIterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BeforeValidator, Field, model_validator

from rl4text.envs.connections import Connection, ConnectionLost
from rl4text.envs.mcp_stdio import stdio_transport
from rl4text.envs.tool_schemas import ServerTool, standard_schema
from rl4text.errors import RunError, UsageError, suggestion
from rl4text.support.environ import expand
from rl4text.support.imports import require
from rl4text.support.settings import Positive, Section, SettingError, listed
from rl4text.workers.deadlines import Timer, queueing

if TYPE_CHECKING:
    from mcp import Client

_Text = Annotated[str, BeforeValidator(lambda value: str(value) if isinstance(value, int | float | Path) else value)]
"""YAML reads a port or a count as a number."""

_NOT_SERVED = (401, 403, 429, 502, 503, 504)
"""With these HTTP statuses, a request has not reached a tool."""

_listings: dict[str, list[dict[str, Any]]] = {}
_shared: dict[str, Connection["Client"]] = {}
"""Both are by a server's settings, for all the environments of a process."""


class McpSettings(Section):
    mcp: str | Annotated[list[_Text], Field(min_length=1)]
    """A URL, or a command with its arguments."""
    only: Annotated[list[str], BeforeValidator(listed)] | None = None
    shared: bool = False
    """Whether a worker's episodes share one session, which is right only for a server without state."""
    env: dict[str, _Text] = {}
    headers: dict[str, _Text] = {}
    max_wait: Positive = 60

    @model_validator(mode="after")
    def _fits_its_transport(self) -> "McpSettings":
        is_url = isinstance(self.mcp, str)
        if isinstance(self.mcp, str) and not self.mcp.startswith(("http://", "https://")):
            raise SettingError(["mcp"], "{key} should be an http or https URL, or a list such as [python, server.py].")
        if self.env if is_url else self.headers:
            key, other = ("env", "command") if is_url else ("headers", "URL")
            raise SettingError([key], f"{{key}} applies only to a server that is given by its {other}.")
        return self


class McpServer:
    """One environment's use of a server. An episode's session opens at its first call."""

    def __init__(self, source: Mapping[str, Any]) -> None:
        try:
            self._settings = McpSettings.parse(expand(dict(source)))
        except SettingError as error:  # Its key counts from this entry, and not from the top of the config.
            raise UsageError(f"An MCP server: {error}") from None
        require("mcp", "mcp")
        self._key = self._settings.model_dump_json()
        self._sessions: dict[str, Connection[Client]] = {}

    def tools(self) -> list[ServerTool]:
        if self._key not in _listings:
            _listings[self._key] = self._list()
        schemas = {schema["function"]["name"]: schema for schema in _listings[self._key]}
        for name in set(self._settings.only or ()) - schemas.keys():
            raise UsageError(f"The MCP server has no tool {name}. {suggestion(name, schemas)}")
        names = self._settings.only or schemas
        return [ServerTool(schemas[name], functools.partial(self._call, name), self.end_session) for name in names]

    def end_session(self, wait: float) -> None:
        if session := self._sessions.pop(self._key, None):
            session.close(wait)

    def _list(self) -> list[dict[str, Any]]:
        async def all_pages(client: "Client") -> list[Any]:
            pages = [await client.list_tools()]
            while pages[-1].next_cursor:
                pages.append(await client.list_tools(cursor=pages[-1].next_cursor))
            return [tool for page in pages for tool in page.tools]

        connection = Connection(functools.partial(_connect, self._settings, Path.cwd()))
        try:
            tools = connection.submit(all_pages).result(self._settings.max_wait)
        except Exception as error:
            raise UsageError(f"{self._name} did not list its tools: {self._explain(error)}") from None
        finally:
            connection.close(wait=5)
        if not tools:
            raise UsageError(f"{self._name} has no tools.")
        return [
            standard_schema({"name": t.name, "description": t.description, "parameters": t.input_schema}) for t in tools
        ]

    async def _call(self, name: str, arguments: dict[str, Any], timer: Timer) -> Any:
        from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError

        with queueing():
            session = await self._session()
        try:
            result = await timer.wait(asyncio.wrap_future(session.submit(lambda it: it.call_tool(name, arguments))))
        except (ConnectionClosedError, SessionNotFoundError) as error:
            session.close()
            if self._own_sessions.get(self._key) is session:
                del self._own_sessions[self._key]
            raise ConnectionLost(f"{self._name} dropped its session: {self._explain(error)}") from None
        except MCPError as error:
            return f"Error: {error}"
        return content_of(result.model_dump(mode="json"))

    @property
    def _own_sessions(self) -> dict[str, Connection["Client"]]:
        return _shared if self._settings.shared else self._sessions

    async def _session(self) -> Connection["Client"]:
        """Returns an open session. A server at a URL may be restarting, and so is tried again."""
        deadline, sessions = time.monotonic() + self._settings.max_wait, self._own_sessions
        while True:
            if self._key not in sessions:
                folder = None if self._settings.shared else Path.cwd()
                sessions[self._key] = Connection(functools.partial(_connect, self._settings, folder))
            session = sessions[self._key]
            try:
                await asyncio.wait_for(asyncio.wrap_future(session.client), max(0.1, deadline - time.monotonic()))
                return session
            except Exception as error:
                session.close()
                if sessions.get(self._key) is session:
                    del sessions[self._key]
                if not isinstance(self._settings.mcp, str) or time.monotonic() > deadline:
                    raise RunError(f"{self._name} opened no session: {self._explain(error)}") from None
            await asyncio.sleep(0.5)

    @property
    def _name(self) -> str:
        """Names the server without its URL or arguments, which may hold a secret."""
        mcp = self._settings.mcp
        return "The MCP server at that URL" if isinstance(mcp, str) else f"The MCP server started by {mcp[0]}"

    def _explain(self, error: Exception) -> str:
        import httpx2

        if isinstance(error, TimeoutError):
            return f"it gave no answer within {self._settings.max_wait:g} s, its max_wait."
        if isinstance(error.__cause__, httpx2.NetworkError):  # Other errors of httpx2 may quote a header.
            return str(error.__cause__) or str(error)
        return f"{type(error).__name__}: {error}"


@contextlib.asynccontextmanager
async def _connect(settings: McpSettings, folder: Path | None) -> AsyncIterator["Client"]:
    import httpx2
    from mcp import Client
    from mcp.client.streamable_http import streamable_http_client

    async def check_status(response: httpx2.Response) -> None:
        """`mcp` would give the model such a refusal as its tool's error, though no call of that session can work."""
        request, status = response.request, response.status_code
        is_refused = status in _NOT_SERVED or (status >= 400 and "mcp-session-id" in request.headers)
        if is_refused and request.method == "POST":
            raise httpx2.NetworkError(f"status {status}")

    if not isinstance(settings.mcp, str):
        async with Client(stdio_transport(settings.mcp, settings.env, folder), validate_tool_results=False) as client:
            yield client
        return
    http = httpx2.AsyncClient(headers=settings.headers, timeout=None, event_hooks={"response": [check_status]})
    async with http, contextlib.AsyncExitStack() as stack:
        # The protocol's versions since 2026 have no sessions, so they are only for a server that speaks no other.
        for mode in "legacy", "auto":
            transport = streamable_http_client(
                settings.mcp, http_client=http, max_sse_event_size=None, keep_open_on_network_error=True
            )
            try:
                client = await stack.enter_async_context(Client(transport, mode=mode, validate_tool_results=False))
                break
            except Exception:
                if mode == "auto":
                    raise
        yield client


def content_of(result: Mapping[str, Any]) -> Any:
    """Returns an MCP result, given as JSON, as a tool of ours would return it: a list of texts and images."""

    def part(block: Mapping[str, Any]) -> dict[str, Any]:
        if block["type"] == "image":
            return {"type": "image", "image": base64.b64decode(block["data"])}
        inner = block.get("resource") or block
        text = inner.get("text")
        return {"type": "text", "text": f"({block['type']} {inner.get('uri', 'left out')})" if text is None else text}

    newline = {"type": "text", "text": "\n"}
    parts = [each for block in result.get("content") or () for each in (newline, part(block))][1:]
    if not parts and result.get("structured_content") is not None:
        parts = [{"type": "text", "text": json.dumps(result["structured_content"], ensure_ascii=False)}]
    is_unmarked = result.get("is_error") and not (parts and parts[0].get("text", "").startswith("Error"))
    return [{"type": "text", "text": "Error: "}, *parts] if is_unmarked else parts or ""
