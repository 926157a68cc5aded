"""A row of data, which remembers where it came from."""

import re
import reprlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from rl4text.data.chats.reasoning import KEYS as REASONING_KEYS
from rl4text.errors import UsageError

CONTENT_KEYS = {"content", "tool_calls", "function_call", "function_calls", "refusal", *REASONING_KEYS}
"""A message has at least one of these."""


class Row(NamedTuple):
    values: dict[str, Any]
    line: int
    """The row's first line or, in a format without lines, its number. Both count from 1, and 0 means unknown."""
    origin: str
    """The text before `line` in an error message, such as "a.csv:" or "a.parquet, row "."""
    from_arrow: bool = False
    """Whether the row comes from Arrow, which gives all objects in a column the same keys."""
    doubt: str = ""
    """A message that says why the row may not be meant as a sample, and what to do."""

    @property
    def where(self) -> str:
        return f"{self.origin}{self.line or ''}"


def as_row(item: Any, line: int, origin: str) -> Row:
    """Makes a row from a dict, which is not copied, or from a bare prompt: a text or a list of messages."""
    if type(item) is dict:
        return Row(item, line, origin)
    if isinstance(item, str) or holds_messages(item):
        return Row({"prompt": item}, line, origin)
    raise UsageError(f'{origin}{line}: a row should be like {{"prompt": "..."}}, not {reprlib.repr(item)}.')


def is_chat(value: Any) -> bool:
    """Whether `value` is a list of messages that have roles, as a sample's are."""
    return holds_messages(value) and all("role" in message for message in value)


def holds_messages(value: Any) -> bool:
    """Whether `value` is a list of messages in any form that a row may have, which includes ShareGPT's."""
    return isinstance(value, list | tuple) and len(value) > 0 and all(map(_is_message, value))


def _is_message(value: Any) -> bool:
    if not (type(value) is dict or isinstance(value, Mapping)):  # The first test is much the faster.
        return False
    return not CONTENT_KEYS.isdisjoint(value) if "role" in value else "from" in value and "value" in value


def fold(name: object) -> str:
    """Normalises a name, so that `Ground Truth`, `groundTruth` and `ground_truth` are equal."""
    return re.sub(r"[\s_-]", "", str(name)).casefold()


def respell(names: Sequence[str], expected: Iterable[str]) -> list[str]:
    """Renames each of `names` to its `expected` spelling, unless the name occurs in several spellings."""
    known = dict.fromkeys(expected)
    wanted = {fold(name): name for name in reversed(known)}
    folded = [fold(name) for name in names]
    counts = Counter(folded)
    return [
        name if name in known or counts[key] > 1 else wanted.get(key, name)
        for name, key in zip(names, folded, strict=True)
    ]
