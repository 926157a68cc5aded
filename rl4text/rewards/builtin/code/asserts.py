"""Splits Python that tests a solution into single tests, and finds the names that it takes from the solution."""

import ast
import builtins
import sys
from collections.abc import Sequence
from importlib.machinery import PathFinder
from types import CodeType
from typing import TypeGuard

from rl4text.errors import UsageError
from rl4text.rewards.builtin.code import syntax
from rl4text.rewards.builtin.code.syntax import DEFINITIONS, FUNCTIONS, IMPORTS
from rl4text.support.sandbox.bubblewrap import PACKAGES

_MODULES = {"np": "numpy", "numpy": "numpy", **{name: name for name in sys.stdlib_module_names}}
"""What tests may use with no import, counting on the solution's. They get the real module, and not a look-alike."""
_LIBRARY = {
    **dict.fromkeys(["Counter", "OrderedDict", "defaultdict", "deque"], "collections"),
    "Decimal": "decimal",
    "Fraction": "fractions",
    "deepcopy": "copy",
    "inf": "math",
    "isclose": "math",
}
"""Likewise these names, by their module, unless the prompt mentions one and so may be asking for it."""


def split_tests(
    source: str, entry_point: str | None, starter: str, prompt: str
) -> tuple[CodeType, list[CodeType], list[str]]:
    """What to run first; each test, with the statements that lead up to it; and the solution's names."""
    try:
        syntax.compiled(source)
    except (SyntaxError, ValueError) as error:
        raise UsageError(f"is not Python ({error})") from None
    nodes = _unguarded(syntax.statements(source) or [])
    imported = [name for node in nodes if _imports_from(node, "solution") for name in node.names if name.name != "*"]
    renames = syntax.statements("\n".join(f"{name.asname} = {name.name}" for name in imported if name.asname)) or []
    nodes = [*renames, *(node for node in nodes if not _imports_from(node, "solution", "__future__"))]
    _check_runnable(nodes)
    nodes = _with_test_functions_called(_with_check_inlined(nodes, entry_point))
    asserting = _asserting_functions(nodes)
    tests: list[list[ast.stmt]] = [[]]
    for node in nodes:
        tests[-1].append(node)
        if not isinstance(node, DEFINITIONS) and _can_fail(node, asserting):
            tests.append([])
    after_the_last = tests.pop()
    if not tests:
        raise UsageError("has no assert that could fail")
    tests[-1] += after_the_last

    entry_names = _names(syntax.statements(entry_point or "") or []) & (_names(nodes) - syntax.defined_names(nodes))
    helpers = _helpers(starter, entry_names) if entry_point else []
    undefined = syntax.undefined_names([*helpers, *nodes])
    dotted = {ast.unparse(node.value) for node in _walk(nodes) if isinstance(node, ast.Attribute)}
    modules = sorted((undefined - entry_names) & dotted & _MODULES.keys())
    named = entry_names | (undefined & {name.name for name in imported})
    unknown = undefined - {*modules, *vars(builtins)}
    library = {name for name in (unknown - named) & _LIBRARY.keys() if name.lower() not in prompt.lower()}
    library = library if (named | unknown) - library else set()
    wanted = (named | unknown) - library
    wanted |= undefined & _tested_builtins(nodes, wanted)
    if not wanted:
        raise UsageError("uses nothing that the completion would define")
    imports: list[ast.stmt] = [ast.Import([ast.alias(_MODULES[name], name)]) for name in modules if name not in named]
    imports += [ast.ImportFrom(_LIBRARY[name], [ast.alias(name)], 0) for name in sorted(library)]
    return syntax.compiled([*imports, *helpers]), [syntax.compiled(test) for test in tests], sorted(wanted)


def _walk(nodes: Sequence[ast.AST]) -> list[ast.AST]:
    return [inner for node in nodes for inner in ast.walk(node)]


def _names(nodes: Sequence[ast.AST]) -> set[str]:
    return {node.id for node in _walk(nodes) if isinstance(node, ast.Name)}


def _called(node: ast.AST) -> str:
    """What a statement calls, if it is only a call."""
    return ast.unparse(node.value.func) if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call) else ""


def _unguarded(nodes: list[ast.stmt]) -> list[ast.stmt]:
    def inside(node: ast.stmt) -> list[ast.stmt]:
        return node.body if isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'" else [node]

    return [inner for node in nodes for inner in inside(node) if _called(inner) != "pytest.main"]


def _imports_from(node: ast.stmt, *modules: str) -> TypeGuard[ast.ImportFrom]:
    return isinstance(node, ast.ImportFrom) and node.module in modules


def _check_runnable(nodes: list[ast.stmt]) -> None:
    """A missing package would fail every solution, and tests that never run would pass every one."""
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
    for package in (module.partition(".")[0] for module in modules):
        if package not in sys.stdlib_module_names and not PathFinder.find_spec(package, PACKAGES):
            raise UsageError(f"imports {package}, which is not installed")
    classes = (node for node in nodes if isinstance(node, ast.ClassDef))
    if any(name.startswith("test") for node in classes for name in syntax.defined_names(node.body)):
        raise UsageError("has a test class, which is not supported")


def _with_check_inlined(nodes: list[ast.stmt], entry_point: str | None) -> list[ast.stmt]:
    """HumanEval's `check(candidate)` as top-level statements, so that each of its asserts is a test."""
    check = next((node for node in nodes if isinstance(node, ast.FunctionDef) and node.name == "check"), None)
    if check is None or len(check.args.args) != 1:
        return nodes
    if "check" not in _names(nodes):
        if not (call := entry_point and syntax.statements(f"check({entry_point})")):
            raise UsageError("defines check(candidate), and no entry_point names the function to check")
        nodes = [*nodes, *call]
    last: ast.AST = nodes[-1]
    arguments = last.value.args if _called(last) == "check" else []  # type: ignore[attr-defined]
    statements = [node for node in check.body if not isinstance(node, DEFINITIONS)]
    if len(arguments) != 1 or syntax.contains(statements, ast.Return) or syntax.contains([check], ast.Nonlocal):
        return nodes
    parameter, argument = check.args.args[0].arg, ast.unparse(arguments[0])
    binding = [] if parameter == argument else syntax.statements(f"{parameter} = {argument}") or []
    return [*nodes[:-1], *binding, *check.body]


def _with_test_functions_called(nodes: list[ast.stmt]) -> list[ast.stmt]:
    """As pytest would call them."""
    named = _names(nodes)
    functions = [n for n in nodes if isinstance(n, FUNCTIONS) and n.name.startswith("test") and n.name not in named]
    for function in functions:
        if len(function.args.args) > len(function.args.defaults) or isinstance(function, ast.AsyncFunctionDef):
            raise UsageError(f"has {function.name}, which cannot be called without a test framework")
    return [*nodes, *(syntax.statements("\n".join(f"{function.name}()" for function in functions)) or [])]


def _asserting_functions(nodes: list[ast.stmt]) -> set[str]:
    """Those of the tests' own that assert, themselves or through each other."""
    functions = [node for node in nodes if isinstance(node, FUNCTIONS)]
    found: set[str] = set()
    while more := {function.name for function in functions if _can_fail(function, found)} - found:
        found |= more
    return found


def _can_fail(node: ast.AST, asserting: set[str]) -> bool:
    """`assert True` cannot, nor can an assert whose error is caught. They would pay for nothing."""
    if isinstance(node, ast.Assert):
        return not isinstance(node.test, ast.Tuple) and not (isinstance(node.test, ast.Constant) and node.test.value)
    if isinstance(node, ast.Raise):
        return True
    if isinstance(node, ast.Call):
        name = ast.unparse(node.func).rpartition(".")[2]
        if name in asserting or name.startswith("assert") or name == "raises":
            return True
    children = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.Try) and any(map(_catches_assertions, node.handlers)):
        children = children[len(node.body) :]
    return any(_can_fail(child, asserting) for child in children)


def _catches_assertions(handler: ast.ExceptHandler) -> bool:
    return not handler.type or bool(_names([handler.type]) & {"AssertionError", "Exception", "BaseException"})


def _helpers(starter: str, entry_names: set[str]) -> list[ast.stmt]:
    """The prompt's imports and finished functions. The tests use these, and not the solution's versions."""

    def is_finished(function: ast.FunctionDef) -> bool:
        return function.name not in entry_names and syntax.contains(function.body, ast.Return)

    nodes = [node for node in syntax.statements(starter) or [] if not _imports_from(node, "solution", "__future__")]
    return [n for n in nodes if isinstance(n, IMPORTS) or (isinstance(n, ast.FunctionDef) and is_finished(n))]


def _tested_builtins(nodes: list[ast.stmt], wanted: set[str]) -> set[str]:
    """Returns the built-ins' names that the solution should define: one of MBPP's tasks asks for a function `sum`.

    An assert that uses no variable and none of `wanted` can only be testing its first call on plain values. And a call
    that Python's own function rejects must mean another. Any other built-in stays Python's own, or the solution could
    redefine the `set` in `set(f(x)) == set([1, 2])`.
    """
    variables = {node.id for node in _walk(nodes) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    variables |= {node.arg for node in _walk(nodes) if isinstance(node, ast.arg)} | syntax.defined_names(nodes)
    other_names, tested = wanted | variables if wanted else set(), set()
    for node in _walk(nodes):
        if isinstance(node, ast.Assert) and other_names.isdisjoint(_names([node.test])):
            calls = [call for call in ast.walk(node.test) if isinstance(call, ast.Call) and call.args]
            calls = [call for call in calls if not syntax.contains(call.args, ast.Call | ast.Name)]
            tested |= {ast.unparse(call.func) for call in sorted(calls, key=lambda c: (c.lineno, c.col_offset))[:1]}
    tested |= {ast.unparse(node.func) for node in _walk(nodes) if isinstance(node, ast.Call) and _is_rejected(node)}
    return tested & vars(builtins).keys()


def _is_rejected(call: ast.Call) -> bool:
    """Returns whether a harmless built-in raises TypeError for these literals, as in `sum(10, 15)`."""
    if not (isinstance(call.func, ast.Name) and call.func.id in ("sum", "max", "min", "len", "abs", "any", "all")):
        return False
    try:
        getattr(builtins, call.func.id)(*map(ast.literal_eval, call.args))
    except (TypeError, ValueError, OverflowError) as error:
        return isinstance(error, TypeError) and not call.keywords
    return False
