"""The few completions that a report shows, chosen in one pass and in bounded memory."""

import heapq
from collections import deque
from dataclasses import dataclass, field
from typing import Self

from rl4text.experiment.report.excerpts import ShownMessage, agents_conversations, conversation, excerpt
from rl4text.experiment.report.files import Row, total_reward

KEPT = 200
"""Completions in each list."""
WATCHED_PROMPTS = 1000
"""How many of a run's first prompts are watched for coming up again."""
PER_SIDE = 3
"""Completions shown before, and after, for one prompt."""


@dataclass
class Example:
    """A dumped completion, cut down for showing."""

    step: int
    prompt: str
    output: str
    truth: str
    score: float | None
    error: str
    length: int | None
    finished: bool
    extras: dict[str, float | str]
    prompt_messages: list[ShownMessage]
    episode_messages: list[ShownMessage]
    conversations: list[list[ShownMessage]]
    conversations_left_out: int
    result: str

    @classmethod
    def of(cls, step: int, row: Row) -> Self:
        extras = [(name, value) for name, value in (row.get("extras") or {}).items() if value is not None]
        conversations, left_out = agents_conversations(row)
        prompt_messages, episode_messages = ([], []) if conversations else conversation(row)
        return cls(
            step=step,
            prompt=excerpt(row.get("input"), 600),
            output=excerpt(row.get("output"), 2000),
            truth=excerpt(row.get("gts"), 400),
            score=total_reward(row),
            error=excerpt(row.get("error"), 1200),
            length=row.get("length"),
            finished=row.get("finished") is not False,
            extras={name: value if isinstance(value, float) else excerpt(value, 80) for name, value in extras[:12]},
            prompt_messages=prompt_messages,
            episode_messages=episode_messages,
            conversations=conversations,
            conversations_left_out=left_out,
            result=excerpt(row.get("result"), 400),
        )


class Extremes:
    """The completions with the highest scores, or with the lowest where `sign` is -1. Later ones win ties."""

    def __init__(self, sign: int) -> None:
        self._sign = sign
        self._seen = 0
        self._heap: list[tuple[float, int, Example]] = []

    def add(self, example: Example, score: float) -> None:
        self._seen += 1
        push = heapq.heappush if len(self._heap) < KEPT else heapq.heappushpop
        push(self._heap, (self._sign * score, self._seen, example))

    def examples(self) -> list[Example]:
        return [example for *_, example in sorted(self._heap, reverse=True)]


@dataclass
class Pair:
    """A prompt's completions at the first step that had it, and at the last."""

    before: list[Example]
    after: list[Example] = field(default_factory=list)

    def add(self, example: Example) -> None:
        if self.after and self.after[0].step != example.step:
            self.after = []
        side = self.before if self.before[0].step == example.step else self.after
        if len(side) < PER_SIDE:
            side.append(example)


class Examples:
    """What is worth showing from one folder of dumps."""

    def __init__(self) -> None:
        self.count = 0
        self.failures = 0
        self.best = Extremes(+1)
        self.worst = Extremes(-1)
        self.failed: deque[Example] = deque(maxlen=KEPT)
        self._pairs: dict[int, Pair] = {}

    def add(self, step: int, row: Row) -> None:
        example = Example.of(step, row)
        self.count += 1
        if example.error:
            self.failures += 1
            self.failed.appendleft(example)
        elif example.score is not None:
            self.best.add(example, example.score)
            self.worst.add(example, example.score)

        # Long prompts may differ only in the part that an excerpt leaves out, and a game's only in their secret.
        prompt = hash((str(row.get("input")), str(row.get("gts"))))
        if prompt in self._pairs:
            self._pairs[prompt].add(example)
        elif len(self._pairs) < WATCHED_PROMPTS:
            self._pairs[prompt] = Pair([example])

    def pairs(self) -> list[Pair]:
        """The prompts that came up at two steps, those furthest apart first."""
        pairs = [pair for pair in self._pairs.values() if pair.after]
        return sorted(pairs, key=lambda pair: pair.before[0].step - pair.after[0].step)
