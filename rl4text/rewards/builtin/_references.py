"""The base of the metrics that compare a completion with its sample's references."""

from typing import Any

from rl4text.rewards.base import SingleReward
from rl4text.types import Completion


class ReferenceMetric(SingleReward):
    """It does not apply to a sample with no reference."""

    needs_ground_truth = True

    def _compare(self, text: str, references: list[str]) -> Any:
        """Anything that `as_score` takes."""
        raise NotImplementedError

    def _score(self, completion: Completion) -> Any:
        references = completion.sample.references
        return self._compare(completion.text, references) if references else None
