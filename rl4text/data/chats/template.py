"""Messages as text, by a chat template, with tools also where the template knows none."""

import contextlib
import json
import textwrap
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from rl4text.data.chats import calls, reasoning
from rl4text.data.chats.text import PROBE, TextEncoder
from rl4text.errors import UsageError
from rl4text.types import Message, content_text

QUESTION: Message = {"role": "user", "content": "?"}
NEW_TURN = {"add_generation_prompt": True, "continue_final_message": False}
NO_TURN = {"add_generation_prompt": False, "continue_final_message": False}

_CALL = calls.ToolCall("probe", {"x": PROBE}, "call00000")
CALLING: Message = calls.Parsed("", [_CALL]).message()
"""A trial turn, whose call ends with the probe."""
RESULT = _CALL.result("rl4textResult")


class ChatTemplate:
    """Renders chats with `options`, which are `apply_chat_template`'s keyword arguments and may have `tools`."""

    def __init__(self, tokenizer: Any, options: Mapping[str, Any]) -> None:
        self.tokenizer = tokenizer
        self.options = dict(options)
        self.tools = options.get("tools") or []
        self._roles: dict[str, bool] = {}

    @property
    def source(self) -> str:
        return str(self.options.get("chat_template") or self.tokenizer.chat_template or "")

    @cached_property
    def text(self) -> TextEncoder:
        return TextEncoder(self.tokenizer, self.source)

    def suits(self, text: str) -> bool:
        """Whether there is a template to put the text in. One that is empty, or already rendered, stays as it is."""
        return bool(self.source and text) and not (self._end_of_question and self._end_of_question in text)

    @cached_property
    def _end_of_question(self) -> str:
        """The first word that the template writes after a user's message, such as `<|im_end|>` or `[/INST]`."""
        return next(iter(self.trial([{"role": "user", "content": PROBE}]).partition(PROBE)[2].split()), "")

    def continues(self, chat: Sequence[Message]) -> bool:
        """Whether the model goes on with the chat's last message. Either of transformers' two options decides that."""
        if "continue_final_message" in self.options or "add_generation_prompt" in self.options:
            return bool(self.options.get("continue_final_message"))
        return bool(chat) and chat[-1].get("role") == "assistant" and not chat[-1].get("tool_calls")

    def prompt(self, chat: Sequence[Message]) -> str:
        """Renders the chat up to where the model writes."""
        continued = self.continues(chat)
        return self.render(
            chat, **{"add_generation_prompt": not continued, "continue_final_message": continued} | self.options
        )

    def render(self, chat: Sequence[Message], **options: Any) -> str:
        if any(message.get("role") == "developer" for message in chat) and not self._has_role("developer"):
            chat = [{**message, "role": "system"} if message["role"] == "developer" else message for message in chat]
        if self.tools and not self.describes_tools:
            chat = self._with_description([calls.with_calls_in_content(message) for message in chat])
        if self.tools and not self.shows_results:
            chat = calls.with_results_from_user(chat)
        if chat and chat[0].get("role") == "system" and not self._has_role("system"):
            chat = _with_system_from_user(chat)
        return self._apply(self._in_own_form(chat), **options)

    def whole(self, chat: Sequence[Message]) -> str:
        """Renders a finished chat, with the reasoning of its last turn."""
        *before, last = map(calls.in_standard_form, chat)
        return self.render([*before, self.with_readable_reasoning(last)], **NO_TURN)

    def with_readable_reasoning(self, turn: Message) -> Message:
        """Moves a turn's reasoning into its content, if this template reads it from no key."""
        is_read = not reasoning.reasoning_of(turn) or self._reads_reasoning
        return turn if is_read else reasoning.with_reasoning_in_content(turn)

    @property
    def reasoning_tags(self) -> tuple[str, str]:
        return reasoning.GEMMA_TAGS if reasoning.GEMMA_TAGS[0].strip() in self.source else reasoning.THINK_TAGS

    def trial(self, chat: Sequence[Message], **options: Any) -> str:
        """Returns what the bare template makes of a chat, or an empty text if it refuses the chat."""
        return self._shows(self._in_own_form(chat), **options)

    def image_text(self, placeholder: str) -> str:
        """Returns what the template writes for an image between two texts, or else the processor's bare placeholder."""
        parts = [{"type": "text", "text": PROBE}, {"type": "image"}, {"type": "text", "text": PROBE}]
        between = self.trial([{"role": "user", "content": parts}]).partition(PROBE)[2].partition(PROBE)[0]
        return between if between.count(placeholder) == 1 else placeholder

    @cached_property
    def schemas(self) -> list[dict[str, Any]]:
        from transformers.utils import get_json_schema

        return [get_json_schema(tool) if callable(tool) else tool for tool in self.tools]

    @cached_property
    def tool_description(self) -> str:
        return calls.description(self.schemas)

    @cached_property
    def describes_tools(self) -> bool:
        return self.trial([QUESTION]) != self.trial([QUESTION], tools=None)

    @cached_property
    def writes_calls(self) -> bool:
        """Whether `render` shows a message's `tool_calls` in a form of the template's own."""
        return (self.describes_tools or not self.tools) and PROBE in self.trial([QUESTION, CALLING], **NO_TURN)

    @cached_property
    def shows_results(self) -> bool:
        return self.describes_tools and RESULT["content"] in self.trial([QUESTION, CALLING, RESULT])

    def _has_role(self, role: str) -> bool:
        """Whether the template shows a first message with this role."""
        if role not in self._roles:
            self._roles[role] = PROBE in self.trial([{"role": role, "content": PROBE}, QUESTION])
        return self._roles[role]

    @cached_property
    def _reads_reasoning(self) -> bool:
        turn = {"role": "assistant", "content": "."} | dict.fromkeys(reasoning.KEYS, PROBE)
        return self.reasoning_tags != reasoning.THINK_TAGS or PROBE in self.trial([QUESTION, turn], **NO_TURN)

    @cached_property
    def _wants_parts(self) -> bool:
        """Whether the template shows content only as a list of parts, as those of vision-language models do."""
        message = {"role": "user", "content": PROBE}
        return PROBE not in self._shows([message]) and PROBE in self._shows([_in_parts(message)])

    @cached_property
    def _takes_parts(self) -> bool:
        """Whether the template shows every text of a list of parts. Others fail, drop some, or print the list."""
        parts = [{"type": "text", "text": text} for text in ("?", PROBE)]
        roles = ["system"] * self._has_role("system") + ["user"]
        shown = self._shows([{"role": role, "content": parts} for role in roles])
        return shown.count(PROBE) == len(roles) and str(parts) not in shown

    @cached_property
    def _wants_json(self) -> bool:
        """Whether a call's arguments must be a JSON string, as in DeepSeek's first templates."""
        message = {**CALLING, "content": None}
        return not self._shows_call(CALLING) and not self._shows_call(message) and self._shows_call(_in_json(message))

    @cached_property
    def _wants_null(self) -> bool:
        """Whether the template shows calls only where the content is None."""
        message = _in_json(CALLING) if self._wants_json else CALLING
        return not self._shows_call(message) and self._shows_call({**message, "content": None})

    def _shows_call(self, message: Message) -> bool:
        return PROBE in self._shows([QUESTION, message], **NO_TURN)

    def _in_own_form(self, chat: Sequence[Message]) -> Sequence[Message]:
        return [self._message_in_own_form(message) for message in chat]

    def _message_in_own_form(self, message: Message) -> Message:
        if "content" not in message:
            message = {**message, "content": ""}
        if _has_only_text_parts(message) and not self._takes_parts:
            message = {**message, "content": text_of(message)}
        if message.get("tool_calls"):
            message = _in_json(message) if self._wants_json else message
            message = {**message, "content": message["content"] or None} if self._wants_null else message
        return _in_parts(message) if self._wants_parts else message

    def _shows(self, chat: Sequence[Message], **options: Any) -> str:
        with contextlib.suppress(UsageError):
            return self._apply(chat, **NEW_TURN | options)
        return ""

    def _apply(self, chat: Sequence[Message], **options: Any) -> str:
        if not self.source:
            name = self.tokenizer.name_or_path or "the tokenizer"
            advice = "Give one in model.chat_template. If a system column made it one, set data.chat_columns to false."
            raise UsageError(f"A prompt is a chat, but {name} has no chat template. {advice}")
        try:
            return self.tokenizer.apply_chat_template(chat, **self.options | options | {"tokenize": False})
        except Exception as error:  # A template is a program, and may raise anything.
            roles = textwrap.shorten(", ".join(str(message.get("role")) for message in chat), 200)
            reason = textwrap.shorten(str(error), 400)
            raise UsageError(f"The chat template failed on a prompt with the roles {roles}: {reason}") from error

    def _with_description(self, chat: list[Message]) -> list[Message]:
        """Describes the tools in the system message, or before the first message if there is no such role."""
        first, description = chat[0], self.text.escape_texts(self.tool_description)
        if first["role"] != "system" and self._has_role("system"):
            return [{"role": "system", "content": description}, *chat]
        if first["role"] == "system" and isinstance(own := first.get("content") or "", str):
            return [{**first, "content": f"{own}\n\n{description}"}, *chat[1:]]
        return [_opened_with(description, first), *chat[1:]]


def _with_system_from_user(chat: Sequence[Message]) -> list[Message]:
    """Puts the system message at the start of the user's first, for a template that has no such role."""
    system, *rest = chat
    if rest and rest[0]["role"] == "user":
        return [_opened_with(text_of(system), rest[0]), *rest[1:]]
    return [{**system, "role": "user"}, *rest]


def _opened_with(text: str, message: Message) -> Message:
    if isinstance(own := message.get("content") or "", str):
        return {**message, "content": f"{text}\n\n{own}"}
    return {**message, "content": [{"type": "text", "text": f"{text}\n\n"}, *own]}


def _in_parts(message: Message) -> Message:
    content = message.get("content")
    return {**message, "content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


def _has_only_text_parts(message: Message) -> bool:
    parts = message["content"]
    return isinstance(parts, list | tuple) and all(isinstance(p, Mapping) and p.get("type") == "text" for p in parts)


def _in_json(message: Message) -> Message:
    return calls.with_arguments(
        message, lambda value: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    )


def text_of(message: Message) -> str:
    return content_text(message.get("content"))
