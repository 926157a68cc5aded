"""The source of the user's files as it was when they were loaded.

Workers run what their parent kept, so an edit on disk changes nothing in a run that is under way.
"""

import importlib.util
import linecache
import sys
from collections.abc import Iterable, Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

from rl4text.support import neighbours
from rl4text.support.copies import located, original

_kept: dict[Path, bytes] = {}
"""The source of each file that was loaded by path, and of its neighbours."""
_inherited: dict[Path, bytes] = {}
"""In a worker, the sources that its parent sent."""


def kept() -> dict[Path, bytes]:
    """The source of each file that this process has loaded by path, and of the neighbours that it may import."""
    return _inherited | _kept


def keep(file: Path, *, reread: bool = False) -> None:
    """Reads `file` and its neighbours, unless they are kept already."""
    if file not in _inherited and (reread or file not in _kept):
        _kept.update(neighbours.with_imports([file], lambda each: _inherited.get(each, neighbours.read(located(each)))))


def source_of(file: Path) -> bytes:
    keep(file)
    source = _inherited.get(file, _kept.get(file))
    return located(file).read_bytes() if source is None else source


def inherit(parents: Mapping[Path, bytes]) -> None:
    """Has this process run these sources, whatever their files now hold, and however they are imported."""
    sys.meta_path.insert(sys.meta_path.index(PathFinder), _InheritedFinder(parents.keys() - _inherited.keys()))
    _inherited.update(parents)


def exists(file: Path) -> bool:
    """Whether an original can be imported. A worker still has one that was deleted in mid-run."""
    return file in _inherited or located(file).is_file()


def own_name(file: Path) -> str:
    """The last part of the name by which `file` is imported."""
    return file.parent.name if file.stem == "__init__" else file.stem


class _InheritedFinder:
    """For modules that are imported in the ordinary way."""

    def __init__(self, files: Iterable[Path]) -> None:
        self.names = {own_name(file) for file in files}

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name.rpartition(".")[2] not in self.names:
            return None
        spec = PathFinder.find_spec(name, path, target)
        if spec and spec.origin and spec.has_location and original(Path(spec.origin)) in _inherited:
            spec.loader = KeptSourceLoader(name, spec.origin)
        return spec


class KeptSourceLoader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        source = source_of(original(Path(self.path)))
        code = self.source_to_code(source, self.path)
        lines = importlib.util.decode_source(source).split("\n")
        # Tracebacks then quote the code that ran. With no time in the entry, the file is never read again.
        linecache.cache[self.path] = len(source), None, [f"{line}\n" for line in lines], self.path
        return code
