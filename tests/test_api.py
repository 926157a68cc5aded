"""What programs may rely on. `api.txt` may gain lines, and a signature optional arguments; nothing may go.

After an addition: python -m tests.test_api > tests/api.txt
"""

import argparse
import dataclasses
import importlib
import inspect
import re
import typing
from pathlib import Path

import rl4text
import rl4text.compat.convert
import rl4text.compat.rl4lms
import rl4text.experiment.report
import rl4text.rewards
from rl4text.algorithms.registry import BUILT_IN as ALGORITHMS
from rl4text.cli import make_parser
from rl4text.experiment.config.schema import Config
from rl4text.rewards.builtin import BUILT_IN
from rl4text.support.settings import Section

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *(page for page in (ROOT / "docs").glob("*.md") if page.name != "architecture.md")]
CODE = [found for page in PAGES for found in re.findall(r"```.*?```|`[^`]+`", page.read_text(), re.DOTALL)]
SHOWN = set(re.findall(r"\w+", " ".join(CODE)))


def signature(function):
    bare = [one.replace(annotation=one.empty) for one in inspect.signature(function).parameters.values()]
    return str(inspect.Signature([one for one in bare if one.name != "self" and not one.name.startswith("_")]))


def members(cls):
    """Those that the docs show and that rl4text defines, and not SB3, Gymnasium or torch."""
    own = [base for base in cls.__mro__ if base.__module__.startswith("rl4text.")]
    fields = {field.name for field in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else set()
    for name in sorted({name for base in own for name in vars(base) if not name.startswith("_")} & SHOWN - fields):
        member = getattr(cls, name)
        yield name + (signature(member) if inspect.isroutine(member) else "")


def python_names():
    for module in rl4text, rl4text.rewards, rl4text.compat.rl4lms:
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            assert name in SHOWN, f"{path} is exported, but no page shows it."
            if inspect.isclass(value) and issubclass(value, Exception):
                yield f"{path}, a {value.__base__.__name__}"
                continue
            yield path + signature(value)
            yield from (f"{path}.{member}" for member in (members(value) if inspect.isclass(value) else ()))


def functions_of_subpackages():
    for module, name in (rl4text.compat.convert, "convert"), (rl4text.experiment.report, "write_report"):
        assert name in SHOWN, f"No page shows {module.__name__}.{name}."
        yield f"{module.__name__}.{name}{signature(getattr(module, name))}"


def algorithm_classes():
    """Their other methods are for the loop, and may change."""
    for name in rl4text.algorithms.__all__:
        for method in "compute_advantages", "compute_loss", "log":
            yield f"rl4text.algorithms.{name}.{method}{signature(getattr(getattr(rl4text.algorithms, name), method))}"
        assert isinstance(getattr(rl4text.algorithms, name).state, property)
        yield f"rl4text.algorithms.{name}.state"


def built_in_rewards():
    for id, place in BUILT_IN.items():
        module, name = place.split(":")
        yield f"reward {id}{signature(getattr(importlib.import_module(f'rl4text.rewards.builtin.{module}'), name))}"


def keys(section, prefix=""):
    for name, field in section.model_fields.items():
        yield f"key {prefix}{name}"
        if name == "algorithm":
            names = (key for cls in ALGORITHMS.values() for key in cls.key_names())
            yield from (f"key algorithm.{key}" for key in sorted(set(names)))
            continue
        for inner in [field.annotation, *typing.get_args(field.annotation)]:
            if isinstance(inner, type) and issubclass(inner, Section):
                yield from keys(inner, f"{prefix}{name}.")


def commands():
    [subparsers] = [action for action in make_parser()._actions if isinstance(action, argparse._SubParsersAction)]
    for name, parser in subparsers.choices.items():
        for action in parser._actions[1:]:
            yield f"command {name} {' '.join(action.option_strings) or action.metavar}"


def api():
    algorithms = [f"algorithm {id}" for id in ALGORITHMS]
    python = [*python_names(), *functions_of_subpackages(), *algorithm_classes()]
    return [*python, *built_in_rewards(), *algorithms, *keys(Config), *commands()]


def test_the_public_names_and_signatures_are_the_pinned_ones():
    assert api() == Path(__file__).with_name("api.txt").read_text().splitlines()


if __name__ == "__main__":
    print(*api(), sep="\n")
