"""Finds the answer of a text that marks none: its last number or formula."""

import regex

from rl4text.rewards.builtin._answers import Answer, Span, last_run
from rl4text.rewards.builtin._number_words import NUMBER_IN_WORDS
from rl4text.rewards.builtin._numbers import DECIMAL, SCALE, read_number, undecorated
from rl4text.rewards.builtin._phrases import AND, ANSWER, CORRECTION, IS, OR
from rl4text.rewards.builtin._scripts import FOREIGN, normalized
from rl4text.rewards.builtin._units import UNIT

_ENVIRONMENT = r"\\begin\{(?P<name>[a-zA-Z]+\*?)\}.{1,1000}?\\end\{(?P=name)\}"
_GROUP = r"\{(?:[^{}]|\{[^{}]{0,100}\}){0,100}\}"
_COMMAND = rf"(?:\\[dt]?frac{_GROUP}{_GROUP}|\\sqrt{_GROUP}|\\pi\b|π|√\d+)"
_CANDIDATE = regex.compile(
    rf"""
    (?=[-$\\\d.π√])(?:    # Other places are passed over faster.
      \$\$(?P<content>[^$]{{1,1000}})\$\$
    | (?<!\\)\\\[(?P<content>.{{1,1000}}?)\\\]
    | (?<!\\)\$(?!\s)(?P<content>[^$\n]{{1,1000}})(?<![\s\\])\$(?!\d)
    | \\\((?P<content>.{{1,200}}?)\\\)
    | (?P<content>{_ENVIRONMENT})
    | (?<!(?:\p{{Latin}}\^|\^\{{|_\{{?)\d{{0,9}})    # Not the 2 of cm^2.
      (?P<content>
        (?:(?<![\p{{Latin}}\d)])-\$?)?
        (?: \d{{0,20}}{_COMMAND}+(?:/\d+)?
          | (?<![\d,])\d+,\d\d?(?![\d,])
          | \d+\ (?:\d\d?/\d+|and\ a\ half\b)
          | {DECIMAL}(?:/\d+|(?:\ ?(?:[x*\N{{MULTIPLICATION SIGN}}]|\\times)\ ?10)?\^(?:-?\d+|{_GROUP}))?{SCALE}? )
        (?:\ {UNIT})? ) )
    """,
    regex.VERBOSE | regex.DOTALL,
)
_NOT_PROSE = regex.compile(rf"\\text\{{[^{{}}]*\}}|{_ENVIRONMENT}|{AND}(?<!and)|{OR}(?<!or)", regex.DOTALL)
_OPENING_WORD = r"^\W*+(?:[A-Z][a-z]++[\s,:*]++[^-+=]|[a-z]{2,}+[\s:]++(?:\$|\\[(\[]|\\begin))"
_PROSE = regex.compile(rf"\n|\d (?:is|equals|makes) |(?<![\\\w])\p{{L}}{{2,}}+ +\p{{L}}{{2}}|{FOREIGN}|{_OPENING_WORD}")
_STATEMENT = regex.compile(rf"{ANSWER}[\s*]*{IS}", regex.VERBOSE | regex.IGNORECASE | regex.REVERSE)
_SENTENCE = regex.compile(r"[\s*:]*+(?:\$\$.*?\$\$|\\\[.*?\\\]|\\begin.*?\\end|[^\n])*?(?=\.\s|\n|$)", regex.DOTALL)
_CORRECTION = regex.compile(rf"[.!?\n]\ ?(?:but\ )?{CORRECTION}", regex.VERBOSE | regex.IGNORECASE)
_REMARK = regex.compile(r"(?:\s+\(|,?\s+(?:because|since|as|which)\b|!).*", regex.DOTALL)
_WORKING = regex.compile(r"[\d)]\s*=|, so ")
_ALIGNED = regex.compile(r"\\begin\{(align|equation|gather|split)(ed)?\*?\}(.{1,1000}?)\\end\{\w+\*?\}", regex.DOTALL)
_BOLD = regex.compile(r"\*\*([^*\n]{1,80})\*\*")
_IN_WORDS = regex.compile(rf"(?i)(?P<content>(?:negative |minus )?{NUMBER_IN_WORDS}(?: and a half)?)")
_OPERATOR = r"(?:[-+*/x^÷·\N{MULTIPLICATION SIGN}]|\\(?:times|div|cdot)|plus|minus|times|divided by|or)"
_OPERAND = regex.compile(rf"[\d./]*[\d)]\$? ?{_OPERATOR} ?\(?\$?|\b(?:not|negative) \$?", regex.REVERSE)
"""What makes the number after it a part of something else."""
_LATER_NUMBER = regex.compile(r"(?:=|[.!?] |, so )\D{0,200}\d")


def find_unmarked(text: str) -> Answer | None:
    """All of a text that is one formula; or else the answer that it states, or its last number or formula."""
    text = _ALIGNED.sub(_on_one_line, normalized(text)).strip()
    if answer := (stated_answer(text) or _bold(text)) if _is_prose(text) else text:
        return Answer([answer], [answer])
    spans = [_in_context(text, found) for found in list(_CANDIDATE.finditer(text)) or _IN_WORDS.finditer(text)]
    spans = [span for span in spans if not span.content.startswith("not ")]
    # In "12 is the value of $x$", x is no answer.
    return last_run(text, [span for span in spans if not regex.fullmatch(r"\s*\p{L}\s*", span.content)] or spans)


def _in_context(text: str, found: regex.Match[str]) -> Span:
    """The 25 of "What is 17 + 25?" comes with the operator before it, so that it is not read as a number."""
    before = _OPERAND.match(text, max(0, found.start() - 20), found.start())
    return Span(found.start(), found.end(), (before[0] if before else "") + found["content"])


def stated_answer(text: str) -> str | None:
    """The number or formula after the last "the answer is", unless that opens some working or is then corrected."""
    statement = _STATEMENT.search(text)
    sentence = statement and _SENTENCE.match(text, statement.end(), statement.end() + 1000)
    if not sentence or _CORRECTION.search(text, sentence.end()):
        return None
    answer = _REMARK.sub("", sentence[0].lstrip(": \n*")).strip(" .*")
    if _WORKING.search(answer) or (answer == "1" and "\n" in sentence[0] and text.startswith(". ", sentence.end())):
        return None
    is_number = read_number(undecorated(answer)) and len(answer.split()) <= 3
    return answer if is_number or not _is_prose(answer.replace("\n", " ")) else None


def _is_prose(text: str) -> bool:
    return _PROSE.search(_NOT_PROSE.sub("", text)) is not None


def _on_one_line(aligned: regex.Match[str]) -> str:
    formula = " ".join(aligned[3].replace("&", "").replace("\\\\", " ").split())
    is_inner = aligned[2] or aligned[1] == "split"
    return formula if is_inner else f"$${formula}$$"


def _bold(text: str) -> str:
    """The one number that the last line has in bold type, if no later sentence or working has another."""
    line = text.rpartition("\n")[2]
    bold = [found for found in _BOLD.finditer(line) if read_number(undecorated(found[1]))]
    return bold[0][1] if len(bold) == 1 and not _LATER_NUMBER.search(line, bold[0].end()) else ""
