"""Finds the solution in what a model wrote."""

import ast
import re
import textwrap
from collections.abc import Sequence

from rl4text.rewards.builtin.code import syntax

_OPENING = re.compile(r"(?P<before>[^`]*)(?P<fence>`{3,}+)[ \t]*+(?P<language>[\w+#-]*+)[^`]*")
_PYTHON = re.compile(r"(?i)(py(thon)?3?)?")
_READS_INPUT = re.compile(r"\b(input\(|stdin\b|(open|read)\(0)")
_RETURNS = re.compile(r"\b(return|yield)\b")
_LEETCODE = """\
import bisect, collections, functools, heapq, itertools, math, re, string, sys
from bisect import *
from collections import *
from functools import *
from heapq import *
from itertools import *
from math import ceil, comb, floor, gcd, inf, isqrt, lcm, sqrt
from typing import Any, Callable, Deque, Dict, Iterable, Iterator, List, Optional, Set, Tuple, Union
"""
"""A `class Solution` is written for a site that imports these for it."""


def fenced_blocks(text: str) -> list[tuple[str, str]]:
    """Each block's language and code. Unlike in Markdown, a fence may share its line with prose or code."""
    blocks = []
    lines = iter(text.replace("\r\n", "\n").split("\n"))
    for line in lines:
        if opening := _OPENING.fullmatch(line):
            margin = "" if opening["before"].strip() else opening["before"]
            fence, code = opening["fence"], []
            for inner in lines:
                is_deeper = inner.startswith(f"{margin}    ") and inner.lstrip().startswith("`")  # In a docstring.
                closes = not is_deeper and (inner.lstrip().startswith(fence) or inner.rstrip().endswith(fence))
                code.append((inner.partition(fence)[0] if closes else inner).removeprefix(margin))
                if closes:
                    break
            blocks.append((opening["language"], "\n".join(code)))
    return blocks


def solution(text: str, names: Sequence[str], starter: str) -> list[str]:
    """The solution's source, after that of any imports and helpers which it may count on.

    It is the last block that defines one of `names` or, with none, that reads input. Failing that, it is the last that
    continues `starter`, or else the last.
    """
    blocks = _candidates(text)
    trees = [syntax.statements(textwrap.dedent(block)) or [] for block in blocks]
    newest_first = range(len(blocks) - 1, -1, -1)
    broken_definition = re.compile(rf"(?m)^(def|class) ({'|'.join(map(re.escape, names))})\b")

    def is_solution(block: str, tree: list[ast.stmt]) -> object:
        if not names:
            return _READS_INPUT.search(block)
        return syntax.defined_names(tree) & {*names} if tree else broken_definition.search(block)

    for index in newest_first:
        if is_solution(blocks[index], trees[index]):
            return [starter, *_in_context(blocks, trees, index)]
    for index in sorted(newest_first, key=lambda index: not _RETURNS.search(blocks[index])):
        if whole := _continued(starter, blocks[index]):
            return [*_in_context(blocks, trees, index)[:-1], whole]
    # What the code prints, when it is shown in a block, may happen to be Python too.
    index = next((index for index in newest_first if syntax.contains(trees[index], ast.Call | ast.Assign)), 0)
    return _in_context(blocks, trees, index)


def _candidates(text: str) -> list[str]:
    if "<answer>" in text and syntax.statements(text) is None:
        text = text.rpartition("<answer>")[2].partition("</answer>")[0]
    blocks = fenced_blocks(text)
    if not blocks or syntax.statements(text):  # Code may have fences in its strings.
        return [text]
    before = text.partition("```")[0]  # The first fence may close a block that the prompt opened.
    return [before, *(code for language, code in blocks if _PYTHON.fullmatch(language))]


def _in_context(blocks: list[str], trees: list[list[ast.stmt]], index: int) -> list[str]:
    """A block, after the imports, definitions and constants of the others."""
    code = blocks[index] if syntax.statements(blocks[index]) else textwrap.dedent(blocks[index])
    others = [_source(node) for tree in [*trees[:index], *trees[index + 1 :]] for node in tree if _only_defines(node)]
    return [*([_LEETCODE] if "class Solution" in code else []), *others, code]


def _source(node: ast.stmt) -> str:
    try:
        return ast.unparse(node)
    except (RecursionError, ValueError):
        return ""


def _only_defines(node: ast.stmt) -> bool:
    is_constant = isinstance(node, ast.Assign) and not syntax.contains([node], ast.Call)
    return is_constant or isinstance(node, syntax.IMPORTS | syntax.DEFINITIONS)


def _continued(starter: str, body: str) -> str | None:
    """`starter` with `body` in its last function, whether all, none or all but the first of its lines are indented."""
    nodes = syntax.statements(starter)
    while nodes and isinstance(nodes[-1], syntax.DEFINITIONS):
        nodes = nodes[-1].body
    if not nodes or isinstance(nodes[-1], ast.Return):  # Any text would earn a finished function's score.
        return None
    head = starter.rstrip() + "\n"
    indent = re.findall(r"(?m)^([ \t]*)\S", head)[-1] or "    "
    for indented in (body, textwrap.indent(textwrap.dedent(body), indent), indent + body.lstrip()):
        if re.match(r"(\s*\n|\s*#.*\n)*+[ \t]+\S", indented) and syntax.is_valid(head + indented):
            return head + indented
    return None
