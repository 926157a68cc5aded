"""A run's record of all that it depends on. Resume, `eval`, `export`, a sweep and a next stage check it."""

import functools
import hashlib
import json
import operator
import stat
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from rl4text import migrations
from rl4text.data.encoding.images import digest as image_digest
from rl4text.data.settings import DataSettings, sources_in
from rl4text.data.splits import NO_HASHES, Split, Splitter
from rl4text.errors import UsageError
from rl4text.experiment.config import yaml_file
from rl4text.experiment.config.paths import edit_texts, model_paths, names_in
from rl4text.experiment.config.schema import plain
from rl4text.models.weights.folders import moved, run_of, weights_digest
from rl4text.support.environ import expand
from rl4text.support.settings import Section, SettingError
from rl4text.types import Sample

ORIGIN, USED_CONFIG, TRAINED = "origin.json", ".used.yaml", "trained.hashes"
FORMAT = 3


class Origin(Section):
    """The content of `origin.json`."""

    format: int = FORMAT
    defaults: dict[str, Any] = {}
    """The original value of each setting that the user did not name, by dotted key."""
    bases: dict[str, str] = {}
    """The name of the copy in `bases/`, for each path into another run that the user named."""
    weights: dict[str, str] = {}
    """The digests of the base, the adapter, the teacher and the rewards' models, by dotted key."""
    code: dict[str, str] = {}
    """The SHA-256 of each of the user's Python files, and of a chat template's file, by path."""
    data: dict[str, str] = {}
    """The SHA-256 of each data file, by path."""
    samples: dict[str, str] = {}
    """The digests of the `train` and `eval` samples, and of the held-out `questions` in any wording."""
    prompts: dict[str, Any] = {}
    """The keys of `data` that make a typed text look like the run's prompts."""
    old_split: dict[str, Any] | None = None
    """How a run of format 1 or 2 chose its held-out samples."""

    def changed_files(self) -> list[str]:
        """Lists the code and data files whose content has changed. A missing file is not listed: it may have moved."""
        return [file for file, then in (self.code | self.data).items() if file_digest(file) not in (None, then)]

    def check_weights(self, config: Mapping[str, Any]) -> None:
        for key, digest in weights_of(config).items():
            if self.weights.get(key, digest) != digest:
                advice = "Put them back or, for a model on the hub, name their revision in its args."
                parts = [int(part) if part.isdecimal() else part for part in key.split(".")]
                raise SettingError(parts, f"{{key}} gives other weights than the run began with. {advice}")


@dataclass
class Stored:
    """A run's config and origin, as read from its folder and migrated to the current format."""

    path: Path
    config: dict[str, Any]
    """The config as the run last used it, even if `config.yaml` has been edited since."""
    origin: Origin

    @property
    def is_old(self) -> bool:
        """Whether the folder was last written in format 1 or 2."""
        return self.origin.format < FORMAT

    def has_newer_data(self, settings: DataSettings) -> bool:
        """Whether a file of `data.train` was written after the run's metrics."""
        files = filter(Path.is_file, (Path(source.source) for source in sources_in(settings.train)))
        return any(file.stat().st_mtime > (self.path / "metrics.jsonl").stat().st_mtime for file in files)

    @classmethod
    def read(cls, path: Path) -> Self | None:
        file = next(filter(Path.exists, (path / USED_CONFIG, path / "config.yaml")), None)
        if file is None:
            return None
        tree, _ = yaml_file.read(file)
        if not isinstance(tree, dict):
            raise UsageError(f"{file} is damaged: it holds no config. Put the run's config there.")
        config = edit_texts(tree, lambda _, text: moved(text, path))
        try:
            record = json.loads((path / ORIGIN).read_bytes()) if (path / ORIGIN).exists() else None
            if record is None and not any(path.glob("checkpoints/[0-9]*")):
                record = {"format": FORMAT}
            if record is None or "format" not in record:
                record = migrations.origin(record, config)
            if record["format"] <= FORMAT:
                return cls(path, migrations.config(config) if record.get("old_split") else config, Origin.parse(record))
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise UsageError(f"{path / ORIGIN} is damaged: {error!r}") from None
        raise UsageError(f"{path} has format {record['format']}, which needs a newer rl4text.")


@dataclass
class Past:
    """What a model was trained on before, which must not be held out."""

    trained: np.ndarray = field(default_factory=lambda: NO_HASHES)
    old_splits: list[dict[str, Any]] = field(default_factory=list)
    """The splits of earlier stages of format 1 or 2, which have no hashes."""
    own_old_split: dict[str, Any] | None = None
    """The run's own split, if the run has format 1 or 2."""
    prompts_were_text: bool = False
    """Whether the model comes from a run that prompted it without the chat template."""

    @classmethod
    def of_models(cls, names: Iterable[object]) -> Self:
        """Reads the runs that these models come from."""
        past = cls()
        for run in filter(None, dict.fromkeys(map(run_of, names))):
            stored = Stored.read(run)
            past.prompts_were_text |= stored is not None and stored.origin.prompts.get("chat") is False
            if (run / TRAINED).exists():
                past.trained = np.union1d(past.trained, np.fromfile(run / TRAINED, NO_HASHES.dtype))
            elif stored and stored.origin.old_split:
                past.old_splits.append(stored.origin.old_split)
        return past

    @classmethod
    def of_run(cls, stored: Stored) -> Self:
        """Returns a past that reproduces the run's split, since the run held out whatever it did not train on."""
        return cls(cls.of_models([stored.path]).trained, [], stored.origin.old_split)

    def split(self, splitter: Splitter, *, allow_trained: bool) -> Split:
        samples, trained = splitter.samples, self.trained
        if (old := self.own_old_split) is not None:
            migrations.check_eval_size(old, splitter.settings.eval_size)
            train, held_out = migrations.split(samples, old)
            eval = dict(splitter.eval) if splitter.settings.eval_size is None else {"held_out": held_out}
            migrations.warn_of_overlap(train, [sample for each in eval.values() for sample in each])
            return Split(train, eval, np.union1d(trained, splitter.trained_hashes(train)))
        for old in self.old_splits:
            if old["train"] == plain(splitter.settings.train):
                trained = np.union1d(trained, splitter.trained_hashes(migrations.split(samples, old)[0]))
        return splitter.split(trained, allow_trained=allow_trained)


def weights_of(config: Mapping[str, Any]) -> dict[str, str]:
    """Returns the digest of each model in `config` that has files on this machine, by dotted key."""
    digests = {}
    for key, name in model_paths(config).items():
        section: Any = functools.reduce(operator.getitem, key[:-1], config)  # type: ignore[arg-type]
        digest = weights_digest(expand(name), section.get("args") if key[-1] == "name" else None)
        if digest and names_in(key)[0] != "metrics" and key[-1] != "tokenizer":
            digests[".".join(map(str, key))] = digest
    return digests


def data_files(settings: DataSettings) -> dict[str, str]:
    names = (source.source for given in (settings.train, settings.eval) for source in sources_in(given))
    return {name: digest for name in names if (digest := file_digest(name))}


def sources_digest(given: Any) -> str | None:
    """Identifies the rows of these sources, wherever their files are. Rows that a config holds itself have none."""
    keys = {"source", "subset", "split", "revision", "args"}
    parts = [file_digest(source.source) or source.model_dump_json(include=keys) for source in sources_in(given)]
    return hashlib.sha256(repr(parts).encode()).hexdigest() if parts else None


def samples_digest(samples: list[Sample]) -> str:
    digest = hashlib.sha256()
    for start in range(0, len(samples), 10_000):
        rows = [(sample.prompt, sample.ground_truth, sample.meta) for sample in samples[start : start + 10_000]]
        digest.update(json.dumps(rows, skipkeys=True, default=lambda value: type(value).__name__).encode())
    for sample in samples:
        digest.update(image_digest(sample.images, movable=True).encode())
    return digest.hexdigest()


def file_digest(name: str) -> str | None:
    """Returns a regular file's SHA-256, and None for anything else, since a pipe can be read only once."""
    try:
        found = Path(name).stat()
        return _sha256(name, found.st_size, found.st_ctime_ns) if stat.S_ISREG(found.st_mode) else None
    except (OSError, ValueError):
        return None


@functools.lru_cache(maxsize=1024)
def _sha256(name: str, _size: int, _changed_at: int) -> str:
    with Path(name).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
