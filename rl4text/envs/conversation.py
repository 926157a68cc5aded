"""An episode of several turns. Its tokens are only ever appended, so the model learns from the ids that it sampled."""

import copy
import functools
from collections.abc import Sequence

from rl4text.data.chats.calls import Parsed
from rl4text.data.chats.encoder import ChatEncoder
from rl4text.data.chats.template import text_of
from rl4text.envs.tool_results import Content
from rl4text.models.tokenizer import Vocabulary
from rl4text.types import Message, Prompt

_MORE_TEXT = "\nxyzzy"


class Conversation:
    """The turns that are over, and the answers to them."""

    def __init__(self, prompt: Prompt) -> None:
        self.is_chat = not isinstance(prompt, str)
        self.messages: list[Message] = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else [*prompt]
        self.token_ids: list[int] = []
        self.texts: list[str] = []
        self.plain_texts: list[str] = []
        self.tool_calls = 0

    def add_turn(self, ids: Sequence[int], text: str, plain_text: str, message: Message) -> None:
        self.token_ids += ids
        self.texts.append(text)
        self.plain_texts.append(plain_text)
        self.messages.append(message)

    def with_turn(self, ids: Sequence[int], text: str, plain_text: str) -> "Conversation":
        """Returns a copy that also has the turn under way."""
        longer = copy.copy(self)
        vars(longer).update({name: list(value) for name, value in vars(self).items() if isinstance(value, list)})
        longer.add_turn(ids, text, plain_text, {"role": "assistant", "content": text})
        return longer

    def begun(self, chats: ChatEncoder) -> str:
        """Returns what the prompt has already written of the turn under way."""
        continued = self.is_chat and not self.texts and chats.template.continues(self.messages)
        return text_of(self.messages[-1]) if continued else ""

    def parse(
        self, text: str, ids: Sequence[int], before: Sequence[int], chats: ChatEncoder, *, is_cut: bool
    ) -> Parsed:
        """Reads the turn under way. A call that `is_cut` short is malformed, though a parser would take what it has."""
        parse = functools.partial(chats.parser, before=before, begun=self.begun(chats), in_chat=self.is_chat)
        parsed = parse(text, ids)
        if not (is_cut and parsed.calls and parsed.calls[-1]):
            return parsed
        longer = parse(text + _MORE_TEXT, [*ids, *chats.as_text(_MORE_TEXT)])
        if longer.calls == parsed.calls and _MORE_TEXT.strip() in longer.content + longer.reasoning:
            return parsed  # More text would stand outside the last call, so that call is whole.
        calls = [*parsed.calls[:-1], None]
        return parsed._replace(calls=calls) if any(calls) else Parsed(text, calls)

    def bridge(self, turn: Sequence[int], answers: Sequence[Message], chats: ChatEncoder) -> list[int]:
        """Returns the ids that close the last turn, show the answers to it, and open the next."""
        return chats.after_turn(self.messages, turn, answers) if self.is_chat else chats.after_text_turn(answers)


def shortened(content: Content, limit: int, chats: ChatEncoder, vocabulary: Vocabulary) -> Content:
    """Returns a result with at most `limit` tokens of text. An ellipsis marks the cut, and images are never cut."""
    if isinstance(content, str):
        return _shortened_text(content, limit, chats, vocabulary)
    parts = []
    for part in content:
        if part["type"] == "image":
            parts.append(part)
        elif limit > 0:
            parts.append({**part, "text": _shortened_text(part["text"], limit, chats, vocabulary)})
            limit -= len(chats.as_text(parts[-1]["text"]))
    return parts


def _shortened_text(text: str, limit: int, chats: ChatEncoder, vocabulary: Vocabulary) -> str:
    # Tokenising megabytes would be slow, and a lone surrogate cannot be tokenised at all.
    start = text[: 64 * limit].encode(errors="replace").decode()
    ids = chats.as_text(start)
    return start if len(ids) <= limit and len(start) == len(text) else vocabulary.decode(ids[:limit]) + "..."
