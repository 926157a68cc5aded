"""Prompts, the text between turns, and turns to learn from, as the ids that a chat template gives them."""

import json
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

from rl4text.data.chats.calls import as_tool_responses, in_standard_form, plain_text
from rl4text.data.chats.responses import ResponseParser
from rl4text.data.chats.template import CALLING, QUESTION, RESULT, ChatTemplate
from rl4text.data.chats.text import shared_length
from rl4text.data.chats.turns import SAYING, Turns
from rl4text.data.samples.messages import is_image, is_learnt
from rl4text.errors import UsageError
from rl4text.types import Message, content_text

_LONGEST_CLOSING = 8
"""The most tokens of the template's that a turn may have written itself."""
_MAX_VARIANTS = 64


class Demonstration(NamedTuple):
    """A prompt and its answer, in the shape of an episode."""

    prompt_ids: list[int]
    ids: list[int]
    trained: list[bool]
    """For each of `ids`, whether the model writes it. The others stand between its turns."""


class _WrittenTurn(NamedTuple):
    anchor: str
    """The last control token before `context`, after which that is tokenised."""
    context: str
    """The prompt, or all that stands between the previous turn and this one."""
    text: str
    is_trained: bool


class ChatEncoder:
    """Encodes chats. Any `tools` in `template_kwargs` go into plain messages where the template ignores them."""

    def __init__(self, tokenizer: Any, template_kwargs: Mapping[str, Any]) -> None:
        self.tokenizer = tokenizer
        self.template = ChatTemplate(tokenizer, template_kwargs)
        self._variants: dict[str, ChatEncoder] = {}

    def with_options(self, options: Mapping[str, Any]) -> "ChatEncoder":
        """Returns an encoder with a row's own template options, which are JSON. The latest such are kept."""
        if (key := json.dumps(options)) not in self._variants:
            if len(self._variants) == _MAX_VARIANTS:
                self._variants.clear()
            variant = self._variants[key] = ChatEncoder(self.tokenizer, {**self.template.options, **options})
            if "chat_template" not in options:
                variant.template.text = self.template.text
        return self._variants[key]

    @cached_property
    def turns(self) -> Turns:
        return Turns(self.template)

    @cached_property
    def parser(self) -> ResponseParser:
        return ResponseParser(self.template, self.turns)

    def __call__(self, chats: list[Sequence[Message]]) -> list[list[int]]:
        """Returns each prompt's ids. A chat that ends with the assistant is continued."""
        if not chats:
            return []
        return self.template.text([self.template.prompt(self._escaped(chat)) if chat else "" for chat in chats])

    def as_text(self, text: str) -> list[int]:
        """Returns a text's ids, with no special token even where the text spells one."""
        return self.template.text.as_text(text)

    def end_ids(self) -> set[int]:
        """Returns the tokens with which the template ends the model's last turn and, if it has tools, its calls."""
        ends = {self.turns.last_end, self.turns.call_end if self.template.tools else ""}
        return {self.template.text.added_ids[end] for end in ends if end}

    def check_turns(self) -> None:
        """Refuses a template with which an episode could not go on after its first turn."""
        if self.template.tools:
            self.parser.check()
            self.turns.between([QUESTION], CALLING, [RESULT])
        else:
            self.turns.between([QUESTION], SAYING, [QUESTION])

    def after_turn(
        self, chat: Sequence[Message], turn: Sequence[int], answers: Sequence[Message], image_text: str = ""
    ) -> list[int]:
        """Returns the ids that close the chat's last turn, sampled as `turn`, show the answers, and open the next.

        `image_text` is written for each image in a tool's result, since few templates show one there by themselves.
        """
        *before, last = (_result_as_text(message, "") for message in self._escaped(chat))
        text = self.turns.between(before, last, [_result_as_text(one, image_text) for one in self._escaped(answers)])
        end = self.turns.end_before(answers)
        if end and end in text and turn[-1] == self.template.text.added_ids[end]:
            return self.template.text([text[text.index(end) :]])[0][1:]
        ids = self.template.text.following(text)
        return ids[self._already_written(turn, ids) :]

    def after_text_turn(self, answers: Sequence[Message]) -> list[int]:
        """Does as `after_turn` for a text prompt, which has no template."""
        by_tools = answers[0]["role"] == "tool"
        return self.as_text(f"\n{as_tool_responses(answers)}\n" if by_tools else "".join(map(plain_text, answers)))

    def demonstration(self, prompt: Sequence[Message], answer: Sequence[Message]) -> Demonstration:
        """Encodes a prompt and an answer of one or more turns, each with the token that ends it."""
        ids: list[int] = []
        trained: list[bool] = []
        first = None
        for anchor, context, text, is_trained in self._written_turns(prompt, answer):
            # A token may span the start of the turn, so only encoding both together tells where that is.
            head, whole = (
                row[bool(anchor) :] for row in self.template.text([anchor + context, anchor + context + text])
            )
            n_given = shared_length(head, whole)
            first = n_given if first is None else first
            ids += whole
            trained += [False] * n_given + [is_trained] * (len(whole) - n_given)
        return Demonstration(ids[:first], ids[first:], trained[first:])

    def text(self, prompt: Sequence[Message], answer: Sequence[Message] = ()) -> str:
        """Renders the text that a prompt's ids are made from or, with an answer, a demonstration's."""
        if not answer:
            return self.template.prompt(self._escaped(prompt))
        return "".join(turn.context + turn.text for turn in self._written_turns(prompt, answer))

    def _written_turns(self, prompt: Sequence[Message], answer: Sequence[Message]) -> Iterator[_WrittenTurn]:
        before = self._escaped(prompt)
        context, anchor = self.template.prompt(before), ""
        for turn, answers in _by_turn(self._escaped([self._without_end(message) for message in answer])):
            unused, text = self.turns.written(before, turn, answers)
            yield _WrittenTurn(anchor, context.removesuffix(unused), text, is_learnt(turn))
            if answers:
                context = self.turns.between(before, turn, answers)
                anchor = "".join(self.template.text.control_tokens.findall(text)[-1:])
                if anchor and anchor == self.turns.end_before(answers):
                    context = context.partition(anchor)[2]
                before = [*self.turns.joined(before, turn), *answers]

    def text_demonstration(self, prompt_ids: list[int], answer: Sequence[Message], *, apart: bool) -> Demonstration:
        """Does as `demonstration` with no template. An encoder-decoder model writes `apart` from the prompt."""
        encode, eos = self.template.text, self.tokenizer.eos_token_id
        ids: list[int] = []
        trained: list[bool] = []
        for message, answers in _by_turn(answer):
            text = plain_text(message)
            turn = encode([text])[0] if apart else encode.following(text)
            turn += [eos] * (eos is not None and turn[-1:] != [eos])
            between = self.after_text_turn(answers) if answers else []
            ids += turn + between
            trained += [is_learnt(message)] * len(turn) + [False] * len(between)
        return Demonstration(prompt_ids, ids, trained)

    def _without_end(self, message: Message) -> Message:
        """Removes an end-of-turn token that the answer spells out, since the template adds that token."""
        if message["role"] == "assistant" and isinstance(content := message.get("content"), str):
            for end in filter(None, [self.tokenizer.eos_token, self.turns.last_end]):
                if content.rstrip().endswith(end):
                    return self._without_end({**message, "content": content.rstrip().removesuffix(end)})
        return message

    def _escaped(self, chat: Sequence[Message]) -> list[Message]:
        return [self.template.text.escape(in_standard_form(message)) for message in chat]

    def _already_written(self, turn: Sequence[int], ids: Sequence[int]) -> int:
        """Counts the first `ids` that the turn has already written. It is 0 after another EOS or a stop text."""
        written = self.tokenizer.decode(list(turn[-_LONGEST_CLOSING:]))
        for count in range(min(len(ids), _LONGEST_CLOSING), 0, -1):
            closing = self.tokenizer.decode(ids[:count])
            if closing and written.endswith(closing.lstrip() or closing):
                return count
        return 0


def _result_as_text(message: Message, image_text: str) -> Message:
    if message["role"] != "tool" or not isinstance(parts := message.get("content"), list):
        return message
    return {**message, "content": "".join(image_text if is_image(part) else content_text([part]) for part in parts)}


def _by_turn(answer: Sequence[Message]) -> list[tuple[Message, Sequence[Message]]]:
    """Pairs each of the assistant's messages with those that follow it, as far as the last that is trained on."""
    starts = [index for index, message in enumerate(answer) if message["role"] == "assistant"]
    if starts[:1] != [0] or any(later == start + 1 for start, later in pairwise(starts)):
        roles = ", ".join(str(message["role"]) for message in answer)
        raise UsageError(
            "A reference should start with the assistant, and not have two assistant messages in a row. "
            f"This one has the roles {roles}."
        )
    if not is_learnt(answer[0]):
        raise UsageError("The first turn of an answer has a weight of 0. Put it in the prompt, or remove the row.")
    last = max(start for start in starts if is_learnt(answer[start]))
    starts = [start for start in starts if start <= last]
    return [(answer[start], answer[start + 1 : stop]) for start, stop in pairwise([*starts, 0])]
