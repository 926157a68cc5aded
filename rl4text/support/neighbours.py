"""Finds the files that a Python file may import from beside it, without running it."""

import ast
import functools
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

_SPEC = re.compile(r"(.+\.py):[\w.]+")


def with_imports(files: Iterable[Path], read: Callable[[Path], bytes | None]) -> dict[Path, bytes]:
    """The contents of `files`, of all that they import from beside them, and of those they name as `file.py:name`."""
    contents: dict[Path, bytes] = {}
    waiting, tried = list(files), set()
    while waiting:
        file = waiting.pop()
        if file not in tried and (content := read(file)) is not None:
            contents[file] = content
            for mention in mentions(content):
                waiting += named_by(mention, file.parent) if isinstance(mention, str) else _imported(file, mention)
        tried.add(file)
    return contents


@functools.lru_cache(maxsize=256)
def mentions(content: bytes) -> list[str | ast.Import | ast.ImportFrom]:
    """The strings and the import statements in a file's code, those inside functions too."""
    try:
        nodes = list(ast.walk(ast.parse(content)))
    except (SyntaxError, ValueError):  # Importing it will say so.
        return []
    values = (node.value if isinstance(node, ast.Constant) else node for node in nodes)
    return [value for value in values if isinstance(value, str | ast.Import | ast.ImportFrom)]


def named_by(text: str, *folders: Path) -> list[Path]:
    """If `text` is a `file.py:name`, where that file would be: in the working directory, or in one of `folders`."""
    spec = _SPEC.fullmatch(text) if "\0" not in text else None
    if spec is None:
        return []
    file = os.path.expanduser(spec[1])  # noqa: PTH111  Unlike pathlib's, these two never raise.
    return [Path(os.path.realpath(folder / file)) for folder in (Path(), *folders)]


def read(file: Path) -> bytes | None:
    """None where there is no such file."""
    try:
        return file.read_bytes()
    except (OSError, ValueError):
        return None


def _imported(source: Path, statement: ast.Import | ast.ImportFrom) -> Iterator[Path]:
    """The files that `statement` could mean. Most of them do not exist."""
    module = [statement.module] if isinstance(statement, ast.ImportFrom) and statement.module else []
    level = statement.level if isinstance(statement, ast.ImportFrom) else 0
    for alias in statement.names:
        parts = ".".join([*module, alias.name]).split(".")
        if level:
            folders: Sequence[Path] = source.parents[level - 1 : level]
            yield from (folder / "__init__.py" for folder in (*source.parents[:level], *_packages(folders)))
        elif parts[0] == "rl4text" or parts[0] in sys.stdlib_module_names:  # No neighbour stands in for these.
            continue
        else:
            above = [folder.parent for folder in source.parents if folder.name == parts[0]]
            folders = [source.parent, *(package.parent for package in _packages([source.parent])), *above]
        for folder in folders:
            for depth in range(1, len(parts) + 1):
                path = folder.joinpath(*parts[:depth])
                yield from (path / "__init__.py", path.with_name(f"{path.name}.py"))


def _packages(folders: Iterable[Path]) -> Iterator[Path]:
    """Those of `folders` that are packages, and the packages that hold them."""
    for folder in folders:
        while (folder / "__init__.py").is_file() and folder != folder.parent:
            yield folder
            folder = folder.parent
