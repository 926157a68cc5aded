"""Checks which option a text picks."""

import functools
import logging
from collections.abc import Iterator, Sequence
from typing import Annotated, NamedTuple

import regex
from pydantic import Field

from rl4text.errors import UsageError
from rl4text.rewards.base import SingleReward
from rl4text.rewards.builtin._answers import find_marked
from rl4text.rewards.builtin._checked import checked
from rl4text.rewards.builtin._numbers import undecorated
from rl4text.rewards.builtin._phrases import AND, ANSWER, CHOICE, CORRECTION, DOUBT, I_CHOOSE, IS, IS_RIGHT, OR, WRONG
from rl4text.rewards.builtin._references import ReferenceReward, nonblank_references
from rl4text.rewards.builtin._scripts import UNSPACED
from rl4text.rewards.builtin._thinking import reply
from rl4text.types import Completion, Sample

logger = logging.getLogger(__name__)

_FLAGS = regex.VERBOSE | regex.IGNORECASE
_QUOTES = regex.compile(r"""["*_\p{Pi}\p{Pf}「」]|(?<!\w)'|'(?!\w)""")
_BRACKETS = str.maketrans("[]{}【】", "()()()")
_IS = rf"(?:\ (?:here|to\ \w+\ question|الصحيحة?))?(?:\s*+{IS}){{1,3}}+"
_STATEMENT = regex.compile(
    rf"""
    (?: (?P<firm> {ANSWER}{_IS} | ^\#{{0,6}}\ ?(?:final\ )?{ANSWER}\ *\n | {I_CHOOSE}:? | उत्तर )
      | {CHOICE}{_IS}
      | (?=\(?(?-i:\b[A-Z])\)?\ ?{IS_RIGHT})(?<!(?:{OR}|{AND}|\bnor|\()\ ?)
      | \b(?:it\ is|it's|I\ think|therefore,?|so,?)(?=\ \(?(?-i:[A-Z])\)?(?:[.!]|$)) )
    (?:[\s,]*+(?:therefore|thus|clearly|indeed|definitely|probably|(?:most\ )?likely|{CHOICE}))* [\s,:]*+
    (?:(?!\(|\w\b)[^.()\n]{{2,60}}(?=\(\w\)(?:\.|$)))?    # The option's text, before its letter.
    """,
    _FLAGS | regex.MULTILINE,
)
_CLAUSE = regex.compile(r"(?:(?!\b(?:so|therefore|thus|hence|but)\b)[^.;:!?\n])*", _FLAGS | regex.REVERSE)
_CORRECTION = regex.compile(CORRECTION, _FLAGS | regex.REVERSE)
_REJECTED = regex.compile(
    rf"{WRONG}的?\s*(?:(?!the\b)\p{{Latin}}+\s+)?$|\bnot\s+(?:think\s+|that\s+)?(?:the\s+)?$", _FLAGS
)
_DOUBTED = regex.compile(DOUBT, _FLAGS)
_SUFFIX = rf"(?:{UNSPACED}|\p{{Hangul}})"
"""What may follow a letter with no space between."""
_ALSO_WORDS = "[AI]"
_LOOK_ALIKES = str.maketrans("АВСЕ", "ABCE")  # noqa: RUF001


class MultipleChoice(ReferenceReward, SingleReward):
    """1 where the text picks the right letter of `choices`, and no other. The ground truth is a letter or an index."""

    @checked
    def __init__(
        self, *, choices: Annotated[str, Field(pattern=r"^[\p{Lu}\p{Lo}]+$")] = "ABCDEFGHIJ", marker: str | None = None
    ) -> None:
        self._choices, self._marker = choices, marker

    def prepare(self, samples: Sequence[Sample]) -> None:
        super().prepare(samples)
        distinct = {str(sample.ground_truth): sample for sample in samples}.values()
        truths = {reference for sample in distinct for reference in nonblank_references(sample)}
        letters = set(map(self._right_letter, truths))
        if len(letters) > 2 and self._choices[0] not in letters and all(truth[:1].isdigit() for truth in truths):
            message = (
                "The reward %s counts options from 0, so it reads the ground truth 1 as %s, but no sample has 0. "
                "If 1 means %s, give the ground truths as letters."
            )
            logger.warning(message, self.name, self._choices[1], self._choices[0])

    def _score(self, completion: Completion) -> bool | None:
        right = [self._right_letter(reference) for reference in nonblank_references(completion.sample)]
        return self._pick(reply(completion)) in right if right else None

    def _right_letter(self, reference: str) -> str:
        by_index = {str(index): letter for index, letter in enumerate(self._choices)}
        letter = by_index.get(reference.strip().removesuffix(".0")) or self._pick(reference)
        if letter is None or letter not in self._choices:
            raise UsageError(
                f"The reward {self.name} needs one of {', '.join(self._choices)}, or an index from 0, "
                f"as the ground truth, not {reference[:80]!r}."
            )
        return letter

    def _pick(self, text: str) -> str | None:
        marked = find_marked(text, self._marker)
        pick = _reader(self._choices).pick
        picks = set(map(pick, marked.alternatives if marked else ()))
        if not any(picks):  # A box may hold the option's value, with its letter outside.
            return pick(text)
        return picks.pop() if len(picks) == 1 else None


class _Statement(NamedTuple):
    """A place where a text names a letter as the answer. The greatest counts."""

    is_own_view: bool
    is_current: bool
    """Whether no correction follows."""
    is_firm: bool
    """True for "the answer is C", and false for "C is correct", which may be said of a part of the question."""
    position: int


class _Reader:
    """Finds the one letter that a text picks."""

    def __init__(self, choices: str) -> None:
        self._look_alikes = _LOOK_ALIKES if choices.isascii() else {}
        letter = rf"[A-Z{choices}{''.join(map(chr, self._look_alikes))}]"
        alone = rf"{letter}(?:(?![\w'+\#])|(?={_SUFFIX}))"
        # What may be a word, such as "a" or "I", counts only where no noun or verb follows.
        end = rf"\.(?![a-z]\.)|[):,;!\n]|\s*$|\s+(?:\p{{Pd}}|\(|(?:because|since|as|is|है)\b|{OR}|{AND})|\s*{_SUFFIX}"
        self._letter = regex.compile(rf"\(*((?i:{letter})(?={end})|(?=[A-Z])(?!{_ALSO_WORDS}){alone}(?!-\w))\)*")
        self._hedge = regex.compile(
            rf"""
              (?:[\s,.]*(?i:{OR}|/)|[\s,]*{AND}) \s*(?i:maybe\ |{CHOICE}\s*)?\(?(?!I\ \p{{Ll}}){alone}(?!\ is\ (?!also))
            | [\s,]*\(?{letter}(?:[.),]|\s*$|\ {letter}\b|\ {OR}) | (?:\.\s*{letter}){{2}}\.
            | [^.\n]{{0,80}}{OR}\s*\(?{letter}[.)]
            | \s*(?i:is\ not\b|isn't|不[是对符]|(?:is\ |是|(?={UNSPACED})){WRONG})    # But "B) False" picks B.
            """,
            regex.VERBOSE,
        )
        self._listed = regex.compile(rf"^[\s-]{{0,8}}\(?({letter})[.):]\s", regex.MULTILINE)

    def pick(self, text: str) -> str | None:
        text = undecorated(_QUOTES.sub("", undecorated(text))).translate(_BRACKETS)
        if stated := max(self._statements(text), default=None):
            return self._picked_at(text, stated.position)
        first_line = text.partition("\n")[0]
        if len(set(self._listed.findall(text))) > 1:  # It goes through the options.
            return self._picked_at(first_line, 0) if len(first_line.strip()) == 1 else None
        opening = regex.match(rf"(?i)(?:{CHOICE}\s*)?", text)
        return self._picked_at(text, opening.end()) or self._picked_at(text, text.rfind("\n") + 1)

    def _statements(self, text: str) -> Iterator[_Statement]:
        correction = _CORRECTION.search(text)
        for found in _STATEMENT.finditer(text):
            if self._letter.match(text, found.end()):
                clause = _CLAUSE.match(text, max(0, found.start() - 100), found.start())[0]
                if not _REJECTED.search(clause):
                    is_current = not correction or correction.start() < found.start()
                    yield _Statement(not _DOUBTED.search(clause), is_current, bool(found["firm"]), found.end())

    def _picked_at(self, text: str, position: int) -> str | None:
        found = self._letter.match(text, position)
        if not found or self._hedge.match(text, found.end()):
            return None
        return found[1].upper().translate(self._look_alikes)


_reader = functools.cache(_Reader)
