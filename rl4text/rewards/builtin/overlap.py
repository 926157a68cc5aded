"""Metrics of the words that a completion shares with its references, from the libraries that papers cite."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, Literal

from rl4text.errors import UsageError
from rl4text.rewards.base import Reward
from rl4text.rewards.builtin._checked import checked
from rl4text.rewards.builtin._references import ReferenceMetric
from rl4text.support.imports import require
from rl4text.support.settings import Count, NonNegative, Share, Whole
from rl4text.types import Completion


class _SacreBleuMetric(ReferenceMetric):
    """A completion scores sacreBLEU's figure over 100, so as to mix with other rewards. A corpus scores the figure."""

    def __init__(self, kind: str, **settings: Any) -> None:
        require("sacrebleu", "metrics")
        self._kind, self._settings = kind, settings

    def _compare(self, text: str, references: list[str]) -> float:
        return self._metric(sentence=True).sentence_score(text, references).score / 100

    def corpus(self, completions: Sequence[Completion]) -> float | None:
        rows = [completion for completion in completions if completion.sample.references]
        if not rows:
            return None
        streams = list(itertools.zip_longest(*(row.sample.references for row in rows)))
        return self._metric(sentence=False).corpus_score([row.text for row in rows], streams).score

    def _metric(self, *, sentence: bool) -> Any:
        return _sacrebleu(self._kind, **self._settings)

    def _load(self) -> Reward:
        self._metric(sentence=True)
        return self


class Bleu(_SacreBleuMetric):
    """BLEU: 0 to 1 for a completion, 0 to 100 for a corpus. `tokenize` names one of sacreBLEU's tokenizers."""

    @checked
    def __init__(self, *, lowercase: bool = False, tokenize: str = "13a", max_order: Count = 4) -> None:
        super().__init__("BLEU", lowercase=lowercase, tokenize=tokenize, max_ngram_order=max_order, force=True)
        from sacrebleu import BLEU

        if tokenize not in BLEU.TOKENIZERS:
            raise UsageError(f"tokenize should be one of {', '.join(BLEU.TOKENIZERS)}, not {tokenize!r}.")

    def _metric(self, *, sentence: bool) -> Any:
        # Without the effective order, any sentence of under four words scores 0.
        return _sacrebleu(self._kind, **self._settings, effective_order=sentence)


class Chrf(_SacreBleuMetric):
    """chrF: 0 to 1 for a completion, 0 to 100 for a corpus. `word_order=2` makes it chrF++."""

    @checked
    def __init__(
        self, *, lowercase: bool = False, char_order: Count = 6, word_order: Whole = 0, beta: Count = 2
    ) -> None:
        super().__init__("CHRF", lowercase=lowercase, char_order=char_order, word_order=word_order, beta=beta)


class Ter(_SacreBleuMetric):
    """1 minus the edits for each reference word. A corpus scores the usual edit rate in percent: lower is better."""

    @checked
    def __init__(self, *, lowercase: bool = True, normalized: bool = False, asian_support: bool = False) -> None:
        super().__init__("TER", case_sensitive=not lowercase, normalized=normalized, asian_support=asian_support)

    def _compare(self, text: str, references: list[str]) -> float:
        return 1 - super()._compare(text, references)


class Rouge(ReferenceMetric):
    """ROUGE's F-measure against the best reference, 0 to 1."""

    @checked
    def __init__(
        self,
        *,
        rouge_type: Literal["rouge1", "rouge2", "rouge3", "rouge4", "rougeL", "rougeLsum"] = "rougeL",
        use_stemmer: bool = False,
    ) -> None:
        require("rouge_score", "metrics")
        from rouge_score import rouge_scorer, tokenizers

        self._rouge_type = rouge_type
        self._scorer = rouge_scorer.RougeScorer([rouge_type], tokenizer=tokenizers.DefaultTokenizer(use_stemmer))

    def _compare(self, text: str, references: list[str]) -> dict[str, float]:
        best = self._scorer.score_multi(references, text)[self._rouge_type]
        return {"score": best.fmeasure, "precision": best.precision, "recall": best.recall}


class Meteor(ReferenceMetric):
    """NLTK's METEOR against the best reference, 0 to 1. It matches words, then stems, then WordNet's synonyms."""

    @checked
    def __init__(self, *, alpha: Share = 0.9, beta: NonNegative = 3.0, gamma: Share = 0.5) -> None:
        require("nltk", "metrics")
        self._settings = {"alpha": alpha, "beta": beta, "gamma": gamma}
        self._load()

    def _compare(self, text: str, references: list[str]) -> float:
        from nltk.tokenize import wordpunct_tokenize as words
        from nltk.translate.meteor_score import meteor_score

        return meteor_score(list(map(words, references)), words(text), wordnet=_wordnet(), **self._settings)

    def _load(self) -> Reward:
        _wordnet()
        return self


@functools.cache
def _sacrebleu(kind: str, **settings: Any) -> Any:
    """Kept apart from the reward, as some of its tokenizers do not pickle."""
    import sacrebleu

    return getattr(sacrebleu, kind)(**settings)


def _wordnet() -> Any:
    from nltk.corpus import wordnet

    try:
        wordnet.ensure_loaded()
    except LookupError:
        raise UsageError("meteor needs NLTK's copy of WordNet. Run: python -m nltk.downloader wordnet") from None
    return wordnet
