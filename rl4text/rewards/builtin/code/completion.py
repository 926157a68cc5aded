"""Finds the solution in what a model wrote."""

import ast
import re
import textwrap
from collections.abc import Sequence

from rl4text.rewards.builtin.code import syntax
from rl4text.rewards.builtin.code.blocks import fenced_blocks
from rl4text.rewards.builtin.code.starter import READS_INPUT, Starter

_PYTHON = re.compile(r"(?i)(py(thon)?3?)?")
_GIVES_A_RESULT = re.compile(r"\b(return|yield)\b")
_STOP_TEXT = re.compile(r"\n(def|class|if( __name__)?|assert|import|from|for|while|@|print\() *\Z")
"""A text that stopped sampling stays in the completion, and base models are stopped by the next statement's start."""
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


def solution(text: str, names: Sequence[str], starter: Starter) -> list[str]:
    """The solution's source, after that of any imports and helpers which it may count on.

    It is the last block that defines one of `names` or, with none, that reads input. Failing that, it is the last that
    continues `starter`, or else the last. A program that needs the starter's half is joined to it.
    """
    blocks = _candidates(_STOP_TEXT.sub("\n", text))
    trees = [syntax.statements(textwrap.dedent(block)) or [] for block in blocks]
    newest_first = range(len(blocks) - 1, -1, -1)
    broken_definition = re.compile(rf"(?m)^(def|class) ({'|'.join(map(re.escape, names))})\b")

    def is_solution(block: str, tree: list[ast.stmt]) -> object:
        if not names:
            return READS_INPUT.search(block)
        return syntax.defined_names(tree) & {*names} if tree else broken_definition.search(block)

    found = next((index for index in newest_first if is_solution(blocks[index], trees[index])), None)
    if names and found is not None:
        return [starter.runnable, *_in_context(blocks, trees, found)]
    likeliest_first = sorted(newest_first, key=lambda index: not _GIVES_A_RESULT.search(blocks[index]))
    for index in likeliest_first if found is None else [found]:
        if whole := (starter.continued if names else starter.finished_by)(blocks[index]):
            return [*_in_context(blocks, trees, index)[:-1], whole]
    # What the code prints, when it is shown in a block, may happen to be Python too.
    last = next((index for index in newest_first if syntax.contains(trees[index], ast.Call | ast.Assign)), 0)
    return _in_context(blocks, trees, last if found is None else found)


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
    others = [
        _source(node) for tree in [*trees[:index], *trees[index + 1 :]] for node in tree if syntax.only_defines(node)
    ]
    return [*([_LEETCODE] if "class Solution" in code else []), *others, code]


def _source(node: ast.stmt) -> str:
    try:
        return ast.unparse(node)
    except (RecursionError, ValueError):
        return ""
