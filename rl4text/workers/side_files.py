"""Takes the user's files to a machine that lacks them. `user_files` then imports the copies under their old names."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from rl4text.support import copies, neighbours

_LARGEST_DATA = 10 * 2**20
_MOST_DATA_FILES = 1000


@dataclass(frozen=True)
class Files:
    contents: dict[Path, bytes]
    read_at: float

    def are_here(self) -> bool:
        """Whether this machine has the very same, as on a shared disk. They then run in place."""
        return all(
            neighbours.read(file) == content or self._written_since(file) for file, content in self.contents.items()
        )

    def write_copies(self) -> None:
        for file, content in self.contents.items():
            copy = copies.copy_of(file)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(content)
            if content.startswith((b"#!", b"\x7fELF")):
                copy.chmod(0o700)

    def _written_since(self, file: Path) -> bool:
        """As a reward's log is, or code that is edited in mid-run. A file's clock is coarser than `time.time`."""
        return file.is_file() and file.stat().st_mtime > self.read_at - 1


def with_data(sources: Mapping[Path, bytes]) -> Files:
    """`sources`, and the small files beside them that their code names. A script brings what it imports."""
    files, now = dict(sources), time.time()
    waiting = list(sources)
    while waiting:
        source = waiting.pop()
        texts = (text for text in neighbours.mentions(files[source]) if isinstance(text, str))
        for file in {file for text in texts for file in _data(source.parent, text)} - files.keys():
            if file.suffix == ".py":
                more = neighbours.with_imports([file], neighbours.read)
                waiting += more.keys() - files.keys()
                files = more | files
            elif (data := neighbours.read(file)) is not None:
                files[file] = data
    return Files(files, now)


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
