"""Several rewards as one."""

import os
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from pydantic import model_validator

from rl4text.errors import UsageError
from rl4text.models.tokenizer import Vocabulary
from rl4text.rewards.asynchronous import AsyncReward
from rl4text.rewards.base import Options, Reward, as_scores, fits_float32, out_of_range
from rl4text.rewards.load import load_reward
from rl4text.support import event_loop
from rl4text.support.seeds import branch_seed
from rl4text.support.settings import Number, listed
from rl4text.support.values import as_text
from rl4text.types import Completion, Sample, Score


class RewardSettings(Options):
    """An entry of a config's `rewards` or `metrics`. An id, a function or a `Reward` alone is one too."""

    id: Any
    args: dict[str, Any] = {}
    name: str | None = None
    weight: Number = 1.0
    when: dict[str, Any] = {}
    factory: bool = False

    @model_validator(mode="before")
    @classmethod
    def _from_id(cls, value: Any) -> Any:
        return {"id": value} if isinstance(value, str | os.PathLike) or callable(value) else value

    def load(self) -> Reward:
        reward = load_reward(self.id, **self.args, **({"factory": True} if self.factory else {}))
        reward = reward.with_options(**{key: getattr(self, key) for key in Options.model_fields})
        if self.name is not None:
            reward.name = self.name
        return reward


@dataclass(frozen=True)
class Part:
    reward: Reward
    weight: float
    when: Mapping[str, Any]

    def applies(self, sample: Sample) -> bool:
        """Whether each column of `when` has one of the values asked for. Either side may be a list."""
        return all(_texts(wanted) & _texts(sample.meta.get(column)) for column, wanted in self.when.items())


class Mixture(Reward):
    """A weighted sum, with each part's value among the extras by its name, and its extras as `name/extra`.

    A part is a reward, a function, an id, or a dict with the keys of an entry under a config's `rewards`.
    One that does not apply (by `when`, or as it returns None) adds nothing. One that fails fails the total.
    """

    def __init__(self, parts: Sequence[Any]) -> None:
        self._parts: list[Part] = []
        for index, entry in enumerate(parts):
            settings = RewardSettings.parse(entry, "parts", index)
            reward = settings.load()
            if any(part.reward.name == reward.name for part in self._parts):
                if settings.name is not None:
                    raise UsageError(f"Two rewards are named {reward.name}.")
                reward.name = f"{reward.name}_{index + 1}"
            self._parts.append(Part(reward, settings.weight, settings.when))

    def __call__(self, completions: Sequence[Completion]) -> list[Score]:
        """Its `def` parts take turns on this thread, and then its async parts overlap."""

        async def score_async() -> list[list[Score]]:
            return await event_loop.together(*(reward._call_all(shown[part]) for part, reward in waiting.items()))

        views = [[self._shown_to(part, one) for one in completions] for part in range(len(self._parts))]
        shown = {part: own for part, view in enumerate(views) if (own := [one for one in view if one is not None])}
        rewards = {part: self._parts[part].reward for part in shown}
        loaded = {part: reward._load() for part, reward in rewards.items()}
        waiting: dict[int, Any] = {
            part: one for part, one in loaded.items() if type(one).__call__ is AsyncReward.__call__
        }
        results = {part: reward(shown[part]) for part, reward in rewards.items() if part not in waiting}
        if waiting:
            results.update(zip(waiting, event_loop.run(score_async(), here=True), strict=True))
        scores = {part: iter(as_scores(results[part], len(shown[part]), rewards[part])) for part in shown}
        by_part = [[None if one is None else next(scores[part]) for one in view] for part, view in enumerate(views)]
        return [self._total_of([own[row] for own in by_part]) for row in range(len(completions))]

    def prepare(self, samples: Sequence[Sample], *, others: Sequence[Sample] = (), check_when: bool = True) -> None:
        """Refuses a `when` that matches none of the samples, nor of the `others` that the run has."""
        for part in self._parts:
            own = [sample for sample in samples if part.applies(sample)] if part.when else samples
            if check_when and samples and not own and not any(map(part.applies, others)):
                raise UsageError(_why_none_applies(part, samples))
            part.reward.prepare(own)

    def per_token(self, completion: Completion) -> float:
        shaped = (part for part in self._parts if part.applies(completion.sample) and part.reward._has_per_token())
        return sum(part.weight * part.reward.per_token(completion) for part in shaped)

    def with_options(self, **options: Any) -> Self:
        """A copy in which every part has these options."""
        changed = super().with_options()
        changed._parts = [Part(part.reward.with_options(**options), part.weight, part.when) for part in self._parts]
        return changed

    def _total_of(self, scores: Sequence[Score | None]) -> Score:
        """From each part's score, or None where it was not asked."""
        return _total([(part, score) for part, score in zip(self._parts, scores, strict=True) if score is not None])

    def _shown_to(self, part: int, completion: Completion | None) -> Completion | None:
        """None if the part does not apply."""
        if completion is None or not self._parts[part].applies(completion.sample):
            return None
        return self._seeded_for(part, completion)

    def _seeded_for(self, part: int, completion: Completion) -> Completion:
        """With a seed of the part's own, so that no two parts draw the same numbers."""
        if completion.seed is None or len(self._parts) == 1:
            return completion
        return replace(completion, seed=branch_seed(completion.seed, part))

    def _load(self) -> Reward:
        for part in self._parts:
            part.reward._load()
        return self

    def _per_token(self, completion: Completion) -> Score:
        if type(self).per_token is not Mixture.per_token:
            return super()._per_token(completion)
        verdicts = [
            (part, part.reward._per_token(self._seeded_for(index, completion)))
            for index, part in enumerate(self._parts)
            if part.applies(completion.sample) and part.reward._has_per_token()
        ]
        return _total(verdicts) if verdicts else Score(0.0)

    def _learns_from_data(self) -> bool:
        return any(part.reward._learns_from_data() for part in self._parts)

    def _has_per_token(self) -> bool:
        return any(part.reward._has_per_token() for part in self._parts)

    def _bind(self, vocabulary: Vocabulary) -> None:
        for part in self._parts:
            part.reward._bind(vocabulary)


def _why_none_applies(part: Part, samples: Sequence[Sample]) -> str:
    for column, wanted in part.when.items():
        if not any(column in sample.meta for sample in samples):
            return f"The reward {part.reward.name} has `when` on {column}, which no sample has."
        found = set().union(*(_texts(sample.meta[column]) for sample in samples if column in sample.meta))
        if found.isdisjoint(_texts(wanted)):
            return (
                f"The reward {part.reward.name} would never be used: its `when` asks for {column}: {wanted!r}, and the "
                f"samples have only {reprlib.repr(sorted(found))}."
            )
    return f"The reward {part.reward.name} would never be used: no sample matches all of its `when`, {dict(part.when)}."


def _total(verdicts: Sequence[tuple[Part, Score]]) -> Score:
    extras: dict[str, Any] = {}
    for part, score in verdicts:
        extras[part.reward.name] = score.value
        extras.update({f"{part.reward.name}/{as_text(key)}": extra for key, extra in score.extras.items()})
    errors = [f"{part.reward.name}: {score.error}" for part, score in verdicts if score.error]
    terms = [part.weight * score.value for part, score in verdicts if score.value is not None]
    failed = any(score.error and score.value is None for _, score in verdicts)
    weights = {part.reward.name: part.weight for part, _ in verdicts}
    total = sum(terms) if terms and not failed else None
    if total is not None and not fits_float32(total):
        errors, total = [*errors, out_of_range("The weighted total is", total)], None
    return Score(total, extras=extras, error="\n".join(errors) or None, weights=weights)


def _texts(values: Any) -> set[str]:
    """As text, so that 1, 1.0 and "1" match whichever file they came from."""
    whole = (int(value) if isinstance(value, float) and value.is_integer() else value for value in listed(values))
    return {str(value).strip().lower() for value in whole}
