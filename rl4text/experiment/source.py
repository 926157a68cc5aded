"""From what the user gave (a file, overrides, Python objects) to a checked config."""

import contextlib
import functools
import json
import logging
import os
import re
import reprlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rl4text.compat.convert import convert, is_rl4lms
from rl4text.data.settings import lists_sources
from rl4text.errors import UsageError
from rl4text.experiment import yaml_file
from rl4text.experiment.config import Config
from rl4text.experiment.paths import absolute
from rl4text.support.environ import expand
from rl4text.support.settings import Key, SettingError

logger = logging.getLogger(__name__)

_SHORTHAND = {"model": "name", "algorithm": "id", "rewards": "id", "metrics": "id", "train": "source", "eval": "source"}
"""The key that a section stands for when it is a single text."""
_RIVALS = {"iterations": "epochs", "epochs": "iterations"}
_ESCAPES = {"\a": "a", "\b": "b", "\f": "f", "\v": "v"}
_ESCAPED = re.compile(f"[{''.join(_ESCAPES)}]")


class ConfigSource:
    """Paths in a file are relative to it, and those in `overrides` and `sections` to the working directory.

    `adapt` may change the whole tree, just before it is checked.
    """

    def __init__(
        self,
        config: str | os.PathLike[str] | Mapping[str, Any] | None,
        overrides: Sequence[str] = (),
        sections: Mapping[str, Any] | None = None,
        adapt: Callable[[dict[str, Any]], dict[str, Any]] = dict,
    ) -> None:
        self.path = Path(config) if isinstance(config, str | os.PathLike) else None
        tree, self._lines = yaml_file.read(self.path) if self.path else (config or {}, {})
        self._unexpanded: dict[str, str] = {}
        self._overridden: list[Key] = []
        self.converted: dict[str, Any] | None = None
        with self.locating_errors():
            if not isinstance(tree, Mapping):
                raise SettingError([], "{key} should be sections such as model, data and rewards.")
            if is_rl4lms(tree := dict(tree)):
                tree = self.converted = convert(tree)
                self._lines = {}
            tree = _with_absolute_paths(tree, self.path.parent if self.path else Path())
            for key, value in [*_keys_of(sections or {}, tree), *map(_dotted, overrides)]:
                self._overridden.append(key)
                tree = _assign(tree, key, value, ())
            tree = _with_absolute_paths(tree, Path())
            edit_texts(tree, self._check_escapes)
            self.config = Config.parse(adapt(edit_texts(tree, self._expand)))

    @property
    def name(self) -> str:
        return self.path.stem if self.path else "run"

    def resolved(self) -> dict[str, Any]:
        """What `config.yaml` holds: every default, and each text's `${env:NAME}` as it was written."""
        return edit_texts(self.config.resolved(), lambda _, text: self._unexpanded.get(text, text))

    def as_saved(self) -> dict[str, Any]:
        """With an output that is relative to the file, so that the run's folder may be copied or moved."""
        tree = self.resolved()
        return tree | {"run": tree["run"] | {"output": "."}}

    @contextlib.contextmanager
    def locating_errors(self) -> Iterator[None]:
        """Begins the message of a mistake at a key with that key's file and line, and keeps secrets out of it."""
        try:
            yield
        except SettingError as error:
            message = str(error)
            for secret, variable in self._unexpanded.items():
                message = message.replace(reprlib.repr(secret), f"the value of {variable}")
            raise UsageError(self._place_of(error.key) + message) from None

    def _place_of(self, key: Key) -> str:
        if self.path is None or any(key[: len(given)] == given[: len(key)] for given in self._overridden):
            return ""
        known = (key[:length] for length in range(len(key), 0, -1) if key[:length] in self._lines)
        return next((f"{self.path}:{self._lines[start]}: " for start in known), f"{self.path}: ")

    def _check_escapes(self, key: Key, text: str) -> str:
        """In double quotes, LaTeX's boxed and a pattern's word boundary lose their b to a backspace."""
        if found := _ESCAPED.search(text):
            message = (
                "%s%s holds a control character, which is what \\%s means in double quotes. For a backslash, write two."
            )
            logger.warning(message, self._place_of(key), ".".join(map(str, key)), _ESCAPES[found[0]])
        return text

    def _expand(self, key: Key, text: str) -> str:
        """What is under `args` is only checked. Whoever uses it reads the secret, so that no pickle holds it."""
        try:
            expanded = expand(text)
        except UsageError as error:
            raise SettingError(key, f"{{key}}: {error}") from None
        if "args" in key or expanded == text:
            return text
        self._unexpanded[expanded] = text
        return expanded


def key_and_value(assignment: str) -> tuple[str, Any]:
    """Of `key=value`. The value is JSON if it parses as JSON, and text otherwise."""
    key, equals, text = assignment.partition("=")
    if not key or not equals:
        raise UsageError(f"{assignment!r} should be key=value, as in run.iterations=5.")
    try:
        return key, json.loads(text)
    except (ValueError, RecursionError):
        return key, text


def overridden(tree: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    for key, value in map(_dotted, overrides):
        tree = _assign(tree, key, value, ())
    return tree


def _dotted(override: str) -> tuple[Key, Any]:
    name, value = key_and_value(override)
    return tuple(int(part) if part.isdecimal() else part for part in name.split(".")), value


def _keys_of(sections: Mapping[str, Any], tree: Mapping[str, Any]) -> Iterator[tuple[Key, Any]]:
    """A section that the tree has too overrides it key by key."""
    for name, section in sections.items():
        if isinstance(section, Mapping) and isinstance(tree.get(name), Mapping):
            yield from (((name, key), value) for key, value in section.items())
        else:
            yield (name,), section


def _assign(node: Any, key: Key, value: Any, where: Key) -> Any:
    """A copy of `node`, which stands at `where`, with `value` at `key`."""
    if not key:
        return value
    step, here = key[0], (*where, key[0])
    if isinstance(step, int):
        items = list(node) if isinstance(node, list | tuple) else [] if node is None else [node]
        if step > len(items):
            raise SettingError(here, f"{{key}} does not exist: the list has {len(items)}, counted from 0.")
        items[step : step + 1] = [_assign(items[step] if step < len(items) else None, key[1:], value, here)]
        return items
    if isinstance(node, list | tuple):
        raise SettingError(where, f"{{key}} is a list. Name an item by its number, as in {{key}}.0.{step}.")
    if node is not None and not isinstance(node, Mapping):
        section = next(part for part in reversed(where) if isinstance(part, str))
        if section not in _SHORTHAND:
            raise SettingError(where, f"{{key}} is a single value, with no key {step} under it.")
        node = {_SHORTHAND[section]: node}
    kept = {name: item for name, item in (node or {}).items() if where != ("run",) or name != _RIVALS.get(step)}
    return kept | {step: _assign(kept.get(step), key[1:], value, here)}


def _with_absolute_paths(tree: Any, folder: Path) -> Any:
    return edit_texts(tree, functools.partial(absolute, tree=tree, folder=folder))


def edit_texts(node: Any, edit: Callable[[Key, str], str], key: Key = ()) -> Any:
    """A copy of the tree with its texts edited. Rows of data that came from Python are left alone."""
    if isinstance(node, os.PathLike):
        node = os.fspath(node)
    if isinstance(node, str):
        return edit(key, node)
    if type(node) is dict:
        return {name: edit_texts(item, edit, (*key, name)) for name, item in node.items()}
    if type(node) is list and (key not in (("data", "train"), ("data", "eval")) or lists_sources(node)):
        return [edit_texts(item, edit, (*key, index)) for index, item in enumerate(node)]
    return node
