"""Imports a Python file by its path, under a name that any other process can import too.

`/home/ada/score.py` becomes the module `rl4text.support.user_files./home/ada.score`. As the name says where the
file is, two files never clash, and plain `pickle` finds the file's functions again: importing the name first imports
this module, which installs the finder. `sys.path` is left alone.
"""

import ast
import builtins
import functools
import hashlib
import importlib
import importlib.util
import sys
from collections.abc import Iterable, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any
from urllib.parse import quote, unquote

from rl4text.support import neighbours, sources
from rl4text.support.copies import copy_of, located, original

__path__: list[str] = []  # Only a package may have modules below it.

_by_name: dict[Path, bytes] = {}
"""The source of each module that was named as `package.module:name`."""
_modules: dict[Path, ModuleType] = {}
"""By file, since one file can be reached by several names."""
_as_run: dict[Path, bytes] = {}
"""The source from which each of those was made."""


def import_file(file: Path, *, reread: bool = True) -> ModuleType:
    """Returns the module in `file`, which runs once in this process, or again after `forget_edited`.

    With `reread`, pools that start from now on get the file as it is now, as a notebook's next run should.
    """
    file = original(file)
    sources.keep(file, reread=reread)
    return _imported(file) or importlib.import_module(_module_name(file))


def forget_edited() -> None:
    """Has each file run again at its next import if it, or a neighbour that it imports, was edited since it ran."""
    edited = {file for file, source in _as_run.items() if neighbours.read(located(file)) not in (None, source)}
    for file in [file for file in _as_run if edited and edited & neighbours.with_imports([file], _as_run.get).keys()]:
        del _as_run[file]
        module = _modules.pop(file)
        for name in [name for name, each in sys.modules.items() if each is module]:
            parent, _, own = name.rpartition(".")
            del sys.modules[name]
            getattr(sys.modules.get(parent), "__dict__", {}).pop(own, None)


def import_module(name: str) -> ModuleType:
    """As `importlib` does, with the module's own file then among `digests`."""
    module = importlib.import_module(name)
    if (file := _file_of(module)) and file.suffix == ".py" and name.partition(".")[0] != "rl4text":
        _by_name[file] = neighbours.read(located(file)) or b""
    return module


def digests(specs: Iterable[str] | None = None) -> dict[str, str]:
    """Returns, by path, the SHA-256 of each module loaded by name, each file loaded by path, and its neighbours.

    With `specs`, a file counts only if one of those names it, since a notebook may have loaded others for other runs.
    """
    kept = sources.kept()
    if specs is not None:
        kept = neighbours.with_imports([file for spec in specs for file in neighbours.named_by(spec)], kept.get)
    return {str(file): hashlib.sha256(source).hexdigest() for file, source in sorted((_by_name | kept).items())}


def _imported(file: Path) -> ModuleType | None:
    """The module that has already run `file`, whether we or the user's own script imported it."""
    if file in _modules:
        return _modules[file]
    modules = (sys.modules.get(sources.own_name(file)), sys.modules.get("__main__"))
    return next((module for module in modules if _file_of(module) == file), None)


def _file_of(module: ModuleType | None) -> Path | None:
    file = getattr(module, "__file__", None)
    return original(Path(file)) if file else None


def _module_name(file: Path) -> str:
    """A name from the file's own folder or, if it has relative imports, from the folder above its packages."""
    nodes = ast.walk(ast.parse(sources.source_of(file), file))
    levels = max((node.level for node in nodes if isinstance(node, ast.ImportFrom)), default=0)
    root = file.parent
    if levels or file.stem == "__init__":
        root = file.parents[min(max(levels, 1), len(file.parents)) - 1]
        while sources.exists(root / "__init__.py") and root != root.parent:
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
    return next((file for file in files if sources.exists(file)), None)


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
            if file.suffix == ".py" and sources.exists(file):
                here = located(file)
                below = _search_path(file.parent) if file.parent != folder else None
                loader = _Loader(name, str(here))
                return importlib.util.spec_from_file_location(
                    name, here, loader=loader, submodule_search_locations=below
                )
        return None


class _Loader(sources.KeptSourceLoader):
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
        _as_run[file] = sources.source_of(file)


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
