"""A run's folder, read by commands that use its model. None of the user's code is loaded."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rl4text.algorithms.registry import BUILT_IN, DEFAULT_ID
from rl4text.data.encoding.classifier_input import READS_CHATS
from rl4text.data.samples.messages import SYSTEM_ROLES
from rl4text.errors import UsageError
from rl4text.experiment.folder.origin import Stored
from rl4text.experiment.folder.run_folder import RunFolder
from rl4text.models.settings import SERVER_KEYS, Sampling
from rl4text.models.weights.folders import NOTES, is_run, record_of
from rl4text.types import Sample, content_text

_SIZES = ("max_batch", "max_cache_tokens")
"""These keys suit the machine that trained, so `generate` does not inherit them."""


class SavedRun:
    def __init__(self, path: Path) -> None:
        self.folder = RunFolder(path)
        if not (is_run(path) and (stored := Stored.read(path))):
            raise UsageError(f"{path} is not a run's folder, with config.yaml and metrics.jsonl. Give its run.output.")
        self.config, self.origin = stored.config, stored.origin

    def keys(self, section: str, *names: str) -> dict[str, Any]:
        return _keys(self.config, section, *names)

    @property
    def algorithm_id(self) -> str:
        return self.keys("algorithm", "id").get("id", DEFAULT_ID)

    @property
    def writes_text(self) -> bool:
        return self.algorithm_id not in BUILT_IN or BUILT_IN[self.algorithm_id].writes_text

    def prompting(self) -> dict[str, Any]:
        """Returns the keys with which `generate` prompts, samples and stops as the run did."""
        keys, last = prompting_keys(self.config), self.folder.last_saved
        ends = record_of(self.folder.checkpoint(last)) if last else {}
        keys["sampling"] |= {"stop": ends["stop"]} if "stop" in ends else {}
        return keys | {"data": self.origin.prompts | keys["data"]}

    def write_notes(self, folder: Path, step: int) -> None:
        """Writes the step, the base and the prompting keys beside a saved model or adapter."""
        record = record_of(self.folder.checkpoint(step))
        base = {"base": record.get("base"), "revision": record["model"]["args"].get("revision")}
        notes = {"step": step, **base, **self.prompting()}
        (folder / NOTES).write_text(json.dumps(notes, indent=2, sort_keys=True) + "\n")
        if not self.writes_text:
            file = folder / "tokenizer_config.json"
            keys = json.loads(file.read_bytes()) | {READS_CHATS: self.origin.prompts.get("chat", False)}
            file.write_text(json.dumps(keys, indent=2, sort_keys=True) + "\n")

    def step(self, which: str) -> int:
        """Resolves `best`, `last` or a number to a saved step. Without evaluations, `best` is the last."""
        saved = [step for step in self.folder.saved_steps if step]
        if not saved:
            raise UsageError(f"The run in {self.folder.path} has no checkpoint of a trained model.")
        if which == "last":
            return saved[-1]
        if which == "best":
            return self.folder.ranking.best(saved) or saved[-1]
        if not which.isdecimal() or int(which) not in saved:
            kept = ", ".join(map(str, saved))
            raise UsageError(f"--step should be best, last, or a step whose checkpoint is kept ({kept}), not {which}.")
        return int(which)


def prompting_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the keys of a saved config that affect `generate`."""
    data = _keys(config, "data", "prompt", "chat", "system", "chat_template_kwargs")
    return {
        "data": {key: value for key, value in data.items() if value},
        "sampling": _keys(config, "sampling", *Sampling.model_fields.keys() - {*SERVER_KEYS, *_SIZES}),
        "env": _keys(config, "env", "max_episode_length"),
    }


def _keys(config: Mapping[str, Any], section: str, *names: str) -> dict[str, Any]:
    given = config.get(section)
    return {name: given[name] for name in names if name in given} if isinstance(given, Mapping) else {}


def prompt_form(samples: Sequence[Sample]) -> dict[str, Any]:
    """Infers `data.chat` and `data.system` from the samples, so that a typed text can be prompted like them."""
    if not samples:
        return {}
    if any(isinstance(sample.prompt, str) and not sample.images for sample in samples):
        return {"chat": False}
    systems = {_system_of(sample) for sample in samples}
    return {"chat": True} | ({"system": systems.pop()} if len(systems) == 1 and None not in systems else {})


def _system_of(sample: Sample) -> str | None:
    first = sample.prompt[0] if sample.prompt else None
    return (
        content_text(first.get("content")) if isinstance(first, Mapping) and first.get("role") in SYSTEM_ROLES else None
    )
