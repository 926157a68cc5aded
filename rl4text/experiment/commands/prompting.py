"""Reads the prompts and settings of `rl4text generate`, with defaults from the model's run."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from pydantic import AfterValidator, Field

from rl4text import migrations
from rl4text.data.chats.template import ChatTemplate
from rl4text.data.samples.maker import SampleMaker
from rl4text.data.samples.prompt_template import placeholders
from rl4text.data.settings import DataSettings
from rl4text.data.sources.rows import as_row
from rl4text.envs.settings import SAMPLED_TOKENS
from rl4text.errors import UsageError
from rl4text.experiment.config import yaml_file
from rl4text.experiment.config.source import overridden
from rl4text.experiment.folder.saved_run import SavedRun, prompting_keys
from rl4text.experiment.run.display import say
from rl4text.models.settings import EvalSampling, ModelSettings
from rl4text.models.weights.folders import BASES, NOTES, notes_of, resolve, run_of
from rl4text.support.environ import expand
from rl4text.support.settings import Count, Section, Whole
from rl4text.types import Sample

_OVERRIDE = re.compile(r"[a-z_]{3,}(\.\w+)+=")


class _Data(Section):
    prompt: str = "prompt"
    chat: bool | None = None
    """By default a text is a chat if the tokenizer has a chat template that the text does not already follow."""
    system: str | None = None
    chat_template_kwargs: dict[str, Any] = {}

    def sample(self, text: str, number: int, *, template: ChatTemplate) -> Sample:
        """Fills the prompt template with `text`, which must be a JSON object if it has several columns."""
        columns = list(dict.fromkeys(placeholders(self.prompt)))
        row = _json_object(text) if columns[1:] else {columns[0] if columns else "prompt": text}
        if row is None:
            example = json.dumps(dict.fromkeys(columns, "..."))
            advice = "To send it as it is, add data.prompt=prompt."
            raise UsageError(
                f"The prompt's template has several columns, so prompt {number} should be {example}. {advice}"
            )
        chat = template.suits(text) if self.chat is None else self.chat
        settings = DataSettings(
            prompt=self.prompt if columns else "prompt", chat=chat, system=self.system, images=False
        )
        return SampleMaker(settings)(as_row(row, number, "prompt "), number)


class _Env(Section):
    max_episode_length: Count = SAMPLED_TOKENS


class _Run(Section):
    seed: Annotated[Whole, Field(lt=2**32)] | None = None


class Prompting(Section):
    """The config keys that affect generation."""

    model: Annotated[ModelSettings, AfterValidator(lambda model: resolve(model))]
    data: _Data = _Data()
    sampling: EvalSampling = EvalSampling()
    env: _Env = _Env()
    run: _Run = _Run()


def read_arguments(model: str, words: Sequence[str]) -> tuple[Prompting, list[str]]:
    """Splits `words` into settings and prompts. An override starts with a dotted key and `=`."""
    homes = {key: f"sampling.{key}" for key in EvalSampling.model_fields} | {
        "seed": "run.seed",
        "system": "data.system",
    }
    homes |= dict.fromkeys(("max_episode_length", "max_new_tokens", "max_tokens"), "env.max_episode_length")
    for key, equals, _ in (word.partition("=") for word in words):
        if equals and key in homes:
            raise UsageError(f"unknown key {key}. Did you mean {homes[key]}? If it is a prompt, use standard input.")
    tree = overridden(_defaults_of(model), [word for word in words if _OVERRIDE.match(word)])
    return Prompting.parse(expand(tree)), [word for word in words if not _OVERRIDE.match(word)]


def _defaults_of(model: str) -> dict[str, Any]:
    """Returns the settings of the run that `model` belongs to, or else those that were exported with it."""
    if (folder := run_of(model)) is None or Path(model).resolve().parent.name == BASES:
        return {"model": {"name": model}, **_saved_with(model)}
    run = SavedRun(folder)
    if not run.writes_text:
        raise UsageError(f"{model} is a {run.algorithm_id}, which writes no text. Use it as the classifier reward.")
    if any(run.keys("env", "tools", "id").values()):
        say("The run had tools or an environment of its own. Here the model has neither.")
    return {"model": {"name": model, **run.keys("model", "precision")}, **run.prompting()}


def _saved_with(model: str) -> dict[str, Any]:
    """Returns the keys saved with a model, in its folder or on the hub. They never include the section `model`."""
    folder = Path(model)
    if not os.path.exists(model):  # noqa: PTH110
        try:
            folder = Path(hf_hub_download(model, NOTES)).parent
        except (OSError, ValueError, EntryNotFoundError):  # It has no notes, or loading it will report the error.
            return {}
    if not (notes := notes_of(folder)) and (file := migrations.exported_config(folder)):
        return prompting_keys(yaml_file.read(file)[0])
    return {section: notes[section] for section in ("data", "sampling", "env") if section in notes}


def _json_object(text: str) -> dict[str, Any] | None:
    try:
        found = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return found if isinstance(found, dict) else None
