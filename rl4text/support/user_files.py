"""Imports a Python file by its path, under a name that any other process can import too.

`/home/ada/score.py` becomes the module `rl4text.support.user_files./home/ada.score`. As the name says where the
file is, two files never clash, and plain `pickle` finds the file's functions again: importing the name first imports
this module, which installs the finder. `sys.path` is left alone.

A machine that lacks the files is sent copies. Names and paths here are always the originals', so that a pickle means
the same on both machines, and a copy shows only where a file is looked for or read.

A file's source is kept when it is loaded, with its neighbours', and workers run what their parent kept. So an edit on
disk changes nothing in a run that is under way.
"""

import ast
import builtins
import functools
import hashlib
import importlib
import importlib.util
import linecache
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any
from urllib.parse import quote, unquote

from rl4text.support import neighbours

__path__: list[str] = []  # Only a package may have modules below it.

COPIES = "RL4TEXT_SIDE_FILES"
"""The environment variable that names the folder of copies, in which each has its original's whole path."""

_kept: dict[Path, bytes] = {}
"""The source of each file that was loaded by path, and of its neighbours."""
_inherited: dict[Path, bytes] = {}
"""In a worker, the sources that its parent sent."""
_by_name: dict[Path, bytes] = {}
"""The source of each module that was named as `package.module:name`."""
_modules: dict[Path, ModuleType] = {}
"""By file, since one file can be reached by several names."""


def import_file(file: Path, *, reread: bool = True) -> ModuleType:
    """The module in `file`, which runs at most once in this process.

    With `reread`, pools that start from now on get the file as it is now, as a notebook's next run should.
    """
    file = original(file)
    if reread or file not in _kept:
        _keep(file)
    return _imported(file) or importlib.import_module(_module_name(file))


def import_module(name: str) -> ModuleType:
    """As `importlib` does, with the module's own file then among `digests`."""
    module = importlib.import_module(name)
    if (file := _file_of(module)) and file.suffix == ".py" and name.partition(".")[0] != "rl4text":
        _by_name[file] = neighbours.read(located(file)) or b""
    return module


def sources() -> dict[Path, bytes]:
    """The source of each file that this process has loaded by path, and of the neighbours that it may import."""
    return _inherited | _kept


def digests() -> dict[str, str]:
    """By absolute path, the SHA-256 of each of `sources`, and of each module named as `package.module:name`."""
    return {str(file): hashlib.sha256(source).hexdigest() for file, source in sorted((_by_name | sources()).items())}


def inherit(parents: Mapping[Path, bytes]) -> None:
    """Has this process run these sources, whatever their files now hold, and however they are imported."""
    sys.meta_path.insert(sys.meta_path.index(PathFinder), _InheritedFinder(parents.keys() - _inherited.keys()))
    _inherited.update(parents)


def exists(file: Path) -> bool:
    """Whether an original can be imported. A worker still has one that was deleted in mid-run."""
    return file in _inherited or located(file).is_file()


def copy_of(path: Path) -> Path:
    """Where a copy of the absolute `path` would be: at `path` itself, in a process that is sent none."""
    return Path(os.environ.get(COPIES, path.anchor), *path.parts[1:])


def original(path: Path) -> Path:
    """`path` resolved, as the machine that it came from knows it."""
    path, copies = path.resolve(), os.environ.get(COPIES)
    return path.anchor / path.relative_to(copies) if copies and path.is_relative_to(copies) else path


def located(path: Path) -> Path:
    """Where an original is to be read on this machine."""
    return copy if (copy := copy_of(path)).exists() else path


def _keep(file: Path) -> None:
    if file not in _inherited:
        _kept.update(neighbours.with_imports([file], lambda each: _inherited.get(each, neighbours.read(located(each)))))


def _code(file: Path) -> bytes:
    if file not in _kept:
        _keep(file)
    kept = _inherited.get(file, _kept.get(file))
    return located(file).read_bytes() if kept is None else kept


def _imported(file: Path) -> ModuleType | None:
    """The module that has already run `file`, whether we or the user's own script imported it."""
    if file in _modules:
        return _modules[file]
    modules = (sys.modules.get(_own_name(file)), sys.modules.get("__main__"))
    return next((module for module in modules if _file_of(module) == file), None)


def _own_name(file: Path) -> str:
    return file.parent.name if file.stem == "__init__" else file.stem


def _file_of(module: ModuleType | None) -> Path | None:
    file = getattr(module, "__file__", None)
    return original(Path(file)) if file else None


def _module_name(file: Path) -> str:
    """A name from the file's own folder or, if it has relative imports, from the folder above its packages."""
    nodes = ast.walk(ast.parse(_code(file), file))
    levels = max((node.level for node in nodes if isinstance(node, ast.ImportFrom)), default=0)
    root = file.parent
    if levels or file.stem == "__init__":
        root = file.parents[min(max(levels, 1), len(file.parents)) - 1]
        while exists(root / "__init__.py") and root != root.parent:
            root = root.parent
    parts = list(file.parent.relative_to(root).parts)
    if file.stem != "__init__":
        parts.append(file.stem if _source(file.parent, file.stem) == file else file.name)
    return ".".join([_package_name(root), *map(_escape, parts)])


def _package_name(folder: Path) -> str:
    return f"{__name__}.{_escape(str(folder))}"


def _escape(part: str) -> str:
    return quote(part).replace(".", "%2E")


def _source(folder: Path, name: str) -> Path | None:
    """The file that `import name` means in `folder`."""
    files = folder / name / "__init__.py", folder / f"{name}.py"
    return next((file for file in files if exists(file)), None)


def _search_path(folder: Path) -> list[str]:
    return list(dict.fromkeys([str(copy_of(folder)), str(folder)]))


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not name.startswith(f"{__name__}."):
            return None
        parent, _, part = name.rpartition(".")
        part = unquote(part)
        if parent == __name__:
            spec = ModuleSpec(name, None)
            spec.submodule_search_locations = _search_path(Path(part))
            return spec
        for folder in (original(Path(entry)) for entry in path or ()):
            file = _source(folder, part) or folder / part
            if file.suffix == ".py" and exists(file):
                here = located(file)
                below = _search_path(file.parent) if file.parent != folder else None
                loader = _Loader(name, str(here))
                return importlib.util.spec_from_file_location(
                    name, here, loader=loader, submodule_search_locations=below
                )
        return None


class _InheritedFinder:
    """For modules that are imported in the ordinary way."""

    def __init__(self, files: Iterable[Path]) -> None:
        self.names = {_own_name(file) for file in files}

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name.rpartition(".")[2] not in self.names:
            return None
        spec = PathFinder.find_spec(name, path, target)
        if spec and spec.origin and spec.has_location and original(Path(spec.origin)) in _inherited:
            spec.loader = _KeptSourceLoader(name, spec.origin)
        return spec


class _KeptSourceLoader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        source = _code(original(Path(self.path)))
        code = self.source_to_code(source, self.path)
        lines = importlib.util.decode_source(source).split("\n")
        # Tracebacks then quote the code that ran. With no time in the entry, the file is never read again.
        linecache.cache[self.path] = len(source), None, [f"{line}\n" for line in lines], self.path
        return code


class _Loader(_KeptSourceLoader):
    def exec_module(self, module: ModuleType) -> None:
        file = original(Path(self.path))
        if earlier := _imported(file):
            sys.modules[self.name] = earlier
            return
        root = Path(unquote(self.name.removeprefix(f"{__name__}.").partition(".")[0]))
        vars(module)["__builtins__"] = {**vars(builtins), "__import__": functools.partial(_import, file, root)}
        _modules[file] = module
        try:
            super().exec_module(module)
        except BaseException:
            del _modules[file]
            raise


def _import(
    file: Path, root: Path, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
) -> ModuleType:
    """The `import` statement of `file`, which gives it its own neighbours and nobody else's."""
    top = name.partition(".")[0]
    folder = None if level or top in sys.stdlib_module_names else _folder_with(top, file, root)
    if folder is None:
        return builtins.__import__(name, globals, locals, fromlist, level)
    return builtins.__import__(name, {"__package__": _package_name(folder)}, None, fromlist, 1)


def _folder_with(name: str, file: Path, root: Path) -> Path | None:
    """Where `file` finds the top-level module `name`: None where Python's own import should."""
    neighbour = _source(file.parent, name)
    if neighbour and neighbour != file:
        return None if _file_of(sys.modules.get(name)) == neighbour else file.parent
    if name in sys.modules or importlib.util.find_spec(name):
        return None
    folders = [file.parent, root, *(folder.parent for folder in file.parents if folder.name == name)]
    return next((folder for folder in folders if _source(folder, name) or located(folder / name).is_dir()), None)


sys.meta_path.insert(0, _Finder())
