"""The lines of a text file."""

import re
import sys
from collections.abc import Iterator
from functools import partial

from rl4text.errors import UsageError

STDIN = "-"
MAX_ROW_LENGTH = 16_000_000
"""The limit is in characters, and is several times the longest context of any model."""

# Python reads a byte that is not UTF-8 as one of these surrogates, which tells us its line.
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")


def shown(path: str) -> str:
    return "<stdin>" if path == STDIN else path


def oversize(where: str) -> UsageError:
    return UsageError(f"{where}: this row is over the limit of {MAX_ROW_LENGTH:,} characters.")


def read_lines(path: str, *, limited: bool = True) -> Iterator[str]:
    """Yields a file's lines, with any line ending as a newline. If `limited`, a line too long for a row fails."""
    limit = MAX_ROW_LENGTH if limited else sys.maxsize - 1
    source = sys.stdin.fileno() if path == STDIN else path
    with open(source, encoding="utf-8-sig", errors="surrogateescape", closefd=path != STDIN) as file:
        for number, line in enumerate(iter(partial(file.readline, limit + 1), ""), 1):
            if ("\0" in line or not line.isascii()) and _NOT_TEXT.search(line):
                cause = "a NUL character, as UTF-16 and binary files do" if "\0" in line else "bytes that are not UTF-8"
                raise UsageError(f"{shown(path)}:{number}: this line holds {cause}. Save the file as UTF-8 text.")
            if len(line) > limit and not line.endswith("\n"):
                raise oversize(f"{shown(path)}:{number}")
            yield line
