"""The `data` section of a config."""

import difflib
import os
import re
import reprlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import PurePath
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, GetPydanticSchema, PlainValidator, WrapValidator, model_validator
from pydantic_core import core_schema

from rl4text.data.samples.prompt_template import placeholders
from rl4text.data.sources.files import READERS
from rl4text.data.sources.rows import fold, is_chat
from rl4text.support.environ import VARIABLE
from rl4text.support.settings import IdAndArgs, Positive, Section, SettingError, Whole, listed

HUB, REASONING_GYM = PREFIXES = "hf:", "reasoning_gym:"
# We cannot read these, but their names are no prompts either.
UNREADABLE = (".arrow", ".gz", ".xls", ".xlsx", ".zip", ".zst")
_FILE_NAME = re.compile(r"\S*[./]\w+")
_WITH_VARIABLE = re.compile(rf"\S*{VARIABLE.pattern}\S*")
_COLUMN_NAME = re.compile(r"[\w.-]*", re.ASCII)
_SHORT_LIST = 50
"""A longer list is data, unless it is plainly one of sources."""

COLUMN_KEYS = (
    *("columns", "map", "map_args", "prompt", "ground_truth", "messages", "chosen", "rejected", "images"),
    *("system", "last_turn"),
)
"""The keys of `data` that a source may have of its own."""
SECTION_KEYS = ("env", "rewards", "metrics")
"""The sections of a config that a source may have of its own."""

Side = Literal["left", "right"]
Overlong = Literal["truncate", "drop", "error"]
Form = Literal["prompts", "answers", "pairs"]
"""What rows are read as. Answers are ground truths or, where there are none, whole transcripts."""


def is_source(text: str) -> bool:
    """Whether `text` has one of our prefixes or looks like the name of a data file. Does not look at the disk."""
    return "\n" not in text and (text.startswith(PREFIXES) or text.lower().endswith((*READERS, *UNREADABLE)))


def _path_as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, PurePath) else value


class Source(Section):
    """A file, a Hugging Face data set or a task of reasoning-gym. A file ignores `subset` and `revision`."""

    source: Annotated[str, Field(min_length=1), BeforeValidator(_path_as_text)]
    subset: str | None = None
    split: str | None = None
    revision: str | None = None
    name: str | None = None
    """What results call it, instead of its short name."""
    weight: Positive | None = None
    """Its share of the draws in training, whatever its size."""
    args: dict[str, Any] | None = None
    """The settings of a task of reasoning-gym, with its `size` and `seed`."""

    # Each of these takes the place of `data`'s key of that name, and is checked as that is.
    columns: Any = None
    map: Any = None
    map_args: Any = None
    prompt: Any = None
    ground_truth: Any = None
    messages: Any = None
    chosen: Any = None
    rejected: Any = None
    images: Any = None
    system: Any = None
    last_turn: Any = None

    # The config checks these, as it does its sections of the same names.
    env: Any = None
    rewards: Any = None
    metrics: Any = None

    def given(self, *keys: str) -> dict[str, Any]:
        """Returns those of these keys that it sets."""
        return {key: value for key in keys if (value := getattr(self, key)) is not None}

    @model_validator(mode="after")
    def _check_keys_apply(self) -> Self:
        if not self.source.startswith(REASONING_GYM):
            if self.args is not None:
                raise SettingError(["args"], "{key} is only for a source such as reasoning_gym:chain_sum.")
        elif key := next((key for key in ("subset", "split", "revision") if getattr(self, key)), None):
            raise SettingError([key], "{key} does not apply to reasoning-gym, whose settings go in args.")
        return self


def lists_sources(items: Sequence[Any]) -> bool:
    """Tells a list of sources from one of texts or rows, which may well have a column called `source`.

    One source is enough beside names like "b.jsnol", which are then refused and not trained on.
    """
    if any(map(_names_source, items[:_SHORT_LIST])) and all(map(_may_name_source, items)):
        return True
    if len(items) > _SHORT_LIST or not all(map(_has_file, items)):
        return False
    # Sources with a key that we do not know hold settings, where rows hold prompts and may come from one file.
    return len({item["source"] for item in items}) == len(items) and all(map(_holds_settings, items))


def _names_source(item: Any) -> bool:
    if isinstance(item, Mapping):
        source = item.get("source")
        only_our_keys = item.keys() <= Source.model_fields.keys()
        # Rows too have columns such as `prompt`, `system` and `env`, but there the last is a text.
        is_task = any(isinstance(item.get(key), Mapping | list) for key in SECTION_KEYS) and not _holds_prose(item)
        is_plain = all(item.get(key) is None for key in (*COLUMN_KEYS, *SECTION_KEYS))
        return str(source).startswith(PREFIXES) or (
            only_our_keys and (is_plain or is_task) and _may_name_source(source)
        )
    if isinstance(item, str):
        return is_source(item) or ("${env:" in item and _WITH_VARIABLE.fullmatch(item) is not None)
    return isinstance(item, Source | PurePath)


def _may_name_source(item: Any) -> bool:
    looks_like_file = isinstance(item, str) and _FILE_NAME.fullmatch(item) is not None
    return looks_like_file or _names_source(item) or _has_file(item)


def _has_file(item: Any) -> bool:
    source = item.get("source") if isinstance(item, Mapping) else None
    return isinstance(source, str | PurePath) and _names_source(source)


def _is_mistaken_source(item: Any, prompt_columns: set[str]) -> bool:
    """Whether `item` has no prompt and names a file, as `source` or beside nothing that could be a prompt."""
    if not isinstance(item, Mapping) or not prompt_columns.isdisjoint(map(fold, item)):
        return False
    others = {key: value for key, value in item.items() if not (isinstance(value, str) and is_source(value))}
    return _has_file(item) or (len(others) < len(item) and not _holds_prose(others))


def _holds_settings(item: Mapping[str, Any]) -> bool:
    """Whether it has no prose, and keys that belong in `data`, however they are spelt."""
    known = [*Source.model_fields, *DataSettings.model_fields]
    has_our_keys = "prompt" in item or all(difflib.get_close_matches(str(key), known, cutoff=0.8) for key in item)
    return has_our_keys and not _holds_prose(item)


def _holds_prose(item: Mapping[str, Any]) -> bool:
    """Whether it has messages, or a text that is neither the name of a column nor a template."""
    ours = Source.model_fields.keys() - {"args", *COLUMN_KEYS} | {"system", "map"}
    values = [value for key, value in item.items() if key not in ours]
    texts = (value for value in values if isinstance(value, str))
    return any(map(is_chat, values)) or any(not (_COLUMN_NAME.fullmatch(text) or placeholders(text)) for text in texts)


def _source(value: Any, *where: int | str) -> Source:
    if isinstance(value, str | PurePath) and value != "":
        return Source(source=os.fspath(value))
    if isinstance(value, Mapping | Source):
        return Source.parse(value, *where)
    raise SettingError(where, f"{{key}} should be a file or hf:NAME, not {reprlib.repr(value)}.")


def _sources_or_rows(value: Any, _pydantics_checks: object) -> Any:
    """Takes the place of pydantic's checks, which would visit every row."""
    if isinstance(value, list | tuple):
        if not value:
            raise ValueError("is an empty list")
        return [_source(item, index) for index, item in enumerate(value)] if lists_sources(value) else value
    if hasattr(value, "column_names"):
        if isinstance(value, Mapping):
            raise ValueError(f"holds several splits. Give one of them: {', '.join(value)}")
        return value
    if value is None:
        return None
    if isinstance(value, Mapping) and "source" not in value and not value.keys() & Source.model_fields.keys() and value:
        return [_source(item, name).model_copy(update={"name": str(name)}) for name, item in value.items()]
    source = _source(value)
    return source.source if isinstance(value, str | PurePath) else source


def _eval_size(value: Any) -> int | float | None:
    if value is None or (type(value) is int and value >= 1) or (type(value) is float and 0 < value < 1):
        return value
    raise ValueError(f"should be a number of samples, or a share between 0 and 1, not {value!r}")


def _function(value: Any) -> Any:
    if value is None or isinstance(value, str) or callable(value):
        return value
    raise ValueError(f"should be a function or file.py:function, not {reprlib.repr(value)}")


# The one serialiser of pydantic's that hands back a Python object itself: the others copy lists and unpack Samples.
_UNTOUCHED = core_schema.any_schema(serialization=core_schema.to_string_ser_schema(when_used="json"))
InMemory = Annotated[object, GetPydanticSchema(lambda *_: _UNTOUCHED)]
Given = Annotated[str | Source | list[Source] | InMemory | None, WrapValidator(_sources_or_rows)]


class DataSettings(Section):
    """Where the rows are, and how they become samples."""

    train: Given = None
    eval: Given = None
    subset: str | None = None
    split: str | None = None
    eval_size: Annotated[int | float | None, PlainValidator(_eval_size)] = None
    eval_seed: Whole | None = None
    """Chooses another split for `eval_size`. The run's seed does not."""

    columns: Annotated[list[str], Field(min_length=1), BeforeValidator(listed)] | None = None
    map: Annotated[str | Callable[..., Any] | None, PlainValidator(_function)] = None
    map_args: dict[str, Any] = Field(default_factory=dict)
    prompt: Annotated[str, Field(min_length=1)] = "prompt"
    ground_truth: str | None = None
    show_ground_truth: bool = False
    """Whether the `prompt` template may put the ground truth into the prompt."""
    messages: Annotated[str, Field(min_length=1)] = "messages"
    chosen: Annotated[str, Field(min_length=1)] = "chosen"
    rejected: Annotated[str, Field(min_length=1)] = "rejected"
    images: bool | Annotated[str, Field(min_length=1)] = True
    """A column, or whether to take the usual ones."""
    merge_references: bool = False
    shuffle: bool = True
    curriculum: IdAndArgs | None = None

    chat: bool | None = None
    """Whether a text prompt is a user's message. None leaves that to the run, which knows the chat template."""
    system: str | None = None
    chat_columns: bool = True
    """Whether a row's `system`, `tools` and `chat_template_kwargs` go into its prompt."""
    last_turn: Literal["continue", "drop", "ground_truth"] | None = None
    """For a prompt that ends with the assistant. None refuses such a prompt."""
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    overlong: Overlong = "truncate"
    truncation_side: Side = "left"
    strict: bool = True
    """Whether to refuse a row that is unlikely to be meant, or of which a part would not reach the model."""

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.eval_size is not None and self.eval is not None:
            raise SettingError(["eval_size"], "{key} and data.eval both give the held-out data. Keep only one.")
        if self.eval_size is not None and self.train is None:
            raise SettingError(["eval_size"], "{key} needs data.train, from which it holds samples out.")
        if self.eval_seed is not None and self.eval_size is None:
            raise SettingError(["eval_seed"], "{key} chooses the samples of data.eval_size, which is not given.")
        if any(source.weight is not None for source in sources_in(self.eval)):
            raise SettingError(["eval"], "{key} cannot have weights, as each of its samples is evaluated once.")
        if self.map_args and self.map is None:
            raise SettingError(["map_args"], "{key} needs data.map, which is not given.")
        if self.columns and len(set(self.columns)) < len(self.columns):
            raise SettingError(["columns"], "{key} has a name twice.")
        return self

    @model_validator(mode="after")
    def _check_rows_are_rows(self) -> Self:
        columns = {fold(name) for name in placeholders(self.prompt) or [self.prompt]}
        for key, given in ("train", self.train), ("eval", self.eval):
            if isinstance(given, list | tuple) and len(given) <= _SHORT_LIST and self.map is None:
                for index, item in enumerate(given):
                    if _is_mistaken_source(item, columns):
                        Source.parse(item, key, index)  # Says which key is unknown.
                        problem = "names a file, and is read as a row. Give the sources names, as a mapping."
                        raise SettingError([key, index], f"{{key}} {problem}")
        return self

    def of_source(self, source: Source, *where: str | int) -> "DataSettings":
        """Returns the settings by which the rows of a source, which stands at `where`, become samples."""
        if not (own := source.given(*COLUMN_KEYS)):
            return self
        left_out = {"train", "eval", "eval_size", "eval_seed", *(["map_args"] if "map" in own else [])}
        return self.parse({key: value for key, value in self if key not in left_out} | own, *where)


def sources_in(given: Any) -> list[Source]:
    """The sources that a checked `train` or `eval` names: none where it holds the rows themselves."""
    if isinstance(given, str | Source):
        return [_source(given)]
    return given if isinstance(given, list) and isinstance(given[0], Source) else []
