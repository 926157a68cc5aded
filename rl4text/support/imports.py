"""Imports that are put off until they are needed, or that may be missing."""

import importlib
import importlib.metadata
import importlib.util
import shlex
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rl4text.errors import UsageError


def lazy_exports(package: str, names_by_module: Mapping[str, Sequence[str]]) -> Callable[[str], Any]:
    """A package's `__getattr__`, which imports a name's module when the name is first used."""

    def find(name: str) -> Any:
        for module, names in names_by_module.items():
            if name in names:
                return getattr(importlib.import_module(f"{package}.{module}"), name)
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return find


def require(module: str, extra: str) -> None:
    """Refuses, with the command that installs `extra`, if the top-level `module` is missing. Imports nothing."""
    if importlib.util.find_spec(module) is None:
        requirements = (line.partition(";") for line in importlib.metadata.requires("rl4text") or ())
        packages = [package.strip() for package, _, marker in requirements if f'extra == "{extra}"' in marker]
        raise UsageError(f"{module} is missing (rl4text's {extra} extra). Run: pip install {shlex.join(packages)}")


def keep_tensorflow_out() -> None:
    """SB3 imports TensorBoard, which imports TensorFlow (570 MiB, 5 s) unless it finds a module of this name."""
    name = "tensorboard.compat.notf"
    sys.modules.setdefault(name, types.ModuleType(name))
