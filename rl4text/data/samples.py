"""How a row becomes a Sample."""

import logging
import math
import reprlib
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from rl4text.data.cells import from_table, plain, spelt_out, without_padding
from rl4text.data.fields import Filled, edit_prompt
from rl4text.data.images import in_cell
from rl4text.data.lines import MAX_ROW_LENGTH, oversize
from rl4text.data.rows import Row, is_chat, respell
from rl4text.data.settings import DataSettings
from rl4text.data.template import Template, placeholders
from rl4text.errors import UsageError, suggestion
from rl4text.types import Message, Prompt, Sample

logger = logging.getLogger(__name__)

USUAL_GROUND_TRUTHS = ("ground_truth", "reward_model.ground_truth", "labels")
"""Ours, verl's and MindSpeed-RL's."""
USUAL_COLUMNS = ("id", "data_source", "extra_info", "categories")


def ground_truth_columns(settings: DataSettings) -> Sequence[str]:
    return [settings.ground_truth] if settings.ground_truth else USUAL_GROUND_TRUTHS


def image_columns(settings: DataSettings) -> Sequence[str]:
    return [settings.images] if isinstance(settings.images, str) else ["images", "image"] * settings.images


def expected_columns(settings: DataSettings) -> list[str]:
    """The columns that mean something to us, the prompt's first."""
    prompt = placeholders(settings.prompt) or [settings.prompt]
    return [*prompt, *ground_truth_columns(settings), *image_columns(settings), *USUAL_COLUMNS]


class SampleMaker:
    """Makes the samples of one source. In a `table`, an empty cell is the only way to give no value."""

    def __init__(self, settings: DataSettings, *, table: bool = False, folder: str = "") -> None:
        self.folder = folder
        """What the paths of images are relative to."""
        self.image_columns: set[str] = set()
        self.settings = settings
        self.table = table
        self.prompt_column = settings.prompt
        self.chat = settings.chat or settings.system is not None
        self.system: Message | None = None
        if settings.system is not None:
            # As a template without fields, it is never cut.
            self.system = {"role": "system", "content": Filled((settings.system,), ())}
        self.first: Row | None = None
        self.template: Template | None = None
        self.found_ground_truth = False
        self.known: dict[tuple[str, ...], tuple[tuple[str, ...], str | None]] = {}

    def __call__(self, row: Row, default_id: str | int) -> Sample:
        """Uses `row` up: its values become the sample's `meta`."""
        keys = tuple(row.values)
        names, truth_column = self.known.get(keys) or self.known.setdefault(keys, self._study(row))
        meta = row.values if names == keys else dict(zip(names, row.values.values(), strict=True))
        truth = self._ground_truth(meta, truth_column, row) if truth_column else None
        prompt = self.template.fill(meta) if self.template else meta.pop(self.prompt_column)
        if self.table and not self.template:
            prompt = from_table(prompt, row)
        prompt = self._as_chat(checked_prompt(prompt, row))
        images = self._images(meta, row) if self.image_columns else ()
        # An emptied dict keeps its table, and a new one has none.
        return Sample(prompt, truth, meta=meta or {}, id=_own_id(meta.get("id"), default_id), images=images)

    def adopt(self, sample: Sample, default_id: str | int) -> Sample:
        """A ready-made sample, to which only `chat` and `system` apply."""
        return replace(sample, prompt=self._as_chat(sample.prompt), id=_own_id(sample.id, default_id))

    def check_columns(self) -> None:
        """After the last row: some rows may lack a column that the settings name, but not all."""
        if self.settings.ground_truth and self.first and not self.found_ground_truth:
            raise missing(self.first, self.settings.ground_truth, "data.ground_truth")
        if isinstance(self.settings.images, str) and self.first and not self.image_columns:
            raise missing(self.first, self.settings.images, "data.images")

    def _as_chat(self, prompt: Prompt) -> Prompt:
        if not self.chat:
            return prompt
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        has_system = len(messages) > 0 and messages[0]["role"] == "system"
        return messages if self.system is None or has_system else [self.system, *messages]

    def _images(self, values: dict[str, Any], row: Row) -> tuple[Any, ...]:
        """Takes them out of the row."""
        cells = [values.pop(column, None) for column in sorted(self.image_columns)]
        found = [images for cell in cells if (images := in_cell(cell, self.folder))]
        if len(found) > 1:
            raise UsageError(f"{row.where}: both image and images are given. Choose one with data.images.")
        return tuple(found[0]) if found else ()

    def _ground_truth(self, values: Mapping[str, Any], column: str, row: Row) -> Any:
        """The value of a column or, after a dot, of a key inside one."""
        if column not in values:
            outer, _, inner = column.partition(".")
            cell = spelt_out(cell) if isinstance(cell := values.get(outer), str) else cell
            return self._ground_truth(cell, inner, row) if isinstance(cell, Mapping) else None
        self.found_ground_truth = True
        truth = values[column]
        if isinstance(truth, str):
            if not self.table:
                return truth
            if isinstance(truth := from_table(truth, row), str):
                return truth or None
        return without_padding(truth, row) if is_chat(truth := plain(truth)) else truth

    def _study(self, row: Row) -> tuple[tuple[str, ...], str | None]:
        """For rows with these columns: the columns as the settings spell them, and which has the ground truth."""
        names = respell(list(row.values), expected_columns(self.settings))
        self.first = self.first or row._replace(values=dict(row.values))
        if placeholders(self.settings.prompt):
            self._check_template(Template(self.settings.prompt, names), row, self.first)
        elif self.settings.prompt not in names:
            raise missing(row, self.settings.prompt, "data.prompt")
        self.image_columns |= {*names} & {*image_columns(self.settings)} - {self.prompt_column}
        truths = (name for name in ground_truth_columns(self.settings) if {name, name.partition(".")[0]} & {*names})
        return tuple(names), next(truths, None)

    def _check_template(self, template: Template, row: Row, first: Row) -> None:
        """Every row must fill the same placeholders as the first."""
        if template.missing:
            raise missing(row, template.missing[0], "data.prompt")
        if self.template is None:
            self.template = template
            for doubt in template.doubts:
                logger.warning("%s: in data.prompt, %s.", row.where, doubt)
        if differing := sorted({*template.columns} ^ {*self.template.columns}):
            raise missing(first if differing[0] in template.columns else row, differing[0], "data.prompt")


def _own_id(value: Any, default: str | int) -> str | int:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return default
    return value if isinstance(value, int) else str(value) or default


def checked_prompt(prompt: Any, row: Row) -> Prompt:
    if isinstance(prompt, str):
        return prompt if prompt.isascii() and len(prompt) <= MAX_ROW_LENGTH else _checked_text(prompt, row)
    if type(prompt) is list and prompt and all(map(_is_ordinary, prompt)):
        return prompt
    if is_chat(prompt := plain(prompt)):
        chat = without_padding(prompt, row)
        for message in chat:
            _check_message(message, row)
        return chat
    if type(prompt) in (int, float):
        return str(prompt)
    given = "null" if prompt is None else reprlib.repr(prompt)
    raise UsageError(f"{row.where}: the prompt should be text, or messages with role and content, not {given}.")


def _is_ordinary(message: Any) -> bool:
    """Most messages are only a role and a short ASCII text, which need no more checks."""
    if type(message) is not dict or len(message) != 2 or type(message.get("role")) is not str:
        return False
    content = message.get("content")
    return type(content) is str and content.isascii() and len(content) <= MAX_ROW_LENGTH


def _check_message(message: Message, row: Row) -> None:
    role, content = message.get("role"), message.get("content")
    if not isinstance(role, str) or (content is None and message.keys() <= {"role", "content"}):
        raise UsageError(f"{row.where}: a message needs a role and content, but this is {reprlib.repr(message)}.")
    if isinstance(content, str):
        _checked_text(content, row)
    else:
        edit_prompt(content, lambda text: _checked_text(text, row))


def _checked_text(text: str, row: Row) -> str:
    if len(text) > MAX_ROW_LENGTH:
        raise oversize(row.where)
    try:
        if not text.isascii():
            text.encode()  # A Python string can hold half of an emoji, which no tokenizer takes.
    except UnicodeEncodeError as error:
        raise UsageError(
            f"{row.where}: the prompt holds {text[error.start]!a}, which is an unpaired surrogate."
        ) from None
    return text


def missing(row: Row, column: str, key: str) -> UsageError:
    names = [str(name)[:40] for name in row.values]
    advice = textwrap.shorten(suggestion(column, names), 500, placeholder=" ...") if names else "The row is empty."
    if any(name.isdigit() or " " in name for name in names):
        advice += " If the file has no header, name its columns in data.columns. If it has a title, remove that."
    return UsageError(f"{row.where}: no column {column!r}, which {key} asks for. {advice}")
