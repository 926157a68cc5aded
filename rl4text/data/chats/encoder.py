"""Prompts, the text between turns, and turns to learn from, as the ids that a chat template gives them."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

from rl4text.data.chats.calls import as_tool_responses, in_standard_form, with_calls_in_content
from rl4text.data.chats.responses import ResponseParser
from rl4text.data.chats.template import CALLING, QUESTION, RESULT, ChatTemplate, text_of
from rl4text.data.chats.text import shared_length
from rl4text.data.chats.turns import SAYING, Turns
from rl4text.errors import UsageError
from rl4text.types import Message

_LONGEST_CLOSING = 8
"""The most tokens of the template's that a turn may have written itself."""


class Demonstration(NamedTuple):
    """A prompt and its answer, in the shape of an episode."""

    prompt_ids: list[int]
    ids: list[int]
    trained: list[bool]
    """For each of `ids`, whether the model writes it. The others stand between its turns."""


class ChatEncoder:
    """`template_kwargs` may have `tools`, as JSON schemas. A template that ignores them gets them in plain messages."""

    def __init__(self, tokenizer: Any, template_kwargs: Mapping[str, Any]) -> None:
        self.tokenizer = tokenizer
        self.template = ChatTemplate(tokenizer, template_kwargs)

    @cached_property
    def turns(self) -> Turns:
        return Turns(self.template)

    @cached_property
    def parser(self) -> ResponseParser:
        return ResponseParser(self.template, self.turns)

    def __call__(self, chats: list[Sequence[Message]]) -> list[list[int]]:
        """Prompts. One that ends with the assistant is continued."""
        if not chats:
            return []
        return self.template.text([self.template.prompt(self._escaped(chat)) if chat else "" for chat in chats])

    def as_text(self, text: str) -> list[int]:
        """With no special token, whatever the text spells."""
        return self.template.text.as_text(text)

    def end_ids(self) -> set[int]:
        """The tokens with which the template ends the model's last turn and, if it has tools, its calls."""
        ends = {self.turns.last_end, self.turns.call_end if self.template.tools else ""}
        return {self.template.text.added_ids[end] for end in ends if end}

    def check_turns(self) -> None:
        """Refuses a template with which an episode could not go on after its first turn."""
        if self.template.tools:
            self.parser.check()
            self.turns.between([QUESTION], CALLING, [RESULT])
        else:
            self.turns.between([QUESTION], SAYING, [QUESTION])

    def after_turn(self, chat: Sequence[Message], turn: Sequence[int], answers: Sequence[Message]) -> list[int]:
        """The ids that close a chat's last turn, which was sampled as `turn`, show the answers, and open the next."""
        *before, last = self._escaped(chat)
        text = self.turns.between(before, last, self._escaped(answers))
        end = self.turns.end_before(answers)
        if end and end in text and turn[-1] == self.template.text.added_ids[end]:
            return self.template.text([text[text.index(end) :]])[0][1:]
        ids = self.template.text.following(text)
        return ids[self._already_written(turn, ids) :]

    def after_text_turn(self, answers: Sequence[Message]) -> list[int]:
        """As `after_turn`, where the prompt is a text and so there is no template."""
        by_tools = answers[0]["role"] == "tool"
        return self.as_text(f"\n{as_tool_responses(answers)}\n" if by_tools else "".join(map(text_of, answers)))

    def demonstration(self, prompt: Sequence[Message], answer: Sequence[Message]) -> Demonstration:
        """`answer` starts with the assistant, and may go on for several turns. Each has the token that ends it."""
        before, encode = self._escaped(prompt), self.template.text
        answer = self._escaped([self._without_end(message) for message in answer])
        context, anchor = self.template.prompt(before), ""
        ids: list[int] = []
        trained: list[bool] = []
        for turn, answers in _by_turn(answer):
            unused, text = self.turns.written(before, turn, answers)
            # A token may span the start of the turn, so only encoding both together tells where that is.
            context = anchor + context.removesuffix(unused)
            head, whole = (row[bool(anchor) :] for row in encode([context, context + text]))
            n_given = shared_length(head, whole)
            ids += whole
            trained += [False] * n_given + [True] * (len(whole) - n_given)
            if answers:
                context = self.turns.between(before, turn, answers)
                anchor = "".join(encode.control_tokens.findall(text)[-1:])
                if anchor and anchor == self.turns.end_before(answers):
                    context = context.partition(anchor)[2]
                before = [*self.turns.joined(before, turn), *answers]
        first = trained.index(True)
        return Demonstration(ids[:first], ids[first:], trained[first:])

    def text_demonstration(self, prompt_ids: list[int], answer: Sequence[Message], *, apart: bool) -> Demonstration:
        """As `demonstration`, with no template. An encoder-decoder model writes its answer `apart` from the prompt."""
        encode, eos = self.template.text, self.tokenizer.eos_token_id
        ids: list[int] = []
        trained: list[bool] = []
        for message, answers in _by_turn(answer):
            text = text_of(with_calls_in_content(in_standard_form(message)))
            turn = encode([text])[0] if apart else encode.following(text)
            turn += [eos] * (eos is not None and turn[-1:] != [eos])
            between = self.after_text_turn(answers) if answers else []
            ids += turn + between
            trained += [True] * len(turn) + [False] * len(between)
        return Demonstration(prompt_ids, ids, trained)

    def _without_end(self, message: Message) -> Message:
        """An answer that spells the end of its turn means that token, which the template adds."""
        if message["role"] == "assistant" and isinstance(content := message.get("content"), str):
            for end in filter(None, [self.tokenizer.eos_token, self.turns.last_end]):
                if content.rstrip().endswith(end):
                    return self._without_end({**message, "content": content.rstrip().removesuffix(end)})
        return message

    def _escaped(self, chat: Sequence[Message]) -> list[Message]:
        return [self.template.text.escape(in_standard_form(message)) for message in chat]

    def _already_written(self, turn: Sequence[int], ids: Sequence[int]) -> int:
        """How many of `ids` the turn ends with: none, if it ended on another EOS or stop text than the template's."""
        written = self.tokenizer.decode(list(turn[-_LONGEST_CLOSING:]))
        for count in range(min(len(ids), _LONGEST_CLOSING), 0, -1):
            closing = self.tokenizer.decode(ids[:count])
            if closing and written.endswith(closing.lstrip() or closing):
                return count
        return 0


def _by_turn(answer: Sequence[Message]) -> list[tuple[Message, Sequence[Message]]]:
    """Each of the assistant's messages, with the others that follow it. Nothing is learnt from those after the last."""
    starts = [index for index, message in enumerate(answer) if message["role"] == "assistant"]
    if starts[:1] != [0] or any(later == start + 1 for start, later in pairwise(starts)):
        roles = ", ".join(str(message["role"]) for message in answer)
        raise UsageError(
            "A reference should start with the assistant, and not have two assistant messages in a row. "
            f"This one has the roles {roles}."
        )
    return [(answer[start], answer[start + 1 : stop]) for start, stop in pairwise([*starts, 0])]
