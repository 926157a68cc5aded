"""Finds a table's header, delimiter and quoting from its first lines."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from rl4text.data.sources.rows import fold, respell

HEAD_LINES = 20
DELIMITERS = ",;\t|"
NO_CELLS = re.compile(r'(sep=.|```\w*)\s*|[\s,;|"]*')


@dataclass(frozen=True)
class Layout:
    delimiter: str
    names: Sequence[str] = ()
    """An unnamed column has the name ""."""
    skip: int = 0
    """The number of lines before the first row. The last of them is the header."""
    quoted: bool = True
    """False if quotes are ordinary characters."""
    padded: bool = False
    """Whether a space follows each delimiter."""

    def reader(self, lines: Iterable[str], *, strict: bool = False) -> Any:
        quoting: Any = csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE
        return csv.reader(lines, delimiter=self.delimiter, quoting=quoting, skipinitialspace=self.padded, strict=strict)


def read_head(lines: Iterator[str]) -> list[str]:
    """Reads lines until `HEAD_LINES` of them have cells."""
    head, filled = [], 0
    while filled < HEAD_LINES and (line := next(lines, "")):
        head.append(line)
        filled += not NO_CELLS.fullmatch(line)
    return head


def find_layout(head: list[str], usual_delimiter: str, columns: Sequence[str], expected: Sequence[str]) -> Layout:
    """Finds the layout. If `columns` is given, the table has no header, or one that repeats them."""
    delimiters = usual_delimiter + DELIMITERS.replace(usual_delimiter, "")
    layout = _find_header(head, delimiters, columns or expected)
    if columns and list(layout.names) != list(columns):
        candidates = [Layout(delimiter, columns) for delimiter in (delimiters if columns[1:] else usual_delimiter)]
        layout = max(candidates, key=lambda c: sum(_fits([x], c, True) or _fits([x], c, False) for x in head))
    return replace(layout, quoted=not layout.delimiter == usual_delimiter == "\t" or _quotes_fields(head, layout))


def _find_header(head: list[str], delimiters: str, expected: Sequence[str]) -> Layout:
    """Takes as header the first line that names the first `expected` column to occur, or else the first line.

    Only titles may stand above the header.
    """

    def rank(line: Layout) -> tuple[bool, bool, int]:
        names_it = bool(key) and key in map(fold, line.names)
        return names_it, line.delimiter == delimiters[0] and len(line.names) > 1, len(line.names)

    def shape(line: Layout) -> tuple[str, bool, int]:
        return line.delimiter, line.padded, sum(map(bool, line.names))

    filled = [(number, text) for number, text in enumerate(head, 1) if not NO_CELLS.fullmatch(text)]
    readings = [[_as_header(text, number, delimiter) for delimiter in delimiters] for number, text in filled]
    cells = {fold(name) for options in readings for line in options for name in line.names}
    key = next((name for name in map(fold, expected) if name in cells), "")
    lines = [max(options, key=rank) for options in readings]
    header = max(lines, key=lambda line: rank(line)[0], default=Layout(delimiters[0], skip=len(head)))
    is_sure = len({*map(fold, header.names)} & {*map(fold, expected)}) > 1
    if shape(header)[-1] > 1 and not is_sure:  # A line shaped like the header is not a title.
        header = next(line for line in lines if shape(line) == shape(header))
    names = respell(header.names, expected)
    if expected and expected[0].islower() and expected[0] in names and expected[0] not in header.names:
        # A user who asks for `prompt` in a file headed `Prompt` will name the other columns in lower case too.
        names = respell(names, [*expected, *(name.lower() for name in names if name not in expected)])
    return replace(header, names=names)


def _as_header(line: str, number: int, delimiter: str) -> Layout:
    names = [name.strip() for name in next(Layout(delimiter, padded=True).reader([line]))]
    return Layout(delimiter, names, number, padded=line.count(f"{delimiter} ") == len(names) - 1 > 0)


def _quotes_fields(head: list[str], layout: Layout) -> bool:
    """Whether a TSV uses quoting: its first line is all quoted, or its rows fit the header only with quoting."""
    first, rows = head[max(layout.skip - 1, 0)].rstrip("\n").split("\t") if head else [], head[layout.skip :]
    all_quoted = bool(first[0 if layout.skip else 1 :]) and all(re.fullmatch(r'".*"', cell) for cell in first)
    return all_quoted or (_fits(rows, layout, True) and not _fits(rows, layout, False))


def _fits(lines: list[str], layout: Layout, quoted: bool) -> bool:
    """Whether each row in `lines` has one field for each name, and beyond those only empty ones."""
    width, rows = len(layout.names), replace(layout, quoted=quoted).reader(lines, strict=True)
    try:
        return all(len(row) >= width and not any(row[width:]) for row in rows if row)
    except csv.Error:
        return False
