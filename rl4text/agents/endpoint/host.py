"""The worker's side of an episode: it runs the user's function or program, and stops it when its time is up.

Coroutines share the worker's event loop, each `def` call has a thread, and each program a process group. `env.timeout`
counts only the agent's own time, so the worker keeps a connection on which the endpoint says whose turn it is.
"""

import asyncio
import contextlib
import functools
import inspect
import os
import tempfile
from collections.abc import Callable
from typing import IO, Any, NamedTuple

import psutil

from rl4text.agents.endpoint.apis.common import MODEL
from rl4text.agents.endpoint.user_agent import CONNECTION
from rl4text.envs.settings import Program
from rl4text.errors import UsageError
from rl4text.rewards import extras
from rl4text.rewards.conventions import Signature
from rl4text.support.storage import json_line
from rl4text.support.user_code import load_object
from rl4text.workers import deadlines
from rl4text.workers.deadlines import Overdue, Timer
from rl4text.workers.jobs import Failure, attempt
from rl4text.workers.process import start_guard

STATUS_ROUTE = "/rl4text/status"
MODELS_TURN, AGENTS_TURN = b"model\n", b"agent\n"
"""The lines of that route's answer."""

MAX_OUTPUT_BYTES = 1 << 20
"""Of what a program prints, only so much of the end is its result."""
_ERROR_BYTES = 2000
_WITHHELD_PREFIXES = ("ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN", "CLAUDE_CODE_USE_", "OPENAI_PROXY")
"""A program does not inherit these variables, which hold a real key or make a client bypass the endpoint."""


class AgentCall(NamedTuple):
    inputs: dict[str, Any]
    api_key: str


class AgentHost:
    def __init__(
        self, source: str | Callable[..., Any] | Program, address: tuple[str, int], timeout: float, _slot: int
    ) -> None:
        self._address, self._timeout, (host, port) = address, timeout, address
        self._url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
        for name in "no_proxy", "NO_PROXY":  # Or clients would send their calls to the user's proxy.
            others = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
            os.environ[name] = others if others == "*" else ",".join(filter(None, [others, host]))
        os.environ.setdefault("OPENAI_AGENTS_DISABLE_TRACING", "1")  # Or each episode would be uploaded to OpenAI.
        self._agent: Any = load_object(source, reread=False) if isinstance(source, str) else source
        self._own_children = set(psutil.Process().children())

    def is_loaded(self, _: Any) -> bool:
        return True

    async def run(self, given: AgentCall) -> extras.Packed | Failure:
        """Returns the agent's result under the key `result`."""
        with deadlines.queueing(), contextlib.ExitStack() as stack:  # The pool then ends only a worker that is stuck.
            reader, writer = await self._connect(given.api_key)
            stack.callback(writer.close)
            timer = Timer(self._timeout, alarm=True)
            playing, following = (
                asyncio.create_task(self._play(given, timer)),
                asyncio.create_task(_follow(reader, timer)),
            )
            await asyncio.wait([playing, following], return_when=asyncio.FIRST_COMPLETED)
            following.cancel()
            if playing.cancel():
                await asyncio.wait([playing])
        outcome = Failure("The agent was stopped.", lingers=True) if playing.cancelled() else playing.result()
        if not isinstance(outcome, Failure):
            return extras.pack({"result": outcome})
        if isinstance(self._agent, Program):
            return Failure(outcome.message)
        # A thread or a process that the function has left behind ends with the worker, once that is idle.
        has_children = bool({*psutil.Process().children()} - self._own_children)
        return Failure(outcome.message, lingers=outcome.lingers or has_children)

    async def _connect(self, api_key: str) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        try:
            reader, writer = await asyncio.open_connection(*self._address)
        except OSError as error:
            advice = "On a cluster, set env.endpoint_host to the address at which workers reach the trainer."
            raise UsageError(f"A worker cannot reach the endpoint at {self._url} ({error}). {advice}") from None
        writer.write(f"GET {STATUS_ROUTE} HTTP/1.1\r\nHost: rl4text\r\nX-Api-Key: {api_key}\r\n\r\n".encode())
        return reader, writer

    async def _play(self, given: AgentCall, timer: Timer) -> Any:
        try:
            if isinstance(self._agent, Program):
                return await self._run_program(self._agent, given, timer)
            signature = Signature.of(self._agent)
            connection = zip(CONNECTION, (f"{self._url}/v1", given.api_key, MODEL), strict=True)
            named = {name: value for name, value in connection if signature.takes_kwargs or name in signature.names}
            call = functools.partial(attempt, functools.partial(self._agent, **given.inputs, **named))
            result = call() if inspect.iscoroutinefunction(self._agent) else await timer.call_on_thread(call)
            return await timer.wait(result) if inspect.isawaitable(result) else result
        except Overdue:
            return Failure(f"The agent did not call the model for {timer.seconds:g} s (env.timeout).", lingers=True)
        except Exception as error:
            return Failure.of(error)

    async def _run_program(self, program: Program, given: AgentCall, timer: Timer) -> str | Failure:
        """Its input and output are files, as a pipe would stay open in whatever it leaves running."""
        variables = {
            **{name: value for name, value in os.environ.items() if not name.startswith(_WITHHELD_PREFIXES)},
            **dict.fromkeys(["OPENAI_BASE_URL", "OPENAI_API_BASE"], f"{self._url}/v1"),
            **dict.fromkeys(["ANTHROPIC_BASE_URL", "ANTHROPIC_API_URL", "ANTHROPIC_API_BASE"], self._url),
            **dict.fromkeys(["OPENAI_API_KEY", "ANTHROPIC_API_KEY"], given.api_key),
            **dict.fromkeys(["OPENAI_MODEL", "ANTHROPIC_MODEL"], MODEL),
        }
        with contextlib.ExitStack() as stack:
            stdin, stdout, stderr = (stack.enter_context(tempfile.TemporaryFile()) for _ in range(3))
            stdin.write(f"{json_line(given.inputs)}\n".encode())
            stdin.seek(0)
            guard = stack.enter_context(start_guard(0))
            process = await asyncio.create_subprocess_exec(
                *program.command, stdin=stdin, stdout=stdout, stderr=stderr, env=variables, process_group=guard.pid
            )
            stack.callback(_kill_descendants, process)
            if status := await timer.wait(process.wait()):
                return Failure(f"The agent exited with status {status}:\n{_end_of(stderr, _ERROR_BYTES)}")
            return _end_of(stdout, MAX_OUTPUT_BYTES)


async def _follow(reader: asyncio.StreamReader, timer: Timer) -> None:
    """Stops the timer while the agent waits for the model, and then starts it anew. Returns if the episode must end."""
    with contextlib.suppress(ConnectionError):
        async for line in reader:  # The headers and the chunks' sizes are other lines.
            if line in (MODELS_TURN, AGENTS_TURN):
                timer.left = timer.seconds if line == AGENTS_TURN else deadlines.A_YEAR


def _kill_descendants(process: asyncio.subprocess.Process) -> None:
    """The guard ends the program's group. This ends what has left that group, if the program still runs."""
    with contextlib.suppress(psutil.Error):
        for descendant in psutil.Process(process.pid).children(recursive=True) if process.returncode is None else ():
            with contextlib.suppress(psutil.Error):
                descendant.kill()


def _end_of(file: IO[bytes], n_bytes: int) -> str:
    file.seek(max(0, file.seek(0, os.SEEK_END) - n_bytes))
    return file.read().decode(errors="replace").strip()
