"""Questions about Python source, which is read and never run."""

import ast
import symtable
import warnings
from collections.abc import Sequence
from typing import Any

FUNCTIONS = ast.FunctionDef | ast.AsyncFunctionDef
DEFINITIONS = FUNCTIONS | ast.ClassDef
IMPORTS = ast.Import | ast.ImportFrom

_NOT_PYTHON = (SyntaxError, ValueError, RecursionError, MemoryError)


def compiled(source: str | list[ast.stmt], flags: int = 0) -> Any:
    """With its asserts, even under `python -O`, and with no warnings about its style."""
    tree = source if isinstance(source, str) else ast.fix_missing_locations(ast.Module(source, []))
    with warnings.catch_warnings(action="ignore"):
        return compile(tree, "tests.py", "exec", flags, dont_inherit=True, optimize=0)


def statements(source: str) -> list[ast.stmt] | None:
    """None where `source` is not Python."""
    try:
        return compiled(source, ast.PyCF_ONLY_AST).body
    except _NOT_PYTHON:
        return None


def is_valid(source: str) -> bool:
    """Stricter than parsing, which lets a `return` stand outside a function."""
    try:
        compiled(source)
    except _NOT_PYTHON:
        return False
    return True


def contains(nodes: Sequence[ast.AST], kind: Any) -> bool:
    return any(isinstance(inner, kind) for node in nodes for inner in ast.walk(node))


def defined_names(nodes: list[ast.stmt]) -> set[str]:
    """The functions, classes and lambdas at the top level."""
    lambdas = [node for node in nodes if isinstance(node, ast.Assign) and isinstance(node.value, ast.Lambda)]
    named = {target.id for node in lambdas for target in node.targets if isinstance(target, ast.Name)}
    return named | {node.name for node in nodes if isinstance(node, DEFINITIONS)}


def only_defines(node: ast.stmt) -> bool:
    """Returns whether a statement is an import, a definition or a constant."""
    is_constant = isinstance(node, ast.Assign) and not contains([node], ast.Call)
    return is_constant or isinstance(node, IMPORTS | DEFINITIONS)


def undefined_names(nodes: list[ast.stmt]) -> set[str]:
    """Returns the global names that the code reads and never sets, built-ins included."""
    return {symbol.get_name() for symbol in _globals(nodes) if symbol.is_referenced()} - assigned_names(nodes)


def assigned_names(nodes: list[ast.stmt]) -> set[str]:
    """Returns the global names that the code sets, defines or imports."""
    return {symbol.get_name() for symbol in _globals(nodes) if symbol.is_assigned() or symbol.is_imported()}


def _globals(nodes: list[ast.stmt]) -> list[symtable.Symbol]:
    with warnings.catch_warnings(action="ignore"):
        module = symtable.symtable(ast.unparse(ast.fix_missing_locations(ast.Module(nodes, []))), "tests.py", "exec")
    tables = [module]
    for table in tables:
        tables += table.get_children()
    return [symbol for table in tables for symbol in table.get_symbols() if table is module or symbol.is_global()]
