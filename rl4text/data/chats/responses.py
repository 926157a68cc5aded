"""A turn that the model wrote, read back as a message."""

import warnings
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from rl4text.data.chats.calls import CALL_FORM, OPEN, Parsed, ToolCall, parse_tags
from rl4text.data.chats.forms import FORMS, Form, literal
from rl4text.data.chats.reasoning import split_reasoning
from rl4text.data.chats.template import NO_TURN, QUESTION, ChatTemplate
from rl4text.data.chats.turns import Turns
from rl4text.errors import UsageError
from rl4text.support.settings import listed

_TRIAL = ToolCall("look_up", {"city": "San José", "days": 3}, "call00000")
_TRIAL_SCHEMA = {
    "type": "function",
    "function": {
        "name": _TRIAL.name,
        "description": "Looks up.",
        "parameters": {
            "type": "object",
            "properties": {
                "city": {"type": "string", "description": "Where."},
                "days": {"type": "integer", "description": "How long."},
            },
            "required": ["city", "days"],
        },
    },
}


class ResponseParser:
    """By the tokenizer's `response_template`, or else by the form in which the chat template writes a trial call."""

    def __init__(self, template: ChatTemplate, turns: Turns) -> None:
        self.template, self.turns, self.tokenizer = template, turns, template.tokenizer

    def check(self) -> None:
        """Refuses a chat template that asks for calls which nothing here can read."""
        if not self.template.describes_tools:
            return
        if not self.template.writes_calls:
            if self._takes_tags and OPEN not in self.template.source:
                warnings.warn(
                    f"The chat template does not show how a tool call is written, so only {CALL_FORM} is read. "
                    "If the model writes another form, describe it in model.response_template.",
                    stacklevel=4,
                )
            return
        prompt, turn = self._trial
        if self._has_own_template:
            ids = self.template.text.following(turn)
            parsed = self._by_own_template(turn, ids, self.template.text([prompt])[0], [_TRIAL_SCHEMA])
            remedy = "which the response template does not read. Correct it in model.response_template."
        else:
            parsed = self._by_form(self._form, turn, [_TRIAL_SCHEMA]) if self._form else parse_tags(turn)
            remedy = "a form that rl4text does not know. Describe it in model.response_template."
        if not _is_trial(parsed):
            raise UsageError(f"The chat template writes a tool call as {turn!r}, {remedy}")

    def __call__(self, text: str, ids: Sequence[int], before: Sequence[int], *, begun: str, in_chat: bool) -> Parsed:
        """`text` and `ids` are the turn without its EOS. The ids `before` end with any part that is `begun`."""
        schemas = self.template.schemas
        if self._has_own_template:
            return self._by_own_template(text, ids, before, schemas) if ids else Parsed(text, [])
        if not schemas:
            return Parsed(text, [])
        whole = begun + self.template.text.as_written(text)
        form, parsed = self._form if in_chat else None, parse_tags(whole)
        if form:  # The tags are read too, for a model that was taught them.
            readings = self._by_form(form, whole, schemas), parsed
            parsed = max(readings, key=lambda reading: (any(reading.calls), bool(reading.calls)))
        if parsed.calls:
            # Where the template would leave the calls out, they stay in the content.
            apart = any(parsed.calls) and in_chat and self.template.writes_calls
        else:
            apart = bool(form and form.channels)
        return (
            parsed._replace(content=parsed.content.removeprefix(begun).strip()) if apart else Parsed(text, parsed.calls)
        )

    def advice(self, *, in_chat: bool) -> str:
        """For the model, after a malformed call. A template with a form of its own has already described that."""
        told_of_tags = not self._has_own_template and not (in_chat and self.template.describes_tools)
        return f" Write {CALL_FORM}" if self._takes_tags or told_of_tags else ""

    @property
    def _takes_tags(self) -> bool:
        return not self._has_own_template and self._form is None

    @property
    def _has_own_template(self) -> bool:
        fields = (getattr(self.tokenizer, "response_template", None) or {}).get("fields", {})
        return "tool_calls" in fields if self.template.tools else bool(fields)

    @cached_property
    def _trial(self) -> tuple[str, str]:
        """A prompt, and the turn that makes the trial call, without its end."""
        chat, tools = [QUESTION, Parsed("", [_TRIAL]).message()], [_TRIAL_SCHEMA]
        rendered = self.template.trial(chat, tools=tools, **NO_TURN)
        prompt = self.template.text.shared_start(rendered, self.template.trial(chat[:1], tools=tools))
        turn = rendered[len(prompt) :]
        for end in filter(None, [self.turns.call_end, self.turns.last_end, self.tokenizer.eos_token]):
            turn = turn.partition(end)[0]
        return prompt, turn

    @cached_property
    def _form(self) -> Form | None:
        """None for rl4text's own, and for one that is unknown."""
        turn = self._trial[1]
        if _TRIAL.name in turn:
            return next(
                (form for form in FORMS.values() if _is_trial(self._by_form(form, turn, [_TRIAL_SCHEMA]))), None
            )
        if not self.template.describes_tools or OPEN in self.template.source:
            return None
        # LFM2's template leaves calls to the content, but its vocabulary has a token to open them.
        tokens = self.template.text.added_ids.keys() - {OPEN}
        return next((form for form in FORMS.values() if form.marker in tokens), None)

    def _by_form(self, form: Form, text: str, schemas: Sequence[Mapping[str, Any]]) -> Parsed:
        reasoning, rest = ("", text) if form.channels else split_reasoning(text)
        try:
            message = self.tokenizer.parse_response(rest, form.response_template, prefix="")
            found = [call for match in message.get("tool_calls", []) for call in form.read(match) or [None]]
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return Parsed(text, [None])
        calls = [ToolCall.read(call if form.quotes_strings or not call else _typed(call, schemas)) for call in found]
        content = message.get("content", "") if message else rest
        calls += [None] * (form.marker in content)
        return Parsed(reasoning + content, calls, message.get("reasoning_content", "").strip())

    def _by_own_template(
        self, text: str, ids: Sequence[int], before: Sequence[int], schemas: Sequence[Mapping[str, Any]]
    ) -> Parsed:
        try:
            message = self.tokenizer.parse_response(list(ids), prefix=list(before), tools=schemas)
            found = (message.get("tool_calls") or []) if schemas else []
            found = found if isinstance(found, list) else [found]
            calls = [ToolCall.read({**call, **call.get("function", {})}) for call in found]
        except Exception:  # What a response template raises depends on the parsers that it names.
            return Parsed(text, [None] if schemas else [])
        if calls and not any(calls):
            return Parsed(text, calls)
        content, reasoning = message.get("content") or "", message.get("reasoning_content") or message.get("thinking")
        if not isinstance(content, str):
            return Parsed(text, calls)
        return Parsed(content.strip(), calls, reasoning or "")


def _is_trial(parsed: Parsed) -> bool:
    return [call and call[:2] for call in parsed.calls] == [_TRIAL[:2]]


def _typed(call: dict[str, Any], schemas: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Arguments that were written as bare text, as the values that they spell, but for those that are strings."""
    functions = (schema.get("function", schema) for schema in schemas)
    function: Mapping[str, Any] = next((function for function in functions if function["name"] == call["name"]), {})
    properties = function.get("parameters", {}).get("properties", {})
    arguments = {key: _as_value(text, properties.get(key, {})) for key, text in call["arguments"].items()}
    return {**call, "arguments": arguments}


def _as_value(text: str, schema: Mapping[str, Any]) -> Any:
    types = {type for choice in schema.get("anyOf", [schema]) for type in listed(choice.get("type"))}
    if "string" not in types:
        return literal(text)
    if types <= {"string", "null"}:
        return None if text in ("null", "None") and ("null" in types or schema.get("nullable")) else text
    return text if isinstance(value := literal(text), str) else value
