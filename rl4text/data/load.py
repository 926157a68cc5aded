"""From a config's `data` section to samples."""

import reprlib
import traceback
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePath
from typing import Any

from rl4text.data.chats.by_default import TextAsChat
from rl4text.data.chats.template import ChatTemplate
from rl4text.data.samples.last_turn import settle_last_turns
from rl4text.data.samples.maker import SampleMaker, doubtful, expected_columns, ground_truth_columns
from rl4text.data.samples.pairs import PairMaker, WholeTexts
from rl4text.data.samples.transcripts import Transcript, TranscriptMaker, find_transcripts
from rl4text.data.settings import HUB, REASONING_GYM, DataSettings, Form, Source, sources_in
from rl4text.data.sources.files import is_table, read_rows
from rl4text.data.sources.hub import dataset_rows, open_dataset
from rl4text.data.sources.named import has_own_keys, named_sources
from rl4text.data.sources.reasoning_gym import generate_rows
from rl4text.data.sources.rows import Row, as_row, is_chat
from rl4text.data.splits import prompt_key
from rl4text.errors import UsageError
from rl4text.support.garbage import without_collection
from rl4text.support.settings import SettingError
from rl4text.support.user_code import load_object
from rl4text.types import Sample

USUAL_SPLITS = {"train": ("train",), "eval": ("validation", "test")}

Rewrite = Callable[[dict[str, Any]], Any]


@dataclass
class Data:
    train: list[Sample]
    """In the order of the files."""
    eval: dict[str, list[Sample]]
    """By the short name of each source."""


@without_collection()
def load_data(settings: DataSettings, *, form: Form = "prompts") -> Data:
    """Reads every source. It holds nothing out, which is left to `Splitter`."""
    if form == "pairs" and settings.merge_references:
        raise SettingError(["data", "merge_references"], "{key} does not apply to pairs.")
    by_source = _load(settings, "train", form)
    train = [sample for samples in by_source.values() for sample in samples]
    # Beside prompts with ground truths, held-out messages that have none are prompts too.
    are_prompts = form == "answers" and train and not any(isinstance(sample, Transcript) for sample in train)
    held_out = _load(settings, "eval", "prompts" if are_prompts else form)
    if settings.merge_references and sources_in(settings.train) and not has_own_keys(settings):
        train = _merge_references(train, settings)  # Across its files. All other samples have been merged.
    return Data(train, held_out)


def load_rows(rows: Any, settings: DataSettings, label: str) -> list[Sample]:
    """Makes prompts of texts, chats, rows or `Sample`s that are in memory."""
    return _samples(_rows_in_memory(rows, label), settings, "prompts", label)


@without_collection()
def texts_to_chats(samples: Iterable[Sample], template: ChatTemplate) -> bool:
    """Makes each text prompt a user's message, if the template suits most of them. Returns whether it did."""
    texts = [each for each in samples if isinstance(each.prompt, str) and not (each.images or type(each) is WholeTexts)]
    if sum(template.suits(sample.prompt_text) for sample in texts) <= len(texts) / 2:
        return False
    for sample in texts:
        sample.prompt = TextAsChat.of(sample.prompt_text)
    return True


def source_weights(settings: DataSettings) -> dict[str, float]:
    """By the short name of each source of training, if there are several and any has a weight."""
    sources = sources_in(settings.train)
    if len(sources) < 2 or all(source.weight is None for source in sources):
        return {}
    return {one.name: one.source.weight or 1.0 for one in named_sources(settings, "train")}


def _load(settings: DataSettings, key: str, form: Form) -> dict[str, list[Sample]]:
    given = getattr(settings, key)
    if given is None:
        return {}
    sources = sources_in(given)
    if not sources:
        samples = _samples(_rows_in_memory(given, f"data.{key}"), settings, form, f"data.{key}")
        return {key: _merge_references(samples, settings) if settings.merge_references else samples}
    generated = iter(generate_rows([source for source in sources if _is_generated(source)], key))
    by_name, are_apart = {}, has_own_keys(settings)
    for name, _, source, own in named_sources(settings, key):
        rows = next(generated) if _is_generated(source) else _rows_of(source, own, key, form)
        samples = _samples(rows, own, form, source.source, f"{name}:" if sources[1:] else "")
        for sample in samples if are_apart or (key == "train" and sources[1:]) else ():
            sample.source = name
        by_name[name] = (
            _merge_references(samples, own) if own.merge_references and (are_apart or key == "eval") else samples
        )
    return by_name


def _is_generated(source: Source) -> bool:
    return source.source.startswith(REASONING_GYM)


def _rows_of(source: Source, settings: DataSettings, key: str, form: Form) -> Iterator[Row]:
    if source.source.startswith(HUB):
        defaults = {"subset": source.subset or settings.subset, "split": source.split or settings.split}
        return dataset_rows(open_dataset(source.model_copy(update=defaults), USUAL_SPLITS[key]), source.source)
    if settings.strict and source.split not in (None, "train"):
        raise doubtful(f"{source.source} is a file, which has no split, so all its rows would be read. Remove split.")
    # The settings name the columns that `map` returns, and say nothing of those that it takes.
    expected = () if settings.map else expected_columns(settings, form)
    return read_rows(source.source, columns=settings.columns or (), expected=expected)


def _rows_in_memory(items: Any, label: str) -> Iterator[Row | Sample]:
    if hasattr(items, "column_names"):
        return dataset_rows(items, label)
    origin = f"{label}, row "
    own = (dict(item) if type(item) is dict or isinstance(item, Mapping) else item for item in items)
    return (item if isinstance(item, Sample) else as_row(item, number, origin) for number, item in enumerate(own, 1))


def _samples(
    rows: Iterable[Row | Sample], settings: DataSettings, form: Form, label: str, id_prefix: str = ""
) -> list[Sample]:
    if rewrite := _load_map(settings):
        mapped: Iterable[Any] = (row if isinstance(row, Sample) else _rewritten(row, rewrite) for row in rows)
    else:
        mapped = rows
    are_transcripts, mapped = find_transcripts(mapped, settings) if form == "answers" else (False, mapped)
    kind = PairMaker if form == "pairs" else TranscriptMaker if are_transcripts else SampleMaker
    make = kind(settings, table=is_table(label), folder=str(PurePath(label).parent) if Path(label).is_file() else "")
    samples = []
    for number, row in enumerate(mapped, 1):
        default_id = f"{id_prefix}{number}" if id_prefix else number
        if row is not None:
            samples.append(make.adopt(row, default_id) if isinstance(row, Sample) else make(row, default_id))
    if not samples:
        raise UsageError(f"{label}: no rows are left after data.map." if rewrite else f"{label} has no rows.")
    return settle_last_turns(make.finish(samples), settings, form, label)


def _load_map(settings: DataSettings) -> Rewrite | None:
    if settings.map is None:
        return None
    function = load_object(settings.map) if isinstance(settings.map, str) else settings.map
    if not callable(function):
        raise UsageError(f"data.map: {settings.map} is not a function.")
    return partial(function, **settings.map_args)


def _rewritten(row: Row, rewrite: Rewrite) -> Row | None:
    try:
        values = rewrite(dict(row.values))
    except Exception as error:
        frames = "".join(traceback.format_tb(error.__traceback__)[1:])
        raise UsageError(f"{row.where}: data.map raised {type(error).__name__}: {error}\n{frames}".rstrip()) from error
    if values is None:
        return None
    if not isinstance(values, Mapping):
        raise UsageError(f"{row.where}: data.map should return a dict or None, not {reprlib.repr(values)}.")
    return row._replace(values=dict(values))


def _merge_references(samples: list[Sample], settings: DataSettings) -> list[Sample]:
    """One sample a prompt: its first, with the ground truths of all in a list."""
    groups: dict[Hashable, list[Sample]] = {}
    for sample in samples:
        groups.setdefault(prompt_key(sample), []).append(sample)
    merged = [_merge(group, ground_truth_columns(settings)) for group in groups.values()]
    if merged and all(sample.ground_truth is None for sample in merged):
        raise UsageError("data.merge_references found no references. Name their column in data.ground_truth.")
    return merged


def _merge(group: list[Sample], columns: Sequence[str]) -> Sample:
    merged = [truth for sample in group for truth in _truths(sample.ground_truth) if truth is not None] or None
    first = group[0]
    column = next((name for name in columns if name in first.meta), None)
    return replace(first, ground_truth=merged, meta={**first.meta, column: merged} if column else first.meta)


def _truths(truth: Any) -> Sequence[Any]:
    """A list of messages is one answer, and a text if it is only the assistant's text."""
    match truth:
        case [{"role": "assistant", "content": str(text), **others}] if not others:
            return [text]
    return truth if isinstance(truth, list | tuple) and not is_chat(truth) else [truth]
