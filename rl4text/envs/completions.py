"""From an episode's token ids to the `Completion` that its rewards see."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rl4text.data.chats.by_default import as_text
from rl4text.envs.conversation import Conversation
from rl4text.models.tokenizer import Vocabulary
from rl4text.rewards.builtin._thinking import reasoning_starts
from rl4text.types import Completion, RawTurn, Sample


def turn_texts(before: Sequence[int], written: Sequence[int], vocabulary: Vocabulary) -> tuple[str, str]:
    """A turn's text with special tokens, and without. It goes on from the text `before`, which a chat has none of."""
    text = vocabulary.continuation(before, written)
    is_plain = vocabulary.special_ids.isdisjoint(written)
    return text, text if is_plain else vocabulary.continuation(before, written, skip_special=True)


def single_completion(sample: Sample, prompt: Sequence[int], tokens: list[int], vocabulary: Vocabulary) -> Completion:
    """Of an episode that is one whole turn."""
    turns, is_closed = Conversation(sample.prompt), tokens[-1] in vocabulary.eos_ids
    texts = turn_texts(() if turns.is_chat else prompt[-1:], tokens[:-1] if is_closed else tokens, vocabulary)
    finished = is_closed or vocabulary.stops(tokens)
    return completion_of(
        as_text(sample),
        turns.with_turn(tokens, *texts),
        [*prompt, *tokens],
        [len(prompt)],
        vocabulary,
        finished=finished,
    )


def completion_of(
    sample: Sample,
    turns: Conversation,
    ids: Sequence[int] | np.ndarray,
    edges: Sequence[int],
    vocabulary: Vocabulary,
    *,
    converses: bool = False,
    trl_parses: bool = False,
    **fields: Any,
) -> Completion:
    """`ids` are the prompt and all since, and `edges` where each turn starts and ends in them, but for the last end.

    TRL's and verl's rewards see the ids decoded in their own way, so a finished episode records that too. `trl_parses`
    is whether TRL would parse the turns even with no response template.
    """
    sampled, template = tuple(turns.token_ids), vocabulary.response_template
    if fields.get("done", True):
        if len(edges) == 1:
            fields["episode_text"] = _decoded_alone(sampled, turns.plain_texts[0], vocabulary)
        else:
            whole = list(map(int, ids[edges[0] :]))
            fields |= {"episode_ids": tuple(whole), "episode_text": vocabulary.decode(whole, skip_special=True)}
        if turns.is_chat and (template or trl_parses):
            raw_turns = _raw_turns(list(map(int, ids)), [*edges, len(ids)], vocabulary)
            fields |= {"raw_turns": raw_turns, "response_template": template}
    prompt_ends = (vocabulary.decode(list(map(int, ids[max(0, start - 16) : start]))) for start in edges[::2])
    return Completion(
        sample,
        "\n".join(turns.texts),
        token_ids=sampled,
        messages=tuple(turns.messages) if turns.is_chat or converses else (),
        tool_calls=turns.tool_calls,
        plain_text="\n".join(turns.plain_texts),
        reasoning_starts=reasoning_starts(prompt_ends, turns.texts),
        **fields,
    )


def trl_parses_thinking(tokenizer: Any) -> bool:
    """Whether TRL, when there are tools, takes `<think>…</think>` out of this model's turns."""
    return any(tag in str(tokenizer.chat_template) for tag in ("</think>", "<tool_call>"))


def _raw_turns(ids: Sequence[int], edges: Sequence[int], vocabulary: Vocabulary) -> tuple[RawTurn, ...]:
    """`edges` are where each turn starts and ends in `ids`, which begin with the prompt."""
    turns, decode = [], vocabulary.decode
    for last_end, start, end in zip([0, *edges[1::2]], edges[::2], edges[1::2], strict=False):
        closed = end - (ids[end - 1] in vocabulary.eos_ids)
        texts = decode(ids[last_end:start]), decode(ids[start:closed]), decode(ids[closed:end])
        turns.append(RawTurn(*texts, decode(ids[start:end], skip_special=True)))
    return tuple(turns)


def _decoded_alone(ids: Sequence[int], plain_text: str, vocabulary: Vocabulary) -> str | None:
    """A single turn's text where that is not `plain_text`: SentencePiece drops a first space, and an EOS may show."""
    shown_eos = ids[-1] in vocabulary.eos_ids and ids[-1] not in vocabulary.special_ids
    text = vocabulary.decode(ids, skip_special=True) if shown_eos or plain_text.startswith(" ") else plain_text
    return None if text == plain_text else text
