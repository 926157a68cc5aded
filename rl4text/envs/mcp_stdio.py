"""MCP's stdio transport. The `mcp` package's own leaves the server running if this process is killed."""

import asyncio
import contextlib
import os
import signal
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rl4text.workers.process import start_guard

_GRACE = 2
"""Seconds that a server gets to exit after its input closes, and again after SIGTERM."""


@contextlib.asynccontextmanager
async def stdio_transport(command: Sequence[str], env: Mapping[str, str], folder: Path | None) -> AsyncIterator[Any]:
    """Starts a server, and yields the streams from it and to it. Its whole process group ends with the block."""
    import anyio
    from mcp.client.stdio import get_default_environment
    from mcp.shared.message import SessionMessage
    from mcp.types import jsonrpc_message_adapter

    async def read(stdout: Any) -> None:
        with received:
            async for line in stdout:
                with contextlib.suppress(ValueError, anyio.BrokenResourceError):  # A server may print other lines.
                    message = jsonrpc_message_adapter.validate_json(line.decode(errors="replace"), by_name=False)
                    await received.send(SessionMessage(message))

    async def write(stdin: Any) -> None:
        with to_send:
            async for each in to_send:
                stdin.write(f"{each.message.model_dump_json(by_alias=True, exclude_unset=True)}\n".encode())

    pipe, variables = asyncio.subprocess.PIPE, get_default_environment() | dict(env)
    with start_guard(0) as guard:
        process = await asyncio.create_subprocess_exec(
            *command, stdin=pipe, stdout=pipe, env=variables, cwd=folder, process_group=guard.pid, limit=sys.maxsize
        )
        received, from_server = anyio.create_memory_object_stream[SessionMessage]()
        to_server, to_send = anyio.create_memory_object_stream[SessionMessage]()
        tasks = [asyncio.create_task(each) for each in (read(process.stdout), write(process.stdin), process.wait())]
        try:
            with from_server, to_server:
                yield from_server, to_server
        finally:
            assert process.stdin is not None
            process.stdin.close()
            for number in signal.SIGTERM, signal.SIGKILL:
                await asyncio.wait(tasks, timeout=_GRACE)
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(guard.pid, number)
