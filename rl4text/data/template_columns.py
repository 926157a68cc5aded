"""The columns of a transcript or a pair that go to the chat template, as in TRL."""

import json
import reprlib
from collections.abc import Mapping
from typing import Any

from rl4text.data.cells import plain, spelt_out, without_nulls
from rl4text.errors import UsageError

TEMPLATE_COLUMNS = ("tools", "chat_template_kwargs")


def template_options(values: Mapping[str, Any], where: str) -> dict[str, Any]:
    """Keyword arguments of `apply_chat_template`. Either column may be JSON."""
    tools, options = (_parsed(values.get(column)) for column in TEMPLATE_COLUMNS)
    if tools and not (isinstance(tools, list | tuple) and all(isinstance(tool, Mapping) for tool in tools)):
        raise UsageError(f"{where}: tools should be a list of JSON schemas, not {reprlib.repr(tools)}.")
    if options and not isinstance(options, Mapping):
        raise UsageError(f"{where}: chat_template_kwargs should be a mapping, not {reprlib.repr(options)}.")
    # ShareGPT's lack the wrapping that chat templates expect.
    schemas = [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools or ()]
    return ({"tools": schemas} if schemas else {}) | without_nulls(options or {})


def _parsed(cell: Any) -> Any:
    if isinstance(cell, str):
        return cell.strip() if (value := spelt_out(cell)) is None and cell != "null" else value
    # Arrow gives each schema the keys of all, with nulls. The one null that a schema has of its own is a default.
    text = json.dumps(plain(cell), default=lambda value: value.tolist() if hasattr(value, "tolist") else str(value))
    return without_nulls(json.loads(text)) if text.count(": null") > text.count('"default": null') else json.loads(text)
