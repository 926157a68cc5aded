"""Data files as rows. A new format is one function and one line in `READERS`."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from pydantic_core import from_json, to_json

from rl4text.data.sources.lines import MAX_ROW_LENGTH, STDIN, oversize, read_lines, shown
from rl4text.data.sources.parquet import read_parquet
from rl4text.data.sources.rows import Row, as_row, is_chat
from rl4text.data.sources.tables import read_table
from rl4text.errors import UsageError

Reader = Callable[[str, Sequence[str], Sequence[str]], Iterator[Row]]

_JSON_ERROR = re.compile(r"(.*) at line (\d+) column (\d+)")
_STARTS_JSON_LINES = re.compile(r"\s*\{.*\}[ \t]*\n\s*\{")


def read_rows(
    path: str | os.PathLike[str], *, columns: Sequence[str] = (), expected: Sequence[str] = ()
) -> Iterator[Row]:
    """Yields the rows of a file, or of JSON Lines on standard input for "-". Only `.json` is read whole.

    `columns` names the columns of a table without a header. `expected` names those that the caller wants: they locate a
    header below a title or in another letter case, and the first names a text file's only column.
    """
    path = os.fspath(path)
    try:
        rows = _reader_for(path)(path, columns, expected)
        first = next(rows, None)
        if first is None:
            raise UsageError(f"{shown(path)}: the file has no rows: it is empty, or holds only a header.")
        yield first
        yield from rows
    except OSError as error:
        raise UsageError(f"{shown(path)}: cannot read the file: {error.strerror or error}.") from None


def is_table(path: str) -> bool:
    return READERS.get(Path(path).suffix.lower()) is read_table


def _reader_for(path: str) -> Reader:
    if path == STDIN:
        return _read_json_lines
    file = Path(path)
    if file.is_dir():
        raise UsageError(f"{path} is a folder. Name a file in it or, if it is a Hugging Face data set, hf:{path}.")
    if not file.exists():
        hint = "" if file.suffix else " For a Hugging Face data set, write hf:NAME."
        raise UsageError(f"{path}: no such file.{hint}")
    if file.suffix.lower() not in READERS:
        raise UsageError(f"{path}: unknown kind of file. A data file ends in one of: {', '.join(READERS)}.")
    return READERS[file.suffix.lower()]


def _parse_json(text: str, path: str, line: int, advice: str = "") -> Any:
    """Parses `text`, which starts at `line` of the file."""
    try:
        # This is twice as fast as `json`, and saves memory, as rows share their keys and short values.
        return from_json(text)
    except ValueError as error:
        found = _JSON_ERROR.fullmatch(str(error))
        cause, offset = (f"{found[1]} (column {found[3]})", int(found[2]) - 1) if found else (error, 0)
        raise UsageError(f"{path}:{line + offset}: not valid JSON: {cause}.{advice}") from None


def _read_json_lines(path: str, *_: Sequence[str]) -> Iterator[Row]:
    name = shown(path)
    origin = f"{name}:"
    advice = " JSON Lines has one whole row on each line; a list of rows belongs in a .json file."
    for number, line in enumerate(read_lines(path), 1):
        if text := line.rstrip():
            yield as_row(_parse_json(text, name, number, advice), number, origin)


def _read_json(path: str, *_: Sequence[str]) -> Iterator[Row]:
    text = "".join(read_lines(path, limited=False))
    # Hugging Face's `to_json` writes JSON Lines, whatever the file is called.
    if not text or text.isspace() or _STARTS_JSON_LINES.match(text):
        return _read_json_lines(path)
    items, origin = _rows_in(_parse_json(text, path, 1), path), f"{path}, row "
    if len(text) > MAX_ROW_LENGTH:
        del text
        _check_lengths(items, origin)
    return (as_row(item, number, origin) for number, item in enumerate(items, 1))


def _check_lengths(items: list[Any], origin: str, step: int = 1024) -> None:
    """Refuses a row that is too long. Rows are measured `step` at a time first, which is several times faster."""
    for start in range(0, len(items), step):
        if len(to_json(batch := items[start : start + step])) > MAX_ROW_LENGTH:
            for number, item in enumerate(batch, start + 1):
                if len(to_json(item).decode()) > MAX_ROW_LENGTH:
                    raise oversize(f"{origin}{number}")


def _rows_in(document: Any, path: str) -> list[Any]:
    """Returns the document if it is a list, or else its only list of objects, as in {"data": [...]}."""
    if isinstance(document, list):
        return document
    if isinstance(document, dict) and (isinstance(prompt := document.get("prompt"), str) or is_chat(prompt)):
        return [document]
    values = document.values() if isinstance(document, dict) and "prompt" not in document else ()
    lists = [value for value in values if isinstance(value, list) and value and isinstance(value[0], dict)]
    if len(lists) != 1:
        example = 'like [{"prompt": "..."}]. pandas writes that with orient="records"'
        raise UsageError(f"{path}:1: the file should hold one list of rows, {example}.")
    return lists[0]


def _read_text(path: str, columns: Sequence[str], expected: Sequence[str]) -> Iterator[Row]:
    if len(columns) > 1:
        yield from read_table(path, columns, expected)
        return
    column, origin = [*columns, *expected, "prompt"][0], f"{path}:"
    for number, line in enumerate(read_lines(path), 1):
        if not line.isspace():
            yield Row({column: line.rstrip()}, number, origin)


READERS: dict[str, Reader] = {
    ".jsonl": _read_json_lines,
    ".ndjson": _read_json_lines,
    ".json": _read_json,
    ".csv": read_table,
    ".tsv": read_table,
    ".txt": _read_text,
    ".parquet": read_parquet,
}
