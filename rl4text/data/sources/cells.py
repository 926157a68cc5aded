"""Undoes what formats do to a cell: tables store lists as text, and Arrow pads messages with nulls."""

import ast
import contextlib
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic_core import from_json

from rl4text.data.sources.rows import Row, holds_messages
from rl4text.errors import UsageError
from rl4text.types import Message

_OPENS_CHAT = re.compile(r"""\s*\[\s*'?\{\s*["']""")
_ROLE = re.compile(r"""["'](?:role|from)["']\s*:""")
_CONTENT = re.compile(r"""["'](?:content|tool_calls)["']\s*:""")
_OPENS_PYTHON = re.compile(r"\s*\[?\s*\{\s*'")


def plain(value: Any) -> Any:
    """Undoes what pandas does to a value: NaN is None, and an array of Python objects is a list."""
    if getattr(getattr(value, "dtype", None), "kind", "") == "O":
        return value.tolist()
    return None if isinstance(value, float) and math.isnan(value) else value


def spelt_out(text: str) -> Any:
    """Parses `text` as JSON or as a Python literal, which pandas writes. Returns None if it is neither."""
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return ast.literal_eval(text.strip()) if _OPENS_PYTHON.match(text) else from_json(text)
    return None


def from_table(cell: Any, row: Row) -> Any:
    """Parses messages that are stored as text, as in a table's cell. Any other cell is returned unchanged."""
    if not (isinstance(cell, str) and "]" in cell and _OPENS_CHAT.match(cell) and _ROLE.search(cell)):
        return cell
    if not cell.rstrip().endswith("]"):
        return cell
    if (value := spelt_out(cell)) is None:
        if not _CONTENT.search(cell):
            return cell
        raise UsageError(
            f"{row.where}: {cell[:40]!r}... looks like messages, but is not valid JSON. Write the cell with "
            "json.dumps, or save the rows as JSON Lines or Parquet. Dataset.to_csv cannot write messages."
        )
    return value if holds_messages(value) else cell


def without_padding(chat: Sequence[Message], row: Row) -> Sequence[Message]:
    """Removes the nulls that Arrow adds to give every message, part and tool call the same keys.

    A chat template would treat them as values. An unpadded chat keeps its nulls, as in a call's arguments.
    """
    # Where every message calls a tool, as in a ground truth, padding may be in the arguments alone.
    padded = any(map(_is_padded, chat)) or (row.from_arrow and all("tool_calls" in message for message in chat))
    return without_nulls(chat) if padded else chat


def _is_padded(message: Message) -> bool:
    for key, value in message.items():
        if type(value) is str:
            continue
        if hasattr(value, "tolist") or (value is None and key != "content"):
            return True
        if key == "content" and isinstance(value, list):
            parts = (part for part in value if isinstance(part, Mapping))
            if any(item is None for part in parts for item in part.values()):
                return True
    return False


def without_nulls(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value  # pandas holds Arrow's lists as arrays.
    if isinstance(value, Mapping):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list | tuple) else value
