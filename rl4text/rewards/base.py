"""What every reward is."""

import copy
import math
import numbers
import os
import re
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np

from rl4text.errors import UsageError
from rl4text.models.tokenizer import Vocabulary
from rl4text.support.seeds import branch_seed, seeded
from rl4text.support.settings import Count, Number, Positive, Section
from rl4text.support.values import as_text
from rl4text.types import Completion, Sample, Score
from rl4text.workers import pickling
from rl4text.workers.jobs import Failure, attempt

Scope = Literal["completion", "group", "iteration", "auto"]

_FLOAT32_MAX = float(np.finfo(np.float32).max)


class Options(Section):
    """How a reward is run, as opposed to what it computes. `Reward` explains each."""

    scope: Scope | None = None
    timeout: Positive | None = None
    on_failure: Number | None = None
    concurrency: Count | None = None


def _torchrun(variable: str) -> int:
    value = os.environ.get(variable, "")
    return int(value) if value.isdecimal() and "LOCAL_RANK" in os.environ else 0


@dataclass
class Progress:
    """How far training has come, for rewards that change over a run."""

    step: int = 0
    """Iterations finished."""
    max_steps: int = 0
    """Iterations in all: 0 where that is not known."""
    steps_per_epoch: float = 0
    """Iterations in one pass over the data: 0 where that is not known."""
    rank: int = _torchrun("RANK")
    local_rank: int = _torchrun("LOCAL_RANK")


progress = Progress()
"""The trainer's. A reward's call has its own copy."""


class Reward:
    """Scores completions. A subclass defines `__call__`, and must pickle: `LazyReward` holds what does not."""

    scope: Scope = "completion"
    """What one call must see: any batch, one prompt's completions, or the whole iteration.
    `auto` is `group` under the group algorithms, and `completion` elsewhere."""
    batch_size: int = 16
    """The most completions in one call, where the scope is `completion`."""
    timeout: float | None = None
    """Seconds for one call in a worker. None takes the pool's."""
    on_failure: float | None = None
    """The value of a completion on which the reward fails. None leaves it out of training."""
    concurrency: int = 32
    """For an async reward, the most calls in flight over all workers."""
    needs_ground_truth: bool = False
    """Whether `prepare` refuses a data set in which no sample has one."""

    def __call__(self, completions: Sequence[Completion]) -> list[Score]:
        """A score for each completion, in order."""
        raise NotImplementedError(f"{type(self).__name__} must define __call__(self, completions).")

    def prepare(self, samples: Sequence[Sample]) -> None:
        """Sees the whole data set, before training and before this reward is sent to any worker."""
        if self.needs_ground_truth and samples and all(sample.ground_truth is None for sample in samples):
            raise UsageError(
                f"The reward {self.name} needs a ground truth, and no sample has one. "
                "Name its column with data.ground_truth."
            )

    def _learns_from_data(self) -> bool:
        """Whether its scores may depend on what `prepare` saw. Most built-in rewards only check the samples."""
        return not type(self).prepare.__module__.startswith("rl4text.")

    def corpus(self, completions: Sequence[Completion]) -> float | Mapping[str, float] | None:
        """An evaluation's figure (or a dict with `score` and extras), where that is not the mean of the scores."""
        return None

    def per_token(self, completion: Completion) -> float:
        """A reward for the newest token of the completion so far. The score is added to the last one."""
        return 0.0

    @property
    def name(self) -> str:
        """What metrics and messages call this reward."""
        return vars(self).get("name") or re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", type(self).__name__).lower()

    @name.setter
    def name(self, name: str) -> None:
        vars(self)["name"] = name

    def with_options(self, **options: Any) -> Self:
        """A copy with another `scope`, `timeout`, `on_failure` or `concurrency`."""
        changed = copy.copy(self)
        vars(changed).update(Options.parse(options).model_dump(exclude_none=True))
        return changed

    def _load(self) -> "Reward":
        """Does any slow set-up, outside every deadline, and returns the reward that does the work."""
        return self

    def _per_token(self, completion: Completion) -> Score:
        """What `per_token` pays, or why it failed."""
        with seeded(branch_seed(completion.seed, f"token {len(completion.token_ids)}")):
            paid = attempt(lambda: float(self.per_token(completion)))
        if isinstance(paid, Failure):
            return failed(paid.message, self.on_failure)
        return Score(paid) if fits_float32(paid) else failed(out_of_range("per_token returned", paid), self.on_failure)

    def _has_per_token(self) -> bool:
        return type(self).per_token is not Reward.per_token

    def _bind(self, vocabulary: Vocabulary) -> None:
        """An environment offers its tokenizer. A reward that keeps it is pickled with it."""

    def __copy__(self) -> Self:
        duplicate = object.__new__(type(self))
        vars(duplicate).update(vars(self))
        return duplicate

    def __getstate__(self) -> dict[str, Any]:
        pickling.check(self, type(self).__name__)
        return vars(self)


class SingleReward(Reward):
    """A reward that scores each completion by itself, so that a deadline or a crash concerns that one alone."""

    batch_size = 1

    def _score(self, completion: Completion) -> Any:
        """Anything that `as_score` takes."""
        raise NotImplementedError

    def __call__(self, completions: Sequence[Completion]) -> list[Score]:
        return [as_score(self._score(completion), self) for completion in completions]


def fits_float32(value: float) -> bool:
    """Whether training can hold it. NaN does not."""
    return abs(value) <= _FLOAT32_MAX


def out_of_range(subject: str, value: float) -> str:
    """The error for a value that does not fit."""
    hint = ", and training cannot hold a score beyond ±3.4e38" if abs(value) < math.inf else ""
    return f"{subject} {as_text(value)}{hint}"


def failed(error: str, on_failure: float | None, extras: Mapping[str, Any] | None = None) -> Score:
    """The score of a completion on which a reward failed."""
    if on_failure is not None and not fits_float32(on_failure):
        error, on_failure = f"{error}\n{out_of_range('Its on_failure is', on_failure)}", None
    return Score(on_failure, extras=extras or {}, error=error)


def seed_of(completions: Sequence[Completion]) -> int | None:
    """What a call on these completions is seeded with."""
    return completions[0].seed if completions else None


def as_score(result: Any, reward: Reward) -> Score:
    """A `Score` from a number, a bool, None, or a dict with `score` and extras."""
    if type(result) is float or result is None:
        return Score(result)
    if isinstance(result, Score):
        if type(result.value) is float:
            return result
        return Score(_as_value(result.value, reward), extras=result.extras, error=result.error)
    if isinstance(result, Mapping) and "score" in result:
        extras = {as_text(key): value for key, value in result.items() if key != "score"}
        return Score(_as_value(result["score"], reward), extras=extras)
    return Score(_as_value(result, reward))


def as_scores(results: Any, count: int, reward: Reward) -> list[Score]:
    """The `count` scores that a call on as many completions must return."""
    if type(results) is not list and (isinstance(results, str | bytes | Mapping) or not np.iterable(results)):
        raise TypeError(f"{reward.name} returned {reprlib.repr(results)}, not a list with a score for each completion.")
    scores = [as_score(result, reward) for result in results]
    if len(scores) != count:
        raise ValueError(f"{reward.name} returned {len(scores)} scores for {count} completions.")
    return scores


def _as_value(value: Any, reward: Reward) -> float | None:
    if value is None:
        return None
    if isinstance(value, numbers.Real) or (hasattr(value, "__float__") and not isinstance(value, str | bytes)):
        try:
            return float(value)
        except OverflowError:
            return -math.inf if value < 0 else math.inf
    raise TypeError(
        f"{reward.name} returned {reprlib.repr(value)}, not a number, a bool, None or a dict with the key 'score'."
    )
