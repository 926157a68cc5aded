"""The HTTP side of the endpoint: an ASGI application on uvicorn, which runs on the package's event loop."""

import asyncio
import contextlib
import hashlib
import json
import re
import resource
import secrets
import socket
from collections.abc import Awaitable, Callable, Iterable, Iterator
from types import ModuleType
from typing import Any

import uvicorn

from rl4text.agents.endpoint.apis import chat_completions, messages, responses
from rl4text.agents.endpoint.apis.common import MODEL, Json, Refusal
from rl4text.agents.endpoint.host import AGENTS_TURN, MODELS_TURN, STATUS_ROUTE
from rl4text.agents.endpoint.session import EpisodeSession
from rl4text.errors import UsageError
from rl4text.support import event_loop
from rl4text.support.settings import SettingError

MAX_REQUEST_BYTES = 8 << 20

_COUNT_TOKENS = "/messages/count_tokens"
_APIS = {"/chat/completions": chat_completions, "/responses": responses, "/messages": messages, _COUNT_TOKENS: messages}
_VERSIONS = re.compile(r"^(/v1)+")
"""Anthropic's client adds its own to the base URL that OpenAI's needs."""
_PAUSE_WITHOUT_KEY = 0.2
"""Seconds. An agent that has outlived its episode on a thread may go on calling, and must not take up a core."""
_OPEN_FILES = 10240
"""An episode holds two connections or more. This is the most that macOS allows."""

_Receive = Callable[[], Awaitable[Any]]
_Send = Callable[[Any], Awaitable[None]]


class Endpoint:
    """It listens on a free port of `host` until it is closed."""

    def __init__(self, host: str) -> None:
        self._sessions: dict[str, EpisodeSession] = {}
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            listener = socket.create_server((host, 0), family=family, backlog=4096)
        except OSError as error:
            problem = f"should be an address of this machine. Listening on {host} failed: {error}"
            raise SettingError(["env", "endpoint_host"], f"{{key}} {problem}") from None
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Or each answer's body would wait for 40 ms.
        self.address = host, listener.getsockname()[1]
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < _OPEN_FILES:  # Workers that start later inherit it.
            resource.setrlimit(resource.RLIMIT_NOFILE, (_OPEN_FILES if hard < 0 else min(hard, _OPEN_FILES), hard))
        quiet: Json = {"log_config": None, "access_log": False, "lifespan": "off", "ws": "none", "proxy_headers": False}
        timeouts: Json = {"timeout_keep_alive": 600, "timeout_graceful_shutdown": 1}
        self._server = uvicorn.Server(uvicorn.Config(self, backlog=4096, **quiet, **timeouts))
        self._serving = asyncio.run_coroutine_threadsafe(self._server.serve([listener]), event_loop.Caller().loop)

    @contextlib.contextmanager
    def serving(self, session: EpisodeSession) -> Iterator[str]:
        """Yields a new API key, which leads to the session until the block ends."""
        self._sessions[key := f"sk-{secrets.token_urlsafe(24)}"] = session
        try:
            yield key
        finally:
            self._sessions.pop(key).close()

    def close(self) -> None:
        self._server.should_exit = True
        self._serving.result()

    async def __call__(self, scope: Any, receive: _Receive, send: _Send) -> None:
        headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}
        route = scope["method"], _VERSIONS.sub("", scope["path"])
        api = _APIS.get(route[1], messages if "anthropic-version" in headers else chat_completions)
        keys = headers.get("authorization", "").partition(" ")[2], headers.get("x-api-key", "")
        session = self._sessions.get(keys[0]) or self._sessions.get(keys[1])
        try:
            if session is None or session.is_closed:
                await asyncio.sleep(_PAUSE_WITHOUT_KEY)
                raise Refusal("The API key is not that of an episode under way.", "invalid_api_key", 401)
            if route == ("GET", STATUS_ROUTE):
                await _send_status(send, session)
            elif route == ("GET", "/models"):
                model = {"id": MODEL, "object": "model", "created": 0, "owned_by": "rl4text"}
                await _send_json(send, {"object": "list", "data": [model]})
            elif route[0] == "POST" and route[1] in _APIS:
                await _answer(api, route[1], headers, receive, send, session)
            else:
                raise Refusal(f"rl4text's endpoint has no route {' '.join(route):.200}.", "unknown_url", 404)
        except Refusal as refusal:
            if session is not None:
                session.note_refusal(refusal.with_traceback(None))
            await _send_json(send, api.error(refusal), refusal.status)


async def _answer(
    api: ModuleType, path: str, headers: dict[str, str], receive: _Receive, send: _Send, session: EpisodeSession
) -> None:
    data = await _read_body(receive, int(headers.get("content-length", 0)))
    hung_up = asyncio.ensure_future(receive())
    try:
        request = api.read(body := json.loads(data))
        if path == _COUNT_TOKENS:
            await _send_json(send, {"input_tokens": len(session.history.encode(request).ids)})
            return
        is_retry = headers.get("x-stainless-retry-count", "0") != "0"
        answer = await session.answer(request, hashlib.sha256(data).digest(), hung_up, is_retry=is_retry)
        if answer is not None and body.get("stream"):
            await _send(send, 200, "text/event-stream", "".join(_server_sent(api.events(answer, body))))
        elif answer is not None:
            await _send_json(send, api.write(answer, body))
    except UsageError as error:  # The chat template has refused it.
        raise Refusal(str(error)) from None
    except KeyError as error:
        raise Refusal(f"The request lacks the field {error}.") from None
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise Refusal(f"The request is malformed: {error!s:.300}") from None
    finally:
        hung_up.cancel()


async def _read_body(receive: _Receive, n_announced: int) -> bytearray:
    data, has_more = bytearray(), True
    while max(n_announced, len(data)) <= MAX_REQUEST_BYTES:
        if not has_more:
            return data
        part = await receive()
        data += part.get("body", b"")
        has_more = part.get("more_body", False)
    raise Refusal(f"A request may have at most {MAX_REQUEST_BYTES >> 20} MiB.", "request_too_large", 413)


def _server_sent(events: Iterable[Json | str]) -> Iterator[str]:
    for event in events:
        name = f"event: {event['type']}\n" if isinstance(event, dict) and "type" in event else ""
        yield f"{name}data: {event if isinstance(event, str) else json.dumps(event)}\n\n"


async def _send_json(send: _Send, value: Json, status: int = 200) -> None:
    await _send(send, status, "application/json", json.dumps(value))


async def _send(send: _Send, status: int, content_type: str, text: str) -> None:
    headers = [(b"content-type", content_type.encode()), (b"content-length", b"%d" % len(data := text.encode()))]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": data})


async def _send_status(send: _Send, session: EpisodeSession) -> None:
    """Tells the agent's worker whose turn it is, for as long as the episode may go on."""
    await send({"type": "http.response.start", "status": 200, "headers": [(b"connection", b"close")]})
    async for is_waiting in session.waiting():
        await send(
            {"type": "http.response.body", "body": MODELS_TURN if is_waiting else AGENTS_TURN, "more_body": True}
        )
    await send({"type": "http.response.body"})
