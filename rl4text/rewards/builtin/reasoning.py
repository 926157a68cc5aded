"""Rewards for the form of a model's reasoning, whatever its answer."""

from typing import Literal

import regex

from rl4text.rewards.base import SingleReward
from rl4text.rewards.builtin._answers import boxes
from rl4text.rewards.builtin._checked import checked
from rl4text.rewards.builtin._ngrams import words
from rl4text.rewards.builtin._phrases import ORDINAL, STEP
from rl4text.rewards.builtin._scripts import FOREIGN, UNSPACED, normalized
from rl4text.rewards.builtin._thinking import with_opening_tags
from rl4text.support.settings import Count, Number
from rl4text.types import Completion

_NUMBERED = rf"(?:\#++\ )?\**+(?:(?:\d+[.)]|\(\d\d?\))\**(?:[\ \t]+|(?={FOREIGN}))|\d+,\ +(?={UNSPACED}))"
_LIST_ITEM = rf"^[\ \t]*+(?:{_NUMBERED}|[-*•][\ \t]+|・)(?=\S)"
_SENTENCE_START = r"(?:^|(?<=[.!?]\ )|(?<=>))[\ \t*\#]*+"
_LABEL = rf"(?:{STEP}\**:|{_SENTENCE_START}{STEP}[.,]?)"
# "1. Step 1: First, ..." is one step, not three.
_STEP = regex.compile(
    rf"(?:{_LIST_ITEM}(?:\**+{STEP}\**[:.]?)?|{_LABEL})(?:[\s*]*+{ORDINAL})?|{_SENTENCE_START}{ORDINAL}",
    regex.MULTILINE | regex.VERBOSE,
)
_MARKS = regex.compile(r"</?(?:think|answer)>|\\boxed\{\s*\}|\s+")


class ThinkFormat(SingleReward):
    """1 for `<think>…</think>` and then `<answer>…</answer>`, or a box where `answer` is `boxed`. Otherwise `wrong`.

    Neither part may be blank. `strict` wants each tag once, and one box in the answer. `opened` overrides whether the
    prompt has already opened `<think>`.
    """

    @checked
    def __init__(
        self,
        *,
        answer: Literal["tags", "boxed"] = "tags",
        strict: bool = False,
        wrong: Number = 0.0,
        opened: bool | None = None,
    ) -> None:
        self._answer, self._strict, self._wrong, self._opened = answer, strict, wrong, opened

    def _score(self, completion: Completion) -> float:
        text = (with_opening_tags(completion) if self._opened is None else completion.text).strip()
        # A chat that no environment played, as in a scored file, does not say what its template opened.
        is_unknown = completion.reasoning_starts is None and not isinstance(completion.sample.prompt, str)
        if not text.startswith("<think>") and (is_unknown if self._opened is None else self._opened):
            text = f"<think>{text}"
        return 1.0 if self._is_well_formed(text) else self._wrong

    def _is_well_formed(self, text: str) -> bool:
        thinking, _, answer = text.rpartition("</think>")
        if not (thinking.startswith("<think>") and all(_MARKS.sub("", part) for part in (thinking, answer))):
            return False
        tags = ["<think>", "</think>"]
        if self._answer == "tags":
            tags += ["<answer>", "</answer>"]
            well_formed = answer.lstrip().startswith("<answer>") and answer.endswith("</answer>")
        else:
            well_formed = any(box.content.strip() for box in boxes(answer))
        if well_formed and self._strict:
            return all(text.count(tag) == 1 for tag in tags) and len(list(boxes(answer))) == 1
        return well_formed


class ReasoningSteps(SingleReward):
    """The number of steps as a share of `steps`, up to 1.

    A step is "Step 2:", a numbered or bulleted line, or an ordinal word that opens a sentence. A step that
    says nothing, or repeats another, does not count.
    """

    @checked
    def __init__(self, *, steps: Count = 3) -> None:
        self._steps = steps

    def _score(self, completion: Completion) -> float:
        steps = _STEP.split(normalized(completion.text))[1:]
        return min(1.0, len({tuple(words(_MARKS.sub(" ", step))) for step in steps} - {()}) / self._steps)
