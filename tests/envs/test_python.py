"""The `python` tool, and through it the sandbox's guards. Each test stays small even if its guard fails."""

import os
import pickle
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import psutil
import pytest

from rl4text import UsageError, python_tool
from rl4text.envs.tools import Tool
from rl4text.support.sandbox.usage import Usage
from tests.envs.talk import call, make, play

pytestmark = pytest.mark.usefixtures("bwrap")


@pytest.mark.parametrize(
    ("code", "result"),
    [
        ("print('é')\n6 * 7", "é\n42"),
        ("x = 1", "(no output)"),
        ("print(1)\n[][0]", "1\nIndexError: list index out of range (line 2)"),
        ("print(", "SyntaxError: '(' was never closed (script.py, line 1)"),
        ("input()", "EOFError: EOF when reading a line (line 1)"),
        ("import os\nos.kill(0, 9)", "Killed by signal 9."),
        ("import multiprocessing\nmultiprocessing.Pool(2).map(abs, [-1])", "[1]"),
    ],
)
def test_the_tool_returns_what_the_code_prints(code, result):
    assert python_tool()(code) == result


def test_it_is_named_in_a_config_and_reaches_a_worker():
    tool = Tool("python")
    assert (tool.name, list(tool.signature.parameters)) == ("python", ["code"])
    assert pickle.loads(cloudpickle.dumps(tool.function))("1 + 1") == "2"
    with pytest.raises(UsageError, match="time_limit"):
        python_tool(time_limit=0)


def test_the_model_calls_it_in_an_episode():
    episode = play(make(tools=["python"], tool_timeout=200), call("python", code="print(6 * 7)"), "It is 42.")
    assert episode.results == ["42"] and "Runs a Python script" in episode.prompt


def test_calls_at_once_share_nothing():
    code = "import os\nopen('{}', 'w')\nlist(filter(os.path.isfile, os.listdir()))"
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(python_tool(), map(code.format, range(4)))) == [f"['{n}']" for n in range(4)]


@pytest.mark.parametrize("sandbox", [True, False])
def test_only_the_sandbox_hides_files_and_the_network(sandbox, tmp_path, monkeypatch):
    monkeypatch.setenv("MY_SECRET", "hunter2")
    python = python_tool(sandbox=sandbox)
    assert "hunter2" not in python("import os\nos.environ")
    assert python(f"import os\n[*map(os.path.exists, {[__file__, str(tmp_path)]})]") == str([not sandbox] * 2)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        connects = python(f"import socket\nsocket.socket().connect_ex({listener.getsockname()}) == 0")
    assert connects == str(not sandbox)


def test_only_scratch_folders_can_be_written():
    code = "import os, sys\n[p for p in ['/', '/dev', '/tmp', '/usr/lib', *sys.path] if os.access(p, os.W_OK)]"
    assert python_tool()(code) == "['/tmp']"


FORKS = """
import os, time
for n in range({}):
    if not os.fork():
        {}
        time.sleep(20)
        os._exit(0)
"""


@pytest.mark.parametrize(
    ("code", "result"),
    [
        ("len(bytearray(200 << 20))", "MemoryError"),
        (FORKS.format(3, "kept = b'x' * (50 << 20)") + "time.sleep(20)", "Error: the code ran out of memory."),
        ("print('x' * (2 << 20))", "Error: the code printed too much.\nxxx"),
        ("for name in 'ab': open(name, 'wb').write(bytes(40 << 20))", "OSError: [Errno 28]"),
    ],
)
def test_memory_output_and_files_are_limited(code, result):
    assert python_tool(memory_limit=128)(code).startswith(result)


def test_processes_are_limited():
    assert python_tool()(FORKS.format(80, "pass")).startswith("BlockingIOError")


def until(condition):
    while not (result := condition()):
        time.sleep(0.02)
    return result


def sleepers(marker):
    found = psutil.process_iter(["cmdline"])
    return [process for process in found if process.info["cmdline"] == ["sleep", marker]]


def test_nothing_outlives_a_call():
    marker = f"30.{os.getpid()}1"
    code = f"import subprocess\nsubprocess.Popen(['sleep', '{marker}'], start_new_session=True)\nprint('started')"
    assert python_tool()(code) == "started" and not sleepers(marker)


def test_nothing_outlives_a_killed_owner():
    marker = f"200.{os.getpid()}2"
    code = f"import os; os.execvp('sleep', ['sleep', '{marker}'])"
    with subprocess.Popen(
        [sys.executable, "-c", f"import rl4text; rl4text.python_tool(time_limit=99)({code!r})"]
    ) as owner:
        found = until(lambda: sleepers(marker))
        owner.kill()
    assert psutil.wait_procs(found, timeout=100)[1] == []


def test_time_spent_waiting_for_a_core_hardly_counts():
    """Ticks with no time between them are what a process sees that is ready and never gets to run."""
    spin = """
import threading
def spin():
    print(flush=True)
    while True: pass
threading.Thread(target=spin).start()
"""
    with subprocess.Popen([sys.executable, "-S", "-c", spin], stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            usage = Usage(process.pid)
            for _ in range(50):
                usage.look()
            cpu = sum(psutil.Process(process.pid).cpu_times()[:2])
        finally:
            process.kill()
    assert usage.seconds < cpu + 1  # 50 ticks of sleep would count as 5 s.
