"""Distinct-n (Li et al., 2016): how little a text, or a set of texts, repeats itself."""

from collections import Counter
from collections.abc import Sequence

from rl4text.rewards.base import SingleReward
from rl4text.rewards.builtin._checked import checked
from rl4text.rewards.builtin._ngrams import Ngram, count_ngrams, words
from rl4text.support.settings import Count
from rl4text.types import Completion


class Diversity(SingleReward):
    """Distinct runs of `n` words over all such runs, 0 to 1: within a completion, or across a whole corpus."""

    @checked
    def __init__(self, *, n: Count = 2) -> None:
        self._n = n

    def _score(self, completion: Completion) -> float:
        return self.corpus([completion])

    def corpus(self, completions: Sequence[Completion]) -> float:
        counts: Counter[Ngram] = Counter()
        for completion in completions:
            counts.update(count_ngrams(words(completion.text), self._n))
        return len(counts) / max(1, counts.total())
