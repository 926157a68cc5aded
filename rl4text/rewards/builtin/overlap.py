"""Metrics of the words that a completion shares with its references, from the libraries that papers cite."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, Literal

import regex

from rl4text.errors import UsageError
from rl4text.rewards.base import Reward
from rl4text.rewards.builtin._checked import checked
from rl4text.rewards.builtin._ngrams import words
from rl4text.rewards.builtin._references import ReferenceMetric, references, refuse_if_most, some_references
from rl4text.rewards.builtin._scripts import UNSPACED, is_mostly
from rl4text.rewards.builtin._thinking import reply
from rl4text.support.imports import require
from rl4text.support.settings import Count, NonNegative, Share, Whole
from rl4text.types import Completion, Sample

_ROUGE_WORD = regex.compile(r"[\p{L}\p{M}\p{Nd}]+")
_WORD_OR_PUNCTUATION = regex.compile(r"\w+|[^\w\s]+")
_NO_SPACES = regex.compile(rf"{UNSPACED}{{8}}")
_BLEU_BLIND_SPOTS = {
    **dict.fromkeys(["13a", "intl", "none"], UNSPACED),
    "zh": rf"(?!\p{{Han}}){UNSPACED}",
}
"""For a tokenizer, the scripts in which it finds no words."""


class _SacreBleuMetric(ReferenceMetric):
    """A completion scores sacreBLEU's figure over 100, so as to mix with other rewards. A corpus scores the figure."""

    def __init__(self, kind: str, **settings: Any) -> None:
        require("sacrebleu", "metrics")
        self._kind, self._settings = kind, settings

    def _refuse_unsegmented(self, samples: Sequence[Sample], script: str, remedy: str) -> None:
        """References whose words have been parted with spaces pass."""
        refuse_if_most(
            some_references(samples),
            lambda text: is_mostly(script, text) and (_NO_SPACES.search(text) or " " not in text.strip()),
            f"The reward {self.name} splits words at spaces, so it would count an unspaced sentence as one word.",
            remedy,
        )

    def _compare(self, text: str, truths: list[str]) -> float:
        return self._metric(sentence=True).sentence_score(text, truths).score / 100

    def corpus(self, completions: Sequence[Completion]) -> float | None:
        rows = [(reply(c), truths) for c in completions if (truths := references(c.sample))]
        if not rows:
            return None
        streams = list(itertools.zip_longest(*(truths for _, truths in rows)))
        return self._metric(sentence=False).corpus_score([text for text, _ in rows], streams).score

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

    def prepare(self, samples: Sequence[Sample]) -> None:
        super().prepare(samples)
        tokenize = self._settings["tokenize"]
        if tokenize in _BLEU_BLIND_SPOTS:
            remedy = "Set its tokenize to zh for Chinese, ja-mecab for Japanese, or char for any script."
            self._refuse_unsegmented(samples, _BLEU_BLIND_SPOTS[tokenize], remedy)
        try:
            self._load()
        except (ImportError, RuntimeError) as error:
            raise UsageError(f"bleu cannot use tokenize: {tokenize}. {' '.join(str(error).split())}") from None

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

    def prepare(self, samples: Sequence[Sample]) -> None:
        super().prepare(samples)
        splits_chinese = self._settings["normalized"] and self._settings["asian_support"]
        remedy = "For Chinese, set both its normalized and asian_support to true. For other scripts, use chrf."
        self._refuse_unsegmented(samples, _BLEU_BLIND_SPOTS["zh"] if splits_chinese else UNSPACED, remedy)

    def _compare(self, text: str, truths: list[str]) -> float:
        return 1 - super()._compare(text, truths) if text.strip() else 0.0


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
        from rouge_score import rouge_scorer

        self._rouge_type = rouge_type
        self._scorer = rouge_scorer.RougeScorer([rouge_type], tokenizer=_RougeTokenizer(use_stemmer))

    def _compare(self, text: str, truths: list[str]) -> dict[str, float]:
        best = self._scorer.score_multi(truths, text)[self._rouge_type]
        return {"score": best.fmeasure, "precision": best.precision, "recall": best.recall}


class _RougeTokenizer:
    """Gives `rouge-score`'s own tokens for ASCII text. Theirs drops every other letter."""

    def __init__(self, use_stemmer: bool) -> None:
        from nltk.stem.porter import PorterStemmer

        self._stemmer = PorterStemmer() if use_stemmer else None

    def tokenize(self, text: str) -> list[str]:
        tokens = words(text, _ROUGE_WORD)
        if self._stemmer is None:
            return tokens
        return [self._stemmer.stem(token) if len(token) > 3 else token for token in tokens]


class Meteor(ReferenceMetric):
    """NLTK's METEOR against the best reference, 0 to 1. It matches words, then stems, then WordNet's synonyms."""

    @checked
    def __init__(self, *, alpha: Share = 0.9, beta: NonNegative = 3.0, gamma: Share = 0.5) -> None:
        require("nltk", "metrics")
        self._settings = {"alpha": alpha, "beta": beta, "gamma": gamma}
        self._load()

    def _compare(self, text: str, truths: list[str]) -> float:
        from nltk.translate.meteor_score import meteor_score

        candidate, *tokenized = (words(one, _WORD_OR_PUNCTUATION) for one in (text, *truths))
        return meteor_score(tokenized, candidate, wordnet=_wordnet(), **self._settings)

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
