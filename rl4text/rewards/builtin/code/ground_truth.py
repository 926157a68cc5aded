"""A sample's tests, from the forms in which data sets keep them."""

import ast
import contextlib
import json
import reprlib
from collections import ChainMap
from collections.abc import Mapping
from types import CodeType
from typing import Any, Literal, NamedTuple

from rl4text.data.sources.cells import plain
from rl4text.errors import UsageError
from rl4text.rewards.builtin.code.asserts import split_tests
from rl4text.rewards.builtin.code.starter import Starter, starter_of
from rl4text.types import Sample

_TESTS = ("test", "tests", "test_list", "test_cases", "assert_case")
_SETUP = ("test_imports", "test_setup_code")
_REMEDY = (
    "The reward code needs Python with asserts, a list of asserts, {test, entry_point} or {inputs, outputs}. "
    "Name such a column in data.ground_truth, or rewrite or drop the row with data.map."
)


class Tests(NamedTuple):
    kind: Literal["asserts", "calls", "program"]
    cases: list[Any]
    """Compiled tests; or arguments with the results accepted; or standard input with the output expected."""
    names: list[str]
    """What the tests take from the solution."""
    starter: Starter
    """The code that the prompt gave, which a completion may continue."""
    setup: CodeType | None = None
    """What runs before compiled tests."""


def tests_of(sample: Sample) -> Tests | None:
    """None for a sample with no ground truth. Raises `UsageError` for one that could not tell right from wrong."""
    if sample.ground_truth is None:
        return None
    try:
        return _read(sample)
    except UsageError as error:
        whose = "a sample" if sample.id is None else f"the sample {sample.id!r}"
        raise UsageError(
            f"The ground truth of {whose} {error}: {reprlib.repr(sample.ground_truth)}. {_REMEDY}"
        ) from None


def _read(sample: Sample) -> Tests:
    truth, fields = _parsed(sample.ground_truth), ChainMap(_present(sample.meta))
    while isinstance(truth, Mapping):
        truth = _present(truth)
        fields = fields.new_child(truth)
        if (key := next((key for key in _TESTS if key in truth), None)) is None:
            break
        truth = _parsed(truth[key])
    starter = starter_of(sample, fields.get("prompt"))
    if isinstance(truth, list) and truth and all(isinstance(case, Mapping) for case in truth):
        fields = fields.new_child(_present(truth[0]))
        return _pairs([case.get("input") for case in truth], [case.get("output") for case in truth], fields, starter)
    if isinstance(truth, Mapping):
        inputs, outputs = (truth.get(f"{key}s", truth.get(key)) for key in ("input", "output"))
        if isinstance(inputs, str) and isinstance(outputs, str):
            inputs, outputs = [inputs], [outputs]
        return _pairs(inputs, outputs, fields, starter)
    source = "\n".join(map(_lines, [*(_parsed(fields.get(key, "")) for key in _SETUP), truth]))
    setup, cases, names = split_tests(source, fields.get("entry_point") or None, starter.runnable, sample.prompt_text)
    return Tests("asserts", cases, names, starter, setup)


def _present(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Arrow gives every row all keys, with nulls."""
    return {key: _listed(value) for key, value in fields.items() if plain(value) is not None}


def _listed(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else list(value) if isinstance(value, tuple) else value


def _parsed(value: Any) -> Any:
    """The list or dict that a text spells in JSON or Python, or else the value."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with contextlib.suppress(ValueError):
            return json.loads(value)
        with contextlib.suppress(ValueError, SyntaxError, TypeError):
            return ast.literal_eval(value.strip())
    return _listed(value)


def _lines(value: Any) -> str:
    """A text, a number, or a list of lines, as one text."""
    lines = value if isinstance(value := _listed(value), list) else [value]
    if not all(isinstance(line, str | int | float) for line in lines):
        raise UsageError(f"has {reprlib.repr(value)} where text should be")
    return "\n".join(map(str, lines))


def _pairs(inputs: Any, outputs: Any, fields: Mapping[str, Any], starter: Starter) -> Tests:
    if not (isinstance(inputs, list) and isinstance(outputs, list) and inputs):
        raise UsageError("has no tests")
    if len(inputs) != len(outputs):
        raise UsageError(f"has {len(inputs)} inputs and {len(outputs)} outputs")
    metadata = _parsed(fields.get("metadata"))
    name = fields.get("fn_name") or (metadata.get("func_name") if isinstance(metadata, Mapping) else None)
    if not name and not isinstance(inputs[0], str):
        name = fields.get("entry_point")
    if not name:
        cases = [(_lines(given), _lines(expected)) for given, expected in zip(inputs, outputs, strict=True)]
        if not any(expected.strip() for _, expected in cases):
            raise UsageError("expects no output, so an empty program would pass")
        return Tests("program", cases, [], starter)
    try:
        inputs, outputs = json.loads(json.dumps([inputs, outputs], default=lambda array: array.tolist()))
        if all(isinstance(given, str) for given in inputs):  # LiveCodeBench's: JSON, an argument a line.
            inputs = [[json.loads(line) for line in given.splitlines() if line.strip()] for given in inputs]
            outputs = [json.loads(expected) if isinstance(expected, str) else expected for expected in outputs]
            wrapped = False
        else:  # APPS puts some tasks' results in lists of one.
            wrapped = all(isinstance(expected, list) and len(expected) == 1 for expected in outputs)
    except (ValueError, TypeError, AttributeError):
        raise UsageError(f"has arguments or results of {name} that are not JSON") from None
    if not all(isinstance(given, list) for given in inputs):
        raise UsageError(f"should give a list of arguments for each call of {name}")
    accepted = [[expected, expected[0]] if wrapped else [expected] for expected in outputs]
    return Tests("calls", list(zip(inputs, accepted, strict=True)), [str(name), "Solution"], starter)
