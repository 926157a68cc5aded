"""The columns of a row that go to the chat template, as in TRL."""

import json
import re
import reprlib
from collections.abc import Mapping
from typing import Any

from rl4text.data.sources.cells import plain, spelt_out, without_nulls
from rl4text.errors import UsageError

TEMPLATE_COLUMNS = ("tools", "chat_template_kwargs")
_NAMES = re.compile(r"\[?[\w./,;'\s-]+\]?")
"""Matches the names of tools as a table's cell has them, such as `search, open` or pandas' `['search', 'open']`."""


def template_options(values: Mapping[str, Any], where: str) -> dict[str, Any]:
    """Returns a row's keyword arguments for `apply_chat_template`. Either column may be JSON.

    A tool may be a bare name, which `PromptEncoder` looks up. An empty list stays, as it means that there are no tools.
    """
    tools, options = (_parsed(values.get(column)) for column in TEMPLATE_COLUMNS)
    if isinstance(tools, str) and _NAMES.fullmatch(tools):
        tools = re.findall(r"[\w./-]+", tools)
    if isinstance(tools, list):  # Data sets store each schema as a text, since Arrow needs one type for all.
        tools = [_parsed(tool) if isinstance(tool, str) and tool.startswith("{") else tool for tool in tools]
    is_unset = tools in (None, "", {})
    if not is_unset and not (isinstance(tools, list) and all(isinstance(tool, Mapping | str) for tool in tools)):
        raise UsageError(f"{where}: tools should be a list of JSON schemas or names, not {reprlib.repr(tools)}.")
    if options and not isinstance(options, Mapping):
        raise UsageError(f"{where}: chat_template_kwargs should be a mapping, not {reprlib.repr(options)}.")
    listed = {"tools": list(map(_as_schema, tools))} if isinstance(tools, list) else {}
    return listed | without_nulls(options or {})


def tool_names(schemas: Any) -> list[str]:
    return [each if isinstance(each, str) else str(each.get("function", each).get("name")) for each in schemas or ()]


def _as_schema(tool: Mapping[str, Any] | str) -> Mapping[str, Any] | str:
    """ShareGPT's and Anthropic's tools lack the wrapping that chat templates expect."""
    if isinstance(tool, str) or isinstance(tool.get("function"), Mapping):
        return tool
    return {"type": "function", "function": {"parameters" if k == "input_schema" else k: v for k, v in tool.items()}}


def _parsed(cell: Any) -> Any:
    if cell is None:
        return None
    if isinstance(cell, str):
        return cell.strip() if (value := spelt_out(cell)) is None and cell != "null" else value
    # Arrow gives each schema the keys of all, with nulls. The one null that a schema has of its own is a default.
    text = json.dumps(plain(cell), default=lambda value: value.tolist() if hasattr(value, "tolist") else str(value))
    return without_nulls(json.loads(text)) if text.count(": null") > text.count('"default": null') else json.loads(text)
