"""Rewrites the many ways to type a formula as one."""

import unicodedata
from collections.abc import Callable
from fractions import Fraction

import regex

from rl4text.rewards.builtin._phrases import AND, OR

Rewrites = dict[str, str | Callable[[regex.Match[str]], str]]


def _plain(characters: str) -> str:
    return unicodedata.normalize("NFKC", characters).replace("\N{MINUS SIGN}", "-")


def _repeating_decimal(match: regex.Match[str]) -> str:
    whole, fixed, period = match.groups()
    value = Fraction(int(whole + fixed + period) - int(whole + fixed or 0), int("9" * len(period) + "0" * len(fixed)))
    return rf"\frac{{{value.numerator}}}{{{value.denominator}}}"


_ARGUMENT = r"\s*(?|(\d)|\{\s*([^{}]*?)\s*\})"
_NUMBERS: Rewrites = {
    r"\\(?:text)?color\{\w+\}": "",
    r"[⁰¹²³⁴-⁹⁻]+": lambda power: f"^{{{_plain(power[0])}}}",
    r"[¼-¾⅐-⅞]": lambda part: r"\frac{{{}}}{{{}}}".format(*_plain(part[0]).split("\N{FRACTION SLASH}")),
    r"(?<![\d.])(\d*)\.(\d*)\\(?:overline|bar)\{(\d+)\}": _repeating_decimal,
    rf"\\[dtc]?frac{_ARGUMENT}{_ARGUMENT}": r"\\frac{\1}{\2}",
    r"\{(\d+) ?\\over ?(\d+)\}": r"\\frac{\1}{\2}",
}
_FORMULAS: Rewrites = {
    r"(?<!\\)(?:\$|\\[()\[\]])": "",
    r"^[\s*]+|[\s*.]+$": "",
    r"\*\*": "^",
    r"\\(?:text|mathrm)\{\s*([πei])\s*\}": r" \1",
    r"(?:√\s*|(?<![\\a-z])sqrt)(?|\(([^()]*)\)|\{([^{}]*)\}|([\d.]+|\w))": r"\\sqrt{\1}",
    r"(?<![\\a-zA-Z])pi\b|π": r"\\pi ",
    r"^(-?[\d.]+)[eE]\+?(-?)0*(\d+)$": r"\1 \\times 10^{\2\3}",
    r"∅|\\varnothing": r"\\emptyset",
    r"(?<=\d)i\b": " i",  # math-verify reads a formula's variables as complex only if an i stands alone.
    "∞": r"\\infty ",
    "±": r"\\pm ",
    r"≈|\\approx": "=",
    "\N{UNION}": r"\\cup ",
    r"\\binom ?(\d) ?(\d)": r"\\binom{\1}{\2}",
    rf"\\text\{{\s*(?:{AND}|{OR})\s*\}}|{AND}(?<!and)|{OR}(?<!or)": " or ",
}


def rewriter(rewrites: Rewrites) -> Callable[[str], str]:
    """Returns a function that makes these substitutions in order."""
    compiled = [(regex.compile(pattern), replacement) for pattern, replacement in rewrites.items()]

    def rewrite(text: str) -> str:
        for pattern, replacement in compiled:
            text = pattern.sub(replacement, text)
        return text

    return rewrite


with_standard_numbers = rewriter(_NUMBERS)
"""Writes every fraction as `\\frac{1}{2}`, and every superscript as `^{2}`."""
as_latex = rewriter(_NUMBERS | _FORMULAS)
"""Writes an answer as the LaTeX that math-verify reads."""
