"""Where the model's turns begin and end in what a chat template writes, as found by rendering trial chats."""

import contextlib
import re
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from rl4text.data.chats.calls import ToolCall
from rl4text.data.chats.reasoning import THINK_TAG, reasoning_of, split_reasoning, without_reasoning
from rl4text.data.chats.template import CALLING, NEW_TURN, NO_TURN, QUESTION, RESULT, ChatTemplate, text_of
from rl4text.data.chats.text import PROBE
from rl4text.errors import UsageError
from rl4text.types import Message

SAYING: Message = {"role": "assistant", "content": PROBE}
"""A trial turn without calls."""
_REPLY: Message = {"role": "user", "content": RESULT["content"]}


class Written(NamedTuple):
    """A message as the model would write it, with the token that ends its turn."""

    unused: str
    """The end of the generation prompt, where the template does not show it before this turn: an open `<think>`."""
    text: str


class Turns:
    """Its ends are control tokens, and empty where the template has none there."""

    def __init__(self, template: ChatTemplate) -> None:
        self.template = template
        self._tokens, self._shared = template.text.control_tokens, template.text.shared_start

    @cached_property
    def last_end(self) -> str:
        """Ends a chat's last turn. GPT-OSS and OLMo 3 have a token for that alone."""
        closing = self._closing(SAYING)
        return self.end if self.end and self.end in closing else next(iter(self._tokens.findall(closing)), self.end)

    @cached_property
    def end(self) -> str:
        """Ends a turn that the user answers. GLM's have no closing, and end on the token that opens the user's."""
        closing, answered = self._closing(SAYING), self._closing(SAYING, _REPLY)
        shared = self._tokens.findall(self._shared(closing, answered))
        always_prompts = closing == self.template.trial([QUESTION, SAYING]).partition(PROBE)[2]
        return shared[0 if always_prompts else -1] if shared else self._leading_token(answered)

    @cached_property
    def call_end(self) -> str:
        """Ends a turn that calls tools."""
        if not self.template.writes_calls:
            return self.end
        closing, answered = self._closing(CALLING), self._closing(CALLING, RESULT)
        if self.end and self.end in answered:
            return self.end
        shared = self._shared(closing, answered or closing)
        if not self._closing(SAYING).strip():
            return self._leading_token(answered[len(shared) :])
        return next((token for token in self._tokens.findall(shared)[-1:] if shared.rstrip().endswith(token)), "")

    def between(self, before: Sequence[Message], turn: Message, answers: Sequence[Message]) -> str:
        """All from the end of a turn's own text to the start of the next turn's.

        A stand-in takes the turn's place, since a template may rewrite a real one, as by dropping its reasoning.
        """
        by_tools = bool(answers) and answers[0]["role"] == "tool" and self.template.writes_calls
        stand_in = _calling(turn, answers) if by_tools else SAYING
        history = before[:-1] if self.template.continues(before) and before[-1]["role"] == "assistant" else before
        try:
            text = self.template.render([*history, stand_in, *answers], **NEW_TURN)
        except UsageError:  # It may want an id for each call, or one call a turn.
            if by_tools:
                answers = [{"tool_call_id": RESULT["tool_call_id"], **answer} for answer in answers]
                stand_in = _calling({}, [{"name": "probe", **answers[-1]}])
            text = self.template.render([QUESTION, stand_in, *answers], **NEW_TURN)
        if PROBE not in text and len(stand_in.get("tool_calls", ())) > 1:
            raise UsageError("The chat template writes only one call of a turn. Give each call a turn of its own.")
        if PROBE not in text:
            raise UsageError(
                "The chat template leaves out the model's turns, so it cannot be used with tools or replies. "
                "Give another in model.chat_template."
            )
        text = text.partition(PROBE)[2]
        if not by_tools:
            return text
        if self.call_end and self.call_end in text:
            return text[text.index(self.call_end) :]
        return text[len(self._shared(text, self._closing(CALLING)).removesuffix(self._closing(SAYING))) :]

    def end_before(self, answers: Sequence[Message]) -> str:
        role = answers[0]["role"] if answers else "user"
        if role not in ("user", "tool") and self.end not in (
            closing := self._closing(SAYING, {**_REPLY, "role": role})
        ):
            return self._leading_token(closing) or self.end  # GLM's turn ends on whichever role's token is next.
        return self.call_end if role == "tool" else self.end

    def written(self, before: Sequence[Message], turn: Message, answers: Sequence[Message] = ()) -> Written:
        """The turn as the template shows it before its `answers`, unless that would lose some of it."""
        if turn.get("tool_calls") and not self._shows_calls:
            raise UsageError(
                "A reference has tool_calls, which the chat template leaves out. Write the calls in its content"
                + ("." if self.template.tools else ", or name the tools in env.tools or a column tools.")
            )
        turn = self.template.with_readable_reasoning(turn)
        last = self._as_last(before, turn)
        if not answers or not (end := self.end_before(answers)):
            return last
        answered = self._opened(before, self.template.render([*self.joined(before, turn), *answers], **NEW_TURN))
        if answered is None or end not in answered.text:
            return last
        text = answered.text.partition(end)[0] + end
        loses = any(text.count(part) < last.text.count(part) for part in _between_tags(text_of(turn), turn))
        return last if loses else Written(answered.unused, text)

    def _as_last(self, before: Sequence[Message], turn: Message) -> Written:
        found = self._opened(before, self.template.render(self.joined(before, turn), **NO_TURN))
        if found is None:  # The turn has changed how earlier messages are shown, and those stay as they were.
            before = [QUESTION, before[-1]] if self.template.continues(before) else [QUESTION]
            found = self._opened(before, self.template.render(self.joined(before, turn), **NO_TURN))
        if found is None or not self._shows_turns:
            raise UsageError(
                "The chat template does not write the assistant's turn after the prompt, so there is nothing "
                "to train on. Give another in model.chat_template."
            )
        reasoning, rest = without_reasoning(turn, self.template.reasoning_tags)
        if reasoning and (bare := self._opened(before, self.template.render(self.joined(before, rest), **NO_TURN))):
            thoughts = _between_tags(split_reasoning(text_of(turn))[0], turn)
            # DeepSeek-R1's template drops the reasoning even from the last turn.
            if any(found.text.count(part) <= bare.text.count(part) for part in thoughts):
                found = self._with_reasoning(self.template.prompt(before), reasoning, bare.text)
        return Written(found.unused, self._closed(found.text, self.call_end if turn.get("tool_calls") else ""))

    def _with_reasoning(self, prompt: str, reasoning: str, text: str) -> Written:
        """Puts reasoning before a turn's `text`, in place of any empty reasoning that the template writes there."""
        opening, closing = (tag.strip() for tag in self.template.reasoning_tags)
        empty = rf"(?:{re.escape(opening)})?\s*{re.escape(closing)}\s*"
        text = re.sub(rf"\A{empty}", "", text)
        if prompt.rstrip().endswith(opening):
            return Written("", reasoning.lstrip().removeprefix(opening).lstrip("\n") + text)
        skipped = re.search(rf"{empty}\Z", prompt[-100:])
        return Written(skipped[0] if skipped and opening in reasoning else "", reasoning + text)

    def _closed(self, text: str, call_end: str) -> str:
        """Up to the first token that ends a turn, or else with one."""
        for token in self._tokens.finditer(text):
            if token[0] in (call_end, self.last_end):
                return text[: token.end()]
        end = call_end or self.last_end or self.template.tokenizer.eos_token or ""
        return text.removesuffix(self._closing(SAYING)) + end

    def _opened(self, before: Sequence[Message], rendered: str) -> Written | None:
        """What `rendered` has after the messages `before`. None where it shows those differently."""
        prompt = self.template.prompt(before)
        shared = len(self._shared(prompt, rendered))
        if shared < len(prompt):
            history = self.template.render(before[:-1] if self.template.continues(before) else before, **NO_TURN)
            if shared < len(self._shared(prompt, history)):
                return None
        return Written(prompt[shared:], rendered[shared:])

    def joined(self, before: Sequence[Message], turn: Message) -> list[Message]:
        """The chat with the turn, which may complete its last message."""
        if not self.template.continues(before):
            return [*before, turn]
        return [*before[:-1], {**before[-1], **turn, "content": text_of(before[-1]) + text_of(turn)}]

    @cached_property
    def _shows_turns(self) -> bool:
        return PROBE in self.template.trial([QUESTION, SAYING], **NO_TURN)

    @cached_property
    def _shows_calls(self) -> bool:
        with contextlib.suppress(UsageError):
            return PROBE in self.template.render([QUESTION, CALLING], **NO_TURN)
        return False

    def _closing(self, turn: Message, answer: Message | None = None) -> str:
        """What follows the probe in a trial turn: to the chat's end, or to the text of an answer."""
        if answer is None:
            return self.template.trial([QUESTION, turn], **NO_TURN).partition(PROBE)[2]
        return self.template.trial([QUESTION, turn, answer]).partition(PROBE)[2].partition(answer["content"])[0]

    def _leading_token(self, text: str) -> str:
        return found[0] if (found := self._tokens.match(text.lstrip())) else ""


def _between_tags(content: str, turn: Message) -> list[str]:
    """Lists the texts between the think tags of a content, and the reasoning that the turn keeps apart."""
    return [text.strip() for text in [*THINK_TAG.split(content)[::2], reasoning_of(turn)] if text.strip()]


def _calling(turn: Message, results: Sequence[Message]) -> Message:
    """A stand-in with a call for each result, of which the last ends with the probe."""
    results = [result for result in results if result["role"] == "tool"]
    calls = turn.get("tool_calls") or []
    if len(calls) != len(results):  # A malformed call has a result too.
        calls = [ToolCall(result.get("name", ""), {}, result.get("tool_call_id")).in_message() for result in results]
    last = {**calls[-1], "function": {**calls[-1].get("function", calls[-1]), "arguments": {"x": PROBE}}}
    return {"role": "assistant", "content": "", "tool_calls": [*calls[:-1], last]}
