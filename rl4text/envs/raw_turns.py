"""What an episode must record for TRL's and verl's rewards, which see its ids decoded in their own way."""

from collections.abc import Sequence
from typing import Any

from rl4text.models.tokenizer import Vocabulary
from rl4text.types import RawTurn


def trl_parses_thinking(tokenizer: Any) -> bool:
    """Whether TRL, when there are tools, takes `<think>…</think>` out of this model's turns."""
    return any(tag in str(tokenizer.chat_template) for tag in ("</think>", "<tool_call>"))


def raw_turns(ids: Sequence[int], edges: Sequence[int], vocabulary: Vocabulary) -> tuple[RawTurn, ...]:
    """`edges` are where each turn starts and ends in `ids`, which begin with the prompt."""
    turns, decode = [], vocabulary.decode
    for last_end, start, end in zip([0, *edges[1::2]], edges[::2], edges[1::2], strict=False):
        closed = end - (ids[end - 1] in vocabulary.eos_ids)
        texts = decode(ids[last_end:start]), decode(ids[start:closed]), decode(ids[closed:end])
        turns.append(RawTurn(*texts, decode(ids[start:end], skip_special=True)))
    return tuple(turns)


def decoded_alone(ids: Sequence[int], plain_text: str, vocabulary: Vocabulary) -> str | None:
    """A single turn's text where that is not `plain_text`: SentencePiece drops a first space, and an EOS may show."""
    shown_eos = ids[-1] in vocabulary.eos_ids and ids[-1] not in vocabulary.special_ids
    text = vocabulary.decode(ids, skip_special=True) if shown_eos or plain_text.startswith(" ") else plain_text
    return None if text == plain_text else text
