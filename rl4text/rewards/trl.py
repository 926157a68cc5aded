"""What TRL gives a reward function besides the texts: the data's columns, the trainer's state and two loggers."""

import io
import math
import pickle
import statistics
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rl4text.rewards.base import Progress
from rl4text.rewards.progress import of_this_call
from rl4text.rewards.trl_chats import prompt_with_images
from rl4text.types import Completion, Sample, Score

ENVIRONMENT = "environment"
"""The key of a completion's `state` that holds its `SavedInstance`."""


@dataclass(frozen=True)
class SavedInstance:
    """An instance of a class written for `environment_factory`, as its episode left it."""

    cls: type
    attributes: Mapping[str, bytes] = field(repr=False)
    """Each is pickled, so that only a reward that asks for it pays for loading it. They may hold secrets."""

    def load(self) -> Any:
        """Returns a copy of the instance. It has no finaliser, which might remove what the real one still uses."""
        cls = self.cls
        if hasattr(cls, "__del__"):
            cls = type(cls.__name__, (cls,), {"__del__": lambda self: None})
        instance: Any = object.__new__(cls)
        for name, pickled in self.attributes.items():
            object.__setattr__(instance, name, pickle.loads(pickled))
        return instance


def environments(completions: Sequence[Completion]) -> list[Any]:
    """Returns each episode's instance, or nothing unless the episodes were played in TRL's kind of environment."""
    saved = [completion.state.get(ENVIRONMENT) for completion in completions]
    if not any(isinstance(one, SavedInstance) for one in saved):
        return []
    return [one.load() if isinstance(one, SavedInstance) else None for one in saved]


def column_names(samples: Iterable[Sample]) -> set[str]:
    """Returns the columns that any sample has. A sample does not say which of TRL's two names its images had."""
    names: set[str] = set()
    for sample in samples:
        names.update(key for key in sample.meta if isinstance(key, str))
        if sample.ground_truth is not None:
            names.add("ground_truth")
        if sample.images:
            names.update(("image", "images"))
    return names


def columns(names: Collection[str], samples: Sequence[Sample], has_images: bool) -> dict[str, list[Any]]:
    """Returns each column's value for each sample, or None where it lacks one. With images, `prompts` is a column."""
    rows: dict[int, dict[str, Any]] = {}  # A group shares its sample, whose images are opened once.
    for sample in samples:
        if id(sample) not in rows:
            rows[id(sample)] = {"ground_truth": sample.ground_truth, **(_images(sample) if has_images else {})}
    return {name: [sample.meta.get(name, rows[id(sample)].get(name)) for sample in samples] for name in names}


def _images(sample: Sample) -> dict[str, Any]:
    images = [_as_datasets_gives(image) for image in sample.images]
    one = images[0] if len(images) == 1 else images or None
    return {"images": images, "image": one, "prompts": prompt_with_images(sample, images)}


def _as_datasets_gives(image: Any) -> Any:
    """Returns a stored image as a PIL image, which decodes its pixels only if they are read. A path stays a path."""
    if not isinstance(image, bytes | Mapping):
        return image
    from PIL import Image, ImageOps

    source = image if isinstance(image, bytes) else image.get("bytes") or image.get("path") or image.get("image")
    if isinstance(source, Image.Image):
        return source
    opened = Image.open(io.BytesIO(source if isinstance(source, bytes) else Path(str(source)).read_bytes()))
    return ImageOps.exif_transpose(opened) if "exif" in opened.info else opened


class TrainerState:
    """Those fields of transformers' `TrainerState` that have a meaning here. A step is an iteration."""

    def __init__(self, now: Progress) -> None:
        self.global_step = now.step
        self.max_steps = now.max_steps or max(now.step, 1)  # Rewards divide by it.
        steps_per_epoch = now.steps_per_epoch or self.max_steps
        self.epoch = now.step / steps_per_epoch
        self.num_train_epochs = math.ceil(self.max_steps / steps_per_epoch)
        self.logging_steps = 1
        self.is_world_process_zero, self.is_local_process_zero = now.rank == 0, now.local_rank == 0

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"rl4text's trainer_state has no {name}, only {', '.join(vars(self))}.")


class Log:
    """What a function logs during one call, which becomes its scores' extras."""

    def __init__(self) -> None:
        self.metrics: dict[str, list[Any]] = defaultdict(list)
        self.columns: dict[str, list[Any]] = defaultdict(list)

    def hooks(self) -> dict[str, Any]:
        return {
            "trainer_state": TrainerState(of_this_call.get()),
            "log_metric": lambda name, value: self.metrics[name].append(value),
            "log_extra": lambda column, values: self.columns[column].extend(values),
        }

    def attach(self, scores: list[Score]) -> list[Score]:
        """Adds what was logged to the scores' extras. A column of another length goes whole to each score."""
        if not self.metrics and not self.columns:
            return scores
        means = {name: _mean(values) for name, values in self.metrics.items()}
        rows = [
            {name: values[row] if len(values) == len(scores) else values for name, values in self.columns.items()}
            for row in range(len(scores))
        ]
        return [
            replace(score, extras={**means, **row, **score.extras}) for score, row in zip(scores, rows, strict=True)
        ]


def _mean(values: list[Any]) -> Any:
    """Returns the mean without NaN, as TRL does, or the last value where they are not numbers."""
    try:
        return statistics.fmean([number for number in map(float, values) if not math.isnan(number)])
    except Exception:
        return values[-1]
