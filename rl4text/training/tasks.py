"""Which prompt comes next, and which groups are worth training on."""

import bisect
import copy
import itertools
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from rl4text.algorithms.advantages import varies
from rl4text.data.encoding.prompts import EncodedPrompt
from rl4text.data.encoding.stored import StoredEncoder
from rl4text.envs.turns import Task
from rl4text.errors import suggestion
from rl4text.models.rollouts import Rollouts
from rl4text.support.seeds import derive_seed
from rl4text.support.settings import SettingError
from rl4text.training.decks import Deck
from rl4text.training.summary import as_number
from rl4text.types import Sample

_GOLDEN = (5**0.5 - 1) / 2
"""Its multiples, less their whole parts, are spread evenly over any stretch."""


@dataclass
class Tasks:
    """Deals samples from decks, each by its share. Without any, the environment draws each from its task's seed."""

    seed: int
    purpose: str = "train"
    decks: Sequence[Deck] = ()
    encode: Callable[[Sample], EncodedPrompt] | None = None
    filter_metric: str | None = None
    drawn: int = 0
    stored: StoredEncoder | None = None
    """For an algorithm that learns from the samples' own answers."""
    _dealt: Counter[int] = field(default_factory=Counter)
    """From each deck but the first, which has the rest of `drawn`."""
    _again: deque[list[int]] = field(default_factory=deque)
    """The seed, deck and place of each task that was in flight when the run stopped."""
    _has_seen_metric: bool = False
    """From then on, an iteration without it is no misspelling: its prompts may all be those of another reward."""

    @property
    def n_samples(self) -> int:
        return sum(len(deck.samples) for deck in self.decks)

    def next(self) -> Task:
        if self._again:
            return self._task(*self._again.popleft())
        count, self.drawn = self.drawn, self.drawn + 1
        seed = derive_seed(self.seed, self.purpose, count)
        if not self.decks or self.encode is None:
            return Task(seed)
        bounds = list(itertools.accumulate(deck.weight for deck in self.decks))
        if number := bisect.bisect(bounds, count * _GOLDEN % 1 * bounds[-1]):
            count, self._dealt[number] = self._dealt[number], self._dealt[number] + 1
        else:
            count -= self._dealt.total()
        place = self.decks[number].place(count, derive_seed(self.seed, "deck", number) if number else self.seed)
        return self._task(seed, number, place)

    def _task(self, seed: int, number: int | None = None, place: int = 0) -> Task:
        if number is None or self.encode is None:
            return Task(seed)
        sample = self.decks[number].samples[place]
        return Task(seed, sample, self.encode(sample).ids, (number, place))

    def observe(self, tasks: Sequence[Task], groups: Rollouts) -> Tensor:
        """Sees how tasks turned out. Returns B: whether the row's group is kept, or is to be replaced by another.

        With DAPO's filter, it is kept if the metric differs among its scored completions.
        """
        returns_B = groups.return_B
        by_task = (column_B.view(len(tasks), -1) for column_B in (returns_B, groups.scored_B))
        for task, returns_G, scored_G in zip(tasks, *by_task, strict=True):
            if task.origin and (curriculum := self.decks[task.origin[0]].curriculum):
                curriculum.observe(task.origin[1], returns_G[scored_G].tolist())
        if not (metric := self.filter_metric):
            return torch.ones(len(groups), dtype=torch.bool)
        values_B = returns_B if metric == "reward" else _extra(groups, metric)
        known_B = groups.scored_B & ~values_B.isnan()
        known_groups = groups.group_B[known_B]
        return torch.isin(groups.group_B, known_groups[varies(values_B[known_B], known_groups)])

    def check_metric(self, sampled: Rollouts) -> None:
        """Refuses a filter's metric that no reward has given yet, by the end of an iteration's last round."""
        if not (metric := self.filter_metric) or metric == "reward" or self._has_seen_metric:
            return
        self._has_seen_metric = not _extra(sampled, metric).isnan().all()
        if sampled.scored_B.any() and not self._has_seen_metric:
            names = dict.fromkeys(["reward", *(name for score in sampled.scores for name in score.extras)])
            problem = f"{metric} is not among the numbers that the rewards give. {suggestion(metric, names)}"
            raise SettingError(["algorithm", "filter_metric"], f"{{key}} {problem}")

    def state(self, in_flight: Sequence[Task] = ()) -> dict[str, Any]:
        """Returns JSON for a checkpoint. The tasks `in_flight` are not trained on yet, and will be dealt again."""
        again = [[task.seed, *(task.origin or ())] for task in in_flight] + list(self._again)
        return {
            "seed": self.seed,
            "drawn": self.drawn,
            "dealt": [self._dealt[n] for n in range(1, len(self.decks))],
            "curricula": [deck.learned() for deck in self.decks],
            **({"seen_metric": self.filter_metric} if self._has_seen_metric else {}),
            **({"in_flight": again} if again else {}),
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        self.seed, self.drawn = state["seed"], state["drawn"]
        has_same_decks = len(state.get("curricula", ())) == len(self.decks)  # A source's new weight makes more.
        self._again = deque(state.get("in_flight", ()) if has_same_decks else ())
        self._has_seen_metric = "seen_metric" in state and state["seen_metric"] == self.filter_metric
        self._dealt = Counter(dict(enumerate(state.get("dealt", ()), 1)))
        for deck, learned in zip(self.decks, state.get("curricula", ()), strict=False):
            if deck.curriculum is not None and learned is not None:
                deck.curriculum.state = copy.deepcopy(learned)


def _extra(rollouts: Rollouts, metric: str) -> Tensor:
    """NaN in the rows that lack it. In a mixture, `accuracy` stands for any part's, and `math/accuracy` for one."""

    def value(extras: dict[str, object]) -> float | None:
        name = metric if metric in extras else next((name for name in extras if name.endswith(f"/{metric}")), "")
        return as_number(extras.get(name))

    values = [value(dict(score.extras)) for score in rollouts.scores]
    return torch.tensor([torch.nan if value is None else value for value in values], dtype=torch.float64)
