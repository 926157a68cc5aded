"""Scoring a file of completions of any length, a chunk at a time."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rl4text.data.chats.by_default import ShownAsChat
from rl4text.data.sources.cells import from_table, spelt_out, without_padding
from rl4text.data.sources.files import is_table, read_rows
from rl4text.data.sources.rows import Row, is_chat
from rl4text.errors import UsageError
from rl4text.rewards.pool import RewardPool
from rl4text.types import Completion, Sample, Score

CHUNK = 2048
_OWN = ("input", "output", "gts")


def score_file(path: str, pool: RewardPool) -> Iterator[tuple[Completion, Score]]:
    """In the file's order. For a reward of that scope, neighbours with one `input` are a group, and with one `step`
    an iteration."""
    completions = _read(path)
    first = list(itertools.islice(completions, CHUNK))
    # A pipe can be read only once, so its first rows stand for it.
    pool.prepare([completion.sample for completion in first] if path == "-" or len(first) < CHUNK else _Samples(path))
    with pool:
        for chunk in _chunks(itertools.chain(first, completions), pool._own_scorer().traits.scope):
            yield from zip(chunk, pool(chunk), strict=True)


def _read(path: str) -> Iterator[Completion]:
    rows = read_rows(path, expected=("output", "input", "gts"))
    return map(_completion, map(_with_types, rows) if is_table(path) else rows)


def _with_types(row: Row) -> Row:
    """A table's row, with the values that JSON Lines would have in the columns that we read."""
    values = row.values
    for name in values.keys() & {"input", "gts", "messages", "plain_output", "episode_text", "id"}:
        values[name] = from_table(values[name], row) or None
    for name in values.keys() & {"meta", "state"}:
        values[name] = found if isinstance(found := spelt_out(values[name]), dict) else values[name]
    if "finished" in values:
        values["finished"] = values["finished"].strip().lower() != "false"
    return row


def _completion(row: Row) -> Completion:
    values = row.values
    for name in values.keys() & {"input", "gts", "messages"}:
        values[name] = without_padding(values[name], row) if is_chat(values[name]) else values[name]
    prompt, text = "" if values.get("input") is None else values["input"], values.get("output")
    if not isinstance(text, str):
        found = f"{text!r} there" if "output" in values else f"only {', '.join(values)}"
        raise UsageError(f"{row.where}: a row needs the completion's text as `output`, and this has {found}.")
    messages = values["messages"] if is_chat(values.get("messages")) else ()
    if values.get("text_prompt") in (True, "True", "true"):  # Our own dump of a text that was shown as a chat.
        prompt = ShownAsChat(str(prompt))
    elif messages and messages[-1].get("content") == text:  # Our own dump of a chat.
        prompt = messages[:-1]
    meta = {name: value for name, value in values.items() if name not in _OWN}
    if isinstance(meta.get("meta"), dict):  # Our own dump of the sample's columns.
        meta |= meta.pop("meta")
    own_id = row.line if values.get("id") is None else values["id"]
    sample = Sample(
        prompt if is_chat(prompt) or isinstance(prompt, str) else str(prompt), values.get("gts"), meta=meta, id=own_id
    )
    state = values["state"] if isinstance(values.get("state"), dict) else {}
    finished, plain = values.get("finished") is not False, values.get("plain_output")
    return Completion(
        sample,
        text,
        finished=finished,
        messages=messages,
        state=state,
        plain_text=plain,
        episode_text=values.get("episode_text"),
        result=values.get("result"),
        reasoning_starts=starts if isinstance(starts := values.get("reasoning_starts"), list) else None,
    )


def _chunks(completions: Iterable[Completion], scope: str) -> Iterator[list[Completion]]:
    """No chunk ends inside a scope."""
    chunk: list[Completion] = []
    for completion in completions:
        if chunk:
            now, before = completion.sample, chunk[-1].sample
            full = len(chunk) >= CHUNK and (scope != "group" or now.prompt != before.prompt)
            if now.meta.get("step") != before.meta.get("step") if scope == "iteration" else full:
                yield chunk
                chunk = []
        chunk.append(completion)
    yield chunk


class _Samples(Sequence[Sample]):
    """A file's samples, read again each time that they are wanted."""

    def __init__(self, path: str) -> None:
        self.path = path

    def __iter__(self) -> Iterator[Sample]:
        return (completion.sample for completion in _read(self.path))

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, index: Any) -> Any:
        return list(self)[index]
