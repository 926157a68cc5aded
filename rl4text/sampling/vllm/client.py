"""One server's routes, and which of their failures are worth another try."""

import asyncio
import os
import socket
from typing import Any

import httpx2

from rl4text.errors import printable

API_KEY = "VLLM_API_KEY"
"""The variable from which `vllm serve` takes its key too."""

_CONNECT_SECONDS, _CALL_SECONDS = 10, 60

# A host that loses power closes no connection, and a long turn is silent for minutes.
_KEEPALIVE = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)] + [
    (socket.IPPROTO_TCP, getattr(socket, name), value)
    for name, value in (("TCP_KEEPIDLE", 30), ("TCP_KEEPINTVL", 10), ("TCP_KEEPCNT", 3))
    if hasattr(socket, name)
]


class Unavailable(Exception):
    """Trying again may help."""


class Failed(Unavailable):
    """The server ran into an error of its own."""


class Rejected(Exception):
    """The server will say the same again."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"{status} {message}")
        self.status = status
        self.lacks_route = status == 404 and message == "Not Found"


class Client:
    def __init__(self, url: str, max_wait: float) -> None:
        address = httpx2.URL(url.rstrip("/").removesuffix("/v1"))
        self.url, self.max_wait = str(address.copy_with(userinfo=b"")), max_wait
        # uvicorn closes a connection that has been idle for 5 s.
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=None, keepalive_expiry=2)
        transport = httpx2.AsyncHTTPTransport(limits=limits, socket_options=_KEEPALIVE)
        headers = {"Authorization": f"Bearer {key}"} if (key := os.environ.get(API_KEY)) else None
        self._http = httpx2.AsyncClient(base_url=address, headers=headers, transport=transport, trust_env=False)

    async def ask(self, route: str, body: dict[str, Any] | None = None, seconds: float | None = None) -> Any:
        """For a call that may be repeated, and whose loss would waste a load of weights, or finished samples."""
        for pause in 0.02, 0.1:
            try:
                return await self.ask_once(route, body, seconds)
            except Unavailable as error:
                if isinstance(error.__cause__, httpx2.TimeoutException):
                    raise
            await asyncio.sleep(pause)
        return await self.ask_once(route, body, seconds)

    async def ask_once(self, route: str, body: dict[str, Any] | None = None, seconds: float | None = None) -> Any:
        """The answer's JSON, or None for a plain text. Without a body it is a GET."""
        method, seconds = "GET" if body is None else "POST", seconds or min(self.max_wait, _CALL_SECONDS)
        try:
            timeout = httpx2.Timeout(seconds, connect=min(seconds, _CONNECT_SECONDS))
            response = await self._http.request(method, route, json=body, timeout=timeout)
            answer = response.json() if "json" in response.headers.get("content-type", "") else None
        except (httpx2.RequestError, ValueError) as error:
            raise Unavailable(f"{type(error).__name__} at {route}") from error
        if response.is_success:
            return answer
        status, message = response.status_code, _message_in(answer) or response.reason_phrase
        if status == 500:
            raise Failed(message)
        raise Unavailable(f"{status} {message}") if status > 500 or status in (408, 429) else Rejected(status, message)

    async def close(self) -> None:
        await self._http.aclose()


def _message_in(answer: Any) -> str | None:
    error = answer.get("error") if isinstance(answer, dict) else None
    return printable(str(error.get("message"))[:500]) if isinstance(error, dict) else None
