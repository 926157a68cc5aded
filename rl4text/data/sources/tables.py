"""CSV and TSV files. Every cell stays text."""

import csv
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, pairwise

from rl4text.data.sources.lines import MAX_ROW_LENGTH, oversize, read_lines
from rl4text.data.sources.rows import Row, fold
from rl4text.data.sources.table_layout import NO_CELLS, Layout, find_layout, read_head
from rl4text.errors import UsageError

logger = logging.getLogger(__name__)

_ESCAPED_CELL = re.compile(r'"[^"]*+(?:""[^"]*+)++"')


def read_table(path: str, columns: Sequence[str], expected: Sequence[str]) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_LENGTH))
    head = read_head(lines := read_lines(path))
    layout = find_layout(head, "," if path.lower().endswith(".csv") else "\t", columns, expected)
    _check_head(path, head, layout)
    names, origin, regular = list(layout.names), f"{path}:", all(layout.names)
    fenced = any(text.startswith("```") for text in head[: layout.skip])
    records = _records(path, chain(head[layout.skip :], lines), layout)
    first = list(islice(records, 2))
    if not layout.skip and [any(cells[1:]) for _, cells in first] == [False, True]:
        problem = "looks like a title. Remove this row or, if it is a sample, move it further into the file."
        raise UsageError(f"{origin}{first[0][0]}: {first[0][1][0]!r} {problem}")
    rows = (record for record in chain(first, records) if not (fenced and record[1] == ["```"]))
    for (line, cells), following in pairwise(chain(rows, [(0, [""])])):
        if regular and len(cells) == len(names):
            values = dict(zip(names, cells, strict=True))
        else:
            values = _named_cells(cells, layout, f"{origin}{line}")
        doubt = "this row repeats the header. Remove it." if cells == names else ""
        if not following[0] and cells[1:] and fold(cells[0]) in ("total", "totals", "grandtotal"):
            doubt = f"{cells[0]!r} looks like a total. Remove this row or, if it is a sample, move it up."
        yield Row(values, line, origin, False, doubt)


def _check_head(path: str, head: list[str], layout: Layout) -> None:
    if repeated := [name for name, count in Counter(layout.names).items() if name and count > 1]:
        raise UsageError(f"{path}:{layout.skip}: the header has {repeated[0]!r} twice. Rename one.")
    if layout.skip and not all(map(NO_CELLS.fullmatch, head[: layout.skip - 1])):
        logger.warning("%s:%d: this line is read as the header, and the text above it is skipped.", path, layout.skip)


def _records(path: str, lines: Iterable[str], layout: Layout) -> Iterator[tuple[int, list[str]]]:
    """Yields the first line number and the cells of each row that is not blank."""
    reader = layout.reader(lines, strict=True)
    line = layout.skip + 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, cells if layout.quoted else list(map(_unescape, cells))
            line = layout.skip + reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise oversize(f"{path}:{line}") from None
        advice = 'Put the whole field in quotes, and write each quote inside it as "".'
        raise UsageError(f"{path}:{line}: a quoted field is not closed properly ({error}). {advice}") from None


def _unescape(cell: str) -> str:
    """Unquotes a cell only if it has doubled quotes inside, as a spreadsheet writes. Other quotes are text."""
    return cell[1:-1].replace('""', '"') if _ESCAPED_CELL.fullmatch(cell) else cell


def _named_cells(cells: list[str], layout: Layout, where: str) -> dict[str, str]:
    """Pairs cells with column names, in a row that may have more or fewer cells than there are names."""
    names = layout.names
    width = max((index for index, name in enumerate(names, 1) if name), default=0)
    if len(cells) < width or any(map(str.strip, cells[width:])):
        standard = f"the header on line {layout.skip}" if layout.skip else "data.columns"
        count = f"{len(cells)} field{'s' * (len(cells) > 1)} separated by {layout.delimiter!r}"
        raise UsageError(f"{where}: this row has {count}, but {standard} has {width}. {_advice(layout, width)}")
    # The first column may go unnamed, as pandas and R write their row numbers there.
    if nameless := [index + 1 for index in range(1, width) if not names[index] and cells[index].strip()]:
        raise UsageError(f"{where}: field {nameless[0]} has no name in the header on line {layout.skip}.")
    return {name: cell for name, cell in zip(names, cells, strict=False) if name}


def _advice(layout: Layout, width: int) -> str:
    if layout.quoted:
        advice = "Put a field that holds that character or a line break in quotes."
    else:
        advice = "For fields with tabs or line breaks, use CSV or JSON Lines."
    return f"{advice} If line {layout.skip} is a title, remove it." if layout.skip and width == 1 else advice
