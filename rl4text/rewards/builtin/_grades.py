"""Reads the grade in a judge's reply."""

import regex

from rl4text.rewards.builtin._phrases import GRADE, OR
from rl4text.rewards.builtin._scripts import normalized
from rl4text.rewards.builtin._thinking import without_reasoning

_FLAGS = regex.VERBOSE | regex.IGNORECASE | regex.MULTILINE
_MARKUP = regex.compile(
    r"""[*_`$]|\\(?:boxed|text\w*|mathbf)\{|\\[()\[\]]|[\[\]{}]|(?<=:\s?)"|"(?=\w+"\s?:)|"(?=\s?:)"""
)
_NUMBER = r"(?>-?\d+(?:[.,]\d+)?|\.\d+)"
_VALUE = rf"(?P<grade>{_NUMBER})(?:\ ?分)?(?:\ ?\(?(?:/|out\ of|of|из|من)\ ?(?P<top>{_NUMBER}))?+"
_OPENING = r"(?:^[\ \t\#\p{So}-]*+|(?<=[.!?]\ |\",\ ))"
_VERDICT = r"\b(?:final|overall|revised|corrected|updated|my|so|therefore|hence),?\ "
_LABELS = [
    rf"(?:{_OPENING}|{_VERDICT})grade(?:\ ?\([^()\n]{{1,40}}\))?\ ?(?:[:=]|$(?=\s*{_NUMBER}))",
    rf"\bgrade(?::|\ is:?|\ of)(?=\s*{_VALUE}(?:\ \([^()\n]*\))?[.\ \r]*$)",
    rf"^[\ \#]*(?:(?:final|overall|итоговая)\ |最终)?{GRADE}\ ?:(?=\s*.*\Z)",
    rf"\A(?={_VALUE}\.?\Z)",
]
"""From the surest to the least sure: a sentence that opens with the label, a line that ends with the grade, a last line
with another word for it, and a reply that is only the number."""
_LABEL_PATTERNS = [regex.compile(label, _FLAGS) for label in _LABELS]
_GRADE = regex.compile(
    rf"(?!\s*\n\s*1[.)]\ \w)\s*{_VALUE}(?!\p{{Pd}}\d|\ ?(?:[%+/]|(?:\p{{Pd}}|~|to|{OR})\ ?\d+(?!\d|\ \p{{L}}))|e\d)",
    _FLAGS,
)


def read_grade(reply: str) -> tuple[float, float | None] | None:
    """Returns the last grade outside the reasoning, and what it is out of if that is said. A range is no grade."""
    return _last_grade(reply, _LABEL_PATTERNS)


def read_grade_of(id: str, reply: str) -> tuple[float, float | None] | None:
    """Does as `read_grade`, for one attempt of a group. The judge may write `Grade K17:` or only `K17:`."""
    labels = [rf"\bgrade\ (?:for\ |of\ )?(?:attempt\ )?{id}\ ?[:=]", rf"\b{id}\ ?[:=](?=\ ?{_VALUE}\ ?(?:[,.]|$))"]
    return _last_grade(reply, [regex.compile(label, _FLAGS, cache_pattern=False) for label in labels])


def _last_grade(reply: str, patterns: list[regex.Pattern[str]]) -> tuple[float, float | None] | None:
    text = _MARKUP.sub("", normalized(without_reasoning(reply))).strip()
    labels = next(filter(None, (list(label.finditer(text)) for label in patterns)), None)
    found = labels and _GRADE.match(text, labels[-1].end())
    if not found:
        return None
    grade, top = (number and float(number.replace(",", ".")) for number in found.group("grade", "top"))
    return grade, top
