"""YAML in and out, with the line of each key."""

import contextlib
import copy
import functools
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError, events, nodes
from ruamel.yaml.constructor import SafeConstructor

from rl4text.errors import UsageError
from rl4text.support.settings import Key

MAX_BYTES, MAX_DEPTH, MAX_VALUES = 2**20, 50, 200_000

_NO_BREAK = "\N{NO-BREAK SPACE}"
_COLON = re.compile(r"\s*:.?")
_HASHES = re.compile(r"\s*:\s+##")
_REMEDIES = {
    "character '\\t'": "Indent with spaces, not tabs.",
    "character '`'": "Remove any Markdown fence, and put quotes round a text that begins with a backtick.",
    "unknown escape character": "Put single quotes round a text that holds a backslash.",
    "mapping values are not allowed": "Check the indentation, and put quotes round a text that holds a colon.",
}
"""By what the parser's own message says."""


def read(path: Path) -> tuple[Any, dict[Key, int]]:
    """The file's tree, and the line of each key in it."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"{path}: cannot read the config: {error.strerror}.") from None
    if len(content) > MAX_BYTES:
        raise UsageError(f"{path}: a config may be at most {MAX_BYTES // 2**20} MiB. Put prompts in a data file.")
    return copy.deepcopy(_parsed(path, content))


@functools.lru_cache(maxsize=16)  # A command reads a run's stored config several times.
def _parsed(path: Path, content: bytes) -> tuple[Any, dict[Key, int]]:
    text = content.decode("utf-8-sig", errors="replace")
    _check_spaces(path, text)
    with _explaining(path):
        _check_shape(path, _yaml().parse(content))
        entries = list(_entries(_yaml().compose(content), ()))
    _check_unquoted(path, text.split("\n"), entries)
    return load(path, content), {key: start.start_mark.line + 1 for key, start, _ in entries}


def load(path: Path, content: str | bytes) -> Any:
    """The tree of `content`, which came from `path`, however large it is."""
    with _explaining(path):
        return _yaml().load(content)


def load_within_limits(path: Path, content: str) -> Any:
    with _explaining(path):
        _check_shape(path, _yaml().parse(content))
    return load(path, content)


def dump(tree: Any) -> str:
    yaml, text = _yaml(), io.StringIO()
    yaml.default_flow_style, yaml.width = False, 120
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.representer.ignore_aliases = lambda _: True
    yaml.dump(tree, text)
    return text.getvalue()


def _yaml() -> YAML:
    yaml = YAML(typ="safe", pure=True)  # Version 1.2, in which 5e-5 is a number and `no` is text.
    yaml.Constructor = _DatesAsText
    return yaml


@contextlib.contextmanager
def _explaining(path: Path) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except (YAMLError, ValueError, TypeError) as error:
        mark = getattr(error, "problem_mark", None)
        problem = " ".join(filter(None, (getattr(error, name, None) for name in ("context", "problem")))) or error
        place = f"{path}:{mark.line + 1}" if mark else path
        remedy = next((f". {advice}" for sign, advice in _REMEDIES.items() if sign in str(problem)), "")
        raise UsageError(f"{place}: this is not valid YAML: {problem}{remedy}") from None


class _DatesAsText(SafeConstructor):
    pass


_DatesAsText.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str)


def _check_shape(path: Path, stream: Iterator[Any]) -> None:
    """Before anything is built: nesting would overflow the stack, and aliases can multiply a small file."""
    sizes: dict[str, int] = {}
    opened: list[tuple[str, int]] = []
    count = 0
    for event in stream:
        is_alias = isinstance(event, events.AliasEvent)
        inside_itself = is_alias and any(anchor == event.anchor for anchor, _ in opened)
        count += sizes.get(event.anchor, 1) if is_alias else 1
        if isinstance(event, events.CollectionStartEvent):
            opened.append((event.anchor, count))
        elif isinstance(event, events.CollectionEndEvent):
            anchor, start = opened.pop()
            sizes[anchor] = count - start
        if len(opened) > MAX_DEPTH or count > MAX_VALUES or inside_itself:
            limits = f"at most {MAX_DEPTH} levels and {MAX_VALUES:,} values, with its aliases written out"
            raise UsageError(f"{path}:{event.start_mark.line + 1}: a config may have {limits}.")


def _check_spaces(path: Path, text: str) -> None:
    """Web pages put no-break spaces into what is copied from them. To YAML those are letters, so a key is lost."""
    if _NO_BREAK not in text:
        return
    meant = text.replace(_NO_BREAK, " ")
    try:
        _check_shape(path, _yaml().parse(meant))
        entries = list(_entries(_yaml().compose(meant), ()))
    except (YAMLError, ValueError):  # What is wrong, if anything, shows when the file is read as it is.
        return
    for key, start, _ in entries:
        mark = start.start_mark
        before, after = text[mark.index - mark.column : mark.index], _COLON.match(text, start.end_mark.index)
        if isinstance(key[-1], str) and after and _NO_BREAK in before[len(before.rstrip()) :] + after[0]:
            raise UsageError(
                f"{path}:{mark.line + 1}: there is a no-break space (U+00A0) beside the key {key[-1]}, "
                "and YAML does not take it for a space. Type a plain one in its place."
            )


def _check_unquoted(path: Path, lines: list[str], entries: list[tuple[Key, Any, Any]]) -> None:
    """To YAML, the value in `marker: ####` is a comment, and that in `prompt: {title}` is a mapping."""
    for key, start, value in entries:
        mark = start.end_mark
        where = f"{path}:{mark.line + 1}"
        line = lines[mark.line] if mark.line < len(lines) else ""
        if key[1:] and value.value == "" and not value.style and _HASHES.match(line, mark.column):
            advice = "If # is its value, put quotes round it. For no value, write null."
            raise UsageError(f"{where}: {key[-1]} is empty, as # begins a comment. {advice}")
        if key == ("data", "prompt") and isinstance(value, nodes.MappingNode) and value.flow_style:
            raise UsageError(f"{where}: data.prompt begins with a brace, so it needs quotes round it.")


def _entries(node: Any, key: Key) -> Iterator[tuple[Key, Any, Any]]:
    """Each key below `node`, the node at which it starts (its name, or a list's item), and its value's node."""
    children = []
    if isinstance(node, nodes.MappingNode):
        children = [(str(name.value), name, value) for name, value in node.value]
    elif isinstance(node, nodes.SequenceNode):
        children = [(index, value, value) for index, value in enumerate(node.value)]  # type: ignore[misc]
    for step, start, child in children:
        yield (*key, step), start, child
        yield from _entries(child, (*key, step))
