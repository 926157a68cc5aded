"""The program behind `_symbolic.py`. It answers each line of JSON with one: null if that took too much CPU time."""

import contextlib
import json
import logging
import os
import signal
import sys
from typing import Any, TextIO

import math_verify
import sympy

MAX_EXPONENT = 100_000
WARM_UP = [
    (r"\frac{\sqrt{2}}{2} x^2 + \sin(\pi x)", r"(x + 1)^2 \cdot \log 3"),
    (r"x = 1, y = 2.5", r"[0, \infty)"),
]
"""The parser's tables and much of SymPy load on first use, which is no answer's fault."""


def equivalent(truth: str, answer: str) -> bool:
    expected, given = _parse(truth), _parse(answer)
    if expected is None or given is None:
        return False
    if _astronomical(expected) or _astronomical(given):
        return bool(expected == given)
    if _differ_in_size(expected, given):
        return False
    return math_verify.verify(expected, given, timeout_seconds=None, allow_set_relation_comp=True)


def _parse(latex: str) -> Any:
    found = math_verify.parse(
        rf"\boxed{{{latex}}}",
        [math_verify.LatexExtractionConfig(boxed_match_priority=0)],
        fallback_mode="no_fallback",
        extraction_mode="first_match",
        parsing_timeout=0,
    )
    return found[0] if found else None


def _astronomical(expression: Any) -> bool:
    """Whether a power or factorial is too large to work out. Inner ones come first, so none such is evaluated."""
    for part in sympy.postorder_traversal(expression):
        if isinstance(part, sympy.Pow | sympy.exp | sympy.factorial):
            size = part.args[-1]
            if size.is_number and abs(size.evalf()) > MAX_EXPONENT:
                return True
    return False


def _differ_in_size(first: Any, second: Any) -> bool:
    """math-verify's tolerance is absolute, which makes all tiny numbers equal."""
    both = (first, second)
    if not all(
        isinstance(side, sympy.Expr) and side.is_number and not side.has(sympy.UnevaluatedExpr) for side in both
    ):
        return False
    a, b = (side.doit().evalf(60) for side in both)
    if not (a.is_finite and b.is_finite) or a.is_zero or b.is_zero:
        return False
    tolerance = 1e-5 if any(side.has(sympy.Float) for side in both) else 1e-40
    return bool(abs(a - b) > tolerance * abs(a))


def _answer_questions(replies: TextIO) -> None:
    for line in sys.stdin:
        truth, answer, seconds = json.loads(line)
        # This timer counts CPU time. Its signal ends the process even inside a C call, or if the parent is gone.
        signal.setitimer(signal.ITIMER_PROF, seconds)
        try:
            verdict = equivalent(truth, answer)
        except Exception:  # SymPy has many ways to say that an expression is nonsense.
            verdict = False
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(verdict), file=replies, flush=True)


def serve() -> None:
    """Warms up once, and leaves the work to a fork, so that running out of time costs no second warm-up."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    logging.disable()
    replies, sys.stdout = sys.stdout, sys.stderr
    for pair in WARM_UP:
        equivalent(*pair)
    print("ready", file=replies, flush=True)
    while child := os.fork():
        if os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) != -signal.SIGPROF:
            return
        print("null", file=replies, flush=True)
    _answer_questions(replies)


if __name__ == "__main__":
    with contextlib.suppress(BrokenPipeError):
        serve()
