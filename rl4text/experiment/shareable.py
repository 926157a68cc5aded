"""A run's config without what is private to its owner: secrets, folders and addresses."""

import os
import re
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

from rl4text.experiment.paths import is_path_key
from rl4text.experiment.source import edit_texts
from rl4text.models.settings import SERVER_KEYS
from rl4text.support.environ import VARIABLE
from rl4text.support.settings import Key

_LEFT_OUT = {"run": ("output", "callbacks", "trackers"), "env": ("address", "runtime_env")}
_PATH = re.compile(r"(hf:)?(/.+?)(:[\w.]+)?")
_LOGIN = re.compile(r"(?<=://)[^/\s]+@")
_QUERY = re.compile(r"^(\w[\w+]*://[^\s?]+)\?\S*$")
_SECRET_NAME = re.compile(
    r"token|(.+_)?(api_?key|(hf|hub|api|auth|access|bearer)_token|client_secret|secret_key|password|authorization)"
)


def without_secrets(config: Mapping[str, Any]) -> dict[str, Any]:
    """A URL loses its login and query, and a value with a name such as `api_key` becomes `${env:API_KEY}`."""

    def hidden(key: Key, text: str) -> str:
        name = re.sub(r"\W", "_", str(key[-1]))
        if _SECRET_NAME.fullmatch(name.lower()) and not VARIABLE.search(text):
            return f"${{env:{name.upper()}}}"
        return _QUERY.sub(r"\1", _LOGIN.sub("", text))

    return edit_texts(dict(config), hidden)


def shareable(config: Mapping[str, Any]) -> dict[str, Any]:
    """A path becomes `./NAME`, with as many of its folders as tell it from the others."""
    tree = without_secrets(config)
    for section, keys in _LEFT_OUT.items():
        tree[section] = {key: value for key, value in tree.get(section, {}).items() if key not in keys}
    tree = _without_servers(tree) | ({"eval": _without_servers(tree["eval"])} if "eval" in tree else {})
    short: dict[str, str] = {}

    def shortened(key: Key, text: str) -> str:
        found = _PATH.fullmatch(text)
        if not found or not (is_path_key(key) or ("args" in str(key) and _may_be_path(found[2]))):
            return text
        prefix, path, name = found.groups("")
        parts = PurePosixPath(path).parts[1:]
        endings = ("./" + "/".join(parts[-count:]) for count in range(1, len(parts) + 1))
        if path not in short:
            short[path] = next((ending for ending in endings if ending not in short.values()), f".{path}")
        return prefix + short[path] + name

    return edit_texts(tree, shortened)


def _may_be_path(text: str) -> bool:
    """The run may have been made on another machine, whose files are not here."""
    return os.path.exists(text) or bool(re.fullmatch(r"(/[^/\n]+){2,}\.\w+", text))  # noqa: PTH110


def _without_servers(section: dict[str, Any]) -> dict[str, Any]:
    if "sampling" not in section:
        return section
    return section | {"sampling": {key: value for key, value in section["sampling"].items() if key not in SERVER_KEYS}}
