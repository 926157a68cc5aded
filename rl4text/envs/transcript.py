"""An episode of several turns. Its tokens are only ever appended, so the model learns from the ids that it sampled."""

from collections.abc import Sequence

from rl4text.data.chats import ChatEncoder, as_tool_responses
from rl4text.models.tokenizer import Vocabulary
from rl4text.types import Message, Prompt

_LONGEST_CLOSING = 8
"""The most tokens of the template's that a turn may have written itself."""


class Transcript:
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

    def bridge(
        self, turn: Sequence[int], answers: Sequence[Message], chats: ChatEncoder, vocabulary: Vocabulary
    ) -> list[int]:
        """The ids that close a turn, show the answers to it, and open the next."""
        if not self.is_chat:
            by_tools = answers[0]["role"] == "tool"
            return chats.as_text(f"\n{as_tool_responses(answers)}\n" if by_tools else answers[0]["content"])
        ids = chats.after_turn(answers, [vocabulary.token(id) for id in vocabulary.eos_ids])
        return ids[_already_written(turn, ids, vocabulary) :]


def _already_written(turn: Sequence[int], ids: Sequence[int], vocabulary: Vocabulary) -> int:
    """How many of `ids` the turn ends with. None, if it ended on another EOS or stop text than the template's."""
    written = vocabulary.decode(turn[-_LONGEST_CLOSING:])
    for count in range(min(len(ids), _LONGEST_CLOSING), 0, -1):
        closing = vocabulary.decode(ids[:count])
        if written.endswith(closing.lstrip() or closing):
            return count
    return 0


def shortened(text: str, limit: int, chats: ChatEncoder, vocabulary: Vocabulary) -> str:
    """At most `limit` tokens of `text`, and then an ellipsis if there were more."""
    # Tokenising megabytes would be slow, and a lone surrogate cannot be tokenised at all.
    start = text[: 64 * limit].encode(errors="replace").decode()
    ids = chats.as_text(start)
    return start if len(ids) <= limit and len(start) == len(text) else vocabulary.decode(ids[:limit]) + "..."
