"""Finds the code that a prompt gives, and joins a completion to it."""

import ast
import re
import textwrap
from collections.abc import Iterator
from typing import NamedTuple

from rl4text.rewards.builtin._references import question
from rl4text.rewards.builtin.code import syntax
from rl4text.rewards.builtin.code.blocks import fenced_blocks
from rl4text.types import Sample, content_text

READS_INPUT = re.compile(r"\b(input\(|stdin\b|(open|read)\(0)")
_OPENS_CODE = re.compile(r"(?m)^(?:(?:async )?def\b|class \w|import \w|from [\w.]+ import |@\w|\w+(?:, \w+)* = )")
_INDENT = re.compile(r"(?m)^([ \t]*)\S")
_STARTS_INDENTED = re.compile(r"(\s*\n|\s*#.*\n)*+[ \t]+\S")


class Starter(NamedTuple):
    """The prompt's code."""

    written: str = ""
    """It may stop in the middle of a block or of a line."""
    runnable: str = ""
    """As much of it as is valid Python, with a `pass` in an empty last block."""

    def continued(self, body: str) -> str | None:
        """Returns the prompt's code and then `body`, or None if that is not Python or would add nothing.

        A function's body may have all, none, or all but the first of its lines indented.
        """
        nodes = syntax.statements(self.runnable) or []
        is_in_function = bool(nodes) and isinstance(nodes[-1], syntax.DEFINITIONS)
        while nodes and isinstance(nodes[-1], syntax.DEFINITIONS):
            nodes = nodes[-1].body
        last_line, first_line = self.written.rpartition("\n")[2], body.partition("\n")[0].partition("#")[0]
        candidates = [self.written + body] if last_line.strip() and first_line.strip() else []
        if _does_something(body) and not _always_returns(nodes):  # Or any text would earn the prompt's own score.
            head = f"{self.written.rstrip()}\n"
            indent = _next_indent(head) or "    " * is_in_function
            bodies = (body, textwrap.indent(textwrap.dedent(body), indent), indent + body.lstrip())
            candidates += [head + one for one in bodies if _STARTS_INDENTED.match(one)]
        return next((whole for whole in candidates if self.written and syntax.is_valid(whole)), None)

    def finished_by(self, program: str) -> str | None:
        """Returns the whole program of which this is the second half, or None if it needs no first half."""
        if not self.written or not _does_something(program):
            return None
        if not syntax.is_valid(program):
            return self.continued(program)
        try:
            undefined = syntax.undefined_names(syntax.statements(program) or [])
        except RecursionError:
            return None
        uses_names = undefined & syntax.assigned_names(syntax.statements(self.runnable) or [])
        if not (uses_names or (READS_INPUT.search(self.written) and not READS_INPUT.search(program))):
            return None
        return f"{self.written}\n{program}" if syntax.is_valid(self.written) else self.continued(program)


def starter_of(sample: Sample, field: object) -> Starter:
    """Looks in the assistant's own start, the row's `prompt` field and the question. A definition is preferred."""
    is_begun = not isinstance(sample.prompt, str) and sample.prompt and sample.prompt[-1].get("role") == "assistant"
    begun = content_text(sample.prompt[-1].get("content")) if is_begun else ""  # type: ignore[union-attr]
    texts = [text for text in (begun, field, question(sample)) if isinstance(text, str)]
    found = [Starter(code, runnable) for text in texts for code in _code_in(text) if (runnable := _runnable(code))]
    defining = (one for one in found if syntax.defined_names(syntax.statements(one.runnable) or []))
    return next(defining, found[0] if found else Starter())


def _code_in(text: str) -> Iterator[str]:
    """Yields what may be code: the whole text, each block from the last, or all after the opening prose."""
    blocks = [code for _, code in fenced_blocks(text)]
    if not blocks or syntax.statements(text):
        yield text
    if not blocks and (opening := _OPENS_CODE.search(text)):
        yield text[opening.start() :]
    for index in reversed(range(len(blocks))):
        earlier = [node for block in blocks[:index] for node in syntax.statements(block) or []]
        is_closed = index < len(blocks) - 1 or text.count("```") % 2 == 0
        code = blocks[index].rstrip() + "\n" if is_closed else blocks[index]
        yield "".join(f"{ast.unparse(node)}\n" for node in earlier if syntax.only_defines(node)) + code


def _runnable(code: str) -> str:
    """Returns the code as valid Python, or nothing if it is prose. An unfinished last line is dropped."""
    for head in (code, code.rstrip().rpartition("\n")[0]):
        for source in (head, f"{head.rstrip()}\n{_next_indent(head)}pass\n"):
            if _OPENS_CODE.search(source) and syntax.is_valid(source):
                return source
    return "pass\n" if _OPENS_CODE.match(code) and "\n" not in code.strip() else ""


def _next_indent(code: str) -> str:
    """Returns the indentation that the line after this code would have."""
    return "".join(_INDENT.findall(code)[-1:]) + "    " * bool(re.search(r":[ \t]*(#.*)?\s*\Z", code))


def _does_something(body: str) -> bool:
    """A word such as "Sure" is Python too."""
    nodes = syntax.statements(textwrap.dedent(body))
    return nodes is None or any(
        syntax.contains([node], ast.Call | ast.Yield | ast.YieldFrom) or not isinstance(node, ast.Expr | ast.Pass)
        for node in nodes
    )


def _always_returns(nodes: list[ast.stmt]) -> bool:
    last = nodes[-1] if nodes else None
    if isinstance(last, ast.If):
        return _always_returns(last.body) and _always_returns(last.orelse)
    return _always_returns(last.body) if isinstance(last, ast.With) else isinstance(last, ast.Return)
