"""An episode as the calls that it made to the sampler, and those as `Rollouts`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from rl4text.data.encoding.images import Pictured, arrays_of, joined
from rl4text.models.rollouts import Rollouts, Segment
from rl4text.sampling.sampler import Turn
from rl4text.types import Completion, Score


class Call(NamedTuple):
    after: int | None
    """The number of an earlier call, if this one's prompt begins with that one's prompt and turn."""
    ids: Sequence[int]
    """The rest of its prompt."""
    turn: Turn
    paid: np.ndarray | None = None
    """What the environment paid for each of the turn's tokens, if anything."""


@dataclass(eq=False)
class Trace:
    calls: list[Call]
    completion: Completion
    score: Score | None = None
    """It is set before scoring only where the episode failed, or its environment scored it."""
    info: dict[str, Any] = field(default_factory=dict)
    """The environment's last, for SB3's callbacks."""


def prompt_of(calls: Sequence[Call], after: int | None, ids: Sequence[int]) -> Sequence[int]:
    """The whole prompt of a call with this `after` and these `ids`."""
    later: list[Sequence[int]] = []
    while after is not None:
        earlier = calls[after]
        later += ids, earlier.turn.tokens
        after, ids = earlier.after, earlier.ids
    return joined([ids, *later[::-1]]) if later else ids


def to_rollouts(groups: Sequence[Sequence[Trace]]) -> Rollouts:
    """A row for each episode. Calls that extend one another share a segment of it, and each turn stands in it once."""
    traces = [trace for group in groups for trace in group]
    layouts = [list(_laid_out(trace.calls)) for trace in traces]
    shape = len(traces), max([1, *(start + len(call.turn.tokens) for layout in layouts for call, start, _ in layout)])
    arrays_BT = {"token": np.zeros(shape, np.int64), "trained": np.zeros(shape, bool)}

    def write(name: str, row: int, start: int, values: np.ndarray) -> None:
        if name not in arrays_BT:
            arrays_BT[name] = np.zeros((*shape, *values.shape[1:]), values.dtype)
        arrays_BT[name][row, start : start + len(values)] = values

    for row, layout in enumerate(layouts):
        for call, start, opens_segment in layout:
            if not opens_segment:
                write("token", row, start - len(call.ids), np.asarray(call.ids))
            write("token", row, start, tokens := np.asarray(call.turn.tokens))
            write("trained", row, start, np.ones(len(tokens), bool))
            for first, version in {0: call.turn.version, **call.turn.later_versions}.items():
                write("version", row, start + first, np.full(len(tokens[first:]), version, np.int32))
            for name, column in call.turn.columns.items():
                write(name, row, start, column.to_dense().numpy()[: len(tokens)])
            if call.paid is not None:
                write("paid", row, start, call.paid.astype(np.float32))
    segments = [_segments(trace.calls, layout) for trace, layout in zip(traces, layouts, strict=True)]
    columns_BT = {name: torch.from_numpy(array) for name, array in arrays_BT.items()}
    return Rollouts(
        completions=[trace.completion for trace in traces],
        scores=[],
        prompt_ids=[own[0].prompt_ids if own else [] for own in segments],
        group_B=torch.tensor([number for number, group in enumerate(groups) for _ in group], dtype=torch.long),
        token_ids_BT=columns_BT["token"],
        trained_BT=columns_BT["trained"],
        rewards_BT=torch.zeros(0),
        logp_BT=columns_BT["logp"] if "logp" in columns_BT else torch.zeros(shape),
        sampler_logp_BT=columns_BT.get("logp"),
        entropy_BT=columns_BT.get("entropy"),
        values_BT=columns_BT.get("values"),
        allowed_BTW=columns_BT.get("allowed"),
        experts_BTLK=columns_BT.get("experts"),
        paid_BT=columns_BT.get("paid"),
        version_B=torch.tensor([trace.calls[0].turn.version if trace.calls else 0 for trace in traces]),
        version_BT=columns_BT.get("version"),
        top_ids_BTK=columns_BT.get("top_ids"),
        top_logp_BTK=columns_BT.get("top_logp"),
        later_segments=[own[1:] for own in segments] if any(own[1:] for own in segments) else None,
    ).with_scores([trace.score or Score(None) for trace in traces])


def chains_of(calls: Sequence[Call]) -> list[list[int]]:
    """Returns the numbers of each segment's calls. Of two calls that extend the same one, the later opens a segment."""
    chains: dict[int | None, list[int]] = {}  # By the number of their last call.
    for number, call in enumerate(calls):
        chains[number] = chains.pop(call.after, [])
        chains[number].append(number)
    return sorted(chains.values())


def _laid_out(calls: Sequence[Call]) -> Iterator[tuple[Call, int, bool]]:
    """Each call, the column of its turn's first token, and whether it opens a segment."""
    end = 0
    for chain in chains_of(calls):
        for place, call in enumerate(calls[number] for number in chain):
            start = end + (len(call.ids) if place else 0)
            yield call, start, not place
            end = start + len(call.turn.tokens)


def _segments(calls: Sequence[Call], layout: Sequence[tuple[Call, int, bool]]) -> list[Segment]:
    """A segment's prompt also gets the images that come later in it, where the model's pass looks for them."""
    segments: list[Segment] = []
    for call, start, opens_segment in layout:
        if opens_segment:
            segments.append(Segment(start, prompt_of(calls, call.after, call.ids)))
        elif isinstance(call.ids, Pictured):
            first, prompt = segments[-1]
            later = (one.moved(len(prompt) + start - len(call.ids) - first) for one in call.ids.arrays)
            segments[-1] = Segment(first, Pictured(prompt, [*arrays_of(prompt), *later]))
    return segments
