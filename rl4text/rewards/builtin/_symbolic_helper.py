"""The program behind `_symbolic.py`. It answers each line of JSON with one: null if that took too much CPU time."""

import contextlib
import dataclasses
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


_DEFAULTS = math_verify.LatexExtractionConfig(boxed_match_priority=0)
_CONFIG = dataclasses.replace(
    _DEFAULTS, normalization_config=dataclasses.replace(_DEFAULTS.normalization_config, units=False)
)
"""math-verify would take the variables of `2ab` and `2m` for units, and drop them."""
_OPERATORS = (sympy.Integral, sympy.Derivative, sympy.Sum, sympy.Product, sympy.Limit, sympy.MatrixExpr)
_CONTAINERS = (sympy.Tuple, sympy.Interval, sympy.FiniteSet)


def equivalent(truth: str, answer: str, tolerance: str = "0", simplified: bool = False) -> bool:
    expected, given = _parse(truth), _parse(answer)
    if expected is None or given is None:
        return False
    if _astronomical(expected) or _astronomical(given):
        return bool(expected == given)
    if simplified and _undone_steps(given) - _undone_steps(expected):
        return False
    if tolerance != "0":
        return bool(abs((expected - given).doit().evalf(30)) <= sympy.Rational(tolerance))
    if _differ_in_size(expected, given):
        return False
    return math_verify.verify(expected, given, timeout_seconds=None, allow_set_relation_comp=True)


def _parse(latex: str) -> Any:
    found = math_verify.parse(
        rf"\boxed{{{latex}}}",
        [_CONFIG],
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


def _entries(expression: Any) -> list[Any]:
    return list(expression) if isinstance(expression, sympy.MatrixBase) else [expression]


def _undone_steps(expression: Any) -> set[str]:
    """Returns the kinds of step that are left for the reader, such as an integral, `sin(pi/4)` or `1 + 1`."""
    kinds = set()
    for part in (part for entry in _entries(expression) for part in sympy.preorder_traversal(entry)):
        if isinstance(part, _OPERATORS) and not isinstance(part, sympy.MatrixBase):
            kinds.add(type(part).__name__)
        elif isinstance(part, sympy.Expr) and _is_undone_arithmetic(part):
            kinds.add("arithmetic")
    return kinds


def _is_undone_arithmetic(part: Any) -> bool:
    if part.is_Add:
        return sum(bool(term.is_number and term.doit().is_Number) for term in part.args) > 1
    if part.is_Mul:
        return sum(factor.is_Integer and abs(factor) != 1 for factor in part.args) > 1
    if part.is_Pow:
        return part.exp != -1 and part.is_number and part.doit().is_Number
    return part.is_Function and part.is_number and not part.doit().has(part.func)


def _differ_in_size(first: Any, second: Any) -> bool:
    """math-verify's tolerance is absolute, which makes all tiny numbers equal, and equal to 0."""
    both = (first, second)
    if all(isinstance(side, sympy.MatrixBase) for side in both):
        return any(map(_differ_in_size, first, second))
    if type(first) is type(second) and isinstance(first, _CONTAINERS):
        if isinstance(first, sympy.FiniteSet):
            return any(all(_differ_in_size(one, other) for other in second.args) for one in first.args)
        return any(map(_differ_in_size, first.args, second.args))
    if not all(
        isinstance(side, sympy.Expr) and side.is_number and not side.has(sympy.UnevaluatedExpr) for side in both
    ):
        return False
    a, b = (side.doit().evalf(60) for side in both)
    if not (a.is_finite and b.is_finite):
        return False
    tolerance = 1e-5 if any(side.has(sympy.Float) for side in both) else 1e-40
    return bool(abs(a - b) > tolerance * abs(a))


def _answer_questions(replies: TextIO) -> None:
    for line in sys.stdin:
        seconds, *question = json.loads(line)
        # This timer counts CPU time. Its signal ends the process even inside a C call, or if the parent is gone.
        signal.setitimer(signal.ITIMER_PROF, seconds)
        try:
            verdict = equivalent(*question)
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
