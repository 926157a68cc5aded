"""Text prompts that go through the chat template by default. The model sees a chat, and users' code gets the text."""

from dataclasses import replace
from typing import Self

from rl4text.types import Message, Sample


class TextAsChat(list[Message]):
    """A chat that was made from a text prompt, without the user's asking."""

    __slots__ = ()

    @classmethod
    def of(cls, text: str) -> "TextAsChat":
        return cls([{"role": "user", "content": text}])


class ShownAsChat(str):
    """A text prompt that the model sees as a user's message."""

    original: str
    """The same text, which may know the fields of its template."""

    def __new__(cls, text: str) -> Self:
        made = super().__new__(cls, text)
        made.original = getattr(text, "original", text)
        return made


def as_text(sample: Sample) -> Sample:
    """Returns the sample with its prompt as the data gave it, since rewards and environments are written for that."""
    prompt = sample.prompt
    return replace(sample, prompt=ShownAsChat(prompt[0]["content"])) if isinstance(prompt, TextAsChat) else sample


def as_chat(sample: Sample) -> Sample:
    """Undoes `as_text`."""
    prompt = sample.prompt
    return replace(sample, prompt=TextAsChat.of(prompt.original)) if isinstance(prompt, ShownAsChat) else sample
