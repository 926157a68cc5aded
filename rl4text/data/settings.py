"""The `data` section of a config."""

import os
import re
import reprlib
from collections.abc import Callable, Mapping
from pathlib import PurePath
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, GetPydanticSchema, PlainValidator, WrapValidator, model_validator
from pydantic_core import core_schema

from rl4text.data.files import READERS
from rl4text.support.settings import Section, SettingError, listed

HUB = "hf:"
# We cannot read these, but their names are no prompts either.
UNREADABLE = (".arrow", ".gz", ".xls", ".xlsx", ".zip", ".zst")
_FILE_NAME = re.compile(r"\S*[./]\w+")

Side = Literal["left", "right"]
Overlong = Literal["truncate", "drop", "error"]


def is_source(text: str) -> bool:
    """Whether `text` is `hf:NAME` or looks like the name of a data file. Does not look at the disk."""
    return "\n" not in text and (text.startswith(HUB) or text.lower().endswith((*READERS, *UNREADABLE)))


def _path_as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, PurePath) else value


class Source(Section):
    """A file or a Hugging Face data set. A file ignores `subset`, `split` and `revision`."""

    source: Annotated[str, Field(min_length=1), BeforeValidator(_path_as_text)]
    subset: str | None = None
    split: str | None = None
    revision: str | None = None
    name: str | None = None
    """What results call it, instead of its short name."""


def _names_source(item: Any) -> bool:
    """Tells a source from a text or a row, which may well have a column called `source`."""
    if isinstance(item, Mapping):
        source = item.get("source")
        only_our_keys = item.keys() <= Source.model_fields.keys()
        return str(source).startswith(HUB) or (only_our_keys and _may_name_source(source))
    return isinstance(item, Source | PurePath) or (isinstance(item, str) and is_source(item))


def _may_name_source(item: Any) -> bool:
    return _names_source(item) or (isinstance(item, str) and _FILE_NAME.fullmatch(item) is not None)


def _lists_sources(items: list[Any] | tuple[Any, ...]) -> bool:
    """One source is enough beside names like "b.jsnol", which are then refused and not trained on."""
    return all(map(_may_name_source, items)) and any(map(_names_source, items))


def _source(value: Any, *where: int) -> Source:
    if isinstance(value, str | PurePath) and value != "":
        return Source(source=os.fspath(value))
    if isinstance(value, Mapping | Source):
        return Source.parse(value, *where)
    raise SettingError(where, f"{{key}} should be a file, hf:NAME or a list, not {reprlib.repr(value)}.")


def _sources_or_rows(value: Any, _pydantics_checks: object) -> Any:
    """Takes the place of pydantic's checks, which would visit every row."""
    if isinstance(value, list | tuple):
        if not value:
            raise ValueError("is an empty list")
        return [_source(item, index) for index, item in enumerate(value)] if _lists_sources(value) else value
    if hasattr(value, "column_names"):
        if isinstance(value, Mapping):
            raise ValueError(f"holds several splits. Give one of them: {', '.join(value)}")
        return value
    if value is None:
        return None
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

    columns: Annotated[list[str], Field(min_length=1), BeforeValidator(listed)] | None = None
    map: Annotated[str | Callable[..., Any] | None, PlainValidator(_function)] = None
    map_args: dict[str, Any] = Field(default_factory=dict)
    prompt: Annotated[str, Field(min_length=1)] = "prompt"
    ground_truth: str | None = None
    images: bool | Annotated[str, Field(min_length=1)] = True
    """A column, or whether to take the usual ones."""
    merge_references: bool = False
    shuffle: bool = True

    chat: bool = False
    system: str | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    overlong: Overlong = "truncate"
    truncation_side: Side = "left"

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.eval_size is not None and self.eval is not None:
            raise SettingError(["eval_size"], "{key} holds samples out of train, in place of eval. Keep only one.")
        if self.eval_size is not None and self.train is None:
            raise SettingError(["eval_size"], "{key} holds samples out of train, which is not given.")
        if self.map_args and self.map is None:
            raise SettingError(["map_args"], "{key} is for map, which is not given.")
        if self.columns and len(set(self.columns)) < len(self.columns):
            raise SettingError(["columns"], "{key} has a name twice.")
        return self


def sources_in(given: Any) -> list[Source]:
    """The sources that a checked `train` or `eval` names: none where it holds the rows themselves."""
    if isinstance(given, str | Source):
        return [_source(given)]
    return given if isinstance(given, list) and isinstance(given[0], Source) else []
