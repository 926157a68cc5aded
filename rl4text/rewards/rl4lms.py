"""RL4LMs' two reward classes, and the adapters that run their subclasses."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rl4text.models.tokenizer import Vocabulary
from rl4text.rewards.base import Reward, Scope, SingleReward, as_score, as_scores
from rl4text.rewards.conventions import plain_text
from rl4text.types import Completion, Sample, Score


@dataclass
class Observation:
    """An episode so far."""

    prompt_or_input_text: str
    context_text: str
    """What the model has written, without special tokens."""
    target_or_reference_texts: list[str]
    action_history: list[str]
    """The model's tokens, spelt as in the tokenizer's vocabulary. Its words, where there is no tokenizer."""
    meta_info: Mapping[str, Any]


class RewardFunction(ABC):
    """A reward for each token. The call with `done` gives the episode's score."""

    @abstractmethod
    def __call__(
        self, observation: Observation, action: int, next_observation: Observation, done: bool, meta_info: Any = None, /
    ) -> float: ...


class BatchedRewardFunction(ABC):
    """A score for each finished episode."""

    @abstractmethod
    def __call__(
        self,
        prompt_texts: list[str],
        gen_texts: list[str],
        ref_texts: list[list[str]],
        dones: list[bool],
        meta_infos: Any = None,
        /,
    ) -> Sequence[float]: ...


class PerTokenAdapter(SingleReward):
    """Runs a `RewardFunction`."""

    def __init__(self, function: RewardFunction) -> None:
        self._function = function
        self._vocabulary: Vocabulary | None = None

    def _score(self, completion: Completion) -> Any:
        return self._step(completion, done=True)

    def per_token(self, completion: Completion) -> float:
        return 0.0 if completion.done else as_score(self._step(completion, done=False), self).value or 0.0

    def _bind(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary

    def _step(self, completion: Completion, done: bool) -> Any:
        sample, ids, text = completion.sample, list(completion.token_ids), plain_text(completion)
        if self._vocabulary is not None and ids:
            tokens = [self._vocabulary.token(id) for id in ids]
            earlier = self._vocabulary.decode(ids[:-1], skip_special=True)
        else:
            tokens = text.split()
            earlier = " ".join(tokens[:-1])
        before, after = _observe(sample, earlier, tokens[:-1]), _observe(sample, text, tokens)
        return self._function(before, int(ids[-1]) if ids else -1, after, done, sample.meta)


def _observe(sample: Sample, text: str, tokens: list[str]) -> Observation:
    return Observation(sample.prompt_text, text, sample.references, tokens, sample.meta)


class BatchedAdapter(Reward):
    """Runs a `BatchedRewardFunction`."""

    scope: Scope = "auto"

    def __init__(self, function: BatchedRewardFunction) -> None:
        self._function = function

    def __call__(self, completions: Sequence[Completion]) -> list[Score]:
        if not completions:
            return []
        samples = [completion.sample for completion in completions]
        results = self._function(
            [sample.prompt_text for sample in samples],
            [plain_text(completion) for completion in completions],
            [sample.references for sample in samples],
            [True] * len(samples),
            [sample.meta for sample in samples],
        )
        return as_scores(results, len(samples), self)


ADAPTERS: dict[type, Any] = {RewardFunction: PerTokenAdapter, BatchedRewardFunction: BatchedAdapter}
