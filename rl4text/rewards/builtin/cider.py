"""CIDEr-D (Vedantam, Zitnick and Parikh, 2015): agreement with all the references on the words that are rare."""

import math
import statistics
from collections import Counter
from collections.abc import Sequence

from rl4text.errors import UsageError
from rl4text.rewards.builtin._checked import checked
from rl4text.rewards.builtin._ngrams import Ngram, count_ngrams, words
from rl4text.rewards.builtin._references import ReferenceMetric, references
from rl4text.support.settings import Count, Positive
from rl4text.types import Sample

Vector = dict[Ngram, float]


class Cider(ReferenceMetric):
    """From 0 to 10. `sigma` is the width, in words, of the penalty on a length unlike the reference's.

    `prepare` must see the data set first, since that says which words are rare.
    """

    @checked
    def __init__(self, *, max_order: Count = 4, sigma: Positive = 6.0) -> None:
        self._orders, self._sigma = range(1, max_order + 1), sigma
        self._documents = 0
        self._frequencies: Counter[Ngram] = Counter()

    def prepare(self, samples: Sequence[Sample]) -> None:
        super().prepare(samples)
        documents = [list(map(words, texts)) for texts in map(references, samples) if texts]
        self._documents, self._frequencies = len(documents), Counter()
        for texts in documents:
            self._frequencies.update({ngram for text in texts for n in self._orders for ngram in count_ngrams(text, n)})
        if samples:
            self._check_prepared()

    def _learns_from_data(self) -> bool:
        return True

    def _compare(self, text: str, truths: list[str]) -> float:
        self._check_prepared()
        candidate = words(text)
        vectors = self._vectors(candidate)
        return 10 * statistics.fmean(
            statistics.fmean(map(_clipped_cosine, vectors, self._vectors(reference)))
            * math.exp(-((len(candidate) - len(reference)) ** 2) / (2 * self._sigma**2))
            for reference in map(words, truths)
        )

    def _vectors(self, text: list[str]) -> list[Vector]:
        """The tf-idf weights of each order's n-grams."""
        return [
            {
                ngram: count * math.log(self._documents / max(1, self._frequencies[ngram]))
                for ngram, count in count_ngrams(text, n).items()
            }
            for n in self._orders
        ]

    def _check_prepared(self) -> None:
        if self._documents < 2:
            raise UsageError(
                f"cider weighs words by how rare they are in the data set, and has seen {self._documents} samples with "
                "references. It needs at least 2; from Python, pass them to its prepare(samples) first."
            )


def _clipped_cosine(candidate: Vector, reference: Vector) -> float:
    """The cosine, except that repeating a word more often than the reference does earns nothing."""
    norms = math.hypot(*candidate.values()) * math.hypot(*reference.values())
    shared = sum(min(candidate.get(ngram, 0), weight) * weight for ngram, weight in reference.items())
    return shared / norms if norms else 0.0
