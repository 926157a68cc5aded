"""What the `python` tool runs inside the sandbox."""

import ast
import marshal
import os
import sys
from collections.abc import Callable

_FILE = "script.py"


def main(started: Callable[[], object]) -> None:
    source = marshal.loads(sys.stdin.buffer.read())
    started()
    if (child := os.fork()) == 0:  # The model's code must not be process 1, which could outlive the sandbox's owner.
        os.setsid()
        _run(source)
        return
    _, status = os.waitpid(child, 0)
    if os.WIFSIGNALED(status):
        print(f"Killed by signal {os.WTERMSIG(status)}.", flush=True)
    try:
        os.killpg(child, 9)
    finally:
        os._exit(0)


def _run(source: str) -> None:
    """As in a notebook, the value of a last expression is printed too."""
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    module = sys.modules["__main__"] = type(sys)("__main__")
    if "random" in source:
        __import__("random").seed(0)
    try:
        tree = ast.parse(source, _FILE)
        last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
        exec(compile(tree, _FILE, "exec"), vars(module))
        if isinstance(last, ast.Expr):
            sys.displayhook(eval(compile(ast.Expression(last.value), _FILE, "eval"), vars(module)))
    except Exception as error:
        print(_explained(error))


def _explained(error: Exception) -> str:
    """One line, as a traceback would use up the model's tokens."""
    import traceback

    lines = [line for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_code.co_filename == _FILE]
    return f"{type(error).__name__}: {error}" + (f" (line {lines[-1]})" if lines else "")
