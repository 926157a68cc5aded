"""How a row becomes a Sample. Transcripts and pairs are read by subclasses, in the same way."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from rl4text.data.encoding.fields import Filled
from rl4text.data.encoding.images import in_cell
from rl4text.data.samples.messages import SYSTEM_ROLES, is_image, read_cell, read_ground_truth
from rl4text.data.samples.prompt_template import Template, placeholders
from rl4text.data.samples.template_columns import TEMPLATE_COLUMNS, template_options
from rl4text.data.settings import DataSettings, Form
from rl4text.data.sources.cells import plain, spelt_out
from rl4text.data.sources.rows import Row, respell
from rl4text.errors import UsageError, suggestion
from rl4text.types import Message, Prompt, Sample, content_text

USUAL_GROUND_TRUTHS = ("ground_truth", "reward_model.ground_truth", "labels")
"""These are the names in rl4text, verl and MindSpeed-RL."""
USUAL_ANSWERS = ("answer", "solution")
"""A reward written for TRL reads these columns itself, so no setting names them."""
USUAL_COLUMNS = ("id", "data_source", "extra_info", "categories")
SYSTEM_COLUMNS = ("system", "system_prompt", "system_message")


def ground_truth_columns(settings: DataSettings) -> Sequence[str]:
    return [settings.ground_truth] if settings.ground_truth else USUAL_GROUND_TRUTHS


def image_columns(settings: DataSettings) -> Sequence[str]:
    return [settings.images] if isinstance(settings.images, str) else ["images", "image"] * settings.images


def chat_columns(settings: DataSettings) -> list[str]:
    """Lists the columns that add to a prompt, leaving out any that the settings use for something else."""
    used = {settings.prompt, *placeholders(settings.prompt), settings.ground_truth}
    return [name for name in (*SYSTEM_COLUMNS, *TEMPLATE_COLUMNS) if settings.chat_columns and name not in used]


def expected_columns(settings: DataSettings, form: Form = "prompts") -> list[str]:
    """Lists the columns that rl4text reads, starting with the prompt's."""
    prompt = placeholders(settings.prompt) or [settings.prompt]
    stored = {"prompts": [], "answers": [settings.messages, "conversations"], "pairs": [settings.chosen]}[form]
    others = [*ground_truth_columns(settings), *image_columns(settings), *USUAL_COLUMNS, *chat_columns(settings)]
    return [*prompt, *stored, *others]


class StoredSample(Sample):
    """A transcript or a pair, which is trained on whole, within the sum of the two length limits."""


class _Columns(NamedTuple):
    names: tuple[str, ...]
    """The names are spelt as in the settings."""
    truth: str | None
    system: list[str]
    for_template: list[str]


class SampleMaker:
    """Makes the samples of one source. In a `table`, an empty cell is the only way to give no value."""

    def __init__(self, settings: DataSettings, *, table: bool = False, folder: str = "") -> None:
        self.folder = folder
        """Image paths are relative to this folder."""
        self.image_columns: set[str] = set()
        self.chat_columns = chat_columns(settings)
        self.settings = settings
        self.table = table
        self.prompt_column = settings.prompt
        self.chat = settings.chat or settings.system is not None
        self.system: Message | None = None
        if settings.system is not None:
            # A template without fields is never truncated.
            self.system = {"role": "system", "content": Filled((settings.system,), ())}
        self.first: Row | None = None
        self.template: Template | None = None
        self.found_ground_truth = self.found_system = False
        self.known: dict[tuple[str, ...], _Columns] = {}
        self.first_doubt = ""

    def __call__(self, row: Row, default_id: str | int) -> Sample:
        """Makes a sample, consuming `row`: its values become the sample's `meta`."""
        keys = tuple(row.values)
        names, truth_column, system_columns, for_template = self.known.get(keys) or self._analyse(row)
        meta = row.values if names == keys else dict(zip(names, row.values.values(), strict=True))
        truth = self._ground_truth(meta, truth_column, row) if truth_column else None
        prompt = self.template.fill(meta, row) if self.template else read_cell(meta.pop(self.prompt_column), row)
        images = self._images(meta, row) if self.image_columns else ()
        if row.doubt or (not images and _is_empty(prompt)):
            self.doubt(row, row.doubt or "the prompt is empty. Fill it in, or remove the row.")
        if for_template:
            template_options({column: meta[column] for column in for_template}, row.where)
        for column in system_columns:
            prompt = self._with_own_system(prompt, meta[column], column, row)
        # An emptied dict keeps its hash table, so a new one saves memory.
        return Sample(self._as_chat(prompt), truth, meta=meta or {}, id=_own_id(meta, default_id), images=images)

    def adopt(self, sample: Sample, default_id: str | int) -> Sample:
        """Normalises a ready-made sample's messages like a row's, and applies `data.chat` and `data.system`."""
        id = _own_id({"id": sample.id}, default_id)
        row, prompt, truth = Row({}, 0, f"sample {id}"), sample.prompt, sample.ground_truth
        prompt = prompt if isinstance(prompt, str) or not prompt else read_cell(prompt, row)
        truth = truth if isinstance(truth, str) else read_ground_truth(truth, row, table=False)
        return replace(sample, prompt=self._as_chat(prompt), ground_truth=truth, id=id)

    def doubt(self, row: Row, problem: str) -> None:
        """Records the first row that is valid but probably a mistake. With `data.strict`, `finish` refuses it."""
        self.first_doubt = self.first_doubt or f"{row.where}: {problem}"

    def finish(self, samples: list[Sample]) -> list[Sample]:
        """Checks the source as a whole: some rows may lack a column that the settings name, but not all."""
        if self.settings.ground_truth and self.first and not self.found_ground_truth:
            raise missing(self.first, self.settings.ground_truth, "data.ground_truth")
        if isinstance(self.settings.images, str) and self.first and not self.image_columns:
            raise missing(self.first, self.settings.images, "data.images")
        if self.template and self.first:
            self._check_placeholders(self.template, self.first)
        if self.first_doubt and self.settings.strict:
            raise doubtful(self.first_doubt)
        for sample in samples if self.found_system else ():  # Rows without a system message are chats too.
            sample.prompt = as_messages(sample.prompt)
        return samples

    def _as_chat(self, prompt: Prompt) -> Prompt:
        if not self.chat:
            return prompt
        messages = as_messages(prompt)
        return messages if self.system is None or _has_system(messages) else [self.system, *messages]

    def _with_own_system(self, prompt: Prompt, cell: Any, column: str, row: Row) -> Prompt:
        """Prepends the system message in a row's cell, which may hold a text, content parts or a message."""
        if (cell := plain(cell)) is None or (isinstance(cell, str | list) and not cell):
            return prompt
        is_message = isinstance(cell, Mapping) and "role" in cell
        system: Any = read_cell([cell if is_message else {"role": "system", "content": cell}], row, column)[-1]
        if not (text := content_text(system.get("content")).strip()):
            return prompt
        self.found_system, messages = True, as_messages(prompt)
        if not _has_system(messages):
            return [system, *messages]
        if text not in content_text(messages[0].get("content")):
            self.doubt(row, f"the column {column} is not used, as the row has another system message. Keep only one.")
        return messages

    def _images(self, values: dict[str, Any], row: Row) -> tuple[Any, ...]:
        """Takes the images out of the row."""
        cells = [values.pop(column, None) for column in sorted(self.image_columns)]
        found = [images for cell in cells if (images := in_cell(cell, self.folder))]
        if len(found) > 1:
            raise UsageError(f"{row.where}: both image and images are given. Choose one with data.images.")
        return tuple(found[0]) if found else ()

    def _ground_truth(self, values: Mapping[str, Any], column: str, row: Row) -> Any:
        """Reads the value of a column or, after a dot, of a key inside one."""
        if column not in values:
            outer, _, inner = column.partition(".")
            cell = spelt_out(cell) if isinstance(cell := values.get(outer), str) else cell
            return self._ground_truth(cell, inner, row) if isinstance(cell, Mapping) else None
        self.found_ground_truth = True
        return read_ground_truth(values[column], row, table=self.table)

    def _analyse(self, row: Row) -> _Columns:
        """Works out the role of each column, and caches it for all rows with the same columns."""
        names = respell(list(row.values), [*expected_columns(self.settings), *self.chat_columns])
        self.first = self.first or row._replace(values=dict(row.values))
        if placeholders(self.settings.prompt):
            self._adopt_template(Template(self.settings.prompt, names), row, self.first)
        elif self.settings.prompt not in names:
            raise missing(row, self.settings.prompt, "data.prompt")
        self.image_columns |= {*names} & {*image_columns(self.settings)} - {self.prompt_column}
        truths = (name for name in ground_truth_columns(self.settings) if {name, name.partition(".")[0]} & {*names})
        system, for_template = (
            [name for name in kind if name in names and name in self.chat_columns]
            for kind in (SYSTEM_COLUMNS, TEMPLATE_COLUMNS)
        )
        columns = self.known[tuple(row.values)] = _Columns(tuple(names), next(truths, None), system, for_template)
        return columns

    def _adopt_template(self, template: Template, row: Row, first: Row) -> None:
        """Keeps the first row's template, and checks that each later row fills the same placeholders."""
        if template.missing:
            raise missing(row, template.missing[0], "data.prompt")
        self.template = self.template or template
        if differing := sorted({*template.columns} ^ {*self.template.columns}):
            raise missing(first if differing[0] in template.columns else row, differing[0], "data.prompt")

    def _check_placeholders(self, template: Template, first: Row) -> None:
        truths = [columns.truth for columns in self.known.values() if columns.truth] or USUAL_ANSWERS
        answers = {name.lower() for truth in truths for name in (truth, truth.partition(".")[0])}
        for column in template.answer_like:
            if column.lower() in answers and not self.settings.show_ground_truth:
                raise UsageError(
                    f"{first.where}: data.prompt puts the column {column} into the prompt, which shows the model "
                    f"its ground truth. If {{{column}}} is meant as text, write {{...}} or {{ {column} }}. "
                    "If the model should see it, set data.show_ground_truth to true."
                )
        for column, problem in template.doubts:
            if column.lower() not in answers or column not in template.columns:
                self.doubt(first, f"in data.prompt, {problem}")


def as_messages(prompt: Prompt) -> Sequence[Message]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def _has_system(messages: Sequence[Message]) -> bool:
    return len(messages) > 0 and messages[0]["role"] in SYSTEM_ROLES


def _is_empty(prompt: Prompt) -> bool:
    """Whether the row gives the model nothing to answer: no text, no template field, or an empty last message."""
    if isinstance(prompt, str):
        return not (any(map(str.strip, prompt.fields)) if isinstance(prompt, Filled) else prompt.strip())
    if prompt[-1]["role"] not in ("user", *SYSTEM_ROLES):
        return False
    content = prompt[-1].get("content")
    if isinstance(content, str):
        return not content.strip()
    return not (content_text(content).strip() or any(map(is_image, content or ())))


def _own_id(values: Mapping[str, Any], default: str | int) -> str | int:
    if (value := values.get("id")) is None or (isinstance(value, float) and math.isnan(value)):
        return default
    return value if isinstance(value, int) else str(value) or default


def doubtful(problem: str) -> UsageError:
    return UsageError(f"{problem} To train on the data as it is, set data.strict to false.")


def missing(row: Row, column: str, key: str) -> UsageError:
    names = [str(name)[:40] for name in row.values]
    advice = textwrap.shorten(suggestion(column, names), 500, placeholder=" ...") if names else "The row is empty."
    if any(name.isdigit() or " " in name for name in names):
        advice += " If the file has no header, name its columns in data.columns. If it has a title, remove that."
    return UsageError(f"{row.where}: no column {column!r}, which {key} asks for. {advice}")
