"""Data files as rows. A new format is one function and one line in `READERS`."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from rl4text.data.lines import STDIN, read_lines, shown
from rl4text.data.rows import Row, as_row
from rl4text.data.tables import read_csv, read_tsv
from rl4text.errors import UsageError
from rl4text.support.imports import require

Reader = Callable[[str, Sequence[str], Sequence[str]], Iterator[Row]]

_JSON_ERROR = re.compile(r"(.*) at line (\d+) column (\d+)")
_STARTS_JSON_LINES = re.compile(r"\s*\{.*\}[ \t]*\n\s*\{")


def read_rows(
    path: str | os.PathLike[str], *, columns: Sequence[str] = (), expected: Sequence[str] = ()
) -> Iterator[Row]:
    """The rows of a file, or of JSON Lines on standard input for "-". Only a `.json` file is held in memory whole.

    `columns` names the columns of a table that has no header. `expected` names those that the caller will look for:
    they find a header below a title or in another letter case, and the first is the one column of a text file.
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
    return READERS.get(Path(path).suffix.lower()) in (read_csv, read_tsv)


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
    """`text` starts on `line`."""
    try:
        # Twice as fast as `json`, and rows share their keys and short values, which saves much memory.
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
    if not text.strip() or _STARTS_JSON_LINES.match(text):
        return _read_json_lines(path)
    origin = f"{path}, row "
    return (as_row(item, number, origin) for number, item in enumerate(_rows_in(_parse_json(text, path, 1), path), 1))


def _rows_in(document: Any, path: str) -> list[Any]:
    """The document if it is a list, or else its only list of objects, as in {"version": 1, "data": [...]}."""
    if isinstance(document, list):
        return document
    if isinstance(document, dict) and isinstance(document.get("prompt"), str):
        return [document]
    values = document.values() if isinstance(document, dict) and "prompt" not in document else ()
    lists = [value for value in values if isinstance(value, list) and value and isinstance(value[0], dict)]
    if len(lists) != 1:
        raise UsageError(f'{path}:1: the file should hold one list of rows, like [{{"prompt": "..."}}].')
    return lists[0]


def _read_text(path: str, columns: Sequence[str], expected: Sequence[str]) -> Iterator[Row]:
    if len(columns) > 1:
        yield from read_tsv(path, columns, expected)
        return
    column, origin = [*columns, *expected, "prompt"][0], f"{path}:"
    for number, line in enumerate(read_lines(path), 1):
        if not line.isspace():
            yield Row({column: line.rstrip()}, number, origin)


def _read_parquet(path: str, *_: Sequence[str]) -> Iterator[Row]:
    require("pyarrow", "data")
    import pyarrow.parquet

    origin = f"{path}, row "
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            rows = (values for batch in file.iter_batches(batch_size=1024) for values in batch.to_pylist())
            yield from (Row(values, number, origin) for number, values in enumerate(rows, 1))
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        raise UsageError(f"{path}: not a readable Parquet file: {error}") from None


READERS: dict[str, Reader] = {
    ".jsonl": _read_json_lines,
    ".ndjson": _read_json_lines,
    ".json": _read_json,
    ".csv": read_csv,
    ".tsv": read_tsv,
    ".txt": _read_text,
    ".parquet": _read_parquet,
}
