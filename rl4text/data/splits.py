"""Keeps the prompts of training and evaluation apart, within a run and across the stages of a chain of runs.

Samples are compared by 64-bit hashes, so a run can store what it trained on, and a later stage can avoid it.
"""

import functools
import hashlib
import json
import logging
import os
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np

from rl4text.data.encoding.images import digest
from rl4text.data.samples.prompt_template import placeholders
from rl4text.data.settings import DataSettings
from rl4text.data.sources.named import all_sources
from rl4text.errors import UsageError
from rl4text.support.settings import SettingError
from rl4text.types import Sample, content_text

logger = logging.getLogger(__name__)

NO_HASHES = np.zeros(0, "<u8")
ALLOW = "or to evaluate on prompts that are trained on, set eval.allow_trained."


def prompt_key(sample: Sample) -> Hashable:
    """Returns a key that is equal for samples which show the model exactly the same."""
    prompt = sample.prompt
    shown = prompt if isinstance(prompt, str) else (json.dumps(prompt, sort_keys=True, default=repr),)
    return (shown, digest(sample.images)) if sample.images else shown


@dataclass
class Split:
    train: list[Sample]
    eval: dict[str, list[Sample]]
    trained: np.ndarray
    """The hashes of all that this stage and the earlier ones train on."""


class Splitter:
    """Splits the samples of one config. `sources` identifies the content of `data.train`'s sources, if it has any."""

    def __init__(
        self, settings: DataSettings, train: list[Sample], eval: Mapping[str, list[Sample]], sources: str | None
    ) -> None:
        self.settings, self.samples, self.eval = settings, train, eval
        self._columns = sorted(set(placeholders(settings.prompt)))
        self._own_columns = {
            one.name: sorted(set(placeholders(one.settings.prompt))) for one in all_sources(settings)[::-1]
        }
        evaluated = [sample for samples in eval.values() for sample in samples]
        # Where a few prompts serve for all, as in a game, the other columns make the task. It may even have none.
        for identify in self._question, self._row, self._episode:
            self._identify = identify
            self._hashes = self.hashes(train)
            if not _are_alike(self._hashes, self.hashes(evaluated), few=identify == self._question):
                break
        # A later stage may word the same rows otherwise, by `data.map`. It then knows them by their place.
        self._places = _hashed(f"{sources} {sample.id}" for sample in train) if sources else self._hashes

    def split(self, earlier: np.ndarray, *, allow_trained: bool = False) -> Split:
        """Holds out nothing that has a hash among `earlier`, which are those that the model was trained on."""
        if self.settings.eval_size is not None:
            is_trained = ~self._held_out(self.settings.eval_size, NO_HASHES if allow_trained else earlier)
            eval = {"held_out": _where(self.samples, ~is_trained)}
        elif allow_trained:
            is_trained, eval = np.ones(len(self.samples), bool), dict(self.eval)
        else:
            eval = {name: self._unseen(samples, name, earlier) for name, samples in self.eval.items()}
            is_trained = ~np.isin(self._hashes, self.hashes([each for samples in eval.values() for each in samples]))
            if n_left_out := int((~is_trained).sum()):
                message = "%d of the %d samples of data.train have a prompt of data.eval, and are left out of training."
                logger.warning(message, n_left_out, len(is_trained))
        train = _where(self.samples, is_trained)
        return Split(train, eval, np.union1d(earlier, self.trained_hashes(train)))

    def hashes(self, samples: Sequence[Sample]) -> np.ndarray:
        return _hashed(map(self._identify, samples))

    def trained_hashes(self, train: Sequence[Sample]) -> np.ndarray:
        """Returns all the hashes by which a later stage knows these samples of `data.train` again."""
        wanted = set(map(id, train))
        mask = np.fromiter((id(sample) in wanted for sample in self.samples), bool, len(self.samples))
        return np.concatenate([self._hashes[mask], self._places[mask & ~np.isin(self._places, self._places[~mask])]])

    def _held_out(self, size: float, earlier: np.ndarray) -> np.ndarray:
        """Takes whole prompts in the order of their hashes, which neither the seed nor other rows affect."""
        hashes, total = self._hashes, len(self.samples)
        count = int(size) if size >= 1 else max(1, round(size * total))
        if count >= total:
            raise UsageError(f"data.eval_size holds out {count} of {total} samples, which leaves none to train on.")
        is_trained = np.isin(hashes, earlier) | np.isin(self._places, earlier)
        unseen = hashes[~np.isin(hashes, hashes[is_trained])]
        if not len(unseen):
            problem = "has no prompt to hold out: the model was trained on all of data.train, in an earlier run."
            raise SettingError(["data", "eval_size"], f"{{key}} {problem} Give others as data.eval, {ALLOW}")
        prompts, copies = np.unique(unseen, return_counts=True)
        order = np.argsort(self._ranks(prompts), kind="stable")
        chosen = prompts[order[: np.searchsorted(copies[order].cumsum(), count) + 1]]
        is_held_out = np.isin(hashes, chosen)
        if (n_held_out := int(is_held_out.sum())) == total:
            raise UsageError(
                f"data.eval_size holds out whole prompts, and its {count} samples cover all {len(chosen)} prompts, "
                "which leaves none to train on. Lower it."
            )
        if n_held_out < count:
            logger.warning(
                "data.eval_size holds out only %d samples, as the model was trained on the rest.", n_held_out
            )
        elif len(chosen) < n_held_out:
            message = "Prompts repeat, so data.eval_size holds out %d samples with only %d different prompt(s)."
            logger.warning(message, n_held_out, len(chosen))
        return is_held_out

    def _ranks(self, hashes: np.ndarray) -> np.ndarray:
        seed = self.settings.eval_seed
        return _hashed(f"{seed} {each}" for each in hashes.tolist()) if seed else hashes

    def _unseen(self, samples: list[Sample], name: str, earlier: np.ndarray) -> list[Sample]:
        kept = _where(samples, ~np.isin(self.hashes(samples), earlier)) if len(earlier) else samples
        if not kept:
            problem = f"has no prompt in {name} that the model was not trained on. Give others, {ALLOW}"
            raise SettingError(["data", "eval"], f"{{key}} {problem}")
        if len(kept) < len(samples):
            message = "%d of the %d samples in %s have a prompt that the model was trained on, and are not evaluated."
            logger.warning(message, len(samples) - len(kept), len(samples), name)
        return kept

    def _question(self, sample: Sample) -> str:
        """Returns what the sample asks, which no template, system message or spacing changes."""
        columns = self._own_columns.get(sample.source or "", self._columns)
        if columns and all(column in sample.meta for column in columns):
            texts = [str(sample.meta[column]) for column in columns]
        elif isinstance(sample.prompt, str):
            texts = [sample.prompt]
        else:
            texts = [content_text(message.get("content")) for message in sample.prompt if message["role"] != "system"]
        if sample.images:  # A file counts by its name and size, so its folder may move.
            files = [image for image in sample.images if isinstance(image, str | os.PathLike) and os.path.isfile(image)]  # noqa: PTH113
            texts += [digest(sample.images, movable=True), *(str(os.path.getsize(file)) for file in files)]  # noqa: PTH202
        return " ".join(" ".join(texts).split())

    def _row(self, sample: Sample) -> str:
        columns = json.dumps([sample.ground_truth, sample.meta], skipkeys=True, default=lambda x: type(x).__name__)
        return f"{self._question(sample)} {sample.prompt_text} {columns}"

    def _episode(self, sample: Sample) -> str:
        return f"{self._row(sample)} {sample.id} {id(sample) in self._training_ids}"

    @functools.cached_property
    def _training_ids(self) -> set[int]:
        return set(map(id, self.samples))


def _are_alike(train: np.ndarray, held_out: np.ndarray, *, few: bool) -> bool:
    """Whether these hashes cannot keep the two sides apart: there is one for all or, with `few`, all repeat on both."""
    distinct = np.unique(train)
    if few and len(held_out) and 0 < 2 * len(distinct) <= len(train) and np.isin(distinct, held_out).all():
        return True
    return len(train) + len(held_out) > 1 and len(np.union1d(distinct, held_out)) == 1 == len(distinct)


def _hashed(texts: Iterable[str]) -> np.ndarray:
    digests = (hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest() for text in texts)
    return np.frombuffer(b"".join(digests), "<u8")


def _where(samples: list[Sample], mask: np.ndarray) -> list[Sample]:
    return list(compress(samples, mask.tolist()))
