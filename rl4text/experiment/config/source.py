"""From what the user gave (a file, overrides, Python objects) to a checked config."""

import contextlib
import copy
import functools
import json
import os
import re
import reprlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from pydantic.fields import FieldInfo

from rl4text import migrations
from rl4text.algorithms.registry import DEFAULT_ID, class_of
from rl4text.compat.convert import convert, is_rl4lms
from rl4text.errors import UsageError
from rl4text.experiment.config import yaml_file
from rl4text.experiment.config.changes import may_change_freely
from rl4text.experiment.config.paths import absolute, edit_texts, is_path_key, joined, model_paths, too_deep
from rl4text.experiment.config.schema import Config, RunSettings, plain
from rl4text.experiment.folder.origin import Past, Stored
from rl4text.models.settings import ModelSettings
from rl4text.models.weights.folders import BASES, is_checkpoint, is_run, newest, resolve
from rl4text.support.environ import expand
from rl4text.support.settings import Key, Section, SettingError

_SHORTHAND = {"model": "name", "algorithm": "id", "rewards": "id", "metrics": "id", "train": "source", "eval": "source"}
"""The key that a section stands for when it is a single text."""
_RIVALS = {"iterations": "epochs", "epochs": "iterations"}
_ESCAPES = {"\a": "a", "\b": "b", "\f": "f", "\v": "v"}
_ESCAPED = re.compile(f"[{''.join(_ESCAPES)}]")


class ConfigSource:
    """Paths in a file are relative to it, and those in `overrides` and `sections` to the working directory.

    `first` are overrides that come before both. `adapt` may change the whole tree, just before it is checked.
    """

    def __init__(
        self,
        config: str | os.PathLike[str] | Mapping[str, Any] | None,
        overrides: Sequence[str] = (),
        sections: Mapping[str, Any] | None = None,
        adapt: Callable[[dict[str, Any]], dict[str, Any]] = dict,
        first: Sequence[str] = (),
    ) -> None:
        self.path = Path(config) if isinstance(config, str | os.PathLike) else None
        tree, self._lines = yaml_file.read(self.path) if self.path else (config or {}, {})
        self._unexpanded: dict[str, str] = {}
        self._overridden: list[Key] = []
        self._bad_escape: SettingError | None = None
        self.converted: dict[str, Any] | None = None
        with self.locating_errors():
            if not isinstance(tree, Mapping):
                raise SettingError([], "{key} should be sections such as model, data and rewards.")
            if is_rl4lms(tree := dict(tree)):
                tree = self.converted = convert(tree)
                self._lines = {}
            tree = _with_absolute_paths(tree, self.path.parent if self.path else Path())
            for key, value in [*map(_dotted, first), *_keys_of(sections or {}, tree), *map(_dotted, overrides)]:
                self._overridden.append(key)
                tree = _assign(tree, key, value, ())
            tree = _with_absolute_paths(tree, Path())
            edit_texts(tree, self._note_escape)
            self.tree: dict[str, Any] = adapt(edit_texts(tree, self._expand))
        self.kept: dict[str, Any] = {}
        """By dotted key, the defaults that a stored run began with."""

    @functools.cached_property
    def config(self) -> Config:
        """It is checked only when it is first needed, since a stored run may yet fill in its own settings."""
        with self.locating_errors():
            if self._bad_escape is not None:
                raise self._bad_escape
            edit_texts(self.tree, _refuse_saved_object)
            return Config.parse(self.tree)

    @property
    def name(self) -> str:
        return self.path.stem if self.path else "run"

    @property
    def output(self) -> str | None:
        section = self.tree.get("run")
        with self.locating_errors():
            return RunSettings.parse(
                {"output": section.get("output")} if isinstance(section, Mapping) else {}, "run"
            ).output

    @property
    def models(self) -> dict[Key, str]:
        """The names and paths of the models, as they were given."""
        return model_paths(self.tree)

    def overrides(self, *key: str) -> bool:
        """Whether this key, or one under it, was given beside the file."""
        return any(given[: len(key)] == key for given in self._overridden)

    def continuing(self, stored: Stored | None) -> Self:
        """Returns this source with the defaults and the models that a stored run began with."""
        if stored is None:
            return self
        source = self.with_defaults(stored.origin.defaults).with_bases(stored.origin.bases, stored.path)
        if stored.origin.old_split:  # It may have begun with such a text, when that was only a warning.
            source = source._with(migrations.with_old_lora_targets(source.tree))
            source._bad_escape = None
        return source._with(migrations.without_outdated_keys(source.tree)) if stored.is_old else source

    def past(self, stored: Stored | None) -> Past:
        """Returns what the model was trained on: in the run that is resumed, or else in those that it comes from."""
        models = (name for key, name in self.models.items() if key[0] == "model" and key[-1] != "tokenizer")
        return Past.of_run(stored) if stored else Past.of_models(models)

    def for_checks(self) -> Self:
        """Returns a source that is never trained, and that can be checked before any model is written to `bases/`.

        A new adapter on a killed run gets a model made from its checkpoint. Here that run's base stands in for it.
        """
        keys = self.tree.get("model")
        if not isinstance(keys, Mapping) or not isinstance(name := keys.get("name"), str) or not is_run(Path(name)):
            return self
        with self.locating_errors():
            given = ModelSettings.parse(keys, "model")
            if given.lora is None or not is_checkpoint(newest(Path(name), "model")):
                return self
            base = resolve(given.model_copy(update={"lora": None}), "model")
        return self._with(self.tree | {"model": base.model_copy(update={"lora": given.lora, "adapter": None})})

    def with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        """Returns this source with these values, by dotted key, in place of today's defaults."""
        tree = self.tree
        with self.locating_errors():
            for dotted, value in defaults.items():
                section, key = dotted.split(".")
                field = _fields_of(tree, section).get(key)
                if field and value != plain(field.default) and not _names(tree, section, key, field.default):
                    tree = _assign(tree, (section, key), value, ())
        source = self._with(tree)
        source.kept = dict(defaults)
        return source

    def with_bases(self, names: Mapping[str, str], run: Path) -> Self:
        """Returns this source with the run's own copy in place of each of these paths."""
        folders = Path(), self.path.parent if self.path else Path()  # A path that is gone was not made absolute.
        places = {
            key: str(run.resolve() / BASES / names[path])
            for key, text in self.models.items()
            for path in (text, *(joined(folder, text) for folder in folders))
            if path in names
        }
        return self._with(edit_texts(self.tree, lambda key, text: places.get(key, text)))

    def defaults(self) -> dict[str, Any]:
        """Returns, by dotted key, the settings that the user did not name and that a resumed run has to keep."""
        found = {
            f"{section}.{key}": plain(getattr(getattr(self.config, section), key))
            for section in ("data", "env", "sampling", "algorithm", "eval")
            for key, field in _fields_of(self.tree, section).items()
            if not _names(self.tree, section, key, field.default) and not may_change_freely((section, key))
        }
        return {key: value for key, value in found.items() if not isinstance(value, dict)} | self.kept

    def _with(self, tree: dict[str, Any]) -> Self:
        source = copy.copy(self)
        vars(source).pop("config", None)
        source.tree = tree
        return source

    def resolved(self) -> dict[str, Any]:
        """What `config.yaml` holds: every default, and each text's `${env:NAME}` as it was written."""
        return edit_texts(self.config.resolved(), lambda _, text: self._unexpanded.get(text, text))

    def as_saved(self, settled: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Adds the `settled` values. The output is relative to the file, so that the run's folder may be moved."""
        tree = self.resolved()
        for dotted, value in (settled or {}).items():
            tree = _assign(tree, tuple(dotted.split(".")), plain(value), ())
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

    def _note_escape(self, key: Key, text: str) -> str:
        """In double quotes, LaTeX's boxed and a pattern's word boundary lose their b to a backspace."""
        if found := _ESCAPED.search(text):
            problem = f"holds a control character, which is what \\{_ESCAPES[found[0]]} means in double quotes."
            self._bad_escape = self._bad_escape or SettingError(key, f"{{key}} {problem} For a backslash, write two.")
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


def _fields_of(tree: Mapping[str, Any], section: str) -> dict[str, FieldInfo]:
    """Returns a section's keys. One that was given as an object has all its values already, and so has none."""
    node = tree.get(section)
    id = node.get("id", DEFAULT_ID) if isinstance(node, Mapping) else node or DEFAULT_ID
    if isinstance(node, Section) or isinstance(id, Section):
        return {}
    if section == "model":
        return dict(ModelSettings.model_fields)
    if section != "algorithm":
        return dict(type(Config.model_fields[section].default).model_fields)
    with contextlib.suppress(SettingError):  # The config's own check says what is wrong, and where.
        return {key: class_of(id).model_fields[key] for key in class_of(id).key_names() if key != "id"}
    return {}


def _names(tree: Mapping[str, Any], section: str, key: str, default: Any) -> bool:
    """Whether the user set this key, or the one that rivals it. Null leaves a key unset if that is its default."""
    if not isinstance(node := tree.get(section), Mapping):
        return False
    is_set = key in node and (node[key] is not None or default is not None)
    return is_set or (section == "run" and node.get(_RIVALS.get(key)) is not None)


def _refuse_saved_object(key: Key, text: str) -> str:
    if is_path_key(key) and key[-1] != "chat_template" and re.fullmatch("<.+>", text):
        problem = f"was the Python object {text}, of which a run saves only the name."
        raise SettingError(key, f"{{key}} {problem} Give it again, as {{key}}=..., with a file or a name.")
    return text


def key_and_value(assignment: str) -> tuple[str, Any]:
    """Splits `key=value`. The value is JSON if it parses as JSON, and text otherwise."""
    key, equals, text = assignment.partition("=")
    if not key or not equals:
        raise UsageError(f"{assignment!r} should be key=value, as in run.iterations=5.")
    try:
        value = json.loads(text)
    except ValueError:
        value = text
    except RecursionError:
        raise too_deep(key.split(".")) from None
    edit_texts(value, lambda _, text: text, tuple(key.split(".")))  # It refuses what is nested too deeply.
    return key, value


def overridden(tree: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    for key, value in map(_dotted, overrides):
        tree = _assign(tree, key, value, ())
    return tree


def _dotted(override: str) -> tuple[Key, Any]:
    name, value = key_and_value(override)
    return tuple(int(part) if part.isdecimal() and len(part) < 10 else part for part in name.split(".")), value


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
