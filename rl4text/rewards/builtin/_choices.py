"""Finds the one option that a text picks."""

import functools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import regex

from rl4text.rewards.builtin._numbers import undecorated
from rl4text.rewards.builtin._phrases import AND, ANSWER, CHOICE, CORRECTION, DOUBT, I_CHOOSE, IS, IS_RIGHT, OR, WRONG
from rl4text.rewards.builtin._scripts import UNSPACED

_FLAGS = regex.VERBOSE | regex.IGNORECASE
_QUOTES = regex.compile(r"""["*_\p{Pi}\p{Pf}「」]|(?<!\w)'|'(?!\w)""")
_BRACKETS = str.maketrans("[]{}【】", "()()()")
_IS = rf"(?:\ (?:here|to\ \w+\ question|الصحيحة?))?(?:\s*+{IS}){{1,3}}+"
_STATEMENT = regex.compile(
    rf"""
    (?: (?P<firm> {ANSWER}{_IS}
              | \bans: | ^{ANSWER}(?=\ \(?\w\)?\.?$) | ^\#{{0,6}}\ ?(?:final\ )?{ANSWER}\ *\n | {I_CHOOSE}:? | उत्तर )
      | {CHOICE}{_IS}
      | (?=\(?(?-i:\b[A-Z])\)?\ ?{IS_RIGHT})(?<!(?:{OR}|{AND}|\bnor|\()\ ?)
      | \b(?:it\ is|it's|I\ think|therefore,?|so,?)(?=\ \(?(?-i:[A-Z])\)?(?:[.!]|$|,(?!\ \(?\w\b))) )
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
_NOT_A_PICK = regex.compile(
    rf"{WRONG}|{DOUBT}|{OR}|{CHOICE}|n't\b|\b(?:not|no|nor|except|but|than|out|eliminat\w+|exclud\w+)\b|\(\w\)", _FLAGS
)
_SUFFIX = rf"(?:{UNSPACED}|\p{{Hangul}})"
"""What may follow a letter with no space between."""
_ALSO_WORDS = "[AI]"
_LOOK_ALIKES = str.maketrans("АВСЕ", "ABCE")  # noqa: RUF001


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
        end = rf"\.(?![a-z]\.|\d)|[,:](?!\d)|[);!\n]|\s*$|\s*{_SUFFIX}|"
        end += rf"\s+(?:\p{{Pd}}|\(|(?:because|since|as|is|है)\b|{OR}|{AND})"
        self._letter = regex.compile(rf"\(*((?i:{letter})(?={end})|(?=[A-Z])(?!{_ALSO_WORDS}){alone}(?!-\w))\)*")
        self._hedge = regex.compile(
            rf"""
              (?:[\s,.]*(?i:{OR}|/)|[\s,]*(?:{AND}|&)|[^.\n]{{0,40}}\b(?:could|might|may)\ (?:also\ )?be)
              \s*(?i:(?:maybe|perhaps|possibly)\ |{CHOICE}\s*)?\(?(?!I\ \p{{Ll}}){alone}(?!\ is\ (?!also))
            | [\s.;-]+{letter}\.?$
            | [\s,]*\(?{letter}(?:[.),]|\s*$|\ {letter}\b|\ {OR}) | (?:\.\s*{letter}){{2}}\.
            | [^.\n]{{0,80}}{OR}\s*\(?{letter}[.)]
            | \s*(?i:is\ not\b|isn't|不[是对符]|(?:is\ |是|(?={UNSPACED})){WRONG})    # But "B) False" picks B.
            """,
            regex.VERBOSE,
        )
        self._listed = regex.compile(rf"^[\s-]{{0,8}}\(?({letter})[.):]\s", regex.MULTILINE)
        self._label = regex.compile(rf"(?<!\S)\(?([{choices}])[.):][ \t]+")
        self._mention = regex.compile(rf"(?|(?i:{CHOICE}) \(?({letter})\)?|\(({letter})\))$")

    def options(self, question: str) -> dict[str, str]:
        """Returns the choice for each option's text. A text that two options share is left out."""
        _, *pieces = self._label.split(_plain(question))
        texts = {choice: _key(text.partition("\n")[0]) for choice, text in zip(pieces[::2], pieces[1::2], strict=True)}
        return {text: choice for choice, text in texts.items() if text and [*texts.values()].count(text) == 1}

    def pick(self, text: str, options: Mapping[str, str]) -> str | None:
        """Returns the choice that a text picks, by its letter or by one of the texts in `options`."""
        text = _plain(text)
        if stated := max(self._statements(text, options), default=None):
            return self._picked_at(text, stated.position, options)
        first_line = text.partition("\n")[0]
        if len(set(self._listed.findall(text))) > 1:  # It goes through the options.
            return self._picked_at(first_line, 0, options) if len(first_line.strip()) == 1 else None
        opening = regex.match(rf"(?i)(?:{CHOICE}\s*)?", text)
        lines = text.split("\n")
        if len(lines) > 1 and all(len(line.strip()) <= 1 for line in lines):  # It only lists letters.
            return None
        opens = (self._picked_at(text, start, options) for start in (opening.end(), text.rfind("\n") + 1))
        return next(filter(None, opens), None) or self._mentioned_last(text)

    def _mentioned_last(self, text: str) -> str | None:
        """Returns the choice with which a text ends, as in "It is Paris (C)", unless its sentence doubts it."""
        sentence = regex.split(r"[.!?]\s|\n", text[-300:])[-1]
        found = self._mention.search(sentence)
        is_pick = found and not _NOT_A_PICK.search(sentence[: found.start()])
        return found[1].translate(self._look_alikes) if is_pick else None

    def _statements(self, text: str, options: Mapping[str, str]) -> Iterator[_Statement]:
        correction = _CORRECTION.search(text)
        for found in _STATEMENT.finditer(text):
            if self._letter.match(text, found.end()) or _named_option(text, found.end(), options):
                clause = _CLAUSE.match(text, max(0, found.start() - 100), found.start())[0]
                if not _REJECTED.search(clause):
                    is_current = not correction or correction.start() < found.start()
                    yield _Statement(not _DOUBTED.search(clause), is_current, bool(found["firm"]), found.end())

    def _picked_at(self, text: str, position: int, options: Mapping[str, str]) -> str | None:
        found, named = self._letter.match(text, position), _named_option(text, position, options)
        if not found or (named and text[found.end() :][:2].strip().isalpha()):  # "B cells" may be option D.
            return named
        choice = found[1].upper().translate(self._look_alikes)
        is_at_odds = _named_option(text, found.end(), options) not in (None, choice)
        return None if is_at_odds or self._hedge.match(text, found.end()) else choice


def _named_option(text: str, position: int, options: Mapping[str, str]) -> str | None:
    """Returns the choice whose text is the rest of the line."""
    return options.get(_key(text[position : position + 500].partition("\n")[0])) if options else None


def _plain(text: str) -> str:
    return undecorated(_QUOTES.sub("", undecorated(text))).translate(_BRACKETS)


def _key(text: str) -> str:
    """Returns an option's text in the form in which it is compared."""
    return " ".join(regex.sub(r"^(?:[\s:)]|[.-]\s)+", "", text).rstrip(" .!").casefold().split())


reader = functools.cache(_Reader)
