"""Chats as token ids, in which only the chat template can write a special token."""

import contextlib
import itertools
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

from rl4text.data.fields import edit_texts
from rl4text.errors import UsageError
from rl4text.types import Message

CALL_FORM = '<tool_call>{"name": ..., "arguments": {...}}</tool_call>'

_BREAK = "\ufdd0"
"""One of Unicode's noncharacters, which marks the text of a special token as coming from a message."""
_PROBE = "rl4textProbe"
"""A word to look for in what a template writes."""
_TAG = re.compile(r"<.+>|\[.+\]")
_QUESTION = {"role": "user", "content": "?"}


def tokenize(tokenizer: Any, texts: list[str], **options: bool) -> list[list[int]]:
    return tokenizer(texts, return_attention_mask=False, verbose=False, **options)["input_ids"] if texts else []


def as_tool_call(name: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def as_tool_responses(messages: Iterable[Message]) -> str:
    return "\n".join(f"<tool_response>{message['content']}</tool_response>" for message in messages)


class ChatEncoder:
    """`template_kwargs` may have `tools`, as JSON schemas. A template that ignores them gets them in plain messages."""

    def __init__(self, tokenizer: Any, template_kwargs: Mapping[str, Any]) -> None:
        self.tokenizer = tokenizer
        self.options = {"add_generation_prompt": not template_kwargs.get("continue_final_message"), **template_kwargs}
        self.tools = template_kwargs.get("tools") or []

    def __call__(self, chats: list[Sequence[Message]]) -> list[list[int]]:
        return self._encode([self._render(chat) if chat else "" for chat in chats])

    def after_turn(self, answers: Sequence[Message], eos_texts: Sequence[str]) -> list[int]:
        """All that the template puts between a turn's text and the next turn's, around the `answers`.

        The turn is a stand-in, since a template may rewrite a real one, as by dropping its reasoning.
        """
        turn_follows = {"add_generation_prompt": True, "continue_final_message": False}
        if answers[0]["role"] == "tool" and self.template_has_tools:
            # Some templates show a result only after its call, and end such a turn on an EOS of its own.
            results = [{**answer, "tool_call_id": f"call{index:05}"} for index, answer in enumerate(answers)]
            marked = map(self._mark, results)
            calls = [{**as_tool_call(result["name"], {"x": "x"}), "id": result["tool_call_id"]} for result in marked]
            calls[-1]["function"]["arguments"] = {"x": _PROBE}
            with contextlib.suppress(UsageError):
                turn = {"role": "assistant", "content": "", "tool_calls": calls}
                chat: list[Message] = [_QUESTION, turn, *results]
                rest = self._render(chat, **turn_follows).partition(_PROBE)[2]
                # An EOS that is not the call's own comes after the results.
                call_end = self._render(chat[:2], add_generation_prompt=False).partition(_PROBE)[2]
                if ends := [rest.index(eos) for eos in eos_texts if eos in rest[: len(call_end) + len(eos)]]:
                    return self._encode([rest[min(ends) :]])[0]
        text = self._render([_QUESTION, {"role": "assistant", "content": _PROBE}, *answers], **turn_follows)
        if _PROBE not in text:
            raise UsageError("The chat template leaves out the model's turns, so an episode cannot have several.")
        return self._encode([text.partition(_PROBE)[2]])[0]

    def as_text(self, text: str) -> list[int]:
        """With no special token, whatever the text spells."""
        return self._encode_as_text(_marked(self._control_text, text))

    @property
    def template(self) -> str:
        return str(self.options.get("chat_template") or self.tokenizer.chat_template or "")

    @cached_property
    def tool_description(self) -> str:
        from transformers.utils import get_json_schema

        schemas = [get_json_schema(tool) if callable(tool) else tool for tool in self.tools]
        lines = [json.dumps(schema.get("function", schema), ensure_ascii=False) for schema in schemas]
        return "\n".join(["Tools:", *lines, f"To call one, write {CALL_FORM}"])

    @cached_property
    def template_has_tools(self) -> bool:
        chat = self._in_own_form([_QUESTION])
        return self._shows(chat) != self._shows(chat, tools=None)

    @cached_property
    def _template_has_system(self) -> bool:
        return _PROBE in self._shows(self._in_own_form([{"role": "system", "content": _PROBE}, _QUESTION]))

    @cached_property
    def _template_wants_parts(self) -> bool:
        """As those of vision-language models do, which show nothing of a content that is a text."""
        message = {"role": "user", "content": _PROBE}
        return _PROBE not in self._shows([message]) and _PROBE in self._shows([_in_parts(message)])

    @cached_property
    def _special_ids(self) -> dict[str, int]:
        return {token.content: index for index, token in self.tokenizer.added_tokens_decoder.items() if token.special}

    @cached_property
    def _control_ids(self) -> dict[str, int]:
        """Also the tags that the template writes and that are not called special, as Qwen's `</tool_response>`."""
        added = {token.content: index for index, token in self.tokenizer.added_tokens_decoder.items()}
        tags = {text: index for text, index in added.items() if _TAG.fullmatch(text) and text in self.template}
        return self._special_ids | tags

    @cached_property
    def _special_text(self) -> re.Pattern[str]:
        return _any_of(self._special_ids)

    @cached_property
    def _control_text(self) -> re.Pattern[str]:
        return _any_of(self._control_ids)

    def _render(self, chat: Sequence[Message], **options: Any) -> str:
        marked = [self._mark(message) for message in chat]
        if self.tools and not self.template_has_tools:
            marked = self._with_description(_without_tool_keys(marked))
        return self._apply(self._in_own_form(marked), **options)

    def _in_own_form(self, chat: Sequence[Message]) -> Sequence[Message]:
        return [_in_parts(message) for message in chat] if self._template_wants_parts else chat

    def _apply(self, chat: Sequence[Message], **options: Any) -> str:
        from jinja2 import TemplateError

        if not self.template:
            name = self.tokenizer.name_or_path or "the tokenizer"
            raise UsageError(f"A prompt is a chat, but {name} has no chat template. Give one in model.chat_template.")
        try:
            return self.tokenizer.apply_chat_template(chat, **self.options | options | {"tokenize": False})
        except (TemplateError, TypeError, ValueError) as error:
            roles = ", ".join(str(message.get("role")) for message in chat)
            raise UsageError(f"The chat template failed on a prompt with the roles {roles}: {error}") from error

    def _shows(self, chat: Sequence[Message], **options: Any) -> str:
        """What the template makes of a trial chat: nothing, if it refuses it."""
        with contextlib.suppress(UsageError):
            return self._apply(chat, continue_final_message=False, **options)
        return ""

    def _with_description(self, chat: list[Message]) -> list[Message]:
        """In the system message, or before the first message where the template has none."""
        first, description = chat[0], _marked(self._special_text, self.tool_description)
        if first["role"] != "system" and self._template_has_system:
            return [{"role": "system", "content": description}, *chat]
        if not isinstance(own := first.get("content") or "", str):
            return [{**first, "content": [{"type": "text", "text": f"{description}\n\n"}, *own]}, *chat[1:]]
        parts = [own, description] if first["role"] == "system" else [description, own]
        return [{**first, "content": "\n\n".join(parts)}, *chat[1:]]

    def _mark(self, message: Message) -> Message:
        if message.get("role") != "tool":
            return edit_texts(message, lambda text: _marked(self._special_text, text))
        named = {"name": _marked(self._control_text, message["name"])} if message.get("name") else {}
        return edit_texts(message, lambda text: _marked(self._control_text, text)) | named

    def _encode(self, texts: list[str]) -> list[list[int]]:
        encoded = tokenize(self.tokenizer, texts, add_special_tokens=False)
        return [self._encode_marked(text) if _BREAK in text else ids for text, ids in zip(texts, encoded, strict=True)]

    def _encode_marked(self, text: str) -> list[int]:
        """Encodes the special tokens that are still whole as such, and all between them as text."""
        ids = []
        for piece in filter(None, self._control_text.split(text)):
            ids += [self._control_ids[piece]] if piece in self._control_ids else self._encode_as_text(piece)
        return ids

    def _encode_as_text(self, marked: str) -> list[int]:
        options = {"add_special_tokens": False, "split_special_tokens": True}
        [ids] = tokenize(self.tokenizer, [marked.replace(_BREAK, "")], **options)
        if set(ids).isdisjoint(self._control_ids.values()):
            return ids
        # A Unigram vocabulary, such as T5's, also reaches its special tokens from plain text.
        return [token for part in tokenize(self.tokenizer, marked.split(_BREAK), **options) for token in part]


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(texts, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


def _marked(tokens: re.Pattern[str], text: str) -> str:
    return tokens.sub(lambda match: _BREAK.join(match[0]), text)


def _in_parts(message: Message) -> Message:
    content = message.get("content")
    return {**message, "content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


def _without_tool_keys(chat: Sequence[Message]) -> list[Message]:
    """With calls in the model's content, and their results in a message from the user."""
    plain: list[Message] = []
    for by_tools, messages in itertools.groupby(chat, lambda message: message.get("role") == "tool"):
        if by_tools:
            plain.append({"role": "user", "content": as_tool_responses(messages)})
        else:
            plain += map(_spelt_out, messages)
    return plain


def _spelt_out(message: Message) -> Message:
    if not message.get("tool_calls"):
        return message
    content = message.get("content") or ""
    if "<tool_call>" not in content:
        calls = [json.dumps(call.get("function", call), ensure_ascii=False) for call in message["tool_calls"]]
        content += "".join(f"<tool_call>{call}</tool_call>" for call in calls)
    return {"role": message["role"], "content": content}
