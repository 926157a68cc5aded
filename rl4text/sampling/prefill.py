"""How the tokens that rows lack in the cache are cut into passes."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rl4text.data.encoding.images import Pictured, arrays_of, part_of

_PREFILL_KEYS = 2**19
"""The most keys that a pass of prefill attends to, as each layer gathers them. One row may have more."""


class Missing(NamedTuple):
    """Tokens of the row at `place`, from the position `start` on."""

    place: int
    start: int
    ids: np.ndarray | Pictured
    source: int
    target: int
    """The recurrent states before and after them."""
    offset: int
    """How far the model's own position of the first token is from `start`, after the images before it."""


def missing_parts(
    whole: Missing, prompt: Sequence[int], kept: Mapping[int, int], shifts: Sequence[int], most_with_images: int
) -> Iterator[Missing]:
    """Cuts a row's missing tokens wherever a state is `kept`, and sets the tokens of its images apart.

    `kept` has a state for each of those positions, and `shifts` what each entry of the images adds to the offset.
    """
    start, source, end, images = whole.start, whole.source, whole.start + len(whole.ids), arrays_of(prompt)
    cuts = {*kept, end}
    if images and images[-1].stop > start:  # Their pass takes the text around them too, unless that is much.
        edges = (edge for one in images for edge in (one.start, one.stop))
        cuts.update([min(end, len(prompt))], edges if len(prompt) - start > most_with_images else ())
    for stop in sorted(cut for cut in cuts if cut > start):
        has_images = any(start <= one.start < stop for one in images)
        ids: Any = part_of(prompt, start, stop) if has_images else whole.ids[start - whole.start : stop - whole.start]
        offset = sum(shift for one, shift in zip(images, shifts, strict=True) if one.stop <= start)
        yield Missing(whole.place, start, ids, source, source := kept.get(stop, whole.target), offset)
        start = stop


def passes(parts: Iterable[Missing], chunk: int, n_tokens: int) -> Iterator[list[Missing]]:
    """Yields the parts in their order, cut to `chunk` tokens, with at most `n_tokens` in a pass.

    A part with images is never cut, and has a pass of its own.
    """
    chunks: list[Missing] = []
    tokens = keys = 0
    for part in parts:
        if isinstance(part.ids, Pictured):
            yield from filter(None, [chunks, [part]])
            chunks, tokens, keys = [], 0, 0
            continue
        for first in range(0, len(part.ids), chunk):
            ids = part.ids[first : first + chunk]
            tokens, keys = tokens + len(ids), keys + (end := part.start + first + len(ids))
            if chunks and (tokens > n_tokens or keys > _PREFILL_KEYS):
                yield chunks
                chunks, tokens, keys = [], len(ids), end
            chunks.append(
                part._replace(start=part.start + first, ids=ids, source=part.target if first else part.source)
            )
    if chunks:
        yield chunks
