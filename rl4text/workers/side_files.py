"""Takes the user's files to a machine that lacks them. `user_files` then imports the copies under their old names."""

import ast
import os
import pickletools
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from rl4text.support import user_files

_LARGEST_DATA = 10 * 2**20
_MOST_DATA_FILES = 1000
_SPEC = re.compile(r"(.+\.py):[\w.]+")


@dataclass(frozen=True)
class Files:
    contents: dict[Path, bytes]
    read_at: float

    def are_here(self) -> bool:
        """Whether this machine has the very same, as on a shared disk. They then run in place."""
        return all(_read(file) == content or self._written_since(file) for file, content in self.contents.items())

    def write_copies(self) -> None:
        for file, content in self.contents.items():
            copy = user_files.copy_of(file)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(content)
            if content.startswith((b"#!", b"\x7fELF")):
                copy.chmod(0o700)

    def _written_since(self, file: Path) -> bool:
        """As a reward's own log or cache is. A file's clock is coarser than `time.time`."""
        return file.suffix != ".py" and file.is_file() and file.stat().st_mtime > self.read_at - 1


def named_in(builder: bytes) -> set[Path]:
    """The files of a pickle's `file.py:name` texts, which perhaps only the worker will load."""
    texts = (argument for _, argument, _ in pickletools.genops(builder)) if b".py:" in builder else ()
    specs = (_SPEC.fullmatch(text) for text in texts if isinstance(text, str))
    return {_normal(Path.cwd() / spec[1]) for spec in specs if spec}


def with_neighbours(sources: Iterable[Path]) -> Files:
    """`sources`, what they import from beside them, and the small data files that all of those name."""
    files: dict[Path, bytes] = {}
    now = time.time()
    waiting, read = list(sources), set()
    while waiting:
        source = waiting.pop()
        if source in read or (content := _read(source)) is None:
            continue
        read.add(source)
        files[source] = content
        try:
            nodes = list(ast.walk(ast.parse(content)))
        except (SyntaxError, ValueError):  # Importing it will say so.
            continue
        for node in nodes:
            if isinstance(node, ast.Import | ast.ImportFrom):
                waiting += _imported(source, node)
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                for file in _data(source.parent, node.value):
                    if file.suffix == ".py":
                        waiting.append(file)
                    elif file not in files and (data := _read(file)) is not None:
                        files[file] = data
    return Files(files, now)


def _imported(source: Path, statement: ast.Import | ast.ImportFrom) -> Iterator[Path]:
    """The files that `statement` could mean. Most of them do not exist."""
    module = [statement.module] if isinstance(statement, ast.ImportFrom) and statement.module else []
    level = statement.level if isinstance(statement, ast.ImportFrom) else 0
    for alias in statement.names:
        parts = ".".join([*module, alias.name]).split(".")
        if level:
            folders: Sequence[Path] = source.parents[level - 1 : level]
            yield from (folder / "__init__.py" for folder in (*source.parents[:level], *_packages(folders)))
        elif parts[0] == "rl4text":  # A second copy would have classes of its own.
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


def _data(folder: Path, text: str) -> list[Path]:
    """The file or the files of the folder that `text` names below `folder`, unless they are hidden or large."""
    name = Path(text)
    if not name.parts or name.is_absolute() or any(part.startswith(".") or part == "rl4text" for part in name.parts):
        return []
    files, size = [], 0
    try:
        for file in _visible(folder / name):
            files.append(file)
            size += file.stat().st_size
            if size > _LARGEST_DATA or len(files) > _MOST_DATA_FILES:
                return []
    except (OSError, ValueError):  # Most texts are no names at all.
        return []
    return files


def _visible(path: Path) -> Iterator[Path]:
    if path.is_file():
        yield path
    elif path.is_dir():
        for child in path.iterdir():
            if not child.name.startswith((".", "__pycache__")) and not (child.is_symlink() and child.is_dir()):
                yield from _visible(child)


def _read(file: Path) -> bytes | None:
    try:
        return file.read_bytes()
    except (OSError, ValueError):
        return None


def _normal(path: Path) -> Path:
    return Path(os.path.normpath(path))
