"""How much more main memory this process can take."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import psutil

_MEMBERSHIP, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}
"""For cgroup v2 and v1, by controller: the files of the limit and the usage, and the prefix of the statistics."""


def available_bytes() -> int:
    """Returns the machine's available memory or, if that is less, what a container's or a Slurm job's limit leaves."""
    return min([psutil.virtual_memory().available, *_below_limits()])


def _below_limits() -> Iterator[int]:
    """Yields the room in each control group that holds this process and has a limit. The page cache counts as room."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller not in _FILES:
            continue
        limit, usage, prefix = _FILES[controller]
        own = Path(path.lstrip("/"))
        for group in (_GROUPS / controller / each for each in (own, *own.parents)):
            with contextlib.suppress(OSError, ValueError, KeyError):  # The group is hidden, or its limit is "max".
                statistics = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                cache = int(statistics[f"{prefix}active_file"]) + int(statistics[f"{prefix}inactive_file"])
                yield int((group / limit).read_text()) - int((group / usage).read_text()) + cache
