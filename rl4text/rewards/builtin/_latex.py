"""Writes an answer as the LaTeX that math-verify reads."""

import unicodedata
from collections.abc import Callable

import regex

from rl4text.rewards.builtin._phrases import AND, OR


def _plain(characters: str) -> str:
    return unicodedata.normalize("NFKC", characters).replace("\N{MINUS SIGN}", "-")


def _repeating_decimal(match: regex.Match[str]) -> str:
    whole, fixed, period = match.groups()
    numerator = int(whole + fixed + period) - int(whole + fixed or 0)
    return rf"\frac{{{numerator}}}{{{'9' * len(period)}{'0' * len(fixed)}}}"


_REWRITES: dict[str, str | Callable[[regex.Match[str]], str]] = {
    r"(?<!\\)(?:\$|\\[()\[\]])|\\(?:text)?color\{\w+\}": "",
    r"^[\s*]+|[\s*.]+$": "",
    r"\*\*": "^",
    r"\\text\{\s*π\s*\}": "π",
    r"[⁰¹²³⁴-⁹⁻]+": lambda power: f"^{{{_plain(power[0])}}}",
    r"[¼-¾⅐-⅞]": lambda part: r"\frac{{{}}}{{{}}}".format(*_plain(part[0]).split("\N{FRACTION SLASH}")),
    r"√\s*(?|\(([^()]*)\)|\{([^{}]*)\}|([\d.]+|\w))": r"\\sqrt{\1}",
    r"(?<![\\a-zA-Z])pi\b": r"\\pi",
    r"^(-?[\d.]+)[eE]\+?(-?)0*(\d+)$": r"\1 \\times 10^{\2\3}",
    r"∅|\\varnothing": r"\\emptyset",
    "∞": r"\\infty ",
    "±": r"\\pm ",
    "\N{UNION}": r"\\cup ",
    r"(?<![\d.])(\d*)\.(\d*)\\(?:overline|bar)\{(\d+)\}": _repeating_decimal,
    r"\\binom ?(\d) ?(\d)": r"\\binom{\1}{\2}",
    rf"\\text\{{\s*(?:{AND}|{OR})\s*\}}|{AND}(?<!and)|{OR}(?<!or)": " or ",
}


def as_latex(answer: str) -> str:
    for pattern, replacement in _REWRITES.items():
        answer = regex.sub(pattern, replacement, answer)
    return answer
