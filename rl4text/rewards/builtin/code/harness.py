"""Runs the tests in one process and the solution in another, and prints 1 or 0 for each test.

The solution's process is forked before the tests are read, and keeps none of this one's files. So it cannot see what is
expected, change a test, or print a verdict.
"""

from __future__ import annotations

import gc
import marshal
import math
import os
import sys
from _signal import SIG_DFL, SIGINT, SIGKILL, signal

from rl4text.rewards.builtin.code.remote import Gone, Link

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator
    from typing import Any

_PR_SET_DUMPABLE = 4
_TOLERANCE = 1e-6


def main(started: Callable[[], object]) -> None:
    requests, answers = os.pipe(), os.pipe()
    if (child := os.fork()) == 0:
        os.setsid()
        _silence(0, 1, 2)
        os.close(requests[1])
        os.close(answers[0])
        _be_the_solution(Link(requests[0], answers[1], guarded=False))
        return
    os.close(requests[0])
    os.close(answers[1])
    _forbid_tracing()
    signal(SIGINT, SIG_DFL)  # Process 1 gets only the signals that it handles.
    job = marshal.loads(sys.stdin.buffer.read())
    started()
    verdicts = os.dup(1)
    _silence(1, 2)
    link = Link(answers[0], requests[1], guarded=True)
    try:
        for passed in _run_tests(link, job["sources"], **job["tests"]):
            os.write(verdicts, b"1" if passed else b"0")
            if not (passed or job["run_all"]):
                break
    finally:
        try:
            os.killpg(child, SIGKILL)
        finally:
            os._exit(0)


def _silence(*descriptors: int) -> None:
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in descriptors:
        os.dup2(nowhere, descriptor)


def _forbid_tracing() -> None:
    """Or the solution, which has the same user, could read and write this process's memory."""
    if sys.platform == "linux":
        import ctypes

        if ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, *[ctypes.c_ulong(0)] * 4):
            raise OSError("prctl failed")


def _run_tests(link: Link, sources: list[str], kind: str, cases: Any, names: list[str], setup: Any) -> Iterable[bool]:
    link.send((kind == "program", sources, names))
    if kind == "program":
        return (_prints(link, *case) for case in cases)
    solution = dict(link.unpack(link.receive()))
    link.shares = kind == "asserts"  # A call's result is only compared with JSON, and copying is quicker.
    solution = {name: solution[name] for name in names if name in solution}
    if not solution:
        return ()
    return _asserts(link, setup, cases, solution) if kind == "asserts" else _calls(link, cases, solution, names[0])


def _passes(link: Link, test: Callable[..., object], *args: Any) -> bool:
    try:
        return test(*args) is not False and not link.broken
    except (Exception, Gone, SystemExit):
        return False


def _asserts(link: Link, setup: Any, cases: list[Any], solution: dict[str, Any]) -> Iterator[bool]:
    variables = {"__name__": "__main__"}
    exec(setup, variables)
    variables.update(solution)
    compiled = marshal.dumps([setup, cases])
    link.expects_stop = b"StopIteration" in compiled
    if b"random" in compiled:
        __import__("random").seed(0)
    return (_passes(link, exec, case, variables) for case in cases)


def _calls(link: Link, cases: list[Any], solution: dict[str, Any], name: str) -> Iterator[bool]:
    def returns(args: list[Any], accepted: list[Any]) -> bool:
        function = solution[name] if name in solution else getattr(solution["Solution"](), name)
        result = function(*args)
        return any(_same_value(result, expected) for expected in accepted)

    return (_passes(link, returns, *case) for case in cases)


def _same_value(given: Any, expected: Any) -> bool:
    """`expected` went through JSON, which has no tuples, and only texts as keys."""
    if type(given).__module__ == "numpy":
        given = given.tolist()
    if isinstance(expected, list) and isinstance(given, list | tuple):
        return len(given) == len(expected) and all(map(_same_value, given, expected))
    if isinstance(expected, dict) and isinstance(given, dict):
        by_text = {str(key): value for key, value in given.items()}
        same = (key in by_text and _same_value(by_text[key], value) for key, value in expected.items())
        return len(given) == len(expected) and all(same)
    if isinstance(expected, float) and isinstance(given, int | float):
        return math.isclose(given, expected, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE)
    return bool(given == expected)


def _prints(link: Link, stdin: str, expected: str) -> bool:
    link.send(stdin.encode(errors="replace"))
    status, output = link.receive()
    given, wanted = (
        [words for line in text.splitlines() if (words := line.split())]
        for text in (output.decode(errors="replace"), expected)
    )
    if status != 0 or [*map(len, given)] != [*map(len, wanted)]:
        return False
    return given == wanted or all(all(map(_same_word, *lines)) for lines in zip(given, wanted, strict=True))


def _same_word(given: str, expected: str) -> bool:
    """A whole number may be printed as a float, if that is exact. Leading zeros count, as it may be a row of bits."""
    try:
        if given == expected or "." in expected:
            return given == expected or _same_value(float(given), float(expected))
        is_float = "." in given or "e+" in given
        return is_float and str(int(expected)) == expected and __import__("decimal").Decimal(given) == int(expected)
    except (ValueError, ArithmeticError):
        return False


def _be_the_solution(link: Link) -> None:
    is_program, sources, names = link.receive()
    if is_program:
        _fork_for_each_input(link)
        _load("__main__", sources)
        return  # Python's own exit then waits for threads and flushes files, as programs expect.
    try:
        variables = _load("solution", sources)
        link.send(link.pack(tuple((name, variables[name]) for name in names if name in variables)))
        link.serve()
    finally:
        os._exit(0)


def _fork_for_each_input(link: Link) -> None:
    """Returns in each new process. Its input and output are files, as on the judges that programs are written for."""
    gc.freeze()  # Or each process would copy this one's memory, to collect it at exit.
    while True:
        text = link.receive()
        with _unnamed_file() as stdin, _unnamed_file() as stdout:
            stdin.write(text)
            stdin.seek(0)
            if (child := os.fork()) == 0:
                os.dup2(stdin.fileno(), 0)
                os.dup2(stdout.fileno(), 1)
                sys.stdin, sys.stdout = (os.fdopen(n, mode, closefd=False) for n, mode in enumerate("rw"))
                return
            _, status = os.waitpid(child, 0)
            stdout.seek(0)
            link.send((status, stdout.read()))


def _unnamed_file() -> Any:
    descriptor = os.open(".stream", os.O_RDWR | os.O_CREAT | os.O_TRUNC)
    os.unlink(".stream")  # noqa: PTH108
    return os.fdopen(descriptor, "w+b")


def _load(name: str, sources: list[str]) -> dict[str, Any]:
    """Runs the last of `sources` as a module, after as much of the others as will run."""
    module = sys.modules[name] = type(sys)(name)
    if any("random" in source for source in sources):
        __import__("random").seed(0)
    for source in sources[:-1]:
        try:  # noqa: SIM105
            exec(compile(source, "solution.py", "exec", dont_inherit=True), vars(module))
        except Exception:
            pass
    exec(compile(sources[-1], "solution.py", "exec", dont_inherit=True), vars(module))
    return vars(module)
