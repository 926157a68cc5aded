"""From `file.py:name` or `package.module:name` to the user's object, or to a message that says what went wrong."""

import ast
import importlib
import os
import sys
import traceback
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle

from rl4text.errors import UsageError, suggestion
from rl4text.support import copies, sources, user_files


def load_object(spec: str, *, reread: bool = True) -> Any:
    """The object that `file.py:name` or `package.module:name` names. A file runs once in a process.

    `reread` is as for `user_files.import_file`.
    """
    where, _, name = spec.rpartition(":")
    if not where or not name:
        raise UsageError(f"{spec!r} should be file.py:name or package.module:name.")
    found: Any = _load_module(where, reread)
    for attribute in name.split("."):
        if not hasattr(found, attribute):
            names = [key for key, value in vars(found).items() if callable(value) and not key.startswith("_")]
            raise UsageError(f"{where} has no {name}. {suggestion(attribute, names) if names else ''}".rstrip())
        found = getattr(found, attribute)
    _copy_if_unimportable(found)
    return found


def absolute_spec(spec: str, folder: Path | None = None) -> str:
    """`spec` with its file, if it names one, fixed relative to `folder` or else to the working directory."""
    where, _, name = spec.rpartition(":")
    return f"{copies.original((folder or Path()) / Path(where).expanduser())}:{name}" if _is_file(where) else spec


def make_portable(value: Any) -> bool:
    """Has cloudpickle copy any code in `value` whose module no worker could import. Returns whether it then pickles."""
    try:
        with Path(os.devnull).open("wb") as nowhere:
            _Rehearsal(nowhere).dump(value)
    except Exception:
        return False
    return True


class _Rehearsal(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        _copy_if_unimportable(value)
        return super().reducer_override(value)


def _copy_if_unimportable(value: Any) -> None:
    """cloudpickle trusts any name in `sys.modules`, also one that a script made up for `spec_from_file_location`."""
    if not isinstance(value, type | FunctionType | ModuleType):
        return
    name = value.__name__ if isinstance(value, ModuleType) else value.__module__
    module = sys.modules.get(name)
    file = getattr(module, "__file__", None) or ""
    ours = str(name).startswith(f"{user_files.__name__}.")
    if file.endswith(".py") and name != "__main__" and not ours and not _importable(name, file):
        cloudpickle.register_pickle_by_value(module)


def _importable(name: str, file: str) -> bool:
    """Whether a process that has not yet imported `name` would find `file` under it."""
    parent = name.rpartition(".")[0]
    path = getattr(sys.modules.get(parent), "__path__", []) if parent else None
    finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
    spec = next(filter(None, (finder.find_spec(name, path) for finder in finders)), None)
    return spec is not None and (not spec.has_location or Path(str(spec.origin)).resolve() == Path(file).resolve())


def _is_file(where: str) -> bool:
    return where.endswith(".py") or "/" in where


def _load_module(where: str, reread: bool) -> ModuleType:
    file = Path(where).expanduser() if _is_file(where) else None
    if file and not (file.suffix == ".py" and sources.exists(copies.original(file))):
        others = sorted(other.name for other in file.parent.glob("*.py"))
        hint = suggestion(file.name, others) if others else ""
        raise UsageError(f"There is no Python file {file.absolute()}. {hint}".rstrip())
    try:
        return user_files.import_file(file, reread=reread) if file else user_files.import_module(where)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and not file and f"{where}.".startswith(f"{error.name}."):
            raise UsageError(f"There is no module {error.name}. For a file, write file.py:name.") from None
        raise UsageError(f"{where} could not be imported:\n{_users_traceback(error)}") from error


def _users_traceback(error: BaseException) -> str:
    ours = (__file__, user_files.__file__, sources.__file__, importlib.__file__, ast.__file__, "<frozen importlib")
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(ours)]
    lines = [*traceback.format_list(frames), *traceback.format_exception_only(error)]
    return "".join(lines).replace(f"{user_files.__name__}.", "").rstrip()
