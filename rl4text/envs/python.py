"""The ready-made `python` tool."""

from collections.abc import Callable

from rl4text.support.sandbox import Sandbox

_STOPPED = {
    "time": "ran out of time",
    "memory": "ran out of memory",
    "output": "printed too much",
    "processes": "started too many processes",
}


def python_tool(*, time_limit: float = 3.0, memory_limit: int = 1024, sandbox: bool = True) -> Callable[[str], str]:
    """A tool called `python`, which runs the model's code in a new sandbox at each call, and returns what it printed.

    `time_limit` is seconds of CPU time, and `memory_limit` MiB. With `sandbox` false, the code runs with the user's own
    permissions.
    """
    runner = Sandbox.parse({"time_limit": time_limit, "memory_limit": memory_limit, "sandbox": sandbox})
    runner.check()

    def python(code: str) -> str:
        """Runs a Python script and returns what it prints. Nothing is kept between calls.

        Args:
            code: The script.
        """
        output, exceeded = runner.run(["rl4text.envs.python_script"], code)
        if exceeded:  # First, as a long result is cut.
            return f"Error: the code {_STOPPED[exceeded]}.\n{output}".rstrip()
        return output.rstrip() or "(no output)"

    vars(python)["_takes_a_core"] = True  # More calls than cores would use up each other's timeout, and the memory.
    return python
