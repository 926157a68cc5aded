"""The parts of a prompt that truncation may shorten: a template's fields, and the texts of messages."""

from collections.abc import Callable, Mapping
from typing import Any, Self

from rl4text.types import Prompt

Edit = Callable[[str], str]


class Filled(str):
    """A filled template: a string that remembers which parts of it came from the row."""

    __slots__ = ("fields", "fixed")
    fixed: tuple[str, ...]
    """The template's own text: before, between and after the fields."""
    fields: tuple[str, ...]

    def __new__(cls, fixed: tuple[str, ...], fields: tuple[str, ...]) -> Self:
        filled = super().__new__(cls, "".join(map(str.__add__, fixed, (*fields, ""))))
        filled.fixed, filled.fields = fixed, fields
        return filled

    def __reduce__(self) -> tuple[Any, ...]:
        return Filled, (self.fixed, self.fields)


def edit_prompt(value: Any, edit: Edit) -> Any:
    """Applies `edit` to a text prompt, to each message's `content`, or to the `text` of each content part."""
    if isinstance(value, str):
        return edit(value)
    if isinstance(value, Mapping):
        return {key: edit_prompt(item, edit) if key in ("content", "text") else item for key, item in value.items()}
    return [edit_prompt(item, edit) for item in value] if isinstance(value, list | tuple) else value


def fields_of(prompt: Prompt) -> list[str]:
    fields: list[str] = []

    def note(field: str) -> str:
        fields.append(field)
        return field

    _edit_fields(prompt, note)
    return fields


def with_fields(prompt: Prompt, fields: list[str]) -> Prompt:
    replacements = iter(fields)
    return _edit_fields(prompt, lambda _: next(replacements))


def _edit_fields(prompt: Prompt, edit: Edit) -> Prompt:
    def edit_text(text: str) -> str:
        return Filled(text.fixed, tuple(map(edit, text.fields))) if isinstance(text, Filled) else edit(text)

    return edit_prompt(prompt, edit_text)
