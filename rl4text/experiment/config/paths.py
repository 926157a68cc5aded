"""Which texts in a config are paths, and what they are relative to."""

import contextlib
import functools
import operator
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rl4text.data.settings import COLUMN_KEYS, HUB, REASONING_GYM, SECTION_KEYS, Source, lists_sources
from rl4text.envs.settings import OPENENV
from rl4text.errors import UsageError
from rl4text.experiment.config.yaml_file import MAX_DEPTH
from rl4text.models.weights.folders import moved
from rl4text.rewards.builtin import BUILT_IN
from rl4text.support.environ import expand
from rl4text.support.settings import Key, SettingError
from rl4text.support.user_code import absolute_spec

# Keys without their list positions.
_CODE = (
    *("rewards", "rewards.id", "metrics", "metrics.id", "env.id", "run.callbacks", "run.callbacks.id"),
    *("data.map", "env.tools", "env.agent", "algorithm", "algorithm.id", "algorithm.advantage", "algorithm.loss"),
    *("algorithm.optimizer", "algorithm.optimizer.id", "env.tools.function"),
    *("data.curriculum", "data.curriculum.id"),
)
_DATA = ("data.train", "data.train.source", "data.eval", "data.eval.source")
_NAME_OR_PATH = (
    *("model", "model.name", "model.tokenizer", "model.adapter", "model.chat_template"),
    *(f"algorithm.teacher{key}" for key in ("", ".name", ".tokenizer", ".adapter")),
    *("rewards.args.model", "rewards.args.checkpoint", "metrics.args.model", "metrics.args.checkpoint"),
)
_SERVED = ("judge",)
"""Built-in rewards whose `model` is a name on a server."""


def absolute(key: Key, text: str, tree: Mapping[str, Any], folder: Path) -> str:
    """`text`, which stands at `key` in `tree`, with any path in it made absolute. `${env:NAME}` stays in it."""
    meant = _expanded(text)
    dotted = _dotted(key)
    if not meant or meant.startswith(("/", REASONING_GYM, OPENENV)):
        return moved(text, folder) if dotted in _NAME_OR_PATH else text
    if (reward := built_in_taking(key, tree)) and (dotted not in _NAME_OR_PATH or reward in _SERVED):
        return text
    if dotted in _CODE:
        return absolute_spec(text, folder) if ":" in meant else text
    prefix = HUB if text.startswith(HUB) else ""
    if _is_path(dotted, meant, exists=os.path.exists(joined(folder, meant.removeprefix(HUB)))):  # noqa: PTH110
        return prefix + joined(folder, text.removeprefix(prefix))
    return text


def is_path_key(key: Key) -> bool:
    """Whether a text there that begins with a slash is a path."""
    return _dotted(key) in (*_CODE, *_DATA, *_NAME_OR_PATH)


def model_paths(tree: Mapping[str, Any]) -> dict[Key, str]:
    """Returns the texts that name a model, an adapter or a tokenizer that we load."""
    return {
        key: text
        for key, text in texts_in(tree).items()
        if _dotted(key) in _NAME_OR_PATH and key[-1] != "chat_template"
        if "args" not in key or built_in_taking(key, tree) not in (None, *_SERVED)
    }


def code_specs(tree: Mapping[str, Any]) -> list[str] | None:
    """Returns a saved config's texts, which name its code. It is None where some code came as a Python object."""
    texts = texts_in(tree)
    has_objects = any(_dotted(key) in _CODE and text.startswith("<") for key, text in texts.items())
    return None if has_objects else list(map(_expanded, texts.values()))


def texts_in(tree: Mapping[str, Any]) -> dict[Key, str]:
    texts: dict[Key, str] = {}
    edit_texts(dict(tree), texts.setdefault)
    return texts


def edit_texts(node: Any, edit: Callable[[Key, str], str], key: Key = ()) -> Any:
    """Returns a copy of the tree with its texts edited. Rows of data that came from Python are left alone."""
    if len(key) > MAX_DEPTH:
        raise too_deep(key)
    if isinstance(node, os.PathLike):
        node = os.fspath(node)
    if isinstance(node, str):
        return edit(key, node)
    if type(node) is dict:
        return {name: edit_texts(item, edit, (*key, name)) for name, item in node.items()}
    if type(node) is list and (key not in (("data", "train"), ("data", "eval")) or lists_sources(node)):
        return [edit_texts(item, edit, (*key, index)) for index, item in enumerate(node)]
    return node


def too_deep(key: Sequence[str | int]) -> SettingError:
    return SettingError(key[:2], f"{{key}} is nested too deeply: a config may have at most {MAX_DEPTH} levels.")


def names_in(key: Key) -> list[str]:
    """Leaves out the positions in lists and the names of sources. A source's own key becomes the one it stands for."""
    parts = [part for part in key if isinstance(part, str)]
    if parts[:2] not in (["data", "train"], ["data", "eval"]) or not parts[2:]:
        return parts
    own = parts[2:] if parts[2] in Source.model_fields else parts[3:]
    if own and own[0] in SECTION_KEYS:
        return own
    return ["data", *own] if own and own[0] in COLUMN_KEYS else [*parts[:2], *own]


def _dotted(key: Key) -> str:
    return ".".join(names_in(key))


def _expanded(text: str) -> str:
    with contextlib.suppress(UsageError):  # An override may yet replace a variable that is not set.
        return expand(text)
    return text


def built_in_taking(key: Key, tree: Any) -> str | None:
    """Returns the built-in reward that has `key` among its `args`."""
    if "args" not in key or names_in(key)[0] not in ("rewards", "metrics"):
        return None
    name = functools.reduce(operator.getitem, key[: key.index("args")], tree).get("id")
    id = _expanded(name).lower() if isinstance(name, str) else None
    return id if id in BUILT_IN else None


def _is_path(dotted: str, text: str, *, exists: bool) -> bool:
    looks_like_one = text.removeprefix(HUB).startswith(("./", "../", "~/"))
    if dotted in ("run.output", "sampling.weights_folder") or (dotted in _DATA and not text.startswith(HUB)):
        return True
    if dotted in _DATA or dotted in _NAME_OR_PATH:
        return exists or looks_like_one
    is_argument = ".args." in dotted or dotted.startswith(("data.map_args.", "env.agent.command", "env.tools.mcp"))
    return is_argument and exists and (looks_like_one or bool(Path(text).suffix))


def joined(folder: Path, text: str) -> str:
    """Returns an absolute path by `os.path`, which takes any text, follows no link and raises nothing."""
    return os.path.abspath(os.path.join(folder, os.path.expanduser(text)))  # noqa: PTH100, PTH111, PTH118
