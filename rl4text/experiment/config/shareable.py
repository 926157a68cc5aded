"""Returns a run's config without what may be private to its owner. Only texts that are known to be harmless stay."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import PurePosixPath
from typing import Any

from rl4text.algorithms.registry import BUILT_IN as ALGORITHMS
from rl4text.data.settings import lists_sources
from rl4text.envs.settings import OPENENV
from rl4text.experiment.config.paths import built_in_taking, edit_texts, is_path_key, names_in, texts_in
from rl4text.models.settings import SERVER_KEYS
from rl4text.support.environ import VARIABLE
from rl4text.support.settings import Key

_LEFT_OUT = {"run": ("output", "callbacks", "trackers"), "env": ("address", "endpoint_host", "runtime_env")}
_PATH = re.compile(r"(hf:)?(/.+?)(:[\w.]+)?")

_PRIVATE = re.compile(r"env\.(address|endpoint_host)|(eval\.)?sampling\.(url|api_key)")
_HARMLESS = re.compile(
    r"\w+(\.\w+)?"  # The keys of a section. Those below are the deeper ones that we know.
    r"|eval\.sampling\.\w+|env\.agent\.fields|data\.(train|eval)\.(source|subset|split|revision|name)"
    r"|(data\.curriculum|run\.callbacks|run\.trackers)\.id|(data\.chat_template_kwargs|(rewards|metrics)\.when)\..*"
    r"|(model|algorithm\.teacher)\.(\w+|(lora|response_template)\..*|args\.(dtype|revision|subfolder|variant))"
    r"|(model|algorithm\.teacher)\.args\.attn_implementation"
    r"|env\.tools\.(function|only|schema\..*)|env\.args\.observation"
)
_PRIVATE_IN_BUILT_INS = ("api_key", "base_url", "request")


def without_secrets(config: Mapping[str, Any]) -> dict[str, Any]:
    """Replaces each private text by `${env:NAME}`, and rows of data by their number."""
    tree = hidden(dict(config), (), config)
    data = tree.get("data")
    for key in ("train", "eval") if isinstance(data, dict) else ():
        if isinstance(rows := data.get(key), list) and not lists_sources(rows):
            data[key] = f"<{len(rows)} rows>"
    return tree


def hidden(value: Any, key: Key, config: Mapping[str, Any]) -> Any:
    """Returns `value`, which stands at `key` in the config, with `${env:NAME}` in place of each private text."""

    def hide(key: Key, text: str) -> str:
        if not _is_private(key, text, config):
            return text
        start = max(place for place, part in enumerate(key) if isinstance(part, str))
        name = re.sub(r"\W", "_", "_".join(map(str, key[start:])), flags=re.ASCII)
        return f"${{env:{name.upper()}}}"

    return edit_texts(value, hide, key)


def secrets_in(config: Mapping[str, Any]) -> Iterator[str]:
    """Yields the config's private texts, and the values of the environment variables that it names."""
    for key, text in texts_in(config).items():
        yield from [text] if _is_private(key, text, config) else []
        yield from filter(None, map(os.environ.get, VARIABLE.findall(text)))


def _is_private(key: Key, text: str, config: Mapping[str, Any]) -> bool:
    if not text or VARIABLE.fullmatch(text) or _is_file(text):
        return False
    if text.startswith(OPENENV):
        return True
    names = names_in(key)
    if built_in_taking(key, config):
        return names[2] in _PRIVATE_IN_BUILT_INS
    if names[0] == "algorithm" and names[1:] and not any(names[1] in cls.model_fields for cls in ALGORITHMS.values()):
        return True  # It is a key of the user's own class.
    dotted = ".".join(names)
    return bool(_PRIVATE.fullmatch(dotted)) or not _HARMLESS.fullmatch(dotted)


def _is_file(text: str) -> bool:
    return text.startswith("/") and os.path.exists(text)  # noqa: PTH110


def shareable(config: Mapping[str, Any]) -> dict[str, Any]:
    """Also leaves out addresses and folders. A path becomes `./NAME`, with as many folders as tell it from the rest."""
    tree = without_secrets(config)
    for section, keys in _LEFT_OUT.items():
        tree[section] = {key: value for key, value in tree.get(section, {}).items() if key not in keys}
    tree = _without_servers(tree) | ({"eval": _without_servers(tree["eval"])} if "eval" in tree else {})
    short: dict[str, str] = {}

    def shortened(key: Key, text: str) -> str:
        found = _PATH.fullmatch(text)
        if not found or not (
            is_path_key(key) or (("args" in str(key) or {"command", "mcp"} & {*key}) and _is_file(found[2]))
        ):
            return text
        prefix, path, name = found.groups("")
        parts = PurePosixPath(path).parts[1:]
        endings = ("./" + "/".join(parts[-count:]) for count in range(1, len(parts) + 1))
        if path not in short:
            short[path] = next((ending for ending in endings if ending not in short.values()), f".{path}")
        return prefix + short[path] + name

    return edit_texts(tree, shortened)


def _without_servers(section: dict[str, Any]) -> dict[str, Any]:
    if "sampling" not in section:
        return section
    return section | {"sampling": {key: value for key, value in section["sampling"].items() if key not in SERVER_KEYS}}
