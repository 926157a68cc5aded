"""Starts one of our programs in the sandbox, and watches it to its end."""

import contextlib
import functools
import importlib.util
import marshal
import math
import os
import re
import resource
import selectors
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from typing import IO, Annotated, Any, Literal, NamedTuple

import psutil
from pydantic import Field

from rl4text.errors import RunError
from rl4text.support.sandbox import bubblewrap
from rl4text.support.sandbox.usage import TICK, Usage
from rl4text.support.settings import Count, Positive, Section

MAX_PROCESSES = 64
"""Threads count as processes."""
MAX_OUTPUT_BYTES = 1 << 20

Limit = Literal["time", "memory", "output", "processes"]

_ENVIRONMENT = {
    "PATH": "/usr/bin:/bin",
    "LANG": "C.UTF-8",
    "PYTHONUTF8": "1",
    "PYTHONHASHSEED": "0",
    "PYTHONINTMAXSTRDIGITS": "0",
    # Threads and their heaps would use up the limits, and more so on a larger machine.
    **dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "MALLOC_ARENA_MAX"], "1"),
}
_STARTED = b"\0started\0"
_BOOT = f"""
import marshal, os, resource, site, sys
limits, packages, modules = marshal.loads(os.read(0, int(sys.argv.pop())))
for kind, limit in limits.items():
    resource.setrlimit(kind, (limit, limit))
sys.path += packages
site.setquit()
for name, code in modules:
    module = sys.modules[name] = type(sys)(name)
    exec(code, vars(module))
module.main(lambda: os.write(1, {_STARTED!r}))
"""


class Outcome(NamedTuple):
    output: str
    """Standard output and standard error, as one."""
    exceeded: Limit | None
    """The limit at which the program was stopped."""


class Sandbox(Section):
    """Each run gets a new one, so any number of threads may share this object."""

    time_limit: Positive
    """Seconds of CPU time. Code may sleep for twice as long."""
    memory_limit: Annotated[Count, Field(ge=64)]
    """MiB."""
    sandbox: bool
    """False keeps the limits, but runs without bubblewrap."""

    def check(self) -> None:
        """Raises `UsageError`, with the remedy, where there can be no sandbox."""
        self._command()

    def run(self, modules: Sequence[str], data: Any, *, parts: int = 1) -> Outcome:
        """Calls `main(started)` of the last of `modules`, which import only each other and the standard library.

        `main` calls `started()` before the model's code runs: an end before that raises `RunError`. It finds `data`,
        marshalled, on its standard input. In a program of several `parts`, any output restarts the clock.
        """
        setup = marshal.dumps((self._limits(parts), bubblewrap.PACKAGES, [(name, _code(name)) for name in modules]))
        with contextlib.ExitStack() as stack:
            stdin = stack.enter_context(tempfile.TemporaryFile())
            stdin.write(setup + marshal.dumps(data))
            stdin.seek(0)
            folder = None if self.sandbox else tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
            home = stack.enter_context(folder) if folder else "/tmp"
            process = subprocess.Popen(
                [*self._command(), bubblewrap.PYTHON, "-SsPB", "-c", _BOOT, str(len(setup))],
                stdin=stdin,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env={**_ENVIRONMENT, "HOME": home, "TMPDIR": home},
                cwd=home,
                start_new_session=True,  # It has no terminal to type into, and Ctrl-C does not fail its tests.
            )
            stack.enter_context(process)
            stack.callback(_kill, process)
            assert process.stdout
            output, exceeded = self._watch(process, process.stdout, restarts=parts > 1)
        before, started, after = output.partition(_STARTED)
        if not started:
            raise RunError(f"The sandbox did not start: {before.decode(errors='replace').strip() or exceeded}")
        if process.returncode < 0 and self.sandbox and not exceeded:
            raise RunError(f"The sandbox was ended from outside, by signal {-process.returncode}.")
        return Outcome(after[:MAX_OUTPUT_BYTES].decode(errors="replace"), exceeded)

    def _command(self) -> list[str]:
        return bubblewrap.command() if self.sandbox else []

    def _limits(self, parts: int) -> dict[int, int]:
        """What the kernel holds each process to. `_watch` holds their sum."""
        limits = {
            resource.RLIMIT_CPU: math.ceil(parts * (self.time_limit + 1)) + 5,  # In case the watcher is gone.
            resource.RLIMIT_FSIZE: bubblewrap.MAX_FILE_BYTES,
            resource.RLIMIT_NOFILE: 128,
            resource.RLIMIT_CORE: 0,
        }
        if sys.platform == "linux":
            limits[resource.RLIMIT_AS] = self.memory_limit << 20
        # Older kernels count all of the user's processes against this, and not only the sandbox's.
        if self.sandbox and [*map(int, re.findall(r"\d+", os.uname().release))] >= [5, 14]:
            limits[resource.RLIMIT_NPROC] = MAX_PROCESSES
        hard = {kind: resource.getrlimit(kind)[1] for kind in limits}
        return {k: limit if hard[k] == resource.RLIM_INFINITY else min(limit, hard[k]) for k, limit in limits.items()}

    def _watch(self, process: subprocess.Popen[bytes], pipe: IO[bytes], restarts: bool) -> tuple[bytes, Limit | None]:
        output, usage, next_look = bytearray(), Usage(process.pid), time.monotonic() + TICK
        with selectors.PollSelector() as selector:
            selector.register(pipe, selectors.EVENT_READ)
            while True:
                ended = process.poll() is not None
                if selector.select(0 if ended else max(next_look - time.monotonic(), 0)):
                    if not (chunk := os.read(pipe.fileno(), 1 << 16)):
                        process.wait()  # Our program holds the pipe to its end.
                        return bytes(output), None
                    if restarts or not output:
                        usage.restart()
                    output += chunk
                    if len(output) > MAX_OUTPUT_BYTES:
                        return bytes(output), "output"
                elif ended:
                    return bytes(output), None
                if time.monotonic() >= next_look:
                    usage.look()
                    next_look = time.monotonic() + TICK
                    if exceeded := self._exceeded(usage):
                        return bytes(output), exceeded

    def _exceeded(self, usage: Usage) -> Limit | None:
        if usage.seconds > self.time_limit:
            return "time"
        if usage.memory > self.memory_limit << 20:
            return "memory"
        return "processes" if usage.threads > 2 * MAX_PROCESSES else None


@functools.cache
def _code(module: str) -> Any:
    spec: Any = importlib.util.find_spec(module)
    return spec.loader.get_code(module)


def _kill(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        processes = Usage(process.pid).processes()
        with contextlib.suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
        for other in processes:  # Without bubblewrap, nothing else would end those that left the group.
            with contextlib.suppress(psutil.Error):
                other.kill()
