"""The user's code as a pool first saw it. Every worker of that pool runs it, however late the worker starts."""

import re
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from pathlib import Path

from rl4text.support import neighbours, sources
from rl4text.workers.jobs import Order

Sources = Mapping[Path, bytes]

_NOT_THE_USERS = (f"{sysconfig.get_path('stdlib')}/", f"{Path(__file__).parents[1]}/")
_END_OF_SPEC = re.compile(rb"\.py:(?!\d)[\w.\x80-\xff]+?(?=\x94)")
_LONGEST_SPEC = 1024


class Snapshot:
    def __init__(self) -> None:
        self.by_path = sources.kept()
        """The files that are named as `file.py:name`, and their neighbours."""
        self._modules: set[str] = set()
        self._sources: Sources = self._newly_imported() | self.by_path

    def for_order(self, order: Order) -> Sources:
        """All the code so far. It is a new object only if there is a new file."""
        by_path, imported = sources.kept(), {}
        if order.builder:
            named = set(_named_in(order.builder)) - self.by_path.keys() - by_path.keys()
            by_path, imported = neighbours.with_imports(named, neighbours.read) | by_path, self._newly_imported()
        if by_path.keys() - self.by_path.keys() or imported.keys() - self._sources.keys():
            self._sources = {**imported, **by_path, **self._sources}
            self.by_path = {file: self._sources[file] for file in (*self.by_path, *by_path)}
        return self._sources

    def _newly_imported(self) -> dict[Path, bytes]:
        """The modules that this process has imported in the ordinary way, but for installed ones."""
        modules = {name: module for name, module in sys.modules.copy().items() if name not in self._modules}
        self._modules.update(modules)
        names = (getattr(module, "__dict__", {}).get("__file__") for module in modules.values())
        files = (Path(name).resolve() for name in names if isinstance(name, str) and _is_the_users(name))
        return {file: source for file in files if (source := neighbours.read(file)) is not None}


def _is_the_users(file: str) -> bool:
    return file.endswith(".py") and not file.startswith(_NOT_THE_USERS) and "-packages/" not in file


def _named_in(pickled: bytes) -> Iterator[Path]:
    """The files of a pickle's `file.py:name` texts, which perhaps only the worker will load.

    A pickle may hold a whole data set, so it is searched and not parsed. A text there is an opcode, a length, the
    bytes, and the opcode 0x94.
    """
    for end in (match.end() for match in _END_OF_SPEC.finditer(pickled)):
        for length in range(1, min(end, _LONGEST_SPEC)):
            header = b"\x8c" + bytes([length]) if length < 256 else b"X" + length.to_bytes(4, "little")
            if pickled.endswith(header, 0, end - length):
                yield from neighbours.named_by(pickled[end - length : end].decode(errors="replace"))
                break
